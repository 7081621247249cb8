"""Direct launch from `flash_attn` down to the driver, on CPU tensors. `bridge/test_driver.py` starts these.

JAX and its CUDA plugin are real. The driver is `stand_in_driver.c`, so no kernel runs.
"""

import collections
import ctypes
import struct
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch

from jaxflash._aot import compiler, workers
from jaxflash._base.private_jax import cuda_plugin
from tests.bridge.test_direct_offline import CALLS
from tests.support.direct_interpreter import forget_plans, launch_on_cpu_tensors
from torch_bridge import flash_attn
from torch_bridge._runtime import admission, driver
from torch_bridge._runtime.direct import calls, launch_plan, loading, steps
from torch_bridge._runtime.driver import Gpu

STREAM, PRIMARY, GREEN = 0x7F00_0000_5000, 0xC0, 0x61
Launch = collections.namedtuple("Launch", "ctas threads smem stream context overlaps")


def variable(name):
    return ctypes.c_int.in_dll(driver.library(), name)


def taken(table, counter, width):
    """The driver's records since the last call."""
    count = variable(counter)
    rows = (ctypes.c_uint64 * width * count.value).in_dll(driver.library(), table)
    count.value = 0
    return np.array(rows).tolist()


def launches():
    return [Launch(*row) for row in taken("launches", "launch_count", 6)]


def descriptors():
    """The sizes of the axes of each array that TMA is to read, by its address."""
    return {address: set(sizes) for address, *sizes in taken("descriptors", "descriptor_count", 6)}


def set_context(context):
    driver.call("cuCtxSetCurrent", context)


def current_context():
    return int(driver.call("cuCtxGetCurrent"))


@pytest.fixture(scope="module", autouse=True)
def gpu():
    with pytest.MonkeyPatch.context() as patch:
        properties = types.SimpleNamespace(multi_processor_count=132, name="H100", major=9, minor=0)
        patch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
        launch_on_cpu_tensors(patch, gpu := Gpu.open(torch.device("cuda", 0)), STREAM)
        yield gpu


@pytest.fixture(autouse=True)
def fresh_records():
    variable("launch_count").value = variable("descriptor_count").value = 0
    set_context(PRIMARY)


def forward(batch=2, rows=300):
    q, k, v = (torch.empty(batch, rows, 4, 64, dtype=torch.bfloat16) for _ in "qkv")
    return q, k, v, flash_attn(q, k, v, causal=True)


def test_this_installation_is_known():
    assert admission.objection() is None


def test_hard_cases_26_and_27_a_forward_compiles_loads_and_launches():
    q, k, v, _ = forward()
    *_, main = seen = launches()
    assert {(x.stream, x.context) for x in seen} == {(STREAM, PRIMARY)}
    assert not main.overlaps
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
    set_context(GREEN)
    forward()
    assert {x.context for x in launches()} == {current_context()} == {GREEN}


def test_a_context_that_a_library_replaces_is_put_back():
    set_context(GREEN)
    with pytest.raises(KeyError), driver.context_kept():
        set_context(PRIMARY)
        raise KeyError
    assert current_context() == GREEN


def test_a_descriptor_is_made_again_when_its_address_changes():
    q, k, v, _ = forward()
    descriptors()
    flash_attn(q, other := torch.empty_like(k), v, causal=True)
    assert {*descriptors()} == {other.data_ptr()}


def test_a_new_thread_gets_the_primary_context():
    with ThreadPoolExecutor(1) as thread:
        thread.submit(forward).result()
    assert {x.context for x in launches()} == {PRIMARY}


def test_a_kernel_is_loaded_without_disturbing_the_callers_context(monkeypatch):
    forward()
    forget_plans(monkeypatch)
    set_context(GREEN)
    loaded = variable("modules_loaded").value
    forward()
    assert variable("modules_loaded").value > loaded and current_context() == GREEN


def test_a_warm_cache_needs_no_worker(monkeypatch, caplog):
    forward()
    expected = launches()
    forget_plans(monkeypatch)
    monkeypatch.setattr(workers, "start", None)
    caplog.clear()
    forward()
    assert launches() == expected and not caplog.records


def test_the_trial_rejects_a_gpu_that_computes_nothing(gpu, monkeypatch):
    monkeypatch.setattr(Gpu, "open", lambda device: gpu)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: None)
    monkeypatch.setattr(
        launch_plan, "empty_strided_cuda", lambda shape, _, dtype: torch.zeros(shape, dtype=dtype)
    )
    with pytest.raises(RuntimeError, match=r"a trial kernel gave \[0.0, 0.0, 0.0, 0.0\]"):
        calls.tried(torch.device("cpu"))
    assert [x.ctas for x in launches()] == [4]


def by_mosaic(module, words):
    """Launches through the host function that Mosaic has compiled, by the convention of JAX 0.11."""
    plugin, pointer = ctypes.CDLL(cuda_plugin()._get_library_path()), ctypes.c_void_p
    plugin.MosaicGpuCompile.restype = ctypes.POINTER(pointer)
    compiled = plugin.MosaicGpuCompile(module, len(module))
    host = ctypes.cast(compiled[2], ctypes.POINTER(pointer))[1]
    launch = ctypes.CFUNCTYPE(ctypes.c_int, pointer, pointer, ctypes.c_char_p)(host)
    return lambda: launch(compiled[0], STREAM, struct.pack(f"{len(words)}q", *words))


def assert_launched_as_by_mosaic(gpu, bound):
    module = bound.kernel.lower()
    binary = compiler.build(types.SimpleNamespace(lower=lambda: module, capability=bound.kernel.capability))
    words = [0x7E00_0000_0000 + (i << 36) for i in range(len(bound.buffers))] + [*map(int, bound.integers)]
    sizes, at = [8] * len(binary.parameters), binary.descriptors_at
    sizes[at:at] = [128 * len(binary.descriptors)] * bool(binary.descriptors)

    def received(launch):
        (ctypes.c_int * 256).in_dll(driver.library(), "parameter_bytes")[: len(sizes) + 1] = [*sizes, 0]
        assert not launch()
        image = bytes((ctypes.c_char * (1 << 20)).in_dll(driver.library(), "last_image"))
        return launches(), image, bytes((ctypes.c_char * sum(sizes)).in_dll(driver.library(), "parameters"))

    arrays = len(bound.buffers)
    ready = loading.Prepared(loading.Function(gpu, binary), int(bound.ctas), arrays, words[arrays:])
    for shift in (4096, 0):  # Nothing may be left of the first addresses.
        ready.point_to([address + shift for address in words[:arrays]], STREAM + shift)
    ours = received(lambda: driver.call("cuLaunchKernelEx", *ready.arguments))
    assert ours == received(by_mosaic(module, words)) and len(ours[0]) == 1
    return binary


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="calls the plugin as JAX 0.11 does")
def test_the_driver_gets_the_bytes_that_mosaic_would_give_it(gpu):
    (*_, bound), *_ = steps.record(CALLS["dense"](3, 200, 333)[0], gpu)
    assert len(assert_launched_as_by_mosaic(gpu, bound).descriptors) >= 3
    (bound, *_), *_ = steps.record(CALLS["paged"](3, 200, 333)[0], gpu)
    assert assert_launched_as_by_mosaic(gpu, bound).overlaps
