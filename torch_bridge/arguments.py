"""Puts tensors through jaxflash's own argument checks, without handing them to JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxflash.call import Call
from jaxflash.ops.appending import Layout
from jaxflash.ops.attention import dense_call
from jaxflash.ops.plan import PagedPlan
from jaxflash.ops.values import debugging
from jaxflash.ops.varlen import packed_call
from jaxflash.spec import DESCALES, REAL, Spec
from torch_bridge import expanded

type Integers = torch.Tensor | int | Sequence[Any]
type Reals = torch.Tensor | float | Sequence[Any]
type Window = tuple[torch.Tensor | int | None, torch.Tensor | int | None]

INT32 = torch.iinfo(torch.int32)
_UNCHECKED = (*REAL, *DESCALES, "plan.splits")  # Integers whose values are never read on the host.
_COMPILED_IN = ("softcap", "dropout_rate", "heads", "kv_heads", "q_len", "num_splits", "sm_margin")
_SCALARS = frozenset((bool, int, float, str, torch.dtype, jax.lax.Precision, type(None)))
_MOST_REMEMBERED = 4096


def common_device(**tensors: Any) -> torch.device:
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, but got {type(x).__name__}.")
    devices = [x.device for x in tensors.values()]
    if any(device != devices[0] for device in devices):
        *names, last = tensors
        raise ValueError(
            f"{', '.join(names)} and {last} must be on one device, but are on {', '.join(map(str, devices))}."
        )
    return devices[0]


def check_number(name: str, x: Any) -> None:
    if isinstance(x, torch.Tensor):
        raise TypeError(f"{name} is compiled in, so it must be a Python number, but got a tensor.")


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = "cuda" if device.type == "cuda" else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As autocast would."""
    return x.to(dtype) if x.dtype in (torch.float32, torch.bfloat16, torch.float16) else x


def checked_call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, options: dict[str, Any]) -> Call:
    """That of `varlen_attention` if the options name `cu_seqlens_q`, and else that of `flash_attn`."""
    check = packed_call if "cu_seqlens_q" in options else dense_call
    return checked(check, q.device, {"q": q, "k": k, "v": v, **options})


def checked(check: Callable[..., Any], device: torch.device, arguments: dict[str, Any]) -> Any:
    """Returns `check(**arguments)`, with a tensor on `device` for each array, or an int for a single integer.

    A verdict that rests on shapes and scalars alone is remembered.
    """
    if isinstance(window := arguments.get("window"), torch.Tensor) and window.shape == (2,):
        arguments = arguments | {"window": window.unbind()}
    tensors: list[torch.Tensor] = []
    try:
        key = check, *[(name, _signature(x, tensors)) for name, x in arguments.items() if x is not None]
    except _HasValues:
        key = ()
    if (verdict := _verdicts.get(key)) is None or debugging.value:
        stand_ins = StandIns()
        verdict, tensors = stand_ins.verdict(check(**stand_ins.replace(**arguments))), stand_ins.tensors
        if len(_verdicts) >= _MOST_REMEMBERED:
            _verdicts.clear()
        if key and not debugging.value:
            _verdicts[key] = verdict
    return verdict.on(device, tensors)


class _Verdict(NamedTuple):
    """What a check returned, flattened.

    Attributes:
        given: for each leaf that was a tensor, its place among the leaves, and among the arguments' tensors.
        from_host: the places of the leaves that are NumPy arrays.
    """

    tree: Any
    leaves: list[Any]
    given: list[tuple[int, int]]
    from_host: list[int]

    def on(self, device: torch.device, tensors: list[torch.Tensor]) -> Any:
        leaves = self.leaves.copy()
        for place, number in self.given:
            leaves[place] = expanded.to_device(tensors[number], device)
        for place in self.from_host:
            leaves[place] = _to_torch(leaves[place], device)
        return self.tree.unflatten(leaves)


_verdicts: dict[tuple[Any, ...], _Verdict] = {}


class _HasValues(Exception):
    """The checks may read the values of an argument."""


def _signature(x: Any, tensors: list[torch.Tensor]) -> Any:
    """All that the checks see of an argument. It collects tensors in the order that `StandIns` does."""
    if (kind := type(x)) in _SCALARS:
        return kind, x
    if isinstance(x, torch.Tensor) and x.layout is torch.strided and not x.is_nested:
        if x.is_cpu and not x.is_floating_point():
            raise _HasValues
        tensors.append(x)
        return x.shape, x.dtype
    if kind is tuple and len(x) == 2:
        return _signature(x[0], tensors), _signature(x[1], tensors)
    if kind is PagedPlan:
        return kind, *(_signature(y, tensors) for y in (x.splits, x.num_splits, x.sm_margin))
    raise _HasValues


class StandIns:
    """Swaps tensors for what jaxflash's checks can read."""

    def __init__(self) -> None:
        self.tensors: list[torch.Tensor] = []
        self._stand_ins: list[jax.ShapeDtypeStruct] = []

    def replace(self, **arguments: Any) -> dict[str, Any]:
        """A tensor becomes its shape and dtype, or a NumPy array if it holds integers that can be checked."""
        return {name: self._to_jax(name, x) for name, x in arguments.items()}

    def verdict(self, result: Any) -> _Verdict:
        leaves, tree = jax.tree.flatten(result, is_leaf=lambda x: isinstance(x, Spec | Layout))
        leaves = [int(x) if _is_host_array(x) and x.dtype == np.int32 and not x.ndim else x for x in leaves]
        numbers = {id(x): number for number, x in enumerate(self._stand_ins)}
        given = [(place, numbers[id(x)]) for place, x in enumerate(leaves) if id(x) in numbers]
        return _Verdict(tree, leaves, given, [place for place, x in enumerate(leaves) if _is_host_array(x)])

    def _to_jax(self, name: str, x: Any) -> Any:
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
        if not isinstance(x, torch.Tensor):
            return x
        if name in _COMPILED_IN:
            check_number(name, x)
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a dense tensor, but is {'nested' if x.is_nested else x.layout}.")
        if x.dtype == torch.float64:
            raise TypeError(f"{name} has dtype float64. Cast it to bfloat16, float16 or float32.")
        dtype = jax_dtype(x.dtype)
        if dtype.kind in "iu" and name not in _UNCHECKED and (x.is_cpu or debugging.value):
            return x.cpu().numpy()
        self.tensors.append(x)
        self._stand_ins.append(jax.ShapeDtypeStruct(tuple(x.shape), dtype))
        return self._stand_ins[-1]


def _is_host_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic)


def _to_torch(x: np.ndarray, device: torch.device) -> torch.Tensor:
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(np.float32)
    tensor = torch.from_numpy(np.array(x))
    if not x.ndim:  # A copy from the host cannot be captured in a CUDA graph.
        return torch.full((), x.item(), dtype=tensor.dtype, device=device)
    return tensor.to(device, non_blocking=True)


def narrowed(x: torch.Tensor) -> torch.Tensor:
    """As int32. Values out of range saturate instead of wrapping."""
    if x.dtype is torch.int32:
        return x
    return (x.long().clamp(INT32.min, INT32.max) if x.itemsize >= 4 else x).int()


@functools.cache
def jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))
