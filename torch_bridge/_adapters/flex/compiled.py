"""`flex_attention` under `fullgraph=True`: an operator whose functions are programs.

Dynamo follows each function on scalars, as it would any code, and so guards all that the function reads. The
nodes that depend on those scalars are then moved from its graph into a `Program`. The others stay, such as
`gates.cumsum(-1)`, and the operator takes their results. It traces and checks its programs when it runs.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from torch_bridge._adapters.flex import programs
from torch_bridge._adapters.flex.blocks import Blocks
from torch_bridge._adapters.flex.checks import FLEX
from torch_bridge._adapters.flex.programs import Program
from torch_bridge._adapters.flex.scalar_indices import ScalarsAsIndices
from torch_bridge._private_torch import comptime, despite_side_effects
from torch_bridge._runtime import custom_ops
from torch_bridge._runtime.arguments import autocast_dtype
from torch_bridge._runtime.checked_calls import CheckedCall
from torch_bridge._runtime.encoding import decode, encode

_FUNCTIONS = "score_mod", "mask_mod", "listed_mod"


def _check(arguments: dict[str, Any]) -> tuple[CheckedCall, list[torch.Tensor]]:
    """A function is given as the members of a `Program`, and `listed` as the other members of `Blocks`."""
    arguments = arguments | {name: Program(*arguments[name]) for name in _FUNCTIONS if arguments[name]}
    listed, mask_mod = arguments["listed"], arguments.pop("listed_mod")
    dtype, kind = arguments.pop("autocast"), "cuda" if arguments["q"].is_cuda else "cpu"
    with torch.autocast(kind, dtype, enabled=dtype is not None):  # As it was where the call was compiled.
        return FLEX.check(arguments | {"listed": listed and Blocks._make((*listed, mask_mod))})


_operator = custom_ops.Operators("flex_attention", dataclasses.replace(FLEX, check=_check)).forward


def attend(arguments: dict[str, Any]) -> Sequence[torch.Tensor]:
    """Only Dynamo runs this. Until `_move_to_programs`, a function is a list of its result and arguments."""
    q, k, listed = arguments["q"], arguments["k"], arguments["listed"]
    arguments = arguments | {"listed": None, "listed_mod": None, "autocast": autocast_dtype(q)}
    arguments.pop("shards", None)
    if listed is not None:
        arguments |= {"listed": (listed.lists, listed.size), "listed_mod": listed.mask_mod}
    if torch.are_deterministic_algorithms_enabled():
        arguments["deterministic"] = True
    for name in _FUNCTIONS:
        if (function := arguments[name]) is not None:
            # Unless the score requires a gradient, Dynamo drops the backward of an `autograd.Function`.
            score = [(q[:0].sum() + k[:0].sum()).float().clone()] if name == "score_mod" else []
            scalars = score + [q.new_zeros((), dtype=torch.int64) for _ in range(4)]
            arguments[name] = [despite_side_effects(_called, function, scalars), *scalars]
    results = _operator(*encode(arguments))
    out = results[0]
    comptime()(_move_to_programs)
    return out, *results[1:]


def _called(function: Any, scalars: list[torch.Tensor]) -> Any:
    with ScalarsAsIndices():
        return function(*scalars)


def _move_to_programs(dynamo: Any) -> None:
    """Edits the graph that Dynamo has so far, which ends with the call of the operator."""
    call = dynamo.get_local("out").as_proxy().node.args[0]
    arguments = decode(*call.args)
    moved: list[fx.Node] = []
    for name in filter(arguments.get, _FUNCTIONS):
        result, *scalars = arguments[name]
        try:
            steps = _steps(scalars, call)
            text, operands = programs.written(scalars, steps, result)
            if name == "score_mod" and "place" in arguments:
                _refuse_learned(operands)
        except NotImplementedError as error:
            dynamo.graph_break(
                f"A function of torch_bridge.flex_attention {error}, which cannot be captured."
            )
        arguments[name] = text, [_as_operand(x, name == "score_mod", call) for x in operands]
        moved += (*scalars, *steps)

    nodes: dict[int, fx.Node] = {}

    def example(x: fx.Node) -> Any:
        nodes[id(_example(x))] = x
        return _example(x)

    encoded: Any = encode(dict(fx.map_arg(arguments, example)))
    call.args = encoded[0], *([nodes.get(id(x), x) for x in entries] for entries in encoded[1:])
    for node in moved:  # Dynamo may still refer to them.
        node.op, node.target, node.args, node.kwargs = "call_function", torch.empty, (0,), {}


def _steps(scalars: list[fx.Node], call: fx.Node) -> list[fx.Node]:
    """The nodes before the call that depend on a function's arguments."""
    own, node = dict.fromkeys(scalars), scalars[-1]
    while (node := node.next) is not call:
        if node.target == "new_tensor" and node.args[0] in own:  # It takes only the dtype and the device.
            node.kwargs = {"dtype": _example(node).dtype, "device": _example(node).device}
            node.op, node.target, node.args = "call_function", torch.tensor, node.args[1:]
        depends = any(x in own for x in node.all_input_nodes)
        if depends and isinstance(_example(node), torch.Tensor | tuple):
            own[node] = None
        elif depends or _example(node) is None:  # Such as a switch of the grad mode.
            raise NotImplementedError(f"uses {node.target}")
    return [*own][len(scalars) :]


def _refuse_learned(operands: Sequence[fx.Node]) -> None:
    """Each rank would get only its own share of the gradient."""
    if torch.is_grad_enabled() and any(getattr(_example(x), "requires_grad", False) for x in operands):
        raise NotImplementedError("on DTensors reads a tensor that requires a gradient")


def _as_operand(node: fx.Node, is_learned: bool, call: fx.Node) -> fx.Node | bool:
    """Does in the graph what `check` would do to a tensor, since autograd has to see that."""
    if isinstance(x := _example(node), torch.SymBool):
        return bool(x)  # Dynamo guards it.
    if isinstance(x, torch.Tensor):
        for method in ["float"] * (x.dtype == torch.float64) + ["detach"] * (not is_learned):
            with node.graph.inserting_before(call):
                node, x = node.graph.call_method(method, (node,)), getattr(x, method)()
            node.meta["example_value"] = x
    return node


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")
