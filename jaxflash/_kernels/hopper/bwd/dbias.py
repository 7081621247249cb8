"""The dBias kernel, which computes dS again, as in FlashAttention-2 (Dao 2023, arXiv:2307.08691).

for each cell of the bias (see `_core/dbias_cells.py`):
    for each (batch, head, block) that is broadcast from it:
        S = Q K^T;  dP = dO V^T;  sum += exp2(S - lse) * (dP - delta)
    store the sum, with no atomics
"""

import dataclasses

import jax

from jaxflash._base.indices import Index
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.q_stationary import GradientKernel
from jaxflash._kernels.mosaic.bwd.dbias import CellScheduler, CellSums
from jaxflash._kernels.mosaic.launch import usable_sms
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


def run_dbias(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, terms: jax.Array
) -> jax.Array:
    """The cells' partial sums."""
    sizes = _DBias.choose(tuning.DBIAS, spec, k, v, extras)
    scheduler = CellScheduler.of(spec, q, k, extras, (64 * sizes.consumers, sizes.keys), usable_sms(spec))
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "d_out_gmem": d_out, "terms_gmem": terms}
    return _DBias.launch(scheduler, sizes, reads, {"sums_gmem": scheduler.cells.partial_sums})[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DBias(CellSums, GradientKernel):
    """Both roles work a cell's members out for themselves."""

    name = "jaxflash_backward_dbias"

    def produce(self, producer: Index) -> None:
        def fetch(tile: WorkTile, step: Index, _: None) -> None:
            self.fetch_keys(step, tile, tile.range.origin, True, None)
            self.fetch_queries(step, tile, (self.queries, self.q_gmem), (self.d_outs, self.d_out_gmem))
            self.values[step].acquire().fetch(self.v_gmem, self.keys_from(tile, tile.range.origin)[0], None)

        self.scheduler.each_cell(lambda cell, step: self.scheduler.each_member(cell, fetch, step, None)[0])

    def consume(self, consumer: Index) -> None:
        dim, v_dim = self.dims

        def add(tile: WorkTile, step: Index, total: jax.Array) -> jax.Array:
            (head, skip), terms = self.share(tile, consumer), self.load_terms(tile, consumer)
            own = step * self.sizes.consumers + consumer
            stages = self.queries[own], self.keys[step], self.d_outs[own], self.values[step]
            q, k, d_out, v = (
                stage.wait().factor(n) for stage, n in zip(stages, (dim, dim, v_dim, v_dim), strict=True)
            )
            qk, dp = ptx.matmul(q, k.T), ptx.matmul(d_out, v.T)
            patch = self.patch(tile, consumer, step, tile.range.origin)
            scorer, scores = self.scoring.score(
                self.scoring.scorer(tile, head), qk.result(later=1), lambda: patch, True
            )
            total = ptx.settle(total + self.d_bias(scorer, scores, terms, dp.result, tile.existing - skip))
            for stage in stages:
                stage.release()
            return total

        def one(cell: Index, step: Index) -> Index:
            step, total = self.scheduler.each_member(cell, add, step, ptx.zeros(64, self.sizes.keys))
            self.store_cell(cell, consumer, total)
            return step

        self.scheduler.each_cell(one)
