"""What is known of the device that a call is compiled for."""

import contextlib
import dataclasses
import re
from typing import Any, NamedTuple

import jax
from jax.extend.backend import get_default_device

HOPPER_KINDS = re.compile(r"\b(H100|H200|H800|H20|GH200)\b")
# A CTA's shared memory in KB, by the compute capability or its major part. Other chips have 99.
SHARED_KILOBYTES = {"8.0": 163, "8.7": 163, "9": 227, "10": 227, "11": 227}
SMALLEST_CHIP = "8.6"  # What is lowered for it runs on any.
USUAL_SMS = 132  # An H100's, for a GPU that does not tell.


class Target(NamedTuple):
    """What a call is compiled for. A program may be exported for a GPU of unknown `kind`."""

    platform: str  # As JAX's lowering names it: "cpu", "cuda", ...
    kind: str | None = None
    capability: str | None = None

    @property
    def is_hopper(self) -> bool:
        return self.capability == "9.0" or bool(HOPPER_KINDS.search(self.kind or ""))

    @property
    def has_mma(self) -> bool:
        """Whether it is a GPU from Ampere on. One that does not tell is taken to be."""
        return self.platform == "cuda" and (
            self.capability is None or int(self.capability.split(".")[0]) >= 8
        )

    @property
    def ctas_per_sm(self) -> int:
        """How many its default split-KV kernel runs at once, for which a plan has to cut the keys."""
        return 2 if self.has_mma and not self.is_hopper else 1

    @property
    def shared_kilobytes(self) -> int:
        capability = "9.0" if self.is_hopper else self.capability or ""
        return SHARED_KILOBYTES.get(capability) or SHARED_KILOBYTES.get(capability.split(".")[0], 99)


def target_of(device: Any) -> Target:
    """Describes a device, real or abstract."""
    if device.platform not in ("gpu", "cuda"):
        return Target(device.platform)
    capability = getattr(device, "compute_capability", None)
    return Target("rocm" if str(capability).startswith("gfx") else "cuda", device.device_kind, capability)


def current_target(platform: str | None = None) -> Target:
    """The current mesh's device, else the default device, provided that it is of `platform`."""
    abstract, default = jax.sharding.get_abstract_mesh().abstract_device, get_default_device()
    if abstract is not None and abstract.device_kind == default.device_kind:
        abstract = None  # The device itself tells more.
    for device in (abstract, default, *jax.devices()[:1]):
        if device is not None and platform in (None, (target := target_of(device)).platform):
            return target
    assert platform is not None
    return Target(platform)


def as_default(device: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes a GPU the default device, if that is of another kind. Pallas too lowers for the default."""
    if device is None or device.platform == "cpu" or device.device_kind == get_default_device().device_kind:
        return contextlib.nullcontext()
    return jax.default_device(device)


@dataclasses.dataclass(frozen=True)
class _Chip(jax.sharding.AbstractDevice):
    compute_capability: str = "8.0"


def lowering_for(capability: str) -> contextlib.AbstractContextManager[Any]:
    """Has Mosaic lower for a chip that is not there. Left to itself, it would take that for a Hopper GPU."""
    known = jax.sharding.get_abstract_mesh().abstract_device
    chip = _Chip(getattr(known, "device_kind", "GPU"), getattr(known, "num_cores", None), "gpu", capability)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=chip))


_claimed: list[Target] = []


def claim_mosaic(target: Target) -> None:
    """Notes that a Mosaic kernel is lowered for a GPU of this machine, and so is about to be compiled."""
    if not _claimed and target.capability and any(x.device_kind == target.kind for x in jax.local_devices()):
        _claimed.append(target)


def mosaic_obstacle(target: Target) -> str | None:
    """In one process, Mosaic assembles all kernels for the chip of the first."""
    for first in _claimed:
        if target.capability not in (None, first.capability):
            return f"in one process Mosaic GPU serves one kind of GPU, and here that is the {first.kind}"
    return None


def num_sms(platform: str | None = None) -> int:
    """How many SMs the current device has. A CPU runs one program at a time, and counts as 1."""
    if current_target(platform).platform == "cpu":
        return 1
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    return getattr(abstract, "num_cores", None) or getattr(get_default_device(), "core_count", USUAL_SMS)
