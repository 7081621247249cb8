"""Checks of the factors that turn arrays in fp8 back into what they stand for."""

import os
import warnings
from pathlib import Path
from typing import Any

from jaxflash.ops.arguments import FP8, reals
from jaxflash.spec import DESCALES

_PACKAGES = tuple(f"{Path(__file__).parents[2] / name}{os.sep}" for name in ("jaxflash", "torch_bridge"))


class MissingDescaleWarning(UserWarning):
    """A call in fp8 lacks a descale, which then counts as 1."""


def check_descales(
    q: Any, descales: tuple[Any, Any, Any], shape: tuple[int, ...], axes: str, *, paged: bool = False
) -> dict[str, Any]:
    """Those of `DESCALES` that are given. Only a paged cache may have its own under a q that is not fp8."""
    given = {name: x for name, x in zip(DESCALES, descales, strict=True) if x is not None}
    if q.dtype != FP8 and (idle := [name for name in given if name == "q_descale" or not paged]):
        raise TypeError(
            f"{idle[0]} is for inputs in {FP8}, but q has dtype {q.dtype}. Leave it out, or make the "
            "inputs with quantize_fp8."
        )
    given = {name: reals(name, x, shape, axes) for name, x in given.items()}
    if q.dtype == FP8 and (missing := [name for name in DESCALES if name not in given]):
        warnings.warn(
            f"The inputs are {FP8}, but the call has no {' or '.join(missing)}, so 1 is used. "
            "quantize_fp8 gives descales that fit the data. Pass 1.0 to go without a warning.",
            MissingDescaleWarning,
            skip_file_prefixes=_PACKAGES,
        )
    return given
