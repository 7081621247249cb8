"""The two halves of a dense or packed call, without autograd, for adapters that keep their own record.

`options` are those of `flash_attn`, or with `cu_seqlens_q` those of `varlen_attention`. Dropout needs its
`dropout_key`. Each tensor in `into` is written and returned in place of a new one, and may have any strides.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torch_bridge import transport
from torch_bridge.arguments import checked_call, common_device
from torch_bridge.transport import Buffers


def forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, into: Buffers = (), **options: Any
) -> Sequence[torch.Tensor]:
    """`(out, lse)`."""
    return transport.forward(*_call(q, k, v, options), into=into)


def backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    d_out: torch.Tensor,
    *,
    into: Buffers = (),
    **options: Any,
) -> Sequence[torch.Tensor]:
    """`(dq, dk, dv)`."""
    return transport.backward(*_call(q, k, v, options), saved=(out, lse, d_out, None), into=into)


def _call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> Any:
    common_device(q=q, k=k, v=v)
    return checked_call(q, k, v, {name: x for name, x in options.items() if x is not None})
