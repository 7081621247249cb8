"""Brings rows from anywhere in global memory into the panels of `smem.py`, with a whole warpgroup.

Each thread names one row, and eight lanes copy 128 bytes of it together. wgmma may read what `cp.async`
has brought once a barrier has seen it land, and `commit_writes` has followed.
"""

import itertools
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

_THREAD = ".reg .b32 lane, warp; mov.b32 lane, %laneid; mov.b32 warp, %tid.x; bfe.u32 warp, warp, 5, 2;"


@twin(jnp.arange)
def own_row(height: int) -> jax.Array:
    """The row of a matrix of 32, 64 or 128 that this thread names. See `warp.py`."""
    share = height // 4
    text = _THREAD + f"and.b32 lane, lane, {share - 1}; mad.lo.s32 {{}}, warp, {share}, lane;"
    return asm(text.format, returns=INT)


def _gather_rows(target: Any, source: Any, first: Index, row: jax.Array, *head: jax.Array) -> None:
    rows = source[...].at[jnp.where(row < 0, source.shape[0], first + row), *head]
    rows = rows.get(mode="fill", fill_value=0)
    target[...] = jnp.pad(rows, ((0, 0), (0, target.shape[1])))[:, : target.shape[1]]


@twin(_gather_rows)
def gather_rows(target: Any, source: Any, first: Index, row: jax.Array, *head: jax.Array) -> None:
    """Starts to fill each `own_row` of a stage from `source[first + row, *head]`, for `Barrier.await_copies`.

    Where `row` is negative, and past the source's columns, it gets zeros.
    """
    height, size = target.shape[0], source.dtype.itemsize

    def copy(target_at: Pointer, source_at: Pointer, row: str, *head: str) -> Iterator[str]:
        yield f"{_THREAD} .reg .b32 piece, to<2>, x, pieces; .reg .b64 from, at; .reg .pred absent, blank;"
        stride = source_at.strides[0]
        if head:  # Counting in pieces of 16 bytes leaves one number to pass between the lanes.
            yield f"""
                shr.u32 x, {stride}, 4; mul.lo.s32 pieces, {row}, x;
                shr.u32 x, {source_at.strides[1]}, 4; mad.lo.s32 pieces, {head[0]}, x, pieces;
                setp.lt.s32 absent, {row}, 0; selp.b32 pieces, -1, pieces, absent;"""
            row, stride = "pieces", 16
        yield f"""
            and.b32 piece, lane, 7; shr.u32 lane, lane, 3;
            mad.wide.u32 from, piece, 16, {source_at};
            mad.lo.s32 x, warp, {height // 4}, lane; mad.lo.s32 to0, x, {ROW_BYTES}, {target_at};
            xor.b32 x, piece, lane; mad.lo.s32 to0, x, 16, to0; xor.b32 to1, to0, 64;"""
        for i in range(height // 16):
            yield f"""
                add.s32 x, lane, {4 * i}; shfl.sync.idx.b32 x, {row}, x, 31, 0xffffffff;
                setp.lt.s32 absent, x, 0; mad.wide.s32 at, x, {stride}, from;"""
            for left in range(0, target.shape[1] * size, ROW_BYTES):
                pieces, to = (source.shape[-1] * size - left) // 16, 4 * i * ROW_BYTES + left * height
                yield f"setp.ge.or.s32 blank, piece, {pieces}, absent;"
                yield f"cp.async.cg.shared.global [to{i % 2} + {to}], [at + {left}], 16, blank;"

    asm(copy, target, source.at[pl.ds(first, 1)], row, *head, read_only=True)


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
    text = f"""{_THREAD}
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


def _widen(source: Any, target: Any) -> None:
    target[...] = source[:, : target.shape[1]].astype(target.dtype)


@twin(_widen)
def widen(source: Any, target: Any) -> None:
    """Converts a stage of fp8 into one of 16 bits, exactly. wgmma may read it after `commit_writes`.

    Neighbouring threads take neighbouring rows, which the swizzle spreads over the banks.
    """
    height, columns = target.shape

    def piece(origin: str, number: int) -> tuple[str, str]:
        return f"xor.b32 at, {origin}, {number % 8 * 16};", f"[at + {number // 8 * height * ROW_BYTES}]"

    def two_pairs(word: str, pairs: tuple[str, str]) -> Iterator[str]:
        yield f"mov.b32 {{half0, half1}}, {word};"
        yield from (f"cvt.rn.f16x2.e4m3x2 {pair}, half{i};" for i, pair in enumerate(pairs))
        for pair in pairs if target.dtype == jnp.bfloat16 else ():
            yield f"""mov.b32 {{half0, half1}}, {pair}; cvt.f32.f16 low, half0; cvt.f32.f16 high, half1;
                cvt.rn.bf16x2.f32 {pair}, high, low;"""

    def convert(source: Pointer, target: Pointer) -> Iterator[str]:
        yield f"""{PLACE}
            .reg .b32 from, to, at, raw<16>, pair<4>, low, high; .reg .b16 half<2>;
            and.b32 row, thread, {height - 1}; shr.u32 place, thread, {height.bit_length() - 1};
            and.b32 scratch, thread, 7;
            xor.b32 at, place, scratch; mad.lo.s32 from, row, {ROW_BYTES}, {source};
            mad.lo.s32 from, at, 16, from;
            shl.b32 at, place, 1; xor.b32 at, at, scratch;
            mad.lo.s32 to, row, {ROW_BYTES}, {target}; mad.lo.s32 to, at, 16, to;"""
        for numbers in itertools.batched(range(0, columns // 16, 128 // height), 4):
            for i, number in enumerate(numbers):
                locate, address = piece("from", number)
                yield locate + f"ld.shared.v4.b32 {group(f'raw{4 * i + j}' for j in range(4))}, {address};"
            for i in range(2 * len(numbers)):
                yield from two_pairs(f"raw{2 * i}", ("pair0", "pair1"))
                yield from two_pairs(f"raw{2 * i + 1}", ("pair2", "pair3"))
                locate, address = piece("to", 2 * numbers[i // 2] + i % 2)
                yield locate + f"st.shared.v4.b32 {address}, {{pair0, pair1, pair2, pair3}};"

    asm(convert, source, target)
