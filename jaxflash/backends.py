"""The choice of a kernel set, from a call and the device that it is compiled for."""

import functools
import importlib
import re
import warnings
from typing import Any, NamedTuple

import jax
from jax.extend.backend import get_default_device

from jaxflash.spec import Backend, Extras, Spec

HOPPER_KINDS = re.compile(r"\b(H100|H200|H800|H20|GH200)\b")
USUAL_PROCESSORS = 132  # An H100's, for a GPU that does not tell.


class FallbackWarning(UserWarning):
    """A call on a Hopper GPU runs on the slower `portable` kernels."""


class Target(NamedTuple):
    """What a call is compiled for. A program may be exported for a GPU of unknown `kind`."""

    platform: str  # As JAX's lowering names it: "cpu", "cuda", ...
    kind: str | None = None
    capability: str | None = None

    @property
    def is_hopper(self) -> bool:
        return self.capability == "9.0" or bool(HOPPER_KINDS.search(self.kind or ""))


class Choice(NamedTuple):
    backend: Backend
    fallback: str | None = None  # Why a Hopper GPU does not get the `hopper` kernels.


def kernel_set(backend: Backend) -> Any:
    """Imported on first use, since Pallas and Mosaic take seconds to load."""
    return importlib.import_module(f"jaxflash.kernels.{backend}")


def target_of(device: Any) -> Target:
    """Describes a device, real or abstract."""
    if device.platform not in ("gpu", "cuda"):
        return Target(device.platform)
    capability = getattr(device, "compute_capability", None)
    return Target("rocm" if str(capability).startswith("gfx") else "cuda", device.device_kind, capability)


def current_target(platform: str | None = None) -> Target:
    """The current mesh's device, else the default device, provided that it is of `platform`."""
    for device in (
        jax.sharding.get_abstract_mesh().abstract_device,
        get_default_device(),
        *jax.devices()[:1],
    ):
        if device is not None and platform in (None, (target := target_of(device)).platform):
            return target
    assert platform is not None
    return Target(platform)


def processors(platform: str | None = None) -> int:
    """How many multiprocessors the current device has. A CPU runs one program at a time, and counts as 1."""
    if current_target(platform).platform == "cpu":
        return 1
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    return getattr(abstract, "num_cores", None) or getattr(
        get_default_device(), "core_count", USUAL_PROCESSORS
    )


def hopper_is_interpreted(spec: Spec) -> bool:
    """Whether the call goes to the Mosaic interpreter, which stands in for a Hopper GPU in tests."""
    return spec.backend == "hopper" and kernel_set("hopper").is_interpreted()


def choose(target: Target, spec: Spec, q: Any, k: Any, v: Any, extras: Extras) -> Choice:
    """The fastest kernel set that serves a call, whose operands are shaped as the kernels take them.

    Raises:
        ValueError: if none does, or if `spec.backend` names one that does not.
    """

    def objection() -> str | None:
        return kernel_set("hopper").unsupported(spec, q, k, v, extras)

    if target.platform not in ("cpu", "cuda"):
        raise ValueError(f"jaxflash runs on NVIDIA GPUs and on CPUs, but this call is for {target.platform}.")
    if spec.backend == "hopper":
        reason = objection()
        unknown_gpu = target == Target("cuda")
        if reason is None and not (target.is_hopper or unknown_gpu or hopper_is_interpreted(spec)):
            reason = f"it needs a Hopper GPU such as an H100, and the device is {target.kind or 'a CPU'}"
        if reason is not None:
            raise ValueError(
                f"backend='hopper' cannot serve this call: {reason}. Use backend=None or 'portable'."
            )
        return Choice("hopper")

    fallback = None
    if spec.backend is None and target.is_hopper and (fallback := objection()) is None:
        return Choice("hopper")
    if target.platform == "cuda" and (reason := kernel_set("portable").missing_lowering()):
        nor = "" if fallback is None else f" Nor can the hopper kernels: {fallback}."
        raise ValueError(f"The portable kernels cannot serve this call: {reason}.{nor}")
    return Choice("portable", fallback)


@functools.cache
def warn_once(reason: str) -> None:
    warnings.warn(
        f"jaxflash is using its slower portable kernels on a Hopper GPU: {reason}. "
        "Pass backend='portable' to accept that without a warning.",
        FallbackWarning,
        stacklevel=2,
    )
