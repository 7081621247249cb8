"""The dBias kernel, which computes dS again, as in FlashAttention-2 (Dao 2023, arXiv:2307.08691).

for each cell of the bias (see `_core/dbias_cells.py`):
    for each (batch, head, block) that is broadcast from it:
        S = Q K^T;  dP = dO V^T;  sum += exp2(S - lse) * (dP - delta)
    store the sum, with no atomics
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import least
from jaxflash._base.indices import Index
from jaxflash._core import softmax
from jaxflash._core.block_range import BlockRange
from jaxflash._core.dbias_cells import Cells
from jaxflash._core.seqlens import read_sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.q_stationary import GradientKernel
from jaxflash._kernels.mosaic.launch import tunes, usable_sms
from jaxflash._kernels.mosaic.pre_post import DELTA, weights_of_rows
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile


def run_dbias(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, terms: jax.Array
) -> jax.Array:
    """The cells' partial sums."""
    (batch, q_rows, heads, _), (_, kv_rows, kv_heads, _) = q.shape, k.shape
    sizes = _DBias.choose(tuning.DBIAS, spec, k, v, extras)
    block = 64 * sizes.consumers, sizes.keys
    enough = tuning.BIAS_WAVES * usable_sms(spec) if tunes() else 1
    cells = Cells(extras.bias, batch, heads, q_rows, kv_rows, *block, enough)
    grid = least(cells.count, usable_sms(spec))
    scheduler = _CellScheduler(
        spec, extras, batch, q_rows, kv_rows, "q", *block, heads, heads // kv_heads, grid, cells=cells
    )
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "d_out_gmem": d_out, "terms_gmem": terms}
    return _DBias.launch(scheduler, sizes, reads, {"sums_gmem": cells.partial_sums})[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _CellScheduler(TileScheduler):
    """Each member of a cell is a tile that meets one block. Both roles work those out for themselves."""

    cells: Cells
    meets_padding: ClassVar[bool] = True

    @property
    def uneven(self) -> bool:
        return False

    @property
    def keys_aligned(self) -> bool:
        return True

    def each_cell(self, work: Callable[[Index, Index], Index]) -> None:
        """Runs `step = work(cell, step)` for each cell that falls to this CTA."""
        first = jnp.int32(lax.axis_index("cta")), jnp.int32(0)
        lax.while_loop(lambda c: c[0] < self.cells.count, lambda c: (c[0] + self.grid, work(*c)), first)

    def each_member[T](
        self, cell: Index, work: Callable[[WorkTile, Index, T], T], step: Index, state: T
    ) -> Any:
        """Runs `state = work(tile, step, state)` and counts a step, for each member that is within reach."""

        def visit(member: Index, carry: tuple[Index, T]) -> tuple[Index, T]:
            batch, head, top, key = self.cells.block(cell, member)
            sequence = read_sequence(self.spec, self.extras, batch, 0, self.q_rows, self.kv_rows)
            tile = WorkTile(batch, head, top, 0, sequence.q.stop - top, sequence, BlockRange(key, 1, 1, 0))
            seen = sequence.sees_some(top, top + self.tile_rows, key, key + self.block_rows)
            seen = ptx.uniform(seen.astype(jnp.int32)) > 0
            return lax.cond(seen, lambda: (carry[0] + 1, work(tile, *carry)), lambda: carry)

        return lax.fori_loop(*self.cells.members(cell), visit, (step, state))


@dataclasses.dataclass(frozen=True)
class _DBias(GradientKernel):
    name = "jaxflash_backward_dbias"
    scheduler: _CellScheduler
    sums_gmem: ptx.Ref

    def produce(self, producer: Index) -> None:
        def fetch(tile: WorkTile, step: Index, _: None) -> None:
            self.fetch_keys(step, tile, tile.range.origin, True, None)
            self.fetch_queries(step, tile, (self.queries, self.q_gmem), (self.d_outs, self.d_out_gmem))
            self.values[step].acquire().fetch(self.v_gmem, self.keys_from(tile, tile.range.origin)[0], None)

        self.scheduler.each_cell(lambda cell, step: self.scheduler.each_member(cell, fetch, step, None)[0])

    def consume(self, consumer: Index) -> None:
        dim, v_dim = self.dims

        def add(tile: WorkTile, step: Index, total: jax.Array) -> jax.Array:
            (head, skip), token = self.share(tile, consumer), self.first_token(tile, consumer)
            terms = [
                ptx.load_column(self.terms_gmem.at[head, i], token, tile.existing - skip)
                for i in range(self.terms_gmem.shape[1])
            ]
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
            p = weights_of_rows(scores, terms)
            ds = scorer.d_scores(p, dp.result(), softmax.across(terms[DELTA], total))
            ds = scores.through_function(ds)
            # Padding comes as it is, and may be NaN.
            exists = softmax.across(ptx.row_index(), total) < tile.existing - skip
            total = ptx.settle(total + jnp.where(exists & (p != 0), ds, 0.0))
            for stage in stages:
                stage.release()
            return total

        def one(cell: Index, step: Index) -> Index:
            step, total = self.scheduler.each_member(cell, add, step, ptx.zeros(64, self.sizes.keys))
            plane, top, left = self.scheduler.cells.place(cell)
            sums, top = self.sums_gmem.at[plane, :, pl.ds(left, self.sizes.keys)], top + 64 * consumer
            ptx.store_rows(sums, top, sums.shape[0] - top, total.astype(sums.dtype))
            return step

        self.scheduler.each_cell(one)
