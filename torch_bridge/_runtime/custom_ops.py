"""The calls as operators of `torch.library`, for `torch.compile`, `torch.export` and dispatch modes.

Each takes its arguments `encode`d, and checks them when it runs. Eager calls go round the dispatcher, which
would double their host time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from jaxflash._core.spec import Saved
from torch_bridge._private_torch import dispatch_modes, is_jit_tracing
from torch_bridge._runtime import flops, serving, transport
from torch_bridge._runtime.arguments import result_dtype
from torch_bridge._runtime.autograd import pull_back, refuse
from torch_bridge._runtime.encoding import decode, encode
from torch_bridge._runtime.op import ATTENTION, Op

_PLAIN = (Tensor, torch.nn.Parameter)


def is_watched(x: Tensor) -> bool:
    """Whether a compiler, a tensor subclass or a dispatch mode has to see the call as one operator."""
    return torch.compiler.is_compiling() or type(x) not in _PLAIN or dispatch_modes() > 0 or is_jit_tracing()


class Operators:
    """An `Op` as the operators `name` and `name_backward`, joined for autograd. Their schemas are

        name(*named, text, tensors, ints, floats) -> results
        name_backward(*saved, wanted, *named, text, tensors, ints, floats) -> Tensor[]

    Attributes:
        named: the tensors that are not encoded, with their types.
        results: the forward's. The backward gives the gradients that are `wanted` among all the tensors.
    """

    named: tuple[tuple[str, str], ...] = ()
    results = "Tensor[]"

    def __init__(self, name: str, op: Op) -> None:
        inputs = "".join(f"{kind} {x}, " for x, kind in self.named)
        inputs += "str text, Tensor[] tensors, SymInt[] ints, float[] floats"
        saved = "Tensor out, Tensor lse, Tensor? d_out, Tensor? d_lse, Tensor? lse_error"
        backward = f"({saved}, bool[] wanted, {inputs}) -> Tensor[]"
        self.op, path = op, f"torch_bridge::{name}"
        self.forward = custom_op(path, self._forward, mutates_args=(), schema=f"({inputs}) -> {self.results}")
        self.forward.register_fake(self._fake_forward)
        self.forward.register_autograd(self._pull_back, setup_context=self._save)
        self.backward = custom_op(f"{path}_backward", self._backward, mutates_args=(), schema=backward)
        self.backward.register_fake(lambda *given: [x.new_empty(x.shape) for x in self._read(given)[2]])
        self.backward.register_autograd(lambda *_: refuse("second derivatives (double backward)"))
        flops.register(name, lambda *inputs: flops.forward(self._arguments(inputs)))
        flops.register(f"{name}_backward", lambda *given: flops.backward(self._arguments(given[6:])))

    def pack_results(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return list(results)

    def _arguments(self, inputs: Sequence[Any]) -> dict[str, Any]:
        return {name: x for (name, _), x in zip(self.named, inputs, strict=False)} | decode(*inputs[-4:])

    def _forward(self, *inputs: Any) -> Sequence[Tensor]:
        checked, tensors = self.op.check(self._arguments(inputs))
        return self.pack_results(transport.checked_forward(checked, tensors, (), self.op))

    def _fake_forward(self, *inputs: Any) -> Sequence[Tensor]:
        arguments = self._arguments(inputs)
        out, lse = _results(arguments["q"], arguments["v"].shape[-1], arguments.get("out_dtype"))
        more = _gives_lse_error(arguments) + bool(
            arguments.get("return_max") or arguments.get("return_stats")
        )
        return self.pack_results([out, lse, *(torch.empty_like(lse) for _ in range(more))])

    def _read(self, given: Sequence[Any]) -> tuple[Saved, dict[str, Any], list[Any]]:
        """From the backward's inputs to `Saved`, the arguments, and the tensors that want a gradient."""
        first = -4 - len(self.named)
        lse_error, wanted = given[4:first]
        # Fresh objects tell the tensors apart, even if one was passed twice.
        named, tensors = ([x if x is None else x.detach() for x in xs] for xs in (given[first:-4], given[-3]))
        asked = [x for x, is_wanted in zip(named + tensors, wanted, strict=False) if is_wanted]
        arguments = self._arguments((*named, given[-4], tensors, *given[-2:]))
        return Saved._make((*given[:4], lse_error)), arguments, asked

    def _backward(self, *given: Any) -> list[Tensor]:
        saved, arguments, asked = self._read(given)
        checked, tensors = self.op.check(arguments)
        wanted = [any(x is y for y in asked) for x in tensors]
        gradients: Any = dict(zip(tensors, pull_back(self.op, checked, tensors, wanted, saved), strict=True))
        return [x.new_zeros(x.shape) if gradients[x] is None else gradients[x] for x in asked]

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        *named, ctx.text, tensors, ctx.ints, ctx.floats = inputs
        lse_error = output[2] if _gives_lse_error(self._arguments(inputs)) else None
        ctx.save_for_backward(*output[:2], lse_error, *named, *tensors)
        ctx.mark_non_differentiable(*output[2:])
        ctx.set_materialize_grads(False)

    def _pull_back(self, ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        (out, lse, lse_error, *tensors), n = ctx.saved_tensors, len(self.named)
        d_out, d_lse, *_ = cotangents[0] if self.results == "Tensor[]" else cotangents
        wanted = [*ctx.needs_input_grad[:n], *(ctx.needs_input_grad[n + 1] or [False] * len(tensors[n:]))]
        inputs = *tensors[:n], ctx.text, tensors[n:], ctx.ints, ctx.floats
        results = iter(self.backward(out, lse, d_out, d_lse, lse_error, wanted, *inputs))
        gradients = [next(results) if x else None for x in wanted]
        # PyTorch takes an empty list of numbers for one of tensors, whose gradient is a list.
        return *gradients[:n], None, gradients[n:], *[None if x else [] for x in (ctx.ints, ctx.floats)]


def _gives_lse_error(arguments: dict[str, Any]) -> bool:
    return "bias" in arguments or bool(arguments.get("score_mod"))


def _results(q: Tensor, v_dim: int, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    out = q.new_empty((*q.shape[:-1], v_dim), dtype=dtype or result_dtype(q))
    return out, q.new_empty(q.shape[:-1], dtype=torch.float32)


_attention = Operators("attention", ATTENTION)
attention, attention_backward = _attention.forward, _attention.backward


@custom_op("torch_bridge::paged_attention", mutates_args=())
def paged_attention(
    text: str, tensors: list[Tensor], ints: list[int], floats: list[float]
) -> tuple[Tensor, Tensor]:
    out, lse = serving.attend(decode(text, tensors, ints, floats))
    return out, lse


@paged_attention.register_fake
def _(*encoded: Any) -> tuple[Tensor, Tensor]:
    arguments = decode(*encoded)
    return _results(arguments["q"], _v_dim(arguments), arguments.get("out_dtype"))


def _v_dim(arguments: dict[str, Any]) -> int:
    values = arguments["k_pages" if arguments["v_pages"] is None else "v_pages"]
    return values.shape[-1] if arguments["v_dim"] is None else arguments["v_dim"]


flops.register("paged_attention", lambda *x: flops.paged(arguments := decode(*x), _v_dim(arguments)))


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
