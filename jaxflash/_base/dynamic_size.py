"""Sizes that a kernel is told at launch, instead of being compiled for.

XLA compiles each shape anew, so under JAX every size is a plain int. Another launcher may hand the
Mosaic kernels a `Size` instead. Their host code computes with it as with any int, and inside a kernel it is a
traced scalar. A size that loses its type on the way is compiled in: that costs time, but is never wrong.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def _closed(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        result = operation(*operands)
        return result if result is NotImplemented else Size(result)

    return method


class Size(int):
    """An int that may change from launch to launch, as does whatever is computed from it."""

    def __new__(cls, n: Any) -> "Size":
        return n.as_size() if hasattr(n, "as_size") else int.__new__(cls, n)  # See `formulas.py`.

    __add__ = __radd__ = _closed(int.__add__)
    __mul__ = __rmul__ = _closed(int.__mul__)
    __sub__, __rsub__ = _closed(int.__sub__), _closed(int.__rsub__)
    __floordiv__, __rfloordiv__ = _closed(int.__floordiv__), _closed(int.__rfloordiv__)


class Real(float):
    """A float that may change from launch to launch. A kernel gets it in fp32."""


def is_fixed(size: Any) -> bool:
    """Whether a size is compiled in."""
    return size.__class__ is int


def is_single(size: Any) -> bool:
    """Whether a size is 1 in every launch."""
    return is_fixed(size) and size == 1


def capped(size: Any, most: int) -> int:
    """How far to unroll a loop: `most`, unless it is known to take fewer steps."""
    return min(size, most) if is_fixed(size) else most


def least(*sizes: Any) -> Any:
    if not all(isinstance(size, int) for size in sizes):
        return functools.reduce(jnp.minimum, sizes)
    return functools.reduce(lambda x, y: (x + y - abs(x - y)) // 2, sizes)  # Unlike `min`, it has no branch.


def greatest(*sizes: int) -> int:
    return functools.reduce(lambda x, y: x + y - least(x, y), sizes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ramp:
    """An array of integers that takes no memory: `first + step * i`. At most one axis is not single."""

    shape: tuple[Any, ...]
    first: Any
    step: Any

    def __getitem__(self, index: tuple[Any, ...]) -> Any:
        return self.first + self.step * sum(index)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shifted:
    """`array + by`, which a kernel adds as it reads."""

    array: Any
    by: Any

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.array.shape

    def __getitem__(self, index: tuple[Any, ...]) -> Any:
        return self.array[index] + self.by


def refuse_symbolic(name: str, shape: tuple[Any, ...]) -> None:
    """For the sizes of `jax.export`. Unlike a `Size`, such a one has no value yet."""
    if any(map(jax.export.is_symbolic_dim, shape)):
        raise ValueError(
            f"{name} has the symbolic shape {shape}, but XLA compiles a kernel's grid and tiles for fixed "
            "sizes. Export one program for each of a few sizes, and pad up to them: lengths and offsets are "
            "data."
        )
