"""Rectangles of a bias, a mask or segment ids, on their way through shared memory into a tile.

TMA wants every row to start at a multiple of 16 bytes, which a bias of 577 keys does not. Where it cannot
serve, a warp copies the aligned 16-byte pieces that cover each row, and readers skip the bytes before its
start. The spare piece that this takes also spreads the rows over the banks.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import is_single
from jaxflash._base.indices import Index
from jaxflash._kernels.hopper.ptx.mbarrier import Barrier
from jaxflash._kernels.hopper.ptx.tma import copy_box
from jaxflash._kernels.mosaic.ptx.dynamic_ref import Strided
from jaxflash._kernels.mosaic.ptx.fragments import PLACE
from jaxflash._kernels.mosaic.ptx.inline import HALVES, Pointer, asm, group, like, twin
from jaxflash._kernels.mosaic.ptx.warp import uniform

_PIECE = 16


@dataclasses.dataclass(frozen=True)
class Window:
    """`shape` values of `source[entry, head]` from `[top, left]`, and the `buffer` that holds them.

    The source's rows or columns may be broadcast. `aligned` promises that `left` is a multiple of 16.
    """

    source: Any
    plane: tuple[Index, Index]
    top: Index
    left: Index
    shape: tuple[int, int]
    aligned: bool
    buffer: Any

    @staticmethod
    def buffer_type(source: Any, shape: tuple[int, int]) -> jax.ShapeDtypeStruct:
        rows, columns = (0 if is_single(size) else n for n, size in zip(shape, source.shape[2:], strict=True))
        dtype = jnp.int8 if source.dtype == bool else source.dtype
        return jax.ShapeDtypeStruct((max(rows, 1), columns + _PIECE // source.dtype.itemsize), dtype)

    @property
    def _corner(self) -> tuple[Index, ...]:
        return tuple(
            0 if is_single(n) else i
            for i, n in zip((self.top, self.left), self.source.shape[2:], strict=True)
        )

    @property
    def _stored(self) -> tuple[int, ...]:
        return tuple(
            1 if is_single(size) else n for n, size in zip(self.shape, self.source.shape[2:], strict=True)
        )

    @property
    def _drifts(self) -> list[int]:
        """The source's strides in bytes, modulo a piece. Those that arrive at launch must be whole pieces."""
        if isinstance(self.source, Strided):
            strides = [n if isinstance(n, int) else 0 for n in self.source.strides]
        else:
            strides = [math.prod(self.source.shape[axis + 1 :]) for axis in range(4)]
        return [n * self.source.dtype.itemsize % _PIECE for n in strides]

    @property
    def _flush(self) -> bool:
        """Whether every row starts at the start of a piece."""
        return self.aligned and self._drifts[2] == 0

    def _fetch(self, count: Index | None, barrier: Barrier) -> None:
        rows, columns = (first + jnp.arange(n) for first, n in zip(self._corner, self._stored, strict=True))
        values = self.source[self.plane].at[rows[:, None], columns].get(mode="fill", fill_value=0)
        exists = count is None or jnp.arange(len(rows))[:, None] < count
        self.buffer[:, : len(columns)] = jnp.where(exists, values.astype(self.buffer.dtype), 0)

    @twin(_fetch)
    def fetch(self, count: Index | None, barrier: Barrier) -> None:
        """Starts the copy, for `barrier.await_copies`. Rows past the end or from `count` on become 0.

        Columns past the source's last are undefined.
        """
        (height, width), (rows, columns) = self._stored, self.source.shape[2:]

        def by_tma() -> None:
            barrier.expect(math.prod(self.buffer.shape) * self.source.dtype.itemsize, arrive=False)
            copy_box(self.source, (*self.plane, *self._corner), self.buffer, barrier)

        if self._flush and self._stored == self.shape and self.source.dtype.itemsize > 1:
            if count is None:
                by_tma()
            else:
                lax.cond(uniform(count) >= height, by_tma, lambda: self._by_pieces(count, whole=False))
            return
        count = rows - self._corner[0] if count is None else count
        spare = columns - self._corner[1] - width - (0 if self._flush else _PIECE)
        lax.cond(
            uniform(jnp.minimum(count - height, spare)) >= 0,
            lambda: self._by_pieces(count, whole=True),
            lambda: self._by_pieces(count, whole=False),
        )

    def _by_pieces(self, count: Index, whole: bool) -> None:
        size, width = self.source.dtype.itemsize, self._stored[1]
        pieces = width * size // _PIECE

        def copy(source: Pointer, buffer: Pointer, count: str, length: str, *corner: Any) -> Iterator[str]:
            yield f"""
                .reg .b32 lane, row, piece, to, rows_left, skip, size; .reg .b64 corner, at;
                .reg .pred go, exists, absent; mov.b32 lane, %laneid; mov.b64 corner, {source};"""
            for index, stride in zip(corner, source.strides, strict=False):
                yield f"mov.b32 row, {index}; cvt.u64.u32 at, row; mad.lo.u64 corner, at, {stride}, corner;"
            for first in range(0, pieces, 32):
                yield from self._sweep(source, buffer, count, length, first, min(pieces - first, 32), whole)
            if not self._flush:
                yield from self._sweep(source, buffer, count, length, pieces, 1, whole)

        length = jnp.minimum(self.source.shape[3] - self._corner[1], width) * size
        source, corner = self.source, (*self.plane, *self._corner)
        # Mosaic would find the corner as if a boolean took one bit, but XLA gives it a byte.
        if isinstance(source, Strided):
            source, corner = source.at[*(pl.ds(i, 1) for i in corner)], ()
        asm(copy, source, self.buffer, count, length, *corner, read_only=True)

    def _sweep(
        self, source: Pointer, buffer: Pointer, count: str, length: str, first: int, pieces: int, whole: bool
    ) -> Iterator[str]:
        """Copies up to 32 pieces of each row, one a lane. Rows that lie alike share their arithmetic.

        If every piece is known to be `whole`, each takes one instruction instead of thirty.
        """
        height, pitch = self._stored[0], source.strides[2]
        together = min(32 // pieces, height)
        period = together * _PIECE // math.gcd(_PIECE, self._drifts[2] * together)
        yield f"""
            mul.lo.s32 row, lane, {1024 // pieces + 1}; shr.u32 row, row, 10;
            mad.lo.s32 piece, row, {-pieces}, lane;
            mad.lo.s32 piece, piece, 16, {16 * first};
            mad.lo.s32 to, row, {buffer.strides[0]}, {buffer}; add.s32 to, to, piece;
            sub.s32 rows_left, {count}, row;"""
        step = f"mad.wide.u32 at, {pitch}, {period}, at;"
        step = f"add.s64 at, at, {period * pitch};" if isinstance(pitch, int) else step
        for phase in range(0, min(period, height), together):
            yield f"""
                add.s32 size, row, {phase}; mad.wide.u32 at, size, {pitch}, corner;
                cvt.u32.u64 skip, at; and.b32 skip, skip, 15; sub.s32 skip, piece, skip;
                mad.wide.s32 at, skip, 1, at;
                sub.s32 size, {length}, skip; min.s32 size, size, 16; max.s32 size, size, 0;"""
            for top in range(phase, height, period):
                to = f"[to + {top * buffer.strides[0]}]"
                yield f"setp.lt.u32 go, lane, {pieces * min(together, height - top)};"
                if whole:
                    yield f"@go cp.async.cg.shared.global {to}, [at], 16;"
                else:
                    yield f"""
                        setp.gt.and.s32 exists|absent, rows_left, {top}, go;
                        @exists cp.async.cg.shared.global {to}, [at], 16, size;
                        @absent st.shared.v4.b32 {to}, {{0, 0, 0, 0}};"""
                yield step

    def _read(self, transposed: bool) -> jax.Array:
        values = jnp.broadcast_to(self.buffer[:, : self._stored[1]], self.shape)
        return values.T if transposed else values

    @twin(_read)
    def read(self, transposed: bool) -> jax.Array:
        """The values as a tile, of fp32 or int32."""
        shape, dtype = self.shape[::-1] if transposed else self.shape, self.source.dtype
        wide = like(shape, jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else jnp.int32)
        if dtype.itemsize == 2 and self._flush and self._stored == self.shape:
            return asm(
                lambda tile, buffer: _by_matrices(tile, buffer, transposed, dtype), self.buffer, returns=wide
            )
        skip = 0
        if not self._flush:  # Only its low bits count, so this may wrap.
            skip = sum(map(operator.mul, (*self.plane, *self._corner), self._drifts))
        return asm(
            functools.partial(self._by_values, transposed=transposed),
            self.buffer,
            skip,
            returns=wide,
        )

    def _by_values(self, tile: list[str], buffer: Pointer, skip: Any, transposed: bool) -> Iterator[str]:
        dtype, order = self.source.dtype, -1 if transposed else 1
        row_bytes, column_bytes = (
            n * (size > 1) for n, size in zip(buffer.strides, self._stored, strict=True)
        )
        drift = self._drifts[2] * (self._stored[0] > 1)
        row, column = ("row", "place")[::order]
        yield f"""{PLACE}
            .reg .b32 origin, at<16>; .reg .b16 half; shl.b32 place, place, 1;
            mad.lo.s32 origin, {row}, {row_bytes}, {buffer};
            mad.lo.s32 origin, {column}, {column_bytes}, origin;
            mad.lo.s32 scratch, {row}, {drift}, {skip};"""
        for i in range(_PIECE):
            yield f"add.s32 at{i}, scratch, {i}; and.b32 at{i}, at{i}, 15; add.s32 at{i}, at{i}, origin;"
        loaded: dict[str, str] = {}
        for i, value in enumerate(tile):
            r, c = (i // 2 % 2 * 8, i // 4 * 8 + i % 2)[::order]
            address = f"[at{r * drift % _PIECE} + {r * row_bytes + c * column_bytes}]"
            if loaded.setdefault(address, value) != value:
                yield f"mov.b32 {value}, {loaded[address]};"
            elif dtype.itemsize == 2:
                yield f"ld.shared.b16 half, {address}; cvt.f32.{HALVES[dtype.name]} {value}, half;"
            else:
                yield f"ld.shared.{'u8' if dtype.itemsize == 1 else 'b32'} {value}, {address};"


def _by_matrices(tile: list[str], buffer: Pointer, transposed: bool, dtype: Any) -> Iterator[str]:
    """Each 16 columns take one instruction, in which a lane names a row of one of four 8 by 8 squares."""
    down, along = buffer.strides[:: -1 if transposed else 1]
    yield f"""{PLACE}
        .reg .b32 at, pair<4>; .reg .b16 low, high;
        and.b32 scratch, thread, 7; mad.lo.s32 at, scratch, {buffer.strides[0]}, {buffer};
        and.b32 row, row, 48; and.b32 scratch, thread, 8; add.s32 row, row, scratch;
        mad.lo.s32 at, row, {down}, at;
        bfe.u32 scratch, thread, 4, 1; mad.lo.s32 at, scratch, {8 * along}, at;"""
    mode, pairs = ".trans" if transposed else "", [f"pair{i}" for i in range(4)]
    for i, values in enumerate(itertools.batched(tile, 8)):
        yield f"ldmatrix.sync.aligned.m8n8.x4{mode}.shared.b16 {group(pairs)}, [at + {16 * i * along}];"
        for pair, (first, second) in zip(pairs, itertools.batched(values, 2), strict=True):
            if dtype == jnp.bfloat16:  # One instruction less than a conversion takes.
                yield f"shl.b32 {first}, {pair}, 16; and.b32 {second}, {pair}, 0xffff0000;"
            else:
                yield f"mov.b32 {{low, high}}, {pair}; cvt.f32.f16 {first}, low; cvt.f32.f16 {second}, high;"
