"""The kernels for Hopper GPUs (H100, H200), in Pallas Mosaic GPU."""

from typing import Any

import jax.numpy as jnp

from jaxflash._core.spec import Extras, Gradients, Spec
from jaxflash._kernels.hopper import selection
from jaxflash._kernels.hopper.bwd import backward as _backward
from jaxflash._kernels.hopper.fwd.kernel import forward as _forward
from jaxflash._kernels.hopper.ptx import OPERATIONS, interpreted, is_interpreted
from jaxflash._score_ir import graph

__all__ = ["backward", "forward", "interpreted", "is_interpreted", "unsupported"]

MAX_DIM = 256


def forward(spec: Spec, *operands: Any) -> tuple[Any, ...]:
    return (_forward if spec.block_size is None else selection.forward)(spec, *operands)


def backward(spec: Spec, *operands: Any) -> Gradients:
    return (_backward if spec.block_size is None else selection.backward)(spec, *operands)


def unsupported(spec: Spec, q: Any, k: Any, v: Any, extras: Extras) -> str | None:
    if q.dtype not in (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn):
        return f"the inputs are {q.dtype}, and the Hopper kernels take bfloat16, float16 or float8_e4m3fn"
    if (dim := max(q.shape[-1], v.shape[-1])) > MAX_DIM:
        return f"the head dim is {dim}, and the Hopper kernels go up to {MAX_DIM}"
    if spec.paging is not None and any(x.shape[-1] * x.dtype.itemsize % 16 for x in (k, v)):
        return "the Hopper kernels need a multiple of 16 bytes in each head of the cache"
    if spec.paging is not None and spec.paging.v_dim % 8:
        return "the Hopper kernels need a v_dim that is a multiple of 8"
    for name, function in (("mask", spec.mask_function), ("score_mod", spec.score_function)):
        used = {node.op for node in function.nodes()} if function else set()
        if lacking := sorted(used & graph.OPERATIONS.keys() - OPERATIONS):
            return f"{name} uses {', '.join(lacking)}, which the Hopper kernels cannot lower"
    return None
