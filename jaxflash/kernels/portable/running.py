"""What every forward carries from one block of keys to the next."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxflash.scores import Scores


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
