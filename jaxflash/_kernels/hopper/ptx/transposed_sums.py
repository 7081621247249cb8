"""Adds a matrix in shared memory, transposed, to an array in global memory."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.inline import ATOMIC, HALVES, Pointer, asm, twin
from jaxflash._kernels.mosaic.ptx.smem import ROW_BYTES, Matrix

type Pair = tuple[Index, Index]

TRANSPOSED_SHAPE = 64, 136  # The spare columns spread the banks.


def _add_transposed(source: Matrix, room: Any, ref: Any, corner: Pair, counts: Pair, warps: int) -> None:
    values = source.T.read()

    @pl.loop(0, jnp.minimum(counts[0], source.width))
    def _(row: Index) -> None:
        @pl.loop(0, (counts[1] + 63) >> 6)
        def _(run: Index) -> None:
            with jax.named_scope(ATOMIC):
                ref[corner[0] + row, pl.ds(corner[1] + 64 * run, 64)] += values.reshape(-1, 2, 64)[row, run]


@twin(_add_transposed)
def add_transposed(source: Matrix, room: Any, ref: Any, corner: Pair, counts: Pair, warps: int) -> None:
    """Adds a 16-bit stage of `[128, 64]` to `counts` rows and columns of `ref` from `corner`, atomically.

    `ref` has the stage's dtype, and whole runs of 64 columns. The last `warps` of a warpgroup call it. Each
    transposes eight rows at a time into `room`, of `TRANSPOSED_SHAPE`, from where TMA adds them.
    """
    kind, size = HALVES[source.dtype.name], ((counts[1] + 63) >> 6) * 128

    def add(
        base: Pointer, offset: str, room: Pointer, target: Pointer, rows: str, size: str
    ) -> Iterator[str]:
        yield f"""
            .reg .b32 lane, first, piece, row, key, from, to, w<4>; .reg .b64 at; .reg .pred go, leader;
            mov.b32 lane, %laneid; mov.b32 first, %tid.x; not.b32 first, first; bfe.u32 first, first, 5, 2;
            shfl.sync.idx.b32 piece, first, 0, 31, 0xffffffff;
            cp.async.bulk.wait_group.read 0; bar.warp.sync 0xffffffff;
            again: .pragma "nounroll";
            xor.b32 from, lane, piece; and.b32 from, from, 7; shl.b32 from, from, 4;
            mad.lo.s32 from, lane, {ROW_BYTES}, from;
            add.s32 from, from, {base}; add.s32 from, from, {offset};
            and.b32 row, lane, 7; mad.lo.s32 row, piece, 8, row;
            mad.lo.s32 to, row, {room.strides[0]}, {room};
            shr.u32 key, lane, 3; mad.lo.s32 to, key, 16, to;"""
        for left in range(0, source.height, 32):
            words = "{w0, w1, w2, w3}"
            yield f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {words}, [from + {left * ROW_BYTES}];"
            yield f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [to + {2 * left}], {words};"
        yield """
            fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff; elect.sync _|leader, 0xffffffff;"""
        for i in range(8):
            yield f"""mad.lo.s32 row, piece, 8, {i}; setp.lt.and.s32 go, row, {rows}, leader;
                mad.lo.s32 to, row, {room.strides[0]}, {room};
                mad.wide.u32 at, row, {target.strides[0]}, {target};
                @go cp.reduce.async.bulk.global.shared::cta.bulk_group.add.noftz.{kind} [at], [to], {size};"""
        yield f"""add.s32 piece, piece, {warps}; setp.lt.s32 go, piece, 8; @go bra.uni again;
            cp.async.bulk.commit_group;"""

    target = ref.at[pl.ds(corner[0], 1), pl.ds(corner[1], 1)]
    asm(add, source.buffer, source.offset(), room, target, counts[0], size)


@twin(lambda: None)
def finish_additions() -> None:
    """Waits until TMA has read all that this warp's `add_transposed` gave it."""
    asm(lambda: "cp.async.bulk.wait_group.read 0;")
