"""From a launch to the kernel that serves it for all values of its sizes, compiled once for each GPU."""

import dataclasses
import struct
import threading
from collections.abc import Iterable, Iterator
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflash._base.dynamic_size import Size
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.mosaic.launch import Launch, ThroughXla
from torch_bridge._runtime.direct import loading, mosaic_abi
from torch_bridge._runtime.direct.recording import Buffer
from torch_bridge._runtime.driver import Gpu

STAND_IN = 256  # The size of an axis while a kernel is traced. It has to hold a TMA box.
_COMPILERS = 8


@dataclasses.dataclass(frozen=True)
class _Array:
    """What a kernel knows of a buffer. Its sizes and strides are the launch's integers from `first` on."""

    shape: tuple[int | ptx.Argument, ...]
    strides: tuple[int | ptx.Argument, ...]
    dtype: np.dtype
    first: int

    @property
    def varies(self) -> bool:
        return any(isinstance(n, ptx.Argument) for n in self.shape + self.strides)

    @property
    def stand_in(self) -> jax.ShapeDtypeStruct:
        *outer, last = self.shape
        shape = [*(STAND_IN for _ in outer), last if isinstance(last, int) else STAND_IN]
        shape[0] = 1 if self.shape[0] == 1 else shape[0]  # A descriptor then has one axis less.
        return jax.ShapeDtypeStruct(shape if self.varies else self.shape, self.dtype)

    def seen_through(self, ref: Any) -> Any:
        shape = tuple(n if isinstance(n, int) else n.read() for n in self.shape)
        return ptx.Strided(ref, shape, self.strides) if self.varies else ref


class Kernel(NamedTuple):
    """A launch whose buffers and sizes have been taken out, flattened."""

    tree: Any
    leaves: tuple[Any, ...]

    @property
    def launch(self) -> Launch:
        return self.tree.unflatten(self.leaves)

    def lower(self) -> bytes:
        launch, arrays = self.launch, [x for x in self.leaves if isinstance(x, _Array)]

        def body(_: Any, __: Any, refs: list[Any], *scratch: Any) -> None:
            seen = {x: x.seen_through(ref) for x, ref in zip(arrays, refs, strict=True)}

            def bind(x: Any) -> Any:
                return x.read() if isinstance(x, ptx.Argument) else seen[x] if isinstance(x, _Array) else x

            launch.body(*jax.tree.map(bind, (launch.operands, launch.updates, launch.writes)), *scratch)

        grid = launch.grid.number if isinstance(launch.grid, ptx.Argument) else None
        standing = launch._replace(
            body=body,
            operands=(),
            updates=(),
            writes=[x.stand_in for x in arrays],
            grid=launch.grid if grid is None else STAND_IN,
        )
        layouts = {i: range(x.first, x.first + 2 * len(x.shape)) for i, x in enumerate(arrays)}
        return mosaic_abi.with_arguments(
            mosaic_abi.lower(lambda: ThroughXla().run(standing)[1]), len(arrays), layouts, grid
        )


class Bound(NamedTuple):
    """A kernel, its arrays, and its packed integers."""

    kernel: Kernel
    buffers: list[Buffer]
    integers: bytes


def bind(launch: Launch) -> Bound:
    buffers: list[Buffer] = []
    integers: list[int] = []

    def passed(numbers: Iterable[int]) -> Iterator[int | ptx.Argument]:
        for n in numbers:
            integers.append(n)
            yield ptx.Argument(len(integers) - 1) if isinstance(n, Size) else n

    def take_out(x: Any) -> Any:
        if isinstance(x, Buffer):
            buffers.append(x)
            first = len(integers)
            return _Array(tuple(passed(x.shape)), tuple(passed(x.strides)), x.dtype, first)
        return next(passed([x])) if isinstance(x, Size) else x

    leaves, tree = jax.tree.flatten(launch)
    return Bound(
        Kernel(tree, tuple(map(take_out, leaves))), buffers, struct.pack(f"{len(integers)}q", *integers)
    )


_compiled: dict[tuple[Gpu, Kernel], loading.Entry] = {}
_compiling = threading.Lock()


def compiled(gpu: Gpu, kernel: Kernel) -> loading.Entry | None:
    return _compiled.get((gpu, kernel))


def compile_all(gpu: Gpu, kernels: Iterable[Kernel]) -> None:
    """Each kernel compiles while the next is lowered. New threads are also free of JAX's contexts."""

    def load(lowered: tuple[str, bytes]) -> loading.Entry:
        gpu.enter()
        return loading.load(*lowered)

    # Unlike an executor, this pool still serves a thread that outlives the main one.
    with _compiling, ThreadPool(_COMPILERS) as threads:
        missing = [x for x in dict.fromkeys(kernels) if compiled(gpu, x) is None]
        missing.sort(key=lambda x: -len(x.leaves))  # The large ones first.
        entries = threads.imap(load, ((x.launch.name, x.lower()) for x in missing))
        _compiled.update(zip(((gpu, x) for x in missing), entries, strict=True))
