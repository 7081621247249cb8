"""The dQ kernel, with three matmuls a block, after FlashAttention-2 (Dao 2023, arXiv:2307.08691).

for each work tile (64 queries a consumer):
    delta = rowsum(dO * O), stored with the lse for the dKV kernel
    for j in blocks of keys:
        S = Q K_j^T;  dP = dO V_j^T;  P = exp2(S - lse);  dS = P * (dP - delta);  dQ += dS K_j
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed
from jaxflash._core import softmax
from jaxflash._core.options import traits
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.bwd.dcaptures import ArraySums, empty_sums
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Stage, Stages, pass_over
from jaxflash._kernels.hopper.q_stationary import GradientKernel
from jaxflash._kernels.mosaic import centres
from jaxflash._kernels.mosaic.lazy_softmax import partial_row_sums
from jaxflash._kernels.mosaic.pre_post import DELTA, SHIFT, RowTile, count_terms, row_terms, weights_of_rows
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, WorkTile
from jaxflash._kernels.mosaic.tile_scores import Patch


def run_dq(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    d_out: jax.Array,
    saved: Saved,
    key_centres: jax.Array | None,
) -> tuple[Any, ...]:
    """dQ, the `row_terms` of every query that is no padding, `Gradients.d_slopes`, and the arrays' sums."""
    batch, rows, heads, _ = q.shape
    per_row = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    writes = {
        "dq_gmem": jax.ShapeDtypeStruct(q.shape, spec.dq_dtype(q)),
        "terms_gmem": jax.ShapeDtypeStruct((heads, count_terms(saved), batch * rows), jnp.float32),
        **({"d_slopes_gmem": per_row} if traits(spec, extras).wants_row_gradient else {}),
    }
    reads = {"d_out_gmem": d_out, "saved_gmem": saved, "centres_gmem": key_centres}
    kernel = _Dq if key_centres is None else _CentredDq
    updates = {"sums_gmem": empty_sums(spec, extras) or None}
    sums, dq, terms, *d_slopes = kernel.run(spec, q, k, v, extras, tuning.DQ, writes, reads, updates)
    return dq, terms, d_slopes[0] if d_slopes else None, sums


