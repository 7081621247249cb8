"""Arrays of several dtypes as one, bit for bit, so that a step makes a single transfer.

XLA keeps one transfer in flight at a time. Of several, it runs all but one while the kernels wait.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def pack(arrays: Any) -> jax.Array:
    """Joins a pytree's arrays along their last axis, as unsigned words as wide as the narrowest of them.

    They have 16 or 32 bits, and their other axes are equal.
    """
    leaves = jax.tree.leaves(arrays)
    word, columns = jnp.dtype(f"uint{min(_bits(x.dtype) for x in leaves)}"), []
    for x in leaves:
        whole = lax.bitcast_convert_type(x, f"uint{_bits(x.dtype)}")
        columns += [(whole >> low).astype(word) for low in range(0, _bits(x.dtype), _bits(word))]
    return jnp.concatenate(columns, axis=-1)


def unpack[T](parcel: jax.Array, like: T) -> T:
    """Undoes `pack(like)`."""
    leaves, tree = jax.tree.flatten(like)
    arrays, start = [], 0
    for x in leaves:
        whole: Any = 0
        for low in range(0, _bits(x.dtype), _bits(parcel.dtype)):
            whole |= parcel[..., start : start + x.shape[-1]].astype(f"uint{_bits(x.dtype)}") << low
            start += x.shape[-1]
        arrays.append(lax.bitcast_convert_type(whole, x.dtype))
    return jax.tree.unflatten(tree, arrays)


def _bits(dtype: Any) -> int:
    return 8 * dtype.itemsize
