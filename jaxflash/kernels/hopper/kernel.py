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

from jaxflash.indices import Index
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.launching import Launch
from jaxflash.kernels.hopper.rings import WARPGROUP, Ring, Slots
from jaxflash.kernels.hopper.schedule import Claim, Schedule, Tile
from jaxflash.kernels.hopper.scoring import Scoring
from jaxflash.spec import Extras, Spec

_SHARED_KILOBYTES = 226  # Mosaic accepts 227, but takes one byte for itself, and the launch then fails.
_TILE_SLOTS = 4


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
    """A subclass adds a field for each array and ring, and says what the two roles do."""

    name: ClassVar[str]
    registers: ClassVar[Mapping[int, tuple[int, int]]]  # The producer's and a consumer's, by their number.
    scoring_type: ClassVar[type[Scoring]] = Scoring
    schedule: Schedule
    sizes: Any
    scoring: Scoring
    tiles: Ring  # The producer announces each tile here. One that owns -1 rows means stop.
    counter: Any  # Of tickets, if tiles differ in cost.

    @classmethod
    @abc.abstractmethod
    def rings(cls, sizes: Any, k: Any, v: Any) -> dict[str, Slots]:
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

    def announce[T](
        self,
        fetch: Callable[[Index, Tile, Claim, T], tuple[Index, T]],
        state: T,
        first: int = 0,
    ) -> T:
        """The producer's loop, which numbers the tiles from `first`. See `Schedule.each_tile`."""

        def visit(tile: Tile, claim: Claim, carry: tuple[Index, T]) -> tuple[Index, tuple[Index, T]]:
            number, state = carry
            self.tiles[number].send(tile)
            ticket, state = fetch(number, tile, claim, state)
            return ticket, (number + 1, state)

        number, state = self.schedule.each_tile(self.counter, visit, (jnp.int32(first), state))
        self.tiles[number].send(self.schedule.blank._replace(owned=-1))
        return state

    def follow[T](self, work: Callable[[Index, T], T], state: T, first: int = 0) -> tuple[Index, T]:
        """A consumer's loop: `state = work(number, state)` for each tile. Also returns the stop's number."""

        def more(carry: tuple[Index, T]) -> jax.Array:
            self.tiles[carry[0]].wait()
            return ptx.uniform(self.tile(carry[0]).owned) >= 0

        return lax.while_loop(more, lambda c: (c[0] + 1, work(*c)), (jnp.int32(first), state))

    def tile(self, number: Index) -> Tile:
        """Consumers read a tile anew at each use, so that none of its fields holds a register for long."""
        return self.tiles[number].get(self.schedule.blank)

    @classmethod
    def choose[T](cls, table: list[tuning.Row[T]], spec: Spec, k: Any, v: Any, extras: Extras) -> T:
        """The first sizes that serve a call and fit shared memory. Each buffer takes whole kilobytes."""

        def fits(sizes: T) -> bool:
            rings = [slots.buffer for slots in cls.rings(sizes, k, v).values()]
            buffers = *rings, *cls.table_buffers(sizes, extras).values()
            return 1 + sum(pl.cdiv(x.size * x.dtype.itemsize, 1024) for x in buffers) <= _SHARED_KILOBYTES

        return next(
            sizes for sizes in tuning.look_up(table, spec, k, v, extras) if sizes is None or fits(sizes)
        )

    @classmethod
    def launch(
        cls,
        schedule: Schedule,
        sizes: Any,
        reads: Mapping[str, Any],
        writes: Mapping[str, jax.ShapeDtypeStruct],
        updates: Mapping[str, jax.Array] = {},
        rings: Mapping[str, Slots] | None = None,
        counter: jax.Array | None = None,
    ) -> tuple[jax.Array, ...]:
        """Runs the kernel. The keys name its fields. Returns what it updated in place, then what it wrote."""
        roles, rings = cls.roles(sizes), rings or cls.rings(sizes, reads["k_gmem"], reads["v_gmem"])
        tiles = Slots(_TILE_SLOTS, (32,), jnp.int32, sum(x.followers for x in roles))
        barriers = [(s.count, warps) for s in (*rings.values(), tiles) for warps in (s.writers, s.readers)]
        assert sum(count for count, _ in barriers) <= 64
        # There is no kilobyte to spare, so the barriers lie behind the tiles.
        control = jax.ShapeDtypeStruct((8, 32), jnp.int32)
        buffers = (
            [slots.buffer for slots in rings.values()],
            cls.table_buffers(sizes, schedule.extras),
            control,
        )
        if counter is None and schedule.uneven:
            types = jax.ShapeDtypeStruct((1,), jnp.int32)
            _, counter = Launch("jaxflash_counter", _first_ticket, schedule.grid, types, after=reads).run()
        updated, written = Launch(
            cls.name,
            cls._start,
            operands=(
                schedule,
                sizes,
                dict(reads),
                [(name, x.fenced) for name, x in rings.items()],
                barriers,
            ),
            writes=dict(writes),
            updates={**updates, "counter": counter},
            grid=schedule.grid,
            warpgroups=sum(x.warpgroups for x in roles),
            scratch=[*jax.tree.map(_in_shared_memory, buffers), ptx.barrier_scratch(barriers)],
        ).run()
        return *(updated[key] for key in updates), *(written[key] for key in writes)

    @classmethod
    def _start(cls, operands: Any, updates: Any, writes: Any, *scratch: Any) -> None:
        (schedule, sizes, reads, names, barriers), (buffers, tables, control, twins) = operands, scratch
        ready = iter(ptx.init_barriers(control.at[_TILE_SLOTS:], twins, barriers))
        slots = zip((*names, ("tiles", False)), (*buffers, control.at[:_TILE_SLOTS]), strict=True)
        rings = {name: Ring(buffer, next(ready), next(ready), fenced) for (name, fenced), buffer in slots}
        kernel = cls(
            schedule, sizes, cls.scoring_type(schedule, tables), **reads, **updates, **writes, **rings
        )
        kernel.play(cls.roles(sizes), 0)


def _in_shared_memory(buffer: jax.ShapeDtypeStruct) -> Any:
    return plgpu.SMEM(buffer.shape, buffer.dtype)


def _first_ticket(grid: Index, _: Any, counter: Any) -> None:
    """Each block starts on the ticket of its own number."""
    counter[0] = jnp.int32(grid)
