"""Tiles whose rows are a packed GQA group: those of split-KV, and those of tokens that choose their keys."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.ampere import ptx
from jaxflash._kernels.ampere.kernel import Buffers, DirectScoring, Heads
from jaxflash._kernels.ampere.q_stationary import QueryKernel
from jaxflash._kernels.mosaic.split_kv import pages
from jaxflash._kernels.mosaic.split_kv.packed_gqa import GroupRows, GroupScoring
from jaxflash._kernels.mosaic.split_kv.scheduler import Entry, SplitScheduler
from jaxflash._kernels.mosaic.split_kv.tokens import TokenScheduler
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile
from jaxflash._kernels.mosaic.tile_scores import Patch, Scoring


@dataclasses.dataclass(frozen=True)
class _Scoring(GroupScoring, DirectScoring):
    """A patch's stage tells which of its keys are absent."""

    def hide_always(self, scores: jax.Array, patch: Patch) -> jax.Array:
        return jnp.where(ptx.read_across(patch.stage) == 0, scores, -jnp.inf)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GroupTiles(GroupRows, QueryKernel):
    table_gmem: ptx.Ref  # From which the scheduler makes its tiles.

    @classmethod
    def buffers(cls, sizes: Any, heads: Heads) -> Buffers:
        buffers = super().buffers(sizes, heads)
        return buffers | {
            "absent": jax.ShapeDtypeStruct((buffers["keys"].shape[0] + 1, sizes.block), jnp.float32)
        }

    @classmethod
    def scoring_for(cls, scheduler: Any, sizes: Any) -> Scoring:
        return _Scoring(scheduler)

    @classmethod
    def copies_of_scores(cls, spec: Spec, extras: Extras) -> int:
        """The names of the keys take as many registers as an option does."""
        return max(super().copies_of_scores(spec, extras), 2)

    def name_query(self, tile: WorkTile, consumer: int, row: Index) -> ptx.Name:
        first, token, head = self.query_at(tile, row := 64 * consumer + row)
        return ptx.Name(first + token, row < tile.existing, head)

    def look_up(self, tile: WorkTile, key: Index, exists: jax.Array) -> ptx.Name:
        row = pages.row_of(self.scheduler, key, pages.page_of(self.scheduler, tile, key, exists))
        return ptx.Name(row, row >= 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitTiles(_GroupTiles):
    """How many tiles there are depends on the lengths. So CTAs stay, and draw them from a counter."""

    scheduler: SplitScheduler
    counter: ptx.Ref  # `[1]`: the next work index.
    drawn: ptx.Ref

    @classmethod
    def buffers(cls, sizes: Any, heads: Heads) -> Buffers:
        return super().buffers(sizes, heads) | {"drawn": jax.ShapeDtypeStruct((1,), jnp.int32)}

    def run(self) -> None:
        def one(work_index: Index) -> Index:
            self.work(self.scheduler.tile(self.table_gmem, work_index))
            draws = ptx.first_warp() & (self.cta.warpgroup == 0)
            self.cta.store_entries(self.drawn, ptx.claim(self.counter, jnp.int32(0), draws))
            self.cta.sync()
            return self.drawn[0]

        end = Entry.read(self.table_gmem, self.scheduler.splitting.count).work_index
        lax.while_loop(lambda work_index: work_index < end, one, self.scheduler.first_work(self.table_gmem))

    def name_key(self, tile: WorkTile, visit: Index, row: Index) -> ptx.Name:
        key, exists, _ = super().name_key(tile, visit, row)
        return self.look_up(tile, key, exists)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenTiles(_GroupTiles):
    scheduler: TokenScheduler

    def run(self) -> None:
        self.work(self.scheduler.tile(self.table_gmem, self.scheduler.first_work(self.table_gmem)))

    def name_key(self, tile: WorkTile, visit: Index, row: Index) -> ptx.Name:
        slot = self.first_key(tile, visit) + row
        key, is_seen = self.scheduler.key_at(tile, slot, self.scheduler.entry_at(self.table_gmem, tile, slot))
        return self.look_up(tile, key, is_seen & (visit < tile.range.blocks))
