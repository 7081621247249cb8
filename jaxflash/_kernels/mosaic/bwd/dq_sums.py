"""What a dQ kernel makes of its scores: dS, and the gradients of the options that are summed by row."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index, Typed
from jaxflash._core import softmax
from jaxflash._core.options import traits
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.bwd.dcaptures import ArraySums, Held
from jaxflash._kernels.mosaic.pre_post import DELTA, SHIFT, weights_of_rows
from jaxflash._kernels.mosaic.tile_kernel import QueryRows
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


class OptionSums(NamedTuple):
    """A consumer's running sums, for a per-head option and for a score function's arrays."""

    d_slope: jax.Array | None
    held: Held


@dataclasses.dataclass(frozen=True, kw_only=True)
class DqSums(QueryRows):
    terms_gmem: ptx.Ref
    dq_gmem: ptx.Ref
    sums_gmem: Any = None
    centres_gmem: Any = None
    d_slopes_gmem: Any = None

    @staticmethod
    def result_types(spec: Spec, q: Typed, extras: Extras) -> dict[str, jax.ShapeDtypeStruct]:
        """dQ, and perhaps `Gradients.d_slopes`, by their fields."""
        types = {"dq_gmem": jax.ShapeDtypeStruct(q.shape, spec.dq_dtype(q))}
        if traits(spec, extras).wants_row_gradient:
            types["d_slopes_gmem"] = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
        return types

    def counted_once(self, ds: jax.Array) -> jax.Array:
        """With 0 in the rows that repeat others, for sums that are atomic."""
        return ds

    def _arrays(self, tile: WorkTile, consumer: Index) -> ArraySums:
        return ArraySums(self.spec, self.extras, self.sums_gmem, consumer, tile.batch)

    def no_option_sums(self, tile: WorkTile, consumer: Index) -> OptionSums:
        d_slope = None if self.d_slopes_gmem is None else ptx.zeros(64)
        return OptionSums(d_slope, self._arrays(tile, consumer).start())

    def without_padding(self, x: jax.Array, terms: Sequence[jax.Array]) -> jax.Array:
        """A score function may make NaN of a padded row, and one that segment ids mark is not zeroed."""
        if not (traits(self.spec, self.extras).may_make_nan or self.extras.hides_by_tables):
            return x
        return jnp.where(softmax.across(terms[SHIFT] != -jnp.inf, x), x, 0.0)

    def before_dp(self, p: jax.Array) -> jax.Array:
        """Keeps P's work ahead of the wait for dP, in a set whose matmuls are asynchronous."""
        return p

    def d_scores(
        self,
        tile: WorkTile,
        consumer: Index,
        scorer: Scorer,
        scores: Scores,
        terms: Sequence[jax.Array],
        wait_for_dp: Callable[[], jax.Array],
        sums: OptionSums,
    ) -> tuple[jax.Array, OptionSums]:
        """The gradient of `scale * Q K^T`, and the sums with this step's part. P comes before the wait."""
        (d_slope, held), p = sums, weights_of_rows(scores, terms)
        # The chain rule's factors go in early, unless a gradient needs dS without them.
        early = d_slope is None and not held
        p = self.before_dp(scores.to_qk(p) if early else p)
        ds = scorer.d_scores(p, wait_for_dp(), softmax.across(terms[DELTA], p))
        if held:
            held = self._arrays(tile, consumer).add(
                held, scores, self.counted_once(self.without_padding(ds, terms))
            )
        if not early:
            ds = scores.through_function(ds)
            d_slope = None if d_slope is None else d_slope + scorer.d_slope(ds, scores)
            ds = scores.through_transforms(ds)
        return ds, OptionSums(d_slope, held)

    def store_option_sums(self, tile: WorkTile, consumer: Index, sums: OptionSums) -> None:
        self._arrays(tile, consumer).finish(sums.held)
        if sums.d_slope is not None:
            place, count = self.results_of(tile, consumer)
            ptx.store_column(*ptx.from_place(self.d_slopes_gmem, place), count, sums.d_slope)

    def scaled(self, dq: jax.Array, scorer: Scorer) -> jax.Array:
        """As it is to be stored."""
        return dq if self.spec.raw_dq else (dq * scorer.scale).astype(self.dq_gmem.dtype)
