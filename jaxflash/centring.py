"""The centre of a sequence's keys, which the backward takes out of dQ.

Each row of dS sums to 0, so `dQ = dS K = dS (K - c)` for any vector c. But `dO·O` comes from the rounded
output, which leaves the row a small sum, and dQ that sum times the keys' mean. Keys often share a mean of
many deviations, and the error then exceeds dQ itself. With c near that mean it cancels.

Any c is right in exact arithmetic, so a few samples serve. It is their mean, shortened until it reaches no
further than any of them. So keys without a common direction get c = 0, and so do keys among which lies
garbage. The first key is always a sample: it is often an attention sink, which takes most of the weight
and need not share the mean.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflash.indices import Index, divide
from jaxflash.padding import keys_exist
from jaxflash.programs.derivatives import ONE, derivative
from jaxflash.programs.graph import SCORE
from jaxflash.sequences import Rows, entry, read_sequence
from jaxflash.spec import Extras, Spec

SAMPLES = 16


def applies(spec: Spec, extras: Extras, d_lse: Any) -> bool:
    """Whether each row of the gradient of `Q K^T` is known to sum to 0."""
    is_shifted = spec.score_function is None or derivative(spec.score_function, SCORE) is ONE
    whole_rows = not spec.partial_keys and extras.sinks is None and d_lse is None
    return whole_rows and is_shifted and spec.softcap is None


def sampled(keys: Rows, sample: Index) -> tuple[Index, jax.Array]:
    """A sample's key, and whether it exists. They spread evenly from the first key to the last."""
    count = keys.stop - keys.start
    step, spare = divide(jnp.maximum(count - 1, 0), SAMPLES - 1)
    key = jnp.where(count > SAMPLES, sample * step + jnp.minimum(sample, spare), sample)
    return keys.start + key, key < count


def product_of_absent(sample: Index) -> jax.Array:
    """What stands in for the product of a sample that is padding. If the first is, the sink is unknown."""
    return jnp.where(sample == 0, 0.0, jnp.inf)


def factor_on_sum(count: jax.Array, least_product: jax.Array, square: jax.Array) -> jax.Array:
    """What turns the sum of `count` samples into the centre, or 0 for none.

    Args:
        least_product: the least dot product of a sample with the sum of the others.
        square: that of the sum with itself.
    """
    share = least_product * count * count / ((count - 1) * square)
    return jnp.where((count > 1) & (share > 0), jnp.minimum(share, 1.0) / count, 0.0)


def key_centres(spec: Spec, k: jax.Array, extras: Extras, group: int) -> jax.Array:
    """`[batch, sequences, kv_heads, dim]` in fp32, by plain JAX."""
    (entries, rows, kv_heads, _), sequences = k.shape, extras.sequences
    batch, index, head, sample = jnp.ogrid[:entries, :sequences, :kv_heads, :SAMPLES]
    keys = read_sequence(spec, extras, batch, index, 0, rows).kv
    key, exists = sampled(keys, sample)
    exists &= keys_exist(extras, batch, head, group, lambda data, *plane: entry(data, *plane, 0, key))
    samples = jnp.where(exists[..., None], k[batch, keys.first + key, head], 0).astype(jnp.float32)
    total = samples.sum(-2)
    products = jnp.where(
        exists, (samples * (total[..., None, :] - samples)).sum(-1), product_of_absent(sample)
    )
    factor = factor_on_sum(exists.sum(-1, jnp.float32), products.min(-1), (total * total).sum(-1))[..., None]
    return jnp.where(factor > 0, factor * total, 0.0)
