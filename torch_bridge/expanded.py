"""Lets a bias or a mask that comes expanded reach the kernels at the size of its memory."""

from collections.abc import Sequence
from typing import Any

import torch

from jaxflash.spec import Extras


def repeated_axes(x: torch.Tensor | None) -> tuple[int, ...]:
    """The axes along which a tensor repeats the same memory."""
    if x is None:
        return ()
    return tuple(axis for axis, size in enumerate(x.shape) if size > 1 and x.stride(axis) == 0)


def shrink(x: Any, axes: tuple[int, ...]) -> Any:
    """A view with size 1 on those axes."""
    for axis in axes:
        x = x.narrow(axis, 0, 1)
    return x


def without_repeats(extras: Extras, names: Sequence[str] = ("bias", "mask")) -> Extras:
    tables = {name: x for name in names if (x := getattr(extras, name)) is not None}
    return (
        extras._replace(**{name: shrink(x, repeated_axes(x)) for name, x in tables.items()})
        if tables
        else extras
    )


def summing_node(x: torch.Tensor) -> Any:
    """The node of autograd's graph by which the gradients of the copies in `x` have been added up.

    That is the node of the tensor that was expanded. It is None if each copy keeps a gradient of its own.
    """
    if x.is_leaf or x.retains_grad or x._backward_hooks or x._base is None:
        return None
    node: Any = x.grad_fn
    last = x._base.grad_fn
    while node is not last and not hasattr(node, "variable"):  # A leaf may be a view itself.
        if len(node.next_functions) != 1:
            return None
        node = node.next_functions[0][0]
    return None if repeated_axes(getattr(node, "variable", x._base)) else node


def is_reached(node: Any) -> bool:
    """Whether the running backward gets as far as a node. `torch.autograd.grad` may stop short of it."""
    if node is None:
        return False
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # That is its answer for a leaf whose gradient `torch.autograd.grad` returns.
        return True


def share_out(gradient: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Gives each copy an equal part of the gradient of all, in no more memory than that takes."""
    if gradient.shape == shape:
        return gradient
    return (gradient / max(shape.numel() // max(gradient.numel(), 1), 1)).expand(shape)


def to_device(x: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As `x.to(device)`, which would write out every copy."""
    if x.device == device or x.requires_grad:
        return x.to(device)
    return shrink(x, repeated_axes(x)).to(device).expand(x.shape)
