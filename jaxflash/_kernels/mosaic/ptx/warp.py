"""Warp-level instructions: votes, shuffles, and scalars that differ between the threads of a warpgroup.

Mosaic holds a scalar in one register of every thread, and its arithmetic never minds if they differ. The
interpreter has one thread a warpgroup, so there such a scalar is a vector, or the warp has one lane.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import is_single
from jaxflash._base.indices import Index
from jaxflash._core.seqlens import broadcast_index, entry
from jaxflash._kernels.mosaic.ptx.dynamic_ref import Strided
from jaxflash._kernels.mosaic.ptx.inline import ATOMIC, HALVES, INT, Pointer, asm, like, twin

ELECT = ".reg .pred leader; elect.sync _|leader, 0xffffffff;"
# Named barriers, one for each warpgroup. 0 is the whole CTA's, and Mosaic keeps the next few for itself.
FIRST_VOTE, FIRST_TURN = 8, 12


@twin(lambda: (0, 1))
def lanes() -> tuple[Index, int]:
    """This thread's lane, and how many a warp has."""
    return asm(lambda lane: f"mov.b32 {lane}, %laneid;", returns=INT), 32


@twin(lambda: jnp.arange(32))
def own_lane() -> jax.Array:
    """This thread's lane, for work that needs all 32 in the interpreter too."""
    return lanes()[0]


@twin(jnp.min)
def least_of_lanes(x: jax.Array) -> jax.Array:
    """Of values that follow from `own_lane`."""
    return over_lanes("min", x)


@twin(lambda flag: (flag.astype(jnp.int32) << jnp.arange(32)).sum())
def ballot(flag: jax.Array) -> jax.Array:
    """A bit for each lane, of flags that follow from `own_lane`."""
    return asm("vote.sync.ballot.b32 {}, {}, 0xffffffff;".format, flag, returns=INT)


@twin(lambda: (0, 1))
def threads() -> tuple[Index, int]:
    """This thread's number, and how many there are, in a CTA of one warpgroup."""
    return asm(lambda thread: f"mov.b32 {thread}, %tid.x;", returns=INT), 128


