"""A function that Dynamo has recorded, as text that an operator can take.

The text is JSON: the steps, and the result. Values are numbered: the function's arguments, then the operands
that come from the rest of the graph, and then each step's result.
"""

import functools
import json
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from torch_bridge._private_torch import is_operator


class Program(NamedTuple):
    """It can be called as the function was. Its `operands` are tensors and numbers."""

    text: str
    operands: Sequence[Any]

    def __call__(self, *arguments: Any) -> Any:
        (steps, result), values = json.loads(self.text), [*arguments, *self.operands]
        is_score = arguments[0].is_floating_point()
        for is_method, name, *given in steps:
            args, kwargs = _value(given, values)
            function = getattr(args.pop(0), name) if is_method else _functions()[name]
            values.append(x := function(*args, **dict(kwargs)))
            if is_score and type(x) is torch.Tensor and x.is_floating_point():
                raise NotImplementedError(  # Autograd would not see what has gone into it.
                    f"Under fullgraph=True, a function of flex_attention cannot make a tensor by {name}, "
                    "if that takes only the type or the shape of an argument. Make it outside the function."
                )
        return _value(result, values)


def written(arguments: Sequence[fx.Node], steps: Sequence[fx.Node], result: Any) -> Program:
    """A program whose operands are nodes. It raises a `NotImplementedError` for a step that has no name."""
    own, last = {*arguments, *steps}, [result] if isinstance(result, fx.Node) else []
    read = *(x for step in steps for x in step.all_input_nodes), *last
    operands = [x for x in dict.fromkeys(read) if x not in own]
    numbers = {x: number for number, x in enumerate((*arguments, *operands, *steps))}
    lines = [
        [x.op == "call_method", _name(x), *_literal([[*x.args], [*map(list, x.kwargs.items())]], numbers)]
        for x in steps
    ]
    return Program(json.dumps([lines, _literal(result, numbers)]), operands)


def _name(step: fx.Node) -> Any:
    if step.op == "call_method":
        return step.target
    if step.target is torch.ops.aten.index:
        return "index"
    for name, function in _functions().items():
        if function is step.target:
            return name
    raise NotImplementedError(f"uses {step.target}")


@functools.cache
def _functions() -> dict[str, Callable[..., Any]]:
    modules = operator, torch, torch.nn.functional, torch.special, torch.linalg
    return {"index": _index} | {
        f"{module.__name__}.{name}": x
        for module in modules
        for name, x in vars(module).items()
        if isinstance(x, types.BuiltinFunctionType | types.FunctionType)
        and (module is not torch or (isinstance(x, types.BuiltinFunctionType) and is_operator(x)))
    }


def _index(x: torch.Tensor, indices: Sequence[Any]) -> torch.Tensor:
    """`aten.index`."""
    return x[tuple(slice(None) if at is None else at for at in indices)]


def _literal(x: Any, numbers: dict[fx.Node, int]) -> Any:
    if x is None or isinstance(x, int | float) or (isinstance(x, str) and x.isidentifier()):
        return x
    if isinstance(x, list):
        return [_literal(entry, numbers) for entry in x]
    if isinstance(x, tuple):
        return {"tuple": _literal([*x], numbers)}
    if isinstance(x, slice):
        return {"slice": _literal([x.start, x.stop, x.step], numbers)}
    if isinstance(x, fx.Node):
        return {"value": numbers[x]}
    if isinstance(x, torch.dtype | torch.layout | torch.memory_format):
        return {"torch": str(x).removeprefix("torch.")}
    if isinstance(x, torch.device) or x is ...:
        return {type(x).__name__: str(x)}
    raise NotImplementedError(f"passes {x!r} to an operator")


def _value(x: Any, values: Sequence[Any]) -> Any:
    match x:
        case list():
            return [_value(entry, values) for entry in x]
        case {"tuple": entries}:
            return tuple(_value(entries, values))
        case {"slice": ends}:
            return slice(*_value(ends, values))
        case {"value": number}:
            return values[number]
        case {"torch": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case {"ellipsis": _}:
            return ...
    return x
