"""The forward's epilogue: from a tile's sums to its output and its lse, in global memory."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index
from jaxflash._core import softmax
from jaxflash._core.options import traits
from jaxflash._core.softmax import SoftmaxStats
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.tile_kernel import QueryRows
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


def result_types(spec: Spec, extras: Extras, rows: tuple[int, ...], v_dim: int) -> dict[str, Any]:
    """The output and the `Spec.row_results`, by their fields."""
    per_row = jax.ShapeDtypeStruct(rows, jnp.float32)
    types = {"out_gmem": jax.ShapeDtypeStruct((*rows, v_dim), spec.out_dtype), "lse_gmem": per_row}
    return types | dict.fromkeys(("third_gmem", "fourth_gmem")[: spec.row_results(extras) - 1], per_row)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ForwardResults(QueryRows):
    out_gmem: ptx.Ref
    lse_gmem: ptx.Ref
    third_gmem: Any = None
    fourth_gmem: Any = None

    def conclude(
        self, tile: WorkTile, consumer: Index, row_max: jax.Array, row_sum: jax.Array
    ) -> tuple[jax.Array, SoftmaxStats, jax.Array]:
        """The factor that finishes each of a consumer's rows, their statistics, and which are no padding."""
        head, skip = self.share(tile, consumer)
        scorer, exists = self.scoring.scorer(tile, head), ptx.row_index() < tile.existing - skip
        if (sink := self.scoring.sink(tile, head)) is not None:
            sink = jnp.where(exists, sink, -jnp.inf)
        row_max = jnp.where(exists, row_max, -jnp.inf)
        row_sum = jnp.where(exists, row_sum.sum(axis=1) if row_sum.ndim > 1 else row_sum, 0.0)
        factor, stats = scorer.base.conclude(row_max, row_sum, sink)
        return scorer.gain(factor), stats, exists

    def normalise_and_store(
        self,
        tile: WorkTile,
        consumer: Index,
        out: jax.Array,
        row_max: jax.Array,
        row_sum: jax.Array,
        left: Index = 0,
        highest: jax.Array | None = None,
    ) -> jax.Array:
        """Normalises and stores a consumer's output, from column `left` on, and returns it.

        `highest` is each row's largest score, where that is wanted and `row_max` may lag behind it.
        """
        factor, stats, exists = self.conclude(tile, consumer, row_max, row_sum)
        if highest is not None:
            stats = stats._replace(highest=jnp.where(exists, highest, -jnp.inf))
        out = out * softmax.across(factor, out)
        if traits(self.spec, self.extras).may_make_nan:  # In a padded row.
            out = jnp.where(softmax.across(exists, out), out, 0.0)
        self.store(tile, consumer, out, stats, left)
        return out

    def statistics(self, stats: SoftmaxStats | None) -> Iterable[tuple[Any, jax.Array]]:
        """Pairs each of the `Spec.row_results` with its column."""
        if stats is None:
            return ()
        base = softmax.base_for(self.extras)
        columns = base.statistics(stats, self.spec.gives_lse_error(self.extras), self.spec.with_max)
        return zip((self.lse_gmem, self.third_gmem, self.fourth_gmem), columns, strict=False)

    def store(
        self,
        tile: WorkTile,
        consumer: Index,
        out: jax.Array | None,
        stats: SoftmaxStats | None,
        left: Index = 0,
    ) -> None:
        """Stores what is given of a consumer's rows. `out` may be the columns from `left` on."""
        place, count = self.results_of(tile, consumer)
        if out is not None:
            target = ptx.columns_of(self.out_gmem, left, out.shape[1])
            ptx.store_rows(*ptx.from_place(target, place), count, out.astype(target.dtype))
        for target, column in self.statistics(stats):
            ptx.store_column(*ptx.from_place(target, place), count, column)
