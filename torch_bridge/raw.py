"""The two halves of a dense or packed call, without autograd, for adapters that keep their own record.

`options` are those of `flash_attn`, or with `cu_seqlens_q` those of `varlen_attention`. Dropout needs its
`dropout_key`. Each tensor in `into` is written and returned in place of a new one, and may have any strides.
"""

from collections.abc import Sequence
from typing import Any

import torch

from jaxflash.ops.attention import dense_call
from jaxflash.ops.varlen import packed_call
from torch_bridge import xla
from torch_bridge.arguments import checked_call
from torch_bridge.autograd import _as_torch_asks

type Buffers = Sequence[torch.Tensor | None]


def forward(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, into: Buffers = (None, None), **options: Any
) -> Sequence[torch.Tensor]:
    """`(out, lse)`."""
    return _deliver(xla.forward(*_call(q, k, v, options)), into)


def backward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    d_out: torch.Tensor,
    *,
    into: Buffers = (None, None, None),
    **options: Any,
) -> Sequence[torch.Tensor]:
    """`(dq, dk, dv)`."""
    spec, *operands = _call(q, k, v, options)
    return _deliver(xla.backward(_as_torch_asks(spec), *operands, out, lse, d_out, None), into)


def _call(q: Any, k: Any, v: Any, options: dict[str, Any]) -> Any:
    check = dense_call if options.get("cu_seqlens_q") is None else packed_call
    return checked_call(check, q, k, v, **{"softcap": None, "dropout_rate": 0.0, **options})


def _deliver(results: Sequence[torch.Tensor], into: Buffers) -> Sequence[torch.Tensor]:
    return [x if buffer is None else buffer.copy_(x) for x, buffer in zip(results, into, strict=True)]
