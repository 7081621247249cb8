"""Checks of the factors that turn arrays in fp8 back into what they stand for."""

from typing import Any

from jaxflash._api.checks.arguments import FP8, reals
from jaxflash._core.spec import DESCALES


def check_descales(
    q: Any, descales: tuple[Any, Any, Any], shape: tuple[int, ...], axes: str, cache: Any = None
) -> dict[str, Any]:
    """Those of `DESCALES` that a kernel has to apply. A paged `cache` may have its own under any q."""
    named = dict(zip(DESCALES, descales, strict=True))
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
    """The same for a cache alone, which needs them all if it is in fp8."""
    if cache.dtype != FP8:
        named = {name: x for name, x in named.items() if x is not None}
    return _check_factors(named, shape, "[sequences, kv_heads]", "The cache is")


def _check_factors(named: dict[str, Any], shape: tuple[int, ...], axes: str, subject: str) -> dict[str, Any]:
    """Leaves out any that is the Python number 1, which then costs nothing."""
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
