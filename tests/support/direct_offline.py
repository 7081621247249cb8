"""Takes torch_bridge's direct launch as far as it goes without a GPU: to the PTX of each kernel."""

import hashlib

import jax
import jax.numpy as jnp

from tests.support import offline
from torch_bridge._runtime.direct import launch_plan, layouts

PROCESSORS = 132


def step(kind, static, *tensors):
    return kind(static, layouts.layouts_of(layouts.keys_of(tensors)))


def kernels_of(step):
    return [bound.kernel for bound in launch_plan.record(step, PROCESSORS)[0]]


def compile_for_h100(kernel):
    """Has XLA compile the edited module, which it could not run. See `offline.compile_for_h100`."""
    code = kernel.lower()

    def call():
        config = {"module": code, "kernel_hash": hashlib.sha256(code).digest()}
        flags = dict.fromkeys(
            ("use_custom_barrier", "skip_device_barrier", "uses_xla_collective_metadata"), False
        )
        return jax.ffi.ffi_call("mosaic_gpu_v2", jax.ShapeDtypeStruct((1,), jnp.int32))(**config, **flags)

    return offline.compile_for_h100(lambda x: call() + x, jnp.int32(0))
