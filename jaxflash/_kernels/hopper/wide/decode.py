"""The wide split-KV forward: latent decode, and any call with pages or few queries at head dims above 256.

plan:     cut the keys into equal shares, or else into splits              (`split_kv/`)
forward:  for each (sequence, KV head, 64 rows, split):  gather Q and pages;  run the wide main loop
combine:  as for narrow heads
"""

import dataclasses
from typing import Any

import jax

from jaxflash._base.indices import Index
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.hopper.split_kv.shares import ShareScheduler
from jaxflash._kernels.hopper.wide.forward import WideForward
from jaxflash._kernels.hopper.wide.gather import Finder, Gathering
from jaxflash._kernels.hopper.wide.launch import launch_forward
from jaxflash._kernels.hopper.wide.transposed import TransposedForward
from jaxflash._kernels.mosaic.split_kv import pages
from jaxflash._kernels.mosaic.split_kv.combine import combine
from jaxflash._kernels.mosaic.split_kv.packed_gqa import GroupResults
from jaxflash._kernels.mosaic.split_kv.scheduler import SplitScheduler
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


def split_forward(splitting: Splitting, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
    kind = ShareScheduler if ShareScheduler.serves(splitting) else SplitScheduler
    scheduler, reads = (
        kind.of(splitting, 64, 64, splitting.spec.v_dim(v)),
        {"q_gmem": q, "k_gmem": k, "v_gmem": v},
    )
    reads["table_gmem"], counter = scheduler.tabulate(after=(q, k))
    # A sequence must get the same bits whatever queries the others have.
    rows = None if splitting.spec.batch_invariant else splitting.most_rows
    results, partials = launch_forward(
        (_Forward, _Transposed),
        scheduler,
        rows,
        reads,
        scheduler.partial_rows,
        counter if scheduler.uneven else None,
    )
    if scheduler.most_splits > 1:
        results = combine(scheduler, reads["table_gmem"], partials, results)
    return tuple(x.reshape(*q.shape[:3], *x.shape[1:]) for x in results)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Paging(Gathering):
    def finder(self, tile: WorkTile) -> tuple[Finder, Any]:
        scheduler = self.scheduler

        def page_of(visit: Index) -> Index:
            key = self.own_key(tile, visit)
            return pages.page_of(scheduler, tile, key, key < tile.sequence.kv.stop)

        def find(visit: Index, page: Index) -> tuple[Index, Index]:
            following = page_of(visit + 1)
            return pages.row_of(scheduler, self.own_key(tile, visit), page), following

        return find, page_of(0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Forward(_Paging, GroupResults, WideForward):
    name = "jaxflash_wide_split_forward"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Transposed(_Paging, TransposedForward):
    name = "jaxflash_transposed_split_forward"
