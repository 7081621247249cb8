"""Vectors that the tensor cores add to each row of a product, by one more step of the contraction.

Loading a vector into every thread's registers would take shared memory longer. So each value gets a row of 16
bytes, with three bf16 parts that sum to it, and wgmma multiplies those rows by ones. A warp lays them out.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._kernels.hopper.ptx.tma import read_vector
from jaxflash._kernels.mosaic.ptx.inline import Pointer, asm, group, like, twin

ADDEND_WORDS = 4  # A buffer is fp32 `[size, ADDEND_WORDS]`. The twins keep a value whole, in its first word.


def _load(source: Any, first: Index, count: Index, size: int, fill: float) -> list[jax.Array]:
    return jnp.split(read_vector(source, first, count, size, fill), size // 32)


@twin(_load)
def load_addend(source: Any, first: Index, count: Index, size: int, fill: float) -> list[jax.Array]:
    """What `fetch_vector` would copy, as a value for each lane and each run of 32."""

    def load(value: str, source: Pointer, count: str, top: int) -> str:
        return f"""
            .reg .b32 lane; .reg .b64 at; .reg .pred exists;
            mov.b32 lane, %laneid; mad.wide.u32 at, lane, 4, {source};
            add.s32 lane, lane, {top}; setp.lt.s32 exists, lane, {count};
            mov.b32 {value}, {np.float32(fill).view(np.uint32)};
            @exists ld.global.f32 {value}, [at + {4 * top}];"""

    start, scalar = source.at[*(0 for _ in source.shape[1:]), pl.ds(first, 1)], like((), jnp.float32)
    return [asm(load, start, count, top, returns=scalar, read_only=True) for top in range(0, size, 32)]


def _store(target: Any, values: list[jax.Array], divisor: Any) -> None:
    target[:, 0] = jnp.concatenate(values) / divisor


@twin(_store)
def store_addend(target: Any, values: list[jax.Array], divisor: Any) -> None:
    """Stores `values / divisor`, for wgmma after `commit_lanes`. The parts keep more bits than fp32 has."""

    def store(target: Pointer, top: int, value: str, divisor: str, inverse: str) -> str:
        return f"""
            .reg .b32 at, rest, high, middle, low; .reg .pred finite;
            mul.f32 high, {value}, {inverse}; cvt.rn.bf16x2.f32 high, high, 0.0;
            neg.f32 rest, high; fma.rn.f32 rest, rest, {divisor}, {value}; mul.f32 rest, rest, {inverse};
            testp.finite.f32 finite, rest; selp.b32 rest, rest, 0, finite;
            cvt.rn.bf16x2.f32 middle, rest, 0.0; sub.f32 rest, rest, middle; cvt.rn.bf16x2.f32 low, rest, 0.0;
            mov.b32 at, %laneid; mad.lo.s32 at, at, 16, {target};
            st.shared.v4.b32 [at + {16 * top}], {{high, middle, low, 0}};"""

    for run, value in enumerate(values):
        asm(store, target, 32 * run, value, jnp.float32(divisor), jnp.float32(1 / divisor))


@twin(lambda: None)
def commit_lanes() -> None:
    """`commit_writes` for a warp whose leader then arrives for all its lanes."""
    asm(lambda: "fence.proxy.async.shared::cta; bar.warp.sync 0xffffffff;")


def describe_addend(addend: Pointer) -> str:
    """Declares the factors of `add_addend`, before the matmul's fence.

    The descriptor has no swizzle, and 8 x 16 bytes from 8 rows to the next. It reads each row twice to fill
    a step, so the other factor is 0.5 throughout. Adding the address's top bit, which is 0, keeps ptxas from
    holding that factor across the loop, where it might overwrite it.
    """
    return f"""
        .reg .b64 addend; .reg .b32 addend_low, weights;
        bfe.u32 addend_low, {addend}, 4, 14; mov.b64 addend, {{addend_low, 8}};
        shr.u32 weights, {addend}, 31; add.s32 weights, weights, 0x3f003f00;"""


def add_addend(sums: list[str]) -> str:
    instruction = f"wgmma.mma_async.sync.aligned.m64n{2 * len(sums)}k16.f32.bf16.bf16"
    return f"{instruction} {group(sums)}, {group(['weights'] * 4)}, addend, 1, 1, 1, 0;"
