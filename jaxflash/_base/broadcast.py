"""Broadcast operands: arrays with a value for each score, which stay as small as the caller gave them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._base.dynamic_size import is_fixed, is_single
from jaxflash._base.indices import Index, ravel, unravel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Broadcast:
    """A bias, a mask, one side's segment ids, or an array that a function reads.

    Attributes:
        data: `[entries, heads, q, kv]`, or its ref. Any of the last three axes may have size 1.
            A function's array has one flat axis in their place.
        batch: the call's batch axes, before they were merged into one. A single one may be left out.
        own: the operand's batch axes, merged into `entries`. Each is the call's, or 1.
    """

    data: Any
    batch: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    own: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def entry(self, batch: Index) -> Index:
        """The index into `entries` for an index into the call's merged batch."""
        if not self.batch:
            return entry_of(self.data, batch)
        return ravel(unravel(batch, self.batch), self.own)

    def plane(self, batch: Index, head: Index) -> tuple[Index, Index]:
        """The first two indices of a head's values."""
        return self.entry(batch), 0 if is_single(self.data.shape[1]) else head


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DynamicBroadcast(Broadcast):
    """One whose batch axes are `Size`s, which reach a kernel as arguments. An axis that it lacks is 1."""

    batch: tuple[int, ...]
    own: tuple[int, ...]


def entry_of(ref: Any, batch: Index) -> Index:
    """The index on a first axis that is the batch or 1, even if only the launch tells which."""
    entries = ref.shape[0]
    return 0 if is_single(entries) else batch if is_fixed(entries) else jnp.minimum(batch, entries - 1)
