"""The transport for Hopper GPUs: it launches jaxflash's kernels on PyTorch's stream and memory.

| Module | Job |
|---|---|
| `calls`, `tables` | copy the few tensors that a kernel cannot use as they are |
| `small_sums` | adds up the gradients of the options |
| `programs` | runs the launches of a step, which it has worked out once for each set of layouts |
| `steps`, `layouts`, `recording` | work those out, by running jaxflash's host code without data |
| `kernels`, `mosaic`, `loading` | compile each kernel once, for all sizes and strides |
| `devices`, `trial` | open a GPU, and try all of this on it |
"""

from torch_bridge._runtime.direct.calls import (
    append,
    append_plan,
    backward,
    forward,
    forward_plan,
    plan,
    serves,
)
from torch_bridge._runtime.direct.layouts import obstacle
from torch_bridge._runtime.direct.trial import tried

__all__ = [
    "append",
    "append_plan",
    "backward",
    "forward",
    "forward_plan",
    "obstacle",
    "plan",
    "serves",
    "tried",
]
