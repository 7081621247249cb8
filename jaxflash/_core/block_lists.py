"""Block sparsity: under a mask or segment ids, which blocks each work tile visits, and which it masks.

This is plain JAX, which runs before a kernel. A list may name a block that turns out to be empty, or
call for a mask that hides nothing, but it never errs the other way. For blocks of 64 keys:

    first key    0      64     128    192
    coverage     full   empty  full   partial   ->   rows = 192 0 128 stop,  counts = (3 blocks, 1 masked)
"""

import functools
import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash._base.broadcast import Broadcast, entry_of
from jaxflash._base.indices import INT32, Index, divide
from jaxflash._core.seqlens import Sequence, broadcast_index, entry, owned_rows, read_first_key, read_sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._score_ir.intervals import EMPTY, FULL, Blocks, PositionRange, classify

CELL = 64  # The side of a block in `Extras.block_kinds`.


class BlockLists[T](NamedTuple):
    """One list for each work tile, as arrays or refs. Packed tiles are numbered by `first_tile`.

    Attributes:
        rows: `[batch, head_groups, tiles, blocks]`, the first row of each block to visit, masked blocks
            first. The rest is filled with the row at which the sequence ends.
        counts: `[batch, head_groups, tiles, 2]`, how many blocks to visit, and how many of those are masked.
    """

    rows: T
    counts: T

    def tally(
        self: "BlockLists[Any]", batch: Index, head_group: Index, tile: Index, exists: jax.Array | bool
    ) -> tuple[Index, Index]:
        """The counts, or 0 unless a row of the tile `exists`: packed rows that are spare have no list."""
        index = entry_of(self.counts, batch), head_group, jnp.where(exists, tile, 0)
        blocks, masked = (jnp.where(exists, entry(self.counts, *index, i), 0) for i in range(2))
        return blocks, masked

    def row(self: "BlockLists[Any]", batch: Index, head_group: Index, tile: Index, visit: Index) -> Index:
        return entry(self.rows, entry_of(self.rows, batch), head_group, tile, visit)


class Coverage(NamedTuple):
    """Whether some of a block's scores may be seen, and whether all are: `[batch, head_groups, q, kv]`."""

    some: jax.Array
    every: jax.Array


