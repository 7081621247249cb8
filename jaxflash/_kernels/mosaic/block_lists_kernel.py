"""`_core/block_lists.py` as two kernels, for launchers that have no XLA.

    summaries:  a warp takes a block of the mask or of the ids, and finds its least and greatest value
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
from jaxflash._core.seqlens import entry, read_sequence
from jaxflash._core.spec import TABLES, Extras, Spec
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.launch import Launch

_TOGETHER = 4  # Loads that each lane has under way.
_INT32 = np.iinfo(np.int32)


class _Listing(NamedTuple):
    """The operands of the second kernel. `summaries` has the first one's results, by the operand's name."""

    spec: Spec
    extras: Extras
    rows: tuple[Index, Index]
    sizes: tuple[int, int]
    side: Literal["q", "kv"]
    summaries: dict[str, Broadcast]

    @property
    def shifted(self) -> bool:
        return self.extras.kv_starts is not None


def list_blocks(
    spec: Spec,
    extras: Extras,
    rows: tuple[int, int],
    sizes: tuple[int, int],
    side: Literal["q", "kv"],
    head_groups: int,
) -> BlockLists:
    """As `block_lists.list_blocks`, with `from_kv_start`, for masks and segment ids but no function."""
    assert spec.mask_function is None
    tables = {name: x for name in TABLES[1:] if (x := getattr(extras, name)) is not None}
    summaries = {
        name: dataclasses.replace(
            x, data=_summarise(x.data, (max(x.data.shape[1] // head_groups, 1), *sizes))
        )
        for name, x in tables.items()
    }
    listing = _Listing(spec, extras._replace(**dict.fromkeys(TABLES)), rows, sizes, side, summaries)
    lengths = extras.q_lengths, extras.kv_lengths, extras.kv_starts, extras.q_offset
    entries = [math.prod(x.batch or x.data.shape[:1]) for x in summaries.values()]
    entries += [x.shape[0] for x in lengths if x is not None]
    planes = greatest(*entries), max(x.data.shape[1] for x in summaries.values())
    runs = pl.cdiv(rows[0], sizes[0]), pl.cdiv(rows[1], sizes[1]) + listing.shifted
    tiles, blocks = runs if side == "q" else runs[::-1]
    writes = BlockLists(*(jax.ShapeDtypeStruct((*planes, tiles, n), jnp.int32) for n in (blocks, 2)))
    grid = pl.cdiv(math.prod(planes) * tiles, _warps())
    return Launch("jaxflash_lists", _list, listing, writes, grid=grid).run()[1]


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
    writes, grid = jax.ShapeDtypeStruct((*shape, 4), jnp.int32), pl.cdiv(math.prod(shape), _warps())
    return Launch("jaxflash_summaries", _summary, (table, window), writes, grid=grid).run()[1]


def _summary(operands: Any, _: Any, summaries: Any) -> None:
    (table, window), (own, lane) = operands, _own(summaries.shape[:4])
    step = 16 if table.dtype.itemsize == 1 and window[2] > 1 else 1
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


def _list(listing: _Listing, _: Any, lists: BlockLists) -> None:
    (batch, plane, tile), lane = _own(lists.rows.shape[:3])
    sequence, sizes = read_sequence(listing.spec, listing.extras, batch, 0, *listing.rows), listing.sizes
    blocks, order = lists.rows.shape[3], 1 if listing.side == "q" else -1
    back = ceil_divide(sequence.kv.start, sizes[1]) * sizes[1] - sequence.kv.start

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
        top, left = q_run * sizes[0], kv_run * sizes[1] - back
        some, every = block_lists.all_of(by_tables(q_run, kv_run))
        if listing.shifted:
            before = block_lists.all_of(by_tables(q_run, kv_run - 1))
            some, every = some | before.some, every & before.every
        band = block_lists.of_band(sequence, top, left, sizes)
        some, every = some & band.some & (block < blocks), every & band.every
        masked, clear = (jnp.where(some & x, 1, 0) for x in (~every, every))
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
    ptx.store_value(lists.rows, (batch, plane, tile, 0), jnp.int32(stop), total == 0)
    for i in (lane,) if _lanes() > 1 else map(jnp.int32, range(2)):
        ptx.store_value(lists.counts, (batch, plane, tile, i), jnp.where(i == 0, total, masked), i < 2)
