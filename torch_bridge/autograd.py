"""The one `torch.autograd.Function`, which serves dense and packed calls."""

import dataclasses
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from jaxflash.spec import Extras, Spec
from torch_bridge import dlpack, steps


class FlashAttention(torch.autograd.Function):
    """`apply(spec, q, k, v, *extras)` gives `(out, lse)`, both differentiable in q, k, v and the scale."""

    @staticmethod
    def forward(
        ctx: Any, spec: Spec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *extras: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = dlpack.run(steps.forward, spec, q, k, v, Extras(*extras))
        ctx.spec = spec
        ctx.save_for_backward(q, k, v, out, lse, *extras)
        ctx.set_materialize_grads(False)  # An unused lse then costs the backward nothing.
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None) -> tuple[Any, ...]:
        q, k, v, out, lse, *extras = ctx.saved_tensors
        learned = [name for name, x in zip(Extras._fields, ctx.needs_input_grad[4:], strict=True) if x]
        spec = dataclasses.replace(ctx.spec, learned=frozenset(learned))
        dq, dk, dv, *rest = dlpack.run(steps.backward, spec, q, k, v, Extras(*extras), out, lse, d_out, d_lse)
        return None, dq, dk, dv, *Extras(**dict(zip(learned, rest, strict=True)))