@dataclasses.dataclass(frozen=True)
class _Dq(GradientKernel):
    name = "jaxflash_backward_dq"
    saved_gmem: Saved
    dq_gmem: ptx.Ref
    sums_gmem: Mapping[int, ptx.Ref]
    centres_gmem: ptx.Ref
    key_centres: Any = None
    d_slopes_gmem: Any = None

    def produce(self, producer: Index) -> None:
        def fetch(number: Index, tile: WorkTile, next_work: NextWork, step: Index) -> tuple[Index, Index]:
            self.prefetch(tile, self.q_gmem, self.d_out_gmem, self.saved_gmem.out)

            def block(visit: Index, _: None) -> None:
                key = self.scheduler.block_row(tile, visit)
                masked = visit < tile.range.masked_blocks
                extent = self.extent_of_keys(tile, key, masked)
                self.fetch_keys(step + visit, tile, key, masked, extent)
                self.values[step + visit].acquire().fetch(self.v_gmem, self.keys_from(tile, key)[0], extent)
                streams = (self.queries, self.q_gmem), (self.d_outs, self.d_out_gmem)
                # The tile is read anew, or its addresses would be worked out before the loop, and spill.
                pl.when(visit == 0)(lambda: self.fetch_queries(number, self.tile(number), *streams))

            work_index, _ = next_work.during(tile.range.blocks, block, None)
            if self.centres_gmem is not None:
                self.fetch_centre(self.key_centres[number].acquire(), tile)
            return work_index, step + tile.range.blocks

        self.schedule_tiles(fetch, jnp.int32(0))

    def fetch_centre(self, stage: Stage, tile: WorkTile) -> None:
        *_, kv_heads, dim = self.k_gmem.shape
        row = centres.row_of(tile, self.extras, self.scoring.kv_head(tile), kv_heads)
        ptx.fetch_vector(self.centres_gmem, row * dim, dim, stage.ref, 0.0)
        stage.full.await_copies()
        stage.publish()

    def consume(self, consumer: Index) -> None:
        self.consume_tiles(lambda number, first: self.differentiate(consumer, number, first), jnp.int32(0))

    def differentiate(self, consumer: Index, number: Index, first: Index) -> Index:
        """Does one tile, whose blocks begin at step `first`. Returns the step after them."""
        (dim, v_dim), dtype = self.dims, self.q_gmem.dtype
        tile = self.tile(number)
        (head, skip), (place, count) = self.share(tile, consumer), self.queries_of(tile, consumer)
        scorer = self.scoring.scorer(tile, head)
        rows = RowTile(place, self.first_token(tile, consumer), count)
        terms = row_terms(self.saved_gmem, rows, dtype, self.terms_gmem)
        sub_range, end = self.scheduler.sub_range(tile, skip), first + ptx.uniform(tile.range.blocks)

        stages = [
            pipeline[number * self.sizes.consumers + consumer].wait()
            for pipeline in (self.queries, self.d_outs)
        ]
        q, d_out = stages[0].factor(dim), stages[1].factor(v_dim)

        def patch(block: Index) -> Patch:
            tile = self.tile(number)
            return self.patch(tile, consumer, first + block, self.scheduler.block_row(tile, block))

        def arrays() -> ArraySums:
            return ArraySums(self.spec, self.extras, self.sums_gmem, consumer, self.tile(number).batch)

        def without_padding(x: jax.Array) -> jax.Array:
            """A score function may make NaN of a padded row, and one that segment ids mark is not zeroed."""
            if not (traits(self.spec, self.extras).may_make_nan or self.extras.hides_by_tables):
                return x
            return jnp.where(softmax.across(terms[SHIFT] != -jnp.inf, x), x, 0.0)

        def step(block: Index, sums: tuple[Any, ...]) -> tuple[Any, ...]:
            dq, d_slope, held, residue = sums
            k_stage = self.keys[first + block].wait()
            v_stage = self.values[first + block]
            qk = ptx.matmul(q, k_stage.factor(dim).T)
            dp = ptx.matmul(d_out, v_stage.wait().factor(v_dim).T)
            here, scores = self.scoring.score(
                scorer, qk.result(later=1), lambda: patch(block), sub_range.masks(block)
            )
            p = weights_of_rows(scores, terms)
            # The chain rule's factors go in early, unless a gradient needs dS without them.
            early = d_slope is None and not held
            p = ptx.settle(scores.to_qk(p) if early else p)
            dp = dp.result()
            v_stage.release()
            ds = here.d_scores(p, dp, softmax.across(terms[DELTA], p))
            if held:
                held = arrays().add(held, scores, without_padding(ds))
            if not early:
                ds = scores.through_function(ds)
                d_slope = None if d_slope is None else d_slope + here.d_slope(ds, scores)
                ds = scores.through_transforms(ds)
            pending = ptx.matmul(ds.astype(dtype), k_stage.matrix(dim), onto=dq)
            if residue is not None:  # dS's own rounding stays in dQ, as in plain attention.
                residue = ptx.settle(residue + partial_row_sums(ds))
            dq = pending.result()
            k_stage.release()
            return dq, d_slope, held, residue

        pass_over(first, first + sub_range.begin, self.keys, self.values)
        zeros = ptx.zeros(64, dim), None if self.d_slopes_gmem is None else ptx.zeros(64), arrays().start()
        residue = None if self.centres_gmem is None else ptx.zeros(64, 8)
        dq, d_slope, held, residue = lax.fori_loop(sub_range.begin, sub_range.end, step, (*zeros, residue))
        for stage in stages:
            stage.release()
        pass_over(first + sub_range.end, end, self.keys, self.values)

        place, count = self.results_of(self.tile(number), consumer)
        arrays().finish(held)
        dq = without_padding(dq if residue is None else self.centred(number, dq, residue.sum(axis=1)))
        dq = dq if self.spec.raw_dq else (dq * scorer.scale).astype(dtype)
        ptx.store_rows(*ptx.from_place(self.dq_gmem, place), count, dq)
        if d_slope is not None:
            ptx.store_column(*ptx.from_place(self.d_slopes_gmem, place), count, d_slope)
        self.tiles[number].release()
        return end

    def centred(self, number: Index, dq: jax.Array, residue: jax.Array) -> jax.Array:
        """Takes out each row's sum of dS times the keys' centre, in pieces that fit the registers."""
        stage, pieces = self.key_centres[number].wait(), []
        for left in range(0, dq.shape[1], 64):
            piece = dq[:, left : left + 64]
            centre = ptx.read_across(stage.ref.at[pl.ds(left, piece.shape[1])])
            pieces.append(ptx.settle(piece - softmax.across(residue, piece) * centre))
        stage.release()
        return jnp.concatenate(pieces, axis=1)


class _CentredDq(_Dq):
    @classmethod
    def pipelines(cls, sizes: tuning.QueryTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        """The centres get one kilobyte, which is all that the largest tiles leave."""
        width = pl.cdiv(k.shape[-1], 64) * 64
        key_centres = Stages(min(256 // width, 2), (width,), jnp.float32, WARPGROUP * sizes.consumers)
        return super().pipelines(sizes, k, v) | {"key_centres": key_centres}
