"""Which keys and queries a mask or segment ids mark as padding. See `_core/padding.py`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._base.dynamic_size import is_single
from jaxflash._base.indices import Index
from jaxflash._core import padding
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile

_EMPTY_ROW = int(np.float32(-np.inf).view(np.int32))  # The shift of a query that sees no key.


def key_exists(scheduler: TileScheduler, tile: WorkTile, kv_head: Index, group: int, key: Index) -> jax.Array:
    """In a call whose `tables_pad_keys`. Each thread may ask for another key."""

    def read(data: Any, entry: Index, head: Index) -> jax.Array:
        column = 0 if is_single(data.shape[3]) else jnp.minimum(key, data.shape[3] - 1)
        return ptx.bits_at(data, entry, head, 0, column)

    return padding.keys_exist(scheduler.extras, tile.batch, kv_head, group, read)


def query_exists(scheduler: TileScheduler, tile: WorkTile, shifts: ptx.Ref, query: Index) -> jax.Array:
    """In the backward, given its head's `shifts`. A query that sees no key is padding."""
    token = scheduler.token(tile, "q", jnp.minimum(query, scheduler.q_rows - 1))
    return ptx.bits_at(shifts, token) != _EMPTY_ROW
