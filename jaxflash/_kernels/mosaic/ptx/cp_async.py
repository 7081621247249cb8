"""Brings rows from anywhere in global memory into the panels of `smem.py`, with a whole warpgroup.

Each thread names one row, and eight lanes copy 128 bytes of it together. wgmma may read what `cp.async`
has brought once a barrier has seen it land, and `commit_writes` has followed.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.fragments import PLACE
from jaxflash._kernels.mosaic.ptx.inline import INT, Pointer, asm, group, twin
from jaxflash._kernels.mosaic.ptx.smem import ROW_BYTES

THREAD = ".reg .b32 lane, warp; mov.b32 lane, %laneid; mov.b32 warp, %tid.x; bfe.u32 warp, warp, 5, 2;"


@twin(jnp.arange)
def own_row(height: int) -> jax.Array:
    """The row of a matrix of 16, 32, 64 or 128 that this thread names. See `warp.py`."""
    share = height // 4
    text = THREAD + f"and.b32 lane, lane, {share - 1}; mad.lo.s32 {{}}, warp, {share}, lane;"
    return asm(text.format, returns=INT)


def named_rows(source: Any, first: Index, row: jax.Array, *head: jax.Array) -> jax.Array:
    """For the twins: the rows that the threads name."""
    rows = source[...].at[jnp.where(row < 0, source.shape[0], first + row), *head]
    return rows.get(mode="fill", fill_value=0)


def name_row(source: Pointer, row: str, *head: str) -> tuple[str, str, Any]:
    """Text that puts a thread's row and head into one number, that number, and its unit in bytes.

    Counting in pieces of 16 bytes leaves one number to pass between the lanes. It is negative if `row` is.
    """
    text = f"{THREAD} .reg .b32 x, pieces; .reg .pred absent;"
    if not head:
        return text, row, source.strides[0]
    text += f"""
        shr.u32 x, {source.strides[0]}, 4; mul.lo.s32 pieces, {row}, x;
        shr.u32 x, {source.strides[1]}, 4; mad.lo.s32 pieces, {head[0]}, x, pieces;
        setp.lt.s32 absent, {row}, 0; selp.b32 pieces, -1, pieces, absent;"""
    return text, "pieces", 16


def _gather_rows(target: Any, source: Any, first: Index, row: jax.Array, *head: jax.Array) -> None:
    rows = named_rows(source, first, row, *head)
    target[...] = jnp.pad(rows, ((0, 0), (0, target.shape[1])))[:, : target.shape[1]]


@twin(_gather_rows)
def gather_rows(target: Any, source: Any, first: Index, row: jax.Array, *head: jax.Array) -> None:
    """Starts to fill each `own_row` of a stage from `source[first + row, *head]`, for `Barrier.await_copies`.

    Where `row` is negative, and past the source's columns, it gets zeros.
    """
    height, size = target.shape[0], source.dtype.itemsize

    def copy(target_at: Pointer, source_at: Pointer, row: str, *head: str) -> Iterator[str]:
        text, row, stride = name_row(source_at, row, *head)
        yield f"""{text}
            .reg .b32 piece, to<2>; .reg .b64 from, at; .reg .pred blank;
            and.b32 piece, lane, 7; shr.u32 lane, lane, 3;
            mad.wide.u32 from, piece, 16, {source_at};
            mad.lo.s32 x, warp, {height // 4}, lane; mad.lo.s32 to0, x, {ROW_BYTES}, {target_at};
            and.b32 x, x, 7; xor.b32 x, piece, x;
            mad.lo.s32 to0, x, 16, to0; xor.b32 to1, to0, 64;"""
        for i in range(height // 16):
            yield f"""
                add.s32 x, lane, {4 * i}; shfl.sync.idx.b32 x, {row}, x, 31, 0xffffffff;
                setp.lt.s32 absent, x, 0; mad.wide.s32 at, x, {stride}, from;"""
            for left in range(0, target.shape[1] * size, ROW_BYTES):
                pieces, to = (source.shape[-1] * size - left) // 16, 4 * i * ROW_BYTES + left * height
                yield f"setp.ge.or.s32 blank, piece, {pieces}, absent;"
                yield f"cp.async.cg.shared.global [to{i % 2} + {to}], [at + {left}], 16, blank;"

    asm(copy, target, source.at[pl.ds(first, 1)], row, *head, read_only=True)


@twin(lambda source, first, row, *head: None)
def prefetch_named(source: Any, first: Index, row: jax.Array, *head: jax.Array) -> None:
    """Draws into the L2 cache what `gather_rows` would read for a stage of up to 64 rows."""
    size = source.shape[-1] * source.dtype.itemsize

    def prefetch(source_at: Pointer, row: str, *head: str) -> Iterator[str]:
        text, row, stride = name_row(source_at, row, *head)
        yield f"""{text}
            .reg .b64 at; .reg .pred wanted;
            shr.u32 lane, lane, 4; mad.wide.u32 at, lane, {ROW_BYTES}, {source_at};
            mad.wide.s32 at, {row}, {stride}, at; setp.lt.s32 absent, {row}, 0;"""
        for left in range(0, size, 2 * ROW_BYTES):  # Two lanes have each row.
            yield f"setp.lt.and.s32 wanted, lane, {pl.cdiv(size - left, ROW_BYTES)}, !absent;"
            yield f"@wanted prefetch.global.L2 [at + {left}];"

    asm(prefetch, source.at[pl.ds(first, 1)], row, *head, read_only=True)


def _gather_entries(target: Any, source: Any, index: jax.Array, fill: float) -> None:
    target[...] = jnp.where(index < 0, fill, jnp.take(source[...], index, mode="clip"))


@twin(_gather_entries)
def gather_entries(target: Any, source: Any, index: jax.Array, fill: float) -> None:
    """As `gather_rows`, for a vector of fp32, which gets `fill` where `index` is negative."""
    text = f""".reg .b32 to; .reg .b64 from; .reg .pred absent;
        mad.lo.s32 to, {{3}}, 4, {{0}}; mad.wide.s32 from, {{2}}, 4, {{1}}; setp.lt.s32 absent, {{2}}, 0;
        @!absent cp.async.ca.shared.global [to], [from], 4;
        @absent st.shared.b32 [to], {np.float32(fill).view(np.uint32)};"""
    asm(text.format, target, source, index, own_row(target.shape[0]), read_only=True)


def _store_entries(target: Any, value: jax.Array) -> None:
    target[...] = value


@twin(_store_entries)
def store_entries(target: Any, value: jax.Array) -> None:
    """Each thread sets its `own_row` of a vector of fp32."""
    text = ".reg .b32 to; mad.lo.s32 to, {2}, 4, {0}; st.shared.f32 [to], {1};"
    asm(text.format, target, value, own_row(target.shape[0]))


def _note_present(ref: Any, row: jax.Array) -> None:
    ref[...] = (row >= 0).astype(ref.dtype)


@twin(_note_present)
def note_present(ref: Any, row: jax.Array) -> None:
    """Records which rows `gather_rows` found, for `hide_absent`. On the GPU each takes a bit."""
    share = ref.shape[0] // 4
    text = f"""{THREAD}
        .reg .pred found; setp.ge.s32 found, {{1}}, 0; vote.sync.ballot.b32 lane, found, 0xffffffff;
        mad.lo.s32 warp, warp, {share // 8}, {{0}}; st.shared.u{share} [warp], lane;"""
    asm(text.format, ref, row)


@twin(lambda tile, ref: jnp.where(ref[...] != 0, tile, -jnp.inf))
def hide_absent(tile: jax.Array, ref: Any) -> jax.Array:
    """Puts -inf in the columns whose rows were not found. If all were, this is a load and a branch."""
    words = [f"word{i}" for i in range(tile.shape[1] // 32)]

    def hide(scores: list[str], base: Pointer) -> Iterator[str]:
        vector = f".v{len(words)}" if len(words) > 1 else ""
        yield f""".reg .b32 word<4>, all; .reg .pred hide;
            ld.shared{vector}.b32 {group(words)}, [{base}]; mov.b32 all, -1;"""
        yield from (f"and.b32 all, all, {word};" for word in words)
        yield "setp.eq.s32 hide, all, -1; vote.sync.all.pred hide, hide, 0xffffffff; @hide bra.uni done;"
        yield PLACE + "shl.b32 place, place, 1;"
        yield from (f"shr.u32 {word}, {word}, place;" for word in words)
        for i, score in enumerate(scores):
            word, bit = divmod(i // 4 * 8 + i % 2, 32)
            yield f"and.b32 all, word{word}, {1 << bit}; setp.eq.s32 hide, all, 0;"
            yield f"selp.f32 {score}, 0fFF800000, {score}, hide;"
        yield "done:"

    return asm(hide, ref, updates=tile)
