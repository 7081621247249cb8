"""Tiles in registers: where a thread's part lies, and the mask that follows from that."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash.kernels.hopper.ptx.inline import COLUMN, LAYOUTS, TILE, asm, like, twin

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
    return plgpu.layout_cast(jnp.zeros(shape, dtype), LAYOUTS[len(shape)])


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


@twin(lambda tile: tile.max(axis=1))
def row_max(tile: jax.Array) -> jax.Array:
    """Each row's maximum, in half the usual instructions: one compares three integers, but only two floats.

    As integers, negative floats are in reverse order, so a thread that holds no others needs a second pass.
    """

    def reduce(results: list[str], values: list[str]) -> Iterator[str]:
        def fold(name: str, operation: str) -> Iterator[str]:
            for i, value in enumerate(values):
                part = f"{name}{i % 4}"
                yield f"mov.b32 bits, {value};"
                yield f"mov.b32 {part}, bits;" if i < 4 else f"{operation}.s32 {part}, {part}, bits;"
            for row in (0, 2):
                yield f"{operation}.s32 {name}{row}, {name}{row}, {name}{row + 1};"

        yield ".reg .b32 bits, high<4>, low<4>; .reg .pred reversed<2>, any;"
        yield from fold("high", "max")
        yield "setp.lt.s32 reversed0, high0, 0; setp.lt.s32 reversed1, high2, 0;"
        yield "or.pred any, reversed0, reversed1; vote.sync.any.pred any, any, 0xffffffff;"
        yield "@!any bra.uni done;"
        yield from fold("low", "min")
        yield "selp.b32 high0, low0, high0, reversed0; selp.b32 high2, low2, high2, reversed1; done:"
        for distance, high in itertools.product((1, 2), ("high0", "high2")):
            yield f"shfl.sync.bfly.b32 bits, {high}, {distance}, 31, 0xffffffff;"
            yield f"max.NaN.f32 {high}, {high}, bits;"
        yield f"mov.b32 {results[0]}, high0; mov.b32 {results[1]}, high2;"

    return asm(reduce, tile, returns=like((64,), jnp.float32))


def _scaled_addition(factor: jax.Array) -> Callable[[jax.Array, jax.Array], jax.Array]:
    factor = factor[:, None]
    return lambda tile, addend: jnp.where(jnp.signbit(factor), tile - addend * factor, tile * factor + addend)


@twin(_scaled_addition)
def scaled_addition(factor: jax.Array) -> Callable[[jax.Array, jax.Array], jax.Array]:
    """`tile + addend`, where each row scales one of the two by `abs(factor)`: the addend if that has a sign.

    A warp whose rows agree takes one instruction an entry. If all its factors are 1 it only adds, which is
    faster beside a matmul.
    """

    vote = """.reg .pred other; setp.neu.f32 other, {1[0]}, 1.0; setp.neu.or.f32 other, {1[1]}, 1.0, other;
        vote.sync.any.pred {0}, other, 0xffffffff;"""

    def update(sums: list[str], addends: list[str], factors: list[str], scales: str) -> Iterator[str]:
        entries = [(x, y, i // 2 % 2) for i, (x, y) in enumerate(zip(sums, addends, strict=True))]
        yield f".reg .pred signed<2>, any; .reg .f32 x<2>; .reg .b32 bits; @{scales} bra.uni scale;"
        yield from (f"add.f32 {x}, {x}, {y};" for x, y, _ in entries)
        yield "bra.uni done; scale:"
        for row, factor in enumerate(factors):
            yield f"mov.b32 bits, {factor}; setp.lt.s32 signed{row}, bits, 0;"
        yield "or.pred any, signed0, signed1; vote.sync.any.pred any, any, 0xffffffff; @any bra.uni addends;"
        yield from (f"fma.rn.f32 {x}, {x}, {factors[row]}, {y};" for x, y, row in entries)
        yield "bra.uni done; addends:"
        yield from (f"selp.f32 x{row}, 1.0, {factor}, signed{row};" for row, factor in enumerate(factors))
        yield "setp.neu.f32 any, x0, 1.0; setp.neu.or.f32 any, x1, 1.0, any;"
        yield "vote.sync.any.pred any, any, 0xffffffff; @!any bra.uni scaled;"
        yield from (f"mul.f32 {x}, {x}, x{row};" for x, _, row in entries)
        yield "scaled:"
        for row, factor in enumerate(factors):
            yield f"neg.f32 x{row}, {factor}; selp.f32 x{row}, x{row}, 1.0, signed{row};"
        yield from (f"fma.rn.f32 {x}, {y}, x{row}, {x};" for x, y, row in entries)
        yield "done:"

    scales = asm(vote.format, factor, returns=like((), jnp.bool_))
    return lambda tile, addend: asm(update, addend, factor, scales, updates=tile)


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
