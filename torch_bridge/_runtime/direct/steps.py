"""Works out the launches of a step, and where each of their arrays lies."""

import abc
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
import torch

from jaxflash._aot.kernel import Bound, Kernel, bind
from jaxflash._aot.recording import Buffer, Recording, row_major
from jaxflash._base.dynamic_size import Size
from jaxflash._kernels.mosaic.launch import Launch
from torch_bridge._runtime.direct.layouts import Layout, are_row_major
from torch_bridge._runtime.driver import Gpu

_ALIGNMENT = 256  # Of each buffer in the scratch memory.

type Place = tuple[int, int]  # The number of a memory, and an offset in bytes.
type Launched = tuple[int, list[Place], list[int]]  # A launch's CTAs, arrays and integers.
type Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # A shape, strides and a dtype.


@dataclasses.dataclass(frozen=True)
class Step(abc.ABC):
    """Some of jaxflash's host code. Its operands are `given` flat, with a `Layout` for each tensor.

    Attributes:
        limits: if set, the step takes its general kernels, which serve any lengths, padded or not. It is a
            tensor `[0, FAR]` of int32, which stands for the starts and the lengths that the call lacks.
    """

    has_general_kernels: ClassVar[bool] = False
    is_backward: ClassVar[bool] = False
    static: Any
    given: tuple[Any, ...]
    limits: Layout | None = None

    @abc.abstractmethod
    def launch(self, *sizes: int) -> Sequence[Any]:
        """Launches on the tensors as they are, or as if they had one of the `other_sizes`."""

    def merged(self, launches: list[Launch]) -> list[Launch]:
        """What runs in place of the launches that `launch` has asked for."""
        return launches

    def other_sizes(self) -> Iterator[tuple[int, ...]]:
        """Sizes that between them launch every kernel that any lengths would, to compile those ahead."""
        yield from ()

    @staticmethod
    def likely_backward(
        gpu: Gpu, static: Any, given: Sequence[Any]
    ) -> "tuple[type[Step], Any, Sequence[Any]] | None":
        """For a forward on the tensors `given`: the step, `static` and operands of the backward to come."""
        return None

    def shown(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that the caller is to see of a result."""
        return shape


def lay_out(
    step: Step, gpu: Gpu, into: Sequence[Any]
) -> tuple[tuple[Kernel, ...], list[Launched], list[Allocation], list[int | None]]:
    """A step's kernels, their launches, the memories to allocate, and the memory of each result.

    Memories are numbered: the step's tensors, those of `into`, the limits, the new results, and the scratch.
    """
    bound, results, written = record(step, gpu, into)
    count = sum(isinstance(x, Layout) for x in (*step.given, *into, step.limits))
    places, new = {memory: (memory, 0) for memory in range(count)}, []
    for x in results:
        if x is not None and x.memory in written:
            places[x.memory], shape = (len(places), 0), tuple(map(_plain, step.shown(x.shape)))
            new.append((shape, row_major(shape), getattr(torch, x.dtype.name)))
    scratch, size, inner = len(places), 0, [x for x in written.values() if x.memory not in places]
    for x in inner:
        places[x.memory] = scratch, size
        size += -(-x.size * x.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    new += [((_plain(size),), (1,), torch.uint8)] if inner else []

    def place(x: Buffer) -> Place:
        memory, offset = places[x.memory]
        return memory, offset + x.offset

    launches = [(x.ctas, [*map(place, x.buffers)], x.integers) for x in bound]
    return (
        tuple(x.kernel for x in bound),
        launches,
        new,
        [None if x is None else places[x.memory][0] for x in results],
    )


def _plain(size: int) -> int:
    """PyTorch takes longer to read a `Size`. Unlike `int`, this does not tie a formula to the value."""
    return abs(size)


def all_kernels(step: Step, gpu: Gpu) -> list[Kernel]:
    return [x.kernel for sizes in step.other_sizes() for x in record(step, gpu, (), sizes)[0]]


def record(
    step: Step, gpu: Gpu, into: Sequence[Any] = (), sizes: Sequence[int] = ()
) -> tuple[list[Bound], list[Buffer | None], dict[int, Buffer]]:
    """A step's launches, its results, and the memories that it needs besides the given ones and `into`."""
    recording = Recording(gpu.target, gpu.num_sms, len(step.given) + len(into) + 1, tunes=step.limits is None)
    results = list(recording.of(step.launch, *sizes))
    # A kernel writes a result that it has not flattened with any strides, so it needs no other for a buffer.
    # A flattened one can go only into a buffer that is row-major.
    moved: dict[int, Buffer] = {}
    for i, (result, buffer) in enumerate(itertools.zip_longest(results, into)):
        if result is None:
            continue
        if result != recording.written[result.memory]:
            if buffer is not None and are_row_major(buffer.shape, buffer.strides):
                flat = dataclasses.replace(recording.written.pop(result.memory), memory=buffer.memory)
                moved[result.memory] = results[i] = flat
        elif len(result.shape) > 2:
            memory, strides = result.memory, row_major(result.shape)
            if buffer is not None:
                del recording.written[memory]
                memory, strides = buffer.memory, (0, *buffer.strides)[-len(strides) :]
            last = 1 if len(strides) == 4 else Size(strides[-1])
            placed = dataclasses.replace(result, memory=memory, strides=(*map(Size, strides[:-1]), last))
            moved[result.memory] = results[i] = placed

    def move(x: Any) -> Any:
        return moved.get(x.memory, x) if isinstance(x, Buffer) else x

    launches = step.merged(recording.launches)
    bound = [bind(jax.tree.map(move, x), str(gpu.target.capability)) for x in launches]
    return bound, results, recording.written
