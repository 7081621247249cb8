"""The `torch.autograd.Function`s: one for dense and packed calls, and one for those with no derivative."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import torch

from jaxflash.spec import Extras, Spec
from torch_bridge import dlpack, expanded, steps

untraced = torch.compiler.disable(reason="torch_bridge calls JAX, which Dynamo cannot trace.")


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"torch_bridge does not support {what}: it has first derivatives in reverse mode only, through "
        "backward() and torch.autograd.grad. For more, use scaled_dot_product_attention under "
        "torch.nn.attention.sdpa_kernel(SDPBackend.MATH), which holds the whole score matrix."
    )


class FlashAttention(torch.autograd.Function):
    """`apply(spec, q, k, v, *extras)` gives `(out, lse)`, both differentiable in every tensor of floats."""

    @staticmethod
    def forward(
        ctx: Any, spec: Spec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *members: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        extras = Extras(*members)
        repeated = {name: expanded.repeated_axes(getattr(extras, name)) for name in ("bias", "mask")}
        out, lse = dlpack.run(steps.forward, spec, q, k, v, _shrunk(extras, repeated))
        ctx.summing_node = expanded.summing_node(extras.bias) if repeated["bias"] else None
        ctx.spec, ctx.repeated = _as_torch_asks(spec), repeated
        ctx.save_for_backward(q, k, v, out, lse, *members)
        ctx.set_materialize_grads(False)  # An unused lse then costs the backward nothing.
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: torch.Tensor | None, d_lse: torch.Tensor | None) -> tuple[Any, ...]:
        q, k, v, out, lse, *members = ctx.saved_tensors
        learned = [name for name, x in zip(Extras._fields, ctx.needs_input_grad[4:], strict=True) if x]
        spec = dataclasses.replace(_as_torch_asks(ctx.spec), learned=frozenset(learned))
        extras, repeated = Extras(*members), ctx.repeated
        if "bias" in learned and not expanded.is_reached(ctx.summing_node):
            repeated = repeated | {"bias": ()}
        dq, dk, dv, *rest = _Backward.apply(spec, q, k, v, out, lse, d_out, d_lse, *_shrunk(extras, repeated))
        gradients = dict(zip(learned, rest, strict=True))
        if "bias" in gradients:
            gradients["bias"] = expanded.share_out(gradients["bias"], extras.bias.shape)
        return None, dq, dk, dv, *Extras(**gradients)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse("forward-mode derivatives")


class _Backward(torch.autograd.Function):
    """The backward step as a node of the graph, so that every path to a second derivative meets an error."""

    @staticmethod
    def forward(ctx: Any, spec: Spec, *operands: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        q, k, v, out, lse, d_out, d_lse, *members = operands
        return tuple(dlpack.run(steps.backward, spec, q, k, v, Extras(*members), out, lse, d_out, d_lse))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> NoReturn:
        refuse("second derivatives (double backward)")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        refuse("forward-mode derivatives")


def without_derivative(name: str, run: Callable[[], Sequence[torch.Tensor]], operands: Any) -> Any:
    """Returns `run()`. Differentiating that in a tensor among `operands` raises, and names the function."""
    if torch._C._are_functorch_transforms_active():
        _refuse_derivative(name)
    return _NoDerivative.apply(name, run, *jax.tree.leaves(operands))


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


def _shrunk(extras: Extras, repeated: dict[str, tuple[int, ...]]) -> Extras:
    return extras._replace(
        **{name: expanded.shrink(getattr(extras, name), x) for name, x in repeated.items()}
    )


def _as_torch_asks(spec: Spec) -> Spec:
    """Follows `torch.use_deterministic_algorithms`."""
    if torch.are_deterministic_algorithms_enabled():
        return dataclasses.replace(spec, deterministic=True)
    return spec
