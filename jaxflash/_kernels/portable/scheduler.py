"""Tile scheduling: which work tile a CTA holds, and which blocks of the other side it walks over.

The held side is the queries in the forward and dQ, and the keys in dKV. The other side streams past it.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Readable, ceil_divide
from jaxflash._core.block_lists import BlockLists, first_tile, list_blocks
from jaxflash._core.padding import keys_exist, tables_pad_keys
from jaxflash._core.scores import Scorer, Scores, allowed
from jaxflash._core.seqlens import Sequence, owned_rows, read_sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.portable import tuning
from jaxflash._kernels.portable.memory import Block, Tensor
from jaxflash._kernels.portable.tuning import Tiles

type _Loop = tuple[Index, Index, Callable[[Index], Index], bool]  # Its range, each block's row, and `whole`.


def _floor(rows: Index, size: int) -> jax.Array:
    """`rows // size`, or 0 if that is negative."""
    return lax.div(jnp.maximum(rows, 0).astype(jnp.int32), jnp.int32(size))


def _ceil(rows: Index, size: int) -> jax.Array:
    return _floor(rows + size - 1, size)


def in_order(extras: Extras) -> Extras:
    """Replaces `cu_seqlens` by their running maxima, so that every row has exactly one owner."""
    offsets = {"cu_seqlens_q": extras.cu_seqlens_q, "cu_seqlens_k": extras.cu_seqlens_k}
    return extras._replace(**jax.tree.map(lambda x: lax.cummax(x, axis=1), offsets))


def last_at_most(rising: Callable[[Index], Index], value: Index, first: int, last: int) -> Index:
    """The last index from `first` to `last` at which `rising` is at most `value`, by binary search."""

    def halve(_: Index, bounds: tuple[Index, Index]) -> tuple[Index, Index]:
        low, high = bounds
        middle = (low + high + 1) >> 1
        reached = rising(middle) <= value
        return jnp.where(reached, middle, low), jnp.where(reached, high, middle - 1)

    steps = jnp.int32((last - first).bit_length())
    return lax.fori_loop(jnp.int32(0), steps, halve, (jnp.int32(first), jnp.int32(last)))[0]


def _slots(rows: int, extras: Extras, size: int) -> int:
    """How many CTAs a head needs along its rows, whatever the lengths: see `_locate`."""
    return rows // size + extras.sequences + 2 if extras.packed else pl.cdiv(rows, size)


def grid_over(held: jax.Array, extras: Extras, tiles: Tiles) -> tuple[int, int, int]:
    """Heads, slots and batch entries. Pallas folds an axis that is too long for CUDA into the first."""
    batch, rows, heads, _ = held.shape
    return heads, _slots(rows, extras, tiles.held), batch


def _locate(offsets: Readable | None, batch: Index, slot: Index, rows: int, size: int) -> tuple[Index, Index]:
    """The sequence that a slot of the grid serves, and which of that sequence's blocks.

    Packed sequence `s`, from row `first`, gets the slots from `first // size + s + 1` on. That leaves it
    enough and at most one to spare, and a binary search inverts it. For offsets 0, 6, 8 and size 4:

        slot       0   1  2   3   4   5
        sequence  -1   0  0   1   1   2      -1 and 2 are the spare rows at either end
        block      0   0  1   0   1   0      slot 4 is idle
    """
    if offsets is None:
        return 0, slot

    def first_slot(index: Index) -> jax.Array:
        return _floor(owned_rows(offsets, batch, index, rows)[0], size) + index + 1

    index = last_at_most(first_slot, slot, -1, offsets.shape[1] - 1)
    return index, slot - first_slot(index)


def lists_for(
    spec: Spec, extras: Extras, q: jax.Array, k: jax.Array, tiles: Tiles, *, holds_keys: bool = False
) -> BlockLists | None:
    if not extras.sparse:
        return None
    rows = q.shape[1], k.shape[1]
    if holds_keys:
        return list_blocks(spec, extras, rows, (tiles.step, tiles.held), "kv", k.shape[2])
    return list_blocks(spec, extras, rows, (tiles.held, tiles.step), "q", q.shape[2])


@dataclasses.dataclass(frozen=True)
class WorkTile:
    """One CTA's work: a block of one head, of queries or else of keys.

    Tiles of scores are `[held.size, step]`, and so are transposed when it holds keys.
    """

    spec: Spec
    extras: Extras
    batch: Index
    head: Index
    held: Block
    sequence: Sequence
    step: int
    holds_keys: bool = False
    single_step: bool = False  # One step covers the other side, so a second loop only costs compile time.
    lists: BlockLists | None = None

    def reach(self, position: Index) -> tuple[Index, Index]:
        """The rows `begin <= i < end` of the other side that the held row at `position` meets."""
        return (self.sequence.queries_seeing if self.holds_keys else self.sequence.keys_seen)(position)

    def walk[T](self, visit: Callable[[Block, T], T], state: T) -> T:
        """Folds `visit` over the blocks of the other side that are within reach.

        Those that every held row sees in full come first, as `whole` blocks in a loop with no masks.
        A second loop takes the others.
        """
        rows = self.sequence.q if self.holds_keys else self.sequence.kv

        def run(begin: Index, end: Index, row: Callable[[Index], Index], whole: bool, state: T) -> T:
            return lax.fori_loop(
                begin, end, lambda i, x: visit(Block(rows, row(i), self.step, whole), x), state
            )

        for begin, end, row, whole in self._listed() if self.lists else self._in_band():
            state = run(begin, end, row, whole, state)
        return state

    def _in_band(self) -> list[_Loop]:
        """The two loops under lengths, `causal` and `window`:

        first       inner_first    inner_first + inner    end
          |  masked  |     unmasked     |      masked      |
        """
        top = jnp.maximum(self.held.begin, self.held.rows.start)
        bottom = jnp.minimum(self.held.begin + self.held.size, self.held.rows.stop) - 1
        (any_begin, all_end), (all_begin, any_end) = self.reach(top), self.reach(bottom)
        first = _floor(any_begin, self.step)
        end = jnp.where((top <= bottom) & (any_begin < any_end), _ceil(any_end, self.step), first)
        if self.single_step:
            return [(first, end, lambda i: i * self.step, False)]
        inner_first = jnp.minimum(_ceil(all_begin, self.step), end)
        inner = jnp.clip(_floor(all_end, self.step), inner_first, end) - inner_first
        return [
            (inner_first, inner_first + inner, lambda i: i * self.step, True),
            (first, end - inner, lambda i: jnp.where(i < inner_first, i, i + inner) * self.step, False),
        ]

    def _listed(self) -> list[_Loop]:
        """The two loops over a block list, which has its masked blocks first."""
        assert self.lists is not None
        rows, size = self.held.rows, self.held.size
        first = first_tile(rows.first, self.sequence.number, size) if self.extras.packed else 0
        tile = self.batch, self.head, first + _floor(self.held.begin, size)
        blocks, masked = self.lists.tally(*tile, self.held.begin < rows.stop)
        row = functools.partial(self.lists.row, *tile)
        if self.single_step:
            return [(jnp.int32(0), blocks, row, False)]
        return [(masked, blocks, row, True), (jnp.int32(0), masked, row, False)]

    def without_padding(self, keys: Block, kv_head: Index, group: int) -> Block:
        """The same keys, less those that a mask or segment ids mark as padding."""
        if keys.whole or not tables_pad_keys(self.extras):
            return keys

        def read(data: Tensor, entry: Index, head: Index) -> jax.Array:
            return data.load(entry, head, 0, keys if data.shape[3] > 1 else 0)

        return keys.only(keys_exist(self.extras, self.batch, kv_head, group, read))

    def scorer(self, head: Index, kv_head: Index = None) -> Scorer:
        return Scorer.read(self.spec, self.extras, self.batch, self.sequence, head, kv_head)

    def weights(self, scores: Scores, shift: jax.Array, origin: jax.Array | None) -> jax.Array:
        """P, for a held block of queries. A padded row's shift zeroes it, unless a function gives it NaN."""
        scores = scores.from_origin(None if origin is None else origin[:, None])
        p = scores.weights(jnp.where(self.held.exists, shift, -jnp.inf)[:, None])
        return jnp.where(self.held.exists[:, None], p, 0.0) if scores.modified else p

    def score(self, scorer: Scorer, head: Index, block: Block, qk: jax.Array) -> tuple[Scorer, Scores]:
        """The scores of the held block against `block`, and the scorer of that tile."""
        queries, keys = (block, self.held) if self.holds_keys else (self.held, block)

        def tile_of(name: str) -> jax.Array:
            operand = getattr(self.extras, name)
            own = [size > 1 for size in operand.data.shape[2:]]
            where = (part if has else 0 for part, has in zip((queries, keys), own, strict=True))
            tile = operand.data.load(*operand.plane(self.batch, head), *where)
            if self.holds_keys:
                tile, own = tile.T, own[::-1]
            return lax.expand_dims(tile, [axis for axis in range(2) if not own[axis]])

        def hide(scores: jax.Array) -> jax.Array:
            if block.whole:
                return scores
            begin, end = self.reach(self.held.positions[:, None])
            seen = (block.positions[None, :] >= begin) & (block.positions[None, :] < end)
            seen = seen & allowed(self.extras, tile_of) if self.extras.hides_by_tables else seen
            return jnp.where(seen & scorer.shown() if scorer.mask else seen, scores, -jnp.inf)

        scorer = scorer.at(queries.positions, keys.positions, self.holds_keys)
        return scorer, scorer.scores(qk, None if self.extras.bias is None else tile_of("bias"), hide)


