"""The kernels for any NVIDIA GPU from Ampere on, through Triton, and for the CPU, interpreted."""

import jax
import jax.numpy as jnp

from jaxflash.kernels.portable.backward_pass import backward
from jaxflash.kernels.portable.forward_pass import forward
from jaxflash.kernels.portable.target import missing_lowering
from jaxflash.kernels.portable.tiles import MAX_DIM
from jaxflash.sequences import FAR
from jaxflash.spec import Extras, Spec

__all__ = ["backward", "forward", "missing_lowering", "unsupported"]


def unsupported(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> str | None:
    """Why these kernels cannot serve the call, or None. On a GPU, ask `missing_lowering` too."""
    if q.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"the inputs are {q.dtype}, not bfloat16, float16 or float32"
    if (dim := max(q.shape[3], v.shape[3])) > MAX_DIM:
        return f"the head dim is {dim}, above {MAX_DIM}"
    if (rows := max(q.shape[1], k.shape[1])) > FAR:
        return f"the sequence axis has {rows} rows, above {FAR}"
    return None
