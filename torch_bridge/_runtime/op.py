"""The operator record: what tells dense, flex and selection attention apart on their way to the kernels.

Every checked call is `(spec, q, k, v, extras)`. So one autograd function (`autograd.py`), one factory of
custom ops (`custom_ops.py`) and the two transports (`transport.py`) serve any `Op`.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from jaxflash._transforms.jit import Call, forward_results
from torch_bridge._runtime.admission import ENTRY_POINTS
from torch_bridge._runtime.checked_calls import CheckedCall, check_attention
from torch_bridge._runtime.xla import buckets, dlpack, jitted


@dataclasses.dataclass(frozen=True, slots=True)
class Op:
    """A differentiable kind of attention.

    Attributes:
        check: from the public function's arguments, by name, to the checked call and its tensors.
        forward: the JAX program from `(spec, q, k, v, extras, sizes)` to the output and the
            `Spec.row_results`.
        backward: the one from `(spec, q, k, v, extras, saved, sizes)` to `(dq, dk, dv)`, and after them the
            gradients of `spec.learned`.
        padded_axes: which axes of a call the DLPack transport rounds up, so that few programs are compiled.
        direct: the name of the module with which direct launch serves it, in place of the two programs. As
            `direct/calls.py`, it has `serves`, `forward`, `backward`, `forward_plan` and `backward_plan`.
        unpadded: `forward` without `sizes`, for `transforms.py`. Without it there is only the backward.
    """

    check: Callable[[dict[str, Any]], tuple[CheckedCall, list[torch.Tensor]]]
    forward: dlpack.Program
    backward: dlpack.Program
    padded_axes: Callable[[Call], buckets.PaddedAxes] = buckets.padded_axes
    direct: str | None = None
    unpadded: dlpack.Program | None = None


# Dense and packed calls. A paged call has a check of its own, and shares the rest.
ATTENTION = Op(
    check_attention, jitted.forward, jitted.backward, direct=ENTRY_POINTS, unpadded=forward_results
)
