"""The forward for a paged cache, and for any call with few queries and many keys.

Its consumers are the ordinary ones. But a tile holds a whole group of heads and may meet only a part of the
keys, and the producer is a warpgroup that gathers row by row, so that a page may have any size. An fp8
cache lands in rings of its own, from which one more warpgroup widens it.
"""

import dataclasses
import functools
import os
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash.indices import Index, divide
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.attending import Attending
from jaxflash.kernels.hopper.kernel import Role
from jaxflash.kernels.hopper.merge import merge
from jaxflash.kernels.hopper.rings import WARPGROUP, Ring, Slots
from jaxflash.kernels.hopper.schedule import Claim, Tile
from jaxflash.kernels.hopper.scoring import Patch, Scoring
from jaxflash.kernels.hopper.split_schedule import SplitSchedule
from jaxflash.scores import Scorer, read_sink
from jaxflash.splitting import Splitting


def split_forward(
    splitting: Splitting, q: jax.Array, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, jax.Array]:
    spec, extras = splitting.spec, splitting.extras
    v_dim = v.shape[-1] if spec.paging is None else spec.paging.v_dim
    shapes = (jax.ShapeDtypeStruct((*k.shape[:-1], dim), q.dtype) for dim in (k.shape[-1], v_dim))
    table = tuning.split_forward(few_rows=splitting.most_rows <= 64, fp8=k.dtype != q.dtype)
    sizes = _SplitForward.choose(table, spec, k_like := next(shapes), v_like := next(shapes), extras)
    schedule = SplitSchedule(
        *(spec, extras, splitting.batch, splitting.q_rows, splitting.kv_rows),
        side="q",
        tile_rows=64 * sizes.consumers,
        block_rows=sizes.keys,
        lanes=splitting.kv_heads,
        siblings=1,
        group=splitting.group,
        v_dim=v_dim,
    )
    tickets, counter = schedule.tabulate()
    reads = {
        "q_gmem": q.reshape(-1, q.shape[-1]),
        "k_gmem": k.reshape(-1, *k.shape[2:]),
        "v_gmem": v.reshape(-1, *v.shape[2:]),
        "table_gmem": tickets,
    }
    rows, partial_rows = len(reads["q_gmem"]), splitting.partial_rows
    writes = {
        "out_gmem": jax.ShapeDtypeStruct((rows, v_dim), spec.out_dtype),
        "lse_gmem": jax.ShapeDtypeStruct((rows,), jnp.float32),
    }
    if partial_rows:
        writes["partial_out_gmem"] = jax.ShapeDtypeStruct((partial_rows, v_dim), jnp.float32)
        writes["partial_lse_gmem"] = jax.ShapeDtypeStruct((partial_rows,), jnp.float32)
    rings = _SplitForward.rings(sizes, k_like, v_like)
    out, lse, *partials = _SplitForward.launch(schedule, sizes, reads, writes, rings=rings, counter=counter)
    if partials:
        out, lse = merge(schedule, tickets, (partials[0], partials[1]), (out, lse))
    return out.reshape(*q.shape[:3], v_dim), lse.reshape(q.shape[:3])


@dataclasses.dataclass(frozen=True)
class _GroupScoring(Scoring):
    """Each row has a head of its own. A patch's slot tells which of its keys lie in no page."""

    schedule: SplitSchedule

    def scorer(self, tile: Tile, head: Index) -> Scorer:
        spec, extras = self.schedule.spec, self.schedule.extras
        return Scorer.read(spec, extras, tile.batch, tile.sequence, head, tile.lane, ptx.gather_column)

    def sink(self, tile: Tile, head: Index) -> jax.Array | None:
        sink = read_sink(self.schedule.extras, tile.batch, head, ptx.gather_column)
        return None if sink is None else jnp.where(tile.split == 0, sink, -jnp.inf)

    def held(self, patch: Patch) -> jax.Array:
        """Spare rows repeat the last query's place, so that they too meet a key in the edge blocks."""
        row = jnp.minimum(patch.skip + ptx.row_index(), jnp.maximum(patch.tile.existing - 1, 0))
        return divide(patch.tile.top + row, self.schedule.group)[0]

    def hide_always(self, scores: jax.Array, patch: Patch) -> jax.Array:
        return (
            scores
            if self.schedule.spec.paging is None or os.environ.get("X_NOHIDE")
            else ptx.hide_absent(scores, patch.slot.ref)
        )


