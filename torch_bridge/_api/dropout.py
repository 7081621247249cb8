"""Dropout keys from PyTorch's generators, and the mask that a key stands for."""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.library import custom_op
from torch.utils.checkpoint import checkpoint

import jaxflash
from jaxflash._api.checks.options import check_rate
from torch_bridge._private_torch import compiler_may_recompute, constant_to_dynamo, graph_task_id
from torch_bridge._runtime.arguments import Integers, jax_dtype, number
from torch_bridge._runtime.distributed import is_dtensor
from torch_bridge._runtime.xla.dlpack import refuse_forked

# Hashes of the latest states in which callers' own generators gave a key.
_STATES: collections.deque[int] = collections.deque(maxlen=1 << 16)


def draw_dropout_key(device: torch.device | str, generator: torch.Generator | None = None) -> torch.Tensor:
    """The `dropout_key` that a call on `device` would draw now: two int32 words, on that device.

    It advances `generator`, which may be on any device, or else PyTorch's generator for `device`.
    """
    if generator is not None:
        _check_generator(generator)
        _check_replay(generator)
        key = _random_words(generator.device, generator=generator)
        return key.to(device, non_blocking=key.is_cpu)
    if not torch.compiler.is_compiling():
        return _random_words(device)
    return draw_as_operator(device)


def draw_as_operator(device: torch.device | str) -> torch.Tensor:
    """`draw_dropout_key` for code that a compiler may be tracing."""
    fresh = torch.empty(0, device=device)  # Keeps the compiler from merging two draws.
    if torch.compiler.is_dynamo_compiling() and _may_draw_again():
        return checkpoint(lambda x: _draw(x), fresh, use_reentrant=False)
    return _draw(fresh)


@constant_to_dynamo
def _may_draw_again() -> bool:
    """Whether the compiled backward may repeat the draw. Only a checkpoint then rewinds the generator.

    Other draws do without one, since on CUDA it brings a generator that `torch.manual_seed` does not reach.
    """
    return compiler_may_recompute() and not torch.compiler.is_exporting()


def _random_words(device: torch.device | str, **generator: Any) -> torch.Tensor:
    return torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=device, **generator)


@custom_op("torch_bridge::draw_dropout_key", mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,))
def _draw(like: torch.Tensor) -> torch.Tensor:
    """Inductor would replace a plain `randint` with seeds of its own, which lose their checkpoint."""
    return _random_words(like.device)


@_draw.register_fake
def _(like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(2, dtype=torch.int32)


def dropout_mask(
    dropout_key: torch.Tensor,
    dropout_rate: float,
    shape: Sequence[int],
    *,
    q_offset: Integers | None = None,
    batch_ids: Integers | None = None,
    head_ids: Integers | None = None,
) -> torch.Tensor:
    """`jaxflash.dropout_mask` on tensors: True for each weight that a call with these arguments keeps.

    It is meant for tests, and goes through the host.

    Args:
        shape: that of the weights and of the result, `[*batch, heads, queries, keys]`.
    """
    _check_key(dropout_key)
    refuse_forked()
    given: Any = dict(dropout_key=dropout_key, q_offset=q_offset, batch_ids=batch_ids, head_ids=head_ids)
    given |= {name: x.full_tensor() for name, x in given.items() if is_dtensor(x)}
    on_host: Any = {name: _to_numpy(x) if torch.is_tensor(x) else x for name, x in given.items()}
    mask = jaxflash.dropout_mask(dropout_rate=number("dropout_rate", dropout_rate), shape=shape, **on_host)
    return torch.from_numpy(np.array(mask)).to(dropout_key.device)


def _to_numpy(x: torch.Tensor) -> np.ndarray:
    """Under `torch.func`, `numpy()` raises."""
    return np.array(x.tolist(), jax_dtype(x.dtype)).reshape(x.shape)


def key_for_call(device: torch.device, rate: Any, key: Any, generator: Any) -> torch.Tensor | None:
    """The key that was passed, or a new one. Without dropout no generator advances."""
    if generator is not None:
        _check_generator(generator)
    if key is not None:
        if generator is not None:
            raise ValueError("Pass dropout_key or generator, not both: the generator only draws the key.")
        _check_key(key)
        return key
    if not (isinstance(rate, float) and 0 <= rate <= 1):
        rate = rate if torch.compiler.is_compiling() else check_rate(number("dropout_rate", rate))
    return draw_dropout_key(device, generator) if rate else None


def _check_generator(generator: Any) -> None:
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator or None, but got {type(generator).__name__}.")


def _check_key(key: Any) -> None:
    if not (torch.is_tensor(key) and key.dtype == torch.int32 and key.shape == (2,)):
        got = f"{key.dtype} of shape {tuple(key.shape)}" if torch.is_tensor(key) else type(key).__name__
        raise TypeError(f"dropout_key must be two int32 words, as from draw_dropout_key, but got {got}.")


def _check_replay(generator: torch.Generator) -> None:
    """Checkpointing reruns a forward during the backward, but rewinds only PyTorch's own generators."""
    state = hash(bytes(generator.get_state().tolist()))
    if graph_task_id() == -1:
        _STATES.append(state)
    elif state not in reversed(_STATES):
        raise RuntimeError(
            "Activation checkpointing did not rewind generator, so dropout would drop other weights than "
            "in the forward. Outside the checkpointed function, call draw_dropout_key(device, generator), "
            "and pass the result as dropout_key. Or leave generator out."
        )
