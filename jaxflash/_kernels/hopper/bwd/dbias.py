"""The dBias kernel, which computes dS again, as in FlashAttention-2 (Dao 2023, arXiv:2307.08691).

for each cell of the bias (see `_core/dbias_cells.py`):
    for each (batch, head, block) that is broadcast from it:
        for j in the pieces of its keys, which share one load of Q and dO:
            S = Q K_j^T;  dP = dO V_j^T;  sum_j += exp2(S - lse) * (dP - delta)
    store the sums, with no atomics
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.q_stationary import GradientKernel
from jaxflash._kernels.mosaic.bwd.dbias import CellScheduler, CellSums
from jaxflash._kernels.mosaic.launch import usable_sms
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile

type _Totals = list[jax.Array]  # A consumer's sum for each piece of a cell.


class _Counts(NamedTuple):
    """How far the pipelines have come: those of Q and dO, and those of K and V."""

    members: Index
    steps: Index

    @staticmethod
    def none() -> "_Counts":
        return _Counts(jnp.int32(0), jnp.int32(0))


def run_dbias(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, terms: jax.Array
) -> jax.Array:
    """The cells' partial sums."""
    sizes = _DBias.choose(tuning.DBIAS, spec, k, v, extras)
    block = 64 * sizes.consumers, sizes.keys
    scheduler = CellScheduler.of(spec, q, k, extras, block, usable_sms(spec), sizes.pieces)
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "d_out_gmem": d_out, "terms_gmem": terms}
    return _DBias.launch(scheduler, sizes, reads, {"sums_gmem": scheduler.cells.partial_sums})[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _DBias(CellSums, GradientKernel):
    """Both roles work a cell's members out for themselves."""

    name = "jaxflash_backward_dbias"

    def produce(self, producer: Index) -> None:
        def fetch(tile: WorkTile, counts: _Counts) -> _Counts:
            def block(piece: Index, step: Index) -> Index:
                key = tile.range.origin + piece * self.sizes.keys

                @pl.when(is_seen := self.scheduler.reaches(tile, key, self.sizes.keys))
                def _() -> None:
                    self.fetch_keys(step, tile, key, True, None)
                    pl.when(step == counts.steps)(lambda: self.fetch_queries(counts.members, tile, *held))
                    self.values[step].acquire().fetch(self.v_gmem, self.keys_from(tile, key)[0], None)

                return step + is_seen.astype(jnp.int32)

            held = (self.queries, self.q_gmem), (self.d_outs, self.d_out_gmem)
            return _Counts(
                counts.members + 1, lax.fori_loop(0, self.scheduler.cells.pieces, block, counts.steps)
            )

        self.scheduler.each_cell(lambda cell, x: self.scheduler.each_member(cell, fetch, x), _Counts.none())

    def consume(self, consumer: Index) -> None:
        def one(cell: Index, counts: _Counts) -> _Counts:
            zeros = [ptx.zeros(64, self.sizes.keys)] * self.scheduler.cells.pieces
            add = functools.partial(self.add_member, consumer)
            counts, totals = self.scheduler.each_member(cell, add, (counts, zeros))
            self.store_cell(cell, consumer, totals)
            return counts

        self.scheduler.each_cell(one, _Counts.none())

    def add_member(self, consumer: Index, tile: WorkTile, state: tuple[_Counts, _Totals]) -> Any:
        (dim, v_dim), (counts, totals) = self.dims, state
        (head, skip), terms = self.share(tile, consumer), self.load_terms(tile, consumer)
        held = [x[counts.members * self.sizes.consumers + consumer] for x in (self.queries, self.d_outs)]
        q, d_out = (stage.wait().factor(n) for stage, n in zip(held, self.dims, strict=True))

        def add(key: Index, step: Index, total: jax.Array) -> tuple[Index, jax.Array]:
            keys, values = self.keys[step], self.values[step]
            qk = ptx.matmul(q, keys.wait().factor(dim).T)
            dp = ptx.matmul(d_out, values.wait().factor(v_dim).T)
            patch = self.patch(tile, consumer, step, key)
            scorer, scores = self.scoring.score(
                self.scoring.scorer(tile, head), qk.result(later=1), lambda: patch, True
            )

            def wait_for_dp() -> jax.Array:
                product = dp.result()
                values.release()
                return product

            total = ptx.settle(total + self.d_bias(scorer, scores, terms, wait_for_dp, tile.existing - skip))
            keys.release()
            return step + 1, total

        def block(piece: Index, carry: tuple[Index, _Totals]) -> tuple[Index, _Totals]:
            """The sums take turns in first place, since registers cannot be indexed."""
            (step, (total, *others)), key = carry, tile.range.origin + piece * self.sizes.keys
            is_seen = not others or self.scheduler.reaches(tile, key, self.sizes.keys)
            step, total = lax.cond(is_seen, add, lambda _, *unchanged: unchanged, key, step, total)
            return step, [*others, total]

        step, totals = lax.fori_loop(0, self.scheduler.cells.pieces, block, (counts.steps, totals))
        for stage in held:
            stage.release()
        return _Counts(counts.members + 1, step), totals
