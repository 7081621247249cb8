"""How a thread finds the row of a key, in a paged cache or in a plain array."""

from typing import Any

import jax.numpy as jnp

from jaxflash._base.dynamic_size import Ramp
from jaxflash._base.indices import Index
from jaxflash._core.seqlens import broadcast_index, entry
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile


def page_of(scheduler: TileScheduler, tile: WorkTile, key: Index, exists: Any) -> Index:
    """Starts to look up the page of a key, or gives -1. A cache without pages is page 0."""
    paging, table, number = scheduler.spec.paging, scheduler.extras.page_table, tile.sequence.number
    if paging is None:
        return jnp.where(exists, 0, -1)
    if isinstance(table, Ramp):
        return jnp.where(exists, entry(table, 0, number, 0), -1)
    return ptx.look_up(table.at[broadcast_index(table, tile.batch, number)], paging.column(key), exists)


def row_of(scheduler: TileScheduler, key: Index, page: Index) -> Index:
    """A key's row, counted from `first_rows`. It is negative if the key is absent."""
    return key | page if scheduler.spec.paging is None else scheduler.spec.paging.row(page, key)


def first_rows(scheduler: TileScheduler, tile: WorkTile) -> tuple[Index, Index]:
    """In the array of keys, and in that of values."""
    paging, first = scheduler.spec.paging, tile.sequence.kv.first
    return first, paging.first_value if paging else first
