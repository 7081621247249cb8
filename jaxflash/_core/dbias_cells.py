"""How the gradient of a bias is shared out among CTAs, in every kernel set.

That gradient is dS, summed over every axis along which the bias is broadcast. A cell is one block of
it. One CTA goes through the blocks of dS that fall on its cell, its members, and sums them in
registers. So dS is never stored, nothing is added atomically, and every run gives the same bits.

    blocks of scores   [batch, heads, q_blocks, kv_blocks]
    cells    (_own)    [1,     heads, q_blocks, kv_blocks]    for a bias that the batch shares
    members  (_shared) [batch, 1,     1,        1        ]
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.broadcast import Broadcast
from jaxflash._base.dynamic_size import is_single, least
from jaxflash._base.indices import Index, divide, ravel, unravel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cells:
    """The cells of a bias, for scores of shape `[batch, heads, q_rows, kv_rows]`.

    Attributes:
        height, width: the queries and the keys of a block.
        enough: how many cells keep the device busy. A bias with fewer is summed in several parts.
    """

    bias: Broadcast
    batch: int
    heads: int
    q_rows: int
    kv_rows: int
    height: int
    width: int
    enough: int

    @property
    def count(self) -> int:
        return self._parts * math.prod(self._own)

    @property
    def partial_sums(self) -> jax.ShapeDtypeStruct:
        """What the kernel writes, `[planes, rows, columns]`. It has whole blocks of columns."""
        q_blocks, kv_blocks = self._own[-2:]
        shape = self._planes, least(q_blocks * self.height, self.q_rows), kv_blocks * self.width
        complete = self._parts == 1 and self.bias.data.shape[2:] == (self.q_rows, self.kv_rows)
        return jax.ShapeDtypeStruct(shape, self.bias.data.dtype if complete else jnp.float32)

    def place(self, cell: Index) -> tuple[Index, Index, Index]:
        """A cell's plane, first row and first column in `partial_sums`."""
        plane, q_block, kv_block = unravel(cell, (self._planes, *self._own[-2:]))
        return plane, q_block * self.height, kv_block * self.width

    def members(self, cell: Index) -> tuple[Index, Index]:
        """The range of a cell's members."""
        members = math.prod(self._shared)
        each = pl.cdiv(members, self._parts)
        first = divide(cell, math.prod(self._own))[0] * each
        return first, jnp.minimum(first + each, members)

    def block(self, cell: Index, member: Index) -> tuple[Index, Index, Index, Index]:
        """A member's batch entry, head, first query and first key."""
        *batch, head, q_block, kv_block = (
            i + j for i, j in zip(unravel(cell, self._own), unravel(member, self._shared), strict=True)
        )
        return ravel(batch, self._blocks[:-3]), head, q_block * self.height, kv_block * self.width

    @property
    def _blocks(self) -> tuple[int, ...]:
        blocks = pl.cdiv(self.q_rows, self.height), pl.cdiv(self.kv_rows, self.width)
        return *(self.bias.batch or [self.batch]), self.heads, *blocks

    @property
    def _own(self) -> tuple[int, ...]:
        """The blocks on each axis that the bias has, and 1 on the others."""
        rest = zip(self._blocks[-3:], self.bias.data.shape[1:], strict=True)
        return *self._entries, *(1 if is_single(size) else blocks for blocks, size in rest)

    @property
    def _shared(self) -> tuple[int, ...]:
        batch = zip(self._blocks, self._entries, strict=False)
        rest = zip(self._blocks[-3:], self._own[-3:], strict=True)
        entries = (size // own for size, own in batch)
        return *entries, *(blocks if is_single(own) else 1 for blocks, own in rest)

    @property
    def _entries(self) -> tuple[int, ...]:
        return self.bias.own or self.bias.data.shape[:1]

    @property
    def _parts(self) -> int:
        return least(math.prod(self._shared), pl.cdiv(self.enough, math.prod(self._own)))

    @property
    def _planes(self) -> int:
        return self._parts * math.prod(self._own[:-2])


def gradient(partial_sums: Any, shape: tuple[int, ...], kv_rows: int) -> Any:
    """The gradient of a bias of this `shape`, from `Cells.partial_sums` in JAX or in PyTorch."""
    x = partial_sums.reshape(-1, *shape[:2], *partial_sums.shape[1:])[..., :kv_rows]
    axes = [axis for axis, size in enumerate((1, *shape)) if size < x.shape[axis]]
    return (x.sum(axes) if axes else x).reshape(shape)
