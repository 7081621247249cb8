"""The dQ kernel, with three matmuls a block, after FlashAttention-2 (Dao 2023, arXiv:2307.08691).

for each work tile (64 queries a consumer):
    delta = rowsum(dO * O), stored with the lse for the dKV kernel
    for j in blocks of keys:
        S = Q K_j^T;  dP = dO V_j^T;  P = exp2(S - lse);  dS = P * (dP - delta);  dQ += dS K_j
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, Typed
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.bwd.dq_results import DqResults, centre_stages
from jaxflash._kernels.hopper.pipeline import Stages, pass_over
from jaxflash._kernels.hopper.q_stationary import GradientKernel
from jaxflash._kernels.mosaic.lazy_softmax import partial_row_sums
from jaxflash._kernels.mosaic.pre_post import row_terms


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
    """See `DqResults.run_dq`."""
    kernel = _Dq if key_centres is None else _CentredDq
    return kernel.run_dq(spec, q, k, v, extras, tuning.DQ, d_out, saved, key_centres)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Dq(DqResults, GradientKernel):
    name = "jaxflash_backward_dq"

    def produce(self, producer: Index) -> None:
        held = (self.queries, self.q_gmem), (self.d_outs, self.d_out_gmem)
        self.fetch_in_order(held, [(self.values, self.v_gmem)], [self.saved_gmem.out], self.fetch_centre)

    def consume(self, consumer: Index) -> None:
        self.consume_tiles(lambda number, first: self.differentiate(consumer, number, first), jnp.int32(0))

    def differentiate(self, consumer: Index, number: Index, first: Index) -> Index:
        """Does one tile, whose blocks begin at step `first`. Returns the step after them."""
        (dim, v_dim), dtype = self.dims, self.q_gmem.dtype
        tile = self.tile(number)
        head, skip = self.share(tile, consumer)
        scorer = self.scoring.scorer(tile, head)
        terms = row_terms(self.saved_gmem, self.row_tile(tile, consumer), dtype, self.terms_gmem)
        sub_range, end = self.scheduler.sub_range(tile, skip), first + ptx.uniform(tile.range.blocks)

        stages = [
            pipeline[number * self.sizes.consumers + consumer].wait()
            for pipeline in (self.queries, self.d_outs)
        ]
        q, d_out = stages[0].factor(dim), stages[1].factor(v_dim)
        patch = functools.partial(self.patch_in_order, number, consumer, first)

        def step(block: Index, sums: tuple[Any, ...]) -> tuple[Any, ...]:
            dq, options, residue = sums
            k_stage = self.keys[first + block].wait()
            v_stage = self.values[first + block]
            qk = ptx.matmul(q, k_stage.factor(dim).T)
            dp = ptx.matmul(d_out, v_stage.wait().factor(v_dim).T)
            here, scores = self.scoring.score(
                scorer, qk.result(later=1), lambda: patch(block), sub_range.masks(block)
            )

            def wait_for_dp() -> jax.Array:
                product = dp.result()
                v_stage.release()
                return product

            ds, options = self.d_scores(
                self.tile(number), consumer, here, scores, terms, wait_for_dp, options
            )
            pending = ptx.matmul(ds.astype(dtype), k_stage.matrix(dim), onto=dq)
            if residue is not None:  # dS's own rounding stays in dQ, as in plain attention.
                residue = ptx.settle(residue + partial_row_sums(ds))
            dq = pending.result()
            k_stage.release()
            return dq, options, residue

        pass_over(first, first + sub_range.begin, self.keys, self.values)
        zeros = ptx.zeros(64, dim), self.no_option_sums(self.tile(number), consumer)
        residue = None if self.centres_gmem is None else ptx.zeros(64, 8)
        dq, options, residue = lax.fori_loop(sub_range.begin, sub_range.end, step, (*zeros, residue))
        for stage in stages:
            stage.release()
        pass_over(first + sub_range.end, end, self.keys, self.values)

        self.store_option_sums(self.tile(number), consumer, options)
        dq = dq if residue is None else self.centred(number, dq, residue.sum(axis=1))
        self.store_dq(number, consumer, self.without_padding(dq, terms), scorer)
        self.tiles[number].release()
        return end


class _CentredDq(_Dq):
    @classmethod
    def pipelines(cls, sizes: tuning.QueryTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        return super().pipelines(sizes, k, v) | {"key_centres": centre_stages(k, sizes.consumers)}
