"""Atomic additions by TMA, from shared into global memory."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._base.indices import Index, divide
from jaxflash._kernels.hopper.ptx.tma import as_index
from jaxflash._kernels.mosaic.ptx import dynamic_ref
from jaxflash._kernels.mosaic.ptx.dynamic_ref import READ_ONLY, SCALAR
from jaxflash._kernels.mosaic.ptx.inline import ATOMIC, asm, twin
from jaxflash._kernels.mosaic.ptx.smem import ROW_BYTES, Matrix

type Corner = tuple[Index, Index, Index]


def _add_panel(source: Matrix, target: Any, corner: Corner, count: Index | None) -> None:
    (plane, top, left), values = corner, source.read()

    @pl.loop(0, jnp.minimum(target.shape[1] - top if count is None else count, source.height))
    def _(row: Index) -> None:
        with jax.named_scope(ATOMIC):
            target[plane, top + row, pl.ds(left, source.width)] += values[row]


@twin(_add_panel)
def add_panel(source: Matrix, target: Any, corner: Corner, count: Index | None) -> None:
    """A warp adds `count` rows of one panel to `[planes, rows, columns]`, and waits until TMA has read them.

    None means all that lie before the array's end.
    """
    plane, top, left = corner

    def whole() -> None:
        _add_box(source, target, corner)

    def one_row(row: Index) -> None:
        _add_box(source.rows(source.top + row, 1), target, (plane, top + row, left))

    whole() if count is None else lax.cond(count >= source.height, whole, lambda: pl.loop(0, count)(one_row))
    asm(lambda: "cp.async.bulk.wait_group.read 0; bar.warp.sync 0xffffffff;")


def _add_box(source: Matrix, target: Any, corner: Corner) -> None:
    @plgpu.inline_mgpu(arg_types=[READ_ONLY, plgpu.RefType()] + [SCALAR] * 4)
    def emit(context: Any, buffer: Any, target: Any, *scalars: Any) -> None:
        line, plane, *first = map(as_index, scalars)
        lines = mgpu.memref_reshape(buffer, (source.buffer.size // source.width, source.width))
        context.async_copy(
            src_ref=mgpu.memref_slice(lines, mgpu.ds(line, source.height)),
            dst_ref=target,
            gmem_slice=(plane, *map(mgpu.ds, first, source.shape)),
            swizzle=ROW_BYTES,
            reduction_op="add",
            predicate=mgpu.single_thread_predicate(mgpu.ThreadSubset.WARP),
        )

    line = divide(source.offset(), ROW_BYTES)[0]
    emit(source.buffer, dynamic_ref.whole(target), line, *map(jnp.int32, corner))
