"""The gradients of the arrays that a score function captures, which the dQ kernel adds up atomically."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index
from jaxflash._core.scores import Scores
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.launch import launcher
from jaxflash._score_ir.derivatives import reads_of
from jaxflash._score_ir.on_tiles import TILE

_MOST_CONSUMERS = 3  # Of any dQ kernel.

type Held = list[tuple[jax.Array, jax.Array]]  # For each read, what `ptx.add_at` has not yet sent.


def copies_of_sums() -> int:
    """The interpreter needs one for each consumer, for want of atomics."""
    return _MOST_CONSUMERS if ptx.is_interpreted() else 1


def empty_sums(spec: Spec, extras: Extras) -> dict[int, jax.Array]:
    """`[copies, entries, size]`, by the array's number. Without XLA, they come behind the arrays."""
    if not launcher.get().has_xla:
        return {
            i: extras.score_arrays[n] for n, i in enumerate(spec.learned_arrays, -len(spec.learned_arrays))
        }
    copies = copies_of_sums()
    return {
        i: jnp.zeros((copies, *extras.score_arrays[i].data.shape), jnp.float32) for i in spec.learned_arrays
    }


@dataclasses.dataclass(frozen=True)
class ArraySums:
    """One consumer's running sums for one entry of the batch, on their way into the `empty_sums`."""

    spec: Spec
    extras: Extras
    refs: Mapping[int, Any]
    consumer: Index
    batch: Index

    @property
    def _arrays(self) -> list[int]:
        function, learned = self.spec.score_function, self.spec.learned_arrays
        return [read.detail for read in reads_of(function, learned)] if function and learned else []

    def start(self) -> Held:
        return [ptx.no_sums() for _ in self._arrays]

    def add(self, held: Held, scores: Scores, ds: jax.Array) -> Held:
        """Adds a step's part. Where a whole row reads one entry, its values are summed in registers first."""
        kept = []
        for sums, (array, index, values) in zip(
            held, scores.to_arrays(ds, self.spec.learned_arrays), strict=True
        ):
            if 1 in index.axes:
                kept.append(ptx.add_at(self._ref(array), sums, index.over(TILE, values.shape), values))
            else:
                parts = (values[:, i : i + 8] for i in range(0, values.shape[1], 8))
                kept.append(
                    (sums[0] * 0 + index.over(TILE, (64, 8)), functools.reduce(jnp.add, parts, sums[1]))
                )
        return kept

    def finish(self, held: Held) -> None:
        for array, sums in zip(self._arrays, held, strict=True):
            ptx.send_sums(self._ref(array), *sums)

    def _ref(self, array: int) -> Any:
        ref = self.refs[array]
        return ref.at[
            self.consumer if ref.shape[0] > 1 else 0, self.extras.score_arrays[array].entry(self.batch)
        ]
