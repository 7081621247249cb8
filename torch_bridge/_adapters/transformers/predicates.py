"""Reads a mask predicate of transformers, by calling it on symbols in place of indices.

The predicates are closures. Their cells would tell the same, but `torch.compile` cannot read those.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


@dataclasses.dataclass
class Pattern:
    """A predicate in the terms that the kernels have for it."""

    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    documents: torch.Tensor | None = None  # `[batch, tokens]`: which packed sequence each token is of.
    chunks: tuple[torch.Tensor, int] | None = None  # Where each row's first chunk starts, and their size.
    # `[batch, tokens]`: the `position_ids` that the conditions compare, if they do not compare indices.
    positions: torch.Tensor | None = None
    placed: bool = False  # Whether a condition has settled `positions`.


def recognise(predicate: Callable[..., Any]) -> Pattern | None:
    """The pattern that equals `predicate(batch, head, q, kv)`, or None if there is none."""
    tensors: list[torch.Tensor] = []
    try:
        with _SymbolicIndexing(tensors):
            expression = predicate(_Symbol("batch"), _Symbol("head"), _Symbol("q"), _Symbol("kv")).expression
    except (AttributeError, TypeError):  # It does something that symbols cannot.
        return None
    pattern = Pattern()
    return pattern if _narrow(pattern, expression, tensors) else None


def _narrow(pattern: Pattern, expression: Any, tensors: list[torch.Tensor]) -> bool:
    """Adds a condition to `pattern`, and tells whether it could."""
    match expression:
        case ("&", left, right):
            return _narrow(pattern, left, tensors) and _narrow(pattern, right, tensors)
        case ("true",) | (">=", "q", 0):
            return True
        case (">=", ("[]", positions, "batch", "q"), 0):  # The bidirectional mask, of packed sequences.
            q, kv = ("[]", positions, "batch", "q"), ("[]", positions, "batch", "kv")
        case ("==", ("[]", ids, "batch", "q"), ("[]", kv_ids, "batch", "kv")) if pattern.documents is None:
            pattern.documents = tensors[ids]
            return ids == kv_ids
        case (">", kv, ("-", q, size)) if isinstance(size, int) and pattern.window is None:
            pattern.window = size - 1, None
        case ("<=", ("abs", ("-", q, kv)), reach) if isinstance(reach, int) and pattern.window is None:
            pattern.window = reach, reach
        case ("<=", kv, q):
            pattern.causal = True
        case (
            "==",
            ("//", ("-", kv, ("[]", kv_starts, "batch")), kv_size),
            ("//", ("-", q, ("[]", starts, "batch")), size),
        ) if starts == kv_starts and isinstance(size, int) and size == kv_size and pattern.chunks is None:
            pattern.chunks = tensors[starts], size
        case _:
            return False
    return _place_tokens(pattern, q, kv, tensors)


def _place_tokens(pattern: Pattern, q: Any, kv: Any, tensors: list[torch.Tensor]) -> bool:
    """Whether `q` and `kv` are the query's and the key's places, counted as in the other conditions."""
    match q, kv:
        case "q", "kv":
            positions = None
        case ("[]", number, "batch", "q"), ("[]", kv_number, "batch", "kv") if number == kv_number:
            positions = tensors[number]
        case _:
            return False
    if not pattern.placed:
        pattern.placed, pattern.positions = True, positions
    return pattern.positions is positions


def _apply(operator: str, *operands: Any) -> "_Symbol":
    return _Symbol((operator, *[x.expression if isinstance(x, _Symbol) else x for x in operands]))


def _operator(name: str) -> Callable[..., Any]:
    return lambda *operands: _apply(name, *operands)


class _Symbol:
    """Stands for a tensor, and records what is done to it as nested `(operator, *operands)`."""

    device = None

    def __init__(self, expression: Any) -> None:
        self.expression = expression

    def new_ones(self, shape: tuple[()], dtype: torch.dtype) -> "_Symbol":
        return _apply("true")

    def to(self, device: None) -> "_Symbol":
        return self

    def __bool__(self) -> bool:
        raise TypeError("A symbol has no truth value.")

    __and__, __sub__, __floordiv__, __abs__ = map(_operator, ("&", "-", "//", "abs"))
    __eq__, __le__, __ge__, __gt__ = map(_operator, ("==", "<=", ">=", ">"))


class _SymbolicIndexing(TorchFunctionMode):
    """Lets symbols index a tensor, which the expression names by its place in `tensors`.

    In torch 2.10, Dynamo can `match` only constants.
    """

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()
        self.tensors = tensors

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__getitem__:
            raise TypeError("Symbols only index tensors.")
        tensor, index = args
        self.tensors.append(tensor)
        number = [x is tensor for x in self.tensors].index(True)
        return _apply("[]", number, *(index if isinstance(index, tuple) else (index,)))
