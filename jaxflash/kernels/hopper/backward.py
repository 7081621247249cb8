"""The backward kernel: one pass, five matmuls a block.

A tile is some keys of one KV head. It keeps their dK and dV in registers while blocks of queries stream
by, from every head of the group, and adds each block's part of dQ to a sum in global memory. Scores
are transposed here, with a row for each key, so that P and dS feed the next matmuls from registers.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash import softmax
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.backward_passes import finish, prepare
from jaxflash.kernels.hopper.pipeline import WARPGROUP, Ring, Slots, divide, mutating, warp_specialised
from jaxflash.kernels.hopper.schedule import Schedule, Tile
from jaxflash.sequences import Index, read_scale
from jaxflash.spec import Extras, Spec

CONSUMERS = 2


def backward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras,
    out: jax.Array, lse: jax.Array, d_out: jax.Array, d_lse: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    batch, q_rows, _, dim = q.shape
    _, kv_rows, kv_heads, v_dim = v.shape
    sizes = tuning.backward_tiles(dim, v_dim)
    keys, everyone = 64 if sizes.split else 64 * CONSUMERS, WARPGROUP * CONSUMERS
    schedule = Schedule(
        spec, extras, batch, q_rows, kv_rows, side="kv", tile_rows=keys,
        block_rows=sizes.queries, lanes=kv_heads, siblings=1, least_blocks=0, force_dynamic=sizes.dynamic
    )
    rings = {
        "keys": Slots.of_matrices(sizes.k_slots, keys, dim, k.dtype, everyone),
        "values": Slots.of_matrices(sizes.v_slots, keys, v_dim, v.dtype, WARPGROUP if sizes.split else everyone),
        "queries": Slots.of_matrices(sizes.q_slots, sizes.queries, dim, q.dtype, everyone),
        "d_outs": Slots.of_matrices(sizes.q_slots, sizes.queries, v_dim, q.dtype, everyone),
        "d_scores": Slots.of_matrices(2, keys, sizes.queries, q.dtype, everyone, WARPGROUP if sizes.split else everyone),
        "stats": Slots(sizes.q_slots, (2, sizes.queries), jnp.float32, everyone),
        "tiles": schedule.slots(everyone),
    }
    if sizes.split:
        rings["weights"] = Slots(1, (64, sizes.queries), jnp.float32, WARPGROUP, WARPGROUP)

    def roles(inputs: Any, outputs: Any, rings: dict[str, Ring]) -> Any:
        *tensors, extras, (dq_sum, counter) = inputs
        kernel = _Kernel(dataclasses.replace(schedule, extras=extras), sizes, *tensors, dq_sum, *outputs, **rings)
        return functools.partial(kernel.produce, counter), lambda number: _Consumer(kernel, number).run()

    launch = warp_specialised(
        "jaxflash_backward",
        roles,
        rings=rings,
        consumers=CONSUMERS,
        blocks=schedule.grid,
        outputs=[jax.ShapeDtypeStruct((batch * kv_rows, *x.shape[2:]), x.dtype) for x in (k, v)],
    )
    stats, dq_sum, counter, d_out = prepare(q, out, lse, d_out, d_lse, schedule.grid)
    (dk, dv), (dq_sum, _) = mutating(lambda refs: launch((q, k, v, d_out, stats, extras, refs)), (dq_sum, counter))
    return finish(spec, q, extras, dq_sum), dk.reshape(k.shape), dv.reshape(v.shape)


@dataclasses.dataclass(frozen=True)
class _Kernel:
    schedule: Schedule
    sizes: tuning.BackwardTiles
    q_gmem: Any
    k_gmem: Any
    v_gmem: Any
    d_out_gmem: Any
    stats_gmem: Any
    dq_gmem: Any
    dk_gmem: Any
    dv_gmem: Any
    keys: Ring
    values: Ring
    queries: Ring
    d_outs: Ring
    d_scores: Ring
    stats: Ring  # Travels with `queries`, and under its barriers.
    tiles: Ring
    weights: Ring | None = None

    @property
    def group(self) -> int:
        return self.q_gmem.shape[2] // self.k_gmem.shape[2]

    def block(self, tile: Tile, visit: Index) -> tuple[Index, Index]:
        """The head and the first query of a tile's block. Heads vary fastest."""
        visit, member = divide(visit, self.group)
        return tile.lane * self.group + member, tile.span.first_row(visit, self.sizes.queries)

    def token(self, tile: Tile, query: Index) -> Index:
        return tile.batch * self.schedule.q_rows + tile.sequence.q.first + query

    def produce(self, counter: Any) -> None:
        schedule = self.schedule

        def fetch_block(step: Index, tile: Tile, visit: Index) -> None:
            head, query = self.block(tile, visit)
            place, count = (tile.batch, tile.sequence.q.first + query, head), tile.sequence.q.stop - query
            slot = self.queries[step].acquire()
            for i in range(2):
                target = self.stats[step].ref.at[i]
                ptx.fetch_vector(self.stats_gmem.at[head, i], self.token(tile, query), count, target, slot.full)
            slot.fetch(self.q_gmem, place, count if schedule.ragged("q") else None)
            self.d_outs[step].acquire().fetch(self.d_out_gmem, place, count if schedule.ragged("q") else None)

        def fetch_keys(number: Index, tile: Tile) -> None:
            place = tile.batch, tile.sequence.kv.first + tile.top, tile.lane
            count = tile.existing if schedule.ragged("kv") or schedule.extras.kv_starts is not None else None
            self.keys[number].acquire().fetch(self.k_gmem, place, count)
            self.values[number].acquire().fetch(self.v_gmem, place, count)

        def visit(tile: Tile, claim: Any, ticket: Index, state: Any) -> Any:
            number, step = state
            self.tiles[number].send(tile)
            steps = tile.span.blocks * self.group
            place = tile.batch, tile.sequence.kv.first + tile.top, tile.lane
            for source in (self.k_gmem, self.v_gmem):
                ptx.prefetch_rows(source, place, schedule.tile_rows)

            def block(visit: Index, ticket: Index) -> Index:
                ticket = claim(ticket, visit >= steps - 1)
                pl.when(visit < steps)(lambda: fetch_block(step + visit, tile, visit))
                pl.when(visit == 0)(lambda: fetch_keys(number, tile))
                return ticket

            return lax.fori_loop(0, jnp.maximum(steps, 1), block, ticket), (number + 1, step + steps)

        number, _ = schedule.each_tile(counter, visit, (jnp.int32(0), jnp.int32(0)))
        self.tiles[number].send(schedule.blank._replace(owned=-1))


