"""The `rng_state` that carries dropout from a flash forward to its backward.

PyTorch's kernels and ours drop other weights, so a backward must not take the state of the other's forward.
"""

import warnings
import weakref

import torch
from torch import Tensor

from torch_bridge._api.dropout import draw_dropout_key
from torch_bridge._private_torch import assert_async
from torch_bridge._runtime.distributed import is_wrapper

# The states that our forwards have made, by their ids. Autograd frees each when its backward has run.
_WAITING: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def new_state(query: Tensor, dropout_p: float) -> Tensor:
    if not dropout_p:
        return query.new_empty(2, dtype=torch.uint64)
    return holding(draw_dropout_key(query.device))


def holding(key: Tensor) -> Tensor:
    """Two uint64 words, each of which holds the dropout key. It stays on the device, for CUDA graphs."""
    state = key.repeat(2).view(torch.uint64)
    if not is_traced(state):
        _WAITING[id(state)] = state
    return state


def key_of(state: Tensor) -> Tensor:
    """The dropout key. A state that is not known, such as an offloaded copy, is checked on the device."""
    if _WAITING.get(id(state)) is not state and not is_traced(state):
        first, second = state.view(torch.int64)  # PyTorch's are a seed and an offset.
        assert_async(
            (first == second) & (first != 0),
            '"pallas" was activated between a forward with dropout and its backward.',
        )
    return state.view(torch.int32)[:2]


def is_traced(state: Tensor) -> bool:
    """Whether it is a compiler's stand-in. Both of its graphs then name these kernels for good."""
    return is_wrapper(state)


def spoil_waiting_states() -> None:
    """Makes autograd refuse the backwards that would now run on PyTorch's kernels."""
    states = list(_WAITING.values())
    _WAITING.clear()
    if states:
        torch.autograd.graph.increment_version(states)
        warnings.warn(
            f'"pallas" is being restored while {len(states)} forward calls with dropout wait for their '
            "backward. PyTorch's kernels would drop other weights, so autograd will refuse it, as if a saved "
            "tensor had been modified in place. Restore after the backward.",
            stacklevel=2,
        )
