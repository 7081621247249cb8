"""Converts rows of fp8 to 16 bits, exactly, on their way into the panels of `smem.py`."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.cp_async import THREAD, name_row, named_rows
from jaxflash._kernels.mosaic.ptx.fragments import PLACE
from jaxflash._kernels.mosaic.ptx.inline import Pointer, asm, group, like, twin
from jaxflash._kernels.mosaic.ptx.smem import ROW_BYTES, Matrix

_REGISTERS = ".reg .b32 pair<4>, low, high; .reg .b16 half<2>;"
_PAIRS = "{pair0, pair1, pair2, pair3}"


def _eight(first: str, second: str, dtype: Any) -> Iterator[str]:
    """From two words of fp8 to the `_PAIRS`."""
    for word, pairs in ((first, ("pair0", "pair1")), (second, ("pair2", "pair3"))):
        yield f"mov.b32 {{half0, half1}}, {word};"
        yield from (f"cvt.rn.f16x2.e4m3x2 {pair}, half{i};" for i, pair in enumerate(pairs))
        for pair in pairs if dtype == jnp.bfloat16 else ():
            yield f"""mov.b32 {{half0, half1}}, {pair}; cvt.f32.f16 low, half0; cvt.f32.f16 high, half1;
                cvt.rn.bf16x2.f32 {pair}, high, low;"""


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

    def convert(source: Pointer, target_at: Pointer) -> Iterator[str]:
        yield f"""{PLACE} {_REGISTERS}
            .reg .b32 from, to, at, raw<16>;
            and.b32 row, thread, {height - 1}; shr.u32 place, thread, {height.bit_length() - 1};
            and.b32 scratch, thread, 7;
            xor.b32 at, place, scratch; mad.lo.s32 from, row, {ROW_BYTES}, {source};
            mad.lo.s32 from, at, 16, from;
            shl.b32 at, place, 1; xor.b32 at, at, scratch;
            mad.lo.s32 to, row, {ROW_BYTES}, {target_at}; mad.lo.s32 to, at, 16, to;"""
        for numbers in itertools.batched(range(0, columns // 16, 128 // height), 4):
            for i, number in enumerate(numbers):
                locate, address = piece("from", number)
                yield locate + f"ld.shared.v4.b32 {group(f'raw{4 * i + j}' for j in range(4))}, {address};"
            for i in range(2 * len(numbers)):
                yield from _eight(f"raw{2 * i}", f"raw{2 * i + 1}", target.dtype)
                locate, address = piece("to", 2 * numbers[i // 2] + i % 2)
                yield locate + f"st.shared.v4.b32 {address}, {_PAIRS};"

    asm(convert, source, target)


@twin(named_rows)
def load_named(source: Any, first: Index, row: jax.Array, *head: jax.Array) -> jax.Array:
    """As `gather_rows`, for 64 rows of at most 128 fp8 values, but into registers, for `store_widened`."""

    def load(words: list[str], source_at: Pointer, row: str, *head: str) -> Iterator[str]:
        text, row, stride = name_row(source_at, row, *head)
        yield f"""{text}
            .reg .b32 piece; .reg .b64 from, at<4>; .reg .pred wanted<4>;
            and.b32 piece, lane, 7; shr.u32 lane, lane, 3; mad.wide.u32 from, piece, 16, {source_at};
            setp.ge.s32 absent, piece, {source.shape[-1] // 16};"""
        for i in range(4):
            yield f"""
                add.s32 x, lane, {4 * i}; shfl.sync.idx.b32 x, {row}, x, 31, 0xffffffff;
                setp.ge.and.s32 wanted{i}, x, 0, !absent; mad.wide.s32 at{i}, x, {stride}, from;"""
        yield from (f"mov.b32 {word}, 0;" for word in words)
        for i, piece in enumerate(itertools.batched(words, 4)):
            yield f"@wanted{i} ld.global.nc.L1::no_allocate.v4.b32 {group(piece)}, [at{i}];"

    words = like((64, 32), jnp.int32)
    return asm(load, source.at[pl.ds(first, 1)], row, *head, returns=words, read_only=True)


def _store_widened(target: Matrix, rows: jax.Array) -> None:
    target.plain[...] = jnp.pad(rows.astype(target.dtype), ((0, 0), (0, target.width - rows.shape[1])))


@twin(_store_widened)
def store_widened(target: Matrix, rows: jax.Array) -> None:
    """Fills one or two panels with what `load_named` gave. wgmma may read them after `commit_writes`."""

    def store(words: list[str], base: Pointer, offset: str) -> Iterator[str]:
        yield f"""{THREAD} {_REGISTERS}
            .reg .b32 piece, x, to, at; .reg .pred inside;
            and.b32 piece, lane, 7; shr.u32 lane, lane, 3; setp.lt.s32 inside, piece, {target.width // 16};
            mad.lo.s32 x, warp, 16, lane; mad.lo.s32 to, x, {ROW_BYTES}, {base}; add.s32 to, to, {offset};
            shr.u32 x, piece, 2; mad.lo.s32 to, x, {target.panel_bytes}, to;
            and.b32 x, piece, 3; shl.b32 x, x, 1; xor.b32 x, x, lane; mad.lo.s32 to, x, 16, to;"""
        for n, pair in enumerate(itertools.batched(words, 2)):
            i, half = divmod(n, 2)
            yield from _eight(pair[0], pair[1], target.dtype)
            yield f"xor.b32 at, to, {16 * half + 64 * (i % 2)};"
            yield f"@inside st.shared.v4.b32 [at + {4 * i * ROW_BYTES}], {_PAIRS};"

    asm(store, rows, target.buffer, target.offset())
