"""Tells whether a traced backward is linear in its incoming gradient, and so is no more than a slope."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch_bridge._adapters.flex.graphs import Node, Ref, thaw

_OF_THE_FIRST = "neg div _to_copy clone alias detach view unsqueeze squeeze expand sum mean"
# The arguments in which an operation is linear, if the others among them are 0 or move too.
_LINEAR = {
    **dict.fromkeys(_OF_THE_FIRST.split(), (0,)),
    **dict.fromkeys(("add", "sub", "rsub"), (0, 1)),
    "where": (1, 2),
    "masked_fill": (0, 2),
}
_OF_A_TYPE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


def is_linear(nodes: Sequence[Node], gradient: Ref, results: Sequence[Ref]) -> bool:
    """`nodes` are those that follow the gradient's own."""
    linear = {gradient}
    other: set[Ref] = set()  # What depends on the gradient in any other way.
    zeros: set[Ref] = set()
    for number, node in enumerate(nodes, gradient.number + 1):
        if node.name in ("zeros_like", "new_zeros") or (node.name == "detach" and node.args[0] in zeros):
            zeros.add(Ref(number))
        operands = {*_refs((node.args, node.kwargs))}
        if node.name in _OF_A_TYPE or not operands & (linear | other):
            continue
        holds = not operands & other and node.dtype.is_floating_point and _keeps(node, linear, zeros)
        (linear if holds else other).add(Ref(number))
    return all(x in linear or x in zeros for x in results)


def _keeps(node: Node, linear: set[Ref], zeros: set[Ref]) -> bool:
    moving = {at for at, x in enumerate(node.args) if isinstance(x, Ref) and x in linear}
    if node.name == "mul":
        return len(moving) == 1
    places = set(_LINEAR.get(node.name, ()))
    if not moving or moving - places or dict(node.kwargs).get("rounding_mode"):
        return False
    rest = (node.args[at] for at in places - moving)
    return all(x in zeros if isinstance(x, Ref) else thaw(x, ()) == 0 for x in rest)


def _refs(x: Any) -> Iterator[Ref]:
    if isinstance(x, Ref):
        yield x
    elif isinstance(x, tuple):
        for entry in x:
            yield from _refs(entry)
