"""Parts a launch into the kernel that serves it for all values of its sizes, and the arguments of that."""

import dataclasses
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflash._aot import mosaic_abi
from jaxflash._aot.recording import Buffer
from jaxflash._base.dynamic_size import Real, Size
from jaxflash._base.promotion import standard_promotion
from jaxflash._kernels import devices
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.launch import Launch, ThroughXla

STAND_IN = 256  # The size of an axis while a kernel is traced. It has to hold a TMA box.


@dataclasses.dataclass(frozen=True)
class ArrayArgument:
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
    """A launch whose buffers and sizes have been taken out, flattened, for one compute `capability`."""

    tree: Any
    leaves: tuple[Any, ...]
    capability: str

    @property
    def launch(self) -> Launch:
        return self.tree.unflatten(self.leaves)

    def lower(self) -> bytes:
        launch, arrays = self.launch, [x for x in self.leaves if isinstance(x, ArrayArgument)]

        def body(_: Any, __: Any, refs: list[Any], *scratch: Any) -> None:
            seen = {x: x.seen_through(ref) for x, ref in zip(arrays, refs, strict=True)}

            def bind(x: Any) -> Any:
                return (
                    x.read()
                    if isinstance(x, ptx.Argument)
                    else seen[x]
                    if isinstance(x, ArrayArgument)
                    else x
                )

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
        with devices.lowering_for(self.capability), standard_promotion(), jax.check_tracer_leaks(False):
            module = mosaic_abi.lower(lambda: ThroughXla().run(standing)[1])
        return mosaic_abi.with_arguments(module, len(arrays), layouts, grid)


class Bound(NamedTuple):
    """A kernel and its arguments."""

    kernel: Kernel
    buffers: list[Buffer]
    integers: list[int]
    ctas: int


def bind(launch: Launch, capability: str) -> Bound:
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
            return ArrayArgument(tuple(passed(x.shape)), tuple(passed(x.strides)), x.dtype, first)
        if isinstance(x, Real):
            integers.extend(struct.unpack("i", struct.pack("f", x)))
            return ptx.Argument(len(integers) - 1, is_real=True)
        return next(passed([x])) if isinstance(x, Size) else x

    leaves, tree = jax.tree.flatten(launch)
    kernel = Kernel(tree, tuple(map(take_out, leaves)), capability)
    return Bound(kernel, buffers, integers, 1 if launch.grid is None else launch.grid)
