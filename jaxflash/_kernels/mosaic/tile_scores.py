"""From a consumer's `Q K^T` to its scores: where they lie, their mask, and the tables that go with them."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, divide
from jaxflash._core.scores import Scorer, Scores, allowed, read_sink
from jaxflash._core.spec import TABLES, Extras
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.pipeline import Stage
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile
from jaxflash._score_ir.on_tiles import Tools

TOOLS = Tools(ptx.read_at, ptx.run_node)


class Patch(NamedTuple):
    """The scores that a consumer has in one step: its 64 rows of a tile against a block of the other side.

    Attributes:
        skip: how far into the tile its rows begin.
        block: the block's first row.
        stage, consumer: the stage whose barriers guard the patch's tables, and whose part of them it is.
    """

    tile: WorkTile
    head: Index
    skip: Index
    block: Index
    stage: Stage
    consumer: Index


def table_buffers(extras: Extras, stages: int, consumers: int, shape: tuple[int, int]) -> dict[str, Any]:
    """Room for each table's part of every patch in flight. `shape` counts a patch's queries and keys."""
    tables = {name: table.data for name in TABLES if (table := getattr(extras, name)) is not None}
    windows = {name: ptx.Window.buffer_type(data, shape) for name, data in tables.items()}
    return {name: x.update(shape=(stages, consumers, *x.shape)) for name, x in windows.items()}


@dataclasses.dataclass(frozen=True)
class Scoring:
    """Tables travel with the block that streams by, under its barriers."""

    scheduler: TileScheduler
    buffers: Mapping[str, Any]

    @property
    def transposed(self) -> bool:
        return self.scheduler.side == "kv"

    def scorer(self, tile: WorkTile, head: Index) -> Scorer:
        spec, extras = self.scheduler.spec, self.scheduler.extras
        return Scorer.read(spec, extras, tile.batch, tile.sequence, head, self.kv_head(tile), tools=TOOLS)

    def kv_head(self, tile: WorkTile) -> Index:
        """Of a tile of queries."""
        return divide(tile.head_group, self.scheduler.groups_per_kv_head)[0]

    def sink(self, tile: WorkTile, head: Index) -> jax.Array | None:
        return read_sink(self.scheduler.extras, tile.batch, head)

    def held(self, patch: Patch) -> jax.Array:
        """The query, or the key, of each of the patch's rows."""
        return patch.tile.top + patch.skip + ptx.row_index()

    def fetch(self, patch_of: Callable[[Index], Patch], masked: Any) -> None:
        """Starts to copy each consumer's tables, for `Barrier.await_copies`. The stage must be acquired."""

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

    def place(self, scorer: Scorer, patch: Patch) -> Scorer:
        held, streamed = self.held(patch), patch.block + ptx.column_index(self.scheduler.block_rows)
        return scorer.at(streamed, held, True) if self.transposed else scorer.at(held, streamed)

    def score(
        self, scorer: Scorer, qk: jax.Array, patch: Callable[[], Patch], masked: Any, late: bool = False
    ) -> tuple[Scorer, Scores]:
        """The patch's scorer, and its scores. `patch` is called where it is needed, to spare registers.

        If `late`, keys are hidden only in `Scores.weights`, after its multiply-add.
        """

        def hide(scores: jax.Array) -> jax.Array:
            scores = self.hide_always(scores, patch())
            if isinstance(masked, bool):
                return self.hide(scores, patch()) if masked else scores
            return lax.cond(masked, lambda x: self.hide(x, patch()), lambda x: x, scores)

        scorer = self.place(scorer, patch())
        bias = self._window("bias", patch()).read(self.transposed) if "bias" in self.buffers else None
        if late:
            return scorer, scorer.scores(qk, bias, lambda x: x)._replace(hide=hide)
        return scorer, scorer.scores(qk, bias, hide)

    def hide_always(self, scores: jax.Array, patch: Patch) -> jax.Array:
        """What has to be hidden even in a block that the schedule calls clear."""
        return scores

    def hide(self, scores: jax.Array, patch: Patch) -> jax.Array:
        """Puts -inf where a query does not see a key."""
        tile, row = patch.tile, patch.skip + ptx.row_index()
        spec, bounded = self.scheduler.spec, tile.sequence.low is not None
        if self.transposed:
            begin, end = (x - patch.block for x in tile.sequence.queries_seeing(self.held(patch)))
            begin = jnp.where(row < tile.existing, begin, scores.shape[1])
            # A padded query's shift hides it, unless a function has made its score NaN.
            scores = ptx.hide_outside(scores, begin, end if bounded or spec.score_function else None)
        else:
            begin, end = (x - patch.block for x in tile.sequence.keys_seen(self.held(patch)))
            scores = ptx.hide_outside(scores, begin if bounded or self.scheduler.meets_padding else None, end)
        if spec.mask_function is not None:
            scores = jnp.where(self.place(self.scorer(tile, patch.head), patch).shown(), scores, -jnp.inf)
        if not self.scheduler.extras.hides_by_tables:
            return scores
        seen = allowed(self.scheduler.extras, lambda name: self._window(name, patch).read(self.transposed))
        return jnp.where(seen, scores, -jnp.inf)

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
