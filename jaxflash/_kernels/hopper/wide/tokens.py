"""Selection in which each token gathers its own keys. `mosaic/split_kv/tokens.py` has its tiles."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.wide.forward import WideForward
from jaxflash._kernels.hopper.wide.gather import Finder, Gathering
from jaxflash._kernels.hopper.wide.launch import launch_forward
from jaxflash._kernels.hopper.wide.transposed import TransposedForward
from jaxflash._kernels.mosaic.split_kv import pages
from jaxflash._kernels.mosaic.split_kv.combine import combine_evenly
from jaxflash._kernels.mosaic.split_kv.packed_gqa import GroupResults
from jaxflash._kernels.mosaic.split_kv.tokens import LOOKS, TokenScheduler, list_of
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenGathering(Gathering):
    scheduler: TokenScheduler

    def entry_of(self, tile: WorkTile, visit: Index) -> Index:
        """Starts to look up the entry of this thread's slot."""
        return self.scheduler.entry_at(self.table_gmem, tile, self.own_key(tile, visit))

    def key_of(self, tile: WorkTile, visit: Index, block: Index) -> tuple[Index, jax.Array]:
        """The key of this thread's slot, given its entry, and whether the token sees that."""
        return self.scheduler.key_at(tile, self.own_key(tile, visit), block)

    def finder(self, tile: WorkTile) -> tuple[Finder, Any]:
        """The entry is looked up two steps ahead, and its page one."""

        def look(visit: Index, block: Index) -> tuple[Index, Index, Index]:
            key, is_seen = self.key_of(tile, visit, block)
            return key, pages.page_of(self.scheduler, tile, key, is_seen), self.entry_of(tile, visit + 1)

        def find(visit: Index, carried: tuple[Index, Index, Index]) -> tuple[Index, Any]:
            key, page, block = carried
            return pages.row_of(self.scheduler, key, page), look(visit + 1, block)

        return find, look(0, self.entry_of(tile, 0))

    def look_ahead(self, work_index: Index) -> None:
        scheduler, row = self.scheduler, ptx.own_row(64)
        entry, token, kv_head, _, run = scheduler.locate(work_index)
        batch, member = jnp.minimum(entry, scheduler.batch - 1), 64 * run + row
        wanted = jnp.where((entry == batch) & (member < scheduler.group), 0, -1)
        for _, source in self.held:
            ptx.prefetch_named(source.at[batch], token, wanted, kv_head * scheduler.group + member)
        ptx.prefetch_ends(list_of(self.table_gmem, batch, token, kv_head), 32 * LOOKS)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Forward(TokenGathering, GroupResults, WideForward):
    name = "jaxflash_token_forward"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Transposed(TokenGathering, TransposedForward):
    name = "jaxflash_transposed_token_forward"


def forward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> tuple[jax.Array, ...]:
    """The output, its lse, and with `Spec.with_max` each row's largest score."""
    scheduler = TokenScheduler.of(spec, q, k, extras)
    reads, splits = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "table_gmem": extras.selected}, scheduler.splits
    room = scheduler.partial_rows
    results, partials = launch_forward((_Forward, _Transposed), scheduler, scheduler.group, reads, room)
    if splits > 1:
        results = combine_evenly(splits, partials, results)
    return tuple(x.reshape(*q.shape[:3], *x.shape[1:]) for x in results)
