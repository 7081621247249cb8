"""The two halves of a dense or packed call, without autograd, for adapters that keep their own record.

`options` are those of `flash_attn`, or with `cu_seqlens_q` those of `varlen_attention`. Dropout needs its
`dropout_key`. Each tensor in `into` is written and returned in place of a new one, and may have any strides.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from jaxflash._core.spec import Saved
from torch_bridge._runtime import transport
from torch_bridge._runtime.arguments import Buffers
from torch_bridge._runtime.checked_calls import CheckedCall, check_attention


def forward(q: Tensor, k: Tensor, v: Tensor, *, into: Buffers = (), **options: Any) -> Sequence[Tensor]:
    """`(out, lse)`."""
    checked, tensors = _check(q, k, v, options)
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
    checked, tensors = _check(q, k, v, options)
    saved = Saved(out, lse, d_out, d_lse)
    if results := transport.checked_backward(checked, tensors, saved, into, partial_keys=True):
        return results
    spec, q, k, v, extras = checked.call(tensors)
    spec = dataclasses.replace(spec, partial_keys=True)
    return transport.backward(spec, q, k, v, extras, saved, into)


def _check(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[CheckedCall, list[Tensor]]:
    return check_attention({"q": q, "k": k, "v": v} | {n: x for n, x in options.items() if x is not None})
