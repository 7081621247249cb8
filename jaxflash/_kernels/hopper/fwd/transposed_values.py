"""Transposes an fp8 V once, for a call in which many tiles would each transpose every block.

A CTA takes one block of keys of one head, and saves it as the forward's stage is to hold it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._base.indices import Index, ceil_divide, divide
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.pipeline import PRODUCER, WARPGROUP, Stages
from jaxflash._kernels.mosaic.launch import Launch

_BARRIERS = (1, PRODUCER), (1, WARPGROUP)  # The block has landed, and it has been transposed.


def transposed_stages(count: int, keys: int, v: Any, readers: int, writers: int) -> Stages:
    return Stages.of_matrices(count, pl.cdiv(v.shape[-1], 32) * 32, keys, v.dtype, readers, writers)


def transpose_values(v: jax.Array, keys: int) -> jax.Array:
    """`[batch * blocks * kv_heads, *stage]`, for blocks of so many `keys`. See `block_of`."""
    (batch, rows, heads, dim), control = v.shape, plgpu.SMEM((1, 32), jnp.int32)
    stages = Stages.of_matrices(1, keys, dim, v.dtype, 0), transposed_stages(1, keys, v, 0, 0)
    count = batch * (pl.cdiv(rows, keys) + 1) * heads
    scratch = [
        *(plgpu.SMEM(x.buffer.shape, x.dtype) for x in stages),
        control,
        ptx.barrier_scratch(_BARRIERS),
    ]
    blocks = jax.ShapeDtypeStruct((count, *stages[1].shape), v.dtype)
    return Launch("jaxflash_transpose_values", _transpose, v, blocks, grid=count, scratch=scratch).run()[1]


def block_of(place: ptx.Place, v: Any, keys: int) -> Index:
    """The block that holds a key. A tile that meets none asks for the sequence's end, and gets zeros."""
    (batch, key, head), (_, rows, heads, _) = place, v.shape
    spare = ceil_divide(rows, keys)
    return (batch * (spare + 1) + jnp.where(key < rows, divide(key, keys)[0], spare)) * heads + head


def _transpose(v: Any, _: Any, blocks: Any, raw: Any, ready: Any, control: Any, twins: Any) -> None:
    (_, rows, heads, _), (_, keys, columns), cta = v.shape, raw.shape, lax.axis_index("cta")
    block, head = divide(cta, heads)
    batch, block = divide(block, ceil_divide(rows, keys) + 1)
    landed, transposed = ptx.init_barriers(control, twins, _BARRIERS)
    target = ptx.Matrix(raw, 0, keys, columns)
    pl.when(ptx.first_warp())(lambda: ptx.fetch_rows(v, (batch, block * keys, head), None, target, landed))
    landed.wait(0)
    ptx.transpose(raw.at[0], ready.at[0], WARPGROUP)
    ptx.commit_writes()
    transposed.arrive()
    transposed.wait(0)
    pl.when(ptx.first_warp())(lambda: ptx.save_stage(ready.at[0], blocks.at[cta]))
