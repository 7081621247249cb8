"""Which tile a block of threads works on next, and which part of the other side that tile meets.

A tile is some rows of one sequence in one lane, that is, one head or a few that go together. Tiles
are numbered by tickets, and the producer warp turns a ticket into a tile by arithmetic on the lengths.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.extend
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash.kernels.hopper import ptx
from jaxflash.kernels.hopper.pipeline import COMPILER_PARAMS, PRODUCER, Slots, ceil_divide, divide
from jaxflash.sequences import Index, Rows, Sequence, owned_rows, read_sequence
from jaxflash.spec import Extras, Spec


class Span(NamedTuple):
    """The blocks of the other side that a tile meets, in the order of their visits.

    Edge blocks, which need a mask, come first: the `trailing` ones backwards from the last, then
    those at the start. The interior follows.
    """

    origin: Index
    blocks: Index
    edges: Index
    trailing: Index

    def first_row(self, visit: Index, size: int) -> Index:
        block = jnp.where(visit < self.trailing, self.blocks - 1 - visit, visit - self.trailing)
        return self.origin + block * size


class Tile(NamedTuple):
    """Rows `top` onwards of a sequence. It writes `owned` rows, and the first `existing` are no padding."""

    batch: Index
    lane: Index
    top: Index
    owned: Index
    existing: Index
    sequence: Sequence
    span: Span


class _Cursor(NamedTuple):
    """A packed sequence, and its tickets `first <= ticket < end`."""

    batch: Index
    index: Index
    first: Index
    end: Index


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The tiles of a call.

    Attributes:
        side: whether tiles are made of queries or of keys.
        tile_rows, block_rows: the height of a tile, and of a block of the other side.
        siblings: how many adjacent lanes read the same blocks, and so should run together.
        least_blocks: how many blocks a tile visits even if it meets none.
    """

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
    least_blocks: int
    force_dynamic: bool = False

    @property
    def blank(self) -> Tile:
        """A tile that owns nothing."""
        spec, extras = self.spec, self.extras
        low = spec.window_left is not None or extras.window_left is not None
        high = spec.causal or spec.window_right is not None or extras.window_right is not None
        nothing = Rows(0, 0, 0, 0)
        return Tile(0, 0, 0, 0, 0, Sequence(nothing, nothing, 0 if low else None, 0 if high else None), Span(0, 0, 0, 0))

    def slots(self, readers: int) -> Slots:
        """The ring in which the producer announces tiles. One that owns -1 rows means stop."""
        return Slots(4, (len(jax.tree.leaves(self.blank)),), jnp.int32, readers, PRODUCER)

    def ragged(self, side: str) -> bool:
        """Whether a sequence's rows may end before the array's do."""
        return self.extras.packed or getattr(self.extras, f"{side}_lengths") is not None

    @property
    def uneven(self) -> bool:
        """Whether tiles differ in cost. Blocks then take tickets from a counter, and else in strides."""
        band = self.blank.sequence
        limits = band.low, band.high, self.extras.kv_starts
        return self.force_dynamic or self.ragged("q") or self.ragged("kv") or any(x is not None for x in limits)

    @property
    def grid(self) -> int:
        """One block for each multiprocessor, or for each tile if those are fewer."""
        rows = self.q_rows if self.side == "q" else self.kv_rows
        most = self.batch * self.lanes * (self._tiles_in(rows) + (self.extras.sequences + 1) * self.extras.packed)
        return min(most, _multiprocessors())

    def each_tile[T](self, counter: Any, visit: Callable[[Tile, Callable[..., Any], Any, T], tuple[Any, T]], state: T) -> T:
        """Runs `ticket, state = visit(tile, claim, ticket, state)` for each tile that falls to this block.

        `visit` calls `ticket = claim(ticket, now)` with `now` true exactly once: late, so that the next
        tile goes to the block that is free first, yet early enough to hide the wait for the answer.
        """

        def claim(ticket: Index, now: Any) -> Index:
            return ptx.claim(counter, ticket, now) if self.uneven else jnp.where(now, ticket + self.grid, ticket)

        def step(carry: tuple[Index, _Cursor, T]) -> tuple[Index, _Cursor, T]:
            ticket, cursor, state = carry
            ticket, state = visit(self._tile(ticket, cursor), claim, ticket, state)
            ticket = ptx.uniform(ticket)
            return ticket, self._seek(ticket, cursor), state

        ticket = lax.axis_index("block")
        dense_end = self.batch * self.lanes * self._tiles_in(self.q_rows if self.side == "q" else self.kv_rows)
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
        offsets, rows = (self.extras.cu_seqlens_q, self.q_rows) if self.side == "q" else (self.extras.cu_seqlens_k, self.kv_rows)

        def behind(c: _Cursor) -> jax.Array:
            return (ticket >= c.end) & ((c.index < spare) | (c.batch < self.batch - 1))

        def following(c: _Cursor) -> _Cursor:
            wraps = c.index == spare
            batch, index = jnp.where(wraps, c.batch + 1, c.batch), jnp.where(wraps, -1, c.index + 1)
            tickets = self.lanes * self._tiles_in(owned_rows(offsets, batch, index, rows)[1])
            return _Cursor(batch, index, c.end, c.end + tickets)

        return lax.while_loop(behind, following, cursor)

    def _order(self, ticket: Index, lanes: int, tiles: Index) -> tuple[Index, Index]:
        """The lane, and the tile's rank within it.

        Lanes go one after another, so that blocks which read the same rows meet them in the L2 cache.
        The last two waves' worth of lanes go rank by rank instead, which leaves the cheap tiles for
        the end.
        """
        families = lanes // self.siblings
        late = jnp.minimum(ceil_divide(2 * self.grid, tiles * self.siblings), families) if self.uneven else 0
        early_lanes = (families - late) * self.siblings
        is_late = ticket >= early_lanes * tiles
        family, within = divide(ticket, tiles * self.siblings)
        rank, lane = divide(
            jnp.where(is_late, ticket - early_lanes * tiles, within),
            jnp.where(is_late, late * self.siblings, self.siblings),
        )
        return lane + jnp.where(is_late, early_lanes, family * self.siblings), rank

    def _tile(self, ticket: Index, cursor: _Cursor) -> Tile:
        if self.extras.packed:
            batch, index, tiles = cursor.batch, cursor.index, divide(cursor.end - cursor.first, self.lanes)[0]
            lane, rank = self._order(ticket - cursor.first, self.lanes, tiles)
        else:
            index, tiles = 0, self._tiles_in(self.q_rows if self.side == "q" else self.kv_rows)
            lane, rank = self._order(ticket, self.batch * self.lanes, tiles)
            batch, lane = divide(lane, self.lanes)
        sequence = read_sequence(self.spec, self.extras, batch, index, self.q_rows, self.kv_rows)
        rows: Rows = getattr(sequence, self.side)
        # Under a causal mask the costly tiles are the last queries and the first keys.
        place = tiles - 1 - rank if self.side == "q" else rank - ceil_divide(rows.start, self.tile_rows)
        top = rows.start + place * self.tile_rows
        top, end = jnp.maximum(top, 0), jnp.minimum(top + self.tile_rows, rows.count)
        existing = jnp.where(top < rows.start, 0, jnp.clip(rows.stop - top, 0, self.tile_rows))
        return Tile(batch, lane, top, jnp.maximum(end - top, 0), existing, sequence, self._span(sequence, top, existing))

    def _span(self, sequence: Sequence, top: Index, existing: Index) -> Span:
        meets = sequence.keys_seen if self.side == "q" else sequence.queries_seeing
        (origin, all_end), (all_begin, end) = meets(top), meets(top + existing - 1)
        size = self.block_rows
        blocks = jnp.where(existing > 0, ceil_divide(jnp.maximum(end - origin, 0), size), 0)
        interior_begin = ceil_divide(jnp.maximum(all_begin - origin, 0), size)
        interior_end = divide(jnp.maximum(all_end - origin, 0), size)[0]
        # A padded key must be masked in every block. A padded query only spoils its own row.
        unmasked = existing > 0 if self.side == "q" else existing == self.tile_rows
        interior = jnp.where(unmasked, jnp.maximum(interior_end - interior_begin, 0), 0)
        blocks = jnp.maximum(blocks, self.least_blocks)
        return Span(origin, blocks, blocks - interior, jnp.where(interior > 0, blocks - interior_end, blocks))


def _multiprocessors() -> int:
    if ptx.is_interpreted():
        return 1  # The interpreter runs blocks one after another, and has no atomics.
    device = jax.sharding.get_abstract_mesh().abstract_device
    return (device and device.num_cores) or getattr(jax.extend.backend.get_default_device(), "core_count", 132)


def new_counter(schedule: Schedule, operand: jax.Array) -> jax.Array:
    """The first ticket that no block starts with.

    It takes an operand that it does not read, or XLA would make one counter for many calls and copy it.
    """

    def body(_: Any, counter: Any) -> None:
        counter[0] = jnp.int32(schedule.grid)

    out_type = jax.ShapeDtypeStruct((1,), jnp.int32)
    return plgpu.kernel(body, out_type=out_type, kernel_name="jaxflash_counter", compiler_params=COMPILER_PARAMS)(operand)
