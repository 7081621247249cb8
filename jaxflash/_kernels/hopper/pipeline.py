"""The pipelines through which a kernel's warps hand each other data: circular buffers in shared memory.

Each stage has two mbarriers. With 3 stages:

    step    0 1 2 3 4 5 6        writer:  acquire (wait `free`), fill, publish (arrive at `full`)
    index   0 1 2 0 1 2 0        reader:  wait (`full`), use, release (arrive at `free`)
    phase   0 0 0 1 1 1 2
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Flag, Index, divide
from jaxflash._kernels.hopper import ptx

PRODUCER, WARPGROUP = 1, 4  # In warps.


@dataclasses.dataclass(frozen=True)
class Stages:
    """What a pipeline holds, and how many warps write and read each stage.

    Attributes:
        fenced: whether `cp.async` fills a stage for wgmma, which reads shared memory by another path. The
            writers do not wait for their copies, so it is the readers that fence.
    """

    count: int
    shape: tuple[int, ...]
    dtype: Any
    readers: int
    writers: int = PRODUCER
    fenced: bool = False

    def gathered(self) -> "Stages":
        """These stages, filled by a whole warpgroup through `Stage.gather`."""
        return dataclasses.replace(self, writers=WARPGROUP, fenced=True)

    @property
    def buffer(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.count, *self.shape), self.dtype)

    @staticmethod
    def of_matrices(
        count: int, rows: int, dim: int, dtype: Any, readers: int, writers: int = PRODUCER
    ) -> "Stages":
        return Stages(
            count, (rows, pl.cdiv(dim, ptx.panel(dtype)) * ptx.panel(dtype)), dtype, readers, writers
        )


@dataclasses.dataclass(frozen=True)
class Stage:
    """One use of a pipeline's stage. Writers `acquire` and `publish` it; readers `wait` and `release`."""

    buffer: ptx.Ref
    index: Index
    phase: Index
    full: ptx.Barrier
    free: ptx.Barrier
    fenced: bool

    def acquire(self, vote: bool = True) -> "Stage":
        """Waits until the readers have released the stage. A consumer's hot loop saves itself the `vote`."""
        self.free.wait(self.phase - 1, vote)
        return self

    def publish(self) -> None:
        self.full.arrive()

    def wait(self, when: Flag = True) -> "Stage":
        pl.when(when)(lambda: wait_for(self))
        return self

    def release(self, when: Flag = True) -> None:
        self.free.arrive(when)

    @property
    def ref(self) -> Any:
        return self.buffer.at[self.index]

    def matrix(self, width: int | None = None) -> ptx.Matrix:
        """The stage's first `width` columns."""
        _, rows, columns = self.buffer.shape
        return ptx.Matrix(self.buffer, self.index, rows, width or columns)

    def factor(self, dim: int) -> ptx.Matrix:
        """The stage as a matmul operand over the head dim, in runs of 32 bytes. Spare columns are 0."""
        run = 32 // self.buffer.dtype.itemsize
        return self.matrix(pl.cdiv(dim, run) * run)

    def fetch(self, source: ptx.Ref, place: ptx.Place, count: ptx.Extent, left: Index = 0) -> None:
        """Starts to fill the stage from global memory. It is published when the rows have landed."""
        ptx.fetch_rows(source, place, count, self.matrix(), self.full, left)

    def gather(self, source: ptx.Ref, first: Index, *index: Index) -> None:
        """Starts to fill the stage by `cp.async`, where each thread names a row. See `ptx.gather_rows`."""
        ptx.gather_rows(self.ref, source, first, *index)
        self.full.await_copies()
        self.publish()

    def send(self, record: Any) -> None:
        """Acquires the stage, and publishes a pytree of int32 scalars in it."""
        self.acquire()
        for i, value in enumerate(jax.tree.leaves(record)):
            self.buffer[self.index, i] = jnp.int32(value)
        self.publish()

    def get[T](self, template: T) -> T:
        """Loads what was sent. Only the fields that are then used cost an instruction."""
        leaves, tree = jax.tree.flatten(template)
        return jax.tree.unflatten(tree, [self.buffer[self.index, i] for i in range(len(leaves))])


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """Stages that are used in rotation. `pipeline[step]` is the use with that number, counted from 0."""

    buffer: ptx.Ref
    full: ptx.Barrier
    free: ptx.Barrier
    fenced: bool

    def __getitem__(self, step: Index) -> Stage:
        phase, index = divide(step, self.buffer.shape[0])
        return Stage(self.buffer, index, phase, self.full[index], self.free[index], self.fenced)


def wait_for(*stages: Stage) -> None:
    """Waits until all are published. They share one fence."""
    for stage in stages:
        stage.full.wait(stage.phase)
    if any(stage.fenced for stage in stages):
        ptx.commit_writes()


def pass_over(first: Index, end: Index, *pipelines: Pipeline) -> None:
    """Lets the steps `first <= step < end` go by, for a reader that has no use for them."""

    @pl.loop(first, end)
    def _(step: Index) -> None:
        for pipeline in pipelines:
            pipeline[step].wait().release()
