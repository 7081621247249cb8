"""What the Ampere kernels share. Each follows FlashAttention-2 (Dao 2023, arXiv:2307.08691).

Every warp both loads and multiplies. A CTA takes one work tile, and an SM runs two or more at once, so that
the tensor cores have work while one CTA waits. Only split-KV has persistent CTAs.
"""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxflash._base.indices import Index, Typed
from jaxflash._core.options import traits
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.ampere import ptx, tuning
from jaxflash._kernels.ampere.tuning import Tiles
from jaxflash._kernels.mosaic.launch import Launch, launcher
from jaxflash._kernels.mosaic.tile_kernel import TileKernel
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile
from jaxflash._kernels.mosaic.tile_scores import Patch, Scoring

type Buffers = dict[str, jax.ShapeDtypeStruct]


class Heads(NamedTuple):
    """The head dims of a call, the dtype in which it multiplies, and whether its values lie in its keys."""

    dim: int
    v_dim: int
    dtype: Any
    latent: bool

    @staticmethod
    def of(spec: Spec, q: Typed, v: Typed) -> "Heads":
        dtype = jnp.dtype(jnp.bfloat16) if q.dtype.itemsize == 1 else q.dtype
        return Heads(q.shape[-1], pl.cdiv(spec.v_dim(v), 8) * 8, dtype, spec.latent)

    def buffer(self, stages: int, rows: int, columns: int) -> jax.ShapeDtypeStruct:
        return ptx.padded_type(stages, rows, columns, self.dtype)


