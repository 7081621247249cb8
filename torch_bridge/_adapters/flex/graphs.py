"""A traced function as plain data, which compares and hashes by its structure."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

CLOSED_OVER = "closed_over"  # The operation whose result is a tensor from outside, given by its number.


class Ref(NamedTuple):
    """A value by its number. The function's arguments come first, and then each node's result."""

    number: int


class Number(NamedTuple):
    """A Python constant, kept so that 1, 1.0 and True differ, as do 0.0 and -0.0, and NaN equals itself."""

    kind: type
    literal: int | str

    @staticmethod
    def of(x: bool | int | float) -> "Number":
        return Number(float, repr(float(x))) if isinstance(x, float) else Number(type(x), x)


class Node(NamedTuple):
    """One operation.

    Attributes:
        operand_dtype: that to which PyTorch promotes the operands.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    dtype: torch.dtype
    operand_dtype: torch.dtype


class Graph(NamedTuple):
    nodes: tuple[Node, ...]
    result: Ref | Number


def thaw(x: Any, values: Sequence[Any] | dict[int, Any]) -> Any:
    """An argument of a node, with `values` for its `Ref`s and Python's numbers for its `Number`s."""
    if isinstance(x, Ref):
        return values[x.number]
    if isinstance(x, Number):
        return x.kind(x.literal)
    return tuple(thaw(entry, values) for entry in x) if isinstance(x, tuple) else x


def apply(function: Callable[..., Any], args: Any, kwargs: Any, values: Any) -> Any:
    """Calls a function with a node's arguments."""
    return function(*thaw(args, values), **dict(thaw(kwargs, values)))
