"""The split-KV tile scheduler. A first kernel cuts each sequence's keys, and tabulates its work indices."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, ceil_divide, divide
from jaxflash._core.block_range import BlockRange
from jaxflash._core.seqlens import Sequence
from jaxflash._core.split_kv import Splitting, narrowed, share
from jaxflash._kernels.mosaic import ptx, tuning
from jaxflash._kernels.mosaic.launch import Launch
from jaxflash._kernels.mosaic.split_kv.packed_gqa import GroupScheduler
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile

NUMBERING = "jaxflash_split_plan"  # That first kernel. It reads lengths, offsets and a plan's splits alone.
_TOGETHER = 4


class Entry(NamedTuple):
    """A sequence's row of the plan: its first work index, patch to combine and partial row, and its splits.

    One more row follows the last sequence's.
    """

    work_index: Index
    patch: Index
    partial: Index
    splits: Index

    @staticmethod
    def find(table: Any, field: str, value: Index) -> tuple[Index, "Entry"]:
        """The number of the sequence that a work index or a patch belongs to, and its entry."""
        number = ptx.last_at_most(table.at[:, Entry._fields.index(field)], value)
        return number, Entry.read(table, number)

    @staticmethod
    def read(table: Any, number: Index) -> "Entry":
        return Entry(*(table[number, i] for i in range(len(Entry._fields))))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitScheduler(GroupScheduler):
    """CTAs draw the splits' tiles from a counter.

    Attributes:
        tall: whether a sequence may have more rows than one consumer takes.
    """

    overlaps: ClassVar[bool] = True
    v_dim: int
    tall: bool
    most_splits: int
    partial_rows: int

    @classmethod
    def of(cls, splitting: Splitting, tile_rows: int, block_rows: int, v_dim: int) -> Self:
        scheduler = cls(
            *(splitting.spec, splitting.extras, splitting.batch, splitting.q_rows, splitting.kv_rows),
            side="q",
            tile_rows=tile_rows,
            block_rows=block_rows,
            head_groups=splitting.kv_heads,
            groups_per_kv=1,
            grid=splitting.num_sms,
            group=splitting.group,
            v_dim=v_dim,
            tall=splitting.most_rows > min(tile_rows, 64),
            most_splits=splitting.most_splits,
            partial_rows=splitting.partial_rows,
        )
        return dataclasses.replace(scheduler, lists=scheduler._listed(splitting.group))

    @property
    def splitting(self) -> Splitting:
        sizes = self.batch, self.q_rows, self.heads, self.kv_rows, self.head_groups
        return Splitting(self.spec, self.extras, *sizes, self.grid, self.most_splits, self.partial_rows)

    @property
    def uneven(self) -> bool:
        return True

    @property
    def patch_shapes(self) -> list[tuning.PatchShape]:
        return tuning.patch_shapes(self.v_dim, self.most_splits)

    def tabulate(self, after: Any = ()) -> tuple[jax.Array, jax.Array]:
        """The plan, `[sequences + 1, 4]` of `Entry`, and the scheduler's counter. See `Launch.after`."""
        shapes = (self.splitting.count + 1, len(Entry._fields)), (1,)
        writes = [jax.ShapeDtypeStruct(shape, jnp.int32) for shape in shapes]
        return Launch(NUMBERING, type(self)._fill, self, writes, after=after, overlaps=True).run()[1]

    def _sequences_of_round(self, i: Index) -> tuple[Index, Index, Sequence]:
        """The number, the batch entry and the `Sequence` of each lane. Past the last come empty ones."""
        splitting, (lane, width) = self.splitting, ptx.lanes()
        number = jnp.minimum(i * width + lane, splitting.count)
        batch, sequence = splitting.sequence(jnp.minimum(number, splitting.count - 1))
        rows = jax.tree.map(lambda x: jnp.where(number < splitting.count, x, 0), sequence.q)
        return number, batch, sequence._replace(q=rows)

    def _fill(self, _: Any, writes: Any) -> None:
        """The body of the planning kernel: one warp, whose lanes take a sequence each, in rounds of 32."""
        splitting, (table, counter) = self.splitting, writes
        rounds = pl.cdiv(splitting.count + 1, ptx.lanes()[1])
        read = self._sequences_of_round

        def fill(i: Index, before: tuple[Any, ...]) -> tuple[Any, ...]:
            number, batch, sequence = read(i)
            after: list[jax.Array] = []

            def running(x: jax.Array) -> jax.Array:
                (here, whole), start = ptx.running_sum(x), before[len(after)]
                after.append(start + whole)
                return start + here

            splits = splitting.splits(batch, sequence, total - running(splitting.work(sequence)), total)
            partial = running(splitting.partials(sequence, splits))
            splits = splitting.granted(sequence, splits, partial)
            work_index = running(splits * self.head_groups * self._tiles_of(sequence))
            ptx.store_record(
                table.at[number],
                Entry(work_index, running(self.patches_of(sequence, splits)), partial, splits),
            )
            return tuple(after)

        def weigh(i: Index, total: jax.Array) -> jax.Array:
            """Adds the work of several rounds, so that the loads of their lengths are in flight together."""
            return sum((splitting.work(read(i * _TOGETHER + j)[2]) for j in range(_TOGETHER)), total)

        total = jnp.float32(0)
        if splitting.weighs_work:
            in_turns = functools.partial(lax.fori_loop, 0, pl.cdiv(rounds, _TOGETHER), weigh, total)
            total = ptx.running_sum(lax.cond(rounds > 1, in_turns, lambda: splitting.work(read(0)[2])))[1]
        counter[0] = jnp.int32(self.grid)
        lax.fori_loop(0, rounds, fill, (jnp.float32(0), *(jnp.int32(0),) * 3))

    def block_row(self, tile: WorkTile, block: Index) -> Index:
        """The producer looks one block past the last."""
        return super().block_row(
            tile, block if self.lists is None else jnp.minimum(block, self.lists.rows.shape[3] - 1)
        )

    def patches_of(self, sequence: Sequence, splits: Index) -> jax.Array:
        """How many patches the combine kernel has of a sequence."""
        *others, across = (self.v_dim // x.width for x in self.patch_shapes)
        for shape, count in reversed([*zip(self.patch_shapes, others, strict=False)]):
            across = jnp.where(splits <= shape.splits, count, across)
        return jnp.where(splits > 1, ceil_divide(sequence.q.count * self.heads, 64) * across, 0)

    def _tiles_of(self, sequence: Sequence) -> Index:
        return ceil_divide(sequence.q.count * self.group, self.tile_rows)

    def tile(self, table: Any, work_index: Index) -> WorkTile:
        splitting, (number, entry) = self.splitting, Entry.find(table, "work_index", work_index)
        batch, sequence = splitting.sequence(jnp.minimum(number, splitting.count - 1))
        head_groups, top = entry.splits * self.head_groups, jnp.int32(0)
        head_group = work_index - entry.work_index
        if self.tall:
            tiles = jnp.maximum(self._tiles_of(sequence), 1)
            head_group, rank = self._order(head_group, head_groups, tiles)
            top = jnp.maximum(tiles - 1 - rank, 0) * self.tile_rows
        split, kv_head = divide(jnp.clip(head_group, 0, head_groups - 1), self.head_groups)
        owned, existing = (
            jnp.clip(x * self.group - top, 0, self.tile_rows) for x in (sequence.q.count, sequence.q.stop)
        )
        first, end = divide(top, self.group)[0], ceil_divide(top + existing, self.group)
        partial = jnp.where(entry.splits > 1, entry.partial + split * sequence.q.count * splitting.heads, -1)
        if self.lists is None:
            sequence = narrowed(sequence, first, end - 1, split, entry.splits, self.block_rows)
            block_range = self.block_range(sequence, first, jnp.where(existing > 0, end - first, 0))
        else:
            listed = (
                self._first_list(sequence, sequence.q.first * self.group) + divide(top, self.tile_rows)[0]
            )
            blocks, masked = self.lists.tally(batch, kv_head, listed, existing > 0)
            begin, end = share(blocks, split, entry.splits)
            sequence = sequence._replace(
                kv=sequence.kv._replace(stop=jnp.where(begin < end, sequence.kv.stop, 0))
            )
            masked_blocks = jnp.where(begin < end, jnp.clip(masked - begin, 0, end - begin), 1)
            block_range = BlockRange(listed, jnp.maximum(end - begin, 1), masked_blocks, -begin)
        owned = jnp.where(number < splitting.count, owned, -1)
        return WorkTile(batch, kv_head, top, owned, existing, sequence, block_range, split, partial)
