"""The `torch.autograd.Function`s: one for dense and packed calls, and one for those with no derivative."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from jaxflash._core.spec import REAL, Saved
from torch_bridge._runtime import expanded, transport
from torch_bridge._runtime.checked_calls import CheckedCall


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"torch_bridge does not support {what}: it has first derivatives in reverse mode only, through "
        "backward() and torch.autograd.grad. For more, use scaled_dot_product_attention under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH), which holds the whole score matrix."
    )


def refuse_functorch() -> None:
    if torch._C._are_functorch_transforms_active():
        refuse("torch.func transforms")


def attend(checked: CheckedCall, tensors: list[torch.Tensor]) -> Any:
    """`(out, lse)` of a call, both differentiable in every tensor of floats."""
    if is_differentiated(*tensors):
        return _apply_attention(checked, *tensors)
    return transport.judged_forward(checked, tensors)[:2]


def is_differentiated(*operands: Any) -> bool:
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and any([getattr(x, "requires_grad", False) for x in operands])


def pull_back(
    checked: CheckedCall,
    tensors: Sequence[torch.Tensor],
    wanted: Sequence[bool],
    saved: Saved,
    deterministic: bool,
    whole_bias: bool,
) -> list[torch.Tensor | None]:
    """The gradient of q, k, v and each other tensor that is `wanted`.

    Unless `whole_bias`, the copies in an expanded bias get equal shares of their sum.
    """
    (spec, q, k, v, extras), (_, *numbers, places) = checked.call(tensors), checked.numbered
    learned = {name: n for name in REAL if (n := getattr(places, name)) is not None and wanted[n]}
    if learned or deterministic:
        deterministic |= spec.deterministic
        spec = dataclasses.replace(spec, learned=frozenset(learned), deterministic=deterministic)
    shrunk = ("mask",) if whole_bias and "bias" in learned else ("bias", "mask")
    results = transport.backward(spec, q, k, v, expanded.without_repeats(extras, shrunk), saved)
    gradients: list[Any] = [None] * len(tensors)
    for n, x in zip((*numbers, *learned.values()), results, strict=True):
        gradients[n] = expanded.share_out(x.to(tensors[n].device), tensors[n].shape)
    return gradients


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, checked: CheckedCall, *tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        out, lse, *lse_error = transport.judged_forward(checked, tensors)
        ctx.settings = (
            checked,
            torch.are_deterministic_algorithms_enabled(),
            _bias_is_summed(checked, tensors),
        )
        ctx.save_for_backward(out, lse, lse_error[0] if lse_error else None, *tensors)
        ctx.set_materialize_grads(False)  # An unused lse then costs the backward nothing.
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None) -> tuple[Any, ...]:
        (out, lse, lse_error, *tensors), (checked, deterministic, summed) = ctx.saved_tensors, ctx.settings
        saved, wanted = Saved(out, lse, d_out, d_lse, lse_error), ctx.needs_input_grad[1:]
        whole_bias = not summed or expanded.may_be_read(tensors[checked.numbered.extras.bias])
        run = functools.partial(pull_back, checked, tensors, wanted, saved, deterministic, whole_bias)
        return None, *(Backward.apply(run, *saved) if is_differentiated(*saved) else run())

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse("forward-mode derivatives")


# Most of the time of `Function.apply` goes into serving torch.func, which has been refused before.
_apply_attention = super(torch.autograd.Function, _Attention).apply


def _bias_is_summed(checked: CheckedCall, tensors: Sequence[torch.Tensor]) -> bool:
    if (number := checked.numbered.extras.bias) is None:
        return False
    return bool(expanded.repeated_axes(tensors[number])) and expanded.is_summed(tensors[number])


class Backward(torch.autograd.Function):
    """The backward step as a node of the graph, so that every path to a second derivative meets an error."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *sources: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> NoReturn:
        refuse("second derivatives (double backward)")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse("forward-mode derivatives")


def without_derivative(name: str, run: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
    """Returns `run(arguments)`. Differentiating that raises, and names the function."""
    if torch._C._are_functorch_transforms_active():
        _refuse_derivative(name)
    operands = [x for x in arguments.values() if x is not None]
    if is_differentiated(*operands):
        return _apply_without_derivative(name, functools.partial(run, arguments), *operands)
    return run(arguments)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, run: Callable[[], Any], *operands: Any) -> Any:
        ctx.function = name
        return tuple(results) if isinstance(results := run(), list) else results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> NoReturn:
        _refuse_derivative(ctx.function)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        _refuse_derivative(ctx.function)


_apply_without_derivative = torch.compiler.disable(
    _NoDerivative.apply, reason="paged_attention and append_kv have no derivative. Use torch.no_grad()."
)


def _refuse_derivative(name: str) -> NoReturn:
    raise NotImplementedError(
        f"torch_bridge.{name} serves inference: it has no derivative, and does not work under torch.func. "
        "Train with flash_attn or varlen_attention."
    )
