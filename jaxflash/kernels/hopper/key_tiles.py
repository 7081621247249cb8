"""What the kernels share that hold a tile of keys while blocks of queries stream by.

A tile is some keys of one KV head, and its blocks come from every head of the group. Scores are
transposed here, with a row for each key, so that P and dS feed the next matmuls from registers.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash import softmax
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.kernel import Kernel
from jaxflash.kernels.hopper.rings import WARPGROUP, Ring, Slots, divide
from jaxflash.kernels.hopper.schedule import Claim, Part, Schedule, Tile, multiprocessors
from jaxflash.kernels.hopper.tuning import KeyTiles
from jaxflash.sequences import Index
from jaxflash.spec import Extras, Spec

SHIFT, DELTA = 0, 1  # A query's `row_terms`.


@dataclasses.dataclass(frozen=True)
class KeyKernel(Kernel):
    registers: ClassVar = {2: (24, 240)}
    sizes: KeyTiles
    q_gmem: Any
    k_gmem: Any
    v_gmem: Any
    d_out_gmem: Any
    terms_gmem: Any
    dk_gmem: Any
    dv_gmem: Any
    keys: Ring
    values: Ring
    queries: Ring
    d_outs: Ring
    terms: Ring  # Travels with `queries`, and under its barriers.

    @classmethod
    def run(
        cls,
        spec: Spec,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        extras: Extras,
        d_out: jax.Array,
        terms: jax.Array,
        sizes: KeyTiles,
        rings: Mapping[str, Slots] = {},
        updates: Mapping[str, jax.Array] = {},
    ) -> tuple[jax.Array, ...]:
        """Launches the kernel, with what a subclass adds to the fields above.

        If there are too few tiles to keep the GPU evenly busy, several lanes share a KV head's group,
        and dK and dV come back as one fp32 part for each lane.
        """
        (batch, q_rows, heads, dim), (_, kv_rows, kv_heads, v_dim) = q.shape, v.shape
        both = 2 * WARPGROUP
        keys, holders = (64, WARPGROUP) if sizes.split else (128, both)
        enough = tuning.LEAST_WAVES * multiprocessors() / (batch * pl.cdiv(kv_rows, keys))
        choices = [n for n in range(kv_heads, heads + 1, kv_heads) if heads % n == 0]
        lanes = next((n for n in choices if n >= enough), heads)
        schedule = Schedule(
            *(spec, extras, batch, q_rows, kv_rows),
            side="kv",
            tile_rows=keys,
            block_rows=sizes.queries,
            lanes=lanes,
            siblings=1,
        )
        q_slots, k_slots, v_slots = sizes.slots
        rings = {
            "keys": Slots.of_matrices(k_slots, keys, dim, k.dtype, holders),
            "values": Slots.of_matrices(v_slots, keys, v_dim, v.dtype, holders),
            "queries": Slots.of_matrices(q_slots, sizes.queries, dim, q.dtype, both),
            "d_outs": Slots.of_matrices(q_slots, sizes.queries, v_dim, q.dtype, both),
            "terms": Slots(q_slots, (2, sizes.queries), jnp.float32, both),
            **rings,
        }
        reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "d_out_gmem": d_out, "terms_gmem": terms}
        dtype = k.dtype if lanes == kv_heads else jnp.float32
        writes = {
            "dk_gmem": jax.ShapeDtypeStruct((batch * kv_rows, lanes, dim), dtype),
            "dv_gmem": jax.ShapeDtypeStruct((batch * kv_rows, lanes, v_dim), dtype),
        }
        *updated, dk, dv = cls.launch(schedule, sizes, rings, reads, writes, updates)
        return *updated, dk.reshape(batch, kv_rows, lanes, dim), dv.reshape(batch, kv_rows, lanes, v_dim)

    @property
    def dims(self) -> tuple[int, int]:
        return self.k_gmem.shape[-1], self.v_gmem.shape[-1]

    @property
    def heads(self) -> int:
        """How many heads of queries a lane has."""
        return self.q_gmem.shape[2] // self.schedule.lanes

    def block(self, left: Index) -> tuple[Index, Index]:
        """The block of the span, and the head of the lane, for the step that has `left` steps after it.

        Blocks go backwards, so that under a causal mask all tiles start from the same queries, and
        find them in the L2 cache.
        """
        return divide(left, self.heads)

    def produce(self, counter: Any) -> None:
        schedule = self.schedule

        def fetch_block(step: Index, tile: Tile, left: Index) -> None:
            block, member = self.block(left)
            head, query = tile.lane * self.heads + member, tile.span.origin + block * self.sizes.queries
            place, count = (tile.batch, tile.sequence.q.first + query, head), tile.sequence.q.stop - query
            slot = self.queries[step].acquire()
            for i in (SHIFT, DELTA):
                source, target = self.terms_gmem.at[head, i], self.terms[step].ref.at[i]
                ptx.fetch_vector(source, schedule.token(tile, "q", query), count, target, slot.full)
            count = count if schedule.ragged("q") else None
            slot.fetch(self.q_gmem, place, count)
            self.d_outs[step].acquire().fetch(self.d_out_gmem, place, count)

        def fetch(number: Index, tile: Tile, claim: Claim, first: Index) -> tuple[Index, Index]:
            steps = tile.span.blocks * self.heads
            kv_head = divide(tile.lane, schedule.lanes // self.k_gmem.shape[2])[0]
            place = tile.batch, tile.sequence.kv.first + tile.top, kv_head
            for source in (self.k_gmem, self.v_gmem):
                ptx.prefetch_rows(source, place, schedule.tile_rows)

            def fetch_keys() -> None:
                count = (
                    tile.existing if schedule.ragged("kv") or schedule.extras.kv_starts is not None else None
                )
                self.keys[number].acquire().fetch(self.k_gmem, place, count)
                self.values[number].acquire().fetch(self.v_gmem, place, count)

            def step(visit: Index, _: None) -> None:
                fetch_block(first + visit, tile, steps - 1 - visit)
                pl.when(visit == 0)(fetch_keys)

            return claim.during(steps, step, None)[0], first + steps

        self.announce(counter, fetch, jnp.int32(0))

    def each_tile(self, differentiate: Callable[[Index, Index, Index], None]) -> None:
        """A consumer's loop: `differentiate(number, first, end)` for each tile and its steps."""

        def one(number: Index, first: Index) -> Index:
            end = first + ptx.uniform(self.tile(number).span.blocks) * self.heads
            differentiate(number, first, end)
            self.tiles[number].release()
            return end

        self.follow(one, jnp.int32(0))

    def exponents(
        self,
        scores: jax.Array,
        scale: Any,
        shift: jax.Array,
        number: Index,
        skip: Index,
        part: Part,
        left: Index,
    ) -> jax.Array:
        """The base-2 logarithms of P, for the 64 keys that begin `skip` rows into the tile."""
        block = self.block(left)[0]

        def mask(scores: jax.Array) -> jax.Array:
            tile, key = self.tile(number), skip + ptx.row_index()
            query = tile.span.origin + block * self.sizes.queries
            begin, end = tile.sequence.queries_seeing(tile.top + key)
            begin = jnp.where(key < tile.existing, begin - query, scores.shape[1])
            return ptx.hide_outside(scores, begin, None if tile.sequence.low is None else end - query)

        scores = scores * (scale * softmax.LOG2_E) + shift
        return lax.cond(part.masks(block), mask, lambda x: x, scores)

    def term(self, step: Index, which: int) -> Callable[[], jax.Array]:
        """A block's term, repeated down a tile. Matmuls keep shared memory busy, so it is asked for early."""
        load = functools.partial(ptx.read_across, self.terms[step].ref.at[which])
        if self.sizes.tight:
            return load
        loaded = load()
        return lambda: loaded

    def write(self, target: Any, number: Index, skip: Index, gradient: jax.Array) -> None:
        tile = self.tile(number)
        token = self.schedule.token(tile, "kv", tile.top + skip)
        ptx.store_rows(target.at[:, tile.lane], token, tile.owned - skip, gradient.astype(target.dtype))
