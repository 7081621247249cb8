"""Puts tensors through jaxflash's own argument checks, without handing them to JAX."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxflash._api.checks.lengths import debugging
from jaxflash._api.paged import PagedPlan
from jaxflash._core import keywords
from jaxflash._core.options import NUMBERS
from jaxflash._core.selection_lists import NONE
from jaxflash._core.spec import DESCALES, REAL
from torch_bridge._private_torch import functorch_is_active

type Integers = keywords.Ints[torch.Tensor]
type Reals = keywords.Reals[torch.Tensor]
type Window = tuple[torch.Tensor | int | None, torch.Tensor | int | None]
type Buffers = Sequence[torch.Tensor | None]  # Each takes a result's place, and may have any strides.

FP8 = torch.float8_e4m3fn
INT32 = torch.iinfo(torch.int32)
_UNCHECKED = (*REAL, *DESCALES, "plan.splits")  # Integers whose values are never read on the host.
_COMPILED_IN = (*NUMBERS, "heads", "kv_heads", "q_len", "num_splits", "sm_margin")
_COMPILED_IN += ("causal", "deterministic", "batch_invariant", "rotary_interleaved")


def common_device(**tensors: Any) -> torch.device:
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, but got {type(x).__name__}.")
    devices = [x.device for x in tensors.values()]
    if devices.count(devices[0]) < len(devices):
        *names, last = tensors
        raise ValueError(
            f"{', '.join(names)} and {last} must be on one device, but are on {', '.join(map(str, devices))}."
        )
    return devices[0]


def number(name: str, x: Any) -> Any:
    """An argument that is compiled in. A tensor or array of one element is read on the host."""
    if not isinstance(x, (torch.Tensor, np.ndarray)):
        return x
    if torch.compiler.is_compiling() and not isinstance(x, torch.Tensor):
        return x  # To Dynamo, a NumPy scalar is an array, and its value would break the graph.
    if math.prod(x.shape) != 1:
        raise TypeError(f"{name} must be one number, but has shape {tuple(x.shape)}.")
    if getattr(x, "requires_grad", False):
        raise TypeError(f"{name} is compiled in, so it cannot be a tensor that requires a gradient.")
    return x.item()


def result_dtype(q: torch.Tensor) -> torch.dtype:
    """The dtype of the output, unless the call names one."""
    return torch.bfloat16 if q.dtype == FP8 else q.dtype


def autocast_dtype(x: Any) -> torch.dtype | None:
    """The dtype that autocast asks for on the tensor's device, or None if it is off there."""
    kind = "cuda" if getattr(x, "is_cuda", False) else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def cast(x: Any, dtype: torch.dtype) -> Any:
    """Casts a tensor of 16 or 32-bit floats, as autocast would, and leaves anything else."""
    eligible = isinstance(x, torch.Tensor) and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return x.to(dtype) if eligible and x.dtype != dtype else x


class StandIns:
    """Swaps tensors for what jaxflash's checks can read. `sizes` replace those of their axes, in order."""

    def __init__(self, sizes: Iterable[int] = ()) -> None:
        self._sizes = iter(sizes)
        self.tensors: list[torch.Tensor] = []
        self._stand_ins: list[jax.ShapeDtypeStruct] = []

    def replace(self, **arguments: Any) -> dict[str, Any]:
        """A tensor becomes its shape and dtype, or a NumPy array if it holds integers that can be checked."""
        return {name: self._to_jax(name, x) for name, x in arguments.items()}

    def number_of(self, x: Any) -> int | None:
        """The index in `tensors` of the one that `x` stands in for, if any."""
        return next((n for n, y in enumerate(self._stand_ins) if x is y), None)

    def _to_jax(self, name: str, x: Any) -> Any:
        if isinstance(x, torch.Size):
            x = list(x)
        if isinstance(x, torch.dtype):
            return jax_dtype(x)
        if name == "window" and isinstance(x, tuple | list):
            return [self._to_jax(f"window[{side}]", bound) for side, bound in enumerate(x)]
        if name == "segment_ids" and isinstance(x, tuple) and len(x) == 2:
            return tuple(self._to_jax(f"segment_ids[{side}]", ids) for side, ids in enumerate(x))
        if isinstance(x, PagedPlan):
            return jax.tree.map(lambda splits: self._to_jax("plan.splits", splits), x)
        if isinstance(x, jax.Array):
            raise TypeError(f"{name} must be a torch.Tensor or a value on the host, but got a JAX array.")
        if name == "mask" and callable(x):
            raise TypeError(
                f"mask must be a tensor of booleans, but got a {type(x).__name__}. "
                "torch_bridge.flex_attention takes a function, as mask_mod."
            )
        x = number(name, x) if name in _COMPILED_IN else x
        if not isinstance(x, torch.Tensor):
            return x
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a dense tensor, but is {'nested' if x.is_nested else x.layout}.")
        if x.dtype == torch.float64:
            raise TypeError(f"{name} has dtype float64. Cast it to a narrower float, or indices to integers.")
        dtype = jax_dtype(x.dtype)
        is_readable = (x.is_cpu or debugging.value) and not functorch_is_active()
        if dtype.kind in "iu" and name not in _UNCHECKED and is_readable:
            return x.cpu().numpy()
        self.tensors.append(x)
        self._stand_ins.append(jax.ShapeDtypeStruct([next(self._sizes, n) for n in x.shape], dtype))
        return self._stand_ins[-1]


def narrowed(x: torch.Tensor) -> torch.Tensor:
    """As int32. Values out of range saturate instead of wrapping."""
    if x.dtype is torch.int32:
        return x
    return (x.long().clamp(INT32.min, INT32.max) if x.itemsize >= 4 else x).int()


def counted(indices: torch.Tensor, counts: torch.Tensor | int | None) -> torch.Tensor:
    """Block indices as int32, in which those behind each list's count name no block."""
    indices = narrowed(indices.resolve_neg())
    if counts is None:
        return indices
    place = torch.arange(indices.shape[-1], dtype=torch.int32, device=indices.device)
    return indices.masked_fill(
        place >= (counts if isinstance(counts, int) else narrowed(counts)[..., None]), NONE
    )


@functools.cache
def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))
