"""The private names of JAX. Each is looked up when it is used, so that a rename cannot break an import."""

import contextlib
import importlib
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir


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


def tiles_of(sharding: Any, ndim: int, devices: int) -> np.ndarray:
    """`[devices, ndim]`: the shard of an array that each device holds, counted along each axis.

    `devices_indices_map` would tell, but not within a `shard_map`, whose manual axes a sharding leaves out.
    """
    tiling = sharding._to_xla_hlo_sharding(ndim)
    if not tiling.is_tiled():
        return np.zeros((devices, ndim), int)
    places = np.argsort(tiling.tile_assignment_devices())
    return np.transpose(np.unravel_index(places, tiling.tile_assignment_dimensions()))[:, :ndim]


def rename_partitioning(ctx: Any, result: Any, name: str) -> None:
    """Names the `custom_partitioning` that was lowered to `result`, if it can. JAX names it by an address.

    Calls of one name share their callbacks, so the name must tell all that those depend on.
    """
    callbacks, attributes = find("custom_partitioning", "_sharding_callbacks"), result.owner.attributes
    address = attributes["backend_config"].value.encode() if "backend_config" in attributes else None
    if address in (callbacks or ()):
        ctx.module_context.add_keepalive(callbacks.setdefault(name.encode(), callbacks[address]))
        attributes["backend_config"] = ir.StringAttr.get(name)


# Only direct launch uses the rest, and only on the releases that `torch_bridge._runtime.admission` knows.


def cuda_plugin() -> Any:
    """The module of JAX's CUDA plugin, or None."""
    for cuda in (13, 12):
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(f"jax_plugins.xla_cuda{cuda}")
    return None
