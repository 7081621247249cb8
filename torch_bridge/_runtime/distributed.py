"""What `torch.distributed` hands a call that the kernels would misread."""

from typing import Any

import torch
import torch.nn.functional as F

_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_SEES_ONE_SHARD = (
    "this call would attend to the local shard of the sequence alone. Only scaled_dot_product_attention "
    "exchanges keys there: call that, and put these kernels behind it with torch_bridge.register_sdpa()."
)


def is_wrapper(x: Any) -> bool:
    """Whether it is a subclass that gives operators its own meaning. Its address may well be null."""
    return getattr(type(x), "__torch_dispatch__", _NO_DISPATCH) is not _NO_DISPATCH


def is_dtensor(x: Any) -> bool:
    """Without importing the class, which takes seconds."""
    return type(x).__name__ == "DTensor"


def refuse_wrapper(name: str, x: Any) -> None:
    if is_wrapper(x) and not x.is_nested:
        raise TypeError(
            f"{name} is a {type(x).__name__}, whose memory the kernels cannot reach. Pass a plain tensor. "
            "A function that serves DTensors takes them beside a q that is one too. Otherwise, call on their "
            "to_local()."
        )


def unwrapped(name: str, x: Any) -> Any:
    """An operand to read. The pending result of a collective is awaited, and any other wrapper refused."""
    if is_wrapper(x):
        x = x.clone()  # Unlike its `wait`, this keeps the gradient.
        refuse_wrapper(name, x)
    return x


def refuse_context_parallel(why: str = _SEES_ONE_SHARD) -> None:
    """PyTorch's context shards the sequence into plain tensors, and puts a function of its own for SDPA."""
    if (getattr(F.scaled_dot_product_attention, "__module__", "") or "").startswith("torch.distributed."):
        raise NotImplementedError(f"Inside PyTorch's context_parallel(), {why}")
