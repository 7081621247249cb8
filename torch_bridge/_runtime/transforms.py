"""Forward mode, second derivatives and `torch.func`, by JAX's own transformations of an `Op`'s forward.

Each rule of the one autograd function applies that function again, to a transformed program. So they nest
to any depth. A transformed program runs through DLPack without padding, and is compiled for each shape.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from jaxflash._core.spec import Spec
from jaxflash._transforms.derivative_rules import Arrays, in_some
from jaxflash._transforms.jit import Call
from torch_bridge._private_torch import disable_dynamo
from torch_bridge._runtime import transport
from torch_bridge._runtime.checked_calls import CheckedCall
from torch_bridge._runtime.expanded import without_repeats
from torch_bridge._runtime.op import Op
from torch_bridge._runtime.xla.calls import as_tensors

type Program = Callable[[Arrays], Arrays]  # Equal ones are compiled once.
type Gradients = list[Tensor | None]


@dataclasses.dataclass(frozen=True)
class _Forward:
    op: Op
    spec: Spec
    tree: Any

    def __call__(self, arrays: Arrays) -> Arrays:
        assert self.op.unpadded is not None
        return [*self.op.unpadded(self.spec, *self.tree.unflatten(arrays))]


@dataclasses.dataclass(frozen=True)
class _PushForward:
    """From the operands, and the tangents of those that are `moving`, to the tangents of the results."""

    program: Program
    moving: tuple[int, ...]

    def __call__(self, arrays: Arrays) -> Arrays:
        count = len(self.moving)
        function, values = in_some(self.program, arrays[:-count], self.moving)
        return jax.jvp(function, (values,), (arrays[-count:],))[1]


@dataclasses.dataclass(frozen=True)
class _PullBack:
    """From the operands, and the cotangents of the `used` results, to the gradients of the `moving`."""

    program: Program
    moving: tuple[int, ...]
    used: tuple[int, ...]

    def __call__(self, arrays: Arrays) -> Arrays:
        count = len(self.used)
        function, values = in_some(self._used_results, arrays[:-count], self.moving)
        return jax.vjp(function, values)[1](arrays[-count:])[0]

    def _used_results(self, operands: Arrays) -> Arrays:
        results = self.program(operands)
        return [results[i] for i in self.used]


@dataclasses.dataclass(frozen=True)
class _Mapped:
    program: Program
    axes: tuple[int | None, ...]

    def __call__(self, arrays: Arrays) -> Arrays:
        return jax.vmap(self.program, ([*self.axes],))(arrays)


class _Transformable(torch.autograd.Function):
    """`program` on tensors. A `shortcut` gives the same values from them, by the usual transports."""

    @staticmethod
    @disable_dynamo  # Around `torch.func`, it gives up on the outer frames and tries the inner ones.
    def forward(program: Program, shortcut: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        return tuple(shortcut(operands) if shortcut else transport.run_in_jax(program, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.program, _, *operands = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        moving = [i for i, is_wanted in enumerate(ctx.needs_input_grad[2:]) if is_wanted]
        gradients = _pull_back(ctx.program, ctx.saved_tensors, moving, cotangents)
        return None, None, *map(gradients.get, range(len(ctx.needs_input_grad) - 2))

    @staticmethod
    def jvp(ctx: Any, _: None, __: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        operands = ctx.saved_tensors
        pairs = enumerate(zip(tangents, operands, strict=True))
        moving = {i: dx.to(x.dtype) for i, (dx, x) in pairs if dx is not None and x.is_floating_point()}
        return _Transformable.apply(_PushForward(ctx.program, (*moving,)), None, *operands, *moving.values())

    @staticmethod
    def vmap(info: Any, in_dims: Any, program: Program, _: Any, *operands: Tensor) -> tuple[Any, int]:
        return _Transformable.apply(_Mapped(program, in_dims[2:]), None, *operands), 0


def _pull_back(
    program: Program, operands: Sequence[Tensor], moving: list[int], cotangents: Any, shortcut: Any = None
) -> dict[int, Tensor]:
    if not (used := {i: x for i, x in enumerate(cotangents) if x is not None}):
        return {}
    program = _PullBack(program, (*moving,), (*used,))
    return dict(zip(moving, _Transformable.apply(program, shortcut, *operands, *used.values()), strict=True))


def _as_program(op: Op, checked: CheckedCall, tensors: Sequence[Tensor]) -> tuple[_Forward, list[Tensor]]:
    spec, q, k, v, extras = checked.call(tensors)
    if torch.are_deterministic_algorithms_enabled():
        spec = dataclasses.replace(spec, deterministic=True)
    extras = transport.with_narrow_ids(without_repeats(extras, ("mask",)))
    operands, tree = jax.tree.flatten((q, k, v, as_tensors(extras, q.device)))
    return _Forward(op, spec, tree), operands


def attend(op: Op, checked: CheckedCall, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """The results of `op.forward`, under forward mode or a transform of `torch.func`."""
    program, operands = _as_program(op, checked, tensors)

    def shortcut(operands: Sequence[Tensor]) -> Sequence[Tensor]:
        call = Call(program.spec, *program.tree.unflatten(operands))
        return transport.checked_forward(*CheckedCall.of(call), (), op)

    return _Transformable.apply(program, shortcut, *operands)


def recorded_gradients(
    op: Op,
    checked: CheckedCall,
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangents: Sequence[Tensor | None],
    run: Callable[[], Gradients],
) -> Gradients:
    """The gradients of `tensors` that `run` gives, as a node of the graph that has derivatives itself."""
    program, operands = _as_program(op, checked, tensors)
    numbers = {place - 1: n for place, n in checked.numbers.items() if wanted[n]}  # Leaf 0 is the spec.

    def shortcut(_: Sequence[Tensor]) -> list[Tensor]:
        found, like = run(), functools.partial(torch.zeros_like, device=checked.device)
        return [
            like(tensors[n]) if (x := found[n]) is None else x.to(checked.device) for n in numbers.values()
        ]

    gradients: Gradients = [None] * len(tensors)
    for leaf, x in _pull_back(program, operands, [*numbers], cotangents, shortcut).items():
        gradients[numbers[leaf]] = x.to(tensors[numbers[leaf]].device)
    return gradients
