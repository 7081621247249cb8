"""The two passes as operators of `torch.library`, joined for autograd.

Eager calls take them too, since the dispatcher costs little beside DLPack. What can have a gradient is an
argument of its own, and the rest is `encode`d.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from jaxflash._api.selection import selection_call
from torch_bridge._api.selection import xla
from torch_bridge._runtime.autograd import refuse
from torch_bridge._runtime.checked_calls import check_call, device_of_qkv
from torch_bridge._runtime.encoding import decode, encode, no_gradients


def attend(q: Tensor, k: Tensor, v: Tensor, scale: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`(out, lse, m)`, where `m` is shaped like the lse with `return_stats`, and else empty."""
    if isinstance(scale, Tensor):
        return selection_attention(q, k, v, scale, *encode(options))
    return selection_attention(q, k, v, None, *encode(options | {"scale": scale}))


def _checked(q: Tensor, k: Tensor, v: Tensor, scale: Tensor | None, *encoded: Any) -> Any:
    """What `selection_call` returns, with tensors on the device."""
    arguments = {"q": q, "k": k, "v": v, "scale": scale} | decode(*encoded)
    checked, tensors = check_call(selection_call, device_of_qkv, arguments)
    return checked.call(tensors)


@custom_op("torch_bridge::selection_attention", mutates_args=())
def selection_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: Tensor | None,
    text: str,
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
) -> tuple[Tensor, Tensor, Tensor]:
    out, lse, *peak = xla.forward(*_checked(q, k, v, scale, text, tensors, ints, floats))
    return out, lse, peak[0] if peak else lse.new_empty(0)


@selection_attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, scale: Any, *encoded: Any) -> tuple[Tensor, Tensor, Tensor]:
    options, lse = decode(*encoded), q.new_empty(q.shape[:-1], dtype=torch.float32)
    out = q.new_empty((*lse.shape, v.shape[-1]), dtype=options["out_dtype"])
    return out, lse, lse.new_empty(lse.shape if options["return_stats"] else 0)


@custom_op("torch_bridge::selection_attention_backward", mutates_args=())
def selection_attention_backward(
    out: Tensor,
    lse: Tensor,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    learn_scale: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: Tensor | None,
    text: str,
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
) -> list[Tensor]:
    """The gradients of q, k and v, and with `learn_scale` that of the scale."""
    spec, *operands = _checked(q, k, v, scale, text, tensors, ints, floats)
    spec = dataclasses.replace(spec, with_max=False, learned=frozenset(["scale"] if learn_scale else []))
    gradients = xla.backward(spec, *operands, saved=(out, lse, d_out, d_lse))
    return [dx.to(x) for dx, x in zip(gradients, (q, k, v, scale), strict=False) if x is not None]


@selection_attention_backward.register_fake
def _(out: Tensor, lse: Tensor, d_out: Any, d_lse: Any, learn_scale: bool, *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs[: 4 if learn_scale else 3]]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *operands, ctx.text, tensors, ctx.ints, ctx.floats = inputs
    ctx.save_for_backward(*output[:2], *operands, *tensors)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _pull_back(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Any) -> tuple[Any, ...]:
    (out, lse, q, k, v, scale, *tensors), learn_scale = ctx.saved_tensors, ctx.needs_input_grad[3]
    dq, dk, dv, *d_scale = selection_attention_backward(
        out, lse, d_out, d_lse, learn_scale, q, k, v, scale, ctx.text, tensors, ctx.ints, ctx.floats
    )
    of_encoded = None, [None] * len(tensors), *no_gradients(ctx.ints, ctx.floats)
    return dq, dk, dv, d_scale[0] if learn_scale else None, *of_encoded


selection_attention.register_autograd(_pull_back, setup_context=_save)
selection_attention_backward.register_autograd(lambda *_: refuse("second derivatives (double backward)"))
