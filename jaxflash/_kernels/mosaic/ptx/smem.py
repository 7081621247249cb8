"""Matrices in shared memory, and moves between it and registers.

On the GPU a buffer `[stages, rows, columns]` holds each stage as panels, one behind the other.
A panel's row is 128 bytes, whose eight 16-byte pieces are permuted by the row's number (the
128-byte swizzle). TMA writes that form at any row, and wgmma reads it either way round.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.fragments import PLACE
from jaxflash._kernels.mosaic.ptx.inline import INT, asm, group, like, twin
from jaxflash._kernels.mosaic.ptx.warp import uniform

ROW_BYTES = 128


def panel(dtype: Any) -> int:
    """How many columns a panel has."""
    return ROW_BYTES // jnp.dtype(dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A rectangle in one stage of a buffer. It starts at a multiple of 8 rows, and with a panel."""

    buffer: Any
    stage: Index
    height: int
    width: int
    top: Index = 0
    left: Index = 0
    transposed: bool = False

    @property
    def T(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)

    def rows(self, top: Index, height: int) -> Self:
        return dataclasses.replace(self, top=top, height=height)

    def columns(self, left: Index, width: int) -> Self:
        return dataclasses.replace(self, left=left, width=width)

    @twin(lambda self: self)
    def afresh(self) -> "Matrix":
        """The same matrix, unknown to ptxas, which would else hold an earlier matmul's descriptors for it."""
        zero = asm(lambda x: f"mov.b32 {x}, %smid; shr.u32 {x}, {x}, 31;", returns=INT)
        return dataclasses.replace(self, stage=self.stage + uniform(zero))

    @property
    def shape(self) -> tuple[int, int]:
        return (self.width, self.height) if self.transposed else (self.height, self.width)

    @property
    def dtype(self) -> Any:
        return self.buffer.dtype

    @property
    def panels(self) -> int:
        """In a whole stage."""
        return self.buffer.shape[2] // panel(self.dtype)

    @property
    def panel_bytes(self) -> int:
        return self.buffer.shape[1] * ROW_BYTES

    def offset(self, unit: int = 1) -> Index:
        """From the start of the buffer, in units of so many bytes."""
        strides = self.panel_bytes * self.panels, self.panel_bytes // panel(self.dtype), ROW_BYTES
        assert not any(stride % unit for stride in strides)
        stage, column, row = (stride // unit for stride in strides)
        return self.stage * stage + self.left * column + self.top * row

    @property
    def plain(self) -> Any:
        """The rectangle as a Pallas ref, for the twins."""
        return self.buffer.at[self.stage, pl.ds(self.top, self.height), pl.ds(self.left, self.width)]

    def read(self) -> jax.Array:
        """For the twins."""
        return self.plain[...].T if self.transposed else self.plain[...]

    def _write(self, tile: jax.Array) -> None:
        self.plain[...] = tile.T if self.transposed else tile

    @twin(_write)
    def write(self, tile: jax.Array) -> None:
        """Stores a tile, so that wgmma may read it after `commit_writes` and a barrier.

        A transposed matrix must be one panel wide.
        """

        def store(tile: list[str], base: Any, offset: str) -> Iterator[str]:
            """Each 16 columns take one instruction, in which a lane names one 16-byte piece."""
            yield f"""{PLACE}
                .reg .b32 origin, at;
                and.b32 row, row, 48;
                and.b32 scratch, thread, 15;
                add.s32 row, row, scratch;
                bfe.u32 origin, thread, 4, 1;
                and.b32 scratch, thread, 7;
                xor.b32 origin, origin, scratch;
                shl.b32 origin, origin, 4;
                mad.lo.s32 origin, row, {ROW_BYTES}, origin;
                add.s32 origin, origin, {base};
                add.s32 origin, origin, {offset};"""
            for i, registers in enumerate(itertools.batched(tile, 4)):
                address = f"[at + {i // 4 * self.panel_bytes}]"
                yield f"xor.b32 at, origin, {i % 4 * 32};"
                yield f"stmatrix.sync.aligned.m8n8.x4.shared.b16 {address}, {group(registers)};"

        def store_transposed(tile: list[str], base: Any, offset: str) -> Iterator[str]:
            """The tile's 64 rows become the columns of one panel."""
            yield f"""{PLACE}
                .reg .b32 at;
                bfe.u32 at, thread, 3, 1;
                bfe.u32 scratch, thread, 5, 2;
                mad.lo.s32 at, scratch, 2, at;
                and.b32 row, thread, 7;
                xor.b32 at, at, row;
                bfe.u32 scratch, thread, 4, 1;
                mad.lo.s32 row, scratch, 8, row;
                mad.lo.s32 at, at, 16, {base};
                mad.lo.s32 at, row, {ROW_BYTES}, at;
                add.s32 at, at, {offset};"""
            for i, registers in enumerate(itertools.batched(tile, 4)):
                address = f"[at + {16 * i * ROW_BYTES}]"
                yield f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {address}, {group(registers)};"

        asm(store_transposed if self.transposed else store, tile, self.buffer, self.offset())


@twin(lambda: None)
def commit_writes() -> None:
    """Shows the stores that this thread has made or seen to wgmma, which reads by another path."""
    asm(lambda: "fence.proxy.async.shared::cta;")


@twin(lambda vector: jnp.broadcast_to(vector[...], (64, vector.shape[0])))
def read_across(vector: Any) -> jax.Array:
    """A tile with an fp32 vector from shared memory in each of its rows."""

    def load(tile: list[str], base: Any) -> Iterator[str]:
        yield PLACE + f"mad.lo.s32 scratch, place, 8, {base};"
        for i in range(0, len(tile), 4):
            yield f"ld.shared.v2.f32 {group(tile[i : i + 2])}, [scratch + {8 * i}];"
            yield f"mov.b32 {tile[i + 2]}, {tile[i]}; mov.b32 {tile[i + 3]}, {tile[i + 1]};"

    return asm(load, vector, returns=like((64, vector.shape[0]), jnp.float32))


def _hand_over(ref: Any, tile: jax.Array) -> None:
    ref[...] = tile


@twin(_hand_over)
def hand_over(ref: Any, tile: jax.Array) -> None:
    """Stores an fp32 tile in register order, for another warpgroup's `receive`."""

    def store(base: Any, tile: list[str]) -> Iterator[str]:
        yield PLACE + f"mad.lo.s32 scratch, thread, 16, {base};"
        for i in range(0, len(tile), 4):
            yield f"st.shared.v4.f32 [scratch + {512 * i}], {group(tile[i : i + 4])};"

    asm(store, ref, tile)


@twin(lambda ref: ref[...])
def receive(ref: Any) -> jax.Array:
    def load(tile: list[str], base: Any) -> Iterator[str]:
        yield PLACE + f"mad.lo.s32 scratch, thread, 16, {base};"
        for i in range(0, len(tile), 4):
            yield f"ld.shared.v4.f32 {group(tile[i : i + 4])}, [scratch + {512 * i}];"

    return asm(load, ref, returns=like(ref.shape, jnp.float32))


@twin(_hand_over)
def hand_over_column(ref: Any, column: jax.Array) -> None:
    """Likewise, stores an fp32 column in a vector of 64."""
    text = PLACE + "mad.lo.s32 scratch, row, 4, {0}; st.shared.f32 [scratch], {1[0]};"
    asm((text + "st.shared.f32 [scratch + 32], {1[1]};").format, ref, column)


@twin(lambda ref: ref[...])
def receive_column(ref: Any) -> jax.Array:
    text = PLACE + "mad.lo.s32 scratch, row, 4, {1}; ld.shared.f32 {0[0]}, [scratch];"
    return asm((text + "ld.shared.f32 {0[1]}, [scratch + 32];").format, ref, returns=like((64,), jnp.float32))
