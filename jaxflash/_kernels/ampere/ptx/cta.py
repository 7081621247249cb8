"""What the threads of a CTA do together: they copy rows into shared memory by `cp.async`, and they meet.

Eight lanes or more take a row, a piece of 16 bytes each, and the CTA goes down a stage in passes. A thread
names its row in each pass, so rows may lie anywhere. In the interpreter there is one pass, over a vector.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._base.indices import Index
from jaxflash._kernels.ampere.ptx.smem import PIECE, Padded
from jaxflash._kernels.mosaic.ptx.inline import INT, Pointer, asm, twin


class Name(NamedTuple):
    """A row of `[rows, dim]`, or with a `head` of `[rows, heads, dim]`. It is read only if it `exists`."""

    row: Index
    exists: Any
    head: Index = None


@twin(lambda warpgroups: [plgpu.Barrier(num_arrivals=warpgroups)] * (warpgroups > 1))
def barrier_scratch(warpgroups: int) -> list[Any]:
    """What the twin of `Cta.sync` needs."""
    return []


def _indices(name: Name) -> list[Index]:
    """A head comes first, since all passes may share it."""
    return [name.row] if name.head is None else [name.head, name.row]


def _address(source: Pointer, indices: Sequence[Any]) -> str:
    """Sets `at` to a name's distance past `from`."""
    strides = source.strides[len(indices) - 1 :: -1]
    steps = (f"mad.wide.s32 at, {i}, {n}, at;" for i, n in zip(indices, strides, strict=True))
    return "mov.b64 at, from;" + "".join(steps)


def _named(source: Any, name: Name, fill: float) -> jax.Array:
    """For the twins. A row that exists and lies outside the array comes as NaN."""
    values = source[...].at[*_indices(name)[::-1]].get(mode="fill", wrap_negative_indices=False)
    return jnp.where(
        jnp.expand_dims(name.exists, range(1, values.ndim)), values, jnp.asarray(fill, values.dtype)
    )


