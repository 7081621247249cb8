"""What the two kernels share that hold a tile of queries while blocks of keys and values stream by."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
from jax.experimental import pallas as pl

from jaxflash.kernels.hopper import ptx
from jaxflash.kernels.hopper.kernel import Kernel
from jaxflash.kernels.hopper.rings import WARPGROUP, Ring, Slots, divide
from jaxflash.kernels.hopper.schedule import Schedule, Tile
from jaxflash.kernels.hopper.tuning import QueryTiles
from jaxflash.sequences import Index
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
    def run(
        cls,
        spec: Spec,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        extras: Extras,
        sizes: QueryTiles,
        writes: Mapping[str, jax.ShapeDtypeStruct],
        reads: Mapping[str, Any] = {},
        rings: Mapping[str, Slots] = {},
    ) -> tuple[jax.Array, ...]:
        """Launches the kernel, with what a subclass adds to the fields above."""
        (batch, q_rows, heads, dim), (_, kv_rows, kv_heads, v_dim) = q.shape, v.shape
        group, everyone = heads // kv_heads, WARPGROUP * sizes.consumers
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
        q_slots, k_slots, v_slots = sizes.slots
        rings = {
            "queries": Slots.of_matrices(q_slots * sizes.consumers, 64, dim, q.dtype, WARPGROUP),
            "keys": Slots.of_matrices(k_slots, sizes.keys, dim, k.dtype, everyone),
            "values": Slots.of_matrices(v_slots, sizes.keys, v_dim, v.dtype, everyone),
            **rings,
        }
        return cls.launch(schedule, sizes, rings, {"q_gmem": q, "k_gmem": k, "v_gmem": v, **reads}, writes)

    def share(self, tile: Tile, consumer: Index) -> tuple[Index, Index]:
        """A consumer's head, and how far into the tile its rows begin."""
        stacked = self.schedule.tile_rows == 64
        return (tile.lane * self.sizes.consumers + consumer, 0) if stacked else (tile.lane, 64 * consumer)

    def queries_of(self, tile: Tile, consumer: Index) -> tuple[ptx.Place, Index]:
        """Where a consumer's queries begin, and how many exist from there on."""
        head, skip = self.share(tile, consumer)
        return (tile.batch, tile.sequence.q.first + tile.top + skip, head), tile.existing - skip

    def keys_from(self, tile: Tile, key: Index) -> tuple[ptx.Place, Index]:
        """Where one of the tile's keys lies, and how many exist from there on."""
        kv = tile.sequence.kv
        return (tile.batch, kv.first + key, divide(tile.lane, self.schedule.siblings)[0]), kv.stop - key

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

    def mask(self, scores: jax.Array, tile: Tile, consumer: Index, key: Index) -> jax.Array:
        """Hides what a consumer's queries do not see of the block that begins at `key`."""
        begin, end = tile.sequence.keys_seen(tile.top + self.share(tile, consumer)[1] + ptx.row_index())
        return ptx.hide_outside(scores, None if tile.sequence.low is None else begin - key, end - key)
