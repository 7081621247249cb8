"""Remembers the graphs of functions, and traces one again unless it is sure to give the same."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._adapters.flex.closures import key_of
from torch_bridge._adapters.flex.graphs import Graph
from torch_bridge._adapters.flex.tracing import Traced, tape_of
from torch_bridge._private_torch import has_function_modes, without_dispatch_modes

_MOST_REMEMBERED = 4096
_OF_THE_TYPE = frozenset(
    (
        *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
        *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "__len__")),
    )
)

# Each graph has the places of its tensors among those that the function can reach.
_graphs: dict[Hashable, tuple[Graph, list[int]]] = {}


def recalled(trace: Callable[..., Traced], function: Any, *arguments: Hashable) -> Traced:
    """`trace(function, *arguments)`."""
    if (found := None if has_function_modes() else key_of(function)) is None:
        with without_dispatch_modes():
            return trace(function, *arguments)
    state, tensors = found
    autocast = [
        torch.get_autocast_dtype(x) if torch.is_autocast_enabled(x) else None for x in ("cpu", "cuda")
    ]
    key = trace, state, arguments, torch.is_grad_enabled(), torch.get_default_dtype(), *autocast
    if known := _graphs.get(key):
        return Traced(known[0], [tensors[place] for place in known[1]])

    with without_dispatch_modes():
        traced = trace(function, *arguments, around=(watch := _Watch()))
    places, after = {id(x): place for place, x in enumerate(tensors)}, key_of(function)
    is_unchanged = after is not None and after[0] == state and [*map(id, after[1])] == [*places]
    if is_unchanged and not watch.saw_values and all(id(x) in places for x in traced.tensors):
        if len(_graphs) >= _MOST_REMEMBERED:
            _graphs.clear()
        _graphs[key] = traced.graph, [places[id(x)] for x in traced.tensors]
    return traced


class _Watch(TorchFunctionMode):
    """Notes whether PyTorch does any work of its own, which the graph would not repeat."""

    saw_values = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands = *args, *(kwargs or {}).values()
        is_recorded = tape_of(operands) is not None and not _slices_by_tensors(operands)
        self.saw_values |= not (is_recorded or func in _OF_THE_TYPE)
        return func(*args, **kwargs or {})


def _slices_by_tensors(x: Any) -> bool:
    if isinstance(x, slice):
        return any(isinstance(end, torch.Tensor) for end in (x.start, x.stop, x.step))
    return isinstance(x, tuple | list) and any(map(_slices_by_tensors, x))
