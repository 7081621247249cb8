"""Arrays that a function reads, whose sizes arrive with each launch. See `trace(whole=True)`.

An axis that the function only indexes by scalars may have any size. The others are compiled in.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from jaxflash._base.indices import INT32
from jaxflash._score_ir.graph import INT

# Becomes a node with these members, for each entry of its input.
_node = Primitive("jaxflash_node")
_node.def_abstract_eval(lambda *xs, op, dtype, detail: jax.core.ShapedArray(xs[0].shape if xs else (), dtype))


@dataclasses.dataclass(frozen=True)
class Table:
    """A row-major array, or the part of it that scalar indices have left.

    Attributes:
        number: its place among the launch's arrays. One of int64 lies there as pairs of int32.
        first_size: the place of its first axis's size, after which those of the others follow.
        chosen: the index on each axis, or None.
        fixed: collects the sizes that get compiled in, by their places.
    """

    number: int
    dtype: np.dtype
    shape: tuple[int, ...]
    first_size: int
    chosen: tuple[Any, ...]
    fixed: dict[int, int]

    @property
    def ndim(self) -> int:
        return len(self._open)

    @property
    def _open(self) -> list[int]:
        return [axis for axis, i in enumerate(self.chosen) if i is None]

    def __getitem__(self, index: tuple[Any, ...]) -> Any:
        """As in JAX, a negative index counts from the end, and then it is clamped."""
        scalars = [type(i) is int or getattr(i, "shape", None) == () for i in index]
        if not all(x or i is ... or _is_whole(i) for x, i in zip(scalars, index, strict=True)):
            return self.entries()[index]
        chosen, axes = [*self.chosen], self._open
        for place, (i, is_scalar) in enumerate(zip(index, scalars, strict=True)):
            axis_from_end = any(x is ... for x in index[:place])
            if is_scalar:
                chosen[axes[place - len(index) if axis_from_end else place]] = jnp.int32(i)
        return dataclasses.replace(self, chosen=tuple(chosen))

    def entries(self) -> jax.Array:
        """An int64 saturates to an int32."""
        axes, flat = self._open, None
        shape = [self.shape[axis] for axis in axes]
        for axis, i in enumerate(self.chosen):
            if i is None:
                size = self.fixed[self.first_size + axis] = self.shape[axis]
                i = lax.broadcasted_iota(INT, shape, axes.index(axis))
            else:
                size = _node.bind(op="size", dtype=INT, detail=self.first_size + axis)
                i = lax.clamp(np.int32(0), jnp.where(i < 0, i + size, i), size - 1)
            flat = i if flat is None else flat * size + i
        flat = jnp.zeros((), INT) if flat is None else flat
        if self.dtype != np.int64:
            return self._read(flat, self.dtype)
        low, high = self._read(2 * flat, INT), self._read(2 * flat + 1, INT)
        return jnp.where(high == low >> 31, low, high >> 31 ^ INT32.max)

    def _read(self, flat: jax.Array, dtype: np.dtype) -> jax.Array:
        return _node.bind(flat, op="read", dtype=dtype, detail=self.number)


def _is_whole(index: Any) -> bool:
    return isinstance(index, slice) and index == slice(None)
