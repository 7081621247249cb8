"""What the Q-stationary kernels share: they hold a tile of queries while blocks of K and V stream by."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Flag, Index, Typed
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import extents, ptx
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Pipeline, Stages
from jaxflash._kernels.hopper.score_operands import StagedScoring, operand_buffers
from jaxflash._kernels.hopper.tuning import QueryTiles, Row
from jaxflash._kernels.hopper.warp_specialized import Kernel
from jaxflash._kernels.mosaic.tile_kernel import QueryRows
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, WorkTile
from jaxflash._kernels.mosaic.tile_scores import Patch

type Stream = tuple[Pipeline, Any]  # A pipeline, and the array that fills it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryKernel(QueryRows, Kernel[QueryTiles]):
    """Each consumer has 64 queries of one head, in a stage of its own."""

    registers: ClassVar = {1: (None, None), 2: (40, 232), 3: (32, 160), 4: (32, 112)}
    scoring: StagedScoring
    queries: Pipeline

    @classmethod
    def operand_buffers(cls, sizes: QueryTiles, extras: Extras) -> dict[str, jax.ShapeDtypeStruct]:
        return operand_buffers(extras, sizes.stages[1], sizes.consumers, (64, sizes.keys))

    @classmethod
    def run(
        cls,
        spec: Spec,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        extras: Extras,
        table: Sequence[Row[Any]],
        writes: Mapping[str, Any],
        reads: Mapping[str, Any] = {},
        updates: Mapping[str, Any] = {},
    ) -> tuple[jax.Array, ...]:
        """Launches the kernel, with what a subclass adds to the fields above."""
        sizes = cls.choose(table, spec, k, v, extras)
        scheduler = cls.scheduler_for(spec, q, k, extras, 64 * sizes.consumers, sizes.keys)
        reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, **reads}
        return cls.launch(scheduler.planned(), sizes, reads, writes, updates)

    def extent_of_keys(self, tile: WorkTile, key: Index, masked: Flag) -> ptx.Extent:
        """Which rows of the block from `key` on to fetch, where a padded one must land as zeros."""
        (_, _, kv_head), count = self.keys_from(tile, key)
        count = count if self.scheduler.ragged("kv") else None
        return extents.of_keys(self.scheduler, tile, kv_head, self.group, key, count, masked)

    def fetch_queries(self, number: Index, tile: WorkTile, *streams: Stream) -> None:
        """Fills every consumer's stage, in each pipeline from its array."""

        @pl.loop(0, self.sizes.consumers)
        def _(consumer: Index) -> None:
            place, count = self.queries_of(tile, consumer)
            for pipeline, source in streams:
                stage = pipeline[number * self.sizes.consumers + consumer].acquire()
                stage.fetch(source, place, count if self.scheduler.ragged("q") else None)

    def prefetch(self, tile: WorkTile, *sources: Any) -> None:
        """Draws the tile's rows of each array into the L2 cache."""

        @pl.loop(0, self.sizes.consumers)
        def _(consumer: Index) -> None:
            for source in sources:
                ptx.prefetch_rows(source, self.queries_of(tile, consumer)[0], 64)


@dataclasses.dataclass(frozen=True)
class QStationary(QueryKernel):
    """A stage holds a whole block of K, or of V."""

    keys: Pipeline
    values: Pipeline

    @classmethod
    def pipelines(cls, sizes: QueryTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        (q_stages, k_stages, v_stages), everyone = sizes.stages, WARPGROUP * sizes.consumers
        return {
            "queries": Stages.of_matrices(q_stages * sizes.consumers, 64, k.shape[-1], k.dtype, WARPGROUP),
            "keys": Stages.of_matrices(k_stages, sizes.keys, k.shape[-1], k.dtype, everyone),
            "values": Stages.of_matrices(v_stages, sizes.keys, v.shape[-1], v.dtype, everyone),
        }

    def patch(self, tile: WorkTile, consumer: Index, step: Index, key: Index) -> Patch:
        return Patch(tile, *self.share(tile, consumer), key, self.keys[step], consumer)

    def fetch_keys(self, step: Index, tile: WorkTile, key: Index, masked: Flag, count: ptx.Extent) -> None:
        """Fills a step's stage with the block that begins at `key`, and with its bias or mask."""
        stage = self.keys[step].acquire()
        self.scoring.fetch(lambda consumer: self.patch(tile, consumer, step, key), masked)
        if self.scoring.buffers:
            stage.full.await_copies()
        stage.fetch(self.k_gmem, self.keys_from(tile, key)[0], count)

    def fetch_in_order(
        self,
        held: Sequence[Stream],
        streamed: Sequence[Stream],
        prefetched: Sequence[Any] = (),
        after_tile: Callable[[Index, WorkTile], None] = lambda *_: None,
    ) -> None:
        """A whole producer. Queries' arrays are `held` for a tile, and keys' are `streamed` behind K."""

        def fetch(number: Index, tile: WorkTile, next_work: NextWork, step: Index) -> tuple[Index, Index]:
            self.prefetch(tile, *(source for _, source in held), *prefetched)

            def block(visit: Index, _: None) -> None:
                key = self.scheduler.block_row(tile, visit)
                masked = visit < tile.range.masked_blocks
                extent = self.extent_of_keys(tile, key, masked)
                self.fetch_keys(step + visit, tile, key, masked, extent)
                for pipeline, source in streamed:
                    pipeline[step + visit].acquire().fetch(source, self.keys_from(tile, key)[0], extent)
                # The tile is read anew, or its addresses would be worked out before the loop, and spill.
                pl.when(visit == 0)(lambda: self.fetch_queries(number, self.tile(number), *held))

            work_index, _ = next_work.during(tile.range.blocks, block, None)
            after_tile(number, tile)
            return work_index, step + tile.range.blocks

        self.schedule_tiles(fetch, jnp.int32(0))

    def patch_in_order(self, number: Index, consumer: Index, first: Index, block: Index) -> Patch:
        """That of a block from `fetch_in_order`, in the tile that begins at step `first`."""
        tile = self.tile(number)
        return self.patch(tile, consumer, first + block, self.scheduler.block_row(tile, block))


@dataclasses.dataclass(frozen=True)
class GradientKernel(QStationary):
    """A Q-stationary kernel of the backward, which holds the queries' dO too."""

    d_out_gmem: ptx.Ref
    terms_gmem: ptx.Ref
    d_outs: Pipeline

    @classmethod
    def pipelines(cls, sizes: QueryTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        d_outs = Stages.of_matrices(sizes.stages[0] * sizes.consumers, 64, v.shape[-1], v.dtype, WARPGROUP)
        return super().pipelines(sizes, k, v) | {"d_outs": d_outs}
