"""The dKV kernel of selection attention, for Native Sparse Attention (Yuan et al. 2025, arXiv:2502.11089).

for each work tile (one block of keys):
    for each 64 rows, gathered from the heads of the queries that chose it:
        S^T = K Q^T;  dP^T = V dO^T;  P = exp2(S - lse);  dS = P * (dP - delta)
        dV += P^T dO;  dK += dS^T Q
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, Typed
from jaxflash._core import softmax
from jaxflash._core.block_range import SubRange
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.selection_lists import Choosers
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.bwd.dkv import OneGradientEach
from jaxflash._kernels.hopper.pipeline import Stages
from jaxflash._kernels.hopper.warp_specialized import Role
from jaxflash._kernels.mosaic.bwd.block_scheduler import BlockScheduler
from jaxflash._kernels.mosaic.pre_post import DELTA, ORIGIN, SHIFT
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, WorkTile

_SEEN = ORIGIN  # No query has an origin here. In its place stands how many of the tile's keys it sees.


def run_dkv(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    d_out: jax.Array,
    terms: jax.Array,
    choosers: Choosers,
) -> tuple[jax.Array, ...]:
    assert spec.block_size is not None
    sizes = _Dkv.choose(tuning.SELECTION_DKV, spec, k, v, extras)
    scheduler = BlockScheduler.of(spec, q, k, extras, choosers, (spec.block_size, sizes.queries))
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "d_out_gmem": d_out, "terms_gmem": terms}
    writes = {f"d{name}_gmem": jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in (("k", k), ("v", v))}
    return _Dkv.launch(scheduler.planned(), sizes, reads, writes)


@dataclasses.dataclass(frozen=True)
class _Dkv(OneGradientEach):
    name = "jaxflash_selection_dkv"
    registers: ClassVar = {2: (56, 224)}
    scheduler: BlockScheduler

    @classmethod
    def pipelines(cls, sizes: tuning.KeyTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        pipelines = super().pipelines(sizes, k, v)
        return pipelines | {name: pipelines[name].gathered() for name in ("queries", "d_outs")}

    @classmethod
    def roles(cls, sizes: tuning.KeyTiles) -> list[Role]:
        """In the interpreter the producer stands for its whole warpgroup."""
        consumers, producer = super().roles(sizes)
        return [consumers, producer if ptx.is_interpreted() else producer._replace(beside=cls.help_gather)]

    @property
    def heads(self) -> int:
        """A step's rows already mix the group's heads, so steps are not repeated for each."""
        return 1

    def produce(self, producer: Index) -> None:
        def fetch(number: Index, tile: WorkTile, next_work: NextWork, first: Index) -> tuple[Index, Index]:
            place = tile.batch, tile.sequence.kv.first + tile.top, tile.head_group
            count = jnp.where(self.scheduler.list_of(tile)[1] > 0, tile.existing, 0)  # Or it may hold NaN.
            self.keys[number].acquire().fetch(self.k_gmem, place, count)
            self.values[number].acquire().fetch(self.v_gmem, place, count)
            steps = tile.range.blocks
            return next_work.during(steps, *self.gathering(tile, first))[0], first + steps

        self.schedule_tiles(fetch, jnp.int32(0))

    def help_gather(self, _: Index) -> None:
        def gather(number: Index, first: Index, end: Index) -> None:
            lax.fori_loop(0, end - first, *self.gathering(self.tile(number), first))

        self.each_tile(gather)

    def gathering(self, tile: WorkTile, first: Index) -> tuple[Callable[[Index, Index], Index], Index]:
        """The body and the start of a loop over a tile's steps. It looks up each query one step ahead."""
        scheduler, height, listed = self.scheduler, self.sizes.queries, self.scheduler.list_of(tile)

        def query_of(visit: Index) -> Index:
            return scheduler.chooser(tile, listed, visit * height + ptx.own_row(height))

        def step(visit: Index, query: Index) -> Index:
            following = query_of(visit + 1)
            head = scheduler.head_of(tile, visit * height + ptx.own_row(height))
            flat = jnp.where(query < 0, -1, scheduler.token(tile, "q", query) * self.q_gmem.shape[2] + head)
            stage, terms = self.queries[first + visit].acquire(), self.terms[first + visit].ref
            for i, fill in ((SHIFT, -math.inf), (DELTA, 0.0)):
                ptx.gather_entries(terms.at[i], self.terms_gmem.at[0, i], flat, fill)
            if scheduler.spec.causal:
                ptx.store_entries(terms.at[_SEEN], jnp.float32(tile.sequence.keys_seen(query)[1] - tile.top))
            index = tile.sequence.q.first, query, head
            stage.gather(self.q_gmem.at[tile.batch], *index)
            self.d_outs[first + visit].acquire().gather(self.d_out_gmem.at[tile.batch], *index)
            return following

        return step, query_of(0)

    def score_steps(
        self, number: Index, holder: Index, sub_range: SubRange, end: Index
    ) -> Callable[..., Any]:
        """Spare rows of a tile need no mask: they spoil only their own gradients, which are not stored."""
        scorer = self.scorer(number)

        def score(step: Index, qk: jax.Array) -> tuple[Scorer, Scores]:
            def hide(scores: jax.Array) -> jax.Array:
                key = softmax.across(ptx.row_index().astype(jnp.float32), scores)
                return jnp.where(key < self.term(step, _SEEN)(), scores, -jnp.inf)

            return scorer, scorer.scores(qk, None, hide if self.spec.causal else lambda x: x)

        return score
