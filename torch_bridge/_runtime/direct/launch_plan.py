"""A step's launches for tensors of given layouts, worked out once so that a call only fills in addresses."""

import abc
import dataclasses
import functools
import itertools
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch

from jaxflash._base.dynamic_size import Size
from torch_bridge._private_torch import current_device, current_stream, empty_strided_cuda
from torch_bridge._runtime import driver
from torch_bridge._runtime.direct import kernel_cache
from torch_bridge._runtime.direct.layouts import Layout, keys_of, layouts_of
from torch_bridge._runtime.direct.loading import Entry
from torch_bridge._runtime.direct.recording import Buffer, Recording, row_major
from torch_bridge._runtime.driver import Gpu

_ALIGNMENT = 256  # Of each buffer in the scratch memory.


@dataclasses.dataclass(frozen=True)
class Step(abc.ABC):
    """Some of jaxflash's host code. Its operands are `given` flat, with a `Layout` for each tensor."""

    static: Any
    given: tuple[Any, ...]

    @abc.abstractmethod
    def launch(self, *sizes: int) -> Sequence[Any]:
        """Launches on the tensors as they are, or as if they had one of the `other_sizes`."""

    def other_sizes(self) -> Iterator[tuple[int, ...]]:
        """Sizes that between them launch every kernel that any lengths would, to compile those ahead."""
        yield from ()

    def shown(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that the caller is to see of a result."""
        return shape


@dataclasses.dataclass(frozen=True, slots=True)
class LaunchPlan:
    """The launches of a step. Its memories are numbered: the tensors it is called with, then the `new` ones.

    Attributes:
        launches: each kernel, how to pack its addresses, each one's memory and offset, and its integers.
        new: the shape, strides and dtype of each result that it allocates, and last of the scratch.
        results: the number of the memory of each result.
    """

    gpu: Gpu
    launches: list[tuple[Entry, Callable[..., bytes], list[tuple[int, int]], bytes]]
    new: list[tuple[tuple[int, ...], tuple[int, ...], torch.dtype]]
    results: list[int | None]

    def __call__(self, tensors: list[torch.Tensor]) -> list[Any]:
        """Returns the step's results, on the current stream."""
        index = self.gpu.device.index
        if current_device() != index:
            with driver.context_kept(), torch.cuda.device(index):
                return self(tensors)
        memories = [*tensors, *itertools.starmap(empty_strided_cuda, self.new)]
        addresses, stream = [x.data_ptr() for x in memories], current_stream(index)
        self.gpu.enter()
        for entry, pack, arrays, integers in self.launches:
            entry(stream, pack(*[addresses[memory] + offset for memory, offset in arrays]) + integers)
        return [None if memory is None else memories[memory] for memory in self.results]


def run(gpu: Gpu, step: type[Step], static: Any, given: Sequence[Any], into: Sequence[Any] = ()) -> list[Any]:
    """Returns the step's results. Those that are not one of `into` are row-major."""
    tensors = [x for x in (*given, *into) if x is not None and type(x) is not int]
    return plan_for(gpu, step, static, given, into)(tensors)


def plan_for(
    gpu: Gpu, step: type[Step], static: Any, given: Sequence[Any], into: Sequence[Any] = ()
) -> LaunchPlan:
    """The plan for operands that lie as these do. `given` holds tensors, ints and None."""
    return _plan_for(gpu, step, static, keys_of(given), keys_of(into))


@functools.lru_cache(maxsize=4096)
def _plan_for(
    gpu: Gpu, kind: type[Step], static: Any, keys: tuple[Any, ...], into_keys: tuple[Any, ...]
) -> LaunchPlan:
    given = layouts_of(keys + into_keys)
    step, into = kind(static, given[: len(keys)]), given[len(keys) :]
    bound, results, written = record(step, gpu.num_sms, into)
    entries = [kernel_cache.compiled(gpu, x.kernel) for x in bound]
    if None in entries:
        ahead = [] if os.environ.get("JAXFLASH_COMPILE_AHEAD") == "0" else all_kernels(step, gpu.num_sms)
        kernel_cache.compile_all(gpu, [x.kernel for x in bound] + ahead)
        entries = [kernel_cache.compiled(gpu, x.kernel) for x in bound]

    places = {memory: (memory, 0) for memory in range(sum(isinstance(x, Layout) for x in given))}
    new = []
    for x in results:
        if x is not None and x.memory in written:
            places[x.memory], shape = (len(places), 0), step.shown(tuple(map(int, x.shape)))
            new.append((shape, row_major(shape), getattr(torch, x.dtype.name)))
    scratch, size = len(places), 0
    for memory, x in written.items():
        if memory not in places:
            places[memory] = scratch, size
            size += -(-int(x.size) * x.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    launches: Any = []
    for entry, x in zip(entries, bound, strict=True):
        arrays = [(places[y.memory][0], places[y.memory][1] + y.offset) for y in x.buffers]
        launches.append((entry, struct.Struct(f"{len(arrays)}Q").pack, arrays, x.integers))
    new += [((size,), (1,), torch.uint8)] if size else []
    return LaunchPlan(gpu, launches, new, [None if x is None else places[x.memory][0] for x in results])


def all_kernels(step: Step, num_sms: int) -> list[kernel_cache.Kernel]:
    return [x.kernel for sizes in step.other_sizes() for x in record(step, num_sms, (), sizes)[0]]


def record(
    step: Step, num_sms: int, into: Sequence[Any] = (), sizes: Sequence[int] = ()
) -> tuple[list[kernel_cache.Bound], list[Buffer | None], dict[int, Buffer]]:
    """A step's launches, its results, and the memories that it needs besides the given ones and `into`."""
    recording = Recording(num_sms, len(step.given) + len(into))
    results = list(recording.of(step.launch, *sizes))
    # A kernel writes a result that it has not flattened with any strides, so it needs no other for a buffer.
    moved: dict[int, Buffer] = {}
    for i, result in enumerate(results):
        if result is not None and len(result.shape) > 2 and result == recording.written[result.memory]:
            memory, strides = result.memory, row_major(result.shape)
            if i < len(into) and into[i] is not None:
                del recording.written[memory]
                memory, strides = into[i].memory, (0, *into[i].strides)[-len(strides) :]
            last = 1 if len(strides) == 4 else Size(strides[-1])
            placed = dataclasses.replace(result, memory=memory, strides=(*map(Size, strides[:-1]), last))
            moved[result.memory] = results[i] = placed

    def move(x: Any) -> Any:
        return moved.get(x.memory, x) if isinstance(x, Buffer) else x

    return [kernel_cache.bind(jax.tree.map(move, x)) for x in recording.launches], results, recording.written
