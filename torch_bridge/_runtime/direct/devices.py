"""The GPUs on which kernels are launched directly."""

import ctypes
import dataclasses

import torch

from torch_bridge._runtime import driver


@dataclasses.dataclass(frozen=True, eq=False)
class Gpu:
    device: torch.device
    num_sms: int
    primary_context: ctypes.c_void_p

    @staticmethod
    def open(device: torch.device) -> "Gpu":
        handle, context = ctypes.c_int(), ctypes.c_void_p()
        driver.call("cuDeviceGet", ctypes.byref(handle), device.index)
        driver.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
        return Gpu(device, torch.cuda.get_device_properties(device).multi_processor_count, context)

    def enter(self) -> None:
        """Gives this thread the primary context, unless it has one on this GPU, which may be a green one.

        A new thread has none, and Mosaic would abort.
        """
        current = (ctypes.c_int * 1)()
        if driver.library().cuCtxGetDevice(current) or current[0] != self.device.index:
            driver.call("cuCtxSetCurrent", self.primary_context)
