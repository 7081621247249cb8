"""Asks which weights dropout keeps."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash import dropout
from jaxflash.call import to_int32
from jaxflash.ops.arguments import Integers, per_sequence
from jaxflash.ops.options import check_key, check_rate


def dropout_mask(
    dropout_key: ArrayLike,
    dropout_rate: float,
    shape: Sequence[int],
    *,
    q_offset: Integers | None = None,
    batch_ids: Integers | None = None,
    head_ids: Integers | None = None,
) -> jax.Array:
    """True for each weight that `attention` keeps, given the same arguments.

    Sequence `s` of a packed call keeps what a dense call on it alone keeps with `batch_ids=s`.

    Args:
        shape: that of the weights and of the result, `[*batch, heads, queries, keys]`.
    """
    if len(shape) < 3:
        raise ValueError(f"shape must be [*batch, heads, queries, keys], but is {tuple(shape)}.")
    key, rate = check_key(dropout_key), check_rate(dropout_rate)
    batch, (heads, queries, keys) = tuple(shape[:-3]), shape[-3:]
    given = {
        "q_offset": np.array(keys - queries),
        "batch_ids": np.arange(math.prod(batch)).reshape(batch),
        "head_ids": np.arange(heads),
        **per_sequence(batch, "[*batch]", q_offset=q_offset, batch_ids=batch_ids),
        **per_sequence((heads,), "[heads]", head_ids=head_ids),
    }
    offset, sequence, head = (jnp.asarray(to_int32(x))[..., None, None] for x in given.values())
    positions = jnp.arange(queries, dtype=jnp.int32)[:, None] + offset[..., None]
    return jnp.broadcast_to(
        dropout.mask(key, rate, sequence[..., None], head, positions, jnp.arange(keys)), shape
    )
