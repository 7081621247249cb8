"""Types of the values that pass between host code and kernels."""

from typing import Any

import jax

type Flag = bool | jax.Array  # A condition that is known while tracing, or only in the kernel.
type Shaped = jax.Array | jax.ShapeDtypeStruct  # Only its shape and dtype are read.
type PyTree = Any
