"""Which blocks of the other side a tile meets under lengths, `causal` and `window`, and which need a mask.

For a tile of queries with a window, where `m` is a masked block and `u` an unmasked one:

    origin
    | m | u | u | u | m |        blocks = 5, masked_blocks = 2, trailing = 1
      1   2   3   4   0          the order of the visits
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index, divide
from jaxflash._core.seqlens import Sequence


class BlockRange(NamedTuple):
    """The `blocks` of the other side that a tile meets, from row `origin` on.

    A tile that meets none still visits one, which lies past the sequence's end and so reads as zeros. Of the
    `masked_blocks`, `trailing` lie at the end, and the rest at the start. If there are any, every row that
    meets the range meets one of them, and so has a maximum once they are done.

    With block lists, `origin` is the tile's number in those, and that last promise does not hold. A
    negative `trailing` then skips the first blocks of the list.
    """

    origin: Index
    blocks: Index
    masked_blocks: Index
    trailing: Index

    def masked_first(self, visit: Index) -> Index:
        """A block's number, in an order that leaves the unmasked blocks for last."""
        return jnp.where(visit < self.trailing, self.blocks - 1 - visit, visit - self.trailing)


class SubRange(NamedTuple):
    """Of a tile's blocks, counted from its origin, those that some of its rows meet.

    They are `begin <= i < end`, and `clear_begin <= i < clear_end` need no mask.
    """

    begin: Index
    end: Index
    clear_begin: Index
    clear_end: Index

    def masks(self, block: Index) -> jax.Array:
        return (block < self.clear_begin) | (block >= self.clear_end)


class Band(NamedTuple):
    """What lengths, `causal` and `window` leave of the scores, as rows of one `side` see it."""

    sequence: Sequence
    side: Literal["q", "kv"]
    block_rows: int

    def block_range(self, top: Index, existing: Index, height: int) -> BlockRange:
        """The blocks that `height` rows from `top` on meet, if the first `existing` are no padding."""
        (origin, all_end), (all_begin, _) = (self._meets(row) for row in (top, top + existing - 1))
        sub_range = self.sub_range(origin, top, existing, height)
        interior, blocks = (
            jnp.maximum(sub_range.clear_end - sub_range.clear_begin, 0),
            jnp.maximum(sub_range.end, 1),
        )
        trailing = jnp.where(interior > 0, blocks - sub_range.clear_end, blocks)
        # The first or the last row may meet the interior and nothing else.
        first = (sub_range.clear_begin == 0) & (origin + sub_range.clear_end * self.block_rows == all_end)
        last = (trailing == 0) & (origin + sub_range.clear_begin * self.block_rows == all_begin)
        unmet = (interior > 0) & (interior < blocks) & (first | last)
        other = self.sequence.kv if self.side == "q" else self.sequence.q
        origin = jnp.where(sub_range.end > 0, origin, other.stop)
        return BlockRange(origin, blocks, blocks - interior + unmet.astype(jnp.int32), trailing)

    def sub_range(self, origin: Index, top: Index, existing: Index, height: int) -> SubRange:
        """The blocks that such rows meet, counted from the row `origin` of the other side."""
        (begin, all_end), (all_begin, end) = (self._meets(row) for row in (top, top + existing - 1))
        some = (existing > 0) & (begin < end)
        # A padded key must be masked in every block. A padded query only spoils its own row.
        clear = some if self.side == "q" else existing == height

        def block(row: Index, rounding: int = 0) -> Index:
            return divide(jnp.maximum(row - origin, 0) + rounding, self.block_rows)[0]

        up = self.block_rows - 1
        begin, end = jnp.where(some, block(begin), 0), jnp.where(some, block(end, up), 0)
        return SubRange(begin, end, block(all_begin, up), jnp.where(clear, block(all_end), 0))

    def _meets(self, row: Index) -> tuple[Index, Index]:
        return self.sequence.keys_seen(row) if self.side == "q" else self.sequence.queries_seeing(row)
