"""From a `Kernel` to its `Binary`, in a process of `workers`.

XLA compiles the kernel's module for a GPU that is not there, while Mosaic prints the host function.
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
from jaxflash._kernels.devices import Target


def describe(capability: str) -> str:
    """A chip, as XLA takes it. Only its compute capability and its shared memory reach a kernel."""
    (major, minor), shared = capability.split("."), 1024 * Target("cuda", None, capability).shared_kilobytes
    features = "feature_extension: ACCELERATED_FEATURES" * (int(major) >= 9)
    return f"""
        platform_name: "CUDA"
        device_description_str: "NVIDIA sm_{major}{minor}"
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} {features} }}
            core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            shared_memory_per_block: 49152 shared_memory_per_block_optin: {shared}
            shared_memory_per_core: {shared + 1024}
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            memory_bandwidth: 3350000000000 l2_cache_size: 52428800 device_memory_size: 85000000000
        }}"""


def build(kernel: Kernel) -> Binary:
    os.environ["MOSAIC_GPU_DUMP_HOST_LLVM"] = "1"
    module = kernel.lower()
    with _captured_output() as output:
        compiled = through_xla(module, kernel.capability)
        ctypes.CDLL(None).fflush(None)
        output.seek(0)
        printed = output.read()
    return host_function.read(printed, executable.cubin_in(compiled.runtime_executable().serialize()))


def through_xla(module: bytes, capability: str) -> Any:
    """Has XLA compile a module that it could not run. A new hash keeps it from recalling an earlier one.

    A process serves one compute capability: Mosaic assembles all later modules for the first one's.
    """
    flags = dict.fromkeys(
        ("use_custom_barrier", "skip_device_barrier", "uses_xla_collective_metadata"), False
    )
    call = jax.ffi.ffi_call("mosaic_gpu_v2", jax.ShapeDtypeStruct((1,), jnp.int32))
    program = functools.partial(call, module=module, kernel_hash=os.urandom(32), **flags)
    there = jax.NamedSharding(jax.sharding.Mesh([absent_device(capability)], "gpu"), jax.P())
    return jax.jit(program, out_shardings=there).lower().compile()


@functools.cache
def absent_device(capability: str) -> jax.Device:
    jax.devices()  # Loads the CUDA plugin.
    description = describe(capability)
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
