"""Has the CUDA plugin compile a module, and wraps its host function so that a refused launch raises.

`MosaicGpuCompile` returns three pointers: the `CUfunction`, a launcher, and a record whose second word is
the module's host function. What that function does depends on the release:

| JAX | The host function |
|---|---|
| 0.11 | takes `(CUfunction, stream, arguments)`, launches, and returns the `CUresult` |
| 0.12 | takes `(spec, arguments)`, and hands the grid and the parameters to `mosaic_gpu_build_kernel_spec` |

The launcher of 0.12 only logs a refusal. So there the module gets its own definition of that last function,
which launches at once and keeps the `CUresult`.
"""

import ctypes
import functools
from collections.abc import Callable

import jax

from jaxflash._base import private_jax
from torch_bridge._runtime import driver
from torch_bridge._runtime.direct import mosaic_abi

type Entry = Callable[[int, bytes], None]  # Takes the stream, and the addresses followed by the integers.

_POINTER = ctypes.c_void_p


class _Call(ctypes.Structure):
    """Stands in the place of the spec. Up to `attribute_count` it is a `CUlaunchConfig`."""

    _fields_ = (
        ("grid_block_and_smem", ctypes.c_uint32 * 7),
        ("stream", _POINTER),
        ("attributes", _POINTER),
        ("attribute_count", ctypes.c_uint32),
        ("function", _POINTER),
        ("cuLaunchKernelEx", _POINTER),
        ("status", ctypes.c_int),
    )


# Mosaic will declare this function too. To MLIR the leading \01 makes ours another name, and LLVM drops it.
_LAUNCH_AT_ONCE = r"""
!Call = !llvm.struct<(array<7 x i32>, ptr, ptr, i32, ptr, ptr, i32)>
llvm.func @"\01mosaic_gpu_build_kernel_spec"(
    %call: !llvm.ptr, %grid_x: i32, %grid_y: i32, %grid_z: i32, %cluster_x: i32, %cluster_y: i32,
    %cluster_z: i32, %block_x: i32, %block_y: i32, %block_z: i32, %smem: i32, %uses_pdl: i32, %count: i32,
    %parameters: !llvm.ptr, %sizes: !llvm.ptr) {
  %0 = llvm.load %call : !llvm.ptr -> !Call
  %1 = llvm.insertvalue %grid_x, %0[0, 0] : !Call
  %2 = llvm.insertvalue %grid_y, %1[0, 1] : !Call
  %3 = llvm.insertvalue %grid_z, %2[0, 2] : !Call
  %4 = llvm.insertvalue %block_x, %3[0, 3] : !Call
  %5 = llvm.insertvalue %block_y, %4[0, 4] : !Call
  %6 = llvm.insertvalue %block_z, %5[0, 5] : !Call
  %filled = llvm.insertvalue %smem, %6[0, 6] : !Call
  llvm.store %filled, %call : !Call, !llvm.ptr
  %function = llvm.extractvalue %filled[4] : !Call
  %launch = llvm.extractvalue %filled[5] : !Call
  %no_extras = llvm.mlir.zero : !llvm.ptr
  %status = llvm.call %launch(%call, %function, %parameters, %no_extras)
      : !llvm.ptr, (!llvm.ptr, !llvm.ptr, !llvm.ptr, !llvm.ptr) -> i32
  %done = llvm.insertvalue %status, %filled[6] : !Call
  llvm.store %done, %call : !Call, !llvm.ptr
  llvm.return
}
"""


def load(name: str, code: bytes) -> Entry:
    """Compiles a module for the current CUDA context. Other threads run meanwhile."""
    builds_spec = jax.__version_info__ >= (0, 12)
    code = mosaic_abi.with_function(code, _LAUNCH_AT_ONCE) if builds_spec else code
    compiled = _plugin().MosaicGpuCompile(code, len(code))
    if not compiled:
        raise RuntimeError(
            f"Mosaic could not compile or load the kernel {name}. The GPU's memory may be full."
        )
    function, host = compiled[0], ctypes.cast(compiled[2], ctypes.POINTER(_POINTER))[1]
    launch = (_launcher_0_12 if builds_spec else _launcher_0_11)(function, host)

    def entry(stream: int, arguments: bytes) -> None:
        if status := launch(stream, arguments):
            raise driver.error(f"The launch of the kernel {name}", status)

    return entry


def _launcher_0_11(function: int, host: int) -> Callable[[int, bytes], int]:
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER, _POINTER, ctypes.c_char_p)
    return functools.partial(prototype(host), function)


def _launcher_0_12(function: int, host: int) -> Callable[[int, bytes], int]:
    run = ctypes.CFUNCTYPE(None, ctypes.POINTER(_Call), ctypes.c_char_p)(host)
    blank = _Call(
        function=function, cuLaunchKernelEx=ctypes.cast(driver.library().cuLaunchKernelEx, _POINTER)
    )

    def launch(stream: int, arguments: bytes) -> int:
        call = _Call.from_buffer_copy(blank)  # Threads may launch one kernel at once.
        call.stream = stream
        run(call, arguments)
        return call.status

    return launch


@functools.cache
def _plugin() -> ctypes.CDLL:
    library = ctypes.CDLL(private_jax.cuda_plugin_library())
    library.MosaicGpuCompile.argtypes = [ctypes.c_char_p, ctypes.c_int]
    library.MosaicGpuCompile.restype = ctypes.POINTER(_POINTER)
    return library
