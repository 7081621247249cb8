"""A small kernel with all that direct launch asks of JAX: sizes and strides, in loads and in the grid."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._base.dynamic_size import Real
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.launch import Launch, launcher

WIDTH = 32
ADDEND = 0.5


def run(source: Any) -> Any:
    """From `[1, rows, 1, WIDTH]` to each row's first value plus `rows + ADDEND`. A row past the end is 0."""
    count = source.shape[1] + 1
    result = jax.ShapeDtypeStruct((count,), jnp.float32)
    by_tma = [plgpu.SMEM((8, WIDTH), jnp.float32), plgpu.Barrier()] * launcher.get().target.is_hopper
    return Launch("jaxflash_trial", _add, (source, Real(ADDEND)), result, grid=count, scratch=by_tma).run()[1]


def _add(operands: Any, _: Any, result: Any, *by_tma: Any) -> None:
    (source, addend), row = operands, jnp.int32(lax.axis_index("cta"))
    if by_tma:
        buffer, barrier = by_tma
        plgpu.copy_gmem_to_smem(source.ref.at[0, pl.ds(row, 8), 0], buffer, barrier)
        plgpu.barrier_wait(barrier)
        value = buffer[0, 0]
    else:
        value = jnp.where(row < source.shape[1], source[0, jnp.minimum(row, source.shape[1] - 1), 0, 0], 0.0)
    ptx.store_value(result, (row,), value + source.shape[1] + addend, row >= 0)
