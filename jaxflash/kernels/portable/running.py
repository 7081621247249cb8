"""What every forward carries from one block of keys to the next, and leaves beside its output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.kernels.portable.target import Tensor
from jaxflash.scores import Scores
from jaxflash.softmax import Base, RowSum


class Running(NamedTuple):
    """For each row: its weighted sum of values, its largest score, and its sum of weights."""

    out: jax.Array
    peak: jax.Array
    total: jax.Array

    @staticmethod
    def empty(rows: int, width: int) -> "Running":
        out, total = jnp.zeros((rows, width), jnp.float32), jnp.zeros(rows, jnp.float32)
        return Running(out, jnp.full_like(total, -jnp.inf), total)

    def add(self, scores: Scores, weigh: Callable[[jax.Array], jax.Array]) -> "Running":
        """Takes in a block. `weigh` goes from its weights to their sum over its values."""
        weights, peak, shrink = scores.base.advance(scores.values, self.peak, scores.factor)
        out = self.out * shrink[:, None] + weigh(weights)
        return Running(out, peak, self.total * shrink + weights.sum(axis=1))


def store_statistics(
    targets: tuple[Tensor, ...], place: tuple[Any, ...], base: Base, row_sum: RowSum
) -> None:
    """Stores the lse, and its error if that has a target too."""
    columns = base.statistics(row_sum, with_error=len(targets) > 1)
    for target, column, padding in zip(targets, columns, (-jnp.inf, 0.0), strict=False):
        target.store(*place, tile=column, padding=padding)
