"""The kernels for any NVIDIA GPU from Ampere on, through Triton, and for the CPU, interpreted."""

from typing import Any

from jaxflash._core.spec import Extras, Gradients, Spec
from jaxflash._kernels.devices import Target
from jaxflash._kernels.portable import backward_kernels, forward_kernel, selection_backward, selection_forward
from jaxflash._kernels.portable.memory import missing_lowering

__all__ = ["backward", "forward", "unsupported"]


def unsupported(spec: Spec, q: Any, k: Any, v: Any, extras: Extras, target: Target) -> str | None:
    """They serve every call, but on a GPU only with JAX's Triton lowering."""
    return missing_lowering() if target.platform == "cuda" else None


def forward(spec: Spec, *operands: Any, interpret: bool) -> tuple[Any, ...]:
    step = forward_kernel.forward if spec.block_size is None else selection_forward.forward
    return step(spec, *operands, interpret=interpret)


def backward(spec: Spec, *operands: Any, interpret: bool) -> Gradients:
    step = backward_kernels.backward if spec.block_size is None else selection_backward.backward
    return step(spec, *operands, interpret=interpret)
