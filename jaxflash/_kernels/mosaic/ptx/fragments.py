"""Fragments: tiles in registers, where a thread's part lies, and the mask that follows from that."""

import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._kernels.mosaic.ptx.inline import COLUMN, LAYOUTS, TILE, asm, like, twin

# Declares, for the running thread: its index in the warpgroup, the upper of its two rows in a tile,
# and its place in the quad, the four threads that share those rows.
PLACE = """
.reg .b32 thread, row, place, scratch;
mov.b32 thread, %tid.x;
and.b32 thread, thread, 127;
and.b32 place, thread, 3;
bfe.u32 row, thread, 2, 3;
shr.u32 scratch, thread, 5;
mad.lo.s32 row, scratch, 16, row;
"""


def zeros(*shape: int, dtype: Any = jnp.float32) -> jax.Array:
    """A column or a tile of zeros."""
    return laid_out(jnp.zeros(shape, dtype))


def laid_out(x: jax.Array) -> jax.Array:
    """Mosaic keeps a broadcast scalar in one register, which neither a branch nor a reduction takes."""
    return plgpu.layout_cast(x, LAYOUTS[x.ndim])


def row_index() -> jax.Array:
    """The column 0, 1, ..., 63."""
    return plgpu.broadcasted_iota(jnp.int32, (64,), 0, layout=COLUMN)


def column_index(width: int) -> jax.Array:
    """0, 1, ..., for the columns of a tile."""
    return plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=TILE.reduce(0))


@twin(lambda arrays: arrays)
def settle[T](arrays: T) -> T:
    """Keeps the work that leads to `arrays` from sinking below a following wait for a matmul.

    It would then no longer overlap that matmul. LLVM is held by the barrier, and ptxas by the branch.
    """
    arrays = lax.optimization_barrier(arrays)
    branch = """
        .reg .pred never; .reg .b32 id;
        again: mov.b32 id, %smid; setp.lt.s32 never, id, 0; @never bra.uni again;"""
    asm(lambda: branch)
    return arrays


def _row_max(tile: jax.Array, limit: jax.Array) -> tuple[jax.Array, jax.Array]:
    highest = tile.max(axis=1)
    is_origin = (jnp.abs(highest) > limit) & (highest != -jnp.inf)
    return tile - jnp.where(is_origin, highest, 0.0)[:, None], highest


