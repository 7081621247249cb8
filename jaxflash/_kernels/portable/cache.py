"""How kernels read keys and values where they lie: through a page table, and perhaps in fp8."""

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index
from jaxflash._core.paging import Paging
from jaxflash._core.seqlens import entry
from jaxflash._core.spec import Extras
from jaxflash._kernels.portable.memory import RowIndex, Scattered, Tensor, fp8_as_integers, load_floats
from jaxflash._kernels.portable.pieces import Tile


def as_read(x: jax.Array, interpret: bool) -> jax.Array:
    """For `Grid.launch`. With an axis for a single head, XLA on a CPU would copy it to another layout."""
    return fp8_as_integers(x if x.shape[2] > 1 else x.squeeze(2), interpret)


def load_cached(x: Tensor, columns: range, batch: Index, rows: RowIndex, kv_head: Index) -> Tile:
    """These columns of a tile, as floats, from an array that went through `as_read`."""
    return load_floats(x, columns, batch if x.shape[0] > 1 else 0, rows, *[kv_head] * (len(x.shape) > 3))


def look_up(
    paging: Paging, extras: Extras, batch: Index, sequence: Index, keys: jax.Array, exist: jax.Array
) -> tuple[Scattered, Scattered]:
    """The rows of the cache that hold the keys at these positions, and those that hold their values."""
    column = jnp.minimum(paging.column(keys), extras.page_table.shape[-1] - 1)
    row = paging.row(entry(extras.page_table, batch, sequence, column), keys)
    exist, row = exist & (row >= 0), jnp.maximum(row, 0)
    return Scattered(row, exist), Scattered(row + paging.first_value, exist)
