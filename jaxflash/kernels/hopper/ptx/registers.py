"""Tiles in registers: where a thread's part lies, and the mask that follows from that."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash.kernels.hopper.ptx.inline import COLUMN, LAYOUTS, TILE, asm, twin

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
