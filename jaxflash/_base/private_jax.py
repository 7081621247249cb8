"""The private names of JAX. Each is looked up when it is used, so that a rename cannot break an import."""

import contextlib
import functools
import importlib
import threading
import types
from collections.abc import Iterator
from typing import Any

import jax


def find(module: str, name: str) -> Any:
    """`jax._src.<module>.<name>`, or None if this JAX lacks it. The caller needs a route without it."""
    try:
        return getattr(importlib.import_module(f"jax._src.{module}"), name, None)
    except ImportError:
        return None


def tracks_variation() -> bool:
    """Whether `shard_map`'s `check_vma` is on."""
    if (option := find("config", "_check_vma")) is not None:
        return option.value
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return bool(axes and jax.typeof(jax.lax.axis_index(axes[0])).manual_axis_type.varying)


def without_check_vma() -> contextlib.AbstractContextManager[Any]:
    """Turns `check_vma` off. Where that cannot be done, the user's `shard_map` needs `check_vma=False`."""
    option = find("config", "_check_vma")
    return contextlib.nullcontext() if option is None else option(False)


# Only direct launch uses the rest, and only on the releases that `torch_bridge._runtime.admission` knows.


def cuda_plugin() -> Any:
    """The module of JAX's CUDA plugin, or None."""
    for cuda in (13, 12):
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(f"jax_plugins.xla_cuda{cuda}")
    return None


def cuda_plugin_library() -> str:
    """Registers the plugin, which opens no GPU, and returns the path of its shared library."""
    find("xla_bridge", "_discover_and_register_pjrt_plugins")()
    return cuda_plugin()._get_library_path()


def serialize_mosaic(module: Any) -> Any:
    return _mosaic_core()._run_serde_pass(module, serialize=True)


@contextlib.contextmanager
def mosaic_without_devices() -> Iterator[None]:
    """Lets this thread lower Mosaic kernels for Hopper, which Mosaic assumes on a CPU, and open no GPU.

    Mosaic calls `jax.local_devices()`, which would open them all, and has no setting against that. So its
    name `jax` is replaced meanwhile, by one that answers every other thread as JAX does.
    """
    core, thread, (cpu, *_) = _mosaic_core(), threading.get_ident(), _own_client().devices()

    def local_devices() -> list[Any]:
        return [cpu] if threading.get_ident() == thread else jax.local_devices()

    before, core.jax = core.jax, types.SimpleNamespace(**vars(jax) | {"local_devices": local_devices})
    try:
        with jax.default_device(cpu):
            yield
    finally:
        core.jax = before


def _mosaic_core() -> Any:
    return importlib.import_module("jax.experimental.mosaic.gpu.core")


@functools.cache
def _own_client() -> Any:
    return find("lib", "xla_client").make_cpu_client()