def this_work_tile(
    spec: Spec,
    extras: Extras,
    lists: BlockLists | None,
    tiles: Tiles,
    q_rows: int,
    kv_rows: int,
    *,
    holds_keys: bool = False,
) -> WorkTile:
    """That of the running CTA, in a grid from `grid_over`.

    A GPU starts CTAs in order, and should start the longest first. Under a causal mask those hold the first
    keys, or the last queries.
    """
    head, slot, batch = (pl.program_id(axis) for axis in range(3))
    if holds_keys:
        index, number = _locate(extras.cu_seqlens_k, batch, slot, kv_rows, tiles.held)
    else:
        slot = _slots(q_rows, extras, tiles.held) - 1 - slot  # pl.num_programs is wrong on a folded grid.
        index, number = _locate(extras.cu_seqlens_q, batch, slot, q_rows, tiles.held)
    sequence = read_sequence(spec, extras, batch, index, q_rows, kv_rows)
    held = Block(sequence.kv if holds_keys else sequence.q, number * tiles.held, tiles.held)
    single_step = (q_rows if holds_keys else kv_rows) <= tiles.step
    return WorkTile(spec, extras, batch, head, held, sequence, tiles.step, holds_keys, single_step, lists)


class SplitSchedule(NamedTuple):
    """Each sequence's number of `splits`, `[sequences]`, and three prefix sums, `[sequences + 1]`.

    They give its first work tile of the split-KV kernel, its first of the combine kernel, and its first row
    among the partial results.
    """

    splits: Readable
    first_tile: Readable
    first_combined: Readable
    first_partial: Readable

    @staticmethod
    def tabulate(splitting: Splitting, tile_rows: int) -> "SplitSchedule":
        """In plain JAX, for all sequences at once."""

        def each(x: Index) -> jax.Array:
            return jnp.broadcast_to(x, (splitting.count,))

        def running(x: Index) -> jax.Array:
            return jnp.cumulative_sum(each(x), include_initial=True)

        batch, sequence = splitting.sequence(jnp.arange(splitting.count))
        remaining = lax.cumsum(each(splitting.work(sequence)), reverse=True)
        splits = each(splitting.splits(batch, sequence, remaining, remaining[0]))
        partial = running(splitting.partials(sequence, splits))
        splits = splitting.granted(sequence, splits, partial[:-1])
        tile = running(
            splits * splitting.kv_heads * ceil_divide(sequence.q.count * splitting.group, tile_rows)
        )
        combined = running(jnp.where(splits > 1, sequence.q.count * splitting.heads, 0))
        return SplitSchedule(splits, tile, combined, partial)


def persistent_grid(splitting: Splitting, most_work_tiles: int, interpret: bool) -> int:
    """How many CTAs to launch for work tiles whose number is data."""
    return 1 if interpret else min(most_work_tiles, tuning.PROGRAMS * splitting.num_sms)


def for_each_work_tile(firsts: Readable, ctas: int, task: Callable[[Index, Index], None]) -> None:
    """The static tile scheduler: CTA `c` takes the work tiles `c, c + ctas, ...`.

    `firsts` is `[sequences + 1]`, each sequence's first work tile and then the total. `task` is given a work
    tile's sequence, and its rank within that.
    """
    count, own = firsts.shape[0] - 1, pl.program_id(0)

    @pl.loop(jnp.int32(0), ceil_divide(jnp.maximum(firsts[count] - own, 0), ctas))
    def _(turn: Index) -> None:
        work_tile = own + turn * ctas
        number = last_at_most(lambda i: firsts[i], work_tile, 0, count - 1)
        task(number, work_tile - firsts[number])
