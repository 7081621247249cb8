"""The calls as operators of `torch.library`, for `torch.compile`, `torch.export` and dispatch modes.

Each takes its arguments `encode`d, and checks them when it runs. Eager calls go round the dispatcher, which
would double their host time.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from jaxflash.spec import REAL
from torch_bridge import serving, transport
from torch_bridge.arguments import checked_call
from torch_bridge.autograd import refuse, without_repeats
from torch_bridge.encoding import decode, encode

_PLAIN = (Tensor, torch.nn.Parameter)


def is_watched(x: Tensor) -> bool:
    """Whether something has to see a call as one operator."""
    if torch.compiler.is_compiling() or type(x) not in _PLAIN:
        return True
    return torch._C._len_torch_dispatch_stack() > 0 or torch._C._get_tracing_state() is not None


def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    if torch.are_deterministic_algorithms_enabled():
        options["deterministic"] = True
    return attention(q, k, v, *encode({name: x for name, x in options.items() if x is not None}))


@custom_op("torch_bridge::attention", mutates_args=())
def attention(
    q: Tensor, k: Tensor, v: Tensor, text: str, tensors: list[Tensor], ints: list[int], floats: list[float]
) -> tuple[Tensor, Tensor]:
    spec, q, k, v, extras = checked_call(q, k, v, decode(text, tensors, ints, floats))
    out, lse = transport.forward(spec, q, k, v, without_repeats(extras))
    return out, lse


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *encoded: Any) -> tuple[Tensor, Tensor]:
    return _results(q, v.shape[-1], decode(*encoded).get("out_dtype"))


def _results(q: Tensor, v_dim: int, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    return q.new_empty((*q.shape[:-1], v_dim), dtype=dtype), q.new_empty(q.shape[:-1], dtype=torch.float32)


@custom_op("torch_bridge::attention_backward", mutates_args=())
def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    learned: str,
    text: str,
    tensors: list[Tensor],
    ints: list[int],
    floats: list[float],
) -> list[Tensor]:
    """The gradients of q, k, v and the options that `learned` names."""
    options, names = decode(text, tensors, ints, floats), learned.split()
    spec, q, k, v, extras = checked_call(q, k, v, options)
    spec = dataclasses.replace(spec, learned=frozenset(names))
    extras = without_repeats(extras, ("mask",) if "bias" in names else ("bias", "mask"))
    gradients = transport.backward(spec, q, k, v, extras, (out, lse, d_out, d_lse))
    return [x.to(like.device) for x, like in zip(gradients, (q, k, v, *map(options.get, names)), strict=True)]  # type: ignore[union-attr]


@attention_backward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> list[Tensor]:
    learned, options = rest[4].split(), decode(*rest[5:])
    return [x.new_empty(x.shape) for x in (q, k, v, *(options[name] for name in learned))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, ctx.text, tensors, ctx.ints, ctx.floats = inputs
    ctx.save_for_backward(q, k, v, *output, *tensors)
    ctx.set_materialize_grads(False)


def _pull_back(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    q, k, v, out, lse, *tensors = ctx.saved_tensors
    numbered = decode(ctx.text, [{number} for number in range(len(tensors))], ctx.ints, ctx.floats)
    numbers = {name: min(x) for name in REAL if isinstance(x := numbered.get(name), set)}
    learned = {name: number for name, number in numbers.items() if ctx.needs_input_grad[4][number]}
    encoded = ctx.text, tensors, ctx.ints, ctx.floats
    dq, dk, dv, *rest = attention_backward(q, k, v, out, lse, d_out, d_lse, " ".join(learned), *encoded)
    gradients = dict(zip(learned.values(), rest, strict=True))
    nothing = [None if x else [] for x in (ctx.ints, ctx.floats)]  # PyTorch takes [] for a list of tensors.
    return dq, dk, dv, None, [*map(gradients.get, range(len(tensors)))], *nothing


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
