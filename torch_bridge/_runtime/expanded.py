"""Lets a bias or a mask that comes expanded reach the kernels at the size of its memory."""

from collections.abc import Sequence
from typing import Any

import torch

from jaxflash._core.spec import Extras
from torch_bridge._private_torch import backward_names_no_inputs, base_of, hooks_of


def repeated_axes(x: torch.Tensor | None) -> tuple[int, ...]:
    """The axes along which a tensor repeats the same memory."""
    if x is None:
        return ()
    return tuple(axis for axis, size in enumerate(x.shape) if size > 1 and x.stride(axis) == 0)


def shrink(x: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """A view with size 1 on those axes."""
    for axis in axes:
        x = x.narrow(axis, 0, 1)
    return x


def without_repeats(extras: Extras, names: Sequence[str] = ("bias", "mask")) -> Extras:
    """With size 1 on each axis along which one of the named members repeats its memory."""
    small = {name: shrink(x, repeated_axes(x)) for name in names if (x := getattr(extras, name)) is not None}
    return extras._replace(**small) if small else extras


def is_summed(x: torch.Tensor) -> bool:
    """Whether `x` is a view of a tensor without repeats, for which autograd adds up the copies' gradients."""
    if x.is_leaf or _is_watched(x) or (base := base_of(x)) is None:
        return False
    node: Any = x.grad_fn
    while node is not base.grad_fn and not hasattr(node, "variable"):  # A leaf may be a view itself.
        if len(node.next_functions) != 1:
            return False
        node = node.next_functions[0][0]
    return not repeated_axes(getattr(node, "variable", base))


def may_be_read(x: torch.Tensor) -> bool:
    """Whether the running backward may show the gradient of `x`. One that names its inputs hides which."""
    return _is_watched(x) or not backward_names_no_inputs()


def _is_watched(x: torch.Tensor) -> bool:
    return x.retains_grad or bool(hooks_of(x))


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
