"""A fused backward that does most of its own preprocess and postprocess, in the shadow of its matmuls.

As kernels of their own those run at the speed of memory, with the tensor cores idle. Here head groups take
turns, and during each tile the producer's idle warps do its share of the rows of two other turns:

    tile of turn t:  wait until turn t - lag has finished
                     consumers:   dK, dV and dQ, as in `fused.py`
                     idle warps:  round the dQ of turn t - lag;  zero the sum and find the terms of t + lag

So one count for each turn is all that CTAs share. The first and the last `lag` turns are left to the ordinary
kernels. A tile waits only for lower work indices, and a CTA draws even its first from the counter, so no wait
is for a CTA that has yet to get an SM.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import greatest, least
from jaxflash._base.indices import Index, Typed, ceil_divide, divide
from jaxflash._core.seqlens import read_scale
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._core.split_kv import share
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.bwd.fused import IDLE_WARPS, CentredFusedBackward
from jaxflash._kernels.hopper.kv_stationary import Call
from jaxflash._kernels.hopper.pipeline import Pipeline, Stages
from jaxflash._kernels.mosaic import pre_post
from jaxflash._kernels.mosaic.launch import Launch
from jaxflash._kernels.mosaic.pre_post import RowTile
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowsInTurn(CentredFusedBackward):
    """`finished_gmem` counts, for each turn, the idle warps that have seen one of its tiles to the end."""

    table = tuning.FUSED_BACKWARD_IN_TURN
    lag: Index
    saved_gmem: Saved
    finished_gmem: ptx.Ref
    rounded_gmem: ptx.Ref
    landings: Pipeline  # Each idle warp has a stage to itself.

    @staticmethod
    def serves(spec: Spec, q: Typed, extras: Extras, saved: Saved) -> bool:
        return not extras.packed and q.dtype == saved.out.dtype == saved.d_out.dtype == spec.dq_dtype(q)

    @classmethod
    def pipelines(cls, sizes: tuning.KeyTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        landings = Stages(IDLE_WARPS, ptx.Landing.shape(k.shape[-1], v.shape[-1]), jnp.float32, 1)
        return super().pipelines(sizes, k, v) | {"landings": landings}

    @classmethod
    def gradients_of(
        cls, call: Call, saved: Saved, sizes: tuning.KeyTiles, reads: dict[str, Any]
    ) -> tuple[jax.Array, ...]:
        spec, q, k, _, extras, _ = call
        scheduler = dataclasses.replace(cls.schedule(call, sizes), draws_first=True)
        turns, heads = scheduler.batch * scheduler.head_groups, q.shape[2] // scheduler.head_groups
        # No tile may wait for one that counts once for each of its splits, or that goes beside it.
        likely = tuning.LAG_HALF_WAVES[scheduler.uneven] * scheduler.grid // 2
        between = greatest(likely, scheduler.cut, scheduler.late_tiles)
        lag = least(pl.cdiv(between, pl.cdiv(k.shape[1], scheduler.tile_rows)) + 1, turns)
        counters = [jax.ShapeDtypeStruct((n,), jnp.int32) for n in (turns, 1)]
        first = pre_post.preprocess_first(q, saved, lag * heads)
        (terms, dq_sum), (finished, counter) = first.beside(
            Launch("jaxflash_counters", _zero, (), counters)
        ).run()[1]
        reads = reads | {"saved_gmem": saved, "lag": lag}
        writes = {"rounded_gmem": jax.ShapeDtypeStruct(q.shape, q.dtype)}
        updates = {"terms_gmem": terms, "dq_gmem": dq_sum, "finished_gmem": finished}
        terms, dq_sum, _, dq, dk, dv = cls.run_on(scheduler, call, sizes, reads, writes, updates, counter)
        return terms, pre_post.postprocess_last(spec, extras, dq_sum, dq, lag * heads), dk, dv

    def turn_of(self, tile: WorkTile) -> Index:
        return tile.batch * self.scheduler.head_groups + tile.head_group

    def before_tile(self, tile: WorkTile) -> None:
        earlier = self.turn_of(tile) - self.lag
        counter = self.finished_gmem.at[pl.ds(jnp.maximum(earlier, 0), 1)]
        ptx.await_count(counter, ptx.last_warps(IDLE_WARPS)[1] * self.scheduler.tiles_each, earlier >= 0)

    def during_tile(self, number: Index) -> None:
        tile, (warp, warps) = self.tile(number), ptx.last_warps(IDLE_WARPS)
        rank = ceil_divide(tile.top, self.scheduler.tile_rows)  # After `kv_starts`, the first may be short.
        begin, end = share(self.heads * ceil_divide(self.q_gmem.shape[1], 8), rank, self.scheduler.tiles_each)
        end = end if tile.split is None else jnp.where(tile.split == 0, end, begin)
        end = ptx.uniform(end)

        def step(run: Index) -> Index:
            self.do_rows(number, warp, run)
            return run + warps

        lax.while_loop(lambda run: run < end, step, ptx.uniform(begin + warp))

    def rows_of(self, number: Index, turns_on: Index, run: Index) -> RowTile:
        """One of the runs of eight rows that another turn has in its heads. It is empty if there is none."""
        (_, rows, heads, _), turn = self.q_gmem.shape, ptx.uniform(self.turn_of(self.tile(number))) + turns_on
        exists = (turn >= 0) & (turn < self.finished_gmem.shape[0])
        member, run = divide(run, ceil_divide(rows, 8))
        batch, head = divide(jnp.where(exists, turn, 0) * self.heads + member, heads)
        return RowTile((batch, 8 * run, head), batch * rows + 8 * run, jnp.where(exists, rows - 8 * run, 0))

    def do_rows(self, number: Index, warp: Index, run: Index) -> None:
        ahead, behind = self.rows_of(number, self.lag, run), self.rows_of(number, -self.lag, run)
        saved, tokens = self.saved_gmem, self.terms_gmem.shape[2]

        def sums(rows: RowTile) -> tuple[Any, Index, Index]:
            return self.dq_gmem, rows.head * tokens + rows.token, rows.count

        landing = ptx.Landing(
            self.landings[warp].ref, sums(behind), (ahead.of(saved.d_out), ahead.of(saved.out))
        )
        landing.fetch()
        lse = ptx.load_eight(ahead.of(saved.lse), -jnp.inf)
        ptx.zero_eight(sums(ahead))
        for i, term in enumerate(pre_post.terms_from(lse, landing.dots())):
            ptx.store_eight((self.terms_gmem.at[ahead.head, i], ahead.token, ahead.count), term)
        landing.store_sums(read_scale(self.spec, self.extras, behind.place[0]), behind.of(self.rounded_gmem))

    def after_tile(self, number: Index) -> None:
        ptx.count_up(self.finished_gmem.at[pl.ds(self.turn_of(self.tile(number)), 1)])


def _zero(_: Any, __: Any, counters: Any) -> None:
    thread, threads = ptx.threads()
    for x in counters:

        @pl.loop(0, ceil_divide(x.shape[0], threads))
        def _(i: Index, x: Any = x) -> None:
            ptx.store_value(x, (i * threads + thread,), jnp.int32(0), i * threads + thread < x.shape[0])
