"""Every tiled kernel is persistent and warp-specialised, as in FlashAttention-3 (arXiv:2407.08608).

One CTA runs on each SM. Its producer warp takes work tiles from the tile scheduler and loads their operands
into pipelines, and its consumer warpgroups compute, 64 rows each:

    producer:  for tile in scheduler:  tiles.send(tile);  for block in tile:  acquire a stage, load into it
    consumer:  for tile in tiles:                         for block in tile:  wait for it, compute, release it
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._base.indices import Index, Typed
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Pipeline, Stages
from jaxflash._kernels.hopper.score_operands import StagedScoring
from jaxflash._kernels.mosaic.launch import Launch
from jaxflash._kernels.mosaic.tile_kernel import TileKernel
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, TileScheduler, WorkTile

_SHARED_KILOBYTES = 226  # Mosaic accepts 227, but takes one byte for itself, and the launch then fails.
_TILE_STAGES = 4


type Job = Callable[[Any, Index], None]  # A method of the kernel, given its warpgroup's number in the role.


class Role(NamedTuple):
    """Some warpgroups, and the job that they run.

    Attributes:
        registers: for each thread, by `setmaxnreg`. A CTA has 65,536, and starts with equal shares.
        alone: only the first warp runs the job, which is to schedule the tiles.
        beside: the job of the other three warps then.
    """

    job: Job
    warpgroups: int
    registers: int | None
    alone: bool = False
    beside: Job | None = None

    @property
    def tile_readers(self) -> int:
        """How many of its warps wait for each work tile, and release it."""
        return self.warpgroups * (WARPGROUP if not self.alone else WARPGROUP - 1 if self.beside else 0)


def with_idle_warps(roles: list[Role], job: Job) -> list[Role]:
    """Gives a job to the three warps that the producer leaves idle."""
    consumers, producer = roles
    if ptx.is_interpreted():  # There a warpgroup is one thread.
        return [consumers, producer, Role(job, 1, None)]
    return [consumers, producer._replace(beside=job)]


@dataclasses.dataclass(frozen=True)
class Kernel[Sizes: tuning.QueryTiles | tuning.KeyTiles](TileKernel):
    """A subclass adds a field for each array and pipeline, and says what producer and consumers do."""

    name: ClassVar[str]
    registers: ClassVar[Mapping[int, tuple[Any, Any]]]  # The producer's and a consumer's, by their number.
    scoring_type: ClassVar[type[StagedScoring]] = StagedScoring
    sizes: Sizes
    scoring: StagedScoring
    tiles: Pipeline  # Carries each `WorkTile` to the consumers. One that owns -1 rows means stop.
    counter: ptx.Ref  # `[1]`: the next work index, if tiles differ in cost.

    @classmethod
    @abc.abstractmethod
    def pipelines(cls, sizes: Sizes, k: Typed, v: Typed) -> dict[str, Stages]:
        """The shared memory of each pipeline, by the name of its field."""

    @classmethod
    @abc.abstractmethod
    def operand_buffers(cls, sizes: Sizes, extras: Extras) -> dict[str, jax.ShapeDtypeStruct]: ...

    @classmethod
    def roles(cls, sizes: Sizes) -> list[Role]:
        """The consumers come first."""
        producer, consumer = cls.registers[sizes.consumers]
        return [Role(cls.consume, sizes.consumers, consumer), Role(cls.produce, 1, producer, alone=True)]

    def run_roles(self, roles: list[Role], first: int) -> None:
        """Has each warpgroup from `first` on take its role."""
        (role, *others), warpgroup = roles, lax.axis_index("warpgroup")

        def take() -> None:
            if role.registers is not None:
                share = 512 // sum(x.warpgroups for x in self.roles(self.sizes))
                action: Any = "increase" if role.registers > share else "decrease"
                plgpu.set_max_registers(role.registers, action=action)
            work = functools.partial(role.job, self, warpgroup - first)
            if role.beside:
                return lax.cond(ptx.first_warp(), work, functools.partial(role.beside, self, 0))
            pl.when(ptx.first_warp() if role.alone else True)(work)

        if not others:
            return take()
        # As two branches in a row, a producer that diverges would make ptxas think that consumers do.
        end = first + role.warpgroups
        lax.cond(warpgroup >= end, lambda: self.run_roles(others, end), take)

    @abc.abstractmethod
    def produce(self, producer: Index) -> None: ...

    @abc.abstractmethod
    def consume(self, consumer: Index) -> None: ...

    def schedule_tiles[T](
        self, fetch: Callable[[Index, WorkTile, NextWork, T], tuple[Index, T]], state: T, first: int = 0
    ) -> T:
        """The producer's loop, which numbers the tiles from `first`. See `TileScheduler.each_tile`."""

        def visit(
            tile: WorkTile, next_work: NextWork, carry: tuple[Index, T]
        ) -> tuple[Index, tuple[Index, T]]:
            number, state = carry
            self.tiles[number].send(tile)
            work_index, state = fetch(number, tile, next_work, state)
            return work_index, (number + 1, state)

        number, state = self.scheduler.each_tile(self.counter, visit, (jnp.int32(first), state))
        self.tiles[number].send(self.scheduler.blank._replace(owned=-1))
        return state

    def consume_tiles[T](self, work: Callable[[Index, T], T], state: T, first: int = 0) -> tuple[Index, T]:
        """A consumer's loop: `state = work(number, state)` for each work tile. Returns `(end, state)`."""

        def more(carry: tuple[Index, T]) -> jax.Array:
            self.tiles[carry[0]].wait()
            return ptx.uniform(self.tile(carry[0]).owned) >= 0

        return lax.while_loop(more, lambda c: (c[0] + 1, work(*c)), (jnp.int32(first), state))

    def tile(self, number: Index) -> WorkTile:
        """Consumers read a tile anew at each use, so that none of its fields holds a register for long."""
        return self.tiles[number].get(self.scheduler.blank)

    @classmethod
    def choose[T](cls, table: Sequence[tuning.Row[T]], spec: Spec, k: Typed, v: Typed, extras: Extras) -> T:
        return next(cls.fitting(table, spec, k, v, extras))

    @classmethod
    def fitting[T](
        cls, table: Sequence[tuning.Row[T]], spec: Spec, k: Typed, v: Typed, extras: Extras
    ) -> Iterator[T]:
        """The tile sizes of a table that serve a call and fit shared memory, in whole kilobytes."""

        def fits(sizes: Any) -> bool:
            pipelines = [stages.buffer for stages in cls.pipelines(sizes, k, v).values()]
            buffers = *pipelines, *cls.operand_buffers(sizes, extras).values()
            return 1 + sum(pl.cdiv(x.size * x.dtype.itemsize, 1024) for x in buffers) <= _SHARED_KILOBYTES

        return (sizes for sizes in tuning.look_up(table, spec, k, v, extras) if sizes is None or fits(sizes))

    @classmethod
    def launch(
        cls,
        scheduler: TileScheduler,
        sizes: Sizes,
        reads: Mapping[str, Any],
        writes: Mapping[str, jax.ShapeDtypeStruct],
        updates: Mapping[str, jax.Array] = {},
        pipelines: Mapping[str, Stages] | None = None,
        counter: jax.Array | None = None,
    ) -> tuple[jax.Array, ...]:
        """Runs the kernel. The keys name its fields. Returns what it updated in place, then what it wrote."""
        pipelines = pipelines or cls.pipelines(sizes, reads["k_gmem"], reads["v_gmem"])
        roles, fenced = cls.roles(sizes), [(name, x.fenced) for name, x in pipelines.items()]
        tiles = Stages(_TILE_STAGES, (32,), jnp.int32, sum(x.tile_readers for x in roles))
        barriers = [(x.count, n) for x in (*pipelines.values(), tiles) for n in (x.writers, x.readers)]
        assert sum(count for count, _ in barriers) <= 64
        # There is no kilobyte to spare, so the barriers lie behind the tiles.
        control = jax.ShapeDtypeStruct((8, 32), jnp.int32)
        stages = [x.buffer for x in pipelines.values()]
        buffers = stages, cls.operand_buffers(sizes, scheduler.extras), control
        if counter is None and scheduler.uneven:
            arrays = [x for name, x in reads.items() if name.endswith("_gmem")]
            one = jax.ShapeDtypeStruct((1,), jnp.int32)
            counter = Launch("jaxflash_counter", _first_work_index, scheduler.grid, one, after=arrays).run()[
                1
            ]
        updated, written = Launch(
            cls.name,
            cls._start,
            operands=(scheduler, sizes, dict(reads), fenced, barriers),
            writes=dict(writes),
            updates={**updates, "counter": counter},
            grid=scheduler.grid,
            warpgroups=sum(x.warpgroups for x in roles),
            scratch=[*jax.tree.map(_in_shared_memory, buffers), ptx.barrier_scratch(barriers)],
            overlaps=scheduler.overlaps,
        ).run()
        return *(updated[key] for key in updates), *(written[key] for key in writes)

    @classmethod
    def _start(cls, operands: Any, updates: Any, writes: Any, *scratch: Any) -> None:
        (scheduler, sizes, reads, names, barriers), (buffers, windows, control, twins) = operands, scratch
        ready = iter(ptx.init_barriers(control.at[_TILE_STAGES:], twins, barriers))
        stages = zip((*names, ("tiles", False)), (*buffers, control.at[:_TILE_STAGES]), strict=True)
        pipelines: dict[str, Any] = {
            name: Pipeline(buffer, next(ready), next(ready), fenced) for (name, fenced), buffer in stages
        }
        scoring = cls.scoring_type(scheduler, windows)
        kernel = cls(
            scheduler=scheduler, sizes=sizes, scoring=scoring, **reads, **updates, **writes, **pipelines
        )
        kernel.run_roles(cls.roles(sizes), 0)


def _in_shared_memory(buffer: jax.ShapeDtypeStruct) -> Any:
    return plgpu.SMEM(buffer.shape, buffer.dtype)


def _first_work_index(grid: Index, _: Any, counter: ptx.Ref) -> None:
    """The counter starts at the grid's size, since each CTA's first work index is its own number."""
    counter[0] = jnp.int32(grid)