def _padded(dim: int) -> int:
    return pl.cdiv(dim, 16) * 16


@dataclasses.dataclass(frozen=True)
class _Consumer:
    kernel: _Kernel
    number: Index

    def tile(self, number: Index) -> Tile:
        return self.kernel.tiles[number].get(self.kernel.schedule.blank)

    @property
    def skip(self) -> Index:
        return 0 if self.kernel.sizes.split else 64 * self.number

    def scale(self, number: Index) -> Any:
        return read_scale(self.kernel.schedule.spec, self.kernel.schedule.extras, self.tile(number).batch)

    def run(self) -> None:
        if self.kernel.sizes.split:
            pl.when(self.number == 0)(lambda: self.each_tile(self.values_only))
            pl.when(self.number == 1)(lambda: self.each_tile(self.keys_only))
        else:
            ptx.Turns(self.number, CONSUMERS, bool(self.kernel.sizes.turns)).start()
            self.each_tile(self.keys_and_values)

    def each_tile(self, differentiate: Callable[[Index, Index, Index], None]) -> None:
        kernel = self.kernel

        def more(carry: tuple[Index, Index]) -> jax.Array:
            kernel.tiles[carry[0]].wait()
            return ptx.uniform(self.tile(carry[0]).owned) >= 0

        def one(carry: tuple[Index, Index]) -> tuple[Index, Index]:
            number, first = carry
            end = first + ptx.uniform(self.tile(number).span.blocks) * kernel.group
            differentiate(number, first, end)
            kernel.tiles[number].release()
            return number + 1, end

        lax.while_loop(more, one, (jnp.int32(0), jnp.int32(0)))

    def keys_and_values(self, number: Index, first: Index, end: Index) -> None:
        kernel, sizes = self.kernel, self.kernel.sizes
        dim, v_dim = kernel.k_gmem.shape[-1], kernel.v_gmem.shape[-1]
        k_slot, v_slot = kernel.keys[number].wait(), kernel.values[number].wait()
        held_k = k_slot.matrix(_padded(dim)).rows(self.skip, 64).read() if "k" in sizes.held else None
        held_v = v_slot.matrix(_padded(v_dim)).rows(self.skip, 64).read() if "v" in sizes.held else None
        turn_a, turn_b = (ptx.Turns(self.number, CONSUMERS, x in sizes.turns) for x in "ab")
        scale = self.scale(number)
        edge_end = first + ptx.uniform(self.tile(number).span.edges) * kernel.group

        def block(step: Index, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            mine = ptx.uniform(self.skip)
            k = k_slot.matrix(_padded(dim)).rows(mine, 64) if held_k is None else held_k
            v = v_slot.matrix(_padded(v_dim)).rows(mine, 64) if held_v is None else held_v
            q_slot, do_slot = kernel.queries[step].wait(), kernel.d_outs[step]
            turn_a.take()
            scores = ptx.matmul(k, q_slot.matrix(_padded(dim)).T)
            if not sizes.lean:
                d_weights = ptx.matmul(v, do_slot.wait().matrix(_padded(v_dim)).T)
            turn_a.pass_on()
            weights = self.weights(scores.result(later=1 - sizes.lean), scale, step, number, step - first, step < edge_end)
            if sizes.lean:
                weights = lax.optimization_barrier(weights.astype(kernel.q_gmem.dtype))
                d_weights = ptx.matmul(v, do_slot.wait().matrix(_padded(v_dim)).T)
            if sizes.early_dv:
                dv = ptx.matmul(weights.astype(kernel.q_gmem.dtype), do_slot.matrix(v_dim), onto=sums[1])
            else:
                weights = ptx.settle(weights)
            d_weights = d_weights.result(later=int(sizes.early_dv))
            v_slot.release(when=step == end - 1)
            d_scores = self.d_scores(weights, d_weights, step)
            weights = weights.astype(d_scores.dtype)
            shared = kernel.d_scores[step]
            shared.matrix().rows(mine, 64).write(d_scores)
            if not sizes.early_dv:
                turn_b.take()
                dv = ptx.matmul(weights, do_slot.matrix(v_dim), onto=sums[1])
            ptx.commit_writes()
            shared.publish()
            if sizes.early_dv:
                turn_b.take()
            if sizes.dq_first:
                (index, dq), = self.start_dq(k_slot, step, 0, 1)
                dk = ptx.matmul(d_scores, q_slot.matrix(dim), onto=sums[0])
                turn_b.pass_on()
                dv = dv.result(later=2)
                do_slot.release()
                self.add_dq(number, step - first, index, dq.result(later=1))
                dk = dk.result()
                q_slot.release()
                return dk, dv
            dk = ptx.matmul(d_scores, q_slot.matrix(dim), onto=sums[0])
            turn_b.pass_on()
            units = self.units
            if units > CONSUMERS:
                dv = dv.result(later=1)
                do_slot.release()
            (index, dq), = self.start_dq(k_slot, step, 0, 1)
            if units <= CONSUMERS:
                dv = dv.result(later=2)
                do_slot.release()
            dk = dk.result(later=1)
            q_slot.release()
            self.add_dq(number, step - first, index, dq.result())
            if units > CONSUMERS:
                @pl.when(self.number + CONSUMERS < units)
                def _() -> None:
                    (index, dq), = self.start_dq(k_slot, step, 1, 2, wait=False)
                    self.add_dq(number, step - first, index, dq.result())
            return dk, dv

        dk, dv = lax.fori_loop(first, end, block, (ptx.zeros(64, dim), ptx.zeros(64, v_dim)))
        v_slot.release(when=first == end)
        k_slot.release()
        self.write(kernel.dv_gmem, number, dv)
        self.write(kernel.dk_gmem, number, dk * scale)

    def values_only(self, number: Index, first: Index, end: Index) -> None:
        kernel = self.kernel
        dim, v_dim = kernel.k_gmem.shape[-1], kernel.v_gmem.shape[-1]
        k_slot, scale = kernel.keys[number].wait(), self.scale(number)
        edge_end = first + ptx.uniform(self.tile(number).span.edges) * kernel.group

        def block(step: Index, dv: jax.Array) -> jax.Array:
            q_slot = kernel.queries[step].wait()
            scores = ptx.matmul(k_slot.matrix(_padded(dim)), q_slot.matrix(_padded(dim)).T).result()
            weights = self.weights(scores, scale, step, number, step - first, step < edge_end)
            shared = kernel.weights[step].acquire()
            ptx.spill(shared.ref, weights)
            shared.publish()
            q_slot.release()
            do_slot = kernel.d_outs[step].wait()
            dv = ptx.matmul(weights.astype(kernel.q_gmem.dtype), do_slot.matrix(v_dim), onto=dv).result()
            do_slot.release()
            self.all_dq(k_slot, step, number, step - first)
            return dv

        dv = lax.fori_loop(first, end, block, ptx.zeros(64, v_dim))
        k_slot.release()
        self.write(kernel.dv_gmem, number, dv)

    def keys_only(self, number: Index, first: Index, end: Index) -> None:
        kernel = self.kernel
        dim, v_dim = kernel.k_gmem.shape[-1], kernel.v_gmem.shape[-1]
        k_slot, v_slot = kernel.keys[number].wait(), kernel.values[number].wait()

        def block(step: Index, dk: jax.Array) -> jax.Array:
            do_slot = kernel.d_outs[step].wait()
            d_weights = ptx.matmul(v_slot.matrix(_padded(v_dim)), do_slot.matrix(_padded(v_dim)).T).result()
            do_slot.release()
            q_slot, given = kernel.queries[step].wait(), kernel.weights[step].wait()
            d_scores = self.d_scores(ptx.read_spilled(given.ref), d_weights, step)
            shared = kernel.d_scores[step]
            shared.matrix().write(d_scores)
            ptx.commit_writes()
            shared.publish()
            given.release()
            dk = ptx.matmul(d_scores, q_slot.matrix(dim), onto=dk).result()
            q_slot.release()
            self.all_dq(k_slot, step, number, step - first)
            return dk

        dk = lax.fori_loop(first, end, block, ptx.zeros(64, dim))
        v_slot.release()
        k_slot.release()
        self.write(kernel.dk_gmem, number, dk * self.scale(number))

    def weights(self, scores: jax.Array, scale: Any, step: Index, number: Index, visit: Index, edge: Any) -> jax.Array:
        def mask(scores: jax.Array) -> jax.Array:
            tile = self.tile(number)
            _, query = self.kernel.block(tile, visit)
            key = self.skip + ptx.row_index()
            begin, end = tile.sequence.queries_seeing(tile.top + key)
            begin = jnp.where(key < tile.existing, begin - query, scores.shape[1])
            return ptx.hide_outside(scores, begin, None if tile.sequence.low is None else end - query)

        scores = scores * (scale * softmax.LOG2_E) + ptx.read_across(self.kernel.stats[step].ref.at[0])
        return jnp.exp2(lax.cond(edge, mask, lambda x: x, scores))

    def d_scores(self, weights: jax.Array, d_weights: jax.Array, step: Index) -> jax.Array:
        delta = ptx.read_across(self.kernel.stats[step].ref.at[1])
        return (weights * (d_weights + delta)).astype(self.kernel.q_gmem.dtype)

    @property
    def units(self) -> int:
        return self.kernel.sizes.queries // 64 * pl.cdiv(self.kernel.k_gmem.shape[-1], 64)

    def start_dq(self, k_slot: Any, step: Index, begin: int, end: int, wait: bool = True) -> list[Any]:
        shared = self.kernel.d_scores[step]
        if wait:
            shared.wait()
        started = []
        for i in range(begin, end):
            panel, half = divide(ptx.uniform(self.number) + i * CONSUMERS, self.kernel.sizes.queries // 64)
            panel = jnp.minimum(panel, pl.cdiv(self.kernel.k_gmem.shape[-1], 64) - 1) if self.units % CONSUMERS else panel
            product = ptx.matmul(shared.matrix().columns(64 * half, 64).T, k_slot.matrix().columns(64 * panel, 64))
            started.append((self.number + i * CONSUMERS, product))
        return started

    def all_dq(self, k_slot: Any, step: Index, number: Index, visit: Index) -> None:
        started = self.start_dq(k_slot, step, 0, pl.cdiv(self.units, CONSUMERS))
        for i, (index, dq) in enumerate(started):
            self.add_dq(number, visit, index, dq.result(later=len(started) - 1 - i))

    def add_dq(self, number: Index, visit: Index, unit: Index, dq: jax.Array) -> None:
        kernel, tile = self.kernel, self.tile(number)
        panel, half = divide(unit, kernel.sizes.queries // 64)
        head, query = kernel.block(tile, visit)
        query += 64 * half
        count = tile.sequence.q.stop - query
        if self.units % CONSUMERS:
            count = jnp.where(unit < self.units, count, 0)
        ptx.add_chunks(kernel.dq_gmem.at[head], kernel.token(tile, query), count, panel * (64 // ptx.CHUNK), dq)

    def write(self, target: Any, number: Index, gradient: jax.Array) -> None:
        tile = self.tile(number)
        token = tile.batch * self.kernel.schedule.kv_rows + tile.sequence.kv.first + tile.top + self.skip
        ptx.store_rows(target.at[:, tile.lane], token, tile.owned - self.skip, gradient.astype(target.dtype))
