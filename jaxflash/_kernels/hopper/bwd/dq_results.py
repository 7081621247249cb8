"""What the Hopper dQ kernels share: their launch, the row terms, the keys' centre and the epilogue."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed
from jaxflash._core import softmax
from jaxflash._core.scores import Scorer
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Stages
from jaxflash._kernels.hopper.q_stationary import QueryKernel
from jaxflash._kernels.hopper.tuning import Row
from jaxflash._kernels.mosaic import centres
from jaxflash._kernels.mosaic.bwd.dcaptures import empty_sums
from jaxflash._kernels.mosaic.bwd.dq_sums import DqSums
from jaxflash._kernels.mosaic.pre_post import RowTile, count_terms
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


def centre_stages(k: Typed, consumers: int) -> Stages:
    """The keys' centres get one kilobyte if that holds them, since the largest tiles leave no more."""
    width = pl.cdiv(k.shape[-1], 64) * 64
    return Stages(2 if width <= 128 else 1, (width,), jnp.float32, WARPGROUP * consumers)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DqResults(DqSums, QueryKernel):
    saved_gmem: Saved
    key_centres: Any = None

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
        terms = jax.ShapeDtypeStruct((heads, count_terms(saved), batch * rows), jnp.float32)
        writes = {"terms_gmem": terms, **cls.result_types(spec, q, extras)}
        reads = {"d_out_gmem": d_out, "saved_gmem": saved, "centres_gmem": key_centres}
        updates = {"sums_gmem": empty_sums(spec, extras) or None}
        sums, terms, dq, *d_slopes = cls.run(spec, q, k, v, extras, table, writes, reads, updates)
        return dq, terms, d_slopes[0] if d_slopes else None, sums

    def row_tile(self, tile: WorkTile, consumer: Index) -> RowTile:
        """A consumer's rows that are no padding."""
        place, count = self.queries_of(tile, consumer)
        return RowTile(place, self.first_token(tile, consumer), count)

    def before_dp(self, p: jax.Array) -> jax.Array:
        return ptx.settle(p)

    def store_dq(self, number: Index, consumer: Index, dq: jax.Array, scorer: Scorer, left: int = 0) -> None:
        """Scales and stores a consumer's rows, or their columns from `left` on."""
        place, count = self.results_of(self.tile(number), consumer)
        dq = self.scaled(dq, scorer)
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
