"""How tensors lie in memory, and how the kernels see them there."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from jaxflash._aot.recording import Buffer, row_major
from jaxflash._base.broadcast import Broadcast, DynamicBroadcast
from jaxflash._base.dynamic_size import Ramp, Size, is_single
from torch_bridge._runtime.arguments import jax_dtype
from torch_bridge._runtime.formulas import cached

PIECE = 16  # The bytes that a kernel moves at once.
FAR_APART = 2**31  # Bytes. Inline PTX takes the stride of a row as an int32.


class Layout(NamedTuple):
    """All that a launch plan depends on in a tensor. An axis of size 1 has stride 0."""

    memory: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int = 0

    def halves(self) -> tuple["Layout", "Layout"]:
        """The keys and the values of a fused cache."""
        keys = self._replace(shape=self.shape[1:], strides=self.strides[1:])
        return keys, keys._replace(offset=self.strides[0] * self.dtype.itemsize)

    def tokens(self) -> "Layout | None":
        """From `[sequences, q_len, heads, dim]` to one axis of tokens, if the kernels can take that view."""
        if len(self.shape) == 3:
            return self
        (sequences, q_len, *head), (outer, inner, *strides) = self.shape, self.strides
        if sequences > 1 and q_len > 1 and outer != q_len * inner:
            return None
        merged = self._replace(shape=(sequences * q_len, *head), strides=(inner or outer, *strides))
        return None if _obstacle_in(merged.shape, merged.strides, self.dtype.itemsize) else merged

    def rows(self, batch: int, rows: int) -> Buffer:
        """As `[batch, rows, heads, dim]`, if there is no `obstacle`."""
        unused = math.lcm(self.shape[-1], PIECE)  # TMA checks even the stride of an axis of size 1.
        outer = (Size(n or unused) for n in (0, *self.strides)[-4:-1])
        return Buffer(
            self.memory, (batch, rows, *self.shape[-2:]), (*outer, 1), jax_dtype(self.dtype), self.offset
        )

    def as_row_major(self, *shape: int) -> Buffer:
        """With that shape, if it `is_row_major`."""
        return Buffer(self.memory, shape, row_major(shape), jax_dtype(self.dtype))

    def table(self, batch: int, q_rows: int, kv_rows: int, along: int | None) -> Broadcast:
        """As `[entries, heads, q, kv]`. What is broadcast has size 1, unless ids lie `along` it.

        Several batch axes are the call's own, and those along which it is not expanded lie evenly.
        """
        if len(self.shape) <= 4:
            return Broadcast(self._entries(batch, q_rows, kv_rows, along), (), ())
        sizes, steps = tuple(map(Size, self.shape[:-3])), self.strides[:-3]
        own = tuple(size if n else 1 for size, n in zip(sizes, steps, strict=True))
        merged = self._replace(strides=(next(filter(None, steps[::-1]), 0), *self.strides[-3:]))
        return DynamicBroadcast(merged._entries(math.prod(own), q_rows, kv_rows, along), sizes, own)

    def _entries(self, batch: int, q_rows: int, kv_rows: int, along: int | None) -> Buffer:
        strides, heads = [0, 0, 0, 0, *self.strides][-4:], (1, 1, 1, *self.shape)[-3]
        if along is not None:
            strides[along] = 1
        entries, *shape = (
            size if n else 1 for size, n in zip((batch, heads, q_rows, kv_rows), strides, strict=True)
        )
        head, row = (Size(n) if n else PIECE for n in strides[1:3])
        steps = Size(strides[0] or PIECE), head, row if strides[3] else 1, 1
        dtype = torch.int8 if self.dtype is torch.bool else self.dtype
        return Buffer(self.memory, (Size(entries), *shape), steps, jax_dtype(dtype))

    def pages(self) -> tuple["Layout", tuple[int, int]]:
        """A cache with its pages and their keys in one axis of rows, and the `Paging.strides` for that."""
        page, key, *head = self.strides
        unit = math.gcd(page, key)
        if unit * self.dtype.itemsize >= FAR_APART:  # Then each page counts for many rows.
            unit = math.gcd(unit, 1 << 20)
        return self._replace(strides=(0, unit, *head)), (page // max(unit, 1), key // max(unit, 1))


def keys_of(given: Sequence[Any]) -> tuple[Any, ...]:
    """Tensors' layouts in a form that is quick to make and to hash. Ints and None stay."""
    return tuple([x if x is None or type(x) is int else (x.shape, x.stride(), x.dtype) for x in given])


