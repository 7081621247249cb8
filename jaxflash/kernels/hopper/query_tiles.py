"""What the kernels share that hold a tile of queries while blocks of keys and values stream by."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from jax.experimental import pallas as pl

from jaxflash.indices import Index
from jaxflash.kernels.hopper import extents, ptx
from jaxflash.kernels.hopper.kernel import Kernel
from jaxflash.kernels.hopper.rings import WARPGROUP, Ring, Slots
from jaxflash.kernels.hopper.schedule import Schedule, Tile
from jaxflash.kernels.hopper.scoring import Patch, table_buffers
from jaxflash.kernels.hopper.tuning import QueryTiles, Row
from jaxflash.spec import Extras, Spec


@dataclasses.dataclass(frozen=True)
class QueryKernel(Kernel):
    """Each consumer has 64 queries of one head, in a slot of its own."""

    registers: ClassVar = {2: (40, 232), 3: (32, 160), 4: (32, 112)}
    sizes: QueryTiles
    q_gmem: Any
    k_gmem: Any
    v_gmem: Any
    queries: Ring
    keys: Ring
    values: Ring

    @classmethod
    def rings(cls, sizes: QueryTiles, k: Any, v: Any) -> dict[str, Slots]:
        (q_slots, k_slots, v_slots), everyone = sizes.slots, WARPGROUP * sizes.consumers
        return {
            "queries": Slots.of_matrices(q_slots * sizes.consumers, 64, k.shape[-1], k.dtype, WARPGROUP),
            "keys": Slots.of_matrices(k_slots, sizes.keys, k.shape[-1], k.dtype, everyone),
            "values": Slots.of_matrices(v_slots, sizes.keys, v.shape[-1], v.dtype, everyone),
        }

    @classmethod
    def table_buffers(cls, sizes: QueryTiles, extras: Extras) -> dict[str, jax.ShapeDtypeStruct]:
        return table_buffers(extras, sizes.slots[1], sizes.consumers, (64, sizes.keys))

    @classmethod
    def run(
        cls,
        spec: Spec,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        extras: Extras,
        table: list[Row[QueryTiles]],
        writes: Mapping[str, Any],
        reads: Mapping[str, Any] = {},
        updates: Mapping[str, Any] = {},
    ) -> tuple[jax.Array, ...]:
        """Launches the kernel, with what a subclass adds to the fields above."""
        (batch, q_rows, heads, _), (_, kv_rows, kv_heads, _) = q.shape, v.shape
        group, sizes = heads // kv_heads, cls.choose(table, spec, k, v, extras)
        # Heads that share their keys share a tile if they can. It is then shorter, so less of it is masked.
        stacked = sizes.consumers if group % sizes.consumers == 0 else 1
        schedule = Schedule(
            *(spec, extras, batch, q_rows, kv_rows),
            side="q",
            tile_rows=64 * sizes.consumers // stacked,
            block_rows=sizes.keys,
            lanes=heads // stacked,
            siblings=group // stacked,
        )
        reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, **reads}
        return cls.launch(schedule.planned(), sizes, reads, writes, updates)

    def share(self, tile: Tile, consumer: Index) -> tuple[Index, Index]:
        """A consumer's head, and how far into the tile its rows begin."""
        stacked = self.schedule.tile_rows == 64
        return (tile.lane * self.sizes.consumers + consumer, 0) if stacked else (tile.lane, 64 * consumer)

    def first_token(self, tile: Tile, consumer: Index) -> Index:
        """The `Schedule.token` of a consumer's first row."""
        return self.schedule.token(tile, "q", tile.top + self.share(tile, consumer)[1])

    def patch(self, tile: Tile, consumer: Index, step: Index, key: Index) -> Patch:
        return Patch(tile, *self.share(tile, consumer), key, self.keys[step], consumer)

    def queries_of(self, tile: Tile, consumer: Index) -> tuple[ptx.Place, Index]:
        """Where a consumer's queries begin, and how many exist from there on."""
        head, skip = self.share(tile, consumer)
        return (tile.batch, tile.sequence.q.first + tile.top + skip, head), tile.existing - skip

    def results_of(self, tile: Tile, consumer: Index) -> tuple[ptx.Place, Index]:
        """The same, but for how many rows it writes."""
        return self.queries_of(tile._replace(existing=tile.owned), consumer)

    def keys_from(self, tile: Tile, key: Index) -> tuple[ptx.Place, Index]:
        """Where one of the tile's keys lies, and how many exist from there on."""
        kv = tile.sequence.kv
        return (tile.batch, kv.first + key, self.scoring.kv_head(tile)), kv.stop - key

    def extent_of_keys(self, tile: Tile, key: Index, masked: Any) -> ptx.Extent:
        """Which rows to fetch of a block that is to be weighted."""
        (_, _, kv_head), count = self.keys_from(tile, key)
        group, count = (
            self.q_gmem.shape[2] // self.k_gmem.shape[2],
            count if self.schedule.ragged("kv") else None,
        )
        return extents.of_keys(self.schedule, tile, kv_head, group, key, count, masked)

    def fetch_keys(self, step: Index, tile: Tile, key: Index, masked: Any, count: ptx.Extent) -> None:
        """Fills a step's slot with the block that begins at `key`, and with its tables."""
        slot = self.keys[step].acquire()
        self.scoring.fetch(lambda consumer: self.patch(tile, consumer, step, key), masked)
        if self.scoring.buffers:
            slot.full.await_copies()
        slot.fetch(self.k_gmem, self.keys_from(tile, key)[0], count)

    def fetch_queries(self, number: Index, tile: Tile, *streams: tuple[Ring, Any]) -> None:
        """Fills every consumer's slot, in each ring from its array."""

        @pl.loop(0, self.sizes.consumers)
        def _(consumer: Index) -> None:
            place, count = self.queries_of(tile, consumer)
            for ring, source in streams:
                slot = ring[number * self.sizes.consumers + consumer].acquire()
                slot.fetch(source, place, count if self.schedule.ragged("q") else None)

    def prefetch(self, tile: Tile, *sources: Any) -> None:
        """Draws the tile's rows of each array into the L2 cache."""

        @pl.loop(0, self.sizes.consumers)
        def _(consumer: Index) -> None:
            for source in sources:
                ptx.prefetch_rows(source, self.queries_of(tile, consumer)[0], 64)


@dataclasses.dataclass(frozen=True)
class GradientKernel(QueryKernel):
    """It holds the queries' dO too."""

    d_out_gmem: Any
    terms_gmem: Any
    d_outs: Ring

    @classmethod
    def rings(cls, sizes: QueryTiles, k: Any, v: Any) -> dict[str, Slots]:
        d_outs = Slots.of_matrices(sizes.slots[0] * sizes.consumers, 64, v.shape[-1], v.dtype, WARPGROUP)
        return super().rings(sizes, k, v) | {"d_outs": d_outs}
