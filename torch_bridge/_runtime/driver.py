"""The bridge's calls to the CUDA driver, through NVIDIA's cuda-bindings."""

import contextlib
import ctypes
import dataclasses
import functools
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from jaxflash._kernels.devices import Target

_RELAXED = 2  # A `CUstreamCaptureMode`.


@functools.cache
def bindings() -> ModuleType:
    """Imported on first use, since a machine without a GPU need not have it."""
    return importlib.import_module("cuda.bindings.driver")


@functools.cache
def library() -> ctypes.CDLL:
    """For two functions that the bindings cannot serve: they neither align a TMA descriptor as the driver
    demands, nor take the mode that `cuThreadExchangeStreamCaptureMode` is to set."""
    return ctypes.CDLL("libcuda.so.1")


def call(name: str, *arguments: object) -> Any:
    """Returns the function's result, if it has one."""
    status, *results = getattr(bindings(), name)(*arguments)
    if status:
        raise error(name, status)
    return results[0] if results else None


def error(action: str, status: int) -> RuntimeError:
    """Describes a `CUresult` other than success."""
    cuda = bindings()
    texts = (describe(cuda.CUresult(status))[1] for describe in (cuda.cuGetErrorName, cuda.cuGetErrorString))
    words = b": ".join(x or b"unknown" for x in texts).decode()
    return RuntimeError(f"{action} failed with CUDA error {int(status)}, {words}.")


@contextlib.contextmanager
def context_kept() -> Iterator[None]:
    """Puts the thread's CUDA context back, such as a green one. XLA and `cudaSetDevice` both replace it."""
    status, context = bindings().cuCtxGetCurrent()
    try:
        yield
    finally:
        if not status and int(context):
            call("cuCtxSetCurrent", context)


@contextlib.contextmanager
def in_primary_context(device: torch.device) -> Iterator[None]:
    """For XLA, which works there. The default stream names another queue in each context, and nothing orders
    the two. So from any other context, such as a green one, the host waits on the way in and out."""
    with context_kept(), torch.cuda.device(device):
        primary = Gpu.open(device).primary_context
        if is_foreign := int(call("cuCtxGetCurrent")) not in (0, int(primary)):
            torch.cuda.current_stream().synchronize()
            call("cuCtxSetCurrent", primary)
        yield
        if is_foreign:
            torch.cuda.current_stream().synchronize()


@contextlib.contextmanager
def despite_capture() -> Iterator[None]:
    """Allows this thread the calls that the driver forbids while a CUDA graph is being captured."""
    exchange, mode = library().cuThreadExchangeStreamCaptureMode, ctypes.c_int(_RELAXED)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


@dataclasses.dataclass(frozen=True, eq=False)
class Gpu:
    """What the bridge needs to know of a GPU."""

    device: torch.device
    target: Target
    num_sms: int
    primary_context: Any

    @staticmethod
    @functools.cache
    def open(device: torch.device) -> "Gpu":
        context = call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", device.index))
        chip = torch.cuda.get_device_properties(device)
        target = Target("cuda", chip.name, f"{chip.major}.{chip.minor}")
        return Gpu(device, target, chip.multi_processor_count, context)

    def enter(self) -> None:
        """Gives this thread the primary context, unless it has one on this GPU, which may be a green one."""
        status, current = bindings().cuCtxGetDevice()
        if status or int(current) != self.device.index:
            call("cuCtxSetCurrent", self.primary_context)
