"""Arithmetic on the int32 indices of a kernel, none of which is negative."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash._base.dynamic_size import is_single

type Index = Any  # An int, a traced int32 scalar, or a tile of int32.
type Flag = bool | jax.Array  # A condition that is known while tracing, or only in the kernel.
type Typed = jax.Array | jax.ShapeDtypeStruct  # Only its shape and dtype are read.
type PyTree = Any

INT32 = np.iinfo(np.int32)


class Shaped(Protocol):
    """An array, a ref, or a stand-in for one."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Readable(Shaped, Protocol):
    """An array outside a kernel, and its ref inside."""

    def __getitem__(self, index: Any, /) -> Any: ...


def divide(x: Index, y: Index) -> tuple[jax.Array, jax.Array]:
    """`divmod`, without the instructions that signs would cost."""
    x, y = jnp.asarray(x).astype(jnp.uint32), jnp.asarray(y).astype(jnp.uint32)
    return lax.div(x, y).astype(jnp.int32), lax.rem(x, y).astype(jnp.int32)


def ceil_divide(x: Index, y: Index) -> jax.Array:
    return divide(x + (y - 1), y)[0]


def unravel(flat: Index, shape: Sequence[int]) -> list[Index]:
    """The index on each axis of a row-major array."""
    index: list[Index] = []
    for size in reversed(shape):
        flat, last = (flat, 0) if is_single(size) else divide(flat, size)
        index.insert(0, last)
    return index


def ravel(index: Sequence[Index], shape: Sequence[int]) -> Index:
    """The inverse of `unravel`. An axis of size 1 takes any index, as if it were broadcast."""
    flat = 0
    for i, size in zip(index, shape, strict=True):
        flat = flat if is_single(size) else flat * size + i
    return flat


def to_int32(x: Any) -> Any:
    """Narrows a NumPy or JAX array of integers. Values out of range saturate instead of wrapping."""
    if not np.can_cast(x.dtype, np.int32):
        x = x.clip(max(np.iinfo(x.dtype).min, INT32.min), INT32.max)
    return x.astype(np.int32)
