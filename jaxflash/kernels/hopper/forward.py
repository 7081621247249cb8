"""The forward kernel.

A tile is 64 queries for each consumer. In one step a consumer starts this block's `Q K^T` and the
previous block's `P V`, and takes this block's softmax while the latter runs. Steps run on across
tiles: a tile's last `P V` and its results go out during the first step of the next.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash import softmax
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.pipeline import WARPGROUP, Ring, Slots, divide, mutating, warp_specialised
from jaxflash.kernels.hopper.schedule import Schedule, Tile, new_counter
from jaxflash.kernels.hopper.weights import Weights, scaled
from jaxflash.sequences import Index, read_scale
from jaxflash.spec import Extras, Spec


def forward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> tuple[jax.Array, jax.Array]:
    batch, q_rows, heads, dim = q.shape
    _, kv_rows, kv_heads, v_dim = v.shape
    sizes, group = tuning.forward_tiles(dim, v_dim), heads // kv_heads
    # Heads that share their keys share a tile if they can. It is then shorter, so less of it is masked.
    stacked = sizes.consumers if group % sizes.consumers == 0 and sizes.pack else 1
    schedule = Schedule(
        spec, extras, batch, q_rows, kv_rows, side="q", tile_rows=64 * sizes.consumers // stacked,
        block_rows=sizes.keys, lanes=heads // stacked, siblings=group // stacked, least_blocks=1, force_dynamic=sizes.dynamic
    )
    everyone = WARPGROUP * sizes.consumers

    def roles(inputs: Any, outputs: Any, rings: dict[str, Ring]) -> Any:
        q, k, v, extras, counter = inputs
        kernel = _Kernel(dataclasses.replace(schedule, extras=extras), sizes, stacked, q, k, v, *outputs, **rings)
        return functools.partial(kernel.produce, counter), lambda number: _Consumer(kernel, number).run()

    launch = warp_specialised(
        "jaxflash_forward",
        roles,
        rings={
            "queries": Slots.of_matrices(sizes.q_slots * sizes.consumers, 64, dim, q.dtype, WARPGROUP),
            "keys": Slots.of_matrices(sizes.k_slots, sizes.keys, dim, k.dtype, everyone),
            "values": Slots.of_matrices(sizes.v_slots, sizes.keys, v_dim, v.dtype, everyone),
            "tiles": schedule.slots(everyone),
        },
        consumers=sizes.consumers,
        blocks=schedule.grid,
        outputs=(
            jax.ShapeDtypeStruct((batch * q_rows, heads, v_dim), spec.out_dtype),
            jax.ShapeDtypeStruct((batch * q_rows, heads), jnp.float32),
        ),
    )
    counter = new_counter(schedule, q) if schedule.uneven else None
    (out, lse), _ = mutating(lambda counter: launch((q, k, v, extras, counter)), counter)
    return out.reshape(batch, q_rows, heads, v_dim), lse.reshape(batch, q_rows, heads)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """What the producer and the consumers share.

    The rings of tiles and of values each open with a blank, which the very first step takes for the
    tile and the block before it. So `keys[step]` and `values[step]` are used in the same step.
    """

    schedule: Schedule
    sizes: tuning.ForwardTiles
    stacked: int
    q_gmem: Any
    k_gmem: Any
    v_gmem: Any
    out_gmem: Any
    lse_gmem: Any
    queries: Ring
    keys: Ring
    values: Ring
    tiles: Ring

    def share(self, tile: Tile, consumer: Index) -> tuple[Index, Index]:
        """A consumer's head, and how far into the tile its rows begin."""
        return (tile.lane, 64 * consumer) if self.stacked == 1 else (tile.lane * self.stacked + consumer, 0)

    def produce(self, counter: Any) -> None:
        schedule, sizes = self.schedule, self.sizes

        def fetch_queries(number: Index, tile: Tile, prefetch: bool = False) -> None:
            @pl.loop(0, sizes.consumers)
            def _(consumer: Index) -> None:
                head, skip = self.share(tile, consumer)
                place = tile.batch, tile.sequence.q.first + tile.top + skip, head
                if prefetch:
                    return ptx.prefetch_rows(self.q_gmem, place, 64)
                slot = self.queries[(number - 1) * sizes.consumers + consumer].acquire()
                slot.fetch(self.q_gmem, place, tile.existing - skip if schedule.ragged("q") else None)

        def fetch_values(step: Index, owed: tuple[Index, ...]) -> None:
            *place, count = owed
            self.values[step].acquire().fetch(self.v_gmem, tuple(place), count if schedule.ragged("kv") else None)

        def visit(tile: Tile, claim: Any, ticket: Index, state: Any) -> Any:
            number, step, owed = state
            self.tiles[number].send(tile)
            # With one slot, Q must wait for the tile before to end, and must not hold up its last V.
            fetch_queries(number, tile, prefetch=sizes.q_slots == 1)
            kv, kv_head = tile.sequence.kv, divide(tile.lane, schedule.siblings)[0]

            def block(visit: Index, carry: Any) -> Any:
                ticket, owed = carry
                ticket = claim(ticket, visit == tile.span.blocks - 1)
                key = tile.span.first_row(visit, sizes.keys)
                place = tile.batch, kv.first + key, kv_head
                self.keys[step + visit].acquire().fetch(self.k_gmem, place, None)
                fetch_values(step + visit, owed)
                if sizes.q_slots == 1:
                    pl.when(visit == 0)(lambda: fetch_queries(number, tile))
                return ticket, (*place, kv.stop - key)

            ticket, owed = lax.fori_loop(0, tile.span.blocks, block, (ticket, owed))
            return ticket, (number + 1, step + tile.span.blocks, owed)

        self.tiles[0].send(schedule.blank)
        zero = jnp.int32(0)
        number, step, owed = schedule.each_tile(counter, visit, (zero + 1, zero, (zero, zero, zero, zero + sizes.keys)))
        self.tiles[number].send(schedule.blank._replace(owned=-1))
        fetch_values(step, owed)


