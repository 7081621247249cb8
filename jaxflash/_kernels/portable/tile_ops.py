"""The matmuls and the per-row state that the portable kernels share. Matmuls accumulate in fp32."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index
from jaxflash._core.scores import Scores
from jaxflash._core.softmax import Base, SoftmaxStats
from jaxflash._core.spec import Spec
from jaxflash._kernels.portable.memory import RowIndex, Tensor
from jaxflash._kernels.portable.pieces import Tile

type KeyGradients = tuple[Tile, jax.Array]  # The accumulators of dK and dV, `[keys, dim]` in fp32.


def _dot(spec: Spec, a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
    # Anything less than HIGHEST rounds fp32 operands to TF32.
    precision = lax.Precision.HIGHEST if b.dtype == jnp.float32 and not spec.tf32 else lax.Precision.DEFAULT
    axes = (((1,), (b_axis,)), ((), ()))
    return lax.dot_general(a.astype(b.dtype), b, axes, precision, preferred_element_type=jnp.float32)


def dot_transposed(spec: Spec, a: Tile, b: Tile) -> jax.Array:
    """`a @ b.T`, as in `Q K^T` and `dO V^T`."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return functools.reduce(jnp.add, (_dot(spec, x, y, 1) for x, y in pairs))


def dot(spec: Spec, p: jax.Array, rows: Tile) -> Tile:
    """`p @ rows`, as in `P V` and `dS K`. `p` is first rounded to the dtype of `rows`."""
    return jax.tree.map(lambda part: _dot(spec, p, part, 0), rows)


class Accumulator(NamedTuple):
    """The state of an online softmax: the unnormalised `out` `[rows, v_dim]`, and two vectors `[rows]`."""

    out: jax.Array
    row_max: jax.Array
    row_sum: jax.Array

    @staticmethod
    def empty(rows: int, width: int) -> "Accumulator":
        out, row_sum = jnp.zeros((rows, width), jnp.float32), jnp.zeros(rows, jnp.float32)
        return Accumulator(out, jnp.full_like(row_sum, -jnp.inf), row_sum)

    def add(self, scores: Scores, times_v: Callable[[jax.Array], jax.Array]) -> "Accumulator":
        """Takes in a block of keys. `times_v(p)` is `P V` for that block."""
        p, row_max, rescale = scores.base.advance(scores.values, self.row_max, scores.factor)
        out = self.out * rescale[:, None] + times_v(p)
        return Accumulator(out, row_max, self.row_sum * rescale + p.sum(axis=1))


def store_statistics(
    targets: tuple[Tensor, ...],
    place: tuple[Index | RowIndex, ...],
    base: Base,
    stats: SoftmaxStats,
    with_max: bool = False,
) -> None:
    """Stores the `Spec.row_results`."""
    with_error = len(targets) > 1 + with_max
    columns, paddings = (
        base.statistics(stats, with_error, with_max),
        (-jnp.inf, *[0.0] * with_error, -jnp.inf),
    )
    for target, column, padding in zip(targets, columns, paddings, strict=False):
        target.store(*place, tile=column, padding=padding)


class Operands[T](NamedTuple):
    """What the backward multiplies, each `[batch, rows, heads, dim]` in one dtype."""

    q: T
    k: T
    v: T
    d_out: T


class RowTerms[T](NamedTuple):
    """What the dQ kernel leaves for the others, each `[batch, heads, rows]`. See `softmax.backward_shift`."""

    shift: T
    minus_delta: T
    origin: T | None = None

    def load(self: "RowTerms[Any]", *index: Index | RowIndex) -> "RowTerms[jax.Array]":
        return jax.tree.map(lambda term: term.load(*index), self)
