"""Rotary position embedding, as `append_kv` applies it to keys and queries."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._api.checks.arguments import as_array, count, flag


class Rotary(NamedTuple):
    """Which columns turn together.

    Attributes:
        interleaved: whether pairs are neighbours. If not, one half of the columns pairs with the other.
        first: the first column that turns.
    """

    interleaved: bool
    first: int

    def turn(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        """Rotates `[tokens, heads, dim]` by angles of `[tokens, pairs]`, in float32."""
        pairs = cos.shape[-1]
        x, cos, sin = (each.astype(jnp.float32) for each in (x, cos[:, None], sin[:, None]))
        before, turning, after = jnp.split(x, (self.first, self.first + 2 * pairs), axis=-1)
        axis, split = (3, (pairs, 2)) if self.interleaved else (2, (2, pairs))
        a, b = jnp.unstack(turning.reshape(*x.shape[:2], *split), axis=axis)
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=axis)
        return jnp.concatenate([before, turned.reshape(turning.shape), after], axis=-1)


def check_rotary(cos: Any, sin: Any, interleaved: Any, first: Any, dim: int) -> tuple[Any, Any, Rotary]:
    """The tables, which may both be None, and how they apply to a head of `dim` columns."""
    rotary = Rotary(flag("rotary_interleaved", interleaved), count("rotary_first_column", first, 0))
    if cos is None and sin is None:
        return None, None, rotary
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must come together, but one is None.")
    cos, sin = as_array("rotary_cos", cos), as_array("rotary_sin", sin)
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (cos, sin)):
        raise TypeError(f"rotary_cos and rotary_sin must hold floats, but have {cos.dtype} and {sin.dtype}.")
    if cos.ndim != 2 or cos.shape != sin.shape or not cos.shape[0]:
        raise ValueError(
            "rotary_cos and rotary_sin must both be [positions, rotary_dim / 2], with a position at least, "
            f"but have shapes {cos.shape} and {sin.shape}."
        )
    if rotary.first > dim - 2 * cos.shape[1]:
        raise ValueError(
            f"rotary_cos has {cos.shape[1]} columns, which turn {2 * cos.shape[1]} from rotary_first_column="
            f"{first} on, but the head dim is {dim}. A table has one column for each pair."
        )
    return cos, sin, rotary
