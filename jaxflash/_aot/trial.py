"""A small kernel that uses all that direct launch asks of JAX: sizes and strides, in TMA and in the grid."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._base.dynamic_size import Real
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.launch import Launch

WIDTH = 32
ADDEND = 0.5


def run(source: Any) -> Any:
    """From `[1, rows, 1, WIDTH]` to each row's first value plus `rows + ADDEND`. A row past the end is 0."""
    count = source.shape[1] + 1
    result = jax.ShapeDtypeStruct((count,), jnp.float32)
    scratch = plgpu.SMEM((8, WIDTH), jnp.float32), plgpu.Barrier()
    return Launch("jaxflash_trial", _add, (source, Real(ADDEND)), result, grid=count, scratch=scratch).run()[
        1
    ]


def _add(operands: Any, _: Any, result: Any, buffer: Any, barrier: Any) -> None:
    (source, addend), row = operands, jnp.int32(lax.axis_index("cta"))
    plgpu.copy_gmem_to_smem(source.ref.at[0, pl.ds(row, 8), 0], buffer, barrier)
    plgpu.barrier_wait(barrier)
    ptx.store_value(result, (row,), buffer[0, 0] + source.shape[1] + addend, row >= 0)
