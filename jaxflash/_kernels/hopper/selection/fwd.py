"""The forward of selection attention, as in Native Sparse Attention (Yuan et al. 2025, arXiv:2502.11089).

for each work tile (a few tokens, with all the heads of one GQA group):
    for j in the union of their blocks:
        S = Q K_j^T, hidden from the tokens that did not choose j
        m, P = online_softmax(S);  O = O * rescale + P V_j
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index
from jaxflash._core import softmax
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.selection.token_tiles import Step, TokenKernel
from jaxflash._kernels.mosaic.lazy_softmax import Weights


def run_forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras
) -> tuple[jax.Array, ...]:
    per_row = jax.ShapeDtypeStruct((math.prod(q.shape[:3]),), jnp.float32)
    writes = {
        "out_gmem": jax.ShapeDtypeStruct((*per_row.shape, v.shape[-1]), spec.out_dtype),
        "lse_gmem": per_row,
        **({"max_gmem": per_row} if spec.with_max else {}),
    }
    results = _Forward.run(spec, q, k, v, extras, tuning.SELECTION_FORWARD, writes)
    return tuple(x.reshape(*q.shape[:3], *x.shape[1:]) for x in results)


@dataclasses.dataclass(frozen=True)
class _Forward(TokenKernel):
    name = "jaxflash_selection_forward"
    out_gmem: ptx.Ref
    lse_gmem: ptx.Ref
    max_gmem: Any = None

    def consume(self, consumer: Index) -> None:
        self.consume_tiles(lambda number, first: self.attend(consumer, number, first), jnp.int32(0))

    def sinks(self, number: Index, consumer: Index) -> jax.Array | None:
        """Each row's sink, or -inf in padding."""
        if self.extras.sinks is None:
            return None
        tile, row = self.tile(number), ptx.row_index()
        head = jnp.minimum(self.locate(tile, consumer, row)[1], self.q_gmem.shape[2] - 1)
        sinks = ptx.gather_column(self.extras.sinks, tile.batch, head)
        return jnp.where(row < self.count(tile, consumer, tile.existing), sinks, -jnp.inf)

    def attend(self, consumer: Index, number: Index, first: Index) -> Index:
        """Does one tile, whose blocks begin at step `first`. Returns the step after them."""
        dim, v_dim = self.dims
        q_stage = self.gather(self.queries, self.q_gmem, number, consumer).wait()

        def visit(step: Step, state: Any) -> Any:
            out, row_max, row_sum = state
            qk = ptx.matmul(q_stage.factor(dim), step.keys.factor(dim).T).result()
            step.keys.release()
            p, rescale = Weights.online(step.score(qk), row_max)
            out, row_sum = (x * softmax.across(rescale, x) for x in (out, row_sum))
            values = step.values.wait().matrix(v_dim)
            out = ptx.matmul(p.values.astype(self.q_gmem.dtype), values, onto=out).result()
            step.values.release()
            return out, p.row_max, row_sum + p.sums

        start = ptx.zeros(64, v_dim), ptx.zeros(64) - jnp.inf, ptx.zeros(64, 8)
        end, (out, row_max, row_sum) = self.walk(number, consumer, first, visit, start)
        q_stage.release()

        base, rows = softmax.base_for(self.extras), self.rows(number, consumer)
        factor, stats = base.conclude(row_max, row_sum.sum(axis=1), self.sinks(number, consumer))
        out *= softmax.across(factor, out)
        ptx.store_rows(*rows.of(self.out_gmem), out.astype(self.out_gmem.dtype))
        ptx.store_column(*rows.of(self.lse_gmem), base.lse(stats))
        if self.max_gmem is not None:
            ptx.store_column(*rows.of(self.max_gmem), stats.row_max * (1 / base.unit))
        self.tiles[number].release()
        return end
