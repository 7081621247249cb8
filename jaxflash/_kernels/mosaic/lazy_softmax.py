"""The softmax of one block of scores, with and without a fresh row maximum.

An online softmax (Milakov and Gimelshein 2018, arXiv:1805.02867) subtracts the maximum only to keep P in
range, and any nearby number does that as well. So unmasked blocks reuse the maximum of the blocks before
them, which saves finding a new one and rescaling the output: two fifths of the loop's instructions. The row
sums, which are needed anyway, show when a score has outgrown that maximum, and only then is a block repaired.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index
from jaxflash._core import softmax
from jaxflash._core.options import traits
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.mosaic import ptx

# A key that outweighs the others by more than this decides its row to the last bit, in fp16 too, and its
# weight must then be exactly 1, as in an ordinary softmax. The limit also keeps weights in fp16's range.
_LIMIT = 2.0**12
_OVERFLOW = 2.0**120


def may_reuse_max(spec: Spec, extras: Extras) -> bool:
    """Whether the first blocks are expected to give a maximum that the others stay near.

    Scores that rise toward the diagonal do if its blocks are masked, and so come first. A mask function is
    taken to have an edge there, as `causal` has.
    """
    options, diagonal_first = traits(spec, extras), spec.causal or spec.mask_function is not None
    return not options.rises_anywhere and (diagonal_first or not options.rises_toward_diagonal)


def _within_threads(operation: Callable[..., jax.Array], tile: jax.Array) -> jax.Array:
    """Reduces each row to `[64, 8]` parts, two a thread, which takes no shuffle."""
    return functools.reduce(operation, [tile[:, i : i + 8] for i in range(0, tile.shape[1], 8)])


def partial_row_sums(tile: jax.Array) -> jax.Array:
    """Each row's sum, as `[64, 8]` parts."""
    return _within_threads(jnp.add, tile)


def partial_row_maxima(scores: Scores) -> jax.Array:
    """Likewise each row's largest score."""
    return _within_threads(jnp.maximum, scores.values) * scores.factor


def _powers(scores: Scores, shift: jax.Array) -> jax.Array:
    return scores.base.exp(scores.values * scores.factor - softmax.across(shift, scores.values))


class Weights(NamedTuple):
    """A block's unnormalised P: `[64, keys]` of `exp(scores - row_max)`, and its `partial_row_sums`."""

    values: jax.Array
    sums: jax.Array
    row_max: jax.Array

    @staticmethod
    def _of(values: jax.Array, row_max: jax.Array) -> "Weights":
        return Weights(values, partial_row_sums(values), row_max)

    @staticmethod
    def online(scores: Scores, row_max: jax.Array) -> tuple["Weights", jax.Array]:
        """P under the rows' new maximum, and the `rescale` for all that was summed under the old one."""
        new_max = jnp.maximum(row_max, scores.values.max(axis=1) * scores.factor)
        return Weights.exactly_under(scores, new_max), scores.base.exp(row_max - softmax.finite(new_max))

    @staticmethod
    def lazily(scores: Scores, row_max: jax.Array) -> tuple["Weights", jax.Array]:
        """As `online`, but under the old maximum unless the scores have outgrown that.

        It keeps the scores meanwhile, and so is for a first warpgroup that has registers to spare.
        """
        p = Weights.under(scores, row_max)
        outgrown = p.outgrown(0, ptx.any_large(row_max))
        return lax.cond(outgrown, lambda: Weights.online(scores, row_max), lambda: (p, ptx.zeros(64) + 1))

    @staticmethod
    def exactly_under(scores: Scores, row_max: jax.Array) -> "Weights":
        """P under a `row_max` of any size. No score exceeds one that is an origin."""
        values, shift = scores.values, softmax.finite(row_max)
        if not scores.ends_in_sum:
            values, shift = ptx.from_row_origins(values, shift, scores.factor), softmax.split_shift(shift)[1]
        return Weights._of(_powers(scores._replace(values=values), shift), row_max)

    @staticmethod
    def under(scores: Scores, row_max: jax.Array) -> "Weights":
        """P under the old maximum. It holds only if the scores have not `outgrown` that."""
        return Weights._of(_powers(scores, row_max), row_max)

    def dropped(self, scorer: Scorer) -> "Weights":
        """P after dropout, with the sums from before. The barrier keeps LLVM from rounding first."""
        if scorer.seeds is None:
            return self
        return self._replace(values=lax.optimization_barrier(scorer.dropped(self.values)))

    def outgrown(self, consumer: Index, large: jax.Array, limit: float = _LIMIT) -> jax.Array:
        """Whether a row sum exceeds `limit`, or the maximum is `large`: an origin, which `under` ignores."""
        return ptx.any_above(self.sums, limit, consumer, large)

    def repaired(
        self, consumer: Index, base: softmax.Base, rescore: Callable[[], Scores]
    ) -> tuple["Weights", jax.Array]:
        """What `online` would have returned. Only an overflow or an origin needs the scores again."""

        def renormalise() -> tuple[Weights, jax.Array]:
            largest = jnp.maximum(self.values.max(axis=1), 1.0)
            rescale = 1 / largest
            values, sums = (x * softmax.across(rescale, x) for x in (self.values, self.sums))
            return Weights(values, sums, self.row_max + base.log(largest)), rescale

        overflowed = self.outgrown(consumer, ptx.any_large(self.row_max), _OVERFLOW)
        return lax.cond(overflowed, lambda: Weights.online(rescore(), self.row_max), renormalise)
