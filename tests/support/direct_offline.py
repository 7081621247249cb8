"""Takes torch_bridge's direct launch as far as it goes without a GPU: to the PTX of each kernel."""

import dataclasses

import torch

from jaxflash._aot import compiler
from jaxflash._kernels.devices import Target
from torch_bridge._runtime.direct import layouts, steps
from torch_bridge._runtime.driver import Gpu


def absent_gpu(capability):
    return Gpu(torch.device("cuda", 0), Target("cuda", None, capability), 132, None)


H100 = absent_gpu("9.0")


def step(kind, static, *tensors):
    return kind(static, layouts.layouts_of(layouts.keys_of(tensors)))


def general(step):
    memory = sum(isinstance(x, layouts.Layout) for x in step.given)
    return dataclasses.replace(step, limits=layouts.Layout(memory, (2,), (1,), torch.int32))


def kernels_of(step, gpu=H100):
    return [bound.kernel for bound in steps.record(step, gpu)[0]]


def compile_for_h100(kernel):
    """See `offline.compile_for_h100`."""
    compiler.through_xla(kernel.lower(), kernel.capability)
