"""Adds a matrix in shared memory, transposed, to an array in global memory."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.inline import ATOMIC, HALVES, Pointer, asm, twin
from jaxflash._kernels.mosaic.ptx.smem import ROW_BYTES, Matrix


def _add_transposed(
    source: Matrix, ref: Any, corner: tuple[Index, Index], counts: tuple[Index, Index], warps: int
) -> None:
    values = source.T.read().astype(ref.dtype)

    @pl.loop(0, jnp.minimum(counts[0], source.width))
    def _(row: Index) -> None:
        @pl.loop(0, (counts[1] + 31) >> 5)
        def _(run: Index) -> None:
            with jax.named_scope(ATOMIC):
                ref[corner[0] + row, pl.ds(corner[1] + 32 * run, 32)] += values.reshape(-1, 4, 32)[row, run]


@twin(_add_transposed)
def add_transposed(
    source: Matrix, ref: Any, corner: tuple[Index, Index], counts: tuple[Index, Index], warps: int
) -> None:
    """Adds a 16-bit stage of `[128, 64]` to `counts` rows and columns of `ref` from `corner`, atomically.

    `ref` has the stage's dtype or fp32, and room for whole runs of 32 columns. The last `warps` of a
    warpgroup call it, and each takes eight rows of `ref` at a time. The rows that lanes name to `ldmatrix`
    are so ordered that each lane gets 16 adjacent bytes. In 16 bits they come permuted, to spread the banks.
    """
    kind, is_wide = HALVES[source.dtype.name], ref.dtype == jnp.float32

    def add(base: Pointer, offset: str, target: Pointer, rows: str, columns: str) -> Iterator[str]:
        yield """
            .reg .b32 lane, piece, row, place, key, x, from, w<4>; .reg .b64 at; .reg .b16 half<2>;
            .reg .f32 v<4>; .reg .pred go, exists, bit<3>;
            mov.b32 lane, %laneid; mov.b32 piece, %tid.x; not.b32 piece, piece; bfe.u32 piece, piece, 5, 2;
            bfe.u32 place, lane, 1, 2; shr.u32 x, lane, 3; and.b32 key, lane, 1;"""
        if is_wide:
            yield "and.b32 row, x, 1; mad.lo.s32 key, row, 2, key; mad.lo.s32 key, place, 4, key;"
            yield "and.b32 x, x, 2; mad.lo.s32 key, x, 8, key;"
        else:
            yield "xor.b32 x, x, place; mad.lo.s32 key, x, 2, key; mad.lo.s32 key, place, 8, key;"
        yield f"""
            and.b32 place, lane, 3; and.b32 x, place, 1; setp.ne.s32 bit1, x, 0; setp.gt.s32 bit2, place, 1;
            again: .pragma "nounroll";
            xor.b32 from, key, piece; and.b32 from, from, 7; shl.b32 from, from, 4;
            mad.lo.s32 from, key, {ROW_BYTES}, from; add.s32 from, from, {base}; add.s32 from, from, {offset};
            shr.u32 row, lane, 2; mad.lo.s32 row, piece, 8, row; setp.lt.s32 exists, row, {rows};
            mad.wide.u32 at, place, 16, {target}; mad.wide.u32 at, row, {target.strides[0]}, at;"""
        for left in range(0, source.height, 32):
            words, address = "{w0, w1, w2, w3}", f"[from + {left * ROW_BYTES}]"
            yield f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {words}, {address};"
            yield f"setp.gt.and.s32 go, {columns}, {left}, exists;"
            yield from add_wide(left) if is_wide else add_narrow(left)
        yield f"add.s32 piece, piece, {warps}; setp.lt.s32 go, piece, 8; @go bra.uni again;"

    def add_wide(left: int) -> Iterator[str]:
        for i in (0, 2):
            for j in range(2):
                yield f"mov.b32 {{half0, half1}}, w{i + j};"
                yield from (f"cvt.f32.{kind} v{2 * j + half}, half{half};" for half in range(2))
            yield f"@go red.global.add.v4.f32 [at + {4 * left + 32 * i}], {{v0, v1, v2, v3}};"

    def add_narrow(left: int) -> Iterator[str]:
        for bit, low in ((1, 0), (1, 2), (2, 0), (2, 1)):
            yield f"""selp.b32 x, w{low + bit}, w{low}, bit{bit};
                selp.b32 w{low + bit}, w{low}, w{low + bit}, bit{bit}; mov.b32 w{low}, x;"""
        yield f"@go red.global.add.noftz.v4.{kind}x2 [at + {2 * left}], {{w0, w1, w2, w3}};"

    asm(add, source.buffer, source.offset(), ref.at[pl.ds(corner[0], 1), pl.ds(corner[1], 1)], *counts)
