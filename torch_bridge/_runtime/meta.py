"""The transport for meta tensors: the functions of `xla/calls.py`, with results that hold no values."""

import torch
from torch import Tensor

from jaxflash._core.kv_append import AppendSpec, Tokens
from jaxflash._core.spec import Extras, Saved, Spec
from torch_bridge._runtime.op import Op
from torch_bridge._runtime.xla import jitted


def forward(spec: Spec, q: Tensor, k: Tensor, v: Tensor | None, extras: Extras, op: Op) -> list[Tensor]:
    rows, per_row = q.shape[:-1], spec.row_results(extras)
    out = q.new_empty((*rows, spec.v_dim(v)), dtype=getattr(torch, spec.out_dtype.name))
    return [out, *[q.new_empty(rows, dtype=torch.float32) for _ in range(per_row)]]


def backward(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, saved: Saved, op: Op
) -> list[Tensor]:
    learned = [x for name, x in jitted.learnable(extras).items() if name in spec.learned]
    return [x.new_empty(x.shape) for x in (q, k, v, *learned)]


def plan(device: torch.device, spec: Spec, heads: int, kv_heads: int, extras: Extras) -> Tensor:
    return torch.empty(len(extras.kv_lengths), dtype=torch.int32, device=device)


def append(layout: AppendSpec, k_pages: Tensor, v_pages: Tensor | None, tokens: Tokens) -> Tensor | None:
    return None if tokens.q is None else tokens.q.new_empty(tokens.q.shape)
