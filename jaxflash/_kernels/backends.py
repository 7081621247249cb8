"""The choice of a kernel set, from a call and the device that it is compiled for."""

import functools
import importlib
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from jaxflash._core.spec import Backend, Extras, Spec
from jaxflash._kernels.devices import Target


class FallbackWarning(UserWarning):
    """A call on a Hopper GPU runs on the slower `portable` kernels."""


class Choice(NamedTuple):
    backend: Backend
    fallback: str | None = None  # Why the call does not get the best kernel set of its device.


class KernelSet(NamedTuple):
    """A package beside this module, and the devices on which it is a default. `needs` says those in words."""

    name: Backend
    runs_on: Callable[[Target], bool]
    needs: str


KERNEL_SETS = (  # Best first.
    KernelSet("hopper", lambda target: target.is_hopper, "a Hopper GPU such as an H100"),
    KernelSet("portable", lambda target: True, "an NVIDIA GPU or a CPU"),
)


def kernel_set(backend: Backend) -> ModuleType:
    """Imported on first use, since Pallas and Mosaic take seconds to load."""
    return importlib.import_module(f"jaxflash._kernels.{backend}")


def hopper_is_interpreted(spec: Spec) -> bool:
    """Whether the call goes to the Mosaic interpreter, which stands in for a Hopper GPU in tests."""
    return spec.backend == "hopper" and kernel_set("hopper").is_interpreted()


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
    objections: dict[Backend, str] = {}
    for name, runs_on, needs in KERNEL_SETS:
        if name != spec.backend and not (spec.backend is None and runs_on(target)):
            continue
        reason = kernel_set(name).unsupported(spec, q, k, v, extras, target)
        # By name, a set may also be exported for a GPU of unknown kind, or be interpreted.
        if reason is None and not (
            runs_on(target) or target == Target("cuda") or hopper_is_interpreted(spec)
        ):
            reason = f"it needs {needs}, and the device is {target.kind or 'a CPU'}"
        if reason is None:
            return Choice(name, next(iter(objections.values()), None))
        objections[name] = reason
    name, reason = objections.popitem()
    if name != KERNEL_SETS[-1].name:
        raise ValueError(
            f"backend={name!r} cannot serve this call: {reason}. Use backend=None or 'portable'."
        )
    nor = "".join(f" Nor can the {other} kernels: {why}." for other, why in objections.items())
    raise ValueError(f"The {name} kernels cannot serve this call: {reason}.{nor}")


@functools.cache
def warn_once(reason: str) -> None:
    warnings.warn(
        f"jaxflash is using its slower portable kernels on a Hopper GPU: {reason}. "
        "Pass backend='portable' to accept that without a warning.",
        FallbackWarning,
        stacklevel=2,
    )
