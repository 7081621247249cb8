"""Which rows of a block the producer fetches. The others are padding, and land as zeros."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash.indices import Index
from jaxflash.kernels.hopper import ptx
from jaxflash.kernels.hopper.schedule import Schedule, Tile
from jaxflash.padding import keys_exist, tables_pad_keys
from jaxflash.sizes import is_single

_EMPTY_ROW = int(np.float32(-np.inf).view(np.int32))  # The shift of a query that sees no key.


def of_keys(
    schedule: Schedule, tile: Tile, kv_head: Index, group: int, key: Index, count: Index | None, masked: Any
) -> ptx.Extent:
    """Of the block or the tile that begins at `key`. `count` is what lengths leave of it."""
    if not tables_pad_keys(schedule.extras):
        return count

    def exist(rows: jax.Array) -> jax.Array:
        def read(data: Any, entry: Index, head: Index) -> jax.Array:
            column = 0 if is_single(data.shape[3]) else jnp.minimum(key + rows, data.shape[3] - 1)
            return ptx.bits_at(data, entry, head, 0, column)

        return keys_exist(schedule.extras, tile.batch, kv_head, group, read)

    return _present(schedule.block_rows if schedule.side == "q" else schedule.tile_rows, exist, count, masked)


def of_queries(
    schedule: Schedule, tile: Tile, shifts: Any, query: Index, count: Index | None, masked: Any
) -> ptx.Extent:
    """Of a block in the backward, given its head's `shifts`. A query that tables leave no key is padding."""
    if not schedule.extras.hides_by_tables:
        return count

    def exist(rows: jax.Array) -> jax.Array:
        token = schedule.token(tile, "q", jnp.minimum(query + rows, schedule.q_rows - 1))
        return ptx.bits_at(shifts, token) != _EMPTY_ROW

    return _present(schedule.block_rows, exist, count, masked)


def _present(height: int, exist: Callable[[jax.Array], jax.Array], count: Any, masked: Any) -> ptx.Present:
    """Lengths end in a masked block too."""

    def look() -> ptx.Present:
        return ptx.Present.of(height, exist if count is None else lambda rows: exist(rows) & (rows < count))

    return look() if masked is True else lax.cond(masked, look, ptx.Present.all)
