"""Asynchronous loads (TMA) from global into shared memory, issued by a single warp."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jaxflash._base.indices import Index
from jaxflash._kernels.hopper.ptx.mbarrier import Barrier
from jaxflash._kernels.mosaic.ptx import dynamic_ref
from jaxflash._kernels.mosaic.ptx.dynamic_ref import READ_ONLY, SCALAR
from jaxflash._kernels.mosaic.ptx.gmem import Place
from jaxflash._kernels.mosaic.ptx.inline import asm, twin
from jaxflash._kernels.mosaic.ptx.smem import ROW_BYTES, Matrix
from jaxflash._kernels.mosaic.ptx.warp import ballot, own_lane

_WIDEST_BOX = 256


def _leading(array: jax.Array, first: Index, count: Index, size: int) -> jax.Array:
    """`count` rows of an array from row `first`, and zeros up to `size` rows."""
    rows = jnp.arange(size)
    return jnp.take(array, jnp.where(rows < count, first + rows, len(array)), 0, mode="fill", fill_value=0)


class Present(NamedTuple):
    """Which rows of a stage exist. Lane `i` has that of row `32 * j + i` in bit `j`."""

    bits: jax.Array

    @staticmethod
    def all() -> "Present":
        return Present(own_lane() | -1)

    @staticmethod
    def of(height: int, exists: Callable[[jax.Array], jax.Array]) -> "Present":
        lane = own_lane()
        absent = [jnp.where(exists(lane + top), 0, 1 << top // 32) for top in range(0, height, 32)]
        return Present(~functools.reduce(jnp.bitwise_or, absent, lane & 0))


type Extent = Index | Present | None  # How many rows exist, or which. None means all.


def _fetch_rows(
    source: Any, place: Place, count: Extent, target: Matrix, barrier: Barrier, left: Index = 0
) -> None:
    batch, first, head = place
    present, count = (count, None) if isinstance(count, Present) else (Present.all(), count)
    rows = _leading(source[batch, :, head], first, target.height if count is None else count, target.height)
    row = jnp.arange(target.height)[:, None]
    rows = jnp.where(present.bits[row % 32] >> row // 32 & 1, rows, jnp.zeros_like(rows))
    width = target.buffer.shape[2]
    target.buffer[target.stage] = lax.dynamic_slice_in_dim(
        jnp.pad(rows, ((0, 0), (0, width))), left, width, 1
    )
    barrier.arrive()


@twin(_fetch_rows)
def fetch_rows(
    source: Any, place: Place, count: Extent, target: Matrix, barrier: Barrier, left: Index = 0
) -> None:
    """Fills a whole stage from `[batch, rows, heads, left:]`, and arrives at `barrier` when it has landed.

    Rows and columns past the array's end become 0. So do those that `count` leaves out: they may hold
    NaN, which even a weight of 0 would let through.
    """
    height, panels = target.height, target.panels
    copy_rows = functools.partial(_copy, source, place, left, target, barrier)

    def expect(rows: Index) -> None:
        barrier.expect(rows * (panels * ROW_BYTES))

    def whole() -> None:
        expect(height)
        copy_rows(0, height)

    def ragged(count: Index) -> None:
        """TMA's box has a fixed height, so cover the rows with small boxes. The last may overlap."""
        rows = jnp.maximum(count, 0)
        _zero_from(rows, target)
        tall = jnp.where(rows < 16, 0, (rows + 15) >> 4)
        flat = jnp.where(rows < 16, rows, 0)
        expect(16 * tall + flat)
        pl.loop(0, tall)(lambda i: copy_rows(jnp.minimum(16 * i, rows - 16), 16))
        pl.loop(0, flat)(lambda i: copy_rows(i, 1))

    def patchy(present: Present) -> None:
        """A run of 16 rows takes one box if it is complete, and else one for each row that exists."""

        def copy(top: Index, rows: int) -> None:
            barrier.expect(rows * panels * ROW_BYTES, arrive=False)
            copy_rows(top, rows)

        @pl.loop(0, height // 16)
        def _(run: Index) -> None:
            exists = present.bits >> (run >> 1) & 1 != 0
            pl.when(run & 1 == 0)(lambda: _zero_own_row(16 * run, ~exists, target))
            bits = ballot(exists) >> 16 * (run & 1) & 0xFFFF

            def copy_row(row: Index) -> Index:
                pl.when(bits >> row & 1 != 0)(lambda: copy(16 * run + row, 1))
                return row + 1

            pl.when(bits == 0xFFFF)(lambda: copy(16 * run, 16))
            lax.while_loop(lambda row: bits >> row != 0, copy_row, jnp.where(bits == 0xFFFF, 16, 0))

        barrier.arrive()

    if count is None:
        whole()
    elif isinstance(count, Present):
        lax.cond(ballot(count.bits == -1) == -1, whole, functools.partial(patchy, count))
    else:
        lax.cond(count >= height, whole, lambda: ragged(count))


def _copy(
    source: Any, place: Place, left: Index, target: Matrix, barrier: Barrier, top: Index, height: int
) -> None:
    """One TMA copy a panel, of `height` rows from row `top` of the tile."""
    (stages, rows, columns), panels = target.buffer.shape, target.panels
    width = columns // panels

    def issue(copy: Any, buffer: Any, batch: Any, first: Any, head: Any, line: Any, left: Any) -> None:
        lines = mgpu.memref_reshape(buffer, (stages * rows * panels, width))
        for panel in range(panels):
            copy(
                gmem_slice=(
                    as_index(batch),
                    mgpu.ds(as_index(first), height),
                    as_index(head),
                    mgpu.ds(as_index(left + panel * width), width),
                ),
                dst_ref=mgpu.memref_slice(lines, mgpu.ds(as_index(line + panel * rows), height)),
                swizzle=ROW_BYTES,
            )

    batch, first, head = place
    line = target.stage * (rows * panels) + top
    _with_tma(issue, source, target.buffer, barrier, batch, first + top, head, line, left)


def copy_box(source: Any, corner: tuple[Index, ...], target: Any, barrier: Barrier) -> None:
    """Fills a plain matrix by TMA, from the last two axes of `source`. The bytes must be expected."""

    def issue(copy: Any, buffer: Any, *corner: Any) -> None:
        *plane, top, left = map(as_index, corner)
        copy(gmem_slice=(*plane, *map(mgpu.ds, (top, left), target.shape)), dst_ref=buffer)

    _with_tma(issue, source, target, barrier, *corner)


def _with_tma(
    issue: Callable[..., None], source: Any, buffer: Any, barrier: Barrier, *scalars: Index
) -> None:
    """Lowers `issue(copy, buffer, *scalars)`, where `copy` is Mosaic's `async_copy`, run by one thread."""

    @plgpu.inline_mgpu(arg_types=[READ_ONLY] + [plgpu.RefType()] * 2 + [SCALAR] * (1 + len(scalars)))
    def emit(context: Any, source: Any, buffer: Any, storage: Any, index: Any, *scalars: Any) -> None:
        index = index.registers.item()
        copy = functools.partial(
            context.async_copy,
            src_ref=source,
            barrier=mgpu.BarrierRef(utils.memref_ptr(storage), index, index, 1),  # Its phases are not used.
            arrive=False,
            predicate=mgpu.single_thread_predicate(mgpu.ThreadSubset.WARP),
        )
        issue(copy, buffer, *scalars)

    emit(dynamic_ref.whole(source), buffer, barrier.storage, *map(jnp.int32, (barrier.index, *scalars)))


def as_index(x: Any) -> Any:
    return arith.index_cast(ir.IndexType.get(), x.registers.item())


def _zero_from(top: Index, target: Matrix) -> None:
    def zero(base: Any, offset: str, top: str) -> Iterator[str]:
        yield f"""
            .reg .b32 piece, at; .reg .pred inside;
            mov.b32 piece, %laneid;
            mad.lo.s32 piece, {top}, 8, piece;
            again: setp.lt.s32 inside, piece, {8 * target.height};
            mad.lo.s32 at, piece, 16, {offset};
            add.s32 at, at, {base};"""
        for panel in range(target.panels):
            yield f"@inside st.shared.v4.b32 [at + {panel * target.panel_bytes}], {{0, 0, 0, 0}};"
        yield """
            add.s32 piece, piece, 32;
            vote.sync.all.pred inside, inside, 0xffffffff;
            @inside bra.uni again;
            fence.proxy.async.shared::cta;"""

    asm(zero, target.buffer, target.offset(), top)


def _zero_own_row(top: Index, absent: jax.Array, target: Matrix) -> None:
    """Lane `i` zeroes row `top + i` if it is `absent`. Each starts at another piece, to spread the banks."""

    def zero(base: Any, offset: str, absent: str) -> Iterator[str]:
        yield f"""
            .reg .b32 lane, row, at; mov.b32 lane, %laneid;
            mad.lo.s32 row, lane, {ROW_BYTES}, {base}; add.s32 row, row, {offset};"""
        for piece in range(8):
            yield f"add.s32 at, lane, {piece}; and.b32 at, at, 7; mad.lo.s32 at, at, 16, row;"
            for panel in range(target.panels):
                yield f"@{absent} st.shared.v4.b32 [at + {panel * target.panel_bytes}], {{0, 0, 0, 0}};"
        yield "fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;"

    asm(zero, target.buffer, target.rows(top, 32).offset(), absent)


@twin(lambda source, place, height: None)
def prefetch_rows(source: Any, place: Place, height: int) -> None:
    """Draws rows into the L2 cache. Only the first warp of a warpgroup may call it."""
    (batch, first, head), dim = place, source.shape[-1]
    for left in range(0, dim, _WIDEST_BOX):
        columns = pl.ds(left, min(_WIDEST_BOX, dim - left))
        plgpu.async_prefetch(dynamic_ref.whole(source).at[batch, pl.ds(first, height), head, columns])


def read_vector(source: Any, first: Index, count: Index, size: int, fill: float) -> jax.Array:
    """The `size` values that `fetch_vector` brings, for the twins."""
    return jnp.where(jnp.arange(size) < count, _leading(source[...].ravel(), first, count, size), fill)


def _fetch_vector(source: Any, first: Index, count: Index, target: Any, fill: float) -> None:
    target[...] = read_vector(source, first, count, target.shape[0], fill)


@twin(_fetch_vector)
def fetch_vector(source: Any, first: Index, count: Index, target: Any, fill: float) -> None:
    """Starts to copy `count` fp32 values, for `Barrier.await_copies`. `fill` follows them.

    The source is row-major, and `first` counts through all its axes.
    """

    def copy(source: Any, count: str, target: Any) -> Iterator[str]:
        yield f"""
            .reg .b32 lane, to, bytes; .reg .b64 from; .reg .pred exists;
            mov.b32 lane, %laneid;
            mad.lo.s32 to, lane, 4, {target};
            mad.wide.u32 from, lane, 4, {source};
            sub.s32 lane, {count}, lane;"""
        for i in range(0, size, 32):
            yield f"""
                setp.gt.s32 exists, lane, {i};
                @exists cp.async.ca.shared.global [to + {4 * i}], [from + {4 * i}], 4;
                @!exists st.shared.b32 [to + {4 * i}], {np.float32(fill).view(np.uint32)};"""

    size = target.shape[0]
    asm(copy, source.at[*(0 for _ in source.shape[1:]), pl.ds(first, 1)], count, target, read_only=True)
