"""A split-KV scheduler that gives every SM one equal share of all keys, as Stream-K does (arXiv:2301.03598).

A wide head's partial results cost as much as two blocks of keys, so it needs the fewest splits that balance.
The sequences' blocks lie along one line, with a gap for each sequence's fixed costs, and the line is cut
into shares. A team of CTAs takes each, with one member for each tile of a sequence. They read the same keys
at the same time.

    sequences  |0 0 0 0 0 0 0 . .|1 . .|2 2 2 2 . .|
    teams      |0 0 0 0 0 0|1 1 1 1 1 1|2 2 2 2 2 2|

If all sequences are about as long, they are laid out at even distances, so that few of them are cut.
"""

import dataclasses
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import is_single, least
from jaxflash._base.indices import Index, ceil_divide, divide
from jaxflash._core.seqlens import Sequence
from jaxflash._core.split_kv import Splitting, keys_reached
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.mosaic.split_kv.scheduler import Entry, SplitScheduler
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile

_GAP = 2  # In blocks, like the next two.
_LEAST_SHARE = 4
_CUT = 4  # What it costs a team to write and to combine partial results.
_LARGEST_TEAM = 16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class ShareScheduler(SplitScheduler):
    """A work index is a sequence's number. An `Entry` has in its place where the sequence begins on the line.

    The `splits` of the table's last row are the length of a share.
    """

    @staticmethod
    def serves(splitting: Splitting) -> bool:
        """Whether the cuts are free to choose, and one batch entry's sequences have the same few tiles."""
        spec, is_listed = splitting.spec, splitting.extras.sparse
        if spec.paging is None or spec.paging.q_len is None or spec.num_splits or spec.batch_invariant:
            return False
        team = splitting.kv_heads * pl.cdiv(splitting.most_rows, 64)
        return (
            is_single(splitting.batch) and not is_listed and team <= least(_LARGEST_TEAM, splitting.num_sms)
        )

    @classmethod
    def of(cls, splitting: Splitting, tile_rows: int, block_rows: int, v_dim: int) -> Self:
        scheduler = super().of(splitting, tile_rows, block_rows, v_dim)
        teams, sequences = scheduler.grid // scheduler.team, splitting.extras.sequences
        most_splits = least(pl.cdiv(splitting.kv_rows, _LEAST_SHARE * block_rows) + 1, teams)
        return dataclasses.replace(
            scheduler,
            grid=teams * scheduler.team,
            tall=True,  # Any number of rows takes the same kernels.
            most_splits=most_splits,
            partial_rows=least(most_splits * sequences, 2 * teams) * splitting.most_rows * splitting.kv_heads,
        )

    @property
    def team(self) -> int:
        """How many CTAs a team has."""
        return self.head_groups * ((self.splitting.most_rows + 63) // 64)

    @property
    def uneven(self) -> bool:
        return False

    @property
    def stride(self) -> Index:
        return 1

    def _blocks(self, sequence: Sequence) -> jax.Array:
        """A sequence without keys still takes a step, and the runs of spare rows are empty."""
        blocks = jnp.maximum(ceil_divide(keys_reached(sequence), self.block_rows), 1)
        return jnp.where(sequence.q.count > 0, blocks, 0)

    def _fill(self, _: Any, writes: Any) -> None:
        splitting, teams, count = self.splitting, divide(self.grid, self.team)[0], self.extras.sequences
        rounds = pl.cdiv(splitting.count + 1, ptx.lanes()[1])

        def measure(i: Index, so_far: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            blocks = [self._blocks(self._sequences_of_round(4 * i + j)[2]) for j in range(4)]
            return sum(blocks, so_far[0]), functools.reduce(jnp.maximum, blocks, so_far[1])

        total, longest = lax.fori_loop(0, pl.cdiv(rounds, 4), measure, (jnp.int32(0), jnp.int32(0)))
        total, longest = ptx.over_lanes("add", total) + _GAP * count, ptx.over_lanes("max", longest)
        packed_share = jnp.maximum(ceil_divide(total, teams), _LEAST_SHARE)
        # At even distances, either each sequence has several teams, or each team has several sequences.
        teams_each, sequences_each = divide(teams, count)[0], ceil_divide(count, teams)
        part = jnp.maximum(ceil_divide(longest, jnp.maximum(teams_each, 1)), _LEAST_SHARE)
        distance = jnp.where(teams_each > 0, teams_each * part, longest + _GAP)
        even_share = jnp.where(teams_each > 0, part, sequences_each * distance)
        is_even = even_share <= packed_share + jnp.where(teams_each > 1, _GAP // 2, _CUT)
        share = jnp.where(is_even, even_share, packed_share)

        def fill(i: Index, before: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            number, _, sequence = self._sequences_of_round(i)
            blocks = self._blocks(sequence)
            start, line = ptx.running_sum(
                jnp.where(blocks > 0, jnp.where(is_even, distance, blocks + _GAP), 0)
            )
            start += before[0]
            splits = divide(start + jnp.maximum(blocks, 1) - 1, share)[0] - divide(start, share)[0] + 1
            patch, patches = ptx.running_sum(self.patches_of(sequence, splits))
            partial, partials = ptx.running_sum(splitting.partials(sequence, splits))
            splits = jnp.where(number < splitting.count, splits, share)
            ptx.store_record(
                writes[0].at[number], Entry(start, before[1] + patch, before[2] + partial, splits)
            )
            return before[0] + line, before[1] + patches, before[2] + partials

        lax.fori_loop(0, rounds, fill, (jnp.int32(0),) * 3)

    def _share(self, table: Any) -> tuple[Index, Index, Index]:
        """This CTA's team, its number in that, and the length of a share."""
        return *divide(lax.axis_index("cta"), self.team), Entry.read(table, self.splitting.count).splits

    def first_work(self, table: Any) -> Index:
        """A share that begins in a gap begins with the next sequence."""
        team, _, share = self._share(table)
        return ptx.last_at_most(table.at[:, 0], team * share + _GAP)

    def tile(self, table: Any, work_index: Index) -> WorkTile:
        splitting, (team, member, share) = self.splitting, self._share(table)
        number = jnp.minimum(work_index, splitting.count - 1)
        entry, (batch, sequence) = Entry.read(table, number), splitting.sequence(number)
        split, first_block = team - divide(entry.work_index, share)[0], team * share - entry.work_index
        begin = sequence.keys_seen(0)[0]
        start, stop = (
            begin + self.block_rows * jnp.clip(x, 0, self._blocks(sequence))
            for x in (first_block, first_block + share)
        )
        keys = sequence.kv._replace(start=start, stop=jnp.minimum(stop, sequence.kv.stop))
        rank, kv_head = divide(member, self.head_groups)
        top = rank * self.tile_rows
        rows = jnp.where(split < entry.splits, jnp.clip(splitting.most_rows - top, 0, self.tile_rows), 0)
        first, end = divide(top, self.group)[0], ceil_divide(top + rows, self.group)
        sequence = sequence._replace(kv=keys)
        block_range = self.block_range(sequence, first, jnp.where(rows > 0, end - first, 0))
        partial = jnp.where(entry.splits > 1, entry.partial + split * sequence.q.count * self.heads, -1)
        owned = jnp.where((sequence.q.count > 0) & (split >= 0), rows, -1)
        return WorkTile(batch, kv_head, top, owned, rows, sequence, block_range, split, partial)
