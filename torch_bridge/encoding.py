"""Turns named arguments into the four that an operator's schema can hold, and back.

Options then need no place in any schema, and `torch.compile` keeps ints symbolic.
"""

import ast
import enum
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from jaxflash.ops.plan import PagedPlan

type Encoded = tuple[str, list[torch.Tensor], list[int], list[float]]


def encode(arguments: dict[str, Any]) -> Encoded:
    """The text is a Python literal, in which "Tensor", "int" and "float" stand for entries of the lists."""
    tensors: list[torch.Tensor] = []
    ints: list[Any] = []
    floats: list[Any] = []

    def text(x: Any) -> str:
        if isinstance(x, np.ndarray | np.generic):
            x = torch.as_tensor(x) if x.ndim else x.item()
        if isinstance(x, enum.Enum):  # A precision.
            x = x.name if "_" in x.name else x.name.lower()
        if isinstance(x, PagedPlan):
            return "{0: " + text((x.splits, x.num_splits, x.sm_margin)) + "}"
        if isinstance(x, tuple | list):
            entries = "".join([text(entry) + ", " for entry in x])
            return f"({entries})" if isinstance(x, tuple) else f"[{entries}]"
        if x is None or isinstance(x, bool):
            return f"{x}"
        if isinstance(x, str | torch.dtype):
            return f"'{x}'"
        if isinstance(x, torch.Tensor):
            tensors.append(x)
            return "'Tensor'"
        if isinstance(x, int | torch.SymInt):
            ints.append(x)
            return "'int'"
        if isinstance(x, float | torch.SymFloat):
            floats.append(x)
            return "'float'"
        raise TypeError(f"torch_bridge takes tensors, numbers and lists of them, but got {type(x).__name__}.")

    return (
        "{" + "".join([f"'{name}': {text(x)}, " for name, x in arguments.items()]) + "}",
        tensors,
        ints,
        floats,
    )


def decode(text: str, tensors: Sequence[Any], ints: Sequence[int], floats: Sequence[float]) -> dict[str, Any]:
    streams: dict[str, Iterator[Any]] = {"Tensor": iter(tensors), "int": iter(ints), "float": iter(floats)}

    def value(x: Any) -> Any:
        if isinstance(x, str):
            return next(streams[x]) if x in streams else getattr(torch, x[6:]) if x[:6] == "torch." else x
        if isinstance(x, dict):
            return PagedPlan(*value(x[0]))
        return type(x)(map(value, x)) if isinstance(x, tuple | list) else x

    return {name: x and value(x) for name, x in _literal(text).items()}


_literal = functools.lru_cache(maxsize=1024)(ast.literal_eval)
