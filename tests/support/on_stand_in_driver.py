"""Direct launch from `flash_attn` down to the driver, on CPU tensors. `bridge/test_driver.py` starts these.

JAX and its CUDA plugin are real. The driver is `stand_in_driver.c`, so no kernel runs.
"""

import collections
import ctypes
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from torch_bridge import flash_attn
from torch_bridge._runtime import admission, driver, transport
from torch_bridge._runtime.direct import launch_plan
from torch_bridge._runtime.driver import Gpu

STREAM, PRIMARY, GREEN = 0x7F00_0000_5000, 0xC0, 0x61
Launch = collections.namedtuple("Launch", "ctas threads smem stream context")


def variable(name):
    return ctypes.c_int.in_dll(driver.library(), name)


def taken(table, counter, width):
    """The driver's records since the last call."""
    count = variable(counter)
    rows = (ctypes.c_uint64 * width * count.value).in_dll(driver.library(), table)
    count.value = 0
    return np.array(rows).tolist()


def launches():
    return [Launch(*row) for row in taken("launches", "launch_count", 5)]


def descriptors():
    """The sizes of the axes of each array that TMA is to read, by its address."""
    return {address: set(sizes) for address, *sizes in taken("descriptors", "descriptor_count", 6)}


@pytest.fixture(scope="module", autouse=True)
def cpu_tensors_are_launched_on():
    with pytest.MonkeyPatch.context() as patch:
        properties = types.SimpleNamespace(multi_processor_count=132)
        patch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        gpu = Gpu.open(torch.device("cuda", 0))
        patch.setattr(transport, "direct_gpu", lambda device: gpu)
        patch.setattr(launch_plan, "current_device", lambda: 0)
        patch.setattr(launch_plan, "current_stream", lambda index: STREAM)
        patch.setattr(
            launch_plan,
            "empty_strided_cuda",
            lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2]),
        )
        yield


@pytest.fixture(autouse=True)
def fresh_records():
    variable("launch_count").value = variable("descriptor_count").value = 0
    driver.call("cuCtxSetCurrent", ctypes.c_void_p(PRIMARY))


def forward(batch=2, rows=300):
    q, k, v = (torch.empty(batch, rows, 4, 64, dtype=torch.bfloat16) for _ in "qkv")
    return q, k, v, flash_attn(q, k, v, causal=True)


def test_this_installation_is_known():
    assert admission.objection() is None


def test_hard_cases_26_and_27_a_forward_compiles_loads_and_launches():
    q, k, v, _ = forward()
    *_, main = seen = launches()
    assert {(x.stream, x.context) for x in seen} == {(STREAM, PRIMARY)}
    assert 0 < main.ctas <= 132 and main.threads in (256, 384, 512) and 48 * 1024 < main.smem <= 232448
    sizes = descriptors()
    assert all({2, 300, 4} <= sizes[x.data_ptr()] for x in (q, k, v))


def test_other_sizes_reach_the_same_kernel():
    forward()
    loaded = variable("modules_loaded").value
    q, *_ = forward(3, 290)
    assert variable("modules_loaded").value == loaded > 0
    assert {3, 290} <= descriptors()[q.data_ptr()]


def test_hard_case_28_a_refused_launch_raises_and_the_next_one_runs():
    variable("refusal").value = 701
    with pytest.raises(RuntimeError, match=r"kernel jaxflash_\w+ .* 701, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        forward()
    assert not launches()
    forward()
    assert launches()


def test_hard_case_36_the_callers_context_serves_and_stays():
    driver.call("cuCtxSetCurrent", ctypes.c_void_p(GREEN))
    forward()
    driver.call("cuCtxGetCurrent", ctypes.byref(current := ctypes.c_void_p()))
    assert {x.context for x in launches()} == {current.value} == {GREEN}


def test_a_context_that_a_library_replaces_is_put_back():
    driver.call("cuCtxSetCurrent", ctypes.c_void_p(GREEN))
    with pytest.raises(KeyError), driver.context_kept():
        driver.call("cuCtxSetCurrent", ctypes.c_void_p(PRIMARY))
        raise KeyError
    driver.call("cuCtxGetCurrent", ctypes.byref(current := ctypes.c_void_p()))
    assert current.value == GREEN


def test_a_new_thread_gets_the_primary_context():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(forward).result()
    assert {x.context for x in launches()} == {PRIMARY}
