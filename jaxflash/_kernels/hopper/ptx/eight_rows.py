"""The backward's work on rows, for a lone warp with few registers. It takes eight rows, with a quad on each.

Loads land in the warp's own shared memory by `cp.async`, so all are in flight together and none holds a
register. There each lane has 16 bytes of every `slot`, and reads back only what it has copied itself.

As in `gmem.py`, rows are given as a ref, the first row, and how many of the eight exist.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.gmem import CHUNK, QUAD_STATE, TRANSPOSE_IN_QUAD, from_group
from jaxflash._kernels.mosaic.ptx.inline import ATOMIC, HALVES, Pointer, asm, like, twin

type Rows = tuple[Any, Index, Index]

_SLOT = 512  # In bytes.
_FLOAT = like((), jnp.float32)
_OWN = """
    .reg .b32 lane, row, place, scratch; .reg .b64 at; .reg .pred exists, go;
    mov.b32 lane, %laneid; shr.u32 row, lane, 2; and.b32 place, lane, 3;"""


def _locate(base: Pointer, count: str, *, lane_bytes: int = 0) -> str:
    """Declares `at`, the lane's address in its row, and whether that row `exists`."""
    return f"""{_OWN} setp.lt.s32 exists, row, {count};
        mad.wide.u32 at, place, {lane_bytes}, {base}; mad.wide.u32 at, row, {base.strides[0]}, at;"""


def _locate_chunks(base: Pointer, first: str, count: str) -> str:
    """Likewise in a chunked array. See `from_group`."""
    return f"""{_OWN} setp.lt.s32 exists, row, {count};
        add.s32 row, row, {first}; shr.u32 scratch, row, 3; mad.lo.s32 row, row, 4, place;
        mad.lo.s32 row, scratch, {base.strides[0] // 2 - 32}, row; mad.wide.u32 at, row, 16, {base};"""


def _from(rows: Rows) -> tuple[Any, Index]:
    return rows[0].at[pl.ds(rows[1], 1)], rows[2]


def _read(rows: Rows, fill: float = 0.0) -> jax.Array:
    ref, first, count = rows
    index = jnp.where(jnp.arange(8) < count, first + jnp.arange(8), ref.shape[0])
    return jnp.take(ref[...].astype(jnp.float32), index, 0, mode="fill", fill_value=fill)


def _write(rows: Rows, values: jax.Array) -> None:
    ref, first, count = rows

    @pl.loop(0, jnp.clip(count, 0, 8))
    def _(i: Index) -> None:
        with jax.named_scope(ATOMIC):  # Counters order these, and the race detector knows only barriers.
            ref[first + i] = values[i].astype(ref.dtype)


@twin(_read)
def load_eight(rows: Rows, fill: float) -> jax.Array:
    """From an fp32 vector, each lane's value, or `fill`. The warp runs on until it uses that."""

    def load(value: str, base: Pointer, count: str) -> str:
        return _locate(base, count) + f"@exists ld.global.nc.f32 {value}, [at];"

    return asm(load, *_from(rows), updates=jnp.float32(fill), read_only=True)


@twin(_write)
def store_eight(rows: Rows, values: jax.Array) -> None:
    def store(base: Pointer, count: str, value: str) -> str:
        guard = "setp.eq.and.s32 go, place, 0, exists;"
        return _locate(base, count) + f"{guard} @go st.global.f32 [at], {value};"

    asm(store, *_from(rows), values)


