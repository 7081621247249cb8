"""Checks of the types and shapes of arrays, shared by the public functions.

They run on the host and launch nothing. What the host knows becomes a NumPy array, and a JAX array
stays as it is.
"""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash._base.dynamic_size import refuse_symbolic
from jaxflash._core.seqlens import FAR
from jaxflash._core.spec import DESCALES

type Integers = ArrayLike | Sequence[Any]
type Window = tuple[ArrayLike | None, ArrayLike | None]

MAX_DIM = 512
MAX_LATENT_DIM = 576  # That of MLA: 512 latent columns, and 64 for RoPE.
DTYPES = tuple(map(jnp.dtype, ("bfloat16", "float16", "float32")))
FP8 = jnp.dtype(jnp.float8_e4m3fn)


def take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Moves these keywords out of `options`. Any that is missing is None."""
    return {name: options.pop(name, None) for name in names}


def as_array(name: str, x: Any) -> Any:
    if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return x
    if type(x).__module__.startswith("torch"):
        raise TypeError(f"{name} is a PyTorch tensor. Call the functions of torch_bridge on those.")
    try:
        on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
        array = jnp.asarray(x) if on_device else np.asarray(x)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, but got a {type(x).__name__}: {error}") from None
    if array.dtype.kind in "OSU":
        raise TypeError(f"{name} must be an array or a number, but got {type(x).__name__}.")
    return array


def check_broadcasts(name: str, x: Any, shape: tuple[int, ...], axes: str) -> None:
    if x.ndim > len(shape) or any(n not in (1, m) for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} has shape {x.shape}, but must broadcast to {axes} = {shape}.")


def integers(name: str, x: Any) -> Any:
    x = as_array(name, x)
    if isinstance(x, np.ndarray) and x.size == 0:
        return x.astype(np.int32)  # NumPy takes an empty list for floats.
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, but has dtype {x.dtype}.")
    return x


def offsets(name: str, x: Any) -> Any:
    x = integers(name, x)
    if x.ndim != 1 or x.size == 0:
        raise ValueError(f"{name} must be [sequences + 1], such as [0, 3, 8], but has shape {x.shape}.")
    return x


def is_real(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)


def reals(name: str, x: Any, shape: tuple[int, ...], axes: str) -> Any:
    x = as_array(name, x)
    if not is_real(x.dtype):
        raise TypeError(f"{name} must hold real numbers, but has dtype {x.dtype}.")
    check_broadcasts(name, x, shape, axes)
    return x


def per_sequence(shape: tuple[int, ...], axes: str, **arguments: Any) -> dict[str, Any]:
    """Checks optional arguments that hold one integer a sequence, and returns those that are given."""
    given = {name: integers(name, x) for name, x in arguments.items() if x is not None}
    for name, x in given.items():
        check_broadcasts(name, x, shape, axes)
    return given


def count(name: str, x: Any, least: int, most: int = FAR) -> int:
    if isinstance(x, bool) or not isinstance(x, numbers.Integral):
        raise TypeError(f"{name} must be an int, but got {type(x).__name__}. Under jit, make it static.")
    if not least <= int(x) <= most:
        raise ValueError(f"{name} must lie from {least} to {most}, but is {x}.")
    return int(x)


def flag(name: str, x: Any) -> bool:
    if not isinstance(x, int | np.bool_) or x not in (0, 1):
        raise TypeError(
            f"{name} must be True or False, but got {type(x).__name__}. Under jit, make it a static argument."
        )
    return bool(x)


def check_dtype(name: str, x: Any, *, fp8: bool) -> None:
    if dtype_of(x) not in DTYPES and not (fp8 and x.dtype == FP8):
        quantized = f", or quantize it to {FP8}" if fp8 else ""
        raise TypeError(f"{name} has dtype {x.dtype}. Cast it to bfloat16, float16 or float32{quantized}.")


def latent_values(k: Any, v: Any, v_dim: Any) -> tuple[Any, bool]:
    """`(v, latent)` from a public function's `v` and `v_dim`. The arrays may be tensors.

    With `v=None` the values are the keys' first `v_dim` columns, and the call's check is to get `latent`.
    """
    if v is not None:
        if v_dim is not None and np.shape(v)[-1:] != (count("v_dim", v_dim, 0),):
            raise ValueError(
                f"v_dim is {v_dim}, but v has shape {tuple(np.shape(v))}. For latent attention, where the "
                "values are the keys' first v_dim columns, pass v=None."
            )
        return v, False
    if v_dim is None:
        raise TypeError("v must be an array, or v_dim must say how many of the keys' columns are the values.")
    k = k if hasattr(k, "shape") else as_array("k", k)
    if not k.shape:
        return k, True  # The check refuses it.
    if (v_dim := count("v_dim", v_dim, 1, MAX_DIM)) > k.shape[-1]:
        raise ValueError(f"v_dim is {v_dim}, but the keys have only {k.shape[-1]} columns.")
    if isinstance(k, jax.ShapeDtypeStruct):
        return k.update(shape=(*k.shape[:-1], v_dim)), True
    return k[..., :v_dim], True


def check_tensors(
    q: Any, k: Any, v: Any, *, packed: bool, fp8: bool = False, latent: bool = False
) -> tuple[Any, Any, Any]:
    q, k, v = as_array("q", q), as_array("k", k), as_array("v", v)
    layout = "[tokens, heads, dim]" if packed else "[*batch, seq, heads, dim]"
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim < 3 or (packed and x.ndim > 3):
            raise ValueError(f"{name} must be {layout}, but has shape {x.shape}.")
        check_dtype(name, x, fp8=fp8)
        refuse_symbolic(name, x.shape)
        if x.shape[-1] > (most := MAX_LATENT_DIM if latent and name != "v" else MAX_DIM):
            hint = "" if latent or name == "v" else f" With v=None and v_dim, it may be {MAX_LATENT_DIM}."
            raise ValueError(f"{name} has head dim {x.shape[-1]}, but at most {most} is supported.{hint}")
        if x.shape[-3] > FAR:
            raise ValueError(f"{name} has {x.shape[-3]} tokens on one axis, but at most {FAR} are supported.")
    if not dtype_of(q) == dtype_of(k) == dtype_of(v):
        raise TypeError(f"q, k and v must have one dtype, but have {q.dtype}, {k.dtype} and {v.dtype}.")

    heads, kv_heads = q.shape[-2], k.shape[-2]
    if k.shape[:-1] != v.shape[:-1]:
        problem = "k and v may differ only in their last axis"
    elif q.shape[:-3] != k.shape[:-3]:
        problem = "q and k must have the same batch axes"
    elif q.shape[-1] != k.shape[-1]:
        problem = "q and k must have the same head dim"
    elif heads % kv_heads if kv_heads else heads:
        problem = f"The {heads} heads of q must be a multiple of the {kv_heads} heads of k and v"
    else:
        return q, k, v
    raise ValueError(f"{problem}. As {layout}, q is {q.shape}, k is {k.shape} and v is {v.shape}.")


def dtype_of(x: Any) -> np.dtype:
    """The dtype that JAX will see: NumPy's float64 becomes float32 unless x64 is on."""
    return jax.dtypes.canonicalize_dtype(x.dtype)


