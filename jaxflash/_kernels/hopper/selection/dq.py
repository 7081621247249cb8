"""The dQ kernel of selection attention, for Native Sparse Attention (Yuan et al. 2025, arXiv:2502.11089).

for each work tile, as in the forward:
    delta = rowsum(dO * O), stored with the lse for the dKV kernel
    for j in the union of its tokens' blocks:
        S = Q K_j^T;  dP = dO V_j^T;  dS = exp2(S - lse) * (dP - delta);  dQ += dS K_j
"""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index
from jaxflash._core import softmax
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.q_stationary import GradientKernel
from jaxflash._kernels.hopper.selection.token_tiles import Step, TokenKernel
from jaxflash._kernels.mosaic.pre_post import row_terms


def run_dq(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, saved: Saved
) -> tuple[jax.Array, jax.Array]:
    """dQ, and the `row_terms` as `[1, 2, batch * tokens * heads]`."""
    rows = math.prod(q.shape[:3])
    writes = {
        "dq_gmem": jax.ShapeDtypeStruct((rows, q.shape[-1]), spec.dq_dtype(q)),
        "terms_gmem": jax.ShapeDtypeStruct((1, 2, rows), jnp.float32),
    }
    reads = {"d_out_gmem": d_out, "saved_gmem": jax.tree.map(lambda x: x.reshape(rows, *x.shape[3:]), saved)}
    dq, terms = _Dq.run(spec, q, k, v, extras, tuning.SELECTION_DQ, writes, reads)
    return dq.reshape(q.shape), terms


@dataclasses.dataclass(frozen=True)
class _Dq(TokenKernel, GradientKernel):
    name = "jaxflash_selection_dq"
    held = ("queries", "d_outs")
    saved_gmem: Saved
    dq_gmem: ptx.Ref

    def consume(self, consumer: Index) -> None:
        self.consume_tiles(lambda number, first: self.differentiate(consumer, number, first), jnp.int32(0))

    def differentiate(self, consumer: Index, number: Index, first: Index) -> Index:
        """Does one tile, whose blocks begin at step `first`. Returns the step after them."""
        (dim, v_dim), dtype = self.dims, self.q_gmem.dtype
        q_stage = self.gather(self.queries, self.q_gmem, number, consumer)
        do_stage = self.gather(self.d_outs, self.d_out_gmem, number, consumer)
        scorer = self.scoring.scorer(self.tile(number), 0)
        rows = self.rows(number, consumer)
        shift, delta = row_terms(self.saved_gmem, rows, dtype, self.terms_gmem)
        q, d_out = q_stage.wait().factor(dim), do_stage.wait().factor(v_dim)

        def visit(step: Step, dq: jax.Array) -> jax.Array:
            qk = ptx.matmul(q, step.keys.factor(dim).T)
            dp = ptx.matmul(d_out, step.values.wait().factor(v_dim).T)
            scores = step.score(qk.result(later=1))
            p = ptx.settle(scores.weights(softmax.across(shift, scores.values)))
            ds = scorer.d_scores(p, dp.result(), softmax.across(delta, p))
            step.values.release()
            dq = ptx.matmul(ds.astype(dtype), step.keys.matrix(dim), onto=dq).result()
            step.keys.release()
            return dq

        end, dq = self.walk(number, consumer, first, visit, ptx.zeros(64, dim))
        q_stage.release()
        do_stage.release()
        dq = dq if self.spec.raw_dq else (dq * scorer.scale).astype(dtype)
        ptx.store_rows(*self.rows(number, consumer).of(self.dq_gmem), dq)
        self.tiles[number].release()
        return end