@dataclasses.dataclass(frozen=True)
class Cta:
    warpgroups: int
    barriers: Sequence[Any]

    @property
    def warpgroup(self) -> Index:
        return lax.axis_index("warpgroup") if self.warpgroups > 1 else 0

    @staticmethod
    def _thread() -> jax.Array:
        return asm(lambda thread: f"mov.b32 {thread}, %tid.x;", returns=INT)

    @twin(lambda self, rows: (0, 0, 1))
    def repeats(self, rows: int) -> tuple[Index, Index, int]:
        """The warps of a tile of 16 or 32 rows repeat them, and share out the columns.

        Returns the row at which this warp's repeat begins, its number, and how many there are.
        """
        if rows >= 64:
            return 0, 0, 1
        number = (self._thread() & 127) >> rows.bit_length()
        return number * rows, number, 64 // rows

    def _sync(self) -> None:
        for barrier in self.barriers:
            plgpu.barrier_arrive(barrier)
            plgpu.barrier_wait(barrier)

    @twin(_sync)
    def sync(self) -> None:
        asm(lambda: "bar.sync 0;")

    @twin(lambda self: None)
    def commit(self) -> None:
        """Makes a group of the copies that this thread has started since the last."""
        asm(lambda: "cp.async.commit_group;")

    @twin(lambda self, later=0: None)
    def wait(self, later: int = 0) -> None:
        """For all of this thread's groups but the last `later`. Others see them after `sync`."""
        asm(lambda: f"cp.async.wait_group {later};")

    def _lanes(self, height: int) -> int:
        """How many take each row of a stage."""
        return max(8, 128 * self.warpgroups // height)

    def _pass(self, height: int) -> int:
        """How many rows a pass takes."""
        return 128 * self.warpgroups // self._lanes(height)

    @twin(lambda self, height: [jnp.arange(height)])
    def own_rows(self, height: int) -> list[Index]:
        """This thread's row in each pass over a stage."""
        first = self._thread() >> (self._lanes(height).bit_length() - 1)
        return [first + top for top in range(0, height, self._pass(height))]

    def _own_pieces(self, target: Padded, base: Any, offset: Any) -> str:
        """Declares the thread's first `piece` of a row, and its address `to` in the first pass."""
        lanes = self._lanes(target.height)
        return f""".reg .b32 piece, to; .reg .pred inside; mov.b32 to, %tid.x;
            and.b32 piece, to, {lanes - 1}; shr.u32 to, to, {lanes.bit_length() - 1};
            mad.lo.s32 to, to, {target.pitch}, {base}; add.s32 to, to, {offset};
            mad.lo.s32 to, piece, {PIECE}, to;"""

    def _runs(self, target: Padded) -> Iterator[tuple[int, str]]:
        """The first piece of each run of lanes along a row, and the guard of those that lie inside it."""
        lanes, pieces = self._lanes(target.height), target.width * target.dtype.itemsize // PIECE
        for first in range(0, pieces, lanes):
            yield first, f"setp.lt.u32 inside, piece, {pieces - first}; @inside " * (pieces - first < lanes)

    def _once(self, ref: Any, value: jax.Array) -> None:
        """For the twins: the first warpgroup stores for all."""

        @pl.when(self.warpgroup == 0)
        def _() -> None:
            ref[...] = value

    def _copy_rows(self, target: Padded, source: Any, names: Sequence[Name]) -> None:
        rows = _named(source, names[0], 0).astype(target.dtype)
        self._once(target.plain, jnp.pad(rows, ((0, 0), (0, target.width)))[:, : target.width])

    @twin(_copy_rows)
    def copy_rows(self, target: Padded, source: Any, names: Sequence[Name]) -> None:
        """Starts to fill a stage with the names of the `own_rows`. Absent rows and spare columns become 0.

        fp8 lands in the first half of each piece, for `widen`.
        """
        dim, size, count = source.shape[-1], source.dtype.itemsize, PIECE // target.dtype.itemsize
        operands = [x for name in names for x in (name.exists, *_indices(name))]

        def by_pieces(to: int, first: int, guard: str, exists: str) -> Iterator[str]:
            if (left := dim // count - first) < self._lanes(target.height):
                yield f"setp.ge.or.s32 blank, piece, {left}, !{exists};"
            else:
                yield f"not.pred blank, {exists};"
            level = "cg" if count * size == PIECE else "ca"
            places = f"[to + {to}], [at + {first * count * size}]"
            yield f"{guard}cp.async.{level}.shared.global {places}, {count * size}, blank;"

        def by_values(to: int, first: int, guard: str, exists: str) -> Iterator[str]:
            """For rows that are no whole pieces, which only a paged cache brings. It waits for each load."""
            for i in range(count):
                yield f"""setp.lt.and.s32 blank, piece, {pl.cdiv(dim - i, count) - first}, {exists};
                    mov.b32 x, 0; @blank ld.global.nc.u{8 * size} x, [at + {(first * count + i) * size}];
                    {guard}st.shared.u{8 * size} [to + {to + i * size}], x;"""

        def copy(base: Pointer, offset: Any, source: Pointer, *operands: Any) -> Iterator[str]:
            yield (
                self._own_pieces(target, base, offset) + ".reg .b32 x; .reg .b64 from, at; .reg .pred blank;"
            )
            yield f"mad.wide.u32 from, piece, {count * size}, {source};"
            for i, (exists, *indices) in enumerate(itertools.batched(operands, len(operands) // len(names))):
                yield _address(source, indices)
                for first, guard in self._runs(target):
                    to = i * self._pass(target.height) * target.pitch + first * PIECE
                    yield from (by_values if dim % count else by_pieces)(to, first, guard, exists)

        asm(copy, target.buffer, target.offset(), source, *operands, read_only=True)

    @twin(lambda self, target: None)
    def widen(self, target: Padded) -> None:
        """Converts the fp8 that this thread has copied into a stage, in place and exactly, after `wait`.

        The bits move to the low end of a 16-bit float's exponent, and a multiplication restores the scale.
        """
        kind, shift, factor = ("bf16", 4, 0x7B80) if target.dtype == jnp.bfloat16 else ("f16", 1, 0x5C00)

        def widened(word: str, pairs: Sequence[str]) -> Iterator[str]:
            yield f"and.b32 nan, {word}, 0x7f7f7f7f; add.s32 nan, nan, 0x01010101;"  # Its top bits mark NaN.
            for pair, (values, marks) in zip(pairs, ((0x1404, 0x9988), (0x3424, 0xBBAA)), strict=True):
                yield f"""prmt.b32 x, {word}, 0, {values}; prmt.b32 {pair}, nan, 0, {marks};
                    lop3.b32 {pair}, x, 0x80008000, {pair}, 0xea; shr.u32 x, x, {shift};
                    lop3.b32 {pair}, x, {0x7F007F00 >> shift}, {pair}, 0xea;
                    fma.rn.{kind}x2 {pair}, {pair}, factor, zero;"""

        def convert(base: Pointer, offset: Any) -> Iterator[str]:
            tops = range(0, target.height, self._pass(target.height))
            places = [
                (top * target.pitch + n * PIECE, guard) for top in tops for n, guard in self._runs(target)
            ]
            yield self._own_pieces(target, base, offset) + ".reg .b32 x, nan, factor, zero, raw<16>, pair<4>;"
            yield f"mov.b32 factor, {factor * 0x10001}; mov.b32 zero, 0x80008000;"
            for together in itertools.batched(places, 8):
                for i, (to, guard) in enumerate(together):
                    yield f"{guard}ld.shared.v2.b32 {{raw{2 * i}, raw{2 * i + 1}}}, [to + {to}];"
                for i, (to, guard) in enumerate(together):
                    yield from widened(f"raw{2 * i}", ("pair0", "pair1"))
                    yield from widened(f"raw{2 * i + 1}", ("pair2", "pair3"))
                    yield f"{guard}st.shared.v4.b32 [to + {to}], {{pair0, pair1, pair2, pair3}};"

        asm(convert, target.buffer, target.offset())

    @twin(lambda self, target, values: self._once(target, values[0]))
    def store_by_rows(self, target: Any, values: Sequence[jax.Array]) -> None:
        """Sets an fp32 vector, from a value for each of the `own_rows`."""
        lanes, step = self._lanes(target.shape[0]), self._pass(target.shape[0])

        def store(base: Pointer, *values: str) -> Iterator[str]:
            yield f""".reg .b32 thread, x; .reg .pred leads; mov.b32 thread, %tid.x;
                and.b32 x, thread, {lanes - 1}; setp.eq.s32 leads, x, 0;
                shr.u32 x, thread, {lanes.bit_length() - 1}; mad.lo.s32 x, x, 4, {base};"""
            yield from (f"@leads st.shared.f32 [x + {4 * step * i}], {x};" for i, x in enumerate(values))

        asm(store, target, *values)

    @twin(lambda self, size: jnp.arange(size))
    def own_entry(self, size: int) -> Index:
        """This thread's entry of a vector. Spare threads repeat some, and store none."""
        return self._thread() & (size - 1)

    @staticmethod
    def _own_entry(size: int, base: Any) -> str:
        return f""".reg .b32 to; .reg .pred inside; mov.b32 to, %tid.x; setp.lt.u32 inside, to, {size};
            mad.lo.s32 to, to, 4, {base};"""

    @twin(lambda self, target, source, name, fill: self._once(target, _named(source, name, fill)))
    def copy_entries(self, target: Any, source: Any, name: Name, fill: float) -> None:
        """Starts to fill an fp32 vector from the name of each `own_entry`, or with `fill`."""

        def copy(base: Pointer, source: Pointer, exists: str) -> str:
            return f"""{self._own_entry(target.shape[0], base)} .reg .pred found, absent;
                and.pred found, inside, {exists}; xor.pred absent, inside, found;
                @found cp.async.ca.shared.global [to], [{source}], 4;
                @absent st.shared.b32 [to], {np.float32(fill).view(np.uint32)};"""

        entry = source.at[*(pl.ds(i, 1) for i in _indices(name)[::-1])]
        asm(copy, target, entry, name.exists, read_only=True)

    @twin(lambda self, target, value: self._once(target, jnp.broadcast_to(value, target.shape)))
    def store_entries(self, target: Any, value: jax.Array) -> None:
        """Sets each `own_entry` of a vector of 32-bit values."""
        text = self._own_entry(target.shape[0], "{0}") + "@inside st.shared.b32 [to], {1};"
        asm(text.format, target, value)
