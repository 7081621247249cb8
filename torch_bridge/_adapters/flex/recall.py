"""Remembers what came of tracing functions, for as long as they are sure to give the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from torch_bridge._adapters.flex.closures import key_of
from torch_bridge._adapters.flex.tape import tape_of
from torch_bridge._private_torch import has_function_modes

_MOST_REMEMBERED = 256
_OF_THE_TYPE = frozenset(
    (
        *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
        *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "__len__")),
    )
)


def recalled[T](
    known: dict[Any, Any] | None, sources: Any, work: Callable[["Watch"], tuple[T, list[torch.Tensor]]]
) -> tuple[T, list[torch.Tensor]]:
    """What `work` gives: a result, and the tensors that belong to it.

    Args:
        known: holds the earlier results. None means that none is kept.
        sources: all else that `work` depends on: functions, tensors and numbers, in tuples.
        work: calls those functions only within the `Watch` that it gets.
    """
    if known is None or has_function_modes() or (found := key_of(sources)) is None:
        return work(Watch())
    state, reached = found
    autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    casts = autocast and [
        torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda")
    ]
    key = state, torch.is_grad_enabled(), torch.get_default_dtype(), *(casts or ())
    if earlier := known.get(key):
        return earlier[0], [reached[place] for place in earlier[1]]

    result, tensors = work(watch := Watch())
    places, after = {id(x): place for place, x in enumerate(reached)}, key_of(sources)
    is_unchanged = after is not None and after[0] == state and [*map(id, after[1])] == [*places]
    if is_unchanged and not watch.saw_values and all(id(x) in places for x in tensors):
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        known[key] = result, [places[id(x)] for x in tensors]
    return result, tensors


class Watch(TorchFunctionMode):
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
