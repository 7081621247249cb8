"""What the options do to a tile of scores, forward and backward. Every kernel traces these functions.

S = softcap(scale * Q K^T) + bias - slope * distance        P = softmax(S)        O = dropout(P) V
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash import dropout, softmax
from jaxflash.indices import Index
from jaxflash.sequences import Sequence, entry, read_scale
from jaxflash.spec import Extras, Spec


class Scores(NamedTuple):
    """The scores are `values * factor`, in the unit of `base`. The factor is left to a later multiply-add."""

    values: jax.Array
    factor: float
    base: softmax.Base
    tanh: jax.Array | None
    hide: Callable[[jax.Array], jax.Array] = lambda x: x  # If that was left for `weights` to do.

    def weights(self, shift: jax.Array) -> jax.Array:
        """P, given a tile of the rows' `backward_shift`."""
        return self.base.exp(self.hide(self.values * self.factor + shift))

    def through_softcap(self, d_scores: jax.Array) -> jax.Array:
        """From the gradient of S to that of `scale * Q K^T`. The tanh of a hidden key may be -inf or NaN."""
        if self.tanh is None:
            return d_scores
        slope = 1 - self.tanh * self.tanh
        return d_scores * jnp.where(slope > 0, slope, 0.0)


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The options of one head of one sequence, and once it is placed `at` a tile, of that tile."""

    spec: Spec
    base: softmax.Base
    scale: Any
    slope: jax.Array | None
    seeds: dropout.Seeds | None
    offset: Index
    v_scale: jax.Array | None = None
    queries: Any = None  # Their positions.
    keys: Any = None
    transposed: bool = False

    @staticmethod
    def read(
        spec: Spec,
        extras: Extras,
        batch: Index,
        sequence: Sequence,
        head: Index,
        kv_head: Index = None,
        gather: Callable[..., jax.Array] = entry,
    ) -> "Scorer":
        """In a forward without dropout `head` may be a column, with which `gather` reads as `entry` does."""
        slopes, key = extras.alibi_slopes, extras.dropout_key
        slope = None if slopes is None else gather(slopes, batch, sequence.number, head)
        seeds = None
        if key is not None:
            seeds = dropout.Seeds.of(
                [entry(key, batch, word) for word in range(key.shape[1])],
                entry(extras.batch_ids, batch, sequence.number),
                entry(extras.head_ids, batch, head),
            )
        k_scale, v_scale = (
            None if x is None else entry(x, batch, sequence.number, kv_head)
            for x in (extras.k_descale, extras.v_descale)
        )
        scale = read_scale(spec, extras, batch)
        scale = scale if k_scale is None else scale * k_scale
        return Scorer(spec, softmax.base_for(extras), scale, slope, seeds, sequence.offset, v_scale)

    def at(self, queries: jax.Array, keys: jax.Array, transposed: bool = False) -> "Scorer":
        """For the tile of these rows of the sequence. A transposed tile has a row for each key."""
        return dataclasses.replace(self, queries=queries + self.offset, keys=keys, transposed=transposed)

    def scores(
        self, products: jax.Array, bias: jax.Array | None, hide: Callable[[jax.Array], jax.Array]
    ) -> Scores:
        """S, from `Q K^T`. `hide` puts -inf where a query does not see a key."""
        values, factor, tanh = products, self.scale, None
        if (cap := self.spec.softcap) is not None:
            values = tanh = jnp.tanh(products * (self.scale / cap))
            factor = cap
        if bias is not None or not (isinstance(factor, float) and factor > 2**-20):
            values, factor = values * factor, 1.0
        if bias is not None:
            values += bias.astype(jnp.float32)
        if self.slope is not None:
            slope = self.slope * (1 / factor)
            values -= self.distances * (softmax.across(slope, values) if slope.ndim else slope)
        hidden = hide(values)
        # Where one tile can serve as both, it saves the backward a tile of registers.
        return Scores(hidden, factor * self.base.unit, self.base, hidden if values is tanh else tanh)

    def dropped(self, tile: jax.Array) -> jax.Array:
        """Zeroes what dropout drops. The `gain` on the rest is left to whatever is summed from the tile."""
        return tile if self.seeds is None else jnp.where(self._kept, tile, 0.0)

    def d_scores(self, weights: jax.Array, d_weights: jax.Array, minus_delta: jax.Array) -> jax.Array:
        """The gradient of S, from P, `dO V^T`, and a tile of the rows' `d_lse - dO·O`."""
        return weights * self.d_weights(d_weights, minus_delta)

    def d_weights(self, d_weights: jax.Array, minus_delta: jax.Array) -> jax.Array:
        """`d_scores` without its factor P."""
        return self.gain(self.dropped(d_weights)) + minus_delta

    def d_slope(self, d_scores: jax.Array) -> jax.Array:
        """Each query's part of the gradient of the ALiBi slope."""
        return -(d_scores * self.distances).sum(axis=int(not self.transposed))

    def gain(self, x: jax.Array) -> jax.Array:
        """Applies the factors that dropout and an fp8 cache put on the output."""
        x = x if self.v_scale is None else x * self.v_scale
        return x if self.seeds is None else x * dropout.gain(self.spec.dropout_rate)

    @property
    def distances(self) -> jax.Array:
        queries, keys = self._spread(self.queries, self.keys)
        return jnp.abs((queries - keys).astype(jnp.float32))

    @property
    def _kept(self) -> jax.Array:
        assert self.seeds is not None
        return dropout.keeps(
            *self._spread(*self.seeds.words(self.queries, self.keys)), self.spec.dropout_rate
        )

    def _spread(self, per_query: jax.Array, per_key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Both as tiles."""
        shape = (per_query.size, per_key.size)[:: -1 if self.transposed else 1]
        return (
            lax.broadcast_in_dim(per_query, shape, [int(self.transposed)]),
            lax.broadcast_in_dim(per_key, shape, [int(not self.transposed)]),
        )


def read_sink(
    extras: Extras, batch: Index, head: Index, gather: Callable[..., jax.Array] = entry
) -> jax.Array | None:
    return None if extras.sinks is None else gather(extras.sinks, batch, head)
