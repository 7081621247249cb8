"""For tiles that have a column for each query, so that its softmax runs down the rows of all four warps."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.fragments import PLACE
from jaxflash._kernels.mosaic.ptx.inline import HALVES, Pointer, asm, group, twin
from jaxflash._kernels.mosaic.ptx.warp import FIRST_VOTE


def _over_rows(operation: str, tile: jax.Array, ref: Any) -> jax.Array:
    return jnp.broadcast_to(tile.max(axis=0) if operation == "max" else tile.sum(axis=0), tile.shape)


@twin(_over_rows)
def over_rows(operation: str, tile: jax.Array, ref: Any) -> jax.Array:
    """Each column's "max" or "add", in all of its rows, for the first warpgroup.

    The warps meet in `ref`, which has room for four rows of fp32.
    """
    row_bytes = 4 * tile.shape[1]

    def reduce(values: list[str], base: Pointer) -> Iterator[str]:
        pairs = [values[i : i + 2] for i in range(0, len(values), 4)]
        upper = [x for pair in pairs for x in pair]
        lower = [x for x in values if x not in upper]
        yield f"""{PLACE} .reg .b32 at, own, other<2>;
            mad.lo.s32 at, place, 8, {base}; shr.u32 own, thread, 5; mad.lo.s32 own, own, {row_bytes}, at;"""
        yield from (f"{operation}.f32 {x}, {x}, {y};" for x, y in zip(upper, lower, strict=True))
        for distance in (4, 8, 16):
            for x, y in zip(upper, lower, strict=True):
                yield f"shfl.sync.bfly.b32 {y}, {x}, {distance}, 31, 0xffffffff;"
                yield f"{operation}.f32 {x}, {x}, {y};"
        yield from (f"st.shared.v2.f32 [own + {32 * i}], {group(pair)};" for i, pair in enumerate(pairs))
        yield f"bar.sync {FIRST_VOTE}, 128;"
        for i, pair in enumerate(pairs):
            yield f"ld.shared.v2.f32 {group(pair)}, [at + {32 * i}];"
            for warp in (1, 2, 3):
                yield f"ld.shared.v2.f32 {{other0, other1}}, [at + {32 * i + warp * row_bytes}];"
                yield from (f"{operation}.f32 {x}, {x}, other{j};" for j, x in enumerate(pair))
        yield f"bar.sync {FIRST_VOTE}, 128;"
        yield from (f"mov.b32 {y}, {x};" for x, y in zip(upper, lower, strict=True))

    return asm(reduce, ref, updates=tile)


def _hand_over_row(ref: Any, tile: jax.Array) -> None:
    ref[: tile.shape[1]] = tile[0]


@twin(_hand_over_row)
def hand_over_row(ref: Any, tile: jax.Array) -> None:
    """The inverse of `read_across`, for a tile whose rows are equal. Each warp may read it back at once."""

    def store(base: Pointer, values: list[str]) -> Iterator[str]:
        yield PLACE + f"mad.lo.s32 scratch, place, 8, {base};"
        for i in range(0, len(values), 4):
            yield f"st.shared.v2.f32 [scratch + {8 * i}], {group(values[i : i + 2])};"
        yield "bar.warp.sync 0xffffffff;"

    asm(store, ref, tile)


def _store_transposed(ref: Any, rows: jax.Array, count: Index, tile: jax.Array) -> None:
    @pl.loop(0, jnp.clip(count, 0, tile.shape[1]))
    def _(i: Index) -> None:
        ref[pl.ds(rows[0, i], 1)] = lax.dynamic_slice_in_dim(tile.T, i, 1)[:, : ref.shape[1]].astype(
            ref.dtype
        )


@twin(_store_transposed)
def store_transposed(ref: Any, rows: jax.Array, count: Index, tile: jax.Array) -> None:
    """Stores the first `count` columns of an fp32 tile, each as the row that `rows` has in that column.

    `ref` has at most 64 columns.
    """
    size = ref.dtype.itemsize

    def store(base: Pointer, rows: list[str], count: str, values: list[str]) -> Iterator[str]:
        yield f"""{PLACE} .reg .b64 from, at; .reg .b16 half; .reg .pred inside<2>, go;
            mad.wide.u32 from, row, {size}, {base}; mad.lo.s32 scratch, place, -2, {count};
            setp.lt.s32 inside0, row, {ref.shape[1]}; setp.lt.s32 inside1, row, {ref.shape[1] - 8};"""
        for i, x in enumerate(values):
            yield f"mad.wide.u32 at, {rows[i & ~2]}, {base.strides[0]}, from;"
            yield f"setp.gt.and.s32 go, scratch, {i // 4 * 8 + i % 2}, inside{i // 2 % 2};"
            if size == 2:
                yield f"cvt.rn.{HALVES[ref.dtype.name]}.f32 half, {x};"
            yield f"@go st.global.b{8 * size} [at + {i // 2 % 2 * 8 * size}], {'half' if size == 2 else x};"

    asm(store, ref, rows, count, tile)
