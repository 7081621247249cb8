"""Online softmax (Milakov and Gimelshein 2018, arXiv:1805.02867), as every kernel set traces it.

    new_max = max(row_max, rowmax(S));  P = exp(S - new_max);  rescale = exp(row_max - new_max)
    row_sum = row_sum * rescale + rowsum(P);  O = O * rescale + P V

A weight is `exp(score * factor - shift)`, in one multiply-add that never rounds the product. The shift is a
rounded maximum, so the best key's exponent is that rounding's error: nothing for ordinary scores, but 512 for
a score of 10^10. A shift beyond `LARGE` is therefore called an origin, and is subtracted from the rounded
scores in a step of its own.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash._base.promotion import standard_promotion
from jaxflash._core.spec import Extras

LARGE = 2.0**14  # Up to here, rounding a shift to fp32 moves a weight by less than 2^-10.
_TOO_COARSE = 2.0**20  # From here on an lse by itself would leave the weights wrong by a tenth.


def across(column: jax.Array, like: jax.Array) -> jax.Array:
    """Broadcasts a vector `[rows]` to a tile `[rows, columns]`."""
    return lax.broadcast_in_dim(column, like.shape, [0])


def finite(row_max: jax.Array) -> jax.Array:
    """What to subtract from a row's scores: its maximum, or 0 while it has seen no key."""
    return jnp.where(row_max == -jnp.inf, 0.0, row_max)


def split_shift(shift: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`(origin, rest)`: a finite shift is the origin if beyond `LARGE`, else the rest. The other is 0."""
    is_large = jnp.abs(shift) > LARGE
    return jnp.where(is_large, shift, 0.0), jnp.where(is_large, 0.0, shift)


def from_origin(scores: jax.Array, origin: jax.Array) -> jax.Array:
    """`scores - origin`, for origins that no score exceeds. The minimum has the scores rounded first."""
    return jnp.minimum(scores, jnp.where(origin == 0, jnp.inf, origin)) - origin


class SoftmaxStats(NamedTuple):
    """Each row's sum of `exp(score)`, as `row_sum * exp(row_max)` in the base of a kernel."""

    row_max: jax.Array
    row_sum: jax.Array
    highest: jax.Array  # The maximum without the sink.


class Base(NamedTuple):
    """The base of the powers that a kernel takes. Its scores are the natural ones times `unit`."""

    unit: float
    exp: Callable[[Any], jax.Array]
    log: Callable[[Any], jax.Array]

    def advance(
        self, scores: jax.Array, row_max: jax.Array, factor: Any = 1.0
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """One step: from scores `[rows, keys]`, with -inf for hidden keys, to `(p, row_max, rescale)`.

        `p` is unnormalised, and `rescale` is the factor on all that was summed under the old `row_max`. A
        positive `factor` on the scores is best given here, where it costs no instruction.
        """
        new_max = jnp.maximum(row_max, scores.max(axis=1) * factor)
        origin, rest = (across(x, scores) for x in split_shift(finite(new_max)))
        return self.exp(scores * factor - rest - origin), new_max, self.exp(row_max - finite(new_max))

    def conclude(
        self, row_max: jax.Array, row_sum: jax.Array, sink: jax.Array | None = None
    ) -> tuple[jax.Array, SoftmaxStats]:
        """The epilogue: the factor that normalises each row of O (0 if empty), and stats with the sink."""
        highest = row_max
        rescale: Any = 1.0
        if sink is not None:
            row_max = jnp.maximum(row_max, sink * self.unit)
            rescale = self.exp(highest - finite(row_max))
            row_sum = row_sum * rescale + self.exp(from_origin(sink * self.unit, finite(row_max)))
        return jnp.where(row_sum == 0, 0.0, rescale / row_sum), SoftmaxStats(row_max, row_sum, highest)

    def lse(self, stats: SoftmaxStats) -> jax.Array:
        """The natural log-sum-exp, which is -inf for an empty row."""
        return (stats.row_max + self.log(stats.row_sum)) * (1 / self.unit)

    def statistics(self, stats: SoftmaxStats, with_error: bool, with_max: bool = False) -> list[jax.Array]:
        """A forward's `Spec.row_results`."""
        columns = [lse := self.lse(stats)]
        if with_error:
            assert self is NATURAL
            columns.append(jnp.where(lse == -jnp.inf, 0.0, (stats.row_max - lse) + self.log(stats.row_sum)))
        return [*columns, stats.highest * (1 / self.unit)] if with_max else columns


TWO = Base(math.log2(math.e), jnp.exp2, jnp.log2)
NATURAL = Base(1.0, jnp.exp, jnp.log)


def base_for(extras: Extras) -> Base:
    """Base 2 saves a multiplication. But a bias may hide a key by the lowest float, too low for it."""
    return NATURAL if extras.shifts_scores else TWO


def backward_shift(
    lse: jax.Array, delta: jax.Array, lse_error: jax.Array | None = None
) -> tuple[jax.Array, jax.Array | None]:
    """`(shift, origin)`, such that a row's weights are `exp2((S - origin) * log2(e) + shift)`.

    An empty row's are all 0. Without `lse_error` there is no origin, and a row whose lse is too coarse gets
    infinite weights, so that its gradients are visibly void. Not so if its `delta = dO·O - d_lse` is 0:
    then it has no gradient, or a sink has taken all its weight.
    """
    origin = None
    if lse_error is None:
        is_void = (jnp.abs(lse) >= _TOO_COARSE) & (delta != 0)
        shift = jnp.where(is_void, float(np.finfo(np.float32).max), lse * -TWO.unit)
    else:
        origin, rest = split_shift(finite(lse))
        shift = jnp.where(origin == 0, rest, lse_error) * -TWO.unit
    return jnp.where(lse == -jnp.inf, -jnp.inf, shift), origin


@functools.partial(jax.jit, static_argnums=1)
@standard_promotion()
def merge(parts: list[tuple[jax.Array, jax.Array]], out_dtype: np.dtype) -> tuple[jax.Array, jax.Array]:
    """One `(out, lse)` from attention over separate keys. A row whose lse is infinite has no weight."""
    wide = jnp.result_type(jnp.float32, *jax.tree.leaves(parts))
    parts = jax.tree.map(lambda x: x.astype(wide), parts)
    # flash-attn marks a row without keys by +inf.
    parts = [(out, jnp.where(lse == jnp.inf, -jnp.inf, lse)) for out, lse in parts]
    row_max = jax.lax.stop_gradient(functools.reduce(jnp.maximum, (lse for _, lse in parts)))
    row_sum, weighted = jnp.zeros_like(row_max), jnp.zeros_like(parts[0][0])
    for out, lse in parts:
        # The inner selections keep NaN out of the gradients.
        empty = lse == -jnp.inf
        weight = jnp.where(empty, 0, jnp.exp(jnp.where(empty, 0, lse - row_max)))
        row_sum += weight
        weighted += weight[..., None] * jnp.where(empty[..., None], 0, out)
    row_sum = jnp.where(row_max == -jnp.inf, 1, row_sum)
    return (weighted / row_sum[..., None]).astype(out_dtype), row_max + jnp.log(row_sum)
