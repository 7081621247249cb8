"""Puts tensors through jaxflash's own argument checks, without handing them to JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxflash.call import Call
from jaxflash.ops.plan import PagedPlan
from jaxflash.ops.values import debugging
from jaxflash.spec import DESCALES, REAL
from torch_bridge import expanded

type Integers = torch.Tensor | int | Sequence[Any]
type Reals = torch.Tensor | float | Sequence[Any]
type Window = tuple[torch.Tensor | int | None, torch.Tensor | int | None]

_UNCHECKED = (*REAL, *DESCALES, "plan.splits")  # Integers whose values are never read on the host.


def common_device(**tensors: Any) -> torch.device:
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, but got {type(x).__name__}.")
    devices = [x.device for x in tensors.values()]
    if len(set(devices)) > 1:
        *names, last = tensors
        raise ValueError(
            f"{', '.join(names)} and {last} must be on one device, but are on {', '.join(map(str, devices))}."
        )
    return devices[0]


def check_number(name: str, x: Any) -> None:
    if isinstance(x, torch.Tensor):
        raise TypeError(f"{name} is compiled in, so it must be a Python number, but got a tensor.")


def checked_call(
    check: Callable[..., Call], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
) -> Call:
    """Applies `dense_call` or `packed_call`. Every array of the result is a tensor on the device of q."""
    for name in ("softcap", "dropout_rate"):
        check_number(name, options[name])
    stand_ins = StandIns()
    call = check(**stand_ins.replace(**options, q=q, k=k, v=v))
    return Call(call.spec, q, k, v, stand_ins.restore(call.extras, q.device))


class StandIns:
    """Swaps tensors for what jaxflash's checks can read, and afterwards back."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[jax.ShapeDtypeStruct, torch.Tensor]] = {}

    def replace(self, **arguments: Any) -> dict[str, Any]:
        """A tensor becomes its shape and dtype, or a NumPy array if it holds integers that can be checked."""
        return {name: self._to_jax(name, x) for name, x in arguments.items()}

    def restore[T](self, arrays: T, device: torch.device) -> T:
        """Makes every leaf of a checked pytree a tensor on `device`."""
        return jax.tree.map(lambda x: self._to_torch(x, device), arrays)

    def _to_jax(self, name: str, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return _jax_dtype(x)
        if name == "window" and (isinstance(x, tuple | list) or getattr(x, "shape", ()) == (2,)):
            return [self._to_jax(f"window[{side}]", bound) for side, bound in enumerate(x)]
        if name == "segment_ids" and isinstance(x, tuple) and len(x) == 2:
            return tuple(self._to_jax(f"segment_ids[{side}]", ids) for side, ids in enumerate(x))
        if isinstance(x, PagedPlan):
            return jax.tree.map(lambda splits: self._to_jax("plan.splits", splits), x)
        if isinstance(x, jax.Array):
            raise TypeError(f"{name} must be a torch.Tensor or a value on the host, but got a JAX array.")
        if not isinstance(x, torch.Tensor):
            return x
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a dense tensor, but is {'nested' if x.is_nested else x.layout}.")
        if x.dtype == torch.float64:
            raise TypeError(f"{name} has dtype float64. Cast it to bfloat16, float16 or float32.")
        dtype = _jax_dtype(x.dtype)
        if dtype.kind in "iu" and name not in _UNCHECKED and (x.is_cpu or debugging.value):
            return x.cpu().numpy()
        stand_in = jax.ShapeDtypeStruct(tuple(x.shape), dtype)
        self._tensors[id(stand_in)] = stand_in, x
        return stand_in

    def _to_torch(self, x: Any, device: torch.device) -> torch.Tensor:
        if isinstance(x, jax.ShapeDtypeStruct):
            return expanded.to_device(self._tensors[id(x)][1], device)
        if jnp.issubdtype(x.dtype, jnp.floating):
            x = x.astype(np.float32)
        return torch.from_numpy(np.array(x)).to(device, non_blocking=True)


def _jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))
