"""Which rows of a block the producer fetches. The others are padding, and land as zeros."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxflash._base.indices import Flag, Index
from jaxflash._core.padding import tables_pad_keys
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.mosaic import padding
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile


def of_keys(
    scheduler: TileScheduler,
    tile: WorkTile,
    kv_head: Index,
    group: int,
    key: Index,
    count: Index | None,
    masked: Flag,
) -> ptx.Extent:
    """For the block or the tile of keys that begins at `key`. `count` is how many of them lengths leave."""
    if not tables_pad_keys(scheduler.extras):
        return count

    def exist(rows: jax.Array) -> jax.Array:
        return padding.key_exists(scheduler, tile, kv_head, group, key + rows)

    return _present(
        scheduler.block_rows if scheduler.side == "q" else scheduler.tile_rows, exist, count, masked
    )


def of_queries(
    scheduler: TileScheduler, tile: WorkTile, shifts: ptx.Ref, query: Index, count: Index | None, masked: Flag
) -> ptx.Extent:
    """For a block of the backward, given its head's `shifts`."""
    if not scheduler.extras.hides_by_tables:
        return count

    def exist(rows: jax.Array) -> jax.Array:
        return padding.query_exists(scheduler, tile, shifts, query + rows)

    return _present(scheduler.block_rows, exist, count, masked)


def _present(height: int, exist: Callable[[jax.Array], jax.Array], count: Any, masked: Flag) -> ptx.Present:
    """Asks `exist` only in a `masked` block, since all padding lies in those."""

    def look() -> ptx.Present:
        return ptx.Present.of(height, exist if count is None else lambda rows: exist(rows) & (rows < count))

    return look() if masked is True else lax.cond(masked, look, ptx.Present.all)
