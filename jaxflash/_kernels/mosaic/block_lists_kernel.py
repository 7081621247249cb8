"""`_core/block_lists.py` as kernels, for launchers that have no XLA.

    summaries:  a warp takes a block of the mask or of the ids, and finds its least and greatest value
    kinds:      a warp takes a block, and finds whether a mask function leaves it empty, partial or full
    lists:      a warp takes a tile, and writes the blocks that it meets, masked ones first

Each row of a mask must begin at a multiple of 16 bytes.
"""

import dataclasses
import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.broadcast import Broadcast
from jaxflash._base.dynamic_size import greatest, is_single
from jaxflash._base.indices import Index, ceil_divide, divide, unravel
from jaxflash._core import block_lists
from jaxflash._core.block_lists import BlockLists, Coverage
from jaxflash._core.seqlens import Sequence, entry, read_sequence
from jaxflash._core.spec import TABLES, Extras, Spec
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.launch import Launch
from jaxflash._kernels.mosaic.mask_bounds import HIDDEN, SEEN, MaskBounds
from jaxflash._score_ir.graph import BATCH, HEAD
from jaxflash._score_ir.intervals import EMPTY, FULL, PARTIAL, PositionRange
from jaxflash._score_ir.on_tiles import OnTile, Part, Tools

_TOGETHER = 4  # Loads that each lane has under way.
_INT32 = np.iinfo(np.int32)


class _Listing(NamedTuple):
    """The operands of the last two kernels. `summaries` has the first one's results, by their names."""

    spec: Spec
    extras: Extras
    rows: tuple[Index, Index]
    sizes: tuple[int, int]
    side: Literal["q", "kv"]
    group: int
    summaries: dict[str, Broadcast]
    kinds: Any = None  # `[batch, head_groups, q, kv]`

    @property
    def shifted(self) -> bool:
        return self.extras.kv_starts is not None

    def corners(self, sequence: Sequence, q_run: Index, kv_run: Index) -> tuple[Index, Index, Index]:
        """A block's first query, the one after its last, and its first key."""
        (height, width), start = self.sizes, sequence.kv.start
        top, bottom = divide(q_run * height, self.group)[0], ceil_divide((q_run + 1) * height, self.group)
        if self.side == "q" and not self.summaries:  # A padded query only spoils its own row.
            bottom = jnp.minimum(bottom, sequence.q.stop)
        return top, bottom, (kv_run - ceil_divide(start, width)) * width + start


