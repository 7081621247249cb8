"""Takes torch_bridge's direct launch as far as it goes without a GPU: to the PTX of each kernel."""

import dataclasses

import torch

from jaxflash._aot import compiler
from torch_bridge._runtime.direct import layouts, steps

PROCESSORS = 132


def step(kind, static, *tensors):
    return kind(static, layouts.layouts_of(layouts.keys_of(tensors)))


def general(step):
    memory = sum(isinstance(x, layouts.Layout) for x in step.given)
    return dataclasses.replace(step, limits=layouts.Layout(memory, (2,), (1,), torch.int32))


def kernels_of(step):
    return [bound.kernel for bound in steps.record(step, PROCESSORS)[0]]


def compile_for_h100(kernel):
    """See `offline.compile_for_h100`."""
    compiler.through_xla(kernel.lower())
