"""The GPUs on which kernels are launched directly."""

import ctypes
import dataclasses
import functools

import torch


@dataclasses.dataclass(frozen=True, eq=False)
class Gpu:
    device: torch.device
    processors: int
    context: ctypes.c_void_p

    @staticmethod
    def open(device: torch.device) -> "Gpu":
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        _call("cuDeviceGet", ctypes.byref(handle), device.index)
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
        return Gpu(device, torch.cuda.get_device_properties(device).multi_processor_count, context)

    def enter(self) -> None:
        """Gives this thread PyTorch's context. A new thread has none, and Mosaic would abort."""
        _call("cuCtxSetCurrent", self.context)


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}.")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
