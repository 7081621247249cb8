"""What is known of the device that a call is compiled for."""

import contextlib
import re
from typing import Any, NamedTuple

import jax
from jax.extend.backend import get_default_device

HOPPER_KINDS = re.compile(r"\b(H100|H200|H800|H20|GH200)\b")
USUAL_SMS = 132  # An H100's, for a GPU that does not tell.


class Target(NamedTuple):
    """What a call is compiled for. A program may be exported for a GPU of unknown `kind`."""

    platform: str  # As JAX's lowering names it: "cpu", "cuda", ...
    kind: str | None = None
    capability: str | None = None

    @property
    def is_hopper(self) -> bool:
        return self.capability == "9.0" or bool(HOPPER_KINDS.search(self.kind or ""))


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


def as_default(device: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes a GPU the default device, if that is of another kind. Pallas too lowers for the default."""
    if device is None or device.platform == "cpu" or device.device_kind == get_default_device().device_kind:
        return contextlib.nullcontext()
    return jax.default_device(device)


def num_sms(platform: str | None = None) -> int:
    """How many SMs the current device has. A CPU runs one program at a time, and counts as 1."""
    if current_target(platform).platform == "cpu":
        return 1
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    return getattr(abstract, "num_cores", None) or getattr(get_default_device(), "core_count", USUAL_SMS)
