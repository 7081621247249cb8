"""Runs each test that takes `backend` on both kernel sets.

With a GPU they run for real. Without one, `portable` is interpreted, and `hopper` runs in the Mosaic
interpreter. That is slow, so it takes only the cases that are marked `interpret`.
"""

import gc
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share the GPU.
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")  # For the tests of sharding.
os.environ.setdefault("PJRT_NPROC", "8")  # The Mosaic interpreter hangs unless each of its threads has one.
os.environ.setdefault("JAXFLASH_COMPILE_AHEAD", "0")  # Few tests call twice.

import jax
import pytest

from jaxflash.devices import current_target

# On a CPU nearly all the time goes into compiling. The examples run in processes of their own, optimised.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
gc.set_threshold(200_000)  # Tracing makes millions of objects, and few cycles.

MARKERS = {
    "gpu": "needs an NVIDIA GPU",
    "hopper": "needs a Hopper GPU",
    "interpret": "small enough to run on `hopper` in the Mosaic interpreter when there is no Hopper GPU",
    "slow": "without a GPU it runs only under --slow. If it takes `backend`, that holds for `hopper` alone",
    "ragged": "has lengths that end within a tile, which makes it worth running under compute-sanitizer",
}


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run the tests marked `slow` without a GPU too")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")


def pytest_collection_modifyitems(config, items):
    """Without a Hopper GPU, leaves out the `hopper` cases that are too large to interpret, and slow tests."""

    def too_slow(item):
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if item.get_closest_marker("slow") and backend != "portable" and not config.getoption("slow"):
            return True
        return backend == "hopper" and not any(map(item.get_closest_marker, ("interpret", "gpu")))

    if not current_target().is_hopper:
        config.hook.pytest_deselected(items=[item for item in items if too_slow(item)])
        items[:] = [item for item in items if not too_slow(item)]


def pytest_report_header():
    hopper = "for real" if current_target().is_hopper else "interpreted, on the cases marked `interpret` only"
    return f"jax {jax.__version__} on {jax.devices()[0].device_kind}; the hopper kernels run {hopper}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and current_target().platform != "cuda":
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("hopper") and not current_target().is_hopper:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(params=["direct", "dlpack"] if current_target().is_hopper else ["dlpack"])
def transport(request, monkeypatch):
    """How torch_bridge reaches the kernels."""
    monkeypatch.setattr("torch_bridge.verdicts.remembered", {})
    if request.param == "dlpack":
        monkeypatch.setattr("torch_bridge.transport.direct_gpu", lambda device: None)
    return request.param


@pytest.fixture
def integers_on_the_device(monkeypatch):
    """Without a GPU, sends integer tensors down the path that does not read them on the host."""
    if jax.default_backend() != "gpu":
        monkeypatch.setattr("torch.Tensor.is_cpu", False)


@pytest.fixture
def clean_kernels(capfd, monkeypatch):
    """Gives the Mosaic kernels that the test has compiled so far, and asserts that each compiled cleanly."""
    from tests import offline

    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    return lambda: offline.clean_kernels(capfd)


@pytest.fixture(params=["portable", "hopper"])
def backend(request):
    """The name of a kernel set, ready to run on this machine."""
    target = current_target()
    if request.param == "portable" or target.is_hopper:
        yield request.param
    elif target.platform == "cpu":
        from tests.hopper_interpreter import checked_interpreter

        with checked_interpreter():
            yield request.param
    else:
        pytest.skip("needs a Hopper GPU, or JAX_PLATFORMS=cpu for the interpreter")
