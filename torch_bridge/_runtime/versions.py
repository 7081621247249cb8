"""The releases of JAX whose private interfaces direct launch knows. Any other might crash the process."""

import contextlib
import importlib.metadata

import jax
import jaxlib

from jaxflash._base.private_jax import cuda_plugin

KNOWN = "0.11.2", "0.12.0", "0.12.0.1", "0.12.1"


def objection() -> str | None:
    """Why direct launch must not call into the installed JAX, if it must not."""
    if (plugin := cuda_plugin()) is None:
        return "JAX's CUDA plugin is not installed"
    package = f"jax-{plugin.__name__.rpartition('_')[2]}-pjrt"
    found = {"jax": jax.__version__, "jaxlib": jaxlib.__version__, package: "of no release"}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found[package] = importlib.metadata.version(package)
    if len(set(found.values())) == 1 and jax.__version__ in KNOWN:
        return None
    installed = ", ".join(f"{name} {version}" for name, version in found.items())
    return f"it knows JAX {', '.join(KNOWN)}, and this installation has {installed}"
