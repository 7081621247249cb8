"""Rectangles of a bias, a mask or segment ids, which each thread reads from global memory into its tile."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import is_single
from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.dynamic_ref import Strided
from jaxflash._kernels.mosaic.ptx.fragments import PLACE
from jaxflash._kernels.mosaic.ptx.inline import HALVES, Pointer, asm, like, twin

type Pair = tuple[Index, Index]


def _wide(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32


def _read_window(
    source: Any, plane: Pair, corner: Pair, ends: Pair, width: int, transposed: bool
) -> jax.Array:
    shape = (64, width)[:: -1 if transposed else 1]
    rows, columns = (
        first + lax.broadcasted_iota(jnp.int32, shape, axis) for axis, first in enumerate(corner)
    )
    values = source[plane].at[rows, columns].get(mode="clip").astype(_wide(source.dtype))
    values = jnp.where((rows < ends[0]) & (columns < ends[1]), values, 0)
    return values.T if transposed else values


@twin(_read_window)
def read_window(
    source: Any, plane: Pair, corner: Pair, ends: Pair, width: int, transposed: bool
) -> jax.Array:
    """A tile of fp32 or int32, from the query and the key of the `corner` on, in a `plane` of the source.

    The source is `[entries, heads, q, kv]`, and its last two axes may be broadcast. From the `ends` on the
    values are 0. A `transposed` tile has a row for each key.
    """
    dtype, order = source.dtype, -1 if transposed else 1
    varies = [not is_single(n) for n in source.shape[2:]]
    counts = [end - first for first, end in zip(corner, ends, strict=True)][::order]
    index = *plane, *(first if moves else 0 for first, moves in zip(corner, varies, strict=True))

    def load(tile: list[str], base: Pointer, rows: str, columns: str, *index: Any) -> Iterator[str]:
        down, across = (
            n if moves else 0 for n, moves in [*zip(base.strides[2:], varies, strict=True)][::order]
        )
        yield f"""{PLACE} .reg .b64 at, line<2>; .reg .b32 left; .reg .b16 half; .reg .pred has<2>, go;
            mov.b64 line0, {base}; shl.b32 place, place, 1;"""
        for i, stride in zip(index, base.strides, strict=False):
            yield f"mov.b32 left, {i}; cvt.s64.s32 at, left; mad.lo.s64 line0, at, {stride}, line0;"
        yield f"""mad.wide.u32 line0, row, {down}, line0; mad.wide.u32 line0, place, {across}, line0;
            mad.wide.u32 line1, 8, {down}, line0; sub.s32 left, {rows}, row;
            setp.gt.s32 has0, left, 0; setp.gt.s32 has1, left, 8; sub.s32 left, {columns}, place;"""
        for i, value in enumerate(tile):
            half, column = i // 2 % 2, i // 4 * 8 + i % 2
            if across == 0 and column:
                yield f"mov.b32 {value}, {tile[2 * half]};"
                continue
            yield f"setp.gt.and.s32 go, left, {column}, has{half};"
            yield f"mad.wide.u32 at, {column}, {across}, line{half};"
            if dtype.itemsize == 2:
                yield "mov.b16 half, 0; @go ld.global.nc.b16 half, [at];"
                yield f"cvt.f32.{HALVES[dtype.name]} {value}, half;"
            else:
                kind = "u8" if dtype.itemsize == 1 else "b32"
                yield f"mov.b32 {value}, 0; @go ld.global.nc.{kind} {value}, [at];"

    # Mosaic would find the corner as if a boolean took one bit, but XLA gives it a byte.
    if isinstance(source, Strided):
        source, index = source.at[*(pl.ds(i, 1) for i in index)], ()
    return asm(load, source, *counts, *index, returns=like((64, width), _wide(dtype)), read_only=True)
