"""The dBias kernel, which computes dS again, as in FlashAttention-2 (Dao 2023, arXiv:2307.08691).

a CTA takes one cell of the bias (see `_core/dbias_cells.py`):
    for each (batch, head, block) that is broadcast from it:
        S = Q K^T;  dP = dO V^T;  sum += exp2(S - lse) * (dP - delta)
    store the sum, with no atomics
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.ampere import ptx, tuning
from jaxflash._kernels.ampere.bwd.dq import GradientKernel
from jaxflash._kernels.ampere.kernel import Heads
from jaxflash._kernels.mosaic.bwd.dbias import CellScheduler, CellSums
from jaxflash._kernels.mosaic.launch import usable_sms
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


def run_dbias(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, terms: jax.Array
) -> jax.Array:
    """The cells' partial sums."""
    sizes = _DBias.choose(tuning.DBIAS, spec, extras, heads := Heads.of(spec, q, v))
    scheduler = CellScheduler.of(spec, q, k, extras, (sizes.rows, sizes.block), usable_sms(spec))
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "d_out_gmem": d_out, "terms_gmem": terms}
    writes = {"sums_gmem": scheduler.cells.partial_sums}
    return _DBias.launch(scheduler, sizes, heads, reads, writes, ctas=scheduler.cells.count)[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DBias(CellSums, GradientKernel):
    name = "jaxflash_mma_dbias"

    @classmethod
    def registers(cls, sizes: Any, heads: Heads) -> tuple[float, float]:
        return sizes.block / 2, sizes.block

    def run(self) -> None:
        cell, zeros = lax.axis_index("cta"), ptx.zeros(64, self.sizes.block)
        self.store_cell(cell, 0, self.scheduler.each_member(cell, self.add, jnp.int32(0), zeros)[1])

    def add(self, tile: WorkTile, _: Index, total: jax.Array) -> jax.Array:
        self.copy_held(tile)
        names = self.name_keys(tile, 0)
        for stream in self.streams(tile):
            self.copy_block(stream, 0, names)
        self.cta.commit()
        terms = self.load_terms(tile, 0)
        self.cta.wait()
        self.cta.sync()
        (qk,) = self.matmul(self.held(self.queries), ptx.stage_of(self.keys).T)
        (dp,) = self.matmul(self.held(self.d_outs), ptx.stage_of(self.values).T)
        self.cta.sync()
        scorer, scores = self.score(tile, self.scorers(tile)[0], 0, 0, qk, True)
        return total + self.d_bias(scorer, scores, terms, lambda: dp, tile.existing - self.skip(0))
