"""What a tiled kernel knows of its work tiles, however it loads and multiplies them.

A *consumer* is 64 rows of a tile, as the accumulators of four warps hold them.
"""

import abc
import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import is_single
from jaxflash._base.indices import Index, divide
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.mosaic import ptx, tuning
from jaxflash._kernels.mosaic.launch import tunes
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile
from jaxflash._kernels.mosaic.tile_scores import Scoring


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileKernel(abc.ABC):
    scheduler: TileScheduler
    scoring: Scoring
    q_gmem: ptx.Ref  # Each is `[batch, rows, heads, dim]`.
    k_gmem: ptx.Ref
    v_gmem: ptx.Ref

    @property
    def spec(self) -> Spec:
        return self.scheduler.spec

    @property
    def extras(self) -> Extras:
        return self.scheduler.extras

    @property
    def dims(self) -> tuple[int, int]:
        return self.k_gmem.shape[-1], self.v_gmem.shape[-1]

    @property
    def group(self) -> int:
        """The size of a GQA group."""
        return self.q_gmem.shape[2] // self.k_gmem.shape[2]

    def skip(self, consumer: Index) -> Index:
        """How far into a tile a consumer's rows begin, if all its consumers have one head."""
        return 64 * consumer


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryRows(TileKernel):
    """Its tiles are made of queries."""

    @staticmethod
    def scheduler_for(
        spec: Spec, q: Any, k: Any, extras: Extras, tile_rows: int, block_rows: int
    ) -> TileScheduler:
        """The heads of a GQA group share a tile if they can. It is then shorter, so less of it is masked."""
        (batch, q_rows, heads, _), (_, kv_rows, kv_heads, _) = q.shape, k.shape
        group, consumers = heads // kv_heads, pl.cdiv(tile_rows, 64)
        stacked = consumers if group % consumers == 0 else 1
        return TileScheduler(
            *(spec, extras, batch, q_rows, kv_rows),
            side="q",
            tile_rows=tile_rows // stacked,
            block_rows=block_rows,
            head_groups=heads // stacked,
            groups_per_kv=group // stacked,
        )

    def share(self, tile: WorkTile, consumer: Index) -> tuple[Index, Index]:
        """A consumer's head, and how far into the tile its rows begin."""
        if self.scheduler.tile_rows <= 64:
            stacked = self.q_gmem.shape[2] // self.scheduler.head_groups
            return tile.head_group * stacked + consumer, self.skip(0)
        return tile.head_group, self.skip(consumer)

    def first_token(self, tile: WorkTile, consumer: Index) -> Index:
        """The index of a consumer's first row in an array of `[batch * q_rows]`."""
        return self.scheduler.token(tile, "q", tile.top + self.share(tile, consumer)[1])

    def queries_of(self, tile: WorkTile, consumer: Index) -> tuple[ptx.Place, Index]:
        """Where a consumer's queries begin, and how many exist from there on."""
        head, skip = self.share(tile, consumer)
        return (tile.batch, tile.sequence.q.first + tile.top + skip, head), tile.existing - skip

    def results_of(self, tile: WorkTile, consumer: Index) -> tuple[ptx.Place, Index]:
        """Where a consumer's output rows begin, and how many it writes, padding included."""
        return self.queries_of(tile._replace(existing=tile.owned), consumer)

    def keys_from(self, tile: WorkTile, key: Index) -> tuple[ptx.Place, Index]:
        """Where one of the tile's keys lies, and how many exist from there on."""
        kv = tile.sequence.kv
        return (tile.batch, kv.first + key, self.scoring.kv_head(tile)), kv.stop - key


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyRows(TileKernel):
    """Its tiles are some keys of one KV head, and their blocks come from every head of that GQA group."""

    most_heads: ClassVar[float] = math.inf  # Of a head group.
    d_out_gmem: ptx.Ref
    terms_gmem: ptx.Ref
    dk_gmem: Any = None
    dv_gmem: Any = None

    @classmethod
    def scheduler_for(
        cls, spec: Spec, q: Any, k: Any, extras: Extras, tile_rows: int, block_rows: int, at_once: int
    ) -> TileScheduler:
        """A GQA group is cut if it exceeds `most_heads`, or leaves too few tiles for the CTAs `at_once`."""
        (batch, q_rows, heads, _), (_, kv_rows, kv_heads, _) = q.shape, k.shape
        enough = tuning.LEAST_WAVES * at_once / (batch * pl.cdiv(kv_rows, tile_rows)) if tunes() else 0
        choices = [
            n for n in range(kv_heads, heads + 1, kv_heads) if heads % n == 0 and heads <= n * cls.most_heads
        ]
        return TileScheduler(
            *(spec, extras, batch, q_rows, kv_rows),
            side="kv",
            tile_rows=tile_rows,
            block_rows=block_rows,
            head_groups=next((n for n in choices if n >= enough), heads),
            groups_per_kv=1,
        )

    @staticmethod
    def gradient_type(scheduler: TileScheduler, x: Any) -> jax.ShapeDtypeStruct:
        """That of dK or dV. With cut groups or splits, fp32 `[batch, kv_rows, parts, dim]`, to be summed."""
        parts = scheduler.head_groups * scheduler.parts
        dtype = x.dtype if parts == x.shape[2] else jnp.float32
        return jax.ShapeDtypeStruct((*x.shape[:2], parts, x.shape[3]), dtype)

    @property
    def heads(self) -> int:
        """How many query heads a head group has."""
        return self.q_gmem.shape[2] // self.scheduler.head_groups

    def kv_head(self, tile: WorkTile) -> Index:
        return divide(tile.head_group, self.scheduler.head_groups // self.k_gmem.shape[2])[0]

    def block(self, left: Index) -> tuple[Index, Index]:
        """The block of queries, and the head within its group, for the step that has `left` steps after it.

        Blocks go backwards, so that under a causal mask all tiles start from the same queries, and
        find them in the L2 cache.
        """
        return divide(left, self.heads)

    def store_gradient(
        self, target: ptx.Ref, tile: WorkTile, skip: Index, gradient: jax.Array, left: Index
    ) -> None:
        """Stores a consumer's rows of dK or dV, from column `left` on."""
        parts = self.scheduler.parts
        part = tile.head_group if is_single(parts) else tile.head_group * parts + tile.split
        place = tile.batch, tile.sequence.kv.first + tile.top + skip, part
        rows = ptx.from_place(ptx.columns_of(target, left, gradient.shape[1]), place)
        ptx.store_rows(*rows, tile.owned - skip, gradient.astype(target.dtype))
