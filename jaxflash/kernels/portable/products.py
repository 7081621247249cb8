"""The two matrix products of attention, accumulated in fp32."""

import jax
import jax.numpy as jnp
from jax import lax


def _dot(a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
    # Anything less than HIGHEST would round fp32 operands to TF32.
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 else lax.Precision.DEFAULT
    axes = (((1,), (b_axis,)), ((), ()))
    return lax.dot_general(a.astype(b.dtype), b, axes, precision, preferred_element_type=jnp.float32)


def pairwise(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b.T`: each row of `a` with each row of `b`."""
    return _dot(a, b, 1)


def weighted_sum(weights: jax.Array, rows: jax.Array) -> jax.Array:
    """`weights @ rows`, with the weights rounded to the dtype of the rows."""
    return _dot(weights, rows, 0)
