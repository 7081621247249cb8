"""A step's launches for tensors of given layouts, worked out once so that a call only fills in addresses."""

import abc
import dataclasses
import functools
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import torch

from jaxflash.sizes import Size
from torch_bridge.direct import kernels
from torch_bridge.direct.devices import Gpu
from torch_bridge.direct.layouts import Layout, key_of
from torch_bridge.direct.mosaic import Entry
from torch_bridge.direct.recording import Buffer, Recording, row_major

_ALIGNMENT = 256  # Of each buffer in the scratch memory.


@dataclasses.dataclass(frozen=True)
class Step(abc.ABC):
    """Some of jaxflash's host code. It is `given` a `Layout` for each tensor."""

    static: Any
    given: tuple[Any, ...]

    @abc.abstractmethod
    def launch(self, *sizes: int) -> Sequence[Any]:
        """Launches on the tensors as they are, or as if they had one of the `other_sizes`."""

    def other_sizes(self) -> Iterator[tuple[int, ...]]:
        """Between them, these take every kernel that any lengths would."""
        yield from ()

    def shown(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape that the caller is to see of a result."""
        return shape


class Program(NamedTuple):
    """Its memories are the given tensors, the buffers for results, the `new` results, and the scratch."""

    launches: list[tuple[Entry, Callable[..., bytes], list[int], bytes]]
    new: list[tuple[tuple[int, ...], torch.dtype]]
    scratch: list[int]  # Where each part begins, and where the last ends.
    results: list[int | None]


def run(
    gpu: Gpu, step: type[Step], static: Any, tensors: Sequence[Any], into: Sequence[Any] = ()
) -> list[Any]:
    """Returns the step's results, on the current stream. Those that are not one of `into` are row-major."""
    index = gpu.device.index
    if torch.cuda.current_device() != index:
        with torch.cuda.device(index):
            return run(gpu, step, static, tensors, into)
    memories = [*tensors, *into]
    program = _program(gpu, step, static, tuple(map(key_of, memories)), len(into))
    memories += [torch.empty(shape, dtype=dtype, device=gpu.device) for shape, dtype in program.new]
    addresses = [0 if x is None or type(x) is int else x.data_ptr() for x in memories]
    if size := program.scratch[-1]:
        scratch = torch.empty(size, dtype=torch.uint8, device=gpu.device)
        addresses += map(scratch.data_ptr().__add__, program.scratch)
    stream = torch._C._cuda_getCurrentRawStream(index)
    gpu.enter()
    for entry, pack, arrays, integers in program.launches:
        entry(stream, pack(*[addresses[i] for i in arrays]) + integers)
    return [None if i is None else memories[i] for i in program.results]


@functools.lru_cache(maxsize=4096)
def _program(gpu: Gpu, kind: type[Step], static: Any, keys: tuple[Any, ...], buffers: int) -> Program:
    given = tuple(Layout.of(memory, key) for memory, key in enumerate(keys))
    step, into = kind(static, given[: len(given) - buffers]), given[len(given) - buffers :]
    bound, results, written = record(step, gpu.processors, into)
    entries = [kernels.compiled(gpu, x.kernel) for x in bound]
    if None in entries:
        ahead = [] if os.environ.get("JAXFLASH_COMPILE_AHEAD") == "0" else all_kernels(step, gpu.processors)
        kernels.compile_all(gpu, [x.kernel for x in bound] + ahead)
        entries = [kernels.compiled(gpu, x.kernel) for x in bound]

    new = [x for x in results if x is not None and x.memory in written]
    order = [*range(len(given)), *(x.memory for x in new)]
    scratch = [0]
    for memory, x in written.items():
        if memory not in order:
            order.append(memory)
            scratch.append(scratch[-1] + -(-x.size * x.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT)
    launches: Any = [
        (entry, struct.Struct(f"{len(x.memories)}Q").pack, [*map(order.index, x.memories)], x.integers)
        for entry, x in zip(entries, bound, strict=True)
    ]
    return Program(
        launches,
        [(step.shown(tuple(map(int, x.shape))), getattr(torch, x.dtype.name)) for x in new],
        [*map(int, scratch)],
        [None if x is None else order.index(x.memory) for x in results],
    )


def all_kernels(step: Step, processors: int) -> list[kernels.Kernel]:
    return [x.kernel for sizes in step.other_sizes() for x in record(step, processors, (), sizes)[0]]


def record(
    step: Step, processors: int, into: Sequence[Any] = (), sizes: Sequence[int] = ()
) -> tuple[list[kernels.Bound], list[Buffer | None], dict[int, Buffer]]:
    """A step's launches, its results, and the memories that it needs besides the given ones and `into`."""
    recording = Recording(processors, len(step.given) + len(into))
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

    return [kernels.bind(jax.tree.map(move, x)) for x in recording.launches], results, recording.written
