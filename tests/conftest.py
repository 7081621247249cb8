"""Runs each test that takes `backend` on every kernel set.

With a GPU they run for real. Without one, `portable` is interpreted, and `hopper` and `ampere` run in the
Mosaic interpreter. That is slow, so it takes only the cases marked `interpret`, and those count as `slow`.
`make test` interprets each Mosaic kernel through `kernels/sets/test_interpreted.py`.
"""

import contextlib
import fnmatch
import gc
import itertools
import os
import sys

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the GPU.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # For the tests of sharding.
os.environ.setdefault("PJRT_NPROC", "8")  # The Mosaic interpreter hangs unless each of its threads has one.
os.environ.setdefault("JAXFLASH_COMPILE_AHEAD", "0")  # Few tests call twice.
os.environ.setdefault("JAXFLASH_CACHE_DIR", os.path.join(os.path.dirname(__file__), "..", "build", "kernels"))
if os.environ.get("JAX_PLATFORMS") == "cpu":  # XLA's older emitter compiles in less than half the time.
    _OLDER_EMITTER = "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
    os.environ.setdefault("XLA_FLAGS", _OLDER_EMITTER)

import jax
import pytest

from jaxflash._kernels.devices import current_target

# On a CPU nearly all the time goes into compiling. The examples run in processes of their own, optimised.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
gc.set_threshold(200_000)  # Tracing makes millions of objects, and few cycles.

HAS_GPU = current_target().platform == "cuda"
MOSAIC = "hopper", "ampere"
MARKERS = {
    "gpu": "needs an NVIDIA GPU",
    "hopper": "needs a Hopper GPU",
    "interpret": "small enough for `hopper` and `ampere` in the Mosaic interpreter when there is no GPU",
    "slow": "`make test-integration` runs it, in place of `make test`. So is all of tests/integration",
    "gpu_too": "`make test-gpu` has it too, since it reaches other code there or is too costly to interpret",
    "exhaustive": "compiles many variants. `make test-gpu` keeps those marked `interpret` or `gpu_too`",
    "gigabytes": "takes tens of gigabytes of GPU memory, which its process never gives back",
    "promotes": "its own arithmetic, or a private function's, breaks JAX's strict rules on promotion",
    "leaks": "it keeps tracers itself, or in the traceback of an error that is raised within `grad`",
    "newest": "also runs on the newest stack, in `make test-newest`",
}
# These files lean on what a neighbour changes between releases. Their tests count as `newest`, unless `slow`.
NEIGHBOURS = (
    "*/tests/aot/test_*",
    "*/tests/bridge/test_*",
    "*/adapters/test_sdpa*",
    "*/adapters/test_flex_*",
    "*/adapters/test_transformers*",
    "*/test_flax.py",
    "*/test_main.py",
)


def pytest_addoption(parser):
    parser.addoption("--gpu-suite", action="store_true", help="run only what a machine without a GPU cannot")
    parser.addoption("--checking-modes", action="store_true", help="with JAX's checks on leaks and promotion")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("gpu_suite") and not HAS_GPU:
        raise pytest.UsageError("--gpu-suite needs an NVIDIA GPU, and JAX sees none.")
    if HAS_GPU:  # Each core has a process of the tests already.
        from jaxflash._aot import workers

        workers._MOST_WORKERS, workers._IDLE_SECONDS = 2, 300


@pytest.hookimpl(tryfirst=True)  # Before `-m` and xdist read the markers.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if not has_marker(item, "slow") and any(fnmatch.fnmatch(item.path, x) for x in NEIGHBOURS):
            item.add_marker("newest")
        interpreted = parameter(item, "backend") in MOSAIC and not HAS_GPU
        if interpreted or item.path.parent.name == "integration":
            item.add_marker("slow")
        if has_marker(item, "gigabytes"):
            item.add_marker(pytest.mark.xdist_group("gigabytes"))
        if any(x.args == ("torch",) for x in item.iter_markers("xdist_group")):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))  # One worker for each file.

    def is_wanted(item):
        if config.getoption("gpu_suite"):
            return in_gpu_suite(item)
        return HAS_GPU or not too_large_to_interpret(item)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


def parameter(item, name):
    return item.callspec.params.get(name) if hasattr(item, "callspec") else None


def has_marker(item, *names):
    return any(map(item.get_closest_marker, names))


def too_large_to_interpret(item):
    return parameter(item, "backend") in MOSAIC and not has_marker(item, "interpret", "gpu")


def in_gpu_suite(item):
    """The Mosaic kernels, direct launch, what needs a GPU, and the portable kernels' own tests."""
    if parameter(item, "backend") == "portable":  # They are no default on a GPU.
        return False
    if has_marker(item, "exhaustive"):
        return has_marker(item, "interpret", "gpu_too")
    if parameter(item, "backend") in MOSAIC or parameter(item, "transport") == "direct":
        return True
    return has_marker(item, "gpu", "hopper", "gpu_too", "interpret")


def pytest_report_header():
    mosaic = "for real" if HAS_GPU else "interpreted, on the cases marked `interpret` only"
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}; the Mosaic kernels run {mosaic}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("hopper") and not current_target().is_hopper:
        pytest.skip("needs a Hopper GPU")


_finished = itertools.count(1)


def pytest_runtest_teardown():
    if next(_finished) % 250 == 0:  # Each compiled program holds memory maps, of which Linux allows 65,530.
        jax.clear_caches()
        gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()  # Workers share the GPU.


@pytest.fixture(autouse=True)
def checking_modes(request):
    with contextlib.ExitStack() as modes:
        if request.config.getoption("checking_modes") and not has_marker(request.node, "leaks"):
            modes.enter_context(jax.checking_leaks())
            if not has_marker(request.node, "promotes"):
                modes.enter_context(jax.numpy_dtype_promotion("strict"))
                modes.enter_context(jax.numpy_rank_promotion("raise"))
        yield


@pytest.fixture(params=["direct", "dlpack"] if HAS_GPU else ["dlpack"])
def transport(request, monkeypatch):
    """How torch_bridge reaches the kernels."""
    monkeypatch.setattr("torch_bridge._runtime.checked_calls.remembered", {})
    if request.param == "dlpack":
        for name in ("direct_gpu", "untried_gpu"):
            monkeypatch.setattr(f"torch_bridge._runtime.transport.{name}", lambda device: None)
    return request.param


@pytest.fixture
def integers_on_the_device(monkeypatch):
    """Without a GPU, sends integer tensors down the path that does not read them on the host."""
    if jax.default_backend() != "gpu":
        monkeypatch.setattr("torch.Tensor.is_cpu", False)


@pytest.fixture
def clean_kernels(capfd, monkeypatch):
    """Gives the Mosaic kernels that the test has compiled so far, and asserts that each compiled cleanly."""
    from tests.support import offline

    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    return lambda: offline.clean_kernels(capfd)


@pytest.fixture(params=["portable", *MOSAIC])
def backend(request):
    """The name of a kernel set, ready to run on this machine."""
    if request.param == "hopper" and HAS_GPU and not current_target().is_hopper:
        pytest.skip("needs a Hopper GPU, or JAX_PLATFORMS=cpu for the interpreter")
    if request.param == "portable" or HAS_GPU:
        yield request.param
    else:
        from tests.support.mosaic_interpreter import checked_interpreter

        with checked_interpreter():
            yield request.param
