"""What a dQ kernel makes of its scores: dS, dQ, and the gradients of the options that are summed by row."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed
from jaxflash._core import softmax
from jaxflash._core.options import traits
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.bwd.dcaptures import ArraySums, Held, empty_sums
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Stages
from jaxflash._kernels.hopper.q_stationary import QueryKernel
from jaxflash._kernels.hopper.tuning import Row
from jaxflash._kernels.mosaic import centres
from jaxflash._kernels.mosaic.pre_post import DELTA, SHIFT, RowTile, count_terms, weights_of_rows
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


class OptionSums(NamedTuple):
    """A consumer's running sums, for a per-head option and for a score function's arrays."""

    d_slope: jax.Array | None
    held: Held


def centre_stages(k: Typed, consumers: int) -> Stages:
    """The keys' centres get one kilobyte if that holds them, since the largest tiles leave no more."""
    width = pl.cdiv(k.shape[-1], 64) * 64
    return Stages(2 if width <= 128 else 1, (width,), jnp.float32, WARPGROUP * consumers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DqResults(QueryKernel):
    terms_gmem: ptx.Ref
    saved_gmem: Saved
    dq_gmem: ptx.Ref
    sums_gmem: Any = None
    centres_gmem: Any = None
    key_centres: Any = None
    d_slopes_gmem: Any = None

    @classmethod
    def run_dq(
        cls,
        spec: Spec,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        extras: Extras,
        table: Sequence[Row[Any]],
        d_out: jax.Array,
        saved: Saved,
        key_centres: jax.Array | None,
    ) -> tuple[Any, ...]:
        """dQ, the `row_terms` of all queries but padding, `Gradients.d_slopes`, and the arrays' sums."""
        batch, rows, heads, _ = q.shape
        per_row = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
        writes = {
            "dq_gmem": jax.ShapeDtypeStruct(q.shape, spec.dq_dtype(q)),
            "terms_gmem": jax.ShapeDtypeStruct((heads, count_terms(saved), batch * rows), jnp.float32),
            **({"d_slopes_gmem": per_row} if traits(spec, extras).wants_row_gradient else {}),
        }
        reads = {"d_out_gmem": d_out, "saved_gmem": saved, "centres_gmem": key_centres}
        updates = {"sums_gmem": empty_sums(spec, extras) or None}
        sums, dq, terms, *d_slopes = cls.run(spec, q, k, v, extras, table, writes, reads, updates)
        return dq, terms, d_slopes[0] if d_slopes else None, sums

    def row_tile(self, tile: WorkTile, consumer: Index) -> RowTile:
        """A consumer's rows that are no padding."""
        place, count = self.queries_of(tile, consumer)
        return RowTile(place, self.first_token(tile, consumer), count)

    def _arrays(self, number: Index, consumer: Index) -> ArraySums:
        return ArraySums(self.spec, self.extras, self.sums_gmem, consumer, self.tile(number).batch)

    def no_option_sums(self, number: Index, consumer: Index) -> OptionSums:
        d_slope = None if self.d_slopes_gmem is None else ptx.zeros(64)
        return OptionSums(d_slope, self._arrays(number, consumer).start())

    def without_padding(self, x: jax.Array, terms: Sequence[jax.Array]) -> jax.Array:
        """A score function may make NaN of a padded row, and one that segment ids mark is not zeroed."""
        if not (traits(self.spec, self.extras).may_make_nan or self.extras.hides_by_tables):
            return x
        return jnp.where(softmax.across(terms[SHIFT] != -jnp.inf, x), x, 0.0)

    def d_scores(
        self,
        number: Index,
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
        p = ptx.settle(scores.to_qk(p) if early else p)
        ds = scorer.d_scores(p, wait_for_dp(), softmax.across(terms[DELTA], p))
        if held:
            held = self._arrays(number, consumer).add(held, scores, self.without_padding(ds, terms))
        if not early:
            ds = scores.through_function(ds)
            d_slope = None if d_slope is None else d_slope + scorer.d_slope(ds, scores)
            ds = scores.through_transforms(ds)
        return ds, OptionSums(d_slope, held)

    def store_option_sums(self, number: Index, consumer: Index, sums: OptionSums) -> None:
        self._arrays(number, consumer).finish(sums.held)
        if sums.d_slope is not None:
            place, count = self.results_of(self.tile(number), consumer)
            ptx.store_column(*ptx.from_place(self.d_slopes_gmem, place), count, sums.d_slope)

    def store_dq(self, number: Index, consumer: Index, dq: jax.Array, scorer: Scorer, left: int = 0) -> None:
        """Scales and stores a consumer's rows, or their columns from `left` on."""
        place, count = self.results_of(self.tile(number), consumer)
        dq = dq if self.spec.raw_dq else (dq * scorer.scale).astype(self.dq_gmem.dtype)
        ptx.store_rows(*ptx.from_place(ptx.columns_of(self.dq_gmem, left, dq.shape[1]), place), count, dq)

    def fetch_centre(self, number: Index, tile: WorkTile) -> None:
        if self.centres_gmem is not None:
            (*_, kv_heads, dim), stage = self.k_gmem.shape, self.key_centres[number].acquire()
            row = centres.row_of(tile, self.extras, self.scoring.kv_head(tile), kv_heads)
            ptx.fetch_vector(self.centres_gmem, row * dim, dim, stage.ref, 0.0)
            stage.full.await_copies()
            stage.publish()

    def centred(self, number: Index, dq: jax.Array, residue: jax.Array, first: int = 0) -> jax.Array:
        """Takes out each row's sum of dS times the keys' centre, in pieces that fit the registers."""
        stage, pieces = self.key_centres[number].wait(), []
        for left in range(0, dq.shape[1], 64):
            piece = dq[:, left : left + 64]
            centre = ptx.read_across(stage.ref.at[pl.ds(first + left, piece.shape[1])])
            pieces.append(ptx.settle(piece - softmax.across(residue, piece) * centre))
        stage.release()
        return jnp.concatenate(pieces, axis=1)
