"""What it takes to find the centre of some keys, and to subtract it from a stage. See `../centres.py`."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.inline import HALVES, Pointer, asm, like, twin
from jaxflash._kernels.mosaic.ptx.smem import ROW_BYTES
from jaxflash._kernels.mosaic.ptx.warp import own_lane, store_value

_SCALAR = like((), jnp.float32)


@twin(lambda row, wanted: [jnp.where(wanted, row[...], 0).astype(jnp.float32)])
def load_spread(row: Any, wanted: jax.Array) -> list[jax.Array]:
    """A vector from global memory as fp32, or zeros. A lane gets every 32nd entry."""
    bits = 8 * row.dtype.itemsize
    widen = "mov.b32" if bits == 32 else f"cvt.f32.{HALVES[row.dtype.name]}"
    text = f""".reg .b{bits} x; .reg .b64 at; mov.b{bits} x, 0; mad.wide.u32 at, {{2}}, {bits // 8}, {{1}};
        @{{3}} ld.global.nc.b{bits} x, [at]; {widen} {{0}}, x;"""
    lane, size = own_lane(), row.shape[0]
    columns = (lane + first for first in range(0, size, 32))
    return [asm(text.format, row, i, wanted & (i < size), returns=_SCALAR, read_only=True) for i in columns]


@twin(jnp.sum)
def sum_spread(x: jax.Array) -> jax.Array:
    """The sum over the lanes of an fp32 value that follows from `load_spread`."""

    def add(total: str, x: str) -> Iterator[str]:
        yield f".reg .f32 other; mov.b32 {total}, {x};"
        for distance in (1, 2, 4, 8, 16):
            yield f"shfl.sync.bfly.b32 other, {total}, {distance}, 31, 0xffffffff;"
            yield f"add.f32 {total}, {total}, other;"

    return asm(add, x, returns=_SCALAR)


def _store_spread(ref: Any, row: Index, values: list[jax.Array]) -> None:
    ref[row] = values[0]


@twin(_store_spread)
def store_spread(ref: Any, row: Index, values: list[jax.Array]) -> None:
    """Stores such a vector as a row of an fp32 array."""
    lane = own_lane()
    for i, value in enumerate(values):
        store_value(ref, (row, lane + 32 * i), value, lane + 32 * i < ref.shape[1])


def _subtract_vector(source: Any, vector: Any, target: Any, warps: int) -> None:
    largest = float(jnp.finfo(target.dtype).max)
    padded = jnp.pad(vector[...], (0, source.shape[1] - vector.shape[0])).astype(target.dtype)
    target[...] = jnp.clip(source[...] - padded, -largest, largest)


@twin(_subtract_vector)
def subtract_vector(source: Any, vector: Any, target: Any, warps: int) -> None:
    """Copies a 16-bit stage, less an fp32 vector from global memory in each row, for `commit_writes`.

    The last `warps` of a warpgroup call it, and eight lanes take a row of a panel. fp16 saturates, or a
    hidden key could become infinite.
    """
    (height, columns), kind = source.shape, HALVES[source.dtype.name]
    words, dim = "{x0, x1, x2, x3}", vector.shape[0]

    def subtract(source: Pointer, vector: Pointer, target: Pointer) -> Iterator[str]:
        yield """
            .reg .b32 piece, first, row, at, from, x<4>, c<4>, limit; .reg .b64 own; .reg .pred more;
            mov.b32 first, %tid.x; not.b32 first, first;
            and.b32 piece, first, 7; bfe.u32 first, first, 3, 4;"""
        for panel in range(columns // 64):
            yield f"mad.wide.u32 own, piece, 32, {vector}; setp.lt.s32 more, piece, {dim // 8 - 8 * panel};"
            for i in (0, 2):
                yield f"""mov.b32 x0, 0; mov.b32 x1, 0; mov.b32 x2, 0; mov.b32 x3, 0;
                    @more ld.global.nc.v4.b32 {words}, [own + {256 * panel + 8 * i}];
                    cvt.rn.{kind}x2.f32 c{i}, x1, x0; cvt.rn.{kind}x2.f32 c{i + 1}, x3, x2;"""
            yield f"""
                mov.b32 row, first; again{panel}: .pragma "nounroll";
                xor.b32 at, row, piece; and.b32 at, at, 7; shl.b32 at, at, 4;
                mad.lo.s32 at, row, {ROW_BYTES}, at; add.s32 from, at, {source}; add.s32 at, at, {target};
                ld.shared.v4.b32 {words}, [from + {panel * height * ROW_BYTES}];"""
            for i in range(4):
                yield f"sub.rn.{kind}x2 x{i}, x{i}, c{i};"
                for bound, bits in (("min", 0x7BFF7BFF), ("max", 0xFBFFFBFF)) if kind == "f16" else ():
                    yield f"mov.b32 limit, {bits}; {bound}.NaN.f16x2 x{i}, x{i}, limit;"
            yield f"""
                st.shared.v4.b32 [at + {panel * height * ROW_BYTES}], {words};
                add.s32 row, row, {4 * warps}; setp.lt.s32 more, row, {height}; @more bra.uni again{panel};"""

    asm(subtract, source, vector, target, read_only=True)
