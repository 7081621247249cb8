"""Checks the options that all attention calls share, and sorts them into a `Spec` and an `Extras`."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._api.block_mask import unpack
from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import DTYPES, FP8, as_array, dtype_of, flag, is_real, per_sequence, reals
from jaxflash._api.checks.functions import trace_score
from jaxflash._core.options import NUMBERS, PER_HEAD
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.backends import KERNEL_SETS


def check_options(
    q: Any,
    sequences: tuple[int, ...],
    axes: str,
    *,
    causal: Any = False,
    window: Any = None,
    scale: Any = None,
    mask: Any = None,
    score_mod: Any = None,
    dropout_key: Any = None,
    batch_ids: Any = None,
    head_ids: Any = None,
    deterministic: Any = False,
    return_max: Any = False,
    precision: Any = None,
    out_dtype: Any = None,
    backend: Any = None,
    **recorded: Any,
) -> tuple[Spec, Extras]:
    """Checks the keywords. `sequences` is `batch` or `(sequences,)`, and `axes` names that in errors."""
    if unknown := recorded.keys() - NUMBERS.keys() - PER_HEAD.keys():
        raise TypeError(f"The call got an unexpected keyword argument {min(unknown)!r}")
    if backend not in (None, *(names := [x.name for x in KERNEL_SETS])):
        raise ValueError(f"backend must be None or one of {names}, but got {backend!r}.")
    heads, (left, right) = q.shape[-2], _window(window)
    values = {"scale": _scale(scale, q.shape[-1]), "window_left": left, "window_right": right}
    static: dict[str, Any] = {name: x if isinstance(x, int | float) else None for name, x in values.items()}
    static |= {name: check_number(name, x) for name, x in recorded.items() if name in NUMBERS}
    mask_function, mask_arrays = (None, None) if mask is None else unpack(mask)
    score_function, score_arrays = (None, None) if score_mod is None else trace_score(score_mod)
    spec = Spec(
        out_dtype=_out_dtype(out_dtype, dtype_of(q)),
        causal=flag("causal", causal),
        mask_function=mask_function,
        score_function=score_function,
        deterministic=flag("deterministic", deterministic),
        with_max=flag("return_max", return_max),
        tf32=_allows_tf32(precision) and dtype_of(q) == jnp.float32,
        backend=backend,
        **static,
    )
    members = {name: x for name, x in values.items() if static[name] is None}
    for name, option in PER_HEAD.items():
        if (x := recorded.get(name)) is not None:
            shape, names = (sequences, f"{axes}, ") if "sequences" in option.axes else ((), "")
            members[name] = reals(name, x, (*shape, heads), f"[{names}heads]")
    ids = per_sequence(sequences, f"[{axes}]", batch_ids=batch_ids)
    ids |= per_sequence((heads,), "[heads]", head_ids=head_ids)
    if spec.dropout_rate:
        members |= {"dropout_key": check_key(dropout_key), **ids}
    return spec, Extras(**members, mask_arrays=mask_arrays, score_arrays=score_arrays)


def check_number(name: str, x: Any) -> float | None:
    """Checks the value of one of the `NUMBERS`."""
    option = NUMBERS[name]
    if x is None and option.off is None:
        return None
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{name} is compiled in, and cannot be traced. Under jit, make it a static argument.")
    scalar = isinstance(x, np.generic | np.ndarray | jax.Array) and x.shape == () and is_real(x.dtype)
    if isinstance(x, bool) or not (scalar or isinstance(x, numbers.Real)):
        raise TypeError(f"{name} must be a real number, but got {x!r}.")
    if not option.within[0] <= (x := float(x)) <= option.within[1]:
        bounds = "{:g} to {:g}".format(*option.within).replace("e-0", "e-").replace("e+", "e")
        hint = " None turns it off." if option.off is None else ""
        raise ValueError(f"{name} must lie from {bounds}, but is {x}.{hint}")
    return x


def check_rate(rate: Any) -> float:
    return check_number("dropout_rate", rate) or 0.0


def check_key(key: Any) -> Any:
    wanted = "one key, such as jax.random.key(0)"
    if key is None:
        raise ValueError(f"Dropout needs a dropout_key: {wanted}. dropout_rate=0 turns dropout off.")
    key = as_array("dropout_key", key)
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not (key.shape == () if typed else key.dtype in (np.uint32, np.int32) and key.shape in ((2,), (4,))):
        raise TypeError(f"dropout_key must be {wanted}, but has dtype {key.dtype} and shape {key.shape}.")
    return key


def _allows_tf32(precision: Any) -> bool:
    """Whether `precision` allows TF32. As in `jax.lax.dot`, except that None asks for the highest."""
    presets = jax.lax.DotAlgorithmPreset
    if isinstance(precision, tuple | list) and len(precision) == 2:
        return all([_allows_tf32(side) for side in precision])
    if precision is None or precision in (presets.F32_F32_F32, "F32_F32_F32"):
        return False
    if precision in (presets.TF32_TF32_F32, "TF32_TF32_F32", presets.DEFAULT):
        return True
    try:
        return jax.lax.Precision(precision) != jax.lax.Precision.HIGHEST
    except (TypeError, ValueError):
        raise ValueError(
            "precision must be None, a level of jax.lax.Precision, or the dot algorithm F32_F32_F32 or "
            f"TF32_TF32_F32, but is {precision!r}."
        ) from None


def _scale(scale: Any, dim: int) -> Any:
    if scale is None:
        return max(dim, 1) ** -0.5
    scale = as_array("scale", scale)
    if not is_real(scale.dtype):
        raise TypeError(f"scale must be a real number, but has dtype {scale.dtype}.")
    if scale.ndim:
        raise ValueError(f"scale must be a scalar, but has shape {scale.shape}. Multiply q by it instead.")
    if not isinstance(scale, np.ndarray):
        return scale
    if not abs(float(scale)) <= float(np.finfo(np.float32).max):
        raise ValueError(f"scale must be finite in float32, but is {scale}.")
    return float(scale)


def _window(window: Any) -> list[Any]:
    if window is None:
        return [None, None]
    if not (len(window) == 2 if isinstance(window, tuple | list) else getattr(window, "shape", ()) == (2,)):
        raise TypeError(f"window must be a pair (left, right), each a distance or None, but got {window!r}.")

    def bound(name: str, x: Any) -> Any:
        x = arguments.integers(name, x)
        if x.ndim:
            raise ValueError(f"{name} must be a scalar, but has shape {x.shape}.")
        if not isinstance(x, np.ndarray):
            return x
        if x < 0:
            raise ValueError(f"{name} is {x}, but a distance cannot be negative. None leaves that side open.")
        return int(x)

    return [None if x is None else bound(f"window[{side}]", x) for side, x in enumerate(window)]


def _out_dtype(out_dtype: Any, dtype: np.dtype) -> np.dtype:
    allowed = DTYPES if dtype == FP8 else (dtype, jnp.dtype("float32"))
    if out_dtype is None:
        return allowed[0]
    try:
        if jnp.dtype(out_dtype) in allowed:
            return jnp.dtype(out_dtype)
    except TypeError:
        pass
    others = "for inputs in fp8 bfloat16 or float16" if dtype == FP8 else f"the dtype of q ({dtype})"
    raise TypeError(f"out_dtype must be float32 or {others}, but got {out_dtype!r}.")
