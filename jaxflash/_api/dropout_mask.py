"""Asks which weights dropout keeps."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash._api.checks.arguments import Integers, integers, per_sequence
from jaxflash._api.checks.lengths import check_values
from jaxflash._api.checks.options import check_key, check_rate
from jaxflash._base.indices import to_int32
from jaxflash._base.promotion import standard_promotion
from jaxflash._core import dropout
from jaxflash._core.seqlens import FAR
from jaxflash._core.spec import Extras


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

    Sequence `s` of a packed call keeps what a dense call on it alone keeps with `batch_ids=s`. Inside
    `shard_map` it takes the call's operands to be sharded. With several mesh axes, it needs the ids.

    Args:
        shape: that of the weights and of the result, `[*batch, heads, queries, keys]`.
    """
    sizes = integers("shape", shape)
    if sizes.ndim != 1 or len(sizes) < 3 or (sizes < 0).any():
        raise ValueError(f"shape must be [*batch, heads, queries, keys], but is {shape}.")
    shape = tuple(sizes.tolist())
    key, rate = check_key(dropout_key), check_rate(dropout_rate)
    batch, (heads, queries, keys) = shape[:-3], shape[-3:]
    given: dict[str, Any] = {
        "q_offset": np.array(keys - queries),
        "batch_ids": np.arange(math.prod(batch)).reshape(batch),
        "head_ids": np.arange(heads),
        **per_sequence(batch, "[*batch]", q_offset=q_offset, batch_ids=batch_ids),
        **per_sequence((heads,), "[heads]", head_ids=head_ids),
    }
    check_values(Extras(**given), queries, keys)
    key = dropout.for_this_shard(key, None, batch_ids, head_ids)
    return _mask(rate, shape, key, *map(to_int32, given.values()))


@functools.partial(jax.jit, static_argnums=(0, 1))
@standard_promotion()
def _mask(rate: float, shape: tuple[int, ...], key: Any, offset: Any, sequence: Any, head: Any) -> jax.Array:
    offset, sequence = (x[..., None, None, None] for x in (offset.clip(-FAR, FAR), sequence))
    positions = jnp.arange(shape[-2], dtype=jnp.int32)[:, None] + offset
    kept = dropout.mask(key, rate, sequence, head[..., None, None], positions, jnp.arange(shape[-1]))
    return jnp.broadcast_to(kept, shape)
