"""The choice of a kernel set, from a call and the device that it is compiled for."""

import functools
import importlib
import warnings
from typing import Any, NamedTuple

from jaxflash._core.spec import Backend, Extras, Spec
from jaxflash._kernels.devices import Target


class FallbackWarning(UserWarning):
    """A call on a Hopper GPU runs on the slower `portable` kernels."""


class Choice(NamedTuple):
    backend: Backend
    fallback: str | None = None  # Why a Hopper GPU does not get the `hopper` kernels.


def kernel_set(backend: Backend) -> Any:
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

    def objection() -> str | None:
        return kernel_set("hopper").unsupported(spec, q, k, v, extras)

    if target.platform not in ("cpu", "cuda"):
        raise ValueError(f"jaxflash runs on NVIDIA GPUs and on CPUs, but this call is for {target.platform}.")
    if target.platform == "cuda" and spec.deterministic and spec.learned_arrays:
        raise ValueError(
            "deterministic=True cannot serve the gradient of an array that score_mod closes over, since a "
            "GPU sums that atomically. Pass the array as bias or alibi_slopes, or through "
            "jax.lax.stop_gradient."
        )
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
