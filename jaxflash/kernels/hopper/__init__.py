"""The kernels for Hopper GPUs (H100, H200), in Pallas Mosaic GPU."""

from typing import Any

import jax.numpy as jnp

from jaxflash.kernels.hopper.backward import backward
from jaxflash.kernels.hopper.forward import forward
from jaxflash.kernels.hopper.ptx import interpreted, is_interpreted
from jaxflash.spec import Extras, Spec

__all__ = ["backward", "forward", "interpreted", "is_interpreted", "unsupported"]


def unsupported(spec: Spec, q: Any, k: Any, v: Any, extras: Extras) -> str | None:
    if q.dtype not in (jnp.bfloat16, jnp.float16):
        return f"the inputs are {q.dtype}, and the Hopper kernels take bfloat16 or float16"
    if extras.mask is not None:
        return "the Hopper kernels take no `mask` array"
    return None