def list_blocks(
    spec: Spec,
    extras: Extras,
    rows: tuple[int, int],
    sizes: tuple[int, int],
    side: Literal["q", "kv"],
    head_groups: int,
    from_kv_start: bool = False,
    group: int = 1,
) -> BlockLists[jax.Array]:
    """The lists of a kernel whose work tiles hold `side`. Axes are `[batch, head_groups, tiles, blocks]`.

    Args:
        rows: how many queries and keys the arrays have.
        sizes: how many of each go into a tile or a block.
        head_groups: into how many groups the heads are cut. The heads of a group share their lists.
        from_kv_start: with `kv_starts`, keys are cut so that a block begins there. That makes one
            block more, and the first may begin before row 0.
        group: how many rows of a tile each query takes: the GQA group, if that is packed into the rows.
    """
    shifted = from_kv_start and extras.kv_starts is not None
    entries = [x.shape[0] for x in jax.tree.leaves(extras)]
    entries += [math.prod(x.batch) for x in extras.mask_arrays or ()]
    batch = jnp.arange(max(entries, default=1), dtype=jnp.int32).reshape(-1, 1, 1, 1)
    held, order = (0, 1) if side == "q" else (1, -1)
    spare = shifted and side == "kv"
    offsets = (extras.cu_seqlens_q, extras.cu_seqlens_k)[held]
    index, tile = _tiles(offsets, batch, rows[held], sizes[held], group, spare)
    sequence = read_sequence(spec, extras, batch, index, *rows)
    blocks = -(-rows[1 - held] // sizes[1 - held]) + (shifted and side == "q")
    q_run, kv_run = (tile, jnp.arange(blocks, dtype=jnp.int32).reshape(1, 1, 1, -1))[::order]

    top, bottom = q_run * sizes[0] // group, -(-(q_run + 1) * sizes[0] // group)
    if side == "q" and not extras.hides_by_tables:  # A padded query only spoils its own row.
        bottom = jnp.minimum(bottom, sequence.q.stop)
    left = kv_run * sizes[1] - (-sequence.kv.start % sizes[1] if shifted else 0)
    coverages = [of_band(sequence, top, left, (bottom - top, sizes[1]))]
    if extras.hides_by_tables:
        found = _of_operands(extras, sizes, head_groups, shifted)
        coverages.append(Coverage(*(x if side == "q" else x.swapaxes(2, 3) for x in found)))
    if spec.mask_function is not None:
        runs = (
            PositionRange(top, jnp.minimum(bottom, rows[0]) - 1, min(sizes[0], sizes[0] // group + 2)),
            PositionRange(jnp.maximum(left, 0), jnp.minimum(left + sizes[1], rows[1]) - 1, sizes[1]),
        )
        kinds = _kinds(spec, extras, batch, sequence, *runs, coverages[0].some)
        kinds = kinds.reshape(len(kinds), min(head_groups, kinds.shape[1]), -1, *kinds.shape[2:])
        coverages.append(Coverage(kinds.max(2) > EMPTY, kinds.min(2) == FULL))
    some, every = all_of(coverages)
    rank = jnp.where(some, every, 2).astype(jnp.int32)
    return _in_order(rank, left, sequence.kv.stop) if side == "q" else _in_order(rank, top, sequence.q.stop)


def first_tile(first_row: Index, number: Index, size: int, spare: bool = False) -> Index:
    """The number of a packed sequence's first tile. This leaves each enough, and needs no prefix sum.

    For offsets 0, 6, 11 and size 4, the sequences have the tiles 0 1 | 2 3. `spare` gives each one more.
    """
    return divide(first_row, size)[0] + number * (1 + spare)


def _tiles(
    offsets: jax.Array | None, batch: jax.Array, rows: int, size: int, group: int, spare: bool
) -> tuple[Index, jax.Array]:
    """For each tile of the lists, its sequence, and which of that sequence's tiles it is."""
    if offsets is None:
        return 0, jnp.arange(-(-rows * group // size) + spare, dtype=jnp.int32).reshape(1, 1, -1, 1)
    sequences = offsets.shape[1] - 1
    tiles = jnp.arange(rows * group // size + sequences * (1 + spare), dtype=jnp.int32).reshape(1, 1, -1, 1)

    def first(index: jax.Array) -> jax.Array:
        return first_tile(owned_rows(offsets, batch, index, rows)[0] * group, index, size, spare)

    index = (first(jnp.arange(1, sequences, dtype=jnp.int32)) <= tiles).sum(-1, jnp.int32, keepdims=True)
    return index, jnp.maximum(tiles - first(index), 0)


def _of_operands(extras: Extras, sizes: tuple[int, int], head_groups: int, shifted: bool) -> Coverage:
    coverages = []
    if extras.mask is not None:
        coverages.append(_of_mask(extras.mask, sizes, head_groups))
    if extras.q_segment_ids is not None:
        coverages.append(_of_segments(extras.q_segment_ids, extras.kv_segment_ids, sizes))
    some, every = all_of(coverages)
    if shifted and some.shape[3] > 1:
        return Coverage(_with_block_before(some, jnp.logical_or), _with_block_before(every, jnp.logical_and))
    return Coverage(some, every)


def _kinds(
    spec: Spec,
    extras: Extras,
    batch: jax.Array,
    sequence: Sequence,
    queries: PositionRange,
    keys: PositionRange,
    wanted: jax.Array,
) -> jax.Array:
    """`EMPTY`, `PARTIAL` or `FULL` for each block under the mask function, by head if it reads the head."""
    assert spec.mask_function is not None
    if (kinds := extras.block_kinds) is not None:
        heads = jnp.arange(kinds.shape[1]).reshape(-1, 1, 1)
        q_cells, kv_cells = (
            PositionRange(x.first // CELL, x.last // CELL, (x.size - 2) // CELL + 2).positions
            for x in (queries, keys)
        )
        places = batch[..., None, None], heads[..., None, None], q_cells[..., None], kv_cells[..., None, :]
        cells = kinds.at[broadcast_index(kinds, *places)].get(mode="clip", wrap_negative_indices=False)
        cells = jnp.broadcast_to(cells, np.broadcast_shapes(cells.shape, (1,) * 6))
        return (cells.max((4, 5)) > EMPTY).astype(jnp.int8) + (cells.min((4, 5)) == FULL)

    def numbers(x: Any, index: Index) -> jax.Array:
        return jnp.zeros((1,) * 4, jnp.int32) + (0 if x is None else entry(x, batch, index))

    heads = 0 if extras.head_numbers is None else jnp.arange(extras.head_numbers.shape[1]).reshape(-1, 1, 1)
    if (first := read_first_key(extras, batch)) is not None:
        queries, keys = (PositionRange(x.first + first, x.last + first, x.size) for x in (queries, keys))
    positions = PositionRange(queries.first + sequence.offset, queries.last + sequence.offset, queries.size)
    named = numbers(extras.batch_numbers, sequence.number), numbers(extras.head_numbers, heads)
    return classify(spec.mask_function, extras.mask_arrays, Blocks(batch, *named, positions, keys), wanted)


def all_of(coverages: list[Coverage]) -> Coverage:
    return Coverage(*(functools.reduce(jnp.logical_and, x) for x in zip(*coverages, strict=True)))


def _in_order(rank: jax.Array, rows: jax.Array, stop: Index) -> BlockLists[jax.Array]:
    """Sorts blocks by rank: 0 is masked, 1 unmasked, 2 empty. The sort key is `rank << 29 | row`."""
    rank, row = divmod(lax.sort(rank << 29 | jnp.maximum(rows, 0), is_stable=False), 1 << 29)
    counts = jnp.stack([(rank < limit).sum(-1) for limit in (2, 1)], axis=-1)
    return BlockLists(jnp.where(rank < 2, row, stop), counts)


def of_band(sequence: Sequence, top: jax.Array, left: jax.Array, sizes: tuple[Index, Index]) -> Coverage:
    """The coverage under lengths, `causal` and `window`. A block with padding on either side needs a mask."""
    bottom, right = top + sizes[0], left + sizes[1]
    begin, end = sequence.keys_seen(bottom - 1)[0], sequence.keys_seen(top)[1]
    every = (bottom <= sequence.q.stop) & (begin <= left) & (right <= end)
    return Coverage(sequence.sees_some(top, bottom, left, right), every)


def _of_mask(mask: Broadcast, sizes: tuple[int, int], head_groups: int) -> Coverage:
    window = (1, max(mask.data.shape[1] // head_groups, 1), *sizes)
    return Coverage(_pool(mask, window, False, lax.bitwise_or), _pool(mask, window, True, lax.bitwise_and))


def _of_segments(q_ids: Broadcast, kv_ids: Broadcast, sizes: tuple[int, int]) -> Coverage:
    def summary(ids: Broadcast) -> tuple[jax.Array, ...]:
        window = (1, 1, *sizes)
        residues = _pool(Broadcast(residue(ids.data), ids.batch, ids.own), window, 0, lax.bitwise_or)
        return _pool(ids, window, INT32.max, lax.min), _pool(ids, window, INT32.min, lax.max), residues

    return of_ids(summary(q_ids), summary(kv_ids))


def residue(ids: jax.Array) -> jax.Array:
    """An id's bit in a set of ids modulo 32."""
    return jnp.where(ids < 0, 0, 1 << (ids & 31))


def of_ids(queries: Iterable[jax.Array], keys: Iterable[jax.Array]) -> Coverage:
    """The coverage under segment ids, from each side's least id, greatest id, and set of ids modulo 32.

    Two blocks can share an id only if their ranges overlap, and their sets too. The ranges are exact for ids
    that rise along the row, and the sets serve for those that do not.
    """
    (q_low, q_high, q_set), (kv_low, kv_high, kv_set) = queries, keys
    some = (q_low <= kv_high) & (kv_low <= q_high) & (q_set & kv_set != 0)
    return Coverage(some, (q_low == kv_high) & (kv_low == q_high))


def _pool(operand: Broadcast, window: tuple[int, ...], neutral: Any, combine: Any) -> jax.Array:
    """Reduces each `window` of the operand to one value. The first axis is the call's batch, or 1."""
    x, neutral = operand.data, np.array(neutral, operand.data.dtype)
    window = tuple(map(min, window, x.shape))
    x = lax.pad(x, neutral, [(0, -size % step, 0) for size, step in zip(x.shape, window, strict=True)])
    x = x.reshape([n for size, step in zip(x.shape, window, strict=True) for n in (size // step, step)])
    x = lax.reduce(x, neutral, combine, (1, 3, 5, 7))
    return x if len(x) == 1 else x[operand.entry(jnp.arange(np.prod(operand.batch)))]


def _with_block_before(covered: jax.Array, combine: Any) -> jax.Array:
    """A block of keys that is moved back by less than its size overlaps two of the old ones."""
    padded = jnp.pad(covered, [(0, 0)] * 3 + [(1, 1)], mode="edge")
    return combine(padded[..., :-1], padded[..., 1:])
