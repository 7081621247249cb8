"""Puts tensors through jaxflash's own argument checks, without handing them to JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxflash.call import Call
from jaxflash.ops.values import debugging
from jaxflash.spec import REAL
from torch_bridge import expanded

type Integers = torch.Tensor | int | Sequence[Any]
type Reals = torch.Tensor | float | Sequence[Any]
type Window = tuple[torch.Tensor | int | None, torch.Tensor | int | None]


def common_device(q: Any, k: Any, v: Any) -> torch.device:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, but got {type(x).__name__}.")
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, but are on {q.device}, {k.device}, {v.device}.")
    return q.device


def check_number(name: str, x: Any) -> None:
    if isinstance(x, torch.Tensor):
        raise TypeError(f"{name} is compiled in, so it must be a Python number, but got a tensor.")


def checked_call(
    check: Callable[..., Call], q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
) -> Call:
    """Applies `dense_call` or `packed_call`. Every array of the result is a tensor on the device of q."""
    for name in ("softcap", "dropout_rate"):
        check_number(name, options[name])
    tensors: dict[int, torch.Tensor] = {}

    def to_jax(name: str, x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return _jax_dtype(x)
        if name == "window" and (isinstance(x, tuple | list) or getattr(x, "shape", ()) == (2,)):
            return [to_jax(f"window[{side}]", bound) for side, bound in enumerate(x)]
        if name == "segment_ids" and isinstance(x, tuple) and len(x) == 2:
            return tuple(to_jax(f"segment_ids[{side}]", ids) for side, ids in enumerate(x))
        if isinstance(x, jax.Array):
            raise TypeError(f"{name} must be a torch.Tensor or a value on the host, but got a JAX array.")
        if not isinstance(x, torch.Tensor):
            return x
        if x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a dense tensor, but is {'nested' if x.is_nested else x.layout}.")
        if x.dtype == torch.float64:
            raise TypeError(f"{name} has dtype float64. Cast it to bfloat16, float16 or float32.")
        dtype = _jax_dtype(x.dtype)
        if dtype.kind in "iu" and name not in REAL and (x.is_cpu or debugging.value):
            return x.cpu().numpy()  # Its values can be checked too.
        stand_in = jax.ShapeDtypeStruct(tuple(x.shape), dtype)
        tensors[id(stand_in)] = x
        return stand_in

    def to_torch(x: Any) -> torch.Tensor:
        if isinstance(x, jax.ShapeDtypeStruct):
            return expanded.to_device(tensors[id(x)], q.device)
        if jnp.issubdtype(x.dtype, jnp.floating):
            x = x.astype(np.float32)
        return torch.from_numpy(np.array(x)).to(q.device, non_blocking=True)

    arguments = {name: to_jax(name, x) for name, x in dict(options, q=q, k=k, v=v).items()}
    call = check(**arguments)
    return Call(call.spec, q, k, v, jax.tree.map(to_torch, call.extras))


def _jax_dtype(dtype: torch.dtype) -> np.dtype:
    return jnp.dtype(str(dtype).removeprefix("torch."))
