"""PyTorch's flash attention operator, and its backward, on DTensors.

DTensor's own rule would hand the provider a shard without saying which, so that every shard dropped the same
weights. It also gathers a sharded sequence without a word. These handlers take its place, beneath autograd.
Within `context_parallel()`, PyTorch's ring takes theirs, and calls the provider on plain tensors.
"""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor, distributed

from torch_bridge._adapters.sdpa import dropout_state
from torch_bridge._api.dropout import draw_as_operator
from torch_bridge._private_torch import compiler_may_recompute, dtensor_handlers
from torch_bridge._runtime import custom_ops
from torch_bridge._runtime.distributed import is_dtensor
from torch_bridge._runtime.encoding import encode
from torch_bridge._runtime.shards import Shards


def take_over(changes: contextlib.ExitStack) -> None:
    """Closing `changes` undoes it."""
    handlers, aten = dtensor_handlers(), torch.ops.aten
    for operator, handler in (
        (aten._scaled_dot_product_flash_attention.default, _forward),
        (aten._scaled_dot_product_flash_attention_backward.default, _backward),
    ):
        if operator not in handlers:
            handlers[operator] = torch.compiler.disable(_unpacking(handler))
            changes.callback(handlers.pop, operator)


def _unpacking(handler: Any) -> Any:
    return torch.no_grad()(lambda operator, arguments, keywords: handler(*arguments, **keywords))


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if return_debug_mask:
        raise NotImplementedError("A call on DTensors has no debug mask. Ask for it on their to_local().")
    shards, _, arguments = _sharded(query, key, value, warn=True)
    dropout_key, state = None, torch.empty(2, dtype=torch.uint64, device=query.device)
    if dropout_p:
        state = dropout_state.holding(dropout_key := draw_as_operator(query.device))
        if dropout_state.is_traced(state) and compiler_may_recompute():
            raise NotImplementedError(
                "Under an activation_memory_budget, the backward of SDPA on DTensors might draw another "
                "dropout key than the forward. Call torch_bridge.flash_attn."
            )
    out, lse = custom_ops.attention(*_encoded(shards, arguments, dropout_p, dropout_key, is_causal, scale))
    out, lse = (shards.whole(x).transpose(1, 2) for x in (out, lse))
    lengths = None, None, query.shape[2], key.shape[2]
    return out, lse, *lengths, state, state.new_empty(()), state.new_empty(0, dtype=query.dtype)


def _backward(
    grad_out: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Any,
    lse: Any,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return None, None, None
    dropout_p, is_causal, state = rest[4:7]
    state = state.to_local() if is_dtensor(state) else state  # That of PyTorch's own forward.
    shards, operands, arguments = _sharded(query, key, value, warn=False)
    dropout_key = dropout_state.key_of(state) if dropout_p else None
    encoded = _encoded(shards, arguments, dropout_p, dropout_key, is_causal, scale)
    out, lse, d_out = (x.transpose(1, 2) for x in (out, lse, grad_out))
    saved = [x.to_local() for x in (out, lse, d_out.redistribute(placements=out.placements))]
    wanted = [n < len(operands) for n in range(len(encoded[1]))]
    gradients = custom_ops.attention_backward(*saved, None, None, wanted, *encoded)
    return tuple(shards.gradient(*x).transpose(1, 2) for x in zip("qkv", operands, gradients, strict=True))


def _sharded(*tensors: Any, warn: bool) -> tuple[Shards, list[Any], dict[str, Any]]:
    """The shards, and q, k and v as `[batch, seq, heads, dim]`: as DTensors, and this rank's parts by name.

    As a stand-in for PyTorch's kernels, it takes any placements, and gathers what it must.
    """
    q, k, v = operands = [x.transpose(1, 2) for x in tensors]
    try:
        return (shards := Shards(q, k)), operands, shards.local({"q": q, "k": k, "v": v})
    except ValueError as error:
        if warn:
            warnings.warn(
                f"SDPA gathers q, k and v on every call, where flash_attn would raise: {error}", stacklevel=1
            )
    tensor = distributed.tensor
    divides = not any(x.shape[2] % q.device_mesh.size() for x in operands)
    kept = [tensor.Shard(0), tensor.Shard(2)] if divides else [tensor.Shard(0)]
    placements = [x if x in kept else tensor.Replicate() for x in q.placements]
    q, k, v = operands = [x.redistribute(placements=placements) for x in operands]
    return (shards := Shards(q, k)), operands, shards.local({"q": q, "k": k, "v": v})


def _encoded(
    shards: Shards, qkv: dict[str, Any], rate: float, key: Tensor | None, causal: bool, scale: float | None
) -> Any:
    options: dict[str, Any] = {"causal": causal, "scale": scale}
    if key is not None:
        options |= {"dropout_rate": rate, "dropout_key": key} | shards.local(shards.dropout_ids(key.device))
    return encode(qkv | options)
