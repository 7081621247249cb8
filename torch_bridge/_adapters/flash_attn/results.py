"""What the ops write into and return, beside the attention itself: buffers, `rng_state` and `softmax_d`."""

from typing import Any

import torch

from torch_bridge._adapters.flash_attn.probabilities import BLOCK, padded
from torch_bridge._api.dropout import draw_dropout_key
from torch_bridge._runtime.arguments import Buffers, number
from torch_bridge._runtime.distributed import refuse_wrapper
from torch_bridge._runtime.expanded import repeated_axes


def check_like(name: str, x: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, but got {type(x).__name__}.")
    if x.dtype != dtype:
        raise TypeError(f"{name} must have dtype {dtype}, but has {x.dtype}.")
    if x.shape != shape or x.device != device:
        raise ValueError(f"{name} must be {tuple(shape)} on {device}, but is {tuple(x.shape)} on {x.device}.")


def check_buffer(name: str, x: torch.Tensor | None, like: torch.Tensor, dim: int) -> None:
    """An optional tensor to write into, which is as `like` but for its last axis."""
    if x is not None:
        check_like(name, x, (*like.shape[:-1], dim), like.dtype, like.device)
        refuse_wrapper(name, x)
        if x.numel() and repeated_axes(x):
            raise ValueError(f"{name} is expanded, with strides {x.stride()}, so it cannot be written.")


def check_backward(dout: Any, q: Any, k: Any, v: Any, out: Any, lse: Any, into: Buffers) -> None:
    """Checks what a backward takes beside q, k and v. `into` are the buffers for their gradients."""
    for name, x in (("dout", dout), ("out", out)):
        check_like(name, x, (*q.shape[:-1], v.shape[-1]), q.dtype, q.device)
    check_like("lse", lse, lse_shape(q), torch.float32, q.device)
    for name, buffer, x in zip(("dq", "dk", "dv"), into, (q, k, v), strict=True):
        check_buffer(name, buffer, x, x.shape[-1])


def lse_shape(q: torch.Tensor) -> tuple[int, ...]:
    return *q.shape[:-3], q.shape[-2], q.shape[-3]


def dropout_options(q: torch.Tensor, rate: float, gen: Any, rng_state: Any = None) -> dict[str, Any]:
    """The key is that of `rng_state`, or else a new one from `gen`."""
    if not rate:
        return {"dropout_rate": rate, "dropout_key": None}
    if rng_state is None:
        return {"dropout_rate": rate, "dropout_key": draw_dropout_key(q.device, gen)}
    if not (isinstance(rng_state, torch.Tensor) and rng_state.shape == (2,)) or rng_state.is_floating_point():
        raise TypeError("rng_state must be the tensor of two integers that the forward returned.")
    return {"dropout_rate": rate, "dropout_key": rng_state.to(q.device, torch.int32)}


def rng_state(q: torch.Tensor, key: torch.Tensor | None) -> torch.Tensor:
    """Without dropout nothing reads it, so as in flash-attn it is not filled."""
    return q.new_empty(2, dtype=torch.int64) if key is None else key.long()


def dense_softmax_d(dout: torch.Tensor, out: torch.Tensor, rate: float) -> torch.Tensor:
    """`[batch, heads, queries]`, padded with zeros to a multiple of 128."""
    batch, queries, heads, _ = out.shape
    result = out.new_zeros(batch, heads, padded(queries), dtype=torch.float32)
    result[..., :queries] = _row_sums(dout, out, rate).mT
    return result


def packed_softmax_d(
    dout: torch.Tensor, out: torch.Tensor, rate: float, offsets: torch.Tensor
) -> torch.Tensor:
    """`[heads, tokens + 128 * batch]`, in which 128 zeros follow each sequence."""
    (tokens, heads, _), batch = out.shape, len(offsets) - 1
    token = torch.arange(tokens, device=out.device)
    sequence = torch.searchsorted(offsets.to(out.device).contiguous(), token, right=True) - 1
    sums = torch.where((sequence >= 0) & (sequence < batch), _row_sums(dout, out, rate).mT, 0)
    result = sums.new_zeros(heads, tokens + BLOCK * batch)
    return result.index_copy_(1, token + BLOCK * sequence.clamp(min=0), sums)


def _row_sums(dout: torch.Tensor, out: torch.Tensor, rate: float) -> torch.Tensor:
    """`dout·out` times the share that dropout keeps. The zero widens the product, and copies neither."""
    kept = 1 - number("p_dropout", rate)
    return torch.addcmul(out.new_zeros(1, dtype=torch.float32), dout, out, value=kept).sum(-1)
