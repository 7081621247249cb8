"""Matrices in shared memory.

A buffer is `[stages, rows, columns]` in row-major order. Each row has whole steps of a matmul, of 32 bytes,
and then a spare piece of 16. So eight rows in a run lie in different banks, which is what `ldmatrix` needs,
and every address is a register plus a constant.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.fragments import PLACE
from jaxflash._kernels.mosaic.ptx.inline import Pointer, asm, group, like, twin
from jaxflash._kernels.mosaic.ptx.smem import Matrix

PIECE, STEP = 16, 32  # In bytes.


def padded_type(stages: int, rows: int, columns: int, dtype: Any) -> jax.ShapeDtypeStruct:
    size = jnp.dtype(dtype).itemsize
    return jax.ShapeDtypeStruct((stages, rows, (pl.cdiv(columns * size, STEP) * STEP + PIECE) // size), dtype)


@dataclasses.dataclass(frozen=True)
class Padded(Matrix):
    """A rectangle of such a buffer. It starts at a multiple of 8 columns, which may differ between warps."""

    @property
    def pitch(self) -> int:
        """The bytes from one row to the next."""
        return self.buffer.shape[2] * self.dtype.itemsize

    def offset(self, unit: int = 1) -> Index:
        return (self.stage * self.buffer.shape[1] + self.top) * self.pitch + self.left * self.dtype.itemsize

    @twin(Matrix._write)
    def write(self, tile: jax.Array) -> None:
        """Stores a tile. Other warps may read it after `Cta.sync`."""
        size = self.dtype.itemsize

        def store(tile: list[str], base: Pointer, offset: str) -> Iterator[str]:
            yield f"""{PLACE} .reg .b32 at;
                add.s32 at, {base}, {offset};
                mad.lo.s32 at, row, {self.pitch}, at; mad.lo.s32 at, place, {2 * size}, at;"""
            for i, pair in enumerate(itertools.batched(tile, size // 2)):
                kind, value = ("b32", pair[0]) if size == 2 else ("v2.b32", group(pair))
                yield f"st.shared.{kind} [at + {i % 2 * 8 * self.pitch + i // 2 * 8 * size}], {value};"

        asm(store, tile, self.buffer, self.offset())

    @twin(lambda self: jnp.pad(self.T.read(), ((0, 64 - self.width), (0, 0))))
    def read_transposed(self) -> jax.Array:
        """An fp32 matrix of 16 or 32 columns, as a tile whose warps repeat those."""

        def load(tile: list[str], base: Pointer, offset: str) -> Iterator[str]:
            yield f"""{PLACE} .reg .b32 at;
                add.s32 at, {base}, {offset}; and.b32 row, row, {self.width - 1};
                mad.lo.s32 at, row, 4, at; mad.lo.s32 at, place, {2 * self.pitch}, at;"""
            for i, x in enumerate(tile):
                yield f"ld.shared.b32 {x}, [at + {(i // 4 * 8 + i % 2) * self.pitch + i // 2 % 2 * 32}];"

        return asm(load, self.buffer, self.offset(), returns=like((64, self.height), jnp.float32))


def stage_of(buffer: Any, stage: Index = 0) -> Padded:
    """All of a stage but its spare pieces."""
    _, rows, columns = buffer.shape
    return Padded(buffer, stage, rows, columns - PIECE // buffer.dtype.itemsize)
