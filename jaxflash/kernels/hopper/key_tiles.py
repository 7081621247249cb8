"""What the kernels share that hold a tile of keys while blocks of queries stream by.

A tile is some keys of one KV head, and its blocks come from every head of the group. Scores are
transposed here, with a row for each key, so that P and dS feed the next matmuls from registers.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash import softmax
from jaxflash.kernels.hopper import ptx
from jaxflash.kernels.hopper.kernel import Kernel
from jaxflash.kernels.hopper.rings import Ring, divide
from jaxflash.kernels.hopper.schedule import Claim, Part, Tile
from jaxflash.kernels.hopper.tuning import KeyTiles
from jaxflash.sequences import Index


@dataclasses.dataclass(frozen=True)
class KeyKernel(Kernel, abc.ABC):
    sizes: KeyTiles
    q_gmem: Any
    k_gmem: Any
    v_gmem: Any
    d_out_gmem: Any
    stats_gmem: Any
    dk_gmem: Any
    dv_gmem: Any
    keys: Ring
    values: Ring
    queries: Ring
    d_outs: Ring
    stats: Ring  # Travels with `queries`, and under its barriers.

    @property
    def group(self) -> int:
        return self.q_gmem.shape[2] // self.k_gmem.shape[2]

    def block(self, left: Index) -> tuple[Index, Index]:
        """The block of the span, and the member of the group, for the step that has `left` steps after it.

        Blocks go backwards, so that under a causal mask all tiles start from the same queries, and
        find them in the L2 cache.
        """
        return divide(left, self.group)

    def produce(self, counter: Any) -> None:
        schedule = self.schedule

        def fetch_block(step: Index, tile: Tile, left: Index) -> None:
            block, member = self.block(left)
            head, query = tile.lane * self.group + member, tile.span.origin + block * self.sizes.queries
            place, count = (tile.batch, tile.sequence.q.first + query, head), tile.sequence.q.stop - query
            slot = self.queries[step].acquire()
            for i in range(2):
                source, target = self.stats_gmem.at[head, i], self.stats[step].ref.at[i]
                ptx.fetch_vector(source, schedule.token(tile, "q", query), count, target, slot.full)
            count = count if schedule.ragged("q") else None
            slot.fetch(self.q_gmem, place, count)
            self.d_outs[step].acquire().fetch(self.d_out_gmem, place, count)

        def fetch(number: Index, tile: Tile, claim: Claim, first: Index) -> tuple[Index, Index]:
            steps = tile.span.blocks * self.group
            place = tile.batch, tile.sequence.kv.first + tile.top, tile.lane
            for source in (self.k_gmem, self.v_gmem):
                ptx.prefetch_rows(source, place, schedule.tile_rows)

            def fetch_keys() -> None:
                count = tile.existing if schedule.ragged("kv") or schedule.extras.kv_starts is not None else None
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
            end = first + ptx.uniform(self.tile(number).span.blocks) * self.group
            differentiate(number, first, end)
            self.tiles[number].release()
            return end

        self.follow(one, jnp.int32(0))

    def weights(self, scores: jax.Array, shift: jax.Array, scale: Any, number: Index, skip: Index, part: Part, left: Index) -> jax.Array:
        """P, for the 64 keys that begin `skip` rows into the tile."""
        block = self.block(left)[0]

        def mask(scores: jax.Array) -> jax.Array:
            tile, key = self.tile(number), skip + ptx.row_index()
            query = tile.span.origin + block * self.sizes.queries
            begin, end = tile.sequence.queries_seeing(tile.top + key)
            begin = jnp.where(key < tile.existing, begin - query, scores.shape[1])
            return ptx.hide_outside(scores, begin, None if tile.sequence.low is None else end - query)

        scores = scores * (scale * softmax.LOG2_E) + shift
        return jnp.exp2(lax.cond(part.masks(block), mask, lambda x: x, scores))

    def shift(self, step: Index) -> jax.Array:
        return ptx.read_across(self.stats[step].ref.at[0])

    def delta(self, step: Index) -> jax.Array:
        return ptx.read_across(self.stats[step].ref.at[1])

    def write(self, target: Any, number: Index, skip: Index, gradient: jax.Array) -> None:
        tile = self.tile(number)
        token = self.schedule.token(tile, "kv", tile.top + skip)
        ptx.store_rows(target.at[:, tile.lane], token, tile.owned - skip, gradient.astype(target.dtype))