@dataclasses.dataclass(frozen=True)
class _SplitForward(Attending):
    name = "jaxflash_split_forward"
    scoring_type = _GroupScoring
    # For the producer, a consumer and the widener, by the number of consumers and of wideners.
    split_registers: ClassVar = {
        (1, 0): (None, None, None),
        (2, 0): (56, 224, None),
        (3, 0): (32, 160, None),
        (1, 1): (96, 240, 160),
        (2, 1): (40, 208, 56),
    }
    schedule: SplitSchedule
    sizes: tuning.SplitTiles
    table_gmem: Any
    present: Ring  # Travels with `keys`. Its slots are so many that none is overwritten early.
    partial_out_gmem: Any = None
    partial_lse_gmem: Any = None
    raw_keys: Ring | None = None
    raw_values: Ring | None = None

    @classmethod
    def rings(cls, sizes: Any, k: Any, v: Any) -> dict[str, Slots]:
        rings = {
            name: dataclasses.replace(x, writers=WARPGROUP) for name, x in super().rings(sizes, k, v).items()
        }
        rings["present"] = Slots(sizes.raw + sizes.slots[1] + 1, (sizes.keys,), jnp.int8, WARPGROUP)
        for name, x in (("raw_keys", k), ("raw_values", v)) if sizes.raw else ():
            shape = sizes.keys, pl.cdiv(x.shape[-1], 2 * ptx.PANEL) * 2 * ptx.PANEL
            rings[name] = Slots(sizes.raw, shape, jnp.float8_e4m3fn, WARPGROUP, WARPGROUP)
        return rings

    @classmethod
    def roles(cls, sizes: Any) -> list[Role]:
        producer, consumer, widener = cls.split_registers[sizes.consumers, int(sizes.raw > 0)]
        return [
            Role("consume", sizes.consumers, consumer),
            Role("produce", 1, producer),
            *([Role("widen", 1, widener)] if sizes.raw else []),
        ]

    def share(self, tile: Tile, consumer: Index) -> tuple[Index, Index]:
        row = tile.top + 64 * consumer + ptx.row_index()
        return tile.lane * self.schedule.group + divide(row, self.schedule.group)[1], 64 * consumer

    def patch(self, tile: Tile, consumer: Index, step: Index, key: Index) -> Patch:
        return Patch(tile, None, 64 * consumer, key, self.present[step], consumer)

    def first_row(self, tile: Tile) -> Index:
        """Where the tile's sequence begins, in an array whose tokens and heads are one axis."""
        return self.schedule.token(tile, "q", 0) * self.schedule.splitting.heads

    def row_in_sequence(self, tile: Tile, row: Index) -> Index:
        token, member = divide(tile.top + row, self.schedule.group)
        return token * self.schedule.splitting.heads + tile.lane * self.schedule.group + member

    def store(self, tile: Tile, consumer: Index, out: jax.Array, lse: jax.Array) -> None:
        rows, count = self.row_in_sequence(tile, 64 * consumer + ptx.row_index()), tile.owned - 64 * consumer

        def into(out_gmem: Any, lse_gmem: Any, first: Index) -> None:
            ptx.store_rows(out_gmem, first + rows, count, out.astype(out_gmem.dtype))
            ptx.store_column(lse_gmem, first + rows, count, lse)

        final = functools.partial(into, self.out_gmem, self.lse_gmem, self.first_row(tile))
        if self.partial_out_gmem is None:
            return final()
        partial = functools.partial(into, self.partial_out_gmem, self.partial_lse_gmem, tile.partial)
        lax.cond(ptx.uniform(tile.partial) < 0, final, partial)

    def produce(self, counter: Any) -> None:
        """The first warp announces each tile, and then all four fetch it."""
        leads = ptx.first_warp()

        def announce(number: Index, ticket: Index) -> None:
            pl.when(leads)(
                lambda: self.tiles[number].send(self.schedule.tile(self.table_gmem, ptx.uniform(ticket)))
            )

        def one(number: Index, step: Index) -> Index:
            ticket, step = self.fetch(number, Claim(counter, jnp.int32(0), leads), step)
            self.tiles[number].release()
            announce(number + 1, ticket)
            return step

        pl.when(leads)(lambda: self.tiles[0].send(self.schedule.blank))
        announce(1, jnp.int32(lax.axis_index("block")))
        self.tiles[0].wait().release()
        (self.raw_values or self.values)[0].acquire().gather(
            self.v_gmem.at[:, 0], 0, ptx.own_row(self.sizes.keys) * 0 - 1
        )
        self.follow(one, jnp.int32(0), first=1)

    def fetch(self, number: Index, claim: Claim, first: Index) -> tuple[Index, Index]:
        """Fetches a tile from step `first`. Returns the next ticket and the next step."""
        tile, paging, sizes = self.tile(number), self.schedule.spec.paging, self.sizes
        blocks, origin = ptx.uniform(tile.span.blocks), self.origin(tile)

        def key_of(visit: Index) -> Index:
            return self.schedule.block_row(tile, tile.span.edges_first(visit)) + ptx.own_row(sizes.keys)

        def page_of(visit: Index) -> Index:
            exists = key_of(visit) < tile.sequence.kv.stop
            if paging is None:
                return jnp.where(exists, 0, -1)
            table = self.schedule.extras.page_table
            own = table.at[tile.batch if table.shape[0] > 1 else 0, tile.sequence.number]
            return ptx.look_up(own, paging.column(key_of(visit)), exists)

        def block(visit: Index, page: Index) -> Index:
            step, following = first + visit, page_of(visit + 1)
            keys = (self.raw_keys or self.keys)[step].acquire()
            row = key_of(visit) | page if paging is None else paging.row(page, key_of(visit))
            if paging is not None:
                ptx.note_present(self.present[step].ref, row)
            keys.gather(self.k_gmem.at[:, tile.lane], origin, row)
            values = (self.raw_values or self.values)[step + 1].acquire()
            values.gather(self.v_gmem.at[:, tile.lane], origin + (paging.first_value if paging else 0), row)
            if sizes.slots[0] == 1:  # Q must wait for the tile before to end, and must not hold up the rest.
                pl.when(visit == 0)(lambda: self.gather_queries(number))
            return following

        page = page_of(0)
        if sizes.slots[0] > 1:
            self.gather_queries(number)
        return claim.during(blocks, block, page)[0], first + blocks

    def origin(self, tile: Tile) -> Index:
        """The row of `k_gmem` from which the tile's keys, or its pages, are counted."""
        if (paging := self.schedule.spec.paging) is None:
            return self.schedule.token(tile, "kv", 0)
        rows = paging.pages * paging.page_size + paging.first_value
        return tile.batch * rows if self.k_gmem.shape[0] > rows else 0

    def gather_queries(self, number: Index) -> None:
        @pl.loop(0, self.sizes.consumers)
        def _(consumer: Index) -> None:
            tile, row = self.tile(number), 64 * consumer + ptx.own_row(64)
            slot = self.queries[(number - 1) * self.sizes.consumers + consumer].acquire()
            slot.gather(
                self.q_gmem,
                self.first_row(tile),
                jnp.where(row < tile.existing, self.row_in_sequence(tile, row), -1),
            )

    def widen(self, _: Any) -> None:
        def convert(raw: Any, wide: Ring, step: Index) -> None:
            source, target = raw[step].wait(), wide[step].acquire()
            ptx.widen(source.ref, target.ref)
            ptx.commit_writes()
            target.publish()
            source.release()

        def one(number: Index, first: Index) -> Index:
            end = first + ptx.uniform(self.tile(number).span.blocks)
            self.tiles[number].release()

            @pl.loop(first, end)
            def _(step: Index) -> None:
                convert(self.raw_keys, self.keys, step)
                convert(self.raw_values, self.values, step)

            return end

        self.tiles[0].wait().release()
        convert(self.raw_values, self.values, self.follow(one, jnp.int32(0), first=1)[1])
