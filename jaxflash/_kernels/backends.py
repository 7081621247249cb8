"""The choice of a kernel set, from a call and the device that it is compiled for."""

import dataclasses
import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from jaxflash._core.spec import Backend, Extras, Spec
from jaxflash._kernels.devices import Target, mosaic_obstacle


class FallbackWarning(UserWarning):
    """A call runs on slower kernels than the best that its GPU has."""


class Choice(NamedTuple):
    backend: Backend
    fallback: str | None = None  # Why the call does not get the best kernel set of its device.


class KernelSet(NamedTuple):
    """A package beside this module, and the devices on which it runs. `needs` says those in words."""

    name: Backend
    runs_on: Callable[[Target], bool]
    needs: str


KERNEL_SETS = (  # Best first.
    KernelSet("hopper", lambda target: target.is_hopper, "a Hopper GPU such as an H100"),
    KernelSet("ampere", lambda target: target.has_mma, "an NVIDIA GPU of compute capability 8.0 or above"),
    KernelSet("portable", lambda target: target.platform == "cpu" or target.has_mma, "such a GPU, or a CPU"),
)


def kernel_set(backend: str) -> ModuleType:
    """Imported on first use, since Pallas and Mosaic take seconds to load."""
    return importlib.import_module(f"jaxflash._kernels.{backend}")


def is_interpreted(spec: Spec) -> bool:
    """Whether the call goes to the Mosaic interpreter, which stands in for a GPU in tests."""
    return spec.backend in ("hopper", "ampere") and kernel_set("mosaic.ptx").is_interpreted()


def choose(target: Target, spec: Spec, q: Any, k: Any, v: Any, extras: Extras) -> Choice:
    """The fastest kernel set that serves a call, whose operands are shaped as the kernels take them.

    Raises:
        ValueError: if none does, or if `spec.backend` names one that does not.
    """
    if target.platform not in ("cpu", "cuda"):
        raise ValueError(f"jaxflash runs on NVIDIA GPUs and on CPUs, but this call is for {target.platform}.")
    if target.platform == "cuda" and spec.deterministic and spec.learned_arrays:
        raise ValueError(
            "deterministic=True cannot serve the gradient of an array that score_mod closes over, since a "
            "GPU sums that atomically. Pass the array as bias or alibi_slopes, or through "
            "jax.lax.stop_gradient."
        )
    if target.platform == "cuda" and not target.has_mma:
        raise ValueError(
            f"jaxflash needs a GPU of compute capability 8.0 or above, but the {target.kind} has "
            f"{target.capability}."
        )
    fallback = None
    for name, runs_on, needs in KERNEL_SETS:
        if name != spec.backend and not (spec.backend is None and runs_on(target)):
            continue
        reason = kernel_set(name).unsupported(spec, q, k, v, extras, target)
        # By name, a set may also be exported for a GPU of unknown kind, or be interpreted.
        if reason is None and not (runs_on(target) or target == Target("cuda") or is_interpreted(spec)):
            reason = f"it needs {needs}, and the device is {target.kind or 'a CPU'}"
        if reason is None:
            return Choice(name, fallback)
        fallback = reason
    raise ValueError(f"backend={spec.backend!r} cannot serve this call: {fallback}. Use backend=None.")


def choose_for_xla(target: Target, spec: Spec, q: Any, k: Any, v: Any, extras: Extras) -> Choice:
    """`choose`, for kernels that this process compiles itself."""
    choice = choose(target, spec, q, k, v, extras)
    if choice.backend == "portable" or (obstacle := mosaic_obstacle(target)) is None:
        return choice
    if spec.backend is not None or kernel_set("portable").missing_lowering():
        raise ValueError(
            f"The {choice.backend} kernels cannot serve the {target.kind}: {obstacle}. Give each kind of GPU "
            "a process of its own, through CUDA_VISIBLE_DEVICES."
        )
    return Choice(
        choose(target, dataclasses.replace(spec, backend="portable"), q, k, v, extras).backend, obstacle
    )


def announced(choice: Choice, q: Any) -> Backend:
    """The backend, after a warning if a faster one exists. For float32 none is faster than `ampere`."""
    if choice.fallback is not None and (choice.backend, q.dtype) != ("ampere", "float32"):
        warn_once(*choice)
    return choice.backend


@functools.cache
def warn_once(backend: Backend, reason: str) -> None:
    warnings.warn(
        f"jaxflash is using its slower {backend} kernels: {reason}. "
        f"Pass backend={backend!r} to accept that without a warning.",
        FallbackWarning,
        stacklevel=2,
    )
