"""What every forward carries from one block of keys to the next, and leaves beside its output."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._core.scores import Scores
from jaxflash._core.softmax import Base, SoftmaxStats
from jaxflash._kernels.portable.memory import Tensor


class Running(NamedTuple):
    """For each row: its weighted sum of values, its largest score, and its sum of weights."""

    out: jax.Array
    row_max: jax.Array
    row_sum: jax.Array

    @staticmethod
    def empty(rows: int, width: int) -> "Running":
        out, row_sum = jnp.zeros((rows, width), jnp.float32), jnp.zeros(rows, jnp.float32)
        return Running(out, jnp.full_like(row_sum, -jnp.inf), row_sum)

    def add(self, scores: Scores, weigh: Callable[[jax.Array], jax.Array]) -> "Running":
        """Takes in a block. `weigh` goes from its weights to their sum over its values."""
        weights, row_max, rescale = scores.base.advance(scores.values, self.row_max, scores.factor)
        out = self.out * rescale[:, None] + weigh(weights)
        return Running(out, row_max, self.row_sum * rescale + weights.sum(axis=1))


def store_statistics(
    targets: tuple[Tensor, ...], place: tuple[Any, ...], base: Base, stats: SoftmaxStats
) -> None:
    """Stores the lse, and its error if that has a target too."""
    columns = base.statistics(stats, with_error=len(targets) > 1)
    for target, column, padding in zip(targets, columns, (-jnp.inf, 0.0), strict=False):
        target.store(*place, tile=column, padding=padding)
