"""The calls as operators of `torch.library`, for `torch.compile`, `torch.export` and dispatch modes.

Each takes its arguments `encode`d, and checks them when it runs. Eager calls go round the dispatcher, which
would double their host time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from jaxflash._core.spec import Saved
from torch_bridge._runtime import serving, transport
from torch_bridge._runtime.arguments import result_dtype
from torch_bridge._runtime.autograd import pull_back, refuse
from torch_bridge._runtime.checked_calls import device_of_qkv, judge_attention
from torch_bridge._runtime.encoding import decode, encode, no_gradients

_PLAIN = (Tensor, torch.nn.Parameter)


def is_watched(x: Tensor) -> bool:
    """Whether something has to see a call as one operator."""
    if torch.compiler.is_compiling() or type(x) not in _PLAIN:
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


def attend(arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    device_of_qkv(arguments)
    if torch.are_deterministic_algorithms_enabled():
        arguments["deterministic"] = True
    out, lse, *_ = attention(*encode({name: x for name, x in arguments.items() if x is not None}))
    return out, lse


@custom_op("torch_bridge::attention", mutates_args=())
def attention(text: str, tensors: list[Tensor], ints: list[int], floats: list[float]) -> list[Tensor]:
    """`[out, lse]`, and with a bias the lse's error."""
    return list(transport.judged_forward(*judge_attention(decode(text, tensors, ints, floats))))


@attention.register_fake
def _(*encoded: Any) -> list[Tensor]:
    arguments = decode(*encoded)
    out, lse = _results(arguments["q"], arguments["v"].shape[-1], arguments.get("out_dtype"))
    return [out, lse, torch.empty_like(lse)] if "bias" in arguments else [out, lse]


def _results(q: Tensor, v_dim: int, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    out = q.new_empty((*q.shape[:-1], v_dim), dtype=dtype or result_dtype(q))
    return out, q.new_empty(q.shape[:-1], dtype=torch.float32)


@custom_op("torch_bridge::attention_backward", mutates_args=())
def attention_backward(
    out: Tensor,
    lse: Tensor,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    lse_error: Tensor | None,
    wanted: list[bool],
    text: str,
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
) -> list[Tensor]:
    """The gradients of the tensors that are `wanted`."""
    # Fresh objects tell the tensors apart, even if one was passed twice.
    tensors = [x.detach() for x in tensors]
    checked, seen = judge_attention(decode(text, tensors, ints, floats))
    asked = [x for x, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
    needed = [any(x is y for y in asked) for x in seen]
    saved = Saved(out, lse, d_out, d_lse, lse_error)
    gradients = pull_back(checked, seen, needed, saved, deterministic=False, whole_bias=True)
    by_tensor: Any = dict(zip(seen, gradients, strict=True))
    return [by_tensor[x] for x in asked]


@attention_backward.register_fake
def _(
    out: Tensor,
    lse: Tensor,
    d_out: Any,
    d_lse: Any,
    lse_error: Any,
    wanted: list[bool],
    text: str,
    tensors: list[Tensor],
    *_: Any,
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.text, tensors, ctx.ints, ctx.floats = inputs
    ctx.save_for_backward(*(*output, None)[:3], *tensors)
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _pull_back(ctx: Any, cotangents: list[Tensor | None]) -> tuple[Any, ...]:
    (out, lse, lse_error, *tensors), wanted = ctx.saved_tensors, ctx.needs_input_grad[1]
    saved = out, lse, *cotangents[:2], lse_error
    gradients = iter(attention_backward(*saved, wanted, ctx.text, tensors, ctx.ints, ctx.floats))
    d_tensors = [next(gradients) if is_wanted else None for is_wanted in wanted]
    return None, d_tensors, *no_gradients(ctx.ints, ctx.floats)


attention.register_autograd(_pull_back, setup_context=_save)
attention_backward.register_autograd(lambda *_: refuse("second derivatives (double backward)"))


@custom_op("torch_bridge::paged_attention", mutates_args=())
def paged_attention(
    text: str, tensors: list[Tensor], ints: list[int], floats: list[float]
) -> tuple[Tensor, Tensor]:
    out, lse = serving.attend(decode(text, tensors, ints, floats))
    return out, lse


@paged_attention.register_fake
def _(*encoded: Any) -> tuple[Tensor, Tensor]:
    arguments = decode(*encoded)
    values = arguments["k_pages" if arguments["v_pages"] is None else "v_pages"]
    v_dim = values.shape[-1] if arguments["v_dim"] is None else arguments["v_dim"]
    return _results(arguments["q"], v_dim, arguments["out_dtype"])


@custom_op("torch_bridge::plan_paged", mutates_args=())
def plan_paged(text: str, tensors: list[Tensor], ints: list[int], floats: list[float]) -> Tensor:
    return serving.plan(decode(text, tensors, ints, floats))


@plan_paged.register_fake
def _(*encoded: Any) -> Tensor:
    lengths = decode(*encoded)["kv_lengths"]
    return lengths.new_empty(lengths.shape, dtype=torch.int32, device=serving.plan_device(lengths))


def append(arguments: dict[str, Any]) -> Tensor:
    k_pages, v_pages = arguments.pop("k_pages"), arguments.pop("v_pages")
    text, tensors, ints, floats = encode(arguments)
    return append_kv(k_pages, v_pages, text, [x.detach() for x in tensors], ints, floats)


@custom_op("torch_bridge::append_kv", mutates_args=("k_pages", "v_pages"))
def append_kv(
    k_pages: Tensor,
    v_pages: Tensor | None,
    text: str,
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
) -> Tensor:
    """Returns the rotated queries, or an empty tensor."""
    rotated = serving.append(decode(text, tensors, ints, floats) | {"k_pages": k_pages, "v_pages": v_pages})
    return k_pages.new_empty(0) if rotated is None else rotated


@append_kv.register_fake
def _(k_pages: Tensor, v_pages: Tensor | None, *encoded: Any) -> Tensor:
    q = decode(*encoded)["q"]
    return k_pages.new_empty(0) if q is None else q.new_empty(q.shape)
