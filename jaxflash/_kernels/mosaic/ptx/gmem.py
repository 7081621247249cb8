"""Moves between registers and global memory, at any row and for any number of rows.

Results leave this way rather than by TMA, which would need shared memory to stage them. Each helper
takes a ref whose rows it addresses, the tile's first row, and how many of the 64 rows to touch. The
plain loads and stores also take a column with a row's number for each, in place of the first.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._kernels.mosaic.ptx.fragments import PLACE, zeros
from jaxflash._kernels.mosaic.ptx.inline import ATOMIC, Pointer, asm, group, like, twin

CHUNK = 16

type Place = tuple[Index, Index, Index]  # The batch, the first row and the head.


def from_place(ref: Any, place: Place) -> tuple[Any, Index]:
    """The first two arguments of a load or a store below, for `[batch, rows, heads, ...]`."""
    batch, first, head = place
    return ref.at[batch, :, head], first


def columns_of(ref: Any, left: Index, width: int) -> Any:
    """Some of the last axis."""
    return (
        ref if width == ref.shape[-1] else ref.at[*(slice(None) for _ in ref.shape[1:]), pl.ds(left, width)]
    )


def _locate(
    base: Pointer, count: str, row_stride: Any, thread_bytes: int, rows: list[str] | None = None
) -> str:
    """Declares `at0` and `at1`, the thread's addresses in its two rows, and whether each row counts."""
    second = f"mad.wide.u32 at1, {rows[1]}, {row_stride}, at0;" if rows else ""
    return f"""{PLACE}
        .reg .b64 at<2>; .reg .pred counts<2>, go;
        mad.wide.u32 at0, place, {thread_bytes}, {base}; {second}
        mad.wide.u32 at0, {rows[0] if rows else "row"}, {row_stride}, at0;
        {"" if rows else f"mad.wide.u32 at1, 8, {row_stride}, at0;"}
        sub.s32 scratch, {count}, row;
        setp.gt.s32 counts0, scratch, 0;
        setp.gt.s32 counts1, scratch, 8;"""


def _from(ref: Any, first: Index) -> tuple[Any, ...]:
    """The operands that say where the rows lie."""
    return (ref, first) if jnp.ndim(first) else (ref.at[pl.ds(first, 1)],)


def _in_pieces(count: Index, visit: Callable[[Index, int], None]) -> None:
    """For the twins, whose slices have static sizes: one visit for each set bit of the row count."""
    count = jnp.clip(count, 0, 64)
    for size in (64, 32, 16, 8, 4, 2, 1):
        pl.when((count & size) != 0)(functools.partial(visit, count & -(2 * size), size))


def _store(ref: Any, first: Index, count: Index, value: jax.Array) -> None:
    def visit(top: Index, size: int) -> None:
        ref[pl.ds(first[top] if jnp.ndim(first) else first + top, size)] = lax.dynamic_slice_in_dim(
            value, top, size
        )

    if jnp.ndim(first):
        pl.loop(0, jnp.clip(count, 0, 64))(lambda top: visit(top, 1))
    else:
        _in_pieces(count, visit)


def _load(ref: Any, first: Index, count: Index) -> jax.Array:
    rows = jnp.arange(64)
    index = jnp.where(rows < count, first if jnp.ndim(first) else first + rows, ref.shape[0])
    return jnp.take(ref[...], index, 0, mode="fill", fill_value=0)


@twin(_store)
def store_column(ref: Any, first: Index, count: Index, column: jax.Array) -> None:
    def store(count: str, column: list[str], base: Pointer, *rows: Any) -> Iterator[str]:
        yield _locate(base, count, base.strides[0], 0, *rows)
        for half, value in enumerate(column):
            yield f"setp.eq.and.s32 go, place, 0, counts{half}; @go st.global.f32 [at{half}], {value};"

    asm(store, count, column, *_from(ref, first))


@twin(_load)
def load_column(ref: Any, first: Index, count: Index) -> jax.Array:
    """Rows from `count` on are 0."""

    def load(column: list[str], count: str, base: Pointer, *rows: Any) -> Iterator[str]:
        yield _locate(base, count, base.strides[0], 0, *rows)
        for half, value in enumerate(column):
            yield f"@counts{half} ld.global.nc.f32 {value}, [at{half}];"

    return asm(load, count, *_from(ref, first), updates=zeros(64), read_only=True)


# A thread's two adjacent 16-bit values are only 4 bytes. Transposing four such pairs within the quad
# gives each thread 16 adjacent bytes.
QUAD_STATE = """
    .reg .b32 w<4>, traded; .reg .pred bit<3>;
    and.b32 scratch, place, 1; setp.ne.s32 bit1, scratch, 0; setp.gt.s32 bit2, place, 1;"""
TRANSPOSE_IN_QUAD = "".join(
    f"""
    selp.b32 traded, w{low}, w{low + bit}, bit{bit};
    shfl.sync.bfly.b32 traded, traded, {bit}, 31, 0xffffffff;
    selp.b32 w{low}, traded, w{low}, bit{bit};
    selp.b32 w{low + bit}, w{low + bit}, traded, bit{bit};"""
    for bit, low in ((1, 0), (1, 2), (2, 0), (2, 1))
)


