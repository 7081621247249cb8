"""How tensors lie in memory, and how the kernels see them there."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jaxflash.sizes import Ramp, Size, is_single
from torch_bridge.arguments import jax_dtype
from torch_bridge.direct.recording import Buffer

PIECE = 16  # The bytes that a kernel moves at once.


class Layout(NamedTuple):
    """All that a program depends on in a tensor. An axis of size 1 has stride 0."""

    memory: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of(memory: int, key: Any) -> Any:
        """From what `key_of` gave."""
        if not isinstance(key, tuple):
            return key
        shape, strides, dtype = key
        return Layout(
            memory, (*shape,), (*(n * (size > 1) for size, n in zip(shape, strides, strict=True)),), dtype
        )

    def rows(self, batch: int, rows: int) -> Buffer:
        """As `[batch, rows, heads, dim]`, if there is no `obstacle`."""
        unused = math.lcm(self.shape[-1], PIECE)  # TMA checks even the stride of an axis of size 1.
        outer = (Size(n or unused) for n in (0, *self.strides)[-4:-1])
        return Buffer(self.memory, (batch, rows, *self.shape[-2:]), (*outer, 1), jax_dtype(self.dtype))

    def pages(self) -> tuple["Layout", tuple[int, int]]:
        """A cache with its pages and their keys in one axis of rows, and the `Paging.strides` for that."""
        page, key, *head = self.strides
        unit = math.gcd(page, key)
        return self._replace(strides=(0, unit, *head)), (page // max(unit, 1), key // max(unit, 1))


def key_of(x: Any) -> Any:
    """A tensor's layout in a form that is quick to make and to hash. Ints and None stay."""
    return x if x is None or type(x) is int else (x.shape, x.stride(), x.dtype)


def spread(x: Layout | int | None, shape: Sequence[int], absent: int | None = None) -> Any:
    """Broadcasts a tensor, or an int, to a shape. The tensor does not have the axis `absent`."""
    if not isinstance(x, Layout):
        return None if x is None else Ramp((1,) * len(shape), Size(x), 0)
    strides = [0] * (len(shape) - (absent is not None) - len(x.strides)) + [*x.strides]
    if absent is not None:
        strides.insert(absent, 0)
    varying = (0 if is_single(size) else Size(n) for size, n in zip(shape, strides, strict=True))
    return Buffer(x.memory, tuple(shape), tuple(varying), jax_dtype(x.dtype))


def obstacle(x: torch.Tensor) -> str | None:
    """Why the kernels cannot move the rows of `[..., rows, heads, dim]` where they lie, if they cannot."""
    if x.data_ptr() % PIECE:
        return f"does not start on a {PIECE}-byte boundary"
    return "is a negated view" if x.is_neg() else _obstacle_in(x.shape, x.stride(), x.itemsize)


@functools.lru_cache(maxsize=1024)
def _obstacle_in(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> str | None:
    *outer, _ = (n * itemsize if size > 1 else PIECE for size, n in zip(shape, strides, strict=True))
    if shape[-1] > 1 and strides[-1] != 1:
        return f"is not contiguous in its last axis: it has strides {strides}"
    if any(n % PIECE or not n for n in outer):
        return f"has strides {strides}, which are not all positive multiples of {PIECE} bytes"
    row, head = outer[-2:]
    if max(row, head) >= 2**31 or min(shape[-3], 129) * row + shape[-2] * head >= PIECE * 2**31:
        return f"has strides {strides}, which put its rows or heads too far apart"
    return None
