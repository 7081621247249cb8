"""The row terms, the sums and the epilogue of a tangent kernel. `_core/tangent.py` has the maths."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, Typed
from jaxflash._core import softmax, tangent
from jaxflash._core.scores import Scores
from jaxflash._core.spec import Spec, Tangents
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.pre_post import weights_of_rows
from jaxflash._kernels.mosaic.tile_kernel import QueryRows
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


class Sums(NamedTuple):
    """A consumer's. The last two are `partial_row_sums`."""

    out: jax.Array
    out_dot: jax.Array
    row_sum: jax.Array
    lse_dot: jax.Array

    @staticmethod
    def empty(columns: int) -> "Sums":
        return Sums(*(ptx.zeros(64, n) for n in (columns, columns, 8, 8)))


class Terms(NamedTuple):
    """A consumer's `softmax.backward_shift`."""

    shift: jax.Array
    origin: jax.Array | None

    def weights(self, scores: Scores) -> jax.Array:
        terms: Any = (self.shift,) if self.origin is None else (self.shift, None, self.origin)
        return weights_of_rows(scores, terms)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TangentResults(QueryRows):
    given_gmem: Tangents
    out_dot_gmem: ptx.Ref
    lse_dot_gmem: ptx.Ref

    @staticmethod
    def result_types(spec: Spec, q: Typed, v: Typed) -> dict[str, jax.ShapeDtypeStruct]:
        return {
            "out_dot_gmem": jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), spec.out_dtype),
            "lse_dot_gmem": jax.ShapeDtypeStruct(q.shape[:3], jnp.float32),
        }

    def load_terms(self, tile: WorkTile, consumer: Index) -> Terms:
        (place, count), given = self.queries_of(tile, consumer), self.given_gmem
        shift, origin = jax.tree.map(
            lambda x: ptx.load_column(*ptx.from_place(x, place), count), (given.shift, given.origin)
        )
        return Terms(jnp.where(ptx.row_index() < count, shift, -jnp.inf), origin)

    def as_rounded(self, tile: jax.Array) -> jax.Array:
        """In fp32, with the values that a matmul takes. The barrier keeps LLVM rounding two at a time."""
        dtype = self.q_gmem.dtype
        return (
            tile if dtype == jnp.float32 else lax.optimization_barrier(tile.astype(dtype)).astype(jnp.float32)
        )

    def finish(self, tile: WorkTile, consumer: Index, terms: Terms, sums: Sums, left: Index = 0) -> None:
        """Stores a consumer's rows of both tangents, the output's from column `left` on."""
        head, has_keys = self.share(tile, consumer)[0], terms.shift != -jnp.inf
        row_sum = tangent.with_sink(sums.row_sum.sum(axis=1), self.scoring.sink(tile, head), *terms)
        out_dot, lse_dot = tangent.conclude(
            self.scoring.scorer(tile, head), sums.out, sums.out_dot, row_sum, sums.lse_dot.sum(axis=1)
        )
        place, count = self.results_of(tile, consumer)
        target = ptx.columns_of(self.out_dot_gmem, left, out_dot.shape[1])
        out_dot = jnp.where(softmax.across(has_keys, out_dot), out_dot, 0.0)
        ptx.store_rows(*ptx.from_place(target, place), count, out_dot.astype(target.dtype))
        ptx.store_column(*ptx.from_place(self.lse_dot_gmem, place), count, jnp.where(has_keys, lse_dot, 0.0))
