"""The two halves of a dense or packed call, without autograd, for adapters that keep their own record.

`options` are those of `flash_attn`, or with `cu_seqlens_q` those of `varlen_attention`. Dropout needs its
`dropout_key`. Each tensor in `into` is written and returned in place of a new one, and may have any strides.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from jaxflash._core.spec import Saved
from torch_bridge._runtime import custom_ops, transport
from torch_bridge._runtime.arguments import Buffers
from torch_bridge._runtime.checked_calls import check_attention
from torch_bridge._runtime.encoding import decode, encode


def forward(q: Tensor, k: Tensor, v: Tensor, *, into: Buffers = (), **options: Any) -> Sequence[Tensor]:
    """`(out, lse)`."""
    arguments = _given(q, k, v, options)
    if torch.compiler.is_dynamo_compiling():
        return _copied(custom_ops.attention(*encode(arguments)), into)
    checked, tensors = check_attention(arguments)
    return transport.checked_forward(checked, tensors, into, partial_keys=True)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    *,
    d_lse: Tensor | None = None,
    into: Buffers = (),
    **options: Any,
) -> Sequence[Tensor]:
    """`(dq, dk, dv)`. `out` and `lse` may have been merged with those over other keys, as in a ring."""
    arguments = _given(q, k, v, options)
    if torch.compiler.is_dynamo_compiling():
        return _copied(_backward_operator(out, lse, d_out, d_lse, *encode(arguments)), into)
    return _backward(arguments, Saved(out, lse, d_out, d_lse), into)


def _backward(arguments: dict[str, Any], saved: Saved, into: Buffers = ()) -> Sequence[Tensor]:
    checked, tensors = check_attention(arguments)
    if results := transport.checked_backward(checked, tensors, saved, into, partial_keys=True):
        return results
    spec, q, k, v, extras = checked.call(tensors)
    spec = dataclasses.replace(spec, partial_keys=True)
    return transport.backward(spec, q, k, v, extras, saved, into)


@custom_op("torch_bridge::partial_keys_backward", mutates_args=())
def _backward_operator(
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    text: str,
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
) -> list[Tensor]:
    """`attention_backward` would not do: it may assume that the call has all of a row's keys."""
    return list(_backward(decode(text, tensors, ints, floats), Saved(out, lse, d_out, d_lse)))


@_backward_operator.register_fake
def _(*given: Any) -> list[Tensor]:
    arguments = decode(*given[-4:])
    return [arguments[name].new_empty(arguments[name].shape) for name in "qkv"]


def _given(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> dict[str, Any]:
    return {"q": q, "k": k, "v": v} | {name: x for name, x in options.items() if x is not None}


def _copied(results: Sequence[Tensor], into: Buffers) -> Sequence[Tensor]:
    if not into:
        return results
    return [x if buffer is None else buffer.copy_(x) for x, buffer in zip(results, into, strict=True)]
