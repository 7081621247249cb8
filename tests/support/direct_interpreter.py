"""Direct launch on CPU tensors, with the Mosaic interpreter in place of the compiler and the driver.

Plans, addresses and arguments are the real ones. A kernel gets a copy of each array, and its integers as
traced scalars. Kernels are told that a cache has `FAR` rows, and get those that its storage holds.
"""

import contextlib
import ctypes
import functools
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxflash._aot.kernel import ArrayArgument
from jaxflash._core.seqlens import FAR
from jaxflash._kernels.devices import Target
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.launch import ThroughXla
from tests.support.mosaic_interpreter import checked_interpreter
from torch_bridge._runtime import checked_calls, driver, transport
from torch_bridge._runtime.direct import kernel_cache, launch_plan, shortcuts
from torch_bridge._runtime.formulas import Formulas, cached


class Job:
    """A kernel compiles at once when a call waits for it, and never in the background."""

    def __init__(self, kernel):
        self.kernel, self.binary, self.failure, self.urgency = kernel, None, None, None

    def request(self, urgency):
        self.urgency = min(urgency, urgency if self.urgency is None else self.urgency)

    def wait(self):
        self.binary = self.kernel
        return self.kernel


class Prepared:
    """A kernel stands for its own function."""

    def __init__(self, kernel, ctas, arrays, integers):
        self.kernel, self.ctas, self.integers = kernel, ctas, integers

    def point_to(self, addresses, stream):
        self.arguments = self.kernel, self.ctas, [*addresses, *self.integers]


@contextlib.contextmanager
def pretended_gpu(run, num_sms=132, capability="9.0"):
    """Sends every call by direct launch, with empty caches. `run(kernel, ctas, words)` gets each launch."""
    gpu = types.new_class("Gpu")()
    gpu.device, gpu.num_sms, gpu.enter = torch.device("cuda", 0), num_sms, lambda: None
    gpu.target = Target("cuda", None, capability)
    bindings = types.SimpleNamespace(cuLaunchKernelEx=lambda *given: (run(*given),))
    with pytest.MonkeyPatch.context() as patch:
        forget_plans(patch)
        patch.setattr(kernel_cache, "Job", Job)
        patch.setattr(kernel_cache, "Function", lambda gpu, kernel: kernel)
        patch.setattr(launch_plan, "Prepared", Prepared)
        patch.setattr(driver, "bindings", lambda: bindings)
        launch_on_cpu_tensors(patch, gpu)
        yield gpu


def forget_plans(patch):
    """As in a new process."""
    for name in ("_jobs", "_functions", "_groups"):
        patch.setattr(kernel_cache, name, {})
    patch.setattr(checked_calls, "remembered", {})
    for module in (launch_plan, shortcuts):
        patch.setattr(module, "_formulas", Formulas())
    patch.setattr(launch_plan, "_plan_for", cached(launch_plan._plan_for.__wrapped__))


def keep_to_general_kernels(patch):
    """As if no call's own kernels ever finished."""
    request = kernel_cache.Kernels.request
    forget_plans(patch)
    patch.delenv("JAXFLASH_COMPILE_AHEAD", raising=False)
    patch.setattr(kernel_cache.Kernels, "are_compiled", False)
    patch.setattr(kernel_cache.Kernels, "request", lambda self, urgency: urgency or request(self, urgency))


def launch_on_cpu_tensors(patch, gpu, stream=0):
    def empty(shape, strides, dtype):
        return torch.empty_strided(shape, strides, dtype=dtype)

    patch.setattr(transport, "direct_gpu", lambda device: gpu)
    patch.setattr(launch_plan, "current_device", lambda: 0)
    patch.setattr(launch_plan, "current_stream", lambda index: stream)
    patch.setattr(launch_plan, "empty_strided_cuda", empty)
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    patch.setattr(torch.Tensor, "is_cpu", property(lambda _: False))  # Or checks would read integers.


@contextlib.contextmanager
def interpreted_gpu(capability="9.0"):
    storages, call = [], launch_plan.LaunchPlan.__call__

    def noting_storages(plan, tensors):
        storages[:] = [
            range(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in map(torch.Tensor.untyped_storage, tensors)
        ]
        return call(plan, tensors)

    with (
        checked_interpreter(),
        pretended_gpu(functools.partial(interpret, storages), 1, capability),
        mock.patch.object(launch_plan.LaunchPlan, "__call__", noting_storages),
    ):
        yield


def interpret(storages, kernel, ctas, words):
    launch = kernel.launch
    arrays = [x for x in kernel.leaves if isinstance(x, ArrayArgument)]
    integers = np.array([*words[len(arrays) :], 0], np.int64)
    views = {x: _view(x, int(address), integers, storages) for x, address in zip(arrays, words, strict=False)}

    def body(_, refs, __, *scratch):
        seen, numbers, reals = dict(zip(arrays, refs[0], strict=True)), *refs[1:]

        def bind(x):
            if isinstance(x, ptx.Argument):
                return (reals if x.is_real else numbers)[x.number]
            return seen[x] if isinstance(x, ArrayArgument) else x

        launch.body(*jax.tree.map(bind, (launch.operands, launch.updates, launch.writes)), *scratch)

    numbers = integers.astype(np.int32)
    given = jax.tree.map(jnp.array, ([*views.values()], numbers, numbers.view(np.float32)))
    grid = None if launch.grid is None else int(ctas)
    standing = launch._replace(body=body, operands=(), updates=given, writes=(), grid=grid)
    results = dict(zip(arrays, ThroughXla().run(standing)[0][0], strict=True))
    for x in jax.tree.leaves((launch.updates, launch.writes)):
        if isinstance(x, ArrayArgument):
            views[x][...] = results[x]


def _view(array, address, integers, storages):
    shape, strides = integers[array.first :][: 2 * len(array.shape)].reshape(2, -1)
    strides = strides * array.dtype.itemsize
    if len(shape) == 4 and shape[1] == FAR:
        room = next(x.stop for x in storages if address in x) - address - array.dtype.itemsize
        shape = np.array([1, (room - (shape[2:] - 1) @ strides[2:]) // strides[1] + 1, *shape[2:]])
    size = int(np.maximum(shape - 1, 0) @ strides) + array.dtype.itemsize
    return np.ndarray(shape, array.dtype, (ctypes.c_char * size).from_address(address), strides=strides)
