"""Puts these kernels behind PyTorch's own flash attention operators.

The public functions below have the schemas of the `aten` operators that they replace, and run beneath
autograd. `torch.compile` knows those operators by their meta kernels alone, so every result is allocated
here, with the strides that these predict.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from jaxflash.spec import DESCALES
from torch_bridge import raw
from torch_bridge.arguments import result_dtype
from torch_bridge.dropout import draw_dropout_key
from torch_bridge.fa2 import probabilities


def register_sdpa() -> None:
    """Makes "pallas" known to `torch.nn.attention`, without activating it.

    After `torch.nn.attention.activate_flash_attention_impl("pallas")`, these kernels serve `varlen_attn`
    and the flash backend of `scaled_dot_product_attention`, until `restore_flash_attention_impl()`.
    """
    register_flash_attention_impl("pallas", register_fn=override)


@dataclasses.dataclass(frozen=True)
class Override:
    library: torch.library.Library

    def remove(self) -> None:
        self.library._destroy()  # Dropping the reference would leave the moment to the garbage collector.


def override(dispatch_key: str = "CUDA") -> Override:
    library = torch.library.Library("aten", "IMPL", dispatch_key)
    kernels: dict[str, Any] = {
        "_flash_attention_forward": flash_forward,
        "_flash_attention_backward": flash_backward,
        "_scaled_dot_product_flash_attention": sdpa_forward,
        "_scaled_dot_product_flash_attention_backward": sdpa_backward,
    }
    if "quantized" in torch.ops.aten._flash_attention_forward.overloads():  # Older releases lack them.
        kernels["_flash_attention_forward.quantized"] = flash_forward
        kernels["_scaled_dot_product_flash_attention.quantized"] = sdpa_quantized
    for name, kernel in kernels.items():
        # Between two graphs of a compiled function, Dynamo would try to trace the kernel.
        library.impl(name, torch.compiler.disable(kernel))
    return Override(library)


def flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *descales: Tensor | None,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`(out, lse, rng_state, unused, debug_mask)`, for `[batch, seq, heads, dim]` or packed tensors.

    The `.quantized` overload adds the descales of q, k and v.
    """
    _check(query, value, cum_seq_q, cum_seq_k)
    rng_state = _rng_state(query, dropout_p)
    options = _options(cum_seq_q, cum_seq_k, dropout_p, rng_state, scale)
    options |= _band(is_causal, window_size_left, window_size_right)
    options |= dict(zip(DESCALES, descales, strict=False))
    if seqused_k is not None or alibi_slopes is not None:
        _refuse_gradients(query, key, value)
        options |= {"kv_lengths": seqused_k, "alibi_slopes": alibi_slopes}
        if seqused_k is not None and cum_seq_q is None:
            options["q_offset"] = seqused_k.clamp(0, key.shape[1]) - query.shape[1]

    *batch, rows, heads, _ = query.shape
    out = torch.empty_like(query, dtype=result_dtype(query))
    lse = query.new_empty((*batch, heads, rows), dtype=torch.float32)
    raw.forward(query, key, value, into=(out, lse.mT), **options)
    debug_mask = _debug_mask(query, key, max_q, max_k, options) if return_debug_mask else out.new_empty(0)
    return out, lse, rng_state, rng_state.new_empty(()), debug_mask


def flash_backward(
    grad_out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor | None, ...]:
    """`(dq, dk, dv)`."""
    if grad_out is None:
        return None, None, None
    _check(query, value, cum_seq_q, cum_seq_k)
    options = _options(cum_seq_q, cum_seq_k, dropout_p, rng_state, scale)
    options |= _band(is_causal, window_size_left, window_size_right)
    gradients = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
    raw.backward(query, key, value, out, logsumexp.mT, grad_out, into=gradients, **options)
    return gradients


def sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    descales: Sequence[Tensor | None] = (),
    scale: float | None = None,
) -> tuple[Any, ...]:
    """`flash_forward` for `[batch, heads, seq, dim]`. The offsets and lengths follow the lse."""
    q, k, v = _swap_heads(query, key, value)
    lengths = None, None, q.shape[1], k.shape[1]
    options = dropout_p, is_causal, return_debug_mask
    out, lse, *rest = flash_forward(q, k, v, *lengths, *options, *descales, scale=scale)
    return out.transpose(1, 2), lse, *lengths, *rest


def sdpa_quantized(
    query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: float | None = None
) -> tuple[Any, ...]:
    """`sdpa_forward` with the descales of q, k and v before its other arguments."""
    return sdpa_forward(query, key, value, *rest[3:], descales=rest[:3], scale=scale)


def sdpa_backward(
    grad_out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    """`flash_backward` for `[batch, heads, seq, dim]`, whose other arguments are the same."""
    d_out, q, k, v, out = _swap_heads(grad_out, query, key, value, out)
    return _swap_heads(*flash_backward(d_out, q, k, v, out, logsumexp, *rest, scale=scale))


def _swap_heads(*tensors: Tensor | None) -> tuple[Any, ...]:
    return tuple(None if x is None else x.transpose(1, 2) for x in tensors)


def _check(query: Tensor, value: Tensor, cum_seq_q: Tensor | None, cum_seq_k: Tensor | None) -> None:
    """What these operators rule out, and jaxflash's own checks allow."""
    if (cum_seq_q is None) != (cum_seq_k is None):
        raise ValueError("cum_seq_q and cum_seq_k must be given together, or not at all.")
    if query.ndim != (4 if cum_seq_q is None else 3):
        raise ValueError(f"query must have 4 axes, or 3 with cum_seq_q, but has shape {tuple(query.shape)}.")
    if value.shape[-1:] != query.shape[-1:]:
        raise ValueError(
            f"query and value must have the same head dim, but are {tuple(query.shape)} and "
            f"{tuple(value.shape)}. torch_bridge.flash_attn takes different ones."
        )


def _refuse_gradients(*tensors: Tensor) -> None:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise NotImplementedError(
            "PyTorch passes neither seqused_k nor alibi_slopes on to the backward, so the gradients would be "
            "wrong. Call this under torch.no_grad(), or use torch_bridge.flash_attn or varlen_attention."
        )


def _rng_state(query: Tensor, dropout_p: float) -> Tensor:
    """Two uint64 words, each of which holds the dropout key. It stays on the device, for CUDA graphs."""
    if dropout_p:
        return draw_dropout_key(query.device).repeat(2).view(torch.uint64)
    return query.new_empty(2, dtype=torch.uint64)


def _options(
    cum_seq_q: Tensor | None, cum_seq_k: Tensor | None, rate: float, rng_state: Tensor, scale: float | None
) -> dict[str, Any]:
    options: dict[str, Any] = {"scale": scale, "dropout_rate": rate}
    if rate:
        options["dropout_key"] = rng_state.view(torch.int32)[:2]
    if cum_seq_q is not None:
        options |= {"cu_seqlens_q": cum_seq_q, "cu_seqlens_k": cum_seq_k}
    return options


def _band(is_causal: bool, left: int | None, right: int | None) -> dict[str, Any]:
    """A negative side is open. Like ours, these operators align the last query with the last key."""
    causal = is_causal or right == 0
    left, right = (None if x is None or x < 0 else x for x in (left, None if causal else right))
    return {"causal": causal, "window": None if left is None and right is None else (left, right)}


def _debug_mask(query: Tensor, key: Tensor, max_q: int, max_k: int, options: dict[str, Any]) -> Tensor:
    """The weights, negative where they were dropped, and padded as PyTorch's kernel pads them."""
    options = {"softcap": None, "alibi_slopes": None} | options
    if query.ndim == 4:
        max_q, max_k, starts = query.shape[1], key.shape[1], torch.arange(len(query) + 1, device="cpu")
        options |= {"cu_seqlens_q": starts * max_q, "cu_seqlens_k": starts * max_k}
    return probabilities.packed(query.flatten(0, -3), key.flatten(0, -3), max_q, max_k, options)
