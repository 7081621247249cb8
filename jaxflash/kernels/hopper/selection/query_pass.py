"""The first pass of selection attention's backward: dQ, and the row terms that the second pass reads."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash import softmax
from jaxflash.indices import Index
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.query_tiles import GradientKernel
from jaxflash.kernels.hopper.rowwise import row_terms
from jaxflash.kernels.hopper.selection.token_tiles import Step, TokenKernel
from jaxflash.spec import Extras, Saved, Spec


def query_pass(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, saved: Saved
) -> tuple[jax.Array, jax.Array]:
    """The terms are `[1, 2, batch * tokens * heads]`."""
    rows = math.prod(q.shape[:3])
    writes = {
        "dq_gmem": jax.ShapeDtypeStruct((rows, q.shape[-1]), spec.dq_dtype(q)),
        "terms_gmem": jax.ShapeDtypeStruct((1, 2, rows), jnp.float32),
    }
    reads = {"d_out_gmem": d_out, "saved_gmem": jax.tree.map(lambda x: x.reshape(rows, *x.shape[3:]), saved)}
    dq, terms = _QueryPass.run(spec, q, k, v, extras, tuning.SELECTION_QUERY_PASS, writes, reads)
    return dq.reshape(q.shape), terms


@dataclasses.dataclass(frozen=True)
class _QueryPass(TokenKernel, GradientKernel):
    name = "jaxflash_selection_queries"
    held = ("queries", "d_outs")
    saved_gmem: Saved
    dq_gmem: Any

    def consume(self, consumer: Index) -> None:
        self.follow(lambda number, first: self.differentiate(consumer, number, first), jnp.int32(0))

    def differentiate(self, consumer: Index, number: Index, first: Index) -> Index:
        """Does one tile, whose blocks begin at step `first`. Returns the step after them."""
        dim, v_dim, dtype = self.k_gmem.shape[-1], self.v_gmem.shape[-1], self.q_gmem.dtype
        q_slot = self.gather(self.queries, self.q_gmem, number, consumer)
        do_slot = self.gather(self.d_outs, self.d_out_gmem, number, consumer)
        scorer = self.scoring.scorer(self.tile(number), 0)
        rows = self.rows(number, consumer)
        shift, delta = row_terms(self.saved_gmem, rows, dtype, self.terms_gmem)
        q, d_out = q_slot.wait().factor(dim), do_slot.wait().factor(v_dim)

        def visit(step: Step, dq: jax.Array) -> jax.Array:
            products = ptx.matmul(q, step.keys.factor(dim).T)
            d_weights = ptx.matmul(d_out, step.values.wait().factor(v_dim).T)
            scores = step.score(products.result(later=1))
            weights = ptx.settle(scores.weights(softmax.across(shift, scores.values)))
            d_scores = scorer.d_scores(weights, d_weights.result(), softmax.across(delta, weights))
            step.values.release()
            dq = ptx.matmul(d_scores.astype(dtype), step.keys.matrix(dim), onto=dq).result()
            step.keys.release()
            return dq

        end, dq = self.walk(number, consumer, first, visit, ptx.zeros(64, dim))
        q_slot.release()
        do_slot.release()
        dq = dq if self.schedule.spec.raw_dq else (dq * scorer.scale).astype(dtype)
        ptx.store_rows(*self.rows(number, consumer).of(self.dq_gmem), dq)
        self.tiles[number].release()
        return end
