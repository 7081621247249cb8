"""The two halves of a dense or packed call, without autograd, for adapters that keep their own record.

`options` are those of `flash_attn`, or with `cu_seqlens_q` those of `varlen_attention`. Dropout needs its
`dropout_key`. Each tensor in `into` is written and returned in place of a new one, and may have any strides.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from jaxflash._core.spec import Saved
from torch_bridge._runtime import transport
from torch_bridge._runtime.checked_calls import check_attention
from torch_bridge._runtime.transport import Buffers


def forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, into: Buffers = (), **options: Any
) -> Sequence[torch.Tensor]:
    """`(out, lse)`."""
    checked, tensors = _judge(q, k, v, options)
    return transport.checked_forward(checked, tensors, into)


def backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    d_out: torch.Tensor,
    *,
    d_lse: torch.Tensor | None = None,
    into: Buffers = (),
    **options: Any,
) -> Sequence[torch.Tensor]:
    """`(dq, dk, dv)`. `out` and `lse` may have been merged with those over other keys, as in a ring."""
    checked, tensors = _judge(q, k, v, options)
    spec, q, k, v, extras = checked.call(tensors)
    spec = dataclasses.replace(spec, partial_keys=True)
    return transport.backward(spec, q, k, v, extras, Saved(out, lse, d_out, d_lse), into)


def _judge(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> Any:
    return check_attention(
        {"q": q, "k": k, "v": v} | {name: x for name, x in options.items() if x is not None}
    )