def _quad_runs(tile: list[str], width: int) -> Iterator[tuple[str, str, list[str]]]:
    """For each row and 32 columns of a 16-bit tile: a line that sets `go`, the address, the pairs."""
    for i, half in itertools.product(range(0, len(tile), 8), range(2)):
        pairs = tile[i + half : i + 8 : 2]
        yield (
            f"setp.lt.and.u32 go, place, {width // 8 - i // 2}, counts{half};",
            f"[at{half} + {8 * i}]",
            pairs,
        )


@twin(_store)
def store_rows(ref: Any, first: Index, count: Index, tile: jax.Array) -> None:
    def store_fp32(count: str, tile: list[str], base: Pointer, *rows: Any) -> Iterator[str]:
        yield _locate(base, count, base.strides[0], 8, *rows)
        for i, pair in enumerate(itertools.batched(tile, 2)):
            yield f"@counts{i % 2} st.global.v2.f32 [at{i % 2} + {i // 2 * 32}], {group(pair)};"

    def store_16_bit(count: str, tile: list[str], base: Pointer, *rows: Any) -> Iterator[str]:
        yield _locate(base, count, base.strides[0], 16, *rows) + QUAD_STATE
        for guard, address, pairs in _quad_runs(tile, ref.shape[1]):
            yield from (f"mov.b32 w{i}, {pairs[i % len(pairs)]};" for i in range(4))
            yield TRANSPOSE_IN_QUAD + guard + f"@go st.global.v4.b32 {address}, {{w0, w1, w2, w3}};"

    asm(store_fp32 if ref.dtype == jnp.float32 else store_16_bit, count, tile, *_from(ref, first))


@twin(_load)
def load_rows(ref: Any, first: Index, count: Index) -> jax.Array:
    """Rows from `count` on are 0. 16-bit rows come permuted and padded with zeros, all in the same way."""

    def load_fp32(tile: list[str], count: str, base: Pointer, *rows: Any) -> Iterator[str]:
        yield _locate(base, count, base.strides[0], 8, *rows)
        for i, pair in enumerate(itertools.batched(tile, 2)):
            yield from (f"mov.b32 {value}, 0;" for value in pair)
            yield f"@counts{i % 2} ld.global.nc.v2.f32 {group(pair)}, [at{i % 2} + {i // 2 * 32}];"

    def load_16_bit(tile: list[str], count: str, base: Pointer, *rows: Any) -> Iterator[str]:
        yield _locate(base, count, base.strides[0], 16, *rows)
        for guard, address, pairs in _quad_runs(tile, width):
            yield from (f"mov.b32 {pair}, 0;" for pair in pairs)
            yield guard + f"@go ld.global.nc.v4.b32 {group(pairs)}, {address};"

    width = ref.shape[1]
    load, columns = (load_fp32, width) if ref.dtype == jnp.float32 else (load_16_bit, pl.cdiv(width, 32) * 32)
    return asm(load, count, *_from(ref, first), returns=like((64, columns), ref.dtype), read_only=True)


def _scatter_add(ref: Any, first: Index, row: jax.Array, tile: jax.Array) -> None:
    ref[...] = ref[...].at[jnp.where(row < 0, ref.shape[0], first + row)].add(tile, mode="drop")


@twin(_scatter_add)
def scatter_add(ref: Any, first: Index, row: jax.Array, tile: jax.Array) -> None:
    """Adds each `own_row` of an fp32 tile to `ref[first + row]`, atomically, unless `row` is negative.

    Two neighbours trade pairs, so that each has four adjacent values, and a quad 64 adjacent bytes.
    """

    def add(tile: list[str], base: Pointer, row: str) -> Iterator[str]:
        yield f"""{PLACE}
            .reg .b32 given<2>, v<4>; .reg .b64 at<2>; .reg .pred odd, found<2>;
            and.b32 scratch, place, 1; setp.ne.s32 odd, scratch, 0;
            and.b32 place, place, 2; mad.lo.s32 place, scratch, 4, place; and.b32 row, row, 7;"""
        for half in range(2):
            yield f"""
                add.s32 scratch, row, {8 * half}; shfl.sync.idx.b32 scratch, {row}, scratch, 31, 0xffffffff;
                setp.ge.s32 found{half}, scratch, 0; mad.wide.u32 at{half}, place, 8, {base};
                mad.wide.s32 at{half}, scratch, {base.strides[0]}, at{half};"""
        for half, first in itertools.product(range(2), range(0, len(tile), 8)):
            for i in range(2):
                low, high = tile[first + 2 * half + i], tile[first + 2 * half + i + 4]
                yield f"""
                    selp.b32 given{i}, {low}, {high}, odd;
                    shfl.sync.bfly.b32 given{i}, given{i}, 1, 31, 0xffffffff;
                    selp.b32 v{i}, given{i}, {low}, odd; selp.b32 v{i + 2}, {high}, given{i}, odd;"""
            yield f"@found{half} red.global.add.v4.f32 [at{half} + {8 * first}], {{v0, v1, v2, v3}};"

    asm(add, tile, ref.at[pl.ds(first, 1)], row)


