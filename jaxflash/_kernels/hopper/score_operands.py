"""How a bias, a mask and segment ids reach a consumer: in shared memory, beside the block that streams by."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Flag, Index
from jaxflash._core.spec import TABLES, Extras
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.mosaic.tile_scores import Patch, Scoring


def operand_buffers(extras: Extras, stages: int, consumers: int, shape: tuple[int, int]) -> dict[str, Any]:
    """Room for each operand's part of every patch in flight. `shape` counts a patch's queries and keys."""
    given = {name: x.data for name in TABLES if (x := getattr(extras, name)) is not None}
    windows = {name: ptx.Window.buffer_type(data, shape) for name, data in given.items()}
    return {name: x.update(shape=(stages, consumers, *x.shape)) for name, x in windows.items()}


@dataclasses.dataclass(frozen=True)
class StagedScoring(Scoring):
    """`buffers` has each operand's `operand_buffers`, which the barriers of a patch's stage guard."""

    buffers: Mapping[str, ptx.Ref]

    def fetch(self, patch_of: Callable[[Index], Patch], masked: Flag) -> None:
        """Starts to copy each consumer's windows, for `Barrier.await_copies`. The stage must be acquired."""

        def fetch(names: list[str]) -> None:
            @pl.loop(0, self.buffers[names[0]].shape[1])
            def _(consumer: Index) -> None:
                patch = patch_of(consumer)
                for window in (self._window(name, patch) for name in names):
                    count = patch.tile.sequence.q.stop - window.top if self.scheduler.ragged("q") else None
                    window.fetch(count, patch.stage.full)

        if "bias" in self.buffers:
            fetch(["bias"])
        if hiding := [name for name in self.buffers if name != "bias"]:
            pl.when(masked)(lambda: fetch(hiding))

    def read_operand(self, name: str, patch: Patch) -> jax.Array:
        return self._window(name, patch).read(self.transposed)

    def _window(self, name: str, patch: Patch) -> ptx.Window:
        table, order = getattr(self.scheduler.extras, name), -1 if self.transposed else 1
        top, left = (patch.tile.top + patch.skip, patch.block)[::order]
        # A tile that meets no key visits the sequence's end, where TMA could not start, and hides it all.
        if self.scheduler.keys_aligned:
            left &= -16
        rows, columns = (64, self.scheduler.block_rows)[::order]
        buffer = self.buffers[name].at[patch.stage.index, patch.consumer]
        plane = table.plane(patch.tile.batch, patch.head)
        return ptx.Window(table.data, plane, top, left, (rows, columns), self.scheduler.keys_aligned, buffer)