@twin(lambda rows: _write(rows, jnp.zeros((8, rows[0].shape[1]))))
def zero_eight(rows: Rows) -> None:
    """In a chunked array."""

    def store(*operands: Any) -> Iterator[str]:
        yield _locate_chunks(*operands)
        for chunk in range(rows[0].shape[1] // CHUNK):
            yield f"@exists st.global.v4.b32 [at + {_SLOT * chunk}], {{0, 0, 0, 0}};"

    asm(store, *from_group(*rows[:2]), rows[2])


@dataclasses.dataclass(frozen=True)
class Landing:
    """A warp's shared memory, for the `sums` of dQ and for two 16-bit `factors`."""

    buffer: Any
    sums: Rows
    factors: tuple[Rows, Rows]

    @staticmethod
    def shape(dim: int, v_dim: int) -> tuple[int, int]:
        """That of an fp32 `buffer`."""
        return pl.cdiv(dim, CHUNK) + 2 * pl.cdiv(v_dim, 32), _SLOT // 4

    @property
    def _chunks(self) -> int:
        return self.sums[0].shape[1] // CHUNK

    @property
    def _runs(self) -> int:
        """Of 32 columns, in a factor."""
        return pl.cdiv(self.factors[0][0].shape[1], 32)

    @twin(lambda self: None)
    def fetch(self) -> None:
        """Starts all the copies. Columns past a factor's last become 0."""

        def copy_sums(buffer: Pointer, *operands: Any) -> Iterator[str]:
            yield _locate_chunks(*operands) + f"mad.lo.s32 lane, lane, 16, {buffer};"
            for at in range(0, _SLOT * self._chunks, _SLOT):
                yield f"@exists cp.async.cg.shared.global [lane + {at}], [at + {at}], 16;"

        def copy_factor(slot: int, width: int, buffer: Pointer, *operands: Any) -> Iterator[str]:
            yield _locate(*operands, lane_bytes=16) + f"mad.lo.s32 lane, lane, 16, {buffer};"
            for i in range(self._runs):
                places = f"[lane + {_SLOT * (slot + i)}], [at + {64 * i}]"
                yield f"setp.ge.s32 go, place, {width // 8 - 4 * i};"
                yield f"@exists cp.async.cg.shared.global {places}, 16, go;"

        asm(copy_sums, self.buffer, *from_group(*self.sums[:2]), self.sums[2])
        for i, rows in enumerate(self.factors):
            copy = functools.partial(copy_factor, self._chunks + i * self._runs, rows[0].shape[1])
            asm(copy, self.buffer, *_from(rows), read_only=True)

    @twin(lambda self: jnp.sum(_read(self.factors[0]) * _read(self.factors[1]), axis=1))
    def dots(self) -> jax.Array:
        """Waits for the copies. Each lane gets the product of the factors in its row, if that exists."""
        kind = HALVES[self.factors[0][0].dtype.name]

        def multiply(total: str, buffer: Pointer) -> Iterator[str]:
            yield f"""{_OWN} .reg .b32 a<4>, b<4>; .reg .f32 x, y; .reg .b16 x<2>, y<2>;
                cp.async.wait_all; mov.b32 {total}, 0; mad.lo.s32 lane, lane, 16, {buffer};
                add.s32 scratch, lane, {_SLOT * self._runs}; again: .pragma "nounroll";
                ld.shared.v4.b32 {{a0, a1, a2, a3}}, [lane + {_SLOT * self._chunks}];
                ld.shared.v4.b32 {{b0, b1, b2, b3}}, [lane + {_SLOT * (self._chunks + self._runs)}];"""
            for i in range(4):
                yield f"mov.b32 {{x0, x1}}, a{i}; mov.b32 {{y0, y1}}, b{i};"
                for half in range(2):
                    yield f"cvt.f32.{kind} x, x{half}; cvt.f32.{kind} y, y{half};"
                    yield f"fma.rn.f32 {total}, x, y, {total};"
            yield f"add.s32 lane, lane, {_SLOT}; setp.lt.s32 go, lane, scratch; @go bra.uni again;"
            for distance in (1, 2):
                yield f"shfl.sync.bfly.b32 x, {total}, {distance}, 31, 0xffffffff;"
                yield f"add.f32 {total}, {total}, x;"

        return asm(multiply, self.buffer, returns=_FLOAT)

    def _store_sums(self, scale: Any, rows: Rows) -> None:
        with jax.named_scope(ATOMIC):
            sums = _read(self.sums)
        _write(rows, sums[:, : rows[0].shape[1]] * scale)

    @twin(_store_sums)
    def store_sums(self, scale: Any, rows: Rows) -> None:
        """After `dots`, scales the sums and stores them in 16 bits."""
        kind, width = HALVES[rows[0].dtype.name], rows[0].shape[1]

        def store(buffer: Pointer, scale: str, *operands: Any) -> Iterator[str]:
            yield _locate(*operands, lane_bytes=16) + QUAD_STATE
            yield f".reg .f32 x<4>; mad.lo.s32 lane, lane, 16, {buffer};"
            for run in range(pl.cdiv(width, 32)):
                for i in range(2):
                    yield f"ld.shared.v4.f32 {{x0, x1, x2, x3}}, [lane + {_SLOT * (2 * run + i)}];"
                    yield from (f"mul.f32 x{j}, x{j}, {scale};" for j in range(4))
                    yield f"cvt.rn.{kind}x2.f32 w{2 * i}, x1, x0; cvt.rn.{kind}x2.f32 w{2 * i + 1}, x3, x2;"
                yield TRANSPOSE_IN_QUAD + f"setp.lt.and.u32 go, place, {width // 8 - 4 * run}, exists;"
                yield f"@go st.global.v4.b32 [at + {64 * run}], {{w0, w1, w2, w3}};"

        asm(store, self.buffer, jnp.float32(scale), *_from(rows))