def parted(keys: Sequence[Any]) -> tuple[tuple[Any, ...], list[int]]:
    """Parts the `keys_of` some operands into their form, and their sizes, strides and ints."""
    form = [(len(x[0]), x[2]) if type(x) is tuple else x if x is None else int for x in keys]
    numbers = [n for x in keys if x is not None for n in ((x,) if type(x) is int else (*x[0], *x[1]))]
    return tuple(form), numbers


def with_numbers(form: Sequence[Any], numbers: Sequence[int]) -> list[Any]:
    """The inverse of `parted`."""
    rest = iter(numbers)

    def key(ndim: int, dtype: torch.dtype) -> tuple[Any, ...]:
        return tuple(itertools.islice(rest, ndim)), tuple(itertools.islice(rest, ndim)), dtype

    return [None if x is None else next(rest) if x is int else key(*x) for x in form]


def layouts_of(keys: Sequence[Any]) -> tuple[Any, ...]:
    """Turns the `keys_of` some operands into `Layout`s, whose memories are numbered from 0."""
    memories = itertools.count()

    def layout(shape: Any, strides: Any, dtype: torch.dtype) -> Layout:
        strides = tuple(n * (size > 1) for size, n in zip(shape, strides, strict=True))
        return Layout(next(memories), tuple(shape), strides, dtype)

    return tuple(layout(*key) if isinstance(key, tuple) else key for key in keys)


def spread(x: Layout | int | None, shape: Sequence[int], absent: int | None = None) -> Any:
    """Broadcasts a tensor, or an int, to a shape. The tensor does not have the axis `absent`."""
    if not isinstance(x, Layout):
        return None if x is None else Ramp((1,) * len(shape), Size(x), 0)
    strides = [0] * (len(shape) - (absent is not None) - len(x.strides)) + [*x.strides]
    if absent is not None:
        strides.insert(absent, 0)
    varying = (0 if is_single(size) else Size(n) for size, n in zip(shape, strides, strict=True))
    return Buffer(x.memory, tuple(shape), tuple(varying), jax_dtype(x.dtype), x.offset)


def is_row_major(x: torch.Tensor) -> bool:
    """As `is_contiguous`, which a formula could not follow."""
    return are_row_major(x.shape, x.stride())


def are_row_major(shape: Sequence[int], strides: Sequence[int]) -> bool:
    return all([n == m or size == 1 for size, n, m in zip(shape, strides, row_major(shape), strict=True)])


def is_far_apart(x: torch.Tensor) -> bool:
    """Whether a vector's or a table's entries lie too far apart for the kernels."""
    return x.numel() > 1 and max(x.stride()) * x.itemsize >= FAR_APART


def obstacle(x: torch.Tensor) -> str | None:
    """Why the kernels cannot move the rows of `[..., rows, heads, dim]` where they lie, if they cannot."""
    if x.data_ptr() % PIECE:
        return f"does not start on a {PIECE}-byte boundary"
    return "is a negated view" if x.is_neg() else _obstacle_in(x.shape, x.stride(), x.itemsize)


@cached
def _obstacle_in(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> str | None:
    *outer, _ = [n * itemsize if size > 1 else PIECE for size, n in zip(shape, strides, strict=True)]
    if shape[-1] > 1 and strides[-1] != 1:
        return f"is not contiguous in its last axis: it has strides {strides}"
    if any([n % PIECE or not n for n in outer]):
        return f"has strides {strides}, which are not all positive multiples of {PIECE} bytes"
    row, head = outer[-2:]
    if max(row, head) >= FAR_APART or min(shape[-3], 129) * row + shape[-2] * head >= PIECE * 2**31:
        return f"has strides {strides}, which put its rows or heads too far apart"
    return None
