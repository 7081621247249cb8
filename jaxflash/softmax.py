"""The steps of an online softmax that both kernel sets share. Scores are in base 2."""

import math

import jax
import jax.numpy as jnp
from jax import lax

LOG2_E = math.log2(math.e)


def across(column: jax.Array, like: jax.Array) -> jax.Array:
    """Repeats one value a row across the columns of a tile."""
    return lax.broadcast_in_dim(column, like.shape, [0])


def finite(peak: jax.Array) -> jax.Array:
    """What to subtract from a row's scores: its maximum, or 0 while it has seen no key."""
    return jnp.where(peak == -jnp.inf, 0.0, peak)


def advance(
    scores: jax.Array, peak: jax.Array, factor: float = 1.0
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Takes in a tile of scores, with -inf for hidden keys, given each row's maximum so far.

    A positive `factor` on the scores is best given here, where it costs no instruction.

    Returns the unnormalised weights, the new maximum, and the factor by which everything that was
    accumulated under the old maximum shrinks.
    """
    new_peak = jnp.maximum(peak, scores.max(axis=1) * factor)
    shift = finite(new_peak)
    return jnp.exp2(scores * factor - across(shift, scores)), new_peak, jnp.exp2(peak - shift)


def conclude(peak: jax.Array, total: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The factor that normalises each row, and its natural lse: 0 and -inf if it saw no key."""
    return jnp.where(total == 0, 0.0, 1 / total), (peak + jnp.log2(total)) * math.log(2)


def backward_shift(lse: jax.Array) -> jax.Array:
    """What to subtract from a row's scores to get its weights back. An empty row's are all 0."""
    return jnp.where(lse == -jnp.inf, jnp.inf, lse * LOG2_E)
