"""The steps of an online softmax that both kernel sets share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash.spec import Extras


def across(column: jax.Array, like: jax.Array) -> jax.Array:
    """Repeats one value a row across the columns of a tile."""
    return lax.broadcast_in_dim(column, like.shape, [0])


def finite(peak: jax.Array) -> jax.Array:
    """What to subtract from a row's scores: its maximum, or 0 while it has seen no key."""
    return jnp.where(peak == -jnp.inf, 0.0, peak)


class Base(NamedTuple):
    """The base of the powers that a kernel takes. Its scores are the natural ones times `unit`."""

    unit: float
    exp: Callable[[Any], jax.Array]
    log: Callable[[Any], jax.Array]

    def advance(
        self, scores: jax.Array, peak: jax.Array, factor: Any = 1.0, highest: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Takes in a tile of scores, with -inf for hidden keys, given each row's maximum so far.

        A positive `factor` on the scores is best given here, where it costs no instruction. `highest`
        stands in for the tile's own maximum.

        Returns the unnormalised weights, the new maximum, and the factor by which everything that was
        accumulated under the old maximum shrinks.
        """
        new_peak = jnp.maximum(peak, scores.max(axis=1) * factor if highest is None else highest)
        shift = finite(new_peak)
        return self.exp(scores * factor - across(shift, scores)), new_peak, self.exp(peak - shift)

    def conclude(self, peak: jax.Array, total: jax.Array, sink: Any = None) -> tuple[jax.Array, jax.Array]:
        """The factor that normalises each row, and its natural lse: 0 and -inf if it has no key or sink."""
        shrink: Any = 1.0
        if sink is not None:
            old_peak, peak = peak, jnp.maximum(peak, sink * self.unit)
            shrink = self.exp(old_peak - finite(peak))
            total = total * shrink + self.exp(jnp.minimum(sink * self.unit - finite(peak), 0.0))
        return jnp.where(total == 0, 0.0, shrink / total), (peak + self.log(total)) * (1 / self.unit)

    def backward_shift(self, lse: jax.Array) -> jax.Array:
        """What to add to a row's scores to get its weights back. An empty row's are all 0."""
        return jnp.where(lse == -jnp.inf, -jnp.inf, lse * -self.unit)


TWO = Base(math.log2(math.e), jnp.exp2, jnp.log2)
NATURAL = Base(1.0, jnp.exp, jnp.log)


def base_for(extras: Extras) -> Base:
    """Base 2 saves a multiplication. But a bias or a score function often hides keys with -1e9 or the
    lowest float, and rounding such a score to another unit moves it by more than `exp` can take."""
    return TWO if extras.bias is None and extras.score_arrays is None else NATURAL
