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

from jaxflash._api.paged import PagedPlan

type Encoded = tuple[str, list[torch.Tensor], list[int], list[float]]


def encode(arguments: dict[str, Any]) -> Encoded:
    """The text is a Python literal, in which "Tensor", "int" and "float" stand for entries of the lists."""
    lists: dict[str, list[Any]] = {"Tensor": [], "int": [], "float": []}
    entries = "".join([f"'{name}': {_text(x, lists)}, " for name, x in arguments.items()])
    return "{" + entries + "}", lists["Tensor"], lists["int"], lists["float"]


def _text(x: Any, lists: dict[str, list[Any]]) -> str:
    """Dynamo traces this. It cannot follow a union of types, nor ask whether a tensor is a NumPy dtype."""
    if isinstance(x, (np.ndarray, np.generic)):
        x = torch.as_tensor(x.copy()) if x.ndim else x.item()
        x = x.float() if isinstance(x, torch.Tensor) and x.dtype == torch.float64 else x
    if isinstance(x, torch.Tensor):
        lists["Tensor"].append(x)
        return "'Tensor'"
    if isinstance(x, enum.Enum):  # A precision.
        x = x.name if "_" in x.name else x.name.lower()
    if isinstance(x, (np.dtype, type)):
        x = f"torch.{np.dtype(x).name}"
    if isinstance(x, PagedPlan):
        return "{0: " + _text((x.splits, x.num_splits, x.sm_margin), lists) + "}"
    if isinstance(x, (tuple, list, range)):
        entries = "".join([_text(entry, lists) + ", " for entry in x])
        return f"({entries})" if isinstance(x, tuple) else f"[{entries}]"
    if x is None or isinstance(x, bool):
        return f"{x}"
    if isinstance(x, (str, torch.dtype)):
        return f"'{x}'"
    for kind, types in (("int", (int, torch.SymInt)), ("float", (float, torch.SymFloat))):
        if isinstance(x, types):
            lists[kind].append(x)
            return f"'{kind}'"
    raise TypeError(f"torch_bridge takes tensors, numbers and lists of them, but got {type(x).__name__}.")


def decode(text: str, tensors: Sequence[Any], ints: Sequence[int], floats: Sequence[float]) -> dict[str, Any]:
    streams: dict[str, Iterator[Any]] = {"Tensor": iter(tensors), "int": iter(ints), "float": iter(floats)}
    return {name: x and _value(x, streams) for name, x in _literal(text).items()}


def _value(x: Any, streams: dict[str, Iterator[Any]]) -> Any:
    """As a closure that calls itself, it would keep the tensors alive until a garbage collection."""
    if isinstance(x, str):
        return next(streams[x]) if x in streams else getattr(torch, x[6:]) if x[:6] == "torch." else x
    if isinstance(x, dict):
        return PagedPlan(*_value(x[0], streams))
    return type(x)([_value(entry, streams) for entry in x]) if isinstance(x, tuple | list) else x


_literal = functools.lru_cache(maxsize=1024)(ast.literal_eval)
