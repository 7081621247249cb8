"""Keys that a broadcast operand marks as padding: a negative segment id, or a mask with no query axis.

They may hold NaN, which even a weight of 0 would let through. So kernels load them as zeros. A block with
such a key is always a masked one, and the others do not look.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.dynamic_size import is_single
from jaxflash._base.indices import Index
from jaxflash._core.spec import Extras


def _mask_of_keys(extras: Extras) -> Any:
    """The mask, if it has no query axis."""
    return extras.mask if extras.mask is not None and is_single(extras.mask.data.shape[2]) else None


def tables_pad_keys(extras: Extras) -> bool:
    return extras.kv_segment_ids is not None or _mask_of_keys(extras) is not None


def keys_exist(
    extras: Extras, batch: Index, kv_head: Index, group: int, read: Callable[[Any, Index, Index], jax.Array]
) -> jax.Array:
    """Which keys of a block are not padding. `read(data, entry, head)` gives an operand's values for them.

    A key exists if any head of its GQA `group` sees it.
    """
    ids, mask = extras.kv_segment_ids, _mask_of_keys(extras)
    exist: Any = True if ids is None else read(ids.data, *ids.plane(batch, 0)) >= 0
    if mask is None:
        return exist

    def include(member: Index, seen: Any) -> jax.Array:
        return seen | read(mask.data, *mask.plane(batch, kv_head * group + member)).astype(jnp.int32)

    seen = include(0, 0)
    if group > 1 and not is_single(mask.data.shape[1]):
        seen = lax.fori_loop(jnp.int32(1), jnp.int32(group), include, seen)
    return (seen != 0) & exist
