"""Which weights dropout keeps: a function of the key and of a score's logical place, with no state.

Each query and each key gets a random odd word from a counter, and a score's bits are the product of the
two. Along any row or column those are independent and uniform. A score then costs one multiplication,
and the same one however a kernel cuts or transposes its tiles. Words are int32, and wrap.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash._base import private_jax, varying_axes
from jaxflash._base.indices import Index

# The golden ratio, and the multipliers of MurmurHash3's finaliser.
_GOLDEN, _FIRST, _SECOND = map(int, np.array([0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35], np.uint32).view(np.int32))


def _fold(x: jax.Array, bits: int) -> jax.Array:
    return x ^ lax.shift_right_logical(x, jnp.int32(bits))


def _scramble(counter: jax.Array, seed: Index) -> jax.Array:
    """A bijection of the counter."""
    return _fold(_fold(counter * _GOLDEN + seed, 16) * _FIRST, 13)


class Seeds(NamedTuple):
    """The 64 bits that set one head of one sequence apart."""

    queries: jax.Array
    keys: jax.Array

    @staticmethod
    def of(key: Iterable[jax.Array], batch_id: Index, head_id: Index) -> "Seeds":
        """Takes in one word with each round of a Feistel network, and lets two more rounds spread them."""
        left, right = jnp.int32(_FIRST), jnp.int32(_SECOND)
        for word in (*key, 0, batch_id, head_id, 0, 0):
            left, right = right, left ^ _fold(_scramble(right ^ word, _SECOND) * _SECOND, 16)
        return Seeds(left, right)

    def words(self, queries: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The words of queries and of keys, by their positions."""
        return _scramble(queries, self.queries) | 1, _scramble(keys, self.keys) | 1


class Rate(NamedTuple):
    """A dropout rate as kernels use it. Direct launch passes both members as arguments.

    Attributes:
        threshold: the rate's quantile of int32.
        gain: the factor on the weights that are kept.
    """

    threshold: Index
    gain: Any

    @staticmethod
    def of(rate: "float | Rate") -> "Rate":
        if isinstance(rate, Rate):
            return rate
        return Rate(min(round(rate * 2**32), 2**32 - 1) - 2**31, 1 / (1 - rate) if rate < 1 else 0.0)


def keeps(query_words: jax.Array, key_words: jax.Array, rate: float | Rate) -> jax.Array:
    """Whether each weight is kept: the product of its two words is above the threshold."""
    return query_words * key_words > Rate.of(rate).threshold


def gain(rate: float | Rate) -> Any:
    return Rate.of(rate).gain


def key_words(key: jax.Array) -> jax.Array:
    """A key of `jax.random`, new style or old, as int32."""
    key = jnp.asarray(key)
    words = jax.random.key_data(key) if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key
    return words.astype("int32")


def for_this_shard(
    key: Any, operands: Any, batch_ids: Any, head_ids: Any, ring_axis: Any = None
) -> jax.Array:
    """The key's words. Inside `shard_map`, where ids start from 0 on every device, one more names the shard.

    Not so if the caller's ids or the key already tell the shards apart, or are meant not to. Along a ring's
    axis the positions do.
    """
    words, ids = key_words(key), [x for x in (batch_ids, head_ids) if x is not None]
    if len(ids) == 2 or (ids and not private_jax.tracks_variation()):
        return words
    axes = tuple(x for x in varying_axes.shard_axes(operands, (words, ids)) if x != ring_axis)
    if operands is None and len(axes) > 1 and private_jax.tracks_variation():
        raise ValueError(
            f"Inside this shard_map, dropout_mask cannot tell over which of the mesh axes {axes} the call's "
            "operands are sharded. Pass batch_ids and head_ids to both."
        )
    return jnp.append(words, lax.axis_index(axes)) if axes else words


def mask(key: Any, rate: float, batch_id: Any, head_id: Any, position: Any, key_index: Any) -> jax.Array:
    """`keeps` from the key and the ids, for arrays that broadcast against each other."""
    batch_id, head_id, position, key_index = (
        jnp.asarray(x, jnp.int32) for x in (batch_id, head_id, position, key_index)
    )
    return keeps(*Seeds.of(key_words(key), batch_id, head_id).words(position, key_index), rate)