def take_descales(options: dict[str, Any], latent: bool) -> dict[str, Any]:
    """Moves the descales out of `options`. Latent values have that of the keys by default."""
    named = take(options, *DESCALES)
    if latent and named["v_descale"] is None:
        named["v_descale"] = named["k_descale"]
    return named


def check_descales(
    q: Any, named: dict[str, Any], shape: tuple[int, ...], axes: str, cache: Any = None
) -> dict[str, Any]:
    """Checks the fp8 descales, and returns those to apply. A paged `cache` may have its own under any q."""
    if q.dtype == FP8:
        return _check_factors(named, shape, axes, "The inputs are")
    for name in DESCALES if cache is None else DESCALES[:1]:
        if named.pop(name) is not None:
            raise TypeError(
                f"{name} is for inputs in {FP8}, but q has dtype {q.dtype}. Leave it out, or make the "
                "inputs with quantize_fp8."
            )
    return {} if cache is None else check_cache_descales(cache, named, shape)


def check_cache_descales(cache: Any, named: dict[str, Any], shape: tuple[int, ...]) -> dict[str, Any]:
    """Checks the descales of a cache, which needs them all if it is in fp8."""
    if cache.dtype != FP8:
        named = {name: x for name, x in named.items() if x is not None}
    return _check_factors(named, shape, "[sequences, kv_heads]", "The cache is")


def _check_factors(named: dict[str, Any], shape: tuple[int, ...], axes: str, subject: str) -> dict[str, Any]:
    """Leaves out any descale that is the Python number 1, which then costs nothing."""
    if missing := [name for name, x in named.items() if x is None]:
        raise ValueError(
            f"{subject} {FP8}, but the call has no {' or '.join(missing)}. Pass the descales that the values "
            "are quantized with, or 1.0 for values that are not scaled."
        )
    return {
        name: reals(name, x, shape, axes)
        for name, x in named.items()
        if type(x) not in (int, float) or x != 1
    }
