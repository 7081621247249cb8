"""The kernels for any NVIDIA GPU from Ampere on, through Triton, and for the CPU, interpreted."""

from typing import Any

from jaxflash.kernels.portable import backward_pass, forward_pass, selection_backward, selection_forward
from jaxflash.kernels.portable.target import missing_lowering
from jaxflash.spec import Gradients, Spec

__all__ = ["backward", "forward", "missing_lowering"]


def forward(spec: Spec, *operands: Any, interpret: bool) -> tuple[Any, ...]:
    step = forward_pass.forward if spec.block_size is None else selection_forward.forward
    return step(spec, *operands, interpret=interpret)


def backward(spec: Spec, *operands: Any, interpret: bool) -> Gradients:
    step = backward_pass.backward if spec.block_size is None else selection_backward.backward
    return step(spec, *operands, interpret=interpret)