@dataclasses.dataclass(frozen=True)
class DirectScoring(Scoring):
    """A bias, a mask and segment ids come from global memory, and take no shared memory."""

    def read_operand(self, name: str, patch: Patch) -> jax.Array:
        table, tile = getattr(self.scheduler.extras, name), patch.tile
        corner = (tile.top + patch.skip, patch.block)[:: -1 if self.transposed else 1]
        ends, width = (tile.sequence.q.stop, tile.sequence.kv.stop), self.scheduler.block_rows
        return ptx.read_window(
            table.data, table.plane(tile.batch, patch.head), corner, ends, width, self.transposed
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel(TileKernel):
    """A subclass adds a field for each array and buffer, and says what a CTA does with a work tile."""

    name: ClassVar[str]
    sizes: Tiles
    cta: ptx.Cta
    repeats: tuple[Index, Index, int]  # See `Cta.repeats`.

    @classmethod
    @abc.abstractmethod
    def buffers(cls, sizes: Any, heads: Heads) -> Buffers:
        """Its shared memory, by the names of the fields."""

    @classmethod
    @abc.abstractmethod
    def registers(cls, sizes: Any, heads: Heads) -> tuple[float, float]:
        """How many a thread needs for its sums, and for its scores."""

    def work(self, tile: WorkTile) -> None:
        """What `run` does with a tile, unless a subclass has its own."""
        raise NotImplementedError

    def run(self) -> None:
        self.scheduler.own_tile(self.work)

    @classmethod
    def scoring_for(cls, scheduler: Any, sizes: Any) -> Scoring:
        return DirectScoring(scheduler)

    @classmethod
    def copies_of_scores(cls, spec: Spec, extras: Extras) -> int:
        """An option may hold a tile of its own beside each."""
        is_busy = traits(spec, extras).takes_registers or extras.shifts_scores or extras.sparse
        return 1 + is_busy + (bool(spec.learned_arrays) or (extras.bias is not None and extras.sparse))

    @classmethod
    def first_fit[T: Tiles](cls, table: Sequence[T], spec: Spec, extras: Extras, heads: Heads) -> T | None:
        target = launcher.get().target
        budget = tuning.SM100_REGISTERS if (target.capability or "").startswith("10.") else tuning.REGISTERS
        if heads.dtype.itemsize == 4:
            budget, table = (
                tuning.FP32_REGISTERS,
                [x for x in table if x.rows * x.block <= tuning.FP32_SCORES],
            )
        copies, kilobytes = cls.copies_of_scores(spec, extras), target.shared_kilobytes

        def fits(sizes: T) -> bool:
            """Mosaic begins each buffer at a whole kilobyte, and adds a byte. The driver takes one more."""
            sums, scores = cls.registers(sizes, heads)
            used = sum(pl.cdiv(x.size * x.dtype.itemsize, 1024) for x in cls.buffers(sizes, heads).values())
            is_last = sizes is table[-1] and sums < budget
            return (sums + copies * scores <= budget or is_last) and sizes.ctas * (used + 2) <= kilobytes + 1

        return next(filter(fits, table), None)

    @classmethod
    def choose[T: Tiles](cls, table: Sequence[T], spec: Spec, extras: Extras, heads: Heads) -> T:
        if (sizes := cls.first_fit(table, spec, extras, heads)) is None:
            raise ValueError(
                f"At head dims {heads.dim} and {heads.v_dim}, the {heads.dtype} kernel {cls.name} needs more "
                f"than this GPU's {launcher.get().target.shared_kilobytes} KB of shared memory. Cast q, k "
                "and v to bfloat16 or float16."
            )
        return sizes

    @classmethod
    def launch(
        cls,
        scheduler: TileScheduler,
        sizes: Tiles,
        heads: Heads,
        reads: Mapping[str, Any],
        writes: Mapping[str, Any],
        updates: Mapping[str, Any] = {},
        ctas: int | None = None,
    ) -> tuple[Any, ...]:
        """Runs the kernel. The keys name its fields. Returns what it updated in place, then what it wrote."""
        buffers = {name: plgpu.SMEM(x.shape, x.dtype) for name, x in cls.buffers(sizes, heads).items()}
        updated, written = Launch(
            cls.name,
            cls._start,
            operands=(scheduler, sizes, dict(reads)),
            writes=dict(writes),
            updates=dict(updates),
            grid=scheduler.count if ctas is None else ctas,
            warpgroups=sizes.warpgroups if sizes.warpgroups > 1 else None,
            scratch=[buffers, ptx.barrier_scratch(sizes.warpgroups)],
            exact=heads.dtype.itemsize == 4 and not scheduler.spec.tf32,
        ).run()
        return *(updated[key] for key in updates), *(written[key] for key in writes)

    @classmethod
    def _start(cls, operands: Any, updates: Any, writes: Any, buffers: Any, barriers: Any) -> None:
        scheduler, sizes, reads = operands
        cta, fields = ptx.Cta(sizes.warpgroups, barriers), reads | updates | writes | buffers
        scoring, repeats = cls.scoring_for(scheduler, sizes), cta.repeats(sizes.rows)
        cls(scheduler=scheduler, scoring=scoring, sizes=sizes, cta=cta, repeats=repeats, **fields).run()

    def skip(self, consumer: Index) -> Index:
        return 64 * consumer - self.repeats[0]

    @property
    def column_share(self) -> tuple[Index, int]:
        """Which share of a result's columns this warp has, and of how many."""
        return self.repeats[1:]

    def own_columns(self, total: int) -> tuple[Index, int]:
        """This warp's first column of a result, and its count of them. The last two shares may overlap."""
        number, count = self.column_share
        width = pl.cdiv(total, 8 * count) * 8
        return 0 if count == 1 else jnp.minimum(number * width, total - width), width

    def matmul(self, lefts: Sequence[Any], right: Any, onto: Any = None) -> list[jax.Array]:
        """`ptx.matmul`, which rounds tiles to the dtype of `right`."""
        lefts = [a if isinstance(a, ptx.Padded) else a.astype(right.dtype) for a in lefts]
        return ptx.matmul(lefts, right, onto, self.spec.tf32)

    def held(self, buffer: Any) -> list[ptx.Padded]:
        """Each consumer's rows of an array that the tile holds."""
        return [ptx.stage_of(buffer, consumer) for consumer in range(self.sizes.consumers)]

    def land(self, source: ptx.Ref, *stages: ptx.Padded) -> None:
        """What a thread does between `Cta.wait` and `Cta.sync` for stages from `source`."""
        for stage in stages if source.dtype.itemsize == 1 else ():
            self.cta.widen(stage)
