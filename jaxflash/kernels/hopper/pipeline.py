"""The frame of a persistent, warp-specialised kernel: one producer warp, consumer warpgroups, and the
rings of shared memory through which they hand each other tiles."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash.kernels.hopper import ptx
from jaxflash.sequences import Index

PRODUCER, WARPGROUP = 1, 4  # In warps.

# Registers a thread for the producer and for a consumer, by the number of consumers. A block has 65,536.
_REGISTERS = {1: (56, 256), 2: (24, 240), 3: (32, 160), 4: (32, 112)}

COMPILER_PARAMS = plgpu.CompilerParams(
    approx_math=True,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    lowering_semantics=plgpu.LoweringSemantics.Lane,
)


def divide(x: Index, y: Index) -> tuple[jax.Array, jax.Array]:
    """`divmod` for numbers that are not negative, without the instructions that signs would cost."""
    x, y = jnp.asarray(x).astype(jnp.uint32), jnp.asarray(y).astype(jnp.uint32)
    return lax.div(x, y).astype(jnp.int32), lax.rem(x, y).astype(jnp.int32)


def ceil_divide(x: Index, y: Index) -> jax.Array:
    return divide(x + (y - 1), y)[0]


@dataclasses.dataclass(frozen=True)
class Slots:
    """What a ring holds, and how many warps write and read each slot."""

    count: int
    shape: tuple[int, ...]
    dtype: Any
    readers: int
    writers: int = PRODUCER

    @staticmethod
    def of_matrices(count: int, rows: int, dim: int, dtype: Any, readers: int, writers: int = PRODUCER) -> "Slots":
        return Slots(count, (rows, pl.cdiv(dim, ptx.PANEL) * ptx.PANEL), dtype, readers, writers)


@dataclasses.dataclass(frozen=True)
class Slot:
    """One use of a ring's slot. Writers `acquire` and `publish` it; readers `wait` and `release`."""

    buffer: Any
    index: Index
    lap: Index
    full: ptx.Barrier
    free: ptx.Barrier

    def acquire(self) -> "Slot":
        self.free.wait(self.lap - 1)
        return self

    def publish(self) -> None:
        self.full.arrive()

    def wait(self) -> "Slot":
        self.full.wait(self.lap)
        return self

    def release(self, when: Any = None) -> None:
        self.free.arrive(when)

    @property
    def ref(self) -> Any:
        return self.buffer.at[self.index]

    def matrix(self, width: int | None = None) -> ptx.Matrix:
        """The slot's first `width` columns."""
        _, rows, columns = self.buffer.shape
        return ptx.Matrix(self.buffer, self.index, rows, width or columns)

    def fetch(self, source: Any, place: tuple[Index, Index, Index], count: Index | None) -> None:
        """Starts to fill the slot from global memory. It is published when the rows have landed."""
        ptx.fetch_rows(source, place, count, self.matrix(), self.full)

    def send(self, record: Any) -> None:
        """Acquires the slot, and publishes a pytree of int32 scalars in it."""
        self.acquire()
        for i, value in enumerate(jax.tree.leaves(record)):
            self.buffer[self.index, i] = jnp.int32(value)
        self.publish()

    def get[T](self, template: T) -> T:
        """Loads what was sent. Only the fields that are then used cost an instruction."""
        tree = jax.tree.structure(template)
        return tree.unflatten([self.buffer[self.index, i] for i in range(tree.num_leaves)])


@dataclasses.dataclass(frozen=True)
class Ring:
    """Slots that are used in rotation. `ring[step]` is the use with that number, counted from 0."""

    buffer: Any
    full: ptx.Barrier
    free: ptx.Barrier

    def __getitem__(self, step: Index) -> Slot:
        lap, index = divide(step, self.buffer.shape[0])
        return Slot(self.buffer, index, lap, self.full[index], self.free[index])


def mutating[T](launch: Callable[[T], Any], arrays: T) -> tuple[Any, T]:
    """Calls a kernel that changes `arrays` in place, through refs. Returns its results, and the arrays."""
    refs = jax.tree.map(jax.new_ref, arrays)
    return launch(refs), jax.tree.map(jax.freeze, refs)


def warp_specialised(
    name: str,
    roles: Callable[[Any, Any, dict[str, Ring]], tuple[Callable[[], None], Callable[[jax.Array], None]]],
    *,
    rings: Mapping[str, Slots],
    consumers: int,
    blocks: int,
    outputs: Any,
) -> Callable[[Any], Any]:
    """A kernel from a pytree of arrays and refs to a tuple of `outputs`.

    `roles(inputs, outputs, rings)` returns the producer, and the consumer as a function of its number.
    """
    barriers = [(s.count, warps) for s in rings.values() for warps in (s.writers, s.readers)]
    producer_registers, consumer_registers = _REGISTERS[consumers]

    def body(inputs: Any, *refs: Any) -> None:
        *results, buffers, storage = refs
        ready = iter(ptx.init_barriers(storage, barriers))
        bound = {key: Ring(buffer, next(ready), next(ready)) for key, buffer in zip(rings, buffers, strict=True)}
        produce, consume = roles(inputs, results, bound)
        warpgroup = lax.axis_index("warpgroup")

        @pl.when(warpgroup == consumers)
        def _() -> None:
            plgpu.set_max_registers(producer_registers, action="decrease")
            pl.when(ptx.first_warp())(produce)

        @pl.when(warpgroup < consumers)
        def _() -> None:
            plgpu.set_max_registers(consumer_registers, action="increase")
            consume(warpgroup)

    return plgpu.kernel(
        body,
        out_type=outputs,
        scratch_types=[
            [plgpu.SMEM((s.count, *s.shape), s.dtype) for s in rings.values()],
            ptx.barrier_storage(barriers),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=consumers + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=COMPILER_PARAMS,
    )
