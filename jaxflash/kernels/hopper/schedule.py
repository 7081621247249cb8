"""Which tile a block of threads works on next.

A tile is some rows of one sequence in one lane, that is, one head or a few that go together. Tiles
are numbered by tickets, and the producer warp turns a ticket into a tile by arithmetic on the lengths.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash.block_lists import BlockLists, first_tile, list_blocks
from jaxflash.indices import Index, ceil_divide, divide
from jaxflash.kernels.hopper import listing, ptx, tuning
from jaxflash.kernels.hopper.launching import launcher, multiprocessors
from jaxflash.kernels.hopper.spans import Band, Part, Span
from jaxflash.sequences import Rows, Sequence, owned_rows, read_sequence
from jaxflash.sizes import least
from jaxflash.spec import Extras, Spec


class Tile(NamedTuple):
    """Rows `top` onwards of a sequence. It writes `owned` rows, and the first `existing` are no padding.

    Where keys are split, it has its `split`, and its sequence's first `partial` row for that, or else -1.
    """

    batch: Index
    lane: Index
    top: Index
    owned: Index
    existing: Index
    sequence: Sequence
    span: Span
    split: Index = None
    partial: Index = None


class Claim(NamedTuple):
    """The way to a block's next ticket: from the counter if there is one, and else `following`.

    Of several warps, only the one that `leads` claims.
    """

    counter: Any
    following: Index
    leads: Any = True

    def during[T](self, steps: Index, body: Callable[[Index, T], T], state: T) -> tuple[Index, T]:
        """Runs a tile's loop of at least one step, and claims the ticket as the last step begins.

        That is late, so that the next tile goes to the block that is free first, yet early enough to
        hide the wait for the answer.
        """
        if self.counter is None:
            return self.following, lax.fori_loop(0, steps, body, state)

        def step(i: Index, carry: tuple[Index, T]) -> tuple[Index, T]:
            return ptx.claim(self.counter, carry[0], (i == steps - 1) & self.leads), body(i, carry[1])

        return lax.fori_loop(0, steps, step, (self.following, state))


class _Cursor(NamedTuple):
    """A packed sequence, and its tickets `first <= ticket < end`."""

    batch: Index
    index: Index
    first: Index
    end: Index


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Schedule:
    """The tiles of a call.

    Attributes:
        side: whether tiles are made of queries or of keys.
        tile_rows, block_rows: the height of a tile, and of a block of the other side.
        siblings: how many adjacent lanes read the same blocks, and so should run together.
        grid: how many blocks of threads share the tiles.
        lists: with any mask or with segment ids, the blocks that each tile meets.
    """

    meets_padding: ClassVar[bool] = False  # Whether a block of keys may begin before `kv_starts`.
    spec: Spec
    extras: Extras
    batch: int
    q_rows: int
    kv_rows: int
    side: Literal["q", "kv"]
    tile_rows: int
    block_rows: int
    lanes: int
    siblings: int
    grid: int = 1
    lists: BlockLists | None = None

    def planned(self) -> "Schedule":
        """With its grid, and its lists if it needs any."""
        return dataclasses.replace(self, grid=self._blocks_of_threads(), lists=self._listed())

    def _blocks_of_threads(self) -> int:
        """At most one a multiprocessor. Equal tiles take no more than fill every wave."""
        tiles = self._tiles_in(self._rows) + (self.extras.sequences + 1 if self.extras.packed else 0)
        most, processors = self.batch * self.lanes * tiles, multiprocessors(self.spec)
        return least(most, processors) if self.uneven else pl.cdiv(most, pl.cdiv(most, processors))

    def _listed(self, group: int = 1) -> BlockLists | None:
        if not self.extras.sparse:
            return None
        rows, sizes = (self.q_rows, self.kv_rows), (self.tile_rows, self.block_rows)
        sizes = sizes if self.side == "q" else (self.block_rows, self.tile_rows)
        if not launcher.get().has_xla:
            return listing.list_blocks(self.spec, self.extras, rows, sizes, self.side, self.lanes)
        return list_blocks(self.spec, self.extras, rows, sizes, self.side, self.lanes, True, group)

    @property
    def _rows(self) -> Index:
        return self.q_rows if self.side == "q" else self.kv_rows

    @property
    def blank(self) -> Tile:
        """A tile that owns nothing."""
        spec, extras = self.spec, self.extras
        low = spec.window_left is not None or extras.window_left is not None
        high = spec.causal or spec.window_right is not None or extras.window_right is not None
        nothing = Rows(0, 0, 0, 0)
        sequence = Sequence(nothing, nothing, 0 if low else None, 0 if high else None)
        return Tile(0, 0, 0, 0, 0, sequence, Span(0, 0, 0, 0))

    def ragged(self, side: str) -> bool:
        """Whether a sequence's rows may end before the array's do."""
        return self.extras.packed or getattr(self.extras, f"{side}_lengths") is not None

    def token(self, tile: Tile, side: Literal["q", "kv"], row: Index) -> Index:
        """Where a row of the tile's sequence lies, in an array whose batch and rows are one axis."""
        return tile.batch * getattr(self, f"{side}_rows") + getattr(tile.sequence, side).first + row

    def block_row(self, tile: Tile, block: Index) -> Index:
        """The first row of one of the blocks that a tile meets."""
        if self.lists is None:
            return tile.span.origin + block * self.block_rows
        return self.lists.row(tile.batch, tile.lane, tile.span.origin, block)

    @property
    def keys_aligned(self) -> bool:
        """Whether keys are cut at multiples of the tile's or the block's size."""
        from_window = self.side == "q" and self.blank.sequence.low is not None and not self.extras.sparse
        return self.extras.kv_starts is None and not from_window

    @property
    def uneven(self) -> bool:
        """Whether tiles differ in cost. Blocks then take tickets from a counter, and else in strides."""
        band = self.blank.sequence
        limited = any(x is not None for x in (band.low, band.high, self.extras.kv_starts))
        return self.ragged("q") or self.ragged("kv") or limited or self.extras.sparse

    def each_tile[T](self, counter: Any, visit: Callable[[Tile, Claim, T], tuple[Index, T]], state: T) -> T:
        """Runs `ticket, state = visit(tile, claim, state)` for each tile that falls to this block.

        `visit` returns the next ticket, which it has from `claim`.
        """

        def step(carry: tuple[Index, _Cursor, T]) -> tuple[Index, _Cursor, T]:
            ticket, cursor, state = carry
            claim = Claim(counter, ticket + self.grid)
            ticket, state = visit(self._tile(ticket, cursor), claim, state)
            ticket = ptx.uniform(ticket)
            return ticket, self._seek(ticket, cursor), state

        ticket = lax.axis_index("block")
        dense_end = self.batch * self.lanes * self._tiles_in(self._rows)
        start = _Cursor(*map(jnp.int32, (0, -2, 0, 0 if self.extras.packed else dense_end)))
        return lax.while_loop(lambda c: c[0] < c[1].end, step, (ticket, self._seek(ticket, start), state))[2]

    def _tiles_in(self, rows: Index) -> Index:
        """Tiles of keys are counted from `kv_starts`, which can cut one in two."""
        whole = pl.cdiv(rows, self.tile_rows) if isinstance(rows, int) else ceil_divide(rows, self.tile_rows)
        return whole + int(self.side == "kv" and self.extras.kv_starts is not None)

    def _seek(self, ticket: Index, cursor: _Cursor) -> _Cursor:
        """Moves on to the ticket's sequence. A block's tickets only rise, so it reads each offset once."""
        if not self.extras.packed:
            return cursor
        spare = self.extras.sequences
        offsets = self.extras.cu_seqlens_q if self.side == "q" else self.extras.cu_seqlens_k

        def behind(c: _Cursor) -> jax.Array:
            return (ticket >= c.end) & ((c.index < spare) | (c.batch < self.batch - 1))

        def following(c: _Cursor) -> _Cursor:
            wraps = c.index == spare
            batch, index = jnp.where(wraps, c.batch + 1, c.batch), jnp.where(wraps, -1, c.index + 1)
            tickets = self.lanes * self._tiles_in(owned_rows(offsets, batch, index, self._rows)[1])
            return _Cursor(batch, index, c.end, c.end + tickets)

        return lax.while_loop(behind, following, cursor)

    def _order(self, ticket: Index, lanes: Index, tiles: Index) -> tuple[Index, Index]:
        """The lane, and the tile's rank within it.

        Lanes go one after another, so that blocks which read the same rows meet them in the L2 cache.
        The last waves' worth of lanes go side by side instead, a band of ranks at a time, which
        leaves the cheap tiles for the end.
        """
        families, (ticket, sibling) = divide(lanes, self.siblings)[0], divide(ticket, self.siblings)
        family, rank = divide(ticket, tiles)
        if self.uneven:
            late = jnp.minimum(ceil_divide(tuning.LATE_WAVES * self.grid, tiles * self.siblings), families)
            early, band = families - late, jnp.minimum(ceil_divide(tiles, tuning.BAND), tuning.BAND)
            bands, within = divide(ticket - early * tiles, late * band)
            side, row = divide(within, jnp.minimum(band, tiles - bands * band))
            family, rank = (
                jnp.where(family < early, family, early + side),
                jnp.where(family < early, rank, bands * band + row),
            )
        return family * self.siblings + sibling, rank

    def _batch_and_lane(self, lane: Index) -> tuple[Index, Index]:
        """Batch entries that share a bias run together, to meet it in the L2 cache."""
        apart = divide(lane, self.lanes)
        if self.extras.bias is None:
            return apart
        family, sibling = divide(lane, self.siblings)
        family, batch = divide(family, self.batch)
        shared = self.extras.bias.data.shape[0] == 1
        return jnp.where(shared, batch, apart[0]), jnp.where(
            shared, family * self.siblings + sibling, apart[1]
        )

    def _tile(self, ticket: Index, cursor: _Cursor) -> Tile:
        if self.extras.packed:
            batch, index, tiles = cursor.batch, cursor.index, divide(cursor.end - cursor.first, self.lanes)[0]
            lane, rank = self._order(ticket - cursor.first, self.lanes, tiles)
        else:
            index, tiles = 0, self._tiles_in(self._rows)
            lane, rank = self._order(ticket, self.batch * self.lanes, tiles)
            batch, lane = self._batch_and_lane(lane)
        sequence = read_sequence(self.spec, self.extras, batch, index, self.q_rows, self.kv_rows)
        rows: Rows = getattr(sequence, self.side)
        # Under a causal mask the costly tiles are the last queries and the first keys.
        place = tiles - 1 - rank if self.side == "q" else rank - ceil_divide(rows.start, self.tile_rows)
        top = rows.start + place * self.tile_rows
        top, end = jnp.maximum(top, 0), jnp.minimum(top + self.tile_rows, rows.count)
        existing = jnp.where(top < rows.start, 0, jnp.clip(rows.stop - top, 0, self.tile_rows))
        if self.lists is None:
            span = self.span(sequence, top, existing)
        else:
            number = self._first_list(sequence, rows.first) + (place if self.side == "q" else rank)
            blocks, masked = self.lists.tally(batch, lane, number, existing > 0)
            span = Span(number, jnp.maximum(blocks, 1), jnp.where(blocks > 0, masked, 1), 0)
        return Tile(batch, lane, top, jnp.maximum(end - top, 0), existing, sequence, span)

    def _first_list(self, sequence: Sequence, first_row: Index) -> Index:
        spare = self.side == "kv" and self.extras.kv_starts is not None
        return first_tile(first_row, sequence.number, self.tile_rows, spare) if self.extras.packed else 0

    def span(self, sequence: Sequence, top: Index, existing: Index) -> Span:
        """That of a tile without block lists."""
        return Band(sequence, self.side, self.block_rows).span(top, existing, self.tile_rows)

    def part(self, tile: Tile, skip: Index) -> Part:
        """What a consumer has to do, whose 64 rows begin `skip` rows into the tile."""
        if self.lists is not None:
            blocks = ptx.uniform(tile.span.blocks)
            return Part(jnp.int32(0), blocks, ptx.uniform(tile.span.edges), blocks)
        existing = jnp.clip(tile.existing - skip, 0, 64)
        band = Band(tile.sequence, self.side, self.block_rows)
        return Part(*map(ptx.uniform, band.part(tile.span.origin, tile.top + skip, existing, 64)))
