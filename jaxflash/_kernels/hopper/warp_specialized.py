"""What every tiled kernel is: one block on each multiprocessor, in which a producer warp fetches and
some consumer warpgroups compute, tile after tile."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._base.indices import Index
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Pipeline, Stages
from jaxflash._kernels.mosaic.launch import Launch
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, TileScheduler, WorkTile
from jaxflash._kernels.mosaic.tile_scores import Scoring

_SHARED_KILOBYTES = 226  # Mosaic accepts 227, but takes one byte for itself, and the launch then fails.
_TILE_STAGES = 4


class Role(NamedTuple):
    """Some warpgroups that call a method with their number. Unless it is `alone`, they follow the tiles.

    Attributes:
        registers: for each thread, if that is to change. A block has 65,536, and starts with equal shares.
        alone: only their first warp calls it, and announces the tiles.
        beside: what the other three warps call then. They follow the tiles.
    """

    method: str
    warpgroups: int
    registers: int | None
    alone: bool = False
    beside: str | None = None

    @property
    def followers(self) -> int:
        """In warps."""
        return self.warpgroups * (WARPGROUP if not self.alone else WARPGROUP - 1 if self.beside else 0)


def with_idle_warps(roles: list[Role], method: str) -> list[Role]:
    """Has the three warps that the producer leaves idle call a method."""
    consumers, producer = roles
    if ptx.is_interpreted():  # There a warpgroup is one thread.
        return [consumers, producer, Role(method, 1, None)]
    return [consumers, producer._replace(beside=method)]


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """A subclass adds a field for each array and pipeline, and says what the two roles do."""

    name: ClassVar[str]
    registers: ClassVar[Mapping[int, tuple[int, int]]]  # The producer's and a consumer's, by their number.
    scoring_type: ClassVar[type[Scoring]] = Scoring
    scheduler: TileScheduler
    sizes: Any
    scoring: Scoring
    tiles: Pipeline  # The producer announces each tile here. One that owns -1 rows means stop.
    counter: Any  # Of tickets, if tiles differ in cost.

    @classmethod
    @abc.abstractmethod
    def pipelines(cls, sizes: Any, k: Any, v: Any) -> dict[str, Stages]:
        """By the names of their fields."""

    @classmethod
    @abc.abstractmethod
    def table_buffers(cls, sizes: Any, extras: Extras) -> dict[str, jax.ShapeDtypeStruct]: ...

    @classmethod
    def roles(cls, sizes: Any) -> list[Role]:
        """The consumers come first."""
        producer, consumer = cls.registers[sizes.consumers]
        return [Role("consume", sizes.consumers, consumer), Role("produce", 1, producer, alone=True)]

    def play(self, roles: list[Role], first: int) -> None:
        """Has each warpgroup from `first` on take its role."""
        (role, *others), warpgroup = roles, lax.axis_index("warpgroup")

        def take() -> None:
            if role.registers is not None:
                share = 512 // sum(x.warpgroups for x in self.roles(self.sizes))
                plgpu.set_max_registers(
                    role.registers, action="increase" if role.registers > share else "decrease"
                )
            work = functools.partial(getattr(self, role.method), warpgroup - first)
            if role.beside:
                return lax.cond(ptx.first_warp(), work, functools.partial(getattr(self, role.beside), 0))
            pl.when(ptx.first_warp() if role.alone else True)(work)

        if not others:
            return take()
        # As two branches in a row, a producer that diverges would make ptxas think that consumers do.
        lax.cond(
            warpgroup >= first + role.warpgroups, lambda: self.play(others, first + role.warpgroups), take
        )

    @abc.abstractmethod
    def produce(self, producer: Index) -> None: ...

    @abc.abstractmethod
    def consume(self, consumer: Index) -> None: ...

    def schedule_tiles[T](
        self,
        fetch: Callable[[Index, WorkTile, NextWork, T], tuple[Index, T]],
        state: T,
        first: int = 0,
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
        """A consumer's loop: `state = work(number, state)` for each tile. Also returns the stop's number."""

        def more(carry: tuple[Index, T]) -> jax.Array:
            self.tiles[carry[0]].wait()
            return ptx.uniform(self.tile(carry[0]).owned) >= 0

        return lax.while_loop(more, lambda c: (c[0] + 1, work(*c)), (jnp.int32(first), state))

    def tile(self, number: Index) -> WorkTile:
        """Consumers read a tile anew at each use, so that none of its fields holds a register for long."""
        return self.tiles[number].get(self.scheduler.blank)

    @classmethod
    def choose[T](cls, table: list[tuning.Row[T]], spec: Spec, k: Any, v: Any, extras: Extras) -> T:
        """The first sizes that serve a call and fit shared memory. Each buffer takes whole kilobytes."""

        def fits(sizes: T) -> bool:
            pipelines = [stages.buffer for stages in cls.pipelines(sizes, k, v).values()]
            buffers = *pipelines, *cls.table_buffers(sizes, extras).values()
            return 1 + sum(pl.cdiv(x.size * x.dtype.itemsize, 1024) for x in buffers) <= _SHARED_KILOBYTES

        return next(
            sizes for sizes in tuning.look_up(table, spec, k, v, extras) if sizes is None or fits(sizes)
        )

    @classmethod
    def launch(
        cls,
        scheduler: TileScheduler,
        sizes: Any,
        reads: Mapping[str, Any],
        writes: Mapping[str, jax.ShapeDtypeStruct],
        updates: Mapping[str, jax.Array] = {},
        pipelines: Mapping[str, Stages] | None = None,
        counter: jax.Array | None = None,
    ) -> tuple[jax.Array, ...]:
        """Runs the kernel. The keys name its fields. Returns what it updated in place, then what it wrote."""
        roles, pipelines = (
            cls.roles(sizes),
            pipelines or cls.pipelines(sizes, reads["k_gmem"], reads["v_gmem"]),
        )
        tiles = Stages(_TILE_STAGES, (32,), jnp.int32, sum(x.followers for x in roles))
        barriers = [
            (s.count, warps) for s in (*pipelines.values(), tiles) for warps in (s.writers, s.readers)
        ]
        assert sum(count for count, _ in barriers) <= 64
        # There is no kilobyte to spare, so the barriers lie behind the tiles.
        control = jax.ShapeDtypeStruct((8, 32), jnp.int32)
        buffers = (
            [stages.buffer for stages in pipelines.values()],
            cls.table_buffers(sizes, scheduler.extras),
            control,
        )
        if counter is None and scheduler.uneven:
            types = jax.ShapeDtypeStruct((1,), jnp.int32)
            _, counter = Launch("jaxflash_counter", _first_ticket, scheduler.grid, types, after=reads).run()
        updated, written = Launch(
            cls.name,
            cls._start,
            operands=(
                scheduler,
                sizes,
                dict(reads),
                [(name, x.fenced) for name, x in pipelines.items()],
                barriers,
            ),
            writes=dict(writes),
            updates={**updates, "counter": counter},
            grid=scheduler.grid,
            warpgroups=sum(x.warpgroups for x in roles),
            scratch=[*jax.tree.map(_in_shared_memory, buffers), ptx.barrier_scratch(barriers)],
        ).run()
        return *(updated[key] for key in updates), *(written[key] for key in writes)

    @classmethod
    def _start(cls, operands: Any, updates: Any, writes: Any, *scratch: Any) -> None:
        (scheduler, sizes, reads, names, barriers), (buffers, tables, control, twins) = operands, scratch
        ready = iter(ptx.init_barriers(control.at[_TILE_STAGES:], twins, barriers))
        stages = zip((*names, ("tiles", False)), (*buffers, control.at[:_TILE_STAGES]), strict=True)
        pipelines = {
            name: Pipeline(buffer, next(ready), next(ready), fenced) for (name, fenced), buffer in stages
        }
        kernel = cls(
            scheduler, sizes, cls.scoring_type(scheduler, tables), **reads, **updates, **writes, **pipelines
        )
        kernel.play(cls.roles(sizes), 0)


def _in_shared_memory(buffer: jax.ShapeDtypeStruct) -> Any:
    return plgpu.SMEM(buffer.shape, buffer.dtype)


def _first_ticket(grid: Index, _: Any, counter: Any) -> None:
    """Each block starts on the ticket of its own number."""
    counter[0] = jnp.int32(grid)
