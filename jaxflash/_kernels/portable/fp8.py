"""Reads arrays that may be float8_e4m3fn. They go as integers, since no GPU before sm_89 converts it."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index
from jaxflash._kernels.portable import memory
from jaxflash._kernels.portable.memory import Run, Tensor


def widened(x: jax.Array) -> jax.Array:
    """The same values in bfloat16. From the bits, or XLA might skip the rounding that made them."""
    if x.dtype != jnp.float8_e4m3fn:
        return x
    return _decode(lax.bitcast_convert_type(x, jnp.uint8)).astype(jnp.bfloat16)


def as_codes(x: jax.Array, interpret: bool) -> jax.Array:
    """The same bytes, one to an integer, or two where offsets of single bytes would overflow."""
    if x.dtype != jnp.float8_e4m3fn:
        return x
    if interpret or not memory.overflows(x):
        return lax.bitcast_convert_type(x, jnp.uint8)
    if x.shape[-1] % 2:
        return x.astype(jnp.float16)
    return lax.bitcast_convert_type(x.reshape(*x.shape[:-1], -1, 2), jnp.uint16)


def load(x: Tensor, columns: range, *index: Index | Run) -> jax.Array:
    """A tile of floats from what `as_codes` gave."""
    if x.ref.dtype != jnp.uint16:
        tile = x.only(columns).load(*index)
        return _decode(tile) if tile.dtype == jnp.uint8 else tile
    width, pairs = x.only(columns).width, range(columns.start // 2, (columns.stop + 1) // 2)
    tile = x.only(pairs, narrowest=width // 2).load(*index)
    return _decode(jnp.stack([tile & 0xFF, tile >> 8], axis=-1).reshape(-1, width))


def _decode(codes: jax.Array) -> jax.Array:
    """Moved into a float16, whose exponent's bias is 8 more, a code is exactly its value over 2^8."""
    codes = codes.astype(jnp.uint16)
    bits = (codes & 0x80) << 8 | (codes & 0x7F) << 7
    return jnp.where((codes & 0x7F) == 0x7F, jnp.nan, lax.bitcast_convert_type(bits, jnp.float16) * 256)
