"""Which steps a ring takes, and which kernel calls each device makes in them. All of it is static.

A shard is one chunk of the sequence, or two in zigzag order. In the step with some `shift`, device `d`
holds the keys of device `d - shift`. Each of its chunks of queries then sees all, some or none of each
chunk of those keys. A pair that is not wholly hidden is a `Patch`, and takes one call of the kernels.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np


class Kind(NamedTuple):
    """All that is compiled into the kernels of a patch. Its query `i` stands at `i + offset`."""

    queries: int
    keys: int
    left: int | None = None
    right: int | None = None
    shifted: bool = False  # Whether the offset is given at run time. Otherwise it is 0.
    placed: bool = False  # Whether the position of its first key in the whole sequence is given too.


class Patch(NamedTuple):
    """Some rows of a device's queries, against some rows of the keys that it holds."""

    kind: Kind
    q_start: int = 0
    kv_start: int = 0
    offset: int = 0
    first_key: int = 0


class Slot(NamedTuple):
    """A call in the program of a step. The arrays are `[steps, devices]`, and give each one's patch."""

    kind: Kind
    needed: np.ndarray
    q_start: np.ndarray
    kv_start: np.ndarray
    offset: np.ndarray
    first_key: np.ndarray


class Leg(NamedTuple):
    """Steps that follow each other and run the same program, so that one loop serves them.

    Attributes:
        steps: how many there are.
        shift: the last step's.
        onward: how many devices further the keys go meanwhile, for the next step. 0 in the last step.
        behind: in a backward, the same for the sums of dK and dV, which follow a step later. 0 while no
            other device has added to them.
        slots: the calls of each step.
    """

    steps: int
    shift: int
    onward: int
    behind: int
    slots: tuple[Slot, ...]


def chunks_of(device: int, devices: int, zigzag: bool) -> tuple[int, ...]:
    """The numbers of the chunks that make up a device's shard."""
    return (device, 2 * devices - 1 - device) if zigzag else (device,)


@dataclasses.dataclass(frozen=True)
class Route:
    """A ring of `devices`, each with so many `queries` and `keys`, which are equal if there is a bound.

    A query sees `left` positions back and `right` ahead, where None is open. Causal is `right=0`.
    If `placed`, an option reads positions, so no patch may span two chunks.
    """

    devices: int
    queries: int
    keys: int
    left: int | None = None
    right: int | None = None
    zigzag: bool = False
    placed: bool = False

    def patches(self, shift: int, device: int) -> list[Patch]:
        """What a device computes while it holds the keys of the device `shift` places before it."""
        left, right = (
            None if x is None or x >= self.devices * self.keys - 1 else x for x in (self.left, self.right)
        )
        if left is None and right is None and not self.placed:
            return [Patch(Kind(self.queries, self.keys))]
        if left is None and right == 0 and shift == 0 and not self.placed:  # Positions rise along any shard.
            return [Patch(Kind(self.queries, self.keys, right=0))]
        own, held = (chunks_of(d % self.devices, self.devices, self.zigzag) for d in (device, device - shift))
        queries, keys = self.queries // len(own), self.keys // len(own)
        found = []
        # The last queries and the first keys come first: under a causal mask, every device has that pair.
        for i, j in itertools.product(reversed(range(len(own))), range(len(held))):
            distance = own[i] * queries + self.devices * (self.keys - self.queries) - held[j] * keys
            if (kind := _seen(Kind(queries, keys, left, right), distance)) is None:
                continue
            if self.placed:
                patch = Patch(kind._replace(shifted=True, placed=True), 0, 0, distance, held[j] * keys)
            else:
                patch = _of_few_kinds(kind, distance)
            found.append(patch._replace(q_start=i * queries, kv_start=j * keys))
        return found

    @property
    def shifts(self) -> list[int]:
        """The shift of each step in which any device has work. The first is 0."""
        return [s for s in range(self.devices) if any(self.patches(s, d) for d in range(self.devices))]


def _seen(kind: Kind, distance: int) -> Kind | None:
    """With only the bounds that cut two chunks, whose first query lies `distance` after their first key."""
    nearest, farthest = distance - kind.keys + 1, distance + kind.queries - 1
    left, right = kind.left, kind.right
    if (left is not None and nearest > left) or (right is not None and farthest < -right):
        return None
    left = left if left is not None and farthest > left else None
    return kind._replace(left=left, right=right if right is not None and nearest < -right else None)


def _of_few_kinds(kind: Kind, distance: int) -> Patch:
    """Off the diagonal only one bound can cut a patch. Moving it into the offset leaves two kinds in all."""
    if distance and kind.left is not None:
        return Patch(kind._replace(left=0, shifted=True), offset=distance - kind.left)
    if distance and kind.right is not None:
        return Patch(kind._replace(right=0, shifted=True), offset=distance + kind.right)
    return Patch(kind)


@functools.lru_cache(maxsize=64)
def legs(route: Route, backward: bool) -> tuple[Leg, ...]:
    """The steps of a pass. The first leg is the one step on a device's own keys."""
    shifts = route.shifts
    hops = [after - before for before, after in itertools.pairwise(shifts)]
    onward = [*hops, 0]
    behind = [0, 0, *hops[1:]] if backward else [0] * len(shifts)
    found = []
    for _, group in itertools.groupby(range(len(shifts)), lambda i: (i > 0, onward[i], behind[i])):
        *_, last = steps = list(group)
        work = [[route.patches(shifts[i], device) for device in range(route.devices)] for i in steps]
        found.append(Leg(len(steps), shifts[last], onward[last], behind[last], tuple(_slots(work))))
    return tuple(found)


def _slots(work: Sequence[Sequence[Sequence[Patch]]]) -> Iterator[Slot]:
    """For each kind, as many slots as any device fills in any step."""
    for kind in dict.fromkeys(patch.kind for step in work for patches in step for patch in patches):
        alike = [[patch for patch in patches if patch.kind == kind] for step in work for patches in step]
        for number in range(max(map(len, alike))):
            # An idle device takes another's numbers, so that those which never differ stay static.
            spare = next(patches[number] for patches in alike if number < len(patches))
            rows = [(1, *x[number][1:]) if number < len(x) else (0, *spare[1:]) for x in alike]
            yield Slot(kind, *np.array(rows, np.int32).T.reshape(len(spare), len(work), -1))
