"""The tangent kernel of forward mode, with six matmuls a block. `_core/tangent.py` has the maths.

for j in the tile's blocks:
    S = Q K_j^T;  S' = Q' K_j^T + Q K'_j^T;  P = exp2(S - lse);  W = P * S'
    O += P V_j;  O' += W V_j + P V'_j
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxflash._base.indices import Flag, Index
from jaxflash._core import tangent
from jaxflash._core.spec import Extras, Spec, Tangents
from jaxflash._kernels.ampere import ptx, tuning
from jaxflash._kernels.ampere.kernel import Buffers, Heads
from jaxflash._kernels.ampere.q_stationary import QueryKernel
from jaxflash._kernels.mosaic.launch import usable_sms
from jaxflash._kernels.mosaic.lazy_softmax import partial_row_sums
from jaxflash._kernels.mosaic.tangent_sums import Sums, TangentResults
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


def push_forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, given: Tangents
) -> tuple[jax.Array, ...]:
    heads = Heads.of(spec, q, v)
    sizes = _Tangent.choose(tuning.TANGENT, spec, extras, heads)
    scheduler = _Tangent.scheduler_for(spec, q, k, extras, sizes.rows, sizes.block)
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "given_gmem": given}
    writes = _Tangent.result_types(spec, q, v)
    return _Tangent.launch(scheduler.planned(sizes.ctas * usable_sms(spec)), sizes, heads, reads, writes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tangent(TangentResults, QueryKernel):
    name = "jaxflash_mma_tangent"
    query_dots: ptx.Ref
    key_dots: ptx.Ref
    value_dots: ptx.Ref

    @classmethod
    def buffers(cls, sizes: Any, heads: Heads) -> Buffers:
        q = heads.buffer(sizes.consumers, sizes.height, heads.dim)
        k, v = (heads.buffer(sizes.stages, sizes.block, dim) for dim in (heads.dim, heads.v_dim))
        return {"queries": q, "query_dots": q, "keys": k, "key_dots": k, "values": v, "value_dots": v}

    @classmethod
    def registers(cls, sizes: Any, heads: Heads) -> tuple[float, float]:
        """In fp32, P and W keep their width on the way into their matmuls, and come in two parts."""
        scores = sizes.consumers * sizes.block
        return 2 * sizes.rows * heads.v_dim / 128 + 3 * scores * (heads.dtype.itemsize == 4), scores

    def work(self, tile: WorkTile) -> None:
        given, consumers = self.given_gmem, range(self.sizes.consumers)
        self.copy_queries(tile, (self.queries, self.q_gmem), (self.query_dots, given.q_dot))
        scorers, (left, width) = self.scorers(tile), self.own_columns(self.dims[1])
        terms = [self.load_terms(tile, i) for i in consumers]
        of_tangents = dataclasses.replace(
            self, k_gmem=given.k_dot, v_gmem=given.v_dot, keys=self.key_dots, values=self.value_dots
        )
        (k, v), (k_dot, v_dot) = self.streams(tile), of_tangents.streams(tile)

        def step(
            masked: Flag, visit: Index, take: Callable[[int], ptx.Padded], sums: list[Sums]
        ) -> list[Sums]:
            qk = self.matmul(self.held(self.queries) + self.held(self.query_dots), take(0).T)
            qk_dot = self.matmul(self.held(self.queries), take(1).T, qk[len(consumers) :])

            def weigh(i: int) -> tuple[jax.Array, ...]:
                here, scores = self.score(tile, scorers[i], i, visit, qk[i], masked)
                p = self.as_rounded(terms[i].weights(scores))
                w = self.as_rounded(tangent.weighted(here, scores, p, qk_dot[i]))
                row_sums = sums[i].row_sum + partial_row_sums(p), sums[i].lse_dot + partial_row_sums(w)
                return here.dropped(p), here.dropped(w), *row_sums

            p, w, *row_sums = zip(*map(weigh, consumers), strict=True)
            onto = [x.out for x in sums] + [x.out_dot for x in sums]
            both = self.matmul([*p, *w], take(2).columns(left, width), onto)
            out_dot = self.matmul(p, take(3).columns(left, width), both[len(p) :])
            return [*map(Sums, both, out_dot, *row_sums)]

        empty = [Sums.empty(width) for _ in consumers]
        for i, sums in enumerate(self.walk(tile, [k, k_dot, v, v_dot], step, empty, masked_apart=False)):
            self.finish(tile, i, terms[i], sums, left)
