"""The sum by which results of attention over separate keys become one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


@functools.partial(jax.jit, static_argnums=1)
def merge(parts: list[tuple[jax.Array, jax.Array]], out_dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """The `(out, lse)` over all the keys of the parts. A row whose lse is infinite has no weight."""
    wide = jnp.result_type(jnp.float32, *jax.tree.leaves(parts))
    parts = jax.tree.map(lambda x: x.astype(wide), parts)
    # flash-attn marks a row without keys by +inf.
    parts = [(out, jnp.where(lse == jnp.inf, -jnp.inf, lse)) for out, lse in parts]
    highest = jax.lax.stop_gradient(functools.reduce(jnp.maximum, (lse for _, lse in parts)))
    total, weighted = jnp.zeros_like(highest), jnp.zeros_like(parts[0][0])
    for out, lse in parts:
        # The inner selections keep NaN out of the gradients.
        empty = lse == -jnp.inf
        weight = jnp.where(empty, 0, jnp.exp(jnp.where(empty, 0, lse - highest)))
        total += weight
        weighted += weight[..., None] * jnp.where(empty[..., None], 0, out)
    total = jnp.where(highest == -jnp.inf, 1, total)
    return (weighted / total[..., None]).astype(out_dtype), highest + jnp.log(total)
