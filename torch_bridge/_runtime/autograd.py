"""The `torch.autograd.Function`s: one for every `Op`, and one for what has no derivative."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from jaxflash._core.spec import Saved
from torch_bridge._private_torch import (
    apply_without_functorch,
    disable_dynamo,
    functorch_is_active,
    is_differentiated,
    is_transformed,
    saved_tensor_hooks,
)
from torch_bridge._runtime import expanded, transforms, transport
from torch_bridge._runtime.checked_calls import CheckedCall
from torch_bridge._runtime.op import Op


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"torch_bridge does not support {what} in this call. Eager calls on plain tensors have that, but for "
        "flex_attention. Otherwise use scaled_dot_product_attention under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH), which holds the whole score matrix."
    )


def refuse_functorch() -> None:
    if functorch_is_active():
        refuse("torch.func transforms")


def refuse_transforms(*operands: Any) -> None:
    """An operator would drop a tangent without a word."""
    refuse_functorch()
    if is_transformed() and _has_tangent(operands):
        refuse("forward-mode derivatives")


@disable_dynamo  # Its stand-ins have no tangents.
def _has_tangent(operands: Sequence[Any]) -> bool:
    return any(torch.is_tensor(x) and forward_ad.unpack_dual(x).tangent is not None for x in operands)


def attend(op: Op, arguments: dict[str, Any], only_out: bool = False) -> Sequence[torch.Tensor]:
    """The results of `op.forward`. `out` and `lse` are differentiable in every tensor of floats.

    `only_out` says that the caller reads only the first, which spares autograd the others.
    """
    checked, tensors = op.check(arguments)
    if is_transformed() and op.unpadded and (functorch_is_active() or _has_tangent(tensors)):
        return transforms.attend(op, checked, tensors)
    if is_differentiated(*tensors):
        return _apply_attention((op, checked, only_out), *tensors)
    return transport.checked_forward(checked, tensors, (), op)


def pull_back(
    op: Op,
    checked: CheckedCall,
    tensors: Sequence[torch.Tensor],
    wanted: Sequence[bool],
    saved: Saved,
    deterministic: bool = False,
    whole_bias: bool = True,
) -> list[torch.Tensor | None]:
    """For each of a call's `tensors`, its gradient if it is q, k or v or is `wanted`, and else None.

    That of latent values is None too, where the kernels have added it to that of the keys.

    Args:
        deterministic: whether `torch.use_deterministic_algorithms` was on during the forward.
        whole_bias: whether each copy in an expanded bias needs its own gradient. If not, they get equal
            shares of their sum.
    """
    learned = {name: n for name, n in checked.learnable.items() if wanted[n]}
    if not learned and (
        results := transport.checked_backward(checked, tensors, saved, (), op, deterministic)
    ):
        return _of_qkv(checked, len(tensors), results)
    spec, q, k, v, extras = checked.call(tensors)
    if learned or spec.with_max:
        spec = dataclasses.replace(spec, learned=frozenset(learned), with_max=False)
    shrunk = ("mask",) if whole_bias and "bias" in learned else ("bias", "mask")
    extras = expanded.without_repeats(extras, shrunk)
    results = transport.backward(spec, q, k, v, extras, saved, (), op, deterministic)
    gradients: list[torch.Tensor | None] = [None] * len(tensors)
    for n, x in zip((*checked.numbered[1:4], *learned.values()), results, strict=True):
        if x is not None:
            gradients[n] = expanded.share_out(x.to(tensors[n].device), tensors[n].shape)
    return gradients


def _of_qkv(checked: CheckedCall, count: int, results: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
    """For `count` tensors, the first three `results` in the places of q, k and v, and else None."""
    gradients: list[torch.Tensor | None] = [None] * count
    _, dq, dk, dv, _ = checked.numbered
    gradients[dq], gradients[dk], gradients[dv] = results[:3]
    return gradients


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Op, CheckedCall, bool], *tensors: torch.Tensor) -> Any:
        op, checked, only_out = call
        out, lse, *more = transport.checked_forward(checked, tensors, (), op)
        ctx.save_for_backward(out, lse, more[0] if len(more) > checked.spec.with_max else None, *tensors)
        ctx.set_materialize_grads(False)  # An unused lse then costs the backward nothing.
        # Without hooks, a saved tensor that still has its address has its layout too.
        is_plain = checked.shortcuts and saved_tensor_hooks(True) is None
        addresses = [x.data_ptr() for x in (out, lse, *tensors)] if is_plain else None
        deterministic = torch.are_deterministic_algorithms_enabled()
        ctx.settings = op, checked, deterministic, _bias_is_summed(checked, tensors), addresses
        if only_out:
            return (out,)
        if more:
            ctx.mark_non_differentiable(*more)
        return out, lse, *more

    @staticmethod
    def backward(ctx: Any, d_out: Any, d_lse: Any = None, *_: Any) -> tuple[torch.Tensor | None, ...]:
        out, lse, lse_error, *tensors = ctx.saved_tensors
        op, checked, deterministic, summed, addresses = ctx.settings
        saved, wanted = Saved(out, lse, d_out, d_lse, lse_error), ctx.needs_input_grad[1:]
        is_recorded = is_differentiated(*saved) or functorch_is_active()
        if (
            addresses
            and type(d_out) is torch.Tensor
            and d_lse is None
            and not is_recorded
            and not any([wanted[n] for n in checked.learnable.values()])
            and addresses == [x.data_ptr() for x in (out, lse, *tensors)]
            and (launch := transport.plan_for_autograd(checked, tensors, saved, op, deterministic))
        ):
            given = [tensors[n] for n in checked.numbers.values()] + [x for x in saved if x is not None]
            return None, *_of_qkv(checked, len(tensors), launch(given))
        whole_bias = not summed or expanded.may_be_read(tensors[checked.numbered.extras.bias])
        run = functools.partial(pull_back, op, checked, tensors, wanted, saved, deterministic, whole_bias)
        if is_recorded and op.unpadded:
            return None, *transforms.recorded_gradients(op, checked, tensors, wanted, (d_out, d_lse), run)
        return None, *(_NoDerivative.apply(refuse, run, *saved) if is_recorded else run())

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse("forward-mode derivatives")


_apply_attention = apply_without_functorch(_Attention)  # No call under torch.func gets here.


def _bias_is_summed(checked: CheckedCall, tensors: Sequence[torch.Tensor]) -> bool:
    if (number := checked.numbered.extras.bias) is None:
        return False
    return bool(expanded.repeated_axes(tensors[number])) and expanded.is_summed(tensors[number])


class _NoDerivative(torch.autograd.Function):
    """`run()` as a node of the graph, so that every path to its derivative meets `refusal`."""

    @staticmethod
    def forward(ctx: Any, refusal: Callable[[str], NoReturn], run: Callable[[], Any], *sources: Any) -> Any:
        ctx.refusal = refusal
        return tuple(results) if isinstance(results := run(), list) else results

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> None:
        ctx.refusal("second derivatives (double backward)")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        ctx.refusal("forward-mode derivatives")


def without_derivative(name: str, run: Callable[[dict[str, Any]], Any], arguments: dict[str, Any]) -> Any:
    """Returns `run(arguments)`. Differentiating that raises, and names the function."""
    if functorch_is_active():
        _refuse_derivative(name)
    operands = [x for x in arguments.values() if x is not None]
    if is_differentiated(*operands):
        refusal = functools.partial(_refuse_derivative, name)
        return _apply_without_derivative(refusal, functools.partial(run, arguments), *operands)
    return run(arguments)


@disable_dynamo
def _apply_without_derivative(*operands: Any) -> Any:
    return _NoDerivative.apply(*operands)


def _refuse_derivative(name: str, *_: str) -> NoReturn:
    raise NotImplementedError(
        f"torch_bridge.{name} serves inference: it has no derivative, and does not work under torch.func. "
        "Train with flash_attn or varlen_attention."
    )