@twin(_row_max)
def row_max(tile: jax.Array, limit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The tile and each row's maximum. A finite maximum beyond ±`limit` is subtracted from its row.

    It takes half the usual instructions, since one compares three integers but only two floats. As integers,
    negative floats are in reverse order, so a thread that holds no others needs a second pass. As unsigned
    integers they lie above the limit, so one branch serves both rare cases.
    """

    def reduce(values: list[str], results: list[str], limit: str) -> Iterator[str]:
        def fold(name: str, operation: str) -> Iterator[str]:
            for i, value in enumerate(values):
                part = f"{name}{i % 4}"
                yield f"mov.b32 bits, {value};"
                yield f"mov.b32 {part}, bits;" if i < 4 else f"{operation}.s32 {part}, {part}, bits;"
            for row in (0, 2):
                yield f"{operation}.s32 {name}{row}, {name}{row}, {name}{row + 1};"

        def across_quad() -> Iterator[str]:
            for distance, high in itertools.product((1, 2), ("high0", "high2")):
                yield f"shfl.sync.bfly.b32 bits, {high}, {distance}, 31, 0xffffffff;"
                yield f"max.NaN.f32 {high}, {high}, bits;"

        unless_rare = (
            "or.pred any, rare0, rare2; vote.sync.any.pred any, any, 0xffffffff; @!any bra.uni done;"
        )
        yield ".reg .b32 bits, high<4>, low<4>; .reg .pred rare<3>, any;"
        yield from fold("high", "max")
        yield f"mov.b32 bits, {limit}; setp.gt.u32 rare0, high0, bits; setp.gt.u32 rare2, high2, bits;"
        yield unless_rare
        yield from fold("low", "min")
        for row in (0, 2):
            yield f"setp.lt.s32 any, high{row}, 0; selp.b32 high{row}, low{row}, high{row}, any;"
        yield from across_quad()
        for row in (0, 2):
            yield f"""
                abs.f32 bits, high{row}; setp.gt.f32 rare{row}, bits, {limit};
                setp.neu.and.f32 rare{row}, high{row}, 0fFF800000, rare{row};
                selp.f32 low{row}, high{row}, 0f00000000, rare{row};"""
        yield unless_rare
        yield from (f"sub.rn.f32 {value}, {value}, low{i & 2};" for i, value in enumerate(values))
        yield "done:"
        yield from across_quad()
        yield f"mov.b32 {results[0]}, high0; mov.b32 {results[1]}, high2;"

    return asm(reduce, limit, updates=tile, returns=like((64,), jnp.float32))


@twin(lambda tile: tile.sum(axis=1) / 4)
def thread_sums(tile: jax.Array) -> jax.Array:
    """Of a `[64, 8]` tile, a column in which each of a row's four threads holds the sum of its own pair."""
    text = "add.f32 {0[0]}, {1[0]}, {1[1]}; add.f32 {0[1]}, {1[2]}, {1[3]};"
    return asm(text.format, tile, returns=like((64,), jnp.float32))


@twin(lambda column: jnp.any(column != 1))
def any_but_one(column: jax.Array) -> jax.Array:
    """Whether any of the warp's rows holds something other than 1."""

    def vote(result: str, values: list[str]) -> str:
        return f"""
            .reg .pred other;
            setp.neu.f32 other, {values[0]}, 1.0; setp.neu.or.f32 other, {values[1]}, 1.0, other;
            vote.sync.any.pred {result}, other, 0xffffffff;"""

    return asm(vote, column, returns=like((), jnp.bool_))


@twin(lambda tile, rescale, rescales: jnp.where(rescales, tile * rescale[:, None], tile))
def rescaled(tile: jax.Array, rescale: jax.Array, rescales: jax.Array) -> jax.Array:
    """`tile * rescale`, which costs a branch alone unless the warp `rescales`."""

    def update(values: list[str], factors: list[str], rescales: str) -> Iterator[str]:
        yield f"@!{rescales} bra.uni done;"
        yield from (f"mul.f32 {x}, {x}, {factors[i // 2 % 2]};" for i, x in enumerate(values))
        yield "done:"

    return asm(update, rescale, rescales, updates=tile)


@twin(lambda tile, rescale, addend, rescales: jnp.where(rescales, tile * rescale[:, None], tile) + addend)
def rescale_and_add(tile: jax.Array, rescale: jax.Array, addend: jax.Array, rescales: jax.Array) -> jax.Array:
    """`tile * rescale + addend`, or a plain sum unless the warp `rescales`.

    The branch also keeps ptxas from mixing these instructions with the next matmul's, which spills.
    """

    def update(sums: list[str], factors: list[str], addends: list[str], rescales: str) -> Iterator[str]:
        yield f"@{rescales} bra.uni multiply;"
        for x, y in zip(sums, addends, strict=True):
            yield f"add.f32 {x}, {x}, {y};"
        yield "bra.uni done; multiply:"
        for i, (x, y) in enumerate(zip(sums, addends, strict=True)):
            yield f"fma.rn.f32 {x}, {x}, {factors[i // 2 % 2]}, {y};"
        yield "done:"

    return asm(update, rescale, addend, rescales, updates=tile)


def _hide_outside(tile: jax.Array, begin: jax.Array | None, end: jax.Array | None) -> jax.Array:
    columns = jnp.arange(tile.shape[1])
    if begin is not None:
        tile = jnp.where(columns < jnp.reshape(begin, (-1, 1)), -jnp.inf, tile)
    return tile if end is None else jnp.where(columns < jnp.reshape(end, (-1, 1)), tile, -jnp.inf)


@twin(_hide_outside)
def hide_outside(tile: jax.Array, begin: jax.Array | None, end: jax.Array | None) -> jax.Array:
    """Sets all but the entries `begin[i] <= j < end[i]` of each row `i` to -inf. None is no bound.

    The bounds move by the thread's place, so that each entry is compared with a constant.
    """
    for hidden, bound in (("gt", begin), ("le", end)):

        def hide(scores: list[str], bound: list[str], hidden: str = hidden) -> Iterator[str]:
            yield PLACE + ".reg .b32 bound<2>; .reg .pred hide;"
            for half in range(2):
                yield f"mad.lo.s32 bound{half}, place, -2, {bound[half]};"
            for i, score in enumerate(scores):
                yield f"setp.{hidden}.s32 hide, bound{i // 2 % 2}, {i // 4 * 8 + i % 2};"
                yield f"selp.f32 {score}, 0fFF800000, {score}, hide;"

        if bound is not None:
            tile = asm(hide, bound + zeros(64, dtype=jnp.int32), updates=tile)
    return tile