@twin(lambda x: (jnp.zeros_like(x), x))
def running_sum(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum over the lanes before this one, and over all."""
    kind, scalar = "f32" if x.dtype == jnp.float32 else "s32", like((), x.dtype)

    def scan(total: str, x: str) -> Iterator[str]:
        yield f".reg .pred has; .reg .{kind} other; mov.b32 {total}, {x};"
        for distance in (1, 2, 4, 8, 16):
            yield f"shfl.sync.up.b32 other|has, {total}, {distance}, 0, 0xffffffff;"
            yield f"@has add.{kind} {total}, {total}, other;"

    through = asm(scan, x, returns=scalar)
    return through - x, asm(
        lambda y, x: f"shfl.sync.idx.b32 {y}, {x}, 31, 31, 0xffffffff;", through, returns=scalar
    )


@twin(lambda operation, x: x)
def over_lanes(operation: str, x: jax.Array) -> jax.Array:
    """The "add", "min", "max" or "or" of the lanes' int32 values."""
    kind = "b32" if operation == "or" else "s32"
    return asm(f"redux.sync.{operation}.{kind} {{}}, {{}}, 0xffffffff;".format, x, returns=INT)


@twin(lambda ref: ((ref[...] != 0).all().astype(jnp.int32), (ref[...] != 0).any().astype(jnp.int32)))
def range_of_flags(ref: Any) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest of 16 booleans, which lie on a 16-byte boundary of global memory."""
    text = """.reg .b32 w<4>, all, any; .reg .pred p; ld.global.nc.v4.b32 {{w0, w1, w2, w3}}, [{1}];
        lop3.b32 all, w0, w1, w2, 0x80; lop3.b32 all, all, w3, 0x01010101, 0x80;
        lop3.b32 any, w0, w1, w2, 0xfe; or.b32 any, any, w3;
        setp.ne.b32 p, any, 0; selp.b32 any, 2, 0, p;
        setp.eq.b32 p, all, 0x01010101; selp.b32 {0}, 3, any, p;"""
    both = asm(text.format, ref, returns=INT, read_only=True)
    return both & 1, both >> 1


def _store_record(ref: Any, values: tuple[Index, ...]) -> None:
    ref[...] = jnp.stack(values)


@twin(_store_record)
def store_record(ref: Any, values: tuple[Index, ...]) -> None:
    """Each thread stores four int32 values, in global memory."""
    asm(lambda at, *x: f"st.global.v4.b32 [{at}], {{{', '.join(x)}}};", ref, *values)


# Before sm_89 no instruction does this. Adding 2^20 times the value's power of two rounds it to 3 bits.
_TO_E4M3 = """.reg .b32 x, large, sign; .reg .pred nan;
    abs.f32 x, {1}; min.f32 x, x, 448.0; and.b32 large, x, 0x7f800000; max.s32 large, large, 0x3c800000;
    add.s32 large, large, 0x0a000000; add.rn.f32 x, x, large; sub.rn.f32 x, x, large;
    mul.rn.f32 x, x, 0f03800000; shr.u32 x, x, 20; setp.nan.f32 nan, {1}, {1}; selp.b32 x, 0x7f, x, nan;
    mov.b32 sign, {1}; shr.u32 sign, sign, 31; mad.lo.s32 x, sign, 128, x;"""


def _store_value(ref: Any, index: tuple[Index, ...], value: jax.Array, wanted: jax.Array) -> None:
    @pl.when(wanted)
    def _() -> None:
        ref[index] = value.astype(ref.dtype)


@twin(_store_value)
def store_value(ref: Any, index: tuple[Index, ...], value: jax.Array, wanted: jax.Array) -> None:
    """Each thread stores an int32, or rounds and stores an fp32 value, in global memory if it is `wanted`."""
    bits = 8 * ref.dtype.itemsize
    rounding = {
        8: _TO_E4M3,
        16: f".reg .b16 x; cvt.rn.{HALVES.get(ref.dtype.name)}.f32 x, {{1}};",
        32: ".reg .b32 x; mov.b32 x, {1};",
    }[bits]
    text = rounding + f"@{{2}} st.global.b{bits} [{{0}}], x;"
    asm(text.format, ref.at[*index[:-1], pl.ds(index[-1], 1)], value, wanted)


@twin(lambda ref, value: jnp.maximum((ref[...] <= value).sum() - 1, 0))
def last_at_most(ref: Any, value: Index) -> jax.Array:
    """The index of the last entry that does not exceed `value`, in an array that rises from 0.

    A warp looks at 32 entries at once, so 1,024 take two loads in a row.
    """

    def search(found: str, base: Pointer, size: Any, value: str) -> str:
        return f"""
            .reg .b32 lane, first, last, shift, index, x; .reg .b64 at; .reg .pred below;
            mov.b32 lane, %laneid; mov.b32 first, 0; sub.s32 last, {size}, 1;
            or.b32 x, last, 1; bfind.u32 shift, x; div.u32 shift, shift, 5; mul.lo.s32 shift, shift, 5;
            again: shl.b32 index, lane, shift; add.s32 index, index, first; setp.le.u32 below, index, last;
            min.u32 index, index, last; mad.wide.u32 at, index, {base.strides[0]}, {base};
            ld.global.nc.b32 x, [at]; setp.le.and.s32 below, x, {value}, below;
            vote.sync.ballot.b32 x, below, 0xffffffff; or.b32 x, x, 1; bfind.u32 x, x;
            shl.b32 x, x, shift; add.s32 first, first, x;
            sub.s32 shift, shift, 5; setp.ge.s32 below, shift, 0; @below bra.uni again;
            mov.b32 {found}, first;"""

    return asm(search, ref, ref.shape[0], value, returns=INT, read_only=True)


@twin(lambda ref, index, wanted: jnp.where(wanted, jnp.take(ref[...], index, mode="clip"), -1))
def look_up(ref: Any, index: jax.Array, wanted: jax.Array) -> jax.Array:
    """An int32 from global memory, or -1 unless it is `wanted`. The thread runs on until it uses that."""
    text = """.reg .b64 at; mad.wide.u32 at, {2}, {1.strides[0]}, {1};
        @{3} ld.global.nc.L2::128B.b32 {0}, [at];"""
    return asm(text.format, ref, index, wanted, updates=jnp.int32(-1), read_only=True)


@twin(lambda ref, count: None)
def prefetch_ends(ref: Any, count: int) -> None:
    """Draws the first and the last `count` entries of an int32 vector into the L2 cache."""
    text = """.reg .b32 i, other; .reg .b64 at; .reg .pred last; mov.b32 i, %laneid; setp.ge.s32 last, i, 16;
        and.b32 i, i, 15; mul.lo.s32 i, i, {2}; sub.s32 other, {1}, i; selp.b32 i, other, i, last;
        max.s32 i, i, 0; min.s32 i, i, {1}; mad.wide.u32 at, i, 4, {0}; prefetch.global.L2 [at];"""
    asm(text.format, ref, ref.shape[0] - 1, count // 16, read_only=True)


def _bits_at(ref: Any, *index: Index) -> jax.Array:
    values = ref[...][index]
    return values.view(jnp.int32) if values.dtype == jnp.float32 else values.astype(jnp.int32)


@twin(_bits_at)
def bits_at(ref: Any, *index: Index) -> jax.Array:
    """A boolean or a word from global memory, as an int32. The last index may follow from `own_lane`."""
    if isinstance(ref, Strided):  # Its outer strides may not fit 32 bits.
        ref, index = ref.at[index[:-1]], index[-1:]

    def load(result: str, base: Pointer, *index: Any) -> Iterator[str]:
        """Mosaic would find the address as if a boolean took one bit, but XLA gives it a byte."""
        yield f".reg .b64 at; mov.b64 at, {base};"
        yield from (f"mad.wide.u32 at, {i}, {n}, at;" for i, n in zip(index, base.strides, strict=True))
        yield f"ld.global.nc.{'u8' if ref.dtype.itemsize == 1 else 'b32'} {result}, [at];"

    return asm(load, ref, *index, returns=INT, read_only=True)


@twin(lambda ref, *index: jnp.broadcast_to(entry(ref[...], *index), (64,)))
def gather_column(ref: Any, *index: Index) -> jax.Array:
    """Reads fp32 values as `entry` does, where the last index is a column."""
    *leading, places = index

    def load(column: list[str], base: Pointer, places: list[str]) -> Iterator[str]:
        yield ".reg .b64 at<2>;"
        stride = 0 if is_single(ref.shape[-1]) else base.strides[0]
        for half, place in enumerate(places):
            yield f"mad.wide.u32 at{half}, {place}, {stride}, {base};"
        yield from (f"ld.global.nc.f32 {value}, [at{half}];" for half, value in enumerate(column))

    row = ref.at[broadcast_index(ref, *leading)]
    return asm(load, row, places, returns=like((64,), jnp.float32), read_only=True)


@twin(lambda tile, limit, warpgroup, anyway: ~jnp.all(tile <= limit) | anyway)
def any_above(tile: jax.Array, limit: float, warpgroup: Index, anyway: jax.Array) -> jax.Array:
    """Whether any entry exceeds `limit` or is NaN, or any thread says so `anyway`.

    All threads of the `warpgroup` agree, or if that is None, all of a warp.
    """

    def vote(result: str, values: list[str], anyway: str, *name: str) -> Iterator[str]:
        yield f".reg .pred above; mov.pred above, {anyway};"
        yield from (f"setp.gtu.or.f32 above, {value}, {limit:e}, above;" for value in values)
        yield from (f"bar.red.or.pred above, {x}, 128, above;" for x in name)
        yield f"vote.sync.any.pred {result}, above, 0xffffffff;"  # It also shows ptxas that no warp diverges.

    name = () if warpgroup is None else (FIRST_VOTE + warpgroup,)
    return asm(vote, tile, anyway, *name, returns=like((), jnp.bool_))


@twin(lambda x: x)
def uniform(x: Index) -> jax.Array:
    """The warp's first lane's `x`. ptxas then keeps it, and what follows from it, in uniform registers."""
    return asm(lambda y, x: f"shfl.sync.idx.b32 {y}, {x}, 0, 31, 0xffffffff;", x, returns=INT)


@twin(lambda: True)
def first_warp() -> jax.Array:
    """Whether this warp is the first of its warpgroup."""
    return uniform(asm(lambda thread: f"mov.b32 {thread}, %tid.x;", returns=INT) & 96) == 0


@twin(lambda count: (0, 1))
def last_warps(count: int) -> tuple[Index, int]:
    """This warp's number among the last `count` of its warpgroup, and how many those are."""
    return uniform(~threads()[0] >> 5 & 3), count


@jax.named_scope(ATOMIC)
def _claim(counter: Any, index: jax.Array, now: Any) -> jax.Array:
    taken = counter[0]
    counter[0] = taken + jnp.where(now, 1, 0).astype(jnp.int32)
    return jnp.where(now, taken, index)


@twin(_claim)
def claim(counter: Any, index: jax.Array, now: Any) -> jax.Array:
    """If `now`, replaces `index` with the counter's value and counts up.

    The warp runs on while the answer is on its way. Only its first lane gets it: see `uniform`.
    """
    return asm(
        lambda index, at, now: (
            f"""
        .reg .pred go; .reg .b32 lane;
        mov.b32 lane, %laneid;
        setp.eq.and.s32 go, lane, 0, {now};
        @go atom.relaxed.gpu.global.inc.u32 {index}, [{at}], 0x7fffffff;"""
        ),
        counter,
        now,
        updates=index,
    )
