"""The dKV kernel, with four matmuls a block, after FlashAttention-2 (Dao 2023, arXiv:2307.08691).

    for i in the tile's blocks of queries, of each head of the GQA group:
        S^T = K Q_i^T;  dP^T = V dO_i^T;  P = exp2(S - lse);  dS = P * (dP - delta)
        dV += P^T dO_i;  dK += dS^T Q_i

In selection attention a tile lies within one block of keys, and its steps gather the queries that chose that.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Flag, Index
from jaxflash._core import softmax
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.selection_lists import Choosers
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.ampere import ptx, tuning
from jaxflash._kernels.ampere.kernel import Heads
from jaxflash._kernels.ampere.kv_stationary import Gradients, KeyKernel
from jaxflash._kernels.mosaic.bwd.block_scheduler import BlockScheduler
from jaxflash._kernels.mosaic.pre_post import ORIGIN
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile

_SEEN = (
    ORIGIN  # No query of a selection has an origin. In its place stands how many of the tile's keys it sees.
)


def run_dkv(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    d_out: jax.Array,
    terms: jax.Array,
    lists: Choosers | None,
) -> tuple[Any, ...]:
    call, heads = (spec, q, k, v, extras, d_out, terms), Heads.of(spec, q, v)
    if lists is None:
        return _Dkv.differentiate(*call, _Dkv.choose(tuning.DKV, spec, extras, heads))
    assert spec.block_size is not None
    sizes = _Dkv.choose([x for x in tuning.DKV if x.rows <= max(spec.block_size, 16)], spec, extras, heads)
    scheduler = BlockScheduler.of(spec, q, k, extras, lists, (min(sizes.rows, spec.block_size), sizes.block))
    return _SelectionDkv.differentiate(*call, sizes, scheduler)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Dkv(KeyKernel):
    name = "jaxflash_mma_dkv"

    @classmethod
    def registers(cls, sizes: Any, heads: Heads) -> tuple[float, float]:
        return sizes.rows * (heads.dim + heads.v_dim) / 128, sizes.block

    def work(self, tile: WorkTile) -> None:
        def step(masked: Flag, left: Index, release: Callable[[], None], sums: Gradients) -> Gradients:
            p, ds = zip(*self.weights_and_ds(tile, masked, left), strict=True)
            sums = self.add_step(left, p, ds, sums)
            release()
            return sums

        self.walk(tile, step)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SelectionDkv(_Dkv):
    name = "jaxflash_mma_selection_dkv"
    scheduler: BlockScheduler

    @property
    def heads(self) -> int:
        """A step's rows already mix the group's heads, so steps are not repeated for each."""
        return 1

    def keys_to_read(self, tile: WorkTile) -> Index:
        """A block that nobody chose may hold NaN."""
        return jnp.where(self.scheduler.list_of(tile)[1] > 0, tile.existing, 0)

    def name_query(self, tile: WorkTile, left: Index, row: Index) -> ptx.Name:
        row += left * self.sizes.block
        query = self.scheduler.chooser(tile, self.scheduler.list_of(tile), row)
        return ptx.Name(query, query >= 0, self.scheduler.head_of(tile, row))

    def note(self, tile: WorkTile, terms: ptx.Ref, query: Index) -> None:
        self.cta.store_entries(terms.at[_SEEN], jnp.float32(tile.sequence.keys_seen(query)[1] - tile.top))

    def score(
        self, tile: WorkTile, consumer: int, masked: Flag, left: Index, first: Index, qk: jax.Array
    ) -> tuple[Scorer, Scores]:
        def hide(scores: jax.Array) -> jax.Array:
            key = softmax.across((self.skip(consumer) + ptx.row_index()).astype(jnp.float32), scores)
            return jnp.where(key < ptx.read_across(self.terms.at[self.stage(left), _SEEN]), scores, -jnp.inf)

        scorer = self.scoring.scorer(tile, 0)
        return scorer, scorer.scores(qk, None, hide)
