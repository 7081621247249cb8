"""A small kernel that uses all that direct launch asks of JAX: sizes and strides, in TMA and in the grid."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._base.dynamic_size import Size
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.mosaic.launch import Launch
from torch_bridge._runtime.direct import launch_plan

WIDTH = 32


class Trial(launch_plan.Step):
    """Adds the number of rows to each one's first value, and to that of the row past the end, which is 0."""

    def launch(self, *sizes: int) -> Sequence[Any]:
        rows = Size(self.given[0].shape[0])
        result = jax.ShapeDtypeStruct((rows + 1,), jnp.float32)
        scratch = plgpu.SMEM((8, WIDTH), jnp.float32), plgpu.Barrier()
        return Launch(
            "jaxflash_trial", _add, self.given[0].rows(1, rows), result, grid=rows + 1, scratch=scratch
        ).run()[1:]


def _add(source: Any, _: Any, result: Any, buffer: Any, barrier: Any) -> None:
    row = jnp.int32(lax.axis_index("cta"))
    plgpu.copy_gmem_to_smem(source.ref.at[0, pl.ds(row, 8), 0], buffer, barrier)
    plgpu.barrier_wait(barrier)
    ptx.store_value(result, (row,), buffer[0, 0] + source.shape[1], row >= 0)
