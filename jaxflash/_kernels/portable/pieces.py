"""Tiles whose head dim is cut in two. Triton's sides are powers of two, so MLA's 576 would become 1024."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._kernels.portable.tuning import SMALLEST

WIDEST = 512  # A tile with more columns comes as `Pieces`.

type Tile = Any  # An array `[rows, dim]`, or `Pieces`.


def cut(dim: int) -> list[range]:
    """The head dim in one piece, or in two if that pads less to powers of two: 576 is 512 + 64."""
    half = pl.next_power_of_2(dim) // 2
    return [range(half), range(half, dim)] if half > SMALLEST and dim - half <= half // 2 else [range(dim)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pieces:
    """A tile as its runs of columns, with as much arithmetic as the accumulators of dQ and dK need."""

    parts: tuple[jax.Array, ...]

    @property
    def dtype(self) -> Any:
        return self.parts[0].dtype

    def astype(self, dtype: Any) -> "Pieces":
        return jax.tree.map(lambda x: x.astype(dtype), self)

    def __add__(self, other: "Pieces") -> "Pieces":
        return jax.tree.map(jnp.add, self, other)

    def __sub__(self, other: "Pieces") -> "Pieces":
        return jax.tree.map(jnp.subtract, self, other)

    def __mul__(self, factor: Any) -> "Pieces":
        """By a scalar or a column."""
        return jax.tree.map(lambda x: x * factor, self)


def zeros_like(tile: Tile) -> Tile:
    """An accumulator in fp32."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, jnp.float32), tile)
