"""Runs jaxflash's host code on arrays that hold nothing, to learn which kernels it launches, and on what."""

import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from jaxflash._kernels.devices import Target
from jaxflash._kernels.mosaic.launch import Launch, launcher


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array that begins `offset` bytes into a numbered piece of `memory`. Its strides count elements."""

    memory: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshape(self, *shape: Any) -> "Buffer":
        shape = shape[0] if isinstance(shape[0], tuple) else shape
        assert self.strides == row_major(self.shape) and self.size == math.prod(shape)
        return dataclasses.replace(self, shape=shape, strides=row_major(shape))


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(itertools.accumulate(reversed(shape[1:]), operator.mul, initial=1))[::-1]


@dataclasses.dataclass
class Recording:
    """A `Launcher` that only takes notes. Memories are numbered from `given` on, as launches ask for them."""

    has_xla: ClassVar[bool] = False
    target: Target
    num_sms: int
    given: int
    tunes: bool = True
    launches: list[Launch] = dataclasses.field(default_factory=list)
    written: dict[int, Buffer] = dataclasses.field(default_factory=dict)

    def of[T](self, host_code: Callable[..., T], *operands: Any) -> T:
        with_recording = launcher.set(self)
        try:
            return host_code(*operands)
        finally:
            launcher.reset(with_recording)

    def run(self, launch: Launch) -> tuple[Any, Any]:
        self.launches.append(launch._replace(writes=jax.tree.map(self._new, launch.writes), after=()))
        return launch.updates, self.launches[-1].writes

    def _new(self, kind: jax.ShapeDtypeStruct) -> Buffer:
        memory = self.given + len(self.written)
        self.written[memory] = Buffer(memory, kind.shape, row_major(kind.shape), kind.dtype)
        return self.written[memory]