def list_blocks(
    spec: Spec,
    extras: Extras,
    rows: tuple[int, int],
    sizes: tuple[int, int],
    side: Literal["q", "kv"],
    head_groups: int,
    group: int,
) -> BlockLists:
    """As `block_lists.list_blocks`, with `from_kv_start`, for a dense call that is no step of a ring."""
    assert extras.first_key is None
    tables = {name: x for name in TABLES[1:] if (x := getattr(extras, name)) is not None}
    summaries = {
        name: dataclasses.replace(
            x, data=_summarise(x.data, (max(x.data.shape[1] // head_groups, 1), *sizes))
        )
        for name, x in tables.items()
    }
    listing = _Listing(spec, extras._replace(**dict.fromkeys(TABLES)), rows, sizes, side, group, summaries)
    lengths = extras.q_lengths, extras.kv_lengths, extras.kv_starts, extras.q_offset
    named = spec.mask_function.arguments if spec.mask_function else ()
    entries = [1, *(math.prod(x.batch or x.data.shape[:1]) for x in summaries.values())]
    entries += [
        x.shape[0] for x in (*lengths, extras.batch_numbers if "batch" in named else None) if x is not None
    ]
    heads = [head_groups if "head" in named else 1, *(x.data.shape[1] for x in summaries.values())]
    planes = greatest(*entries), max(heads)
    runs = pl.cdiv(rows[0] * group, sizes[0]), pl.cdiv(rows[1], sizes[1]) + listing.shifted
    if spec.mask_function is not None:
        kinds = jax.ShapeDtypeStruct((*planes, *runs), jnp.int32)
        kinds = Launch("jaxflash_kinds", _kind, listing, kinds, grid=_ctas(kinds.shape)).run()[1]
        # Without its functions, one kernel serves them all.
        spec = dataclasses.replace(spec, mask_function=None, score_function=None, learned=frozenset())
        extras = listing.extras._replace(mask_arrays=None, score_arrays=None)
        listing = listing._replace(spec=spec, extras=extras, kinds=kinds)
    tiles, blocks = runs if side == "q" else runs[::-1]
    writes = BlockLists(*(jax.ShapeDtypeStruct((*planes, tiles, n), jnp.int32) for n in (blocks, 2)))
    return Launch("jaxflash_lists", _list, listing, writes, grid=_ctas((*planes, tiles))).run()[1]


def kinds_from_lists(partial: tuple[Any, Any], full: tuple[Any, Any] | None, columns: int) -> Any:
    """From FlexAttention's counts, `[batch, heads, rows]`, and indices to each block's kind, in int32."""
    shape = *partial[0].shape, columns
    kinds, grid = jax.ShapeDtypeStruct(shape, jnp.int32), _ctas((*shape[:3], pl.cdiv(columns, _lanes())))
    return Launch("jaxflash_listed_kinds", _listed_kinds, (partial, full), kinds, grid=grid).run()[1]


def _ctas(shape: tuple[int, ...]) -> int:
    """With a warp for each entry of an array."""
    return pl.cdiv(math.prod(shape), _warps())


def _warps() -> int:
    """Of a CTA. In the interpreter a CTA is one thread."""
    return 1 if ptx.is_interpreted() else 4


def _lanes() -> int:
    return 1 if ptx.is_interpreted() else 32


def _own(shape: tuple[Index, ...]) -> tuple[list[Index], Index]:
    """This warp's index in an array, and this thread's lane. Spare warps repeat the last one's work."""
    warp, lane = divide(ptx.threads()[0], _lanes())
    return unravel(jnp.minimum(lax.axis_index("cta") * _warps() + warp, math.prod(shape) - 1), shape), lane


def _summarise(table: Any, window: tuple[int, ...]) -> Any:
    """For each window of heads, queries and keys: its least and greatest value, and the set modulo 32."""
    window = tuple(1 if is_single(size) else n for size, n in zip(table.shape[1:], window, strict=True))
    shape = table.shape[0], *map(pl.cdiv, table.shape[1:], window)
    writes, grid = jax.ShapeDtypeStruct((*shape, 4), jnp.int32), _ctas(shape)
    return Launch("jaxflash_summaries", _summary, (table, window), writes, grid=grid).run()[1]


def _summary(operands: Any, _: Any, summaries: Any) -> None:
    (table, window), (own, lane) = operands, _own(summaries.shape[:4])
    step = 16 if table.dtype.itemsize == 1 and window[2] >= 16 else 1
    steps, sizes = (*window[:2], window[2] // step), table.shape[1:]

    def take(turn: Index, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        low, high, residues = state
        for i in range(_TOGETHER):
            *within, column = unravel((turn * _TOGETHER + i) * _lanes() + lane, steps)
            places = zip(own[1:], window, (*within, column * step), sizes, strict=True)
            *index, column = own[0], *(jnp.minimum(n * size + j, end - 1) for n, size, j, end in places)
            if step > 1:
                least, most = ptx.range_of_flags(table.at[*index, pl.ds(column & -step, step)])
            else:
                least = most = table[*index, column].astype(jnp.int32)
            low, high = jnp.minimum(low, least), jnp.maximum(high, most)
            residues |= block_lists.residue(most)
        return low, high, residues

    neutral = tuple(map(jnp.int32, (_INT32.max, _INT32.min, 0)))
    state = lax.fori_loop(0, pl.cdiv(math.prod(steps), _TOGETHER * _lanes()), take, neutral)
    ptx.store_record(summaries.at[*own], (*map(ptx.over_lanes, ("min", "max", "or"), state), jnp.int32(0)))


def _listed_kinds(lists: Any, _: Any, kinds: Any) -> None:
    """A warp takes as many adjacent blocks as it has lanes, and gathers a bit for each from a row's list."""
    (*row, run), lane = _own((*kinds.shape[:3], ceil_divide(kinds.shape[3], _lanes())))
    first = run * _lanes()

    def is_listed(counts: Any, indices: Any) -> jax.Array:
        count = jnp.clip(counts[*row], 0, indices.shape[3])

        def take(turn: Index, bits: Index) -> Index:
            place = indices[*row, jnp.minimum(turn * _lanes() + lane, count - 1)] - first
            return bits | jnp.where((place >= 0) & (place < _lanes()), 1 << (place & 31), 0)

        bits = ptx.over_lanes("or", lax.fori_loop(0, ceil_divide(count, _lanes()), take, jnp.int32(0)))
        return (bits >> lane) & 1

    kind = functools.reduce(jnp.maximum, (n * is_listed(*x) for n, x in enumerate(lists, PARTIAL) if x))
    ptx.store_value(kinds, (*row, first + lane), kind, first + lane < kinds.shape[3])


def _kind(listing: _Listing, _: Any, kinds: Any) -> None:
    (spec, extras, rows, (height, width)), function = listing[:4], listing.spec.mask_function
    (batch, plane, *runs), lane = own = _own(kinds.shape)
    assert function is not None
    sequence = read_sequence(spec, extras, batch, 0, *rows)
    (top, bottom, left), offset = listing.corners(sequence, *runs), sequence.offset
    most = min(height, height // listing.group + 2)
    queries = PositionRange(top + offset, jnp.minimum(bottom, rows[0]) - 1 + offset, most)
    keys = PositionRange(jnp.maximum(left, 0), jnp.minimum(left + width, rows[1]) - 1, width)
    members = extras.head_numbers.shape[1] // kinds.shape[1] if "head" in function.arguments else 1

    def of_head(member: Index, met: Index) -> Index:
        head = plane * members + member
        known = {BATCH: Part(jnp.int32(batch)), HEAD: Part(jnp.int32(head))}
        scalars = OnTile(function, Tools(ptx.read_at, ptx.run_node), extras.mask_arrays, batch, known)
        return met | MaskBounds(scalars, queries, keys, lane, _lanes()).outcomes()

    met = lax.fori_loop(0, members, of_head, jnp.int32(0))
    kind = jnp.where(met == SEEN, FULL, jnp.where(met == HIDDEN, EMPTY, PARTIAL))
    ptx.store_value(kinds, tuple(own[0]), kind, lane == 0)


def _list(listing: _Listing, _: Any, lists: BlockLists) -> None:
    (batch, plane, tile), lane = _own(lists.rows.shape[:3])
    sequence, sizes = read_sequence(listing.spec, listing.extras, batch, 0, *listing.rows), listing.sizes
    blocks, order = lists.rows.shape[3], 1 if listing.side == "q" else -1

    def by_tables(q_run: Index, kv_run: Index) -> list[Coverage]:
        index = plane, q_run, jnp.clip(kv_run, 0, ceil_divide(listing.rows[1], sizes[1]) - 1)
        found = {
            name: [entry(x.data, x.entry(batch), *index, i) for i in range(3)]
            for name, x in listing.summaries.items()
        }
        coverages = []
        if mask := found.pop("mask", None):
            coverages.append(Coverage(mask[0] | mask[1] != 0, mask[0] > 0))
        if found:
            coverages.append(block_lists.of_ids(found["q_segment_ids"], found["kv_segment_ids"]))
        return coverages

    def classify(block: Index) -> tuple[Index, jax.Array, jax.Array]:
        """The block's first row, and 1 or 0 for whether it is masked and for whether it is clear."""
        q_run, kv_run = (tile, jnp.minimum(block, blocks - 1))[::order]
        top, bottom, left = listing.corners(sequence, q_run, kv_run)
        coverages = [block_lists.of_band(sequence, top, left, (bottom - top, sizes[1]))]
        if listing.summaries:
            some, every = block_lists.all_of(by_tables(q_run, kv_run))
            if listing.shifted:
                before = block_lists.all_of(by_tables(q_run, kv_run - 1))
                some, every = some | before.some, every & before.every
            coverages.append(Coverage(some, every))
        if listing.kinds is not None:
            kind = listing.kinds[batch, plane, q_run, kv_run]
            coverages.append(Coverage(kind > EMPTY, kind == FULL))
        some, every = block_lists.all_of(coverages)
        masked, clear = (jnp.where(some & (block < blocks) & x, 1, 0) for x in (~every, every))
        return jnp.maximum((top, left)[::order][1], 0), masked, clear

    def classified(turn: Index) -> list[Any]:
        return [classify((turn * _TOGETHER + i) * _lanes() + lane) for i in range(_TOGETHER)]

    def count(turn: Index, total: Index) -> Index:
        return functools.reduce(jnp.add, (masked for _, masked, _ in classified(turn)), total)

    def place(turn: Index, ends: tuple[Index, Index]) -> tuple[Index, Index]:
        for row, masked, clear in classified(turn):
            before, total = ptx.running_sum(masked + (clear << 16))
            visit = jnp.where(masked > 0, ends[0] + (before & 0xFFFF), ends[1] + (before >> 16))
            ptx.store_value(lists.rows, (batch, plane, tile, visit), row, masked + clear > 0)
            ends = ends[0] + (total & 0xFFFF), ends[1] + (total >> 16)
        return ends

    turns = ceil_divide(blocks, _TOGETHER * _lanes())
    masked = ptx.over_lanes("add", lax.fori_loop(0, turns, count, jnp.int32(0)))
    _, total = lax.fori_loop(0, turns, place, (jnp.int32(0), masked))
    stop = (sequence.q, sequence.kv)[::order][1].stop

    def fill(turn: Index, _: None) -> None:
        visit = total + turn * _lanes() + lane
        ptx.store_value(lists.rows, (batch, plane, tile, visit), jnp.int32(stop), visit < blocks)

    lax.fori_loop(0, ceil_divide(blocks - total, _lanes()), fill, None)
    for i in (lane,) if _lanes() > 1 else map(jnp.int32, range(2)):
        ptx.store_value(lists.counts, (batch, plane, tile, i), jnp.where(i == 0, total, masked), i < 2)
