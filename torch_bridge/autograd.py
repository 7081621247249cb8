"""The `torch.autograd.Function`s: one for dense and packed calls, and one for those with no derivative."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from jaxflash.spec import REAL, Extras, Spec
from torch_bridge import expanded, transport


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"torch_bridge does not support {what}: it has first derivatives in reverse mode only, through "
        "backward() and torch.autograd.grad. For more, use scaled_dot_product_attention under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH), which holds the whole score matrix."
    )


def attend(spec: Spec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, extras: Extras) -> Any:
    """`(out, lse)` of a checked call, both differentiable in every tensor of floats."""
    reals = [getattr(extras, name) for name in REAL]
    if is_differentiated(q, k, v, *reals):
        return _Attention.apply(spec, extras, q, k, v, *reals)
    return transport.forward(spec, q, k, v, without_repeats(extras))


def is_differentiated(*operands: Any) -> bool:
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any([getattr(x, "requires_grad", False) for x in operands])


def without_repeats(extras: Extras, names: Sequence[str] = ("bias", "mask")) -> Extras:
    if extras.bias is None and extras.mask is None:
        return extras
    tables = {name: getattr(extras, name) for name in names}
    return extras._replace(
        **{name: expanded.shrink(x, expanded.repeated_axes(x)) for name, x in tables.items()}
    )


class _Attention(torch.autograd.Function):
    """The members of `extras` that are floats come again after v, so that autograd sees them."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, extras: Extras, *tensors: Any) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v = tensors[:3]
        out, lse = transport.forward(spec, q, k, v, without_repeats(extras))
        ctx.spec = transport.as_deterministic_as_asked(spec)
        ctx.members = [x if type(x) is int else None for x in extras]
        ctx.repeated = {name: expanded.repeated_axes(getattr(extras, name)) for name in ("bias", "mask")}
        ctx.summing_node = expanded.summing_node(extras.bias) if ctx.repeated["bias"] else None
        ctx.save_for_backward(q, k, v, out, lse, *[None if type(x) is int else x for x in extras])
        ctx.set_materialize_grads(False)  # An unused lse then costs the backward nothing.
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None) -> tuple[Any, ...]:
        q, k, v, out, lse, *members = ctx.saved_tensors
        extras = Extras(*[y if x is None else x for x, y in zip(members, ctx.members, strict=True)])
        learned = [name for name, x in zip(REAL, ctx.needs_input_grad[5:], strict=True) if x]
        spec = dataclasses.replace(ctx.spec, learned=frozenset(learned)) if learned else ctx.spec
        repeated = ctx.repeated
        if "bias" in learned and not expanded.is_reached(ctx.summing_node):
            repeated = repeated | {"bias": ()}
        shrunk = {name: expanded.shrink(getattr(extras, name), x) for name, x in repeated.items() if x}
        call = spec, q, k, v, extras._replace(**shrunk), (out, lse, d_out, d_lse)
        if is_differentiated(out, d_out, d_lse):
            dq, dk, dv, *rest = _Backward.apply(call, out, d_out, d_lse)
        else:
            dq, dk, dv, *rest = transport.backward(*call)
        gradients = dict(zip(learned, rest, strict=True))
        if "bias" in gradients:
            gradients["bias"] = expanded.share_out(gradients["bias"], extras.bias.shape)
        return None, None, dq, dk, dv, *map(gradients.get, REAL)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse("forward-mode derivatives")


class _Backward(torch.autograd.Function):
    """The backward step as a node of the graph, so that every path to a second derivative meets an error."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *sources: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        return tuple(transport.backward(*call))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> NoReturn:
        refuse("second derivatives (double backward)")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse("forward-mode derivatives")


def without_derivative(name: str, run: Callable[[], Sequence[Any]], *operands: Any) -> Any:
    """Returns `run()`. Differentiating that in a tensor among `operands` raises, and names the function."""
    if torch._C._are_functorch_transforms_active():
        _refuse_derivative(name)
    return _NoDerivative.apply(name, run, *operands) if is_differentiated(*operands) else run()


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Any], *operands: Any) -> tuple[torch.Tensor, ...]:
        ctx.function = name
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> NoReturn:
        _refuse_derivative(ctx.function)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_derivative(ctx.function)


def _refuse_derivative(name: str) -> NoReturn:
    raise NotImplementedError(
        f"torch_bridge.{name} serves inference: it has no derivative, and does not work under torch.func. "
        "Train with flash_attn or varlen_attention."
    )
