"""The tile scheduler: which work tile a CTA takes next.

A work tile is some rows of one sequence in one head group, that is, one head or a few that go together. Tiles
are numbered by a work index, which the producer turns into a tile by arithmetic on the lengths. If tiles
differ in cost, persistent CTAs draw indices from an atomic counter, and else they stride by the grid. Or each
work index has a CTA of its own, and the GPU hands those out.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import Ramp, is_fixed, is_single, least
from jaxflash._base.indices import Flag, Index, ceil_divide, divide
from jaxflash._core.block_lists import BlockLists, first_tile, list_blocks
from jaxflash._core.block_range import Band, BlockRange, SubRange
from jaxflash._core.seqlens import Rows, Sequence, owned_rows, read_sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.mosaic import block_lists_kernel, ptx, tuning
from jaxflash._kernels.mosaic.launch import launcher, usable_sms
from jaxflash._score_ir.graph import KV, Node, Q
from jaxflash._score_ir.on_tiles import Part

_LATE_WAVES = 2  # So many waves of tiles are reordered, so that a call ends on cheap ones.
_LATE_LISTED_WAVES = 8  # The same with block lists, where any tile may be a costly one.
_BAND = 8  # Those go in bands of an eighth of a sequence's tiles, and of at most eight.


class WorkTile(NamedTuple):
    """Rows `top` onwards of a sequence. It writes `owned` rows, and the first `existing` are no padding.

    In split-KV it has its `split`, and the first `partial` row of that split's results, or -1 for final ones.
    A tile of keys has them in `LastWave`.
    """

    batch: Index
    head_group: Index
    top: Index
    owned: Index
    existing: Index
    sequence: Sequence
    range: BlockRange
    split: Index = None
    partial: Index = None


class NextWork(NamedTuple):
    """How a CTA gets its next work index: from the `counter` if there is one, and else it is `following`.

    Of several warps, only the one that `leads` draws.
    """

    counter: Any
    following: Index
    leads: Flag = True

    def during[T](self, steps: Index, body: Callable[[Index, T], T], state: T) -> tuple[Index, T]:
        """Runs a tile's loop of at least one step, and draws the next index as the last step begins.

        That is late, so that the next tile goes to the CTA that is free first, yet early enough to
        hide the atomic's latency.
        """
        if self.counter is None:
            return self.following, lax.fori_loop(0, steps, body, state)

        def step(i: Index, carry: tuple[Index, T]) -> tuple[Index, T]:
            return ptx.claim(self.counter, carry[0], (i == steps - 1) & self.leads), body(i, carry[1])

        return lax.fori_loop(0, steps, step, (self.following, state))


class _Cursor(NamedTuple):
    """A packed sequence, which has the work indices `first <= i < end`."""

    batch: Index
    index: Index
    first: Index
    end: Index


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TileScheduler:
    """The work tiles of a call.

    Attributes:
        side: whether tiles are made of queries or of keys.
        tile_rows, block_rows: the height of a tile, and of a block of the other side.
        groups_per_kv: how many adjacent head groups read the same blocks, and so should run together.
        grid: how many CTAs run at once.
        lists: with any mask or with segment ids, the blocks that each tile meets.
        cut: how many tiles go in splits. See `LastWave`.
        draws_first: whether a CTA draws its first work index too, from a counter that starts at 0.
    """

    meets_padding: ClassVar[bool] = False  # Whether a block of keys may begin before `kv_starts`.
    overlaps: ClassVar[bool] = False  # As in `Launch`. It pays where the kernels take microseconds.
    spec: Spec
    extras: Extras
    batch: int
    q_rows: int
    kv_rows: int
    side: Literal["q", "kv"]
    tile_rows: int
    block_rows: int
    head_groups: int
    groups_per_kv: int
    grid: int = 1
    lists: BlockLists | None = None
    cut: int = 0
    draws_first: bool = False

    def planned(self, grid: int | None = None) -> Self:
        """This scheduler with its block lists if it needs any, and by default with a persistent grid."""
        return dataclasses.replace(self, grid=self._ctas() if grid is None else grid, lists=self._listed())

    def _ctas(self) -> int:
        """At most one CTA an SM. Equal tiles take no more CTAs than fill every wave."""
        tiles = self.tiles_each + (self.extras.sequences + 1 if self.extras.packed else 0)
        most, num_sms = self.batch * self.head_groups * tiles, usable_sms(self.spec)
        return least(most, num_sms) if self.uneven else pl.cdiv(most, pl.cdiv(most, num_sms))

    def _listed(self, group: int = 1) -> BlockLists | None:
        if not self.extras.sparse:
            return None
        rows, sizes = (self.q_rows, self.kv_rows), (self.tile_rows, self.block_rows)
        sizes = sizes if self.side == "q" else (self.block_rows, self.tile_rows)
        if not launcher.get().has_xla:
            return block_lists_kernel.list_blocks(
                self.spec, self.extras, rows, sizes, self.side, self.head_groups, group
            )
        return list_blocks(self.spec, self.extras, rows, sizes, self.side, self.head_groups, True, group)

    @property
    def _rows(self) -> Index:
        return self.q_rows if self.side == "q" else self.kv_rows

    @property
    def tiles_each(self) -> Index:
        """How many tiles a head group has in one entry of a dense batch."""
        return self._tiles_in(self._rows)

    @property
    def parts(self) -> int:
        """In how many parts every tile of keys stores its gradients."""
        return 1

    @property
    def late_tiles(self) -> int:
        """So many of the last tiles, rounded up to whole teams, are reordered. See `_order`."""
        waves = _LATE_LISTED_WAVES if self.extras.sparse else _LATE_WAVES
        return waves * self.grid if self.uneven else 0

    @property
    def blank(self) -> WorkTile:
        """A tile that owns nothing."""
        spec, extras = self.spec, self.extras
        low = spec.window_left is not None or extras.window_left is not None
        high = spec.causal or spec.window_right is not None or extras.window_right is not None
        nothing = Rows(0, 0, 0, 0)
        sequence = Sequence(nothing, nothing, 0 if low else None, 0 if high else None)
        return WorkTile(0, 0, 0, 0, 0, sequence, BlockRange(0, 0, 0, 0))

    def ragged(self, side: str) -> bool:
        """Whether a sequence's rows may end before the array's do."""
        return self.extras.packed or getattr(self.extras, f"{side}_lengths") is not None

    def token(self, tile: WorkTile, side: Literal["q", "kv"], row: Index) -> Index:
        """Where a row of the tile's sequence lies, in an array whose batch and rows are one axis."""
        return tile.batch * getattr(self, f"{side}_rows") + getattr(tile.sequence, side).first + row

    def block_row(self, tile: WorkTile, block: Index) -> Index:
        """The first row of one of the blocks that a tile meets."""
        if self.lists is None:
            return tile.range.origin + block * self.block_rows
        return self.lists.row(tile.batch, tile.head_group, tile.range.origin, block)

    def constant_in(self, block: Index) -> dict[Node, Part]:
        """The mask function's nodes, such as `kv / 128`, that are the same for all rows of a listed block.

        What they index is then read once, and not for each score. The offset must be compiled in as 0.
        """
        function, offset = self.spec.mask_function, self.extras.q_offset
        is_zero = isinstance(offset, Ramp) and all(
            is_fixed(x) and x == 0 for x in (offset.first, offset.step)
        )
        if function is None or not is_zero or self.extras.kv_starts is not None:
            return {}
        quotients = (
            x for x in function.nodes() if x.op == "div" and x.inputs[0] is (KV if self.side == "q" else Q)
        )
        divisors = {x: int(x.inputs[1].value or 0) for x in quotients}
        return {
            x: Part(divide(block, n)[0]) for x, n in divisors.items() if n > 0 and not n % self.block_rows
        }

    @property
    def keys_aligned(self) -> bool:
        """Whether keys are cut at multiples of the tile's or the block's size."""
        from_window = self.side == "q" and self.blank.sequence.low is not None and not self.extras.sparse
        return self.extras.kv_starts is None and not from_window

    @property
    def uneven(self) -> bool:
        """Whether tiles differ in cost, so that CTAs draw them from a counter."""
        band = self.blank.sequence
        limited = any(x is not None for x in (band.low, band.high, self.extras.kv_starts))
        return self.ragged("q") or self.ragged("kv") or limited or self.extras.sparse

    def each_tile[T](
        self, counter: Any, visit: Callable[[WorkTile, NextWork, T], tuple[Index, T]], state: T
    ) -> T:
        """Runs `next_index, state = visit(tile, next_work, state)` for each tile that falls to this CTA."""

        def step(carry: tuple[Index, _Cursor, T]) -> tuple[Index, _Cursor, T]:
            work_index, cursor, state = carry
            next_work = NextWork(counter, work_index + self.grid)
            work_index, state = visit(self._tile(work_index, cursor), next_work, state)
            work_index = ptx.uniform(work_index)
            return work_index, self._seek(work_index, cursor), state

        work_index = lax.axis_index("cta")
        if self.draws_first:
            work_index = ptx.uniform(ptx.claim(counter, jnp.int32(0), jnp.bool_(True)))
        start = _Cursor(*map(jnp.int32, (0, -2, 0, 0 if self.extras.packed else self.count)))
        carry = work_index, self._seek(work_index, start), state
        return lax.while_loop(lambda c: c[0] < c[1].end, step, carry)[2]

    @property
    def count(self) -> int:
        """How many work indices a dense call has, and how many CTAs `own_tile` takes."""
        if not self.extras.packed:
            return self.batch * self.head_groups * self.tiles_each
        slots = self._rows // self.tile_rows + (self.extras.sequences + 2) * (1 + self._has_spare_tile)
        return self.batch * self.head_groups * slots

    def own_tile(self, visit: Callable[[WorkTile], None]) -> None:
        """Runs `visit` on the tile whose work index is this CTA's number.

        Packed sequences get room by `first_tile`, so that a binary search finds one. Some CTAs are then idle.
        """
        work_index = jnp.int32(lax.axis_index("cta"))
        if not self.extras.packed:
            return visit(self._tile(work_index, _Cursor(0, 0, 0, 0)))
        batch, work_index = divide(work_index, divide(self.count, self.batch)[0])
        offsets = self.extras.cu_seqlens_q if self.side == "q" else self.extras.cu_seqlens_k

        def cursor_at(index: Index) -> _Cursor:
            first_row, rows = owned_rows(offsets, batch, index, self._rows)
            first = self.head_groups * first_tile(first_row, index + 1, self.tile_rows, self._has_spare_tile)
            return _Cursor(batch, index, first, first + self.head_groups * self._tiles_in(rows))

        def halve(ends: tuple[Index, Index]) -> tuple[Index, Index]:
            middle = ends[1] - ((ends[1] - ends[0]) >> 1)
            is_before = work_index < cursor_at(middle).first
            return jnp.where(is_before, ends[0], middle), jnp.where(is_before, middle - 1, ends[1])

        ends = jnp.int32(-1), jnp.int32(self.extras.sequences)
        cursor = cursor_at(lax.while_loop(lambda x: x[0] < x[1], halve, ends)[0])
        pl.when(work_index < cursor.end)(lambda: visit(self._tile(work_index, cursor)))

    @property
    def _has_spare_tile(self) -> bool:
        """Tiles of keys are counted from `kv_starts`, which can cut one in two."""
        return self.side == "kv" and self.extras.kv_starts is not None

    def _tiles_in(self, rows: Index) -> Index:
        whole = pl.cdiv(rows, self.tile_rows) if isinstance(rows, int) else ceil_divide(rows, self.tile_rows)
        return whole + int(self._has_spare_tile)

    def _seek(self, work_index: Index, cursor: _Cursor) -> _Cursor:
        """Moves on to the sequence of a work index. Indices only rise, so each offset is read once."""
        if not self.extras.packed:
            return cursor
        spare = self.extras.sequences
        offsets = self.extras.cu_seqlens_q if self.side == "q" else self.extras.cu_seqlens_k

        def behind(c: _Cursor) -> jax.Array:
            return (work_index >= c.end) & ((c.index < spare) | (c.batch < self.batch - 1))

        def following(c: _Cursor) -> _Cursor:
            wraps = c.index == spare
            batch, index = jnp.where(wraps, c.batch + 1, c.batch), jnp.where(wraps, -1, c.index + 1)
            count = self.head_groups * self._tiles_in(owned_rows(offsets, batch, index, self._rows)[1])
            return _Cursor(batch, index, c.end, c.end + count)

        return lax.while_loop(behind, following, cursor)

    def _order(self, work_index: Index, head_groups: Index, tiles: Index) -> tuple[Index, Index]:
        """The head group of a work index, and the tile's rank within it. Rank 0 is the costliest.

        Teams of head groups go one after another, so that CTAs which read the same rows meet them in the L2
        cache. The last few go side by side, a band of ranks at a time, which leaves the cheap tiles for the
        end. The work indices of 3 teams of one with 4 tiles each, if two are late and a band is 2 ranks:

            rank     0  1  2  3
            team 0   0  1  2  3
            team 1   4  5  8  9
            team 2   6  7 10 11
        """
        size = self._team_size(head_groups)
        teams = divide(head_groups, size)[0]
        work_index, member = divide(work_index, size)
        team, rank = divide(work_index, tiles)
        if self.uneven:
            late = jnp.minimum(ceil_divide(self.late_tiles, tiles * size), teams)
            early, band = teams - late, jnp.minimum(ceil_divide(tiles, _BAND), _BAND)
            bands, within = divide(work_index - early * tiles, late * band)
            side, row = divide(within, jnp.minimum(band, tiles - bands * band))
            is_early = team < early
            team = jnp.where(is_early, team, early + side)
            rank = jnp.where(is_early, rank, bands * band + row)
        return team * size + member, rank

    def _team_size(self, head_groups: Index) -> Index:
        """How many adjacent head groups form a team, whose tiles of one rank have adjacent work indices.

        They read the same keys, or the same part of a bias, and add to the same part of its gradient.
        """
        bias = self.extras.bias
        if bias is None or any(map(is_single, bias.data.shape[2:])):
            return self.groups_per_kv
        is_shared = (bias.data.shape[0] < self.batch) | (bias.data.shape[1] < self.head_groups)
        kv_groups = divide(head_groups, self.groups_per_kv)[0]
        sharers = jnp.minimum(kv_groups & -kv_groups, tuning.BIAS_SHARERS)  # It must divide `kv_groups`.
        return self.groups_per_kv * jnp.where(is_shared, sharers, 1)

    def _batch_and_head_group(self, head_group: Index) -> tuple[Index, Index]:
        """Batch entries that share a bias run together, to meet it in the L2 cache."""
        apart = divide(head_group, self.head_groups)
        if self.extras.bias is None:
            return apart
        kv_group, member = divide(head_group, self.groups_per_kv)
        kv_group, batch = divide(kv_group, self.batch)
        shared = self.extras.bias.data.shape[0] == 1
        batch = jnp.where(shared, batch, apart[0])
        return batch, jnp.where(shared, kv_group * self.groups_per_kv + member, apart[1])

    def _tile(self, work_index: Index, cursor: _Cursor) -> WorkTile:
        if self.extras.packed:
            batch, index = cursor.batch, cursor.index
            tiles = divide(cursor.end - cursor.first, self.head_groups)[0]
            head_group, rank = self._order(work_index - cursor.first, self.head_groups, tiles)
        else:
            index, tiles = 0, self.tiles_each
            head_group, rank = self._order(work_index, self.batch * self.head_groups, tiles)
            batch, head_group = self._batch_and_head_group(head_group)
        sequence = read_sequence(self.spec, self.extras, batch, index, self.q_rows, self.kv_rows)
        rows: Rows = getattr(sequence, self.side)
        # Under a causal mask the costly tiles are the last queries and the first keys.
        place = tiles - 1 - rank if self.side == "q" else rank - ceil_divide(rows.start, self.tile_rows)
        top = rows.start + place * self.tile_rows
        top, end = jnp.maximum(top, 0), jnp.minimum(top + self.tile_rows, rows.count)
        existing = jnp.where(top < rows.start, 0, jnp.clip(rows.stop - top, 0, self.tile_rows))
        if self.lists is None:
            block_range = self.block_range(sequence, top, existing)
        else:
            number = self._first_list(sequence, rows.first) + (place if self.side == "q" else rank)
            blocks, masked = self.lists.tally(batch, head_group, number, existing > 0)
            block_range = BlockRange(number, jnp.maximum(blocks, 1), jnp.where(blocks > 0, masked, 1), 0)
        return WorkTile(batch, head_group, top, jnp.maximum(end - top, 0), existing, sequence, block_range)

    def _first_list(self, sequence: Sequence, first_row: Index) -> Index:
        spare = self._has_spare_tile
        return first_tile(first_row, sequence.number, self.tile_rows, spare) if self.extras.packed else 0

    def block_range(self, sequence: Sequence, top: Index, existing: Index) -> BlockRange:
        """The blocks that a tile meets, in a call without block lists."""
        return Band(sequence, self.side, self.block_rows).block_range(top, existing, self.tile_rows)

    def sub_range(self, tile: WorkTile, skip: Index, rows: int = 64) -> SubRange:
        """The blocks that some `rows` meet, which begin `skip` rows into the tile."""
        if self.lists is not None:
            blocks = ptx.uniform(tile.range.blocks)
            return SubRange(jnp.int32(0), blocks, ptx.uniform(tile.range.masked_blocks), blocks)
        existing = jnp.clip(tile.existing - skip, 0, rows)
        band = Band(tile.sequence, self.side, self.block_rows)
        return SubRange(*map(ptx.uniform, band.sub_range(tile.range.origin, tile.top + skip, existing, rows)))