class _State(NamedTuple):
    """A tile under way. `out` still lacks the last block, whose weights are `owed`."""

    out: jax.Array
    owed: jax.Array
    peak: jax.Array
    total: jax.Array


@dataclasses.dataclass(frozen=True)
class _Consumer:
    kernel: _Kernel
    number: Index

    @property
    def turns(self) -> ptx.Turns:
        return ptx.Turns(self.number, self.kernel.sizes.consumers, self.kernel.sizes.turns)

    def tile(self, number: Index) -> Tile:
        """Read anew at each use, so that no field holds a register for long."""
        return self.kernel.tiles[number].get(self.kernel.schedule.blank)

    def run(self) -> None:
        kernel = self.kernel

        def more(carry: tuple[Index, Index, _State]) -> jax.Array:
            kernel.tiles[carry[0]].wait()
            return ptx.uniform(self.tile(carry[0]).owned) >= 0

        self.turns.start()
        kernel.tiles[0].wait()
        owed = ptx.zeros(64, kernel.sizes.keys, dtype=kernel.v_gmem.dtype)
        state = _State(ptx.zeros(64, kernel.v_gmem.shape[-1]), owed, ptx.zeros(64), ptx.zeros(64, 8))
        number, step, state = lax.while_loop(more, lambda c: self.attend(*c), (jnp.int32(1), jnp.int32(0), state))
        self.write(number - 1, state._replace(out=self.weigh_values(step, state).result()))

    def attend(self, number: Index, first: Index, before: _State) -> tuple[Index, Index, _State]:
        """Goes through the blocks of one tile, from step `first`, and completes the tile before."""
        kernel, tile = self.kernel, self.tile(number)
        blocks, edges = ptx.uniform(tile.span.blocks), ptx.uniform(tile.span.edges)
        scale = read_scale(kernel.schedule.spec, kernel.schedule.extras, tile.batch) * softmax.LOG2_E
        q_slot = kernel.queries[(number - 1) * kernel.sizes.consumers + self.number].wait()

        def score(step: Index) -> ptx.Pending:
            dim = pl.cdiv(kernel.q_gmem.shape[-1], 16) * 16
            return ptx.matmul(q_slot.matrix(dim), kernel.keys[step].matrix(dim).T)

        def start(step: Index, state: _State) -> tuple[jax.Array, ptx.Pending]:
            kernel.keys[step].wait()
            self.turns.take()
            scores, out = score(step), self.weigh_values(step, state)
            self.turns.pass_on()
            return scores.result(later=1), out

        def end(step: Index, out: ptx.Pending, weights: Weights) -> tuple[jax.Array, Weights]:
            weights = ptx.settle(weights)
            result = out.result()
            kernel.values[step].release()
            return result, weights

        def release_keys(step: Index) -> None:
            kernel.keys[step].release()
            q_slot.release(when=step == first + blocks - 1)

        def fold(state: _State, out: jax.Array, weights: Weights, shrink: jax.Array | None) -> _State:
            total = state.total
            if shrink is not None:
                out, total = out * softmax.across(shrink, out), total * softmax.across(shrink, total)
            return _State(out, weights.values.astype(state.owed.dtype), weights.peak, total + weights.sums)

        def first_step() -> _State:
            scores, out = start(first, before)
            release_keys(first)
            scores, factor = scaled(scores, scale)
            scores = lax.cond(edges > 0, lambda s: self.mask(s, number, 0), lambda s: s, scores)
            weights, _ = Weights.online(scores, factor, ptx.zeros(64) - jnp.inf)
            out, weights = end(first, out, weights)
            owed = weights.values.astype(before.owed.dtype)
            self.write(number - 1, before._replace(out=out))
            return _State(ptx.zeros(*out.shape), owed, weights.peak, weights.sums)

        def edge_step(step: Index, state: _State, masked: bool = True) -> _State:
            scores, out = start(step, state)
            release_keys(step)
            scores, factor = scaled(scores, scale)
            weights, shrink = Weights.online(self.mask(scores, number, step - first) if masked else scores, factor, state.peak)
            return fold(state, *end(step, out, weights), shrink)

        def interior_step(step: Index, state: _State) -> _State:
            scores, out = start(step, state)
            weights = Weights.under(scores, scale, state.peak)
            if kernel.sizes.guard == "none":
                release_keys(step)
                return fold(state, *end(step, out, weights), None)
            outgrown = weights.outgrown(self.number)
            out = out.result()
            kernel.values[step].release()
            state = lax.cond(
                outgrown,
                lambda: fold(state, out, *weights.repaired(self.number, lambda: scaled(score(step).result(), scale))),
                lambda: fold(state, out, weights, None),
            )
            release_keys(step)
            return state

        state = first_step()
        state = lax.fori_loop(first + 1, first + edges, edge_step, state)
        interior = functools.partial(edge_step, masked=False) if kernel.sizes.guard == "online" else interior_step
        state = lax.fori_loop(first + jnp.maximum(edges, 1), first + blocks, interior, state)
        return number + 1, first + blocks, state

    def weigh_values(self, step: Index, state: _State) -> ptx.Pending:
        values = self.kernel.values[step].wait().matrix(state.out.shape[1])
        return ptx.matmul(state.owed, values, onto=state.out)

    def mask(self, scores: jax.Array, number: Index, visit: Index) -> jax.Array:
        tile = self.tile(number)
        _, skip = self.kernel.share(tile, self.number)
        key = tile.span.first_row(visit, scores.shape[1])
        begin, end = tile.sequence.keys_seen(tile.top + skip + ptx.row_index())
        return ptx.hide_outside(scores, None if tile.sequence.low is None else begin - key, end - key)

    def write(self, number: Index, state: _State) -> None:
        kernel, tile = self.kernel, self.tile(number)
        head, skip = kernel.share(tile, self.number)
        token = tile.batch * kernel.schedule.q_rows + tile.sequence.q.first + tile.top + skip
        total = jnp.where(ptx.row_index() < tile.existing - skip, state.total.sum(axis=1), 0.0)
        factor, lse = softmax.conclude(state.peak, total)
        out = (state.out * softmax.across(factor, state.out)).astype(kernel.out_gmem.dtype)
        ptx.store_rows(kernel.out_gmem.at[:, head], token, tile.owned - skip, out)
        ptx.store_column(kernel.lse_gmem.at[:, head], token, tile.owned - skip, lse)
        kernel.tiles[number].release()
