"""For a call with a mask or segment ids: which blocks each tile has to visit, and which need masking.

This is plain JAX, which runs before a kernel. A list may name a block that turns out to be empty, or
call for a mask that hides nothing, but it never errs the other way.
"""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash.indices import Index
from jaxflash.sequences import Sequence, entry, read_sequence
from jaxflash.spec import Extras, Spec
from jaxflash.tables import Table, entry_of

_INT32 = np.iinfo(np.int32)


class BlockLists(NamedTuple):
    """Arrays, or their refs, whose first three axes are the batch, the lane and the tile.

    Attributes:
        rows: the first row of each block to visit, masked blocks first. Behind them stands the row at
            which the sequence ends.
        counts: how many blocks there are to visit, and how many of those are masked.
    """

    rows: Any
    counts: Any

    def tally(self, batch: Index, lane: Index, tile: Index) -> tuple[Index, Index]:
        batch = entry_of(self.counts, batch)
        return entry(self.counts, batch, lane, tile, 0), entry(self.counts, batch, lane, tile, 1)

    def row(self, batch: Index, lane: Index, tile: Index, visit: Index) -> Index:
        return entry(self.rows, entry_of(self.rows, batch), lane, tile, visit)


class Verdict(NamedTuple):
    """Whether some of a block's scores may be seen, and whether all are, as `[batch, lanes, q, kv]`."""

    some: jax.Array
    every: jax.Array


def list_blocks(
    spec: Spec,
    extras: Extras,
    rows: tuple[int, int],
    sizes: tuple[int, int],
    side: Literal["q", "kv"],
    lanes: int,
    from_kv_start: bool = False,
) -> BlockLists:
    """The lists of a kernel whose tiles are made of `side`.

    Args:
        rows: how many queries and keys the arrays have.
        sizes: how many of each go into a tile or a block.
        lanes: into how many runs the heads are cut. The heads of a run share their lists.
        from_kv_start: with `kv_starts`, keys are cut so that a block begins there. That makes one
            block more, and the first may begin before row 0.
    """
    shifted = from_kv_start and extras.kv_starts is not None
    verdicts = []
    if extras.mask is not None:
        verdicts.append(_of_mask(extras.mask, sizes, lanes))
    if extras.q_segment_ids is not None:
        verdicts.append(_of_segments(extras.q_segment_ids, extras.kv_segment_ids, sizes))
    some, every = all_of(verdicts)
    if shifted and some.shape[3] > 1:
        some, every = _with_block_before(some, jnp.logical_or), _with_block_before(every, jnp.logical_and)

    def lists(batch: jax.Array) -> BlockLists:
        sequence = read_sequence(spec, extras, batch, 0, *rows)
        tops = jnp.arange(0, rows[0], sizes[0])
        lefts = jnp.arange(0, rows[1] + shifted * sizes[1], sizes[1])
        lefts -= -sequence.kv.start % sizes[1] if shifted else 0
        band = of_band(sequence, tops[:, None], lefts, sizes)
        rank = jnp.where(entry(some, batch) & band.some, entry(every, batch) & band.every, 2).astype(
            jnp.int32
        )
        if side == "q":
            return _in_order(rank, lefts, sequence.kv.stop)
        return _in_order(rank.swapaxes(1, 2), tops, sequence.q.stop)

    lengths = extras.q_lengths, extras.kv_lengths, extras.kv_starts
    varying = jax.tree.leaves((some, lengths, extras.q_offset, extras.window_left, extras.window_right))
    return jax.vmap(lists)(jnp.arange(max(map(len, varying))))


def all_of(verdicts: list[Verdict]) -> Verdict:
    return Verdict(*(functools.reduce(jnp.logical_and, x) for x in zip(*verdicts, strict=True)))


def _in_order(rank: jax.Array, rows: jax.Array, stop: Index) -> BlockLists:
    """Sorts blocks by rank: 0 is masked, 1 is clear, 2 is empty. One word holds the rank and the row."""
    rank, row = divmod(lax.sort(rank << 29 | jnp.maximum(rows, 0), is_stable=False), 1 << 29)
    counts = jnp.stack([(rank < limit).sum(-1) for limit in (2, 1)], axis=-1)
    return BlockLists(jnp.where(rank < 2, row, stop), counts)


def of_band(sequence: Sequence, top: jax.Array, left: jax.Array, sizes: tuple[int, int]) -> Verdict:
    """By lengths, `causal` and `window`. A block with padding on either side needs a mask."""
    bottom, right = top + sizes[0], left + sizes[1]
    begin, end = sequence.keys_seen(bottom - 1)[0], sequence.keys_seen(top)[1]
    every = (bottom <= sequence.q.stop) & (begin <= left) & (right <= end)
    return Verdict(sequence.sees_some(top, bottom, left, right), every)


def _of_mask(mask: Table, sizes: tuple[int, int], lanes: int) -> Verdict:
    window = (1, max(mask.data.shape[1] // lanes, 1), *sizes)
    return Verdict(_pool(mask, window, False, lax.bitwise_or), _pool(mask, window, True, lax.bitwise_and))


def _of_segments(q_ids: Table, kv_ids: Table, sizes: tuple[int, int]) -> Verdict:
    def summary(ids: Table) -> tuple[jax.Array, ...]:
        window = (1, 1, *sizes)
        residues = _pool(Table(residue(ids.data), ids.batch, ids.own), window, 0, lax.bitwise_or)
        return _pool(ids, window, _INT32.max, lax.min), _pool(ids, window, _INT32.min, lax.max), residues

    return of_ids(summary(q_ids), summary(kv_ids))


def residue(ids: jax.Array) -> jax.Array:
    """An id's bit in a set of ids modulo 32."""
    return jnp.where(ids < 0, 0, 1 << (ids & 31))


def of_ids(queries: Any, keys: Any) -> Verdict:
    """From each side's least id, its greatest id, and its set of ids modulo 32.

    Two blocks can share an id only if their ranges overlap, and their sets too. The ranges are exact for ids
    that rise along the row, and the sets serve for those that do not.
    """
    (q_low, q_high, q_set), (kv_low, kv_high, kv_set) = queries, keys
    some = (q_low <= kv_high) & (kv_low <= q_high) & (q_set & kv_set != 0)
    return Verdict(some, (q_low == kv_high) & (kv_low == q_high))


def _pool(table: Table, window: tuple[int, ...], neutral: Any, combine: Any) -> jax.Array:
    """One value for each block. The first axis is the call's batch, or 1."""
    x, neutral = table.data, np.array(neutral, table.data.dtype)
    window = tuple(map(min, window, x.shape))
    x = lax.pad(x, neutral, [(0, -size % step, 0) for size, step in zip(x.shape, window, strict=True)])
    x = x.reshape([n for size, step in zip(x.shape, window, strict=True) for n in (size // step, step)])
    x = lax.reduce(x, neutral, combine, (1, 3, 5, 7))
    return x if len(x) == 1 else x[table.entry(jnp.arange(np.prod(table.batch)))]


def _with_block_before(verdict: jax.Array, combine: Any) -> jax.Array:
    """A block of keys that is moved back by less than its size overlaps two of the old ones."""
    padded = jnp.pad(verdict, [(0, 0)] * 3 + [(1, 1)], mode="edge")
    return combine(padded[..., :-1], padded[..., 1:])
