"""The few calls that the bridge makes to the CUDA driver."""

import contextlib
import ctypes
import dataclasses
import functools
from collections.abc import Iterator

import torch


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        raise error(name, status)


def error(action: str, status: int) -> RuntimeError:
    """Describes a `CUresult` other than success."""
    name, meaning = ctypes.c_char_p(), ctypes.c_char_p()
    library().cuGetErrorName(status, ctypes.byref(name))
    library().cuGetErrorString(status, ctypes.byref(meaning))
    words = b": ".join(x.value or b"unknown" for x in (name, meaning)).decode()
    return RuntimeError(f"{action} failed with CUDA error {status}, {words}.")


@contextlib.contextmanager
def context_kept() -> Iterator[None]:
    """Puts the thread's CUDA context back, such as a green one. XLA and `cudaSetDevice` both replace it."""
    context = ctypes.c_void_p()
    library().cuCtxGetCurrent(ctypes.byref(context))
    try:
        yield
    finally:
        if context:
            call("cuCtxSetCurrent", context)


@dataclasses.dataclass(frozen=True, eq=False)
class Gpu:
    """A GPU on which kernels are launched directly."""

    device: torch.device
    num_sms: int
    primary_context: ctypes.c_void_p

    @staticmethod
    def open(device: torch.device) -> "Gpu":
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        call("cuDeviceGet", ctypes.byref(handle), device.index)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
        return Gpu(device, torch.cuda.get_device_properties(device).multi_processor_count, context)

    def enter(self) -> None:
        """Gives this thread the primary context, unless it has one on this GPU, which may be a green one.

        A new thread has none, and Mosaic would abort.
        """
        current = (ctypes.c_int * 1)()
        if library().cuCtxGetDevice(current) or current[0] != self.device.index:
            call("cuCtxSetCurrent", self.primary_context)
