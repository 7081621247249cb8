"""The private names of JAX. Each is looked up when it is used, so that a rename cannot break an import."""

import contextlib
import importlib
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
