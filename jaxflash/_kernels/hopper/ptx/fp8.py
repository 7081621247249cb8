"""The two factors of `P V` in fp8.

wgmma contracts 8-bit matrices only along their stored rows, so V has to be transposed. It also wants four
adjacent keys of P from each thread, which holds two pairs, 8 apart. Rather than shuffle P, both factors
order each 16 keys as a quad holds them: 0, 1, 8, 9, then 2, 3, 10, 11, and so on.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._kernels.mosaic.ptx.inline import Pointer, asm, group, like, twin
from jaxflash._kernels.mosaic.ptx.smem import ROW_BYTES


@twin(lambda tile: jnp.minimum(tile, 448).astype(jnp.float8_e4m3fn))
def to_fp8(tile: jax.Array) -> jax.Array:
    """Rounds weights to e4m3, for `matmul` alone. On the GPU each int32 holds four."""

    def convert(words: list[str], values: list[str]) -> Iterator[str]:
        yield ".reg .b16 half<2>;"
        for i, word in enumerate(words):
            for half in range(2):
                low = i // 2 * 8 + i % 2 * 2 + 4 * half
                yield f"cvt.rn.satfinite.e4m3x2.f32 half{half}, {values[low + 1]}, {values[low]};"
            yield f"mov.b32 {word}, {{half0, half1}};"

    return asm(convert, tile, returns=like((64, tile.shape[1] // 4), jnp.int32))


def _transpose(source: Any, target: Any, warps: int) -> None:
    target[:, : source.shape[0]] = source[:, : target.shape[0]].T


@twin(_transpose)
def transpose(source: Any, target: Any, warps: int) -> None:
    """PingPong a stage of V into one with a row for each column. wgmma may read it after `commit_writes`.

    The last `warps` of a warpgroup call it, and each takes 16 keys at a time. `ldmatrix` transposes pairs of
    columns, and `prmt` parts them. Half the lanes put the odd column first, which spreads the banks.
    """
    keys, columns = source.shape[0], target.shape[0]

    def move(source: Pointer, target: Pointer) -> Iterator[str]:
        yield f"""
            .reg .b32 lane, run, from, to, at, x, y, pick<2>, in<8>, out<4>; .reg .pred more;
            mov.b32 lane, %laneid; mov.b32 run, %tid.x; not.b32 run, run; bfe.u32 run, run, 5, 2;
            shfl.sync.idx.b32 run, run, 0, 31, 0xffffffff;
            setp.ge.s32 more, run, {keys // 16}; @more bra.uni done;
            shr.u32 x, lane, 4; mad.lo.s32 pick0, x, 0x1111, 0x6420; xor.b32 pick1, pick0, 0x1111;
            and.b32 y, lane, 7; xor.b32 from, x, y; shl.b32 from, from, 4;
            and.b32 at, lane, 15; mad.lo.s32 from, at, {ROW_BYTES}, from; add.s32 from, from, {source};
            shr.u32 at, lane, 1; xor.b32 at, at, lane; bfe.u32 at, at, 2, 1;
            mad.lo.s32 y, y, 2, at; mad.lo.s32 y, x, 16, y;
            mad.lo.s32 to, y, {ROW_BYTES}, {target}; and.b32 y, y, 7; mad.lo.s32 to, y, 16, to;
            again: .pragma "nounroll";
            mad.lo.s32 x, run, {16 * ROW_BYTES}, from; shl.b32 y, run, 4;"""
        if keys > ROW_BYTES:  # The target has several panels.
            yield f"and.b32 y, y, {ROW_BYTES - 1}; xor.b32 y, y, to;"
            yield f"shr.u32 at, run, 3; mad.lo.s32 y, at, {columns * ROW_BYTES}, y;"
        else:
            yield "xor.b32 y, y, to;"
        for lefts in itertools.batched(range(0, columns, 32), 2):
            loaded = [[f"in{4 * i + j}" for j in range(4)] for i in range(len(lefts))]
            for left, words in zip(lefts, loaded, strict=True):
                yield f"xor.b32 at, x, {left % ROW_BYTES};"
                address = f"[at + {left // ROW_BYTES * keys * ROW_BYTES}]"
                yield f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {group(words)}, {address};"
            for left, words in zip(lefts, loaded, strict=True):
                for i in range(4):
                    yield f"prmt.b32 out{i}, {words[i & 2]}, {words[i | 1]}, pick{i % 2};"
                address = f"[y + {left * ROW_BYTES}]"
                yield f"stmatrix.sync.aligned.m8n8.x4.shared.b16 {address}, {{out0, out1, out2, out3}};"
        yield f"add.s32 run, run, {warps}; setp.lt.s32 more, run, {keys // 16}; @more bra.uni again; done:"

    asm(move, source, target)