# A chunked array is fp32 `[rows, columns]`, but lies in memory as `[rows / 8, columns / 16, 8, 16]`, with
# each 16 values in the order in which a quad holds them. A warp's access is then 512 adjacent bytes, with no
# shuffle, and no stride depends on a length. Before sm_90 an atomic addition takes one value a thread, so in
# a `planar` array each 8 x 16 values lie as `[4, 8, 4]`, and a warp's access is 128 adjacent bytes.


def chunked(rows: int, columns: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((pl.cdiv(rows, 8) * 8, pl.cdiv(columns, CHUNK) * CHUNK), jnp.float32)


def from_group(ref: Any, first: Index, left: Index = 0) -> tuple[Any, Index]:
    """Where the group of 8 rows that holds the first has column `left`, and which of them that row is."""
    if isinstance(left, int) and left:  # Pallas would refuse a known column that lies past the row's end.
        down, across = divmod(8 * left, ref.shape[1])
        return ref.at[pl.ds((first & -8) + down, 1), pl.ds(across, 1)], first & 7
    return ref.at[pl.ds(first & -8, 1), pl.ds(8 * left, 1)], first & 7


def _chunk_accesses(
    instruction: str, planar: bool, tile: list[str], base: Pointer, first: str, count: str, columns: Any
) -> Iterator[str]:
    """For no more than so many `columns`. See `from_group`."""
    size = 4 if planar else 16
    yield f"""{PLACE}
        .reg .b64 at; .reg .b32 piece; .reg .pred go;
        add.s32 piece, row, {first}; shr.u32 scratch, piece, 3; mad.lo.s32 piece, piece, 4, place;
        mad.lo.s32 piece, scratch, {8 * base.strides[0] // size - 32}, piece;
        mad.wide.u32 at, piece, {size}, {base};
        sub.s32 scratch, {count}, row;"""
    for half in range(2):
        yield f"setp.le.s32 go, scratch, {8 * half}; @go bra done;"
        for chunk, both in enumerate(itertools.batched(tile, 8)):
            offset, values = (
                8 * half * base.strides[0] + 512 * chunk,
                [both[i + 2 * half] for i in (0, 1, 4, 5)],
            )
            yield f"setp.le.s32 go, {columns}, {CHUNK * chunk}; @go bra next{half};"
            for i, x in enumerate(values if planar else [group(values)]):
                yield instruction.format(
                    kind="f32" if planar else "v4.f32", at=f"[at + {offset + 128 * i}]", x=x
                )
        yield f"next{half}:"
    yield "done:"


def _add_chunks(
    ref: Any, first: Index, count: Index, left: Index, tile: jax.Array, planar: bool = False
) -> None:
    def visit(top: Index, size: int) -> None:
        rows = lax.dynamic_slice_in_dim(tile, top, size)

        @pl.loop(0, jnp.minimum(tile.shape[1], ref.shape[1] - left) // CHUNK)
        def _(chunk: Index) -> None:
            values = lax.dynamic_slice_in_dim(rows, chunk * CHUNK, CHUNK, 1)
            with jax.named_scope(ATOMIC):
                ref[pl.ds(first + top, size), pl.ds(left + chunk * CHUNK, CHUNK)] += values

    _in_pieces(count, visit)


@twin(_add_chunks)
def add_chunks(
    ref: Any, first: Index, count: Index, left: Index, tile: jax.Array, planar: bool = False
) -> None:
    """Adds a tile to a chunked array from column `left`, atomically. Columns past the array's are dropped."""
    add = functools.partial(_chunk_accesses, "red.global.add.{kind} {at}, {x};", planar)
    columns = ref.shape[1] - left if ref.shape[1] % tile.shape[1] else tile.shape[1]
    asm(add, tile, *from_group(ref, first, left), count, columns)


@twin(lambda ref, first, count, planar: _store(ref, first, count, jnp.zeros((64, ref.shape[1]), jnp.float32)))
def zero_chunks(ref: Any, first: Index, count: Index, planar: bool) -> None:
    store = functools.partial(_chunk_accesses, "st.global.{kind} {at}, {x};", planar)
    asm(store, zeros(64, ref.shape[1]), *from_group(ref, first), count, ref.shape[1])


@twin(lambda ref, first, count, planar: _load(ref, first, count))
def load_chunks(ref: Any, first: Index, count: Index, planar: bool) -> jax.Array:
    """Rows from `count` on are 0."""
    load = functools.partial(_chunk_accesses, "ld.global.nc.{kind} {x}, {at};", planar)
    tile = zeros(64, ref.shape[1])
    return asm(load, *from_group(ref, first), count, ref.shape[1], updates=tile, read_only=True)
