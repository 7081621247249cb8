"""From a `Kernel` to its `Binary`, in a process of `workers`.

XLA compiles the kernel's module for an H100 that is not there, while Mosaic prints the host function.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import IO, Any

import jax
import jax.numpy as jnp
from jax.experimental import topologies

from jaxflash._aot import executable, host_function
from jaxflash._aot.binary import Binary
from jaxflash._aot.kernel import Kernel

DEVICE = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    gpu_device_info {
        cuda_compute_capability { major: 9 minor: 0 }
        core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
        threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
        shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
        registers_per_core_limit: 65536 registers_per_block_limit: 65536
        block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
        memory_bandwidth: 3350000000000 l2_cache_size: 52428800 device_memory_size: 85000000000
    }"""


def build(kernel: Kernel) -> Binary:
    os.environ["MOSAIC_GPU_DUMP_HOST_LLVM"] = "1"
    module = kernel.lower()
    with _captured_output() as output:
        compiled = through_xla(module)
        ctypes.CDLL(None).fflush(None)
        output.seek(0)
        printed = output.read()
    return host_function.read(printed, executable.cubin_in(compiled.runtime_executable().serialize()))


def through_xla(module: bytes) -> Any:
    """Has XLA compile a module that it could not run. A new hash keeps it from recalling an earlier one."""
    flags = dict.fromkeys(
        ("use_custom_barrier", "skip_device_barrier", "uses_xla_collective_metadata"), False
    )
    call = jax.ffi.ffi_call("mosaic_gpu_v2", jax.ShapeDtypeStruct((1,), jnp.int32))
    program = functools.partial(call, module=module, kernel_hash=os.urandom(32), **flags)
    there = jax.NamedSharding(jax.sharding.Mesh([absent_device(DEVICE)], "gpu"), jax.P())
    return jax.jit(program, out_shardings=there).lower().compile()


@functools.cache
def absent_device(description: str) -> jax.Device:
    jax.devices()  # Loads the CUDA plugin.
    return topologies.get_topology_desc("gpu", "cuda", target_config=description, topology="1x1x1").devices[0]


@contextlib.contextmanager
def _captured_output() -> Iterator[IO[str]]:
    """A file in memory, to which this process's standard output goes meanwhile."""
    with open(os.memfd_create("output"), "w+") as file, open(os.dup(1), "w") as before:
        os.dup2(file.fileno(), 1)
        try:
            yield file
        finally:
            os.dup2(before.fileno(), 1)
