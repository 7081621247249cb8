"""The tiles of selection in which each token gathers its own keys (DeepSeek, arXiv:2512.02556).

A work tile is some heads of one token that share a KV head. Its blocks are runs of *slots*: slot `s`
stands for key `s % block_size` of the block that entry `s // block_size` of the token's list names. Each
slot is checked, so lists need no order. A key that the token does not see is never read.
"""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import greatest, is_single, least
from jaxflash._base.indices import Index, ceil_divide, divide, unravel
from jaxflash._core.block_range import BlockRange
from jaxflash._core.seqlens import FAR, Rows, Sequence, broadcast_index, read_sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._core.split_kv import share
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.launch import usable_sms
from jaxflash._kernels.mosaic.split_kv.packed_gqa import GroupScheduler
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile

_LEAST_SLOTS = 128  # Of a split.
LOOKS = 4  # How many entries each lane reads at once, in search of a list's last.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenScheduler(GroupScheduler):
    """Its table is `Extras.selected`. A tile's sequence has one query, and only the keys that it sees."""

    splits: int

    @staticmethod
    def of(
        spec: Spec, q: jax.Array, k: jax.Array, extras: Extras, tile_rows: int = 64, block_rows: int = 64
    ) -> "TokenScheduler":
        """A paged call that leaves SMs idle cuts each list into as many splits as fill them."""
        assert spec.block_size is not None
        (batch, q_rows, heads, _), (_, kv_rows, kv_heads, _) = q.shape, k.shape
        tiles, num_sms = batch * q_rows * kv_heads * pl.cdiv(heads // kv_heads, tile_rows), usable_sms(spec)
        splits = spec.num_splits or 1
        if spec.paging is not None:
            kv_rows = least(extras.page_table.shape[-1] * spec.paging.page_size, FAR)
            if not (spec.num_splits or spec.batch_invariant):
                most = extras.selected.shape[-1] * spec.block_size // _LEAST_SLOTS
                splits = greatest(least(num_sms // tiles, most), 1)
        return TokenScheduler(
            *(
                spec,
                extras._replace(selected=None),
                batch,
                q_rows,
                kv_rows,
                "q",
                tile_rows,
                block_rows,
                kv_heads,
                1,
            ),
            grid=least(tiles * splits, num_sms),
            group=heads // kv_heads,
            splits=splits,
        )

    @property
    def uneven(self) -> bool:
        return False

    @property
    def count(self) -> int:
        return self.batch * self.q_rows * self.head_groups * self.splits * pl.cdiv(self.group, self.tile_rows)

    @property
    def partial_rows(self) -> int:
        """The same kernel serves a call that takes one split, which needs no room for it."""
        rows = self.splits * self.batch * self.q_rows * self.heads
        return 0 if is_single(self.splits) else least(self.splits - 1, 1) * (rows - 1) + 1

    def locate(self, work_index: Index) -> list[Index]:
        """A work index's batch entry, token, KV head, split, and run of heads in the group."""
        shape = self.q_rows, self.head_groups, self.splits, pl.cdiv(self.group, self.tile_rows)
        batch, within = divide(work_index, functools.reduce(operator.mul, shape))
        return [batch, *unravel(within, shape)]

    def tile(self, table: Any, work_index: Index) -> WorkTile:
        entry, token, kv_head, split, run = self.locate(work_index)
        batch = jnp.minimum(entry, self.batch - 1)
        sequence = self._sequence_of(batch, token)
        slots = self._length(list_of(table, batch, token, kv_head), sequence.kv) * self.spec.block_size
        begin, end = share(ceil_divide(slots, self.block_rows), split, self.splits)
        sequence = sequence._replace(
            kv=sequence.kv._replace(stop=jnp.where(begin < end, sequence.kv.stop, 0))
        )
        block_range = BlockRange(self.block_rows * begin, jnp.maximum(end - begin, 1), 0, 0)
        top = self.tile_rows * run
        rows = jnp.minimum(self.group - top, self.tile_rows)
        partial = jnp.where(
            self.splits > 1, ((split * self.batch + batch) * self.q_rows + token) * self.heads, -1
        )
        owned, existing = jnp.where(entry < self.batch, rows, -1), rows * sequence.q.stop
        return WorkTile(batch, kv_head, top, owned, existing, sequence, block_range, split, partial)

    def _sequence_of(self, batch: Index, token: Index) -> Sequence:
        extras, paging, index = self.extras, self.spec.paging, 0
        if paging is not None and paging.q_len is not None:
            index = divide(token, paging.q_len)[0]
        elif extras.packed:
            index = ptx.last_at_most(
                extras.cu_seqlens_q.at[broadcast_index(extras.cu_seqlens_q, batch)], token
            )
        sequence = read_sequence(self.spec, extras, batch, index, self.q_rows, self.kv_rows)
        query = token - sequence.q.first
        exists, (begin, end) = (query >= 0) & (query < sequence.q.stop), sequence.keys_seen(query)
        keys = sequence.kv._replace(start=begin, stop=jnp.where(exists, jnp.maximum(end, 0), 0))
        return sequence._replace(q=Rows(token, 1, 0, exists.astype(jnp.int32)), kv=keys)

    def reaches(self, block: Index, keys: Rows) -> jax.Array:
        """Whether an entry names a block that begins before the end of the keys."""
        return (block >= 0) & (block < ceil_divide(keys.stop, self.spec.block_size))

    def entry_at(self, table: Any, tile: WorkTile, slot: Index) -> Index:
        """Starts to look up the entry of a slot."""
        chosen = list_of(table, tile.batch, tile.sequence.q.first, tile.head_group)
        place = divide(slot, self.spec.block_size)[0]
        return ptx.look_up(chosen, place, place < chosen.shape[0])

    def key_at(self, tile: WorkTile, slot: Index, block: Index) -> tuple[Index, jax.Array]:
        """The key of a slot, given its entry, and whether the token sees that."""
        size, keys = self.spec.block_size, tile.sequence.kv
        key = block * size + divide(slot, size)[1]
        return key, self.reaches(block, keys) & (keys.start <= key) & (key < keys.stop)

    def _length(self, chosen: Any, keys: Rows) -> Index:
        """Up to the last entry that `reaches`. An early token's list is mostly filling."""
        lane = ptx.own_lane()

        def look(carry: tuple[Index, Index]) -> tuple[Index, Index]:
            places = [carry[0] - 1 - 32 * i - lane for i in range(LOOKS)]
            blocks = [ptx.look_up(chosen, place, place >= 0) for place in places]
            ends = [jnp.where(self.reaches(x, keys), -1 - i, 0) for x, i in zip(blocks, places, strict=True)]
            return carry[0] - 32 * LOOKS, -ptx.least_of_lanes(functools.reduce(jnp.minimum, ends))

        start = jnp.where(keys.stop > 0, chosen.shape[0], 0), jnp.int32(0)
        return lax.while_loop(lambda c: (c[0] > 0) & (c[1] == 0), look, start)[1]


def list_of(selected: Any, batch: Index, token: Index, kv_head: Index) -> Any:
    return selected.at[broadcast_index(selected, batch, token, kv_head)]
