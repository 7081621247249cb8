"""The two matrix products of attention, accumulated in fp32."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._core.spec import Spec


def _dot(spec: Spec, a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
    # Anything less than HIGHEST rounds fp32 operands to TF32.
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 and not spec.tf32 else lax.Precision.DEFAULT
    axes = (((1,), (b_axis,)), ((), ()))
    return lax.dot_general(a.astype(b.dtype), b, axes, precision, preferred_element_type=jnp.float32)


def pairwise(spec: Spec, a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b.T`: each row of `a` with each row of `b`."""
    return _dot(spec, a, b, 1)


def weighted_sum(spec: Spec, weights: jax.Array, rows: jax.Array) -> jax.Array:
    """`weights @ rows`, with the weights rounded to the dtype of the rows."""
    return _dot(spec, weights, rows, 0)
