"""dK and dV, which stay in registers for a whole tile, and in a single pass also dQ."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash.kernels.hopper import ptx
from jaxflash.kernels.hopper.key_tiles import KeyKernel
from jaxflash.kernels.hopper.rings import WARPGROUP, Ring, Slots, pass_over
from jaxflash.kernels.hopper.schedule import Schedule
from jaxflash.kernels.hopper.tuning import KeyTiles
from jaxflash.sequences import Index
from jaxflash.spec import Extras, Spec


def key_gradients(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, stats: jax.Array,
    dq_sum: jax.Array | None, sizes: KeyTiles,
) -> tuple[jax.Array, jax.Array, Any]:
    (batch, q_rows, _, dim), (_, kv_rows, kv_heads, v_dim) = q.shape, v.shape
    keys, everyone = 64 if sizes.split else 64 * sizes.consumers, WARPGROUP * sizes.consumers
    holders = WARPGROUP if sizes.split else everyone
    rings = {
        "keys": Slots.of_matrices(sizes.k_slots, keys, dim, k.dtype, holders),
        "values": Slots.of_matrices(sizes.v_slots, keys, v_dim, v.dtype, holders),
        "queries": Slots.of_matrices(sizes.q_slots, sizes.queries, dim, q.dtype, everyone),
        "d_outs": Slots.of_matrices(sizes.q_slots, sizes.queries, v_dim, q.dtype, everyone),
    }
    kernel: type[KeyKernel] = _Split if sizes.split else _Together
    if sizes.split:
        rings["shared_weights"] = Slots(1, (64, sizes.queries), jnp.float32, WARPGROUP, WARPGROUP)
    if dq_sum is not None:
        rings["d_scores"] = Slots.of_matrices(2, keys, sizes.queries, q.dtype, everyone, everyone)
        if not sizes.direct:
            rings["staging"] = Slots(2, (64, 64), jnp.float32, WARPGROUP)
    rings["stats"] = Slots(sizes.q_slots, (2, sizes.queries), jnp.float32, everyone)
    results = kernel.launch(
        Schedule(spec, extras, batch, q_rows, kv_rows, side="kv", tile_rows=keys, block_rows=sizes.queries, lanes=kv_heads, siblings=1),
        sizes,
        rings=rings,
        reads={"q_gmem": q, "k_gmem": k, "v_gmem": v, "d_out_gmem": d_out, "stats_gmem": stats},
        writes={
            "dk_gmem": jax.ShapeDtypeStruct((batch * kv_rows, kv_heads, dim), k.dtype),
            "dv_gmem": jax.ShapeDtypeStruct((batch * kv_rows, kv_heads, v_dim), v.dtype),
        },
        updates={} if dq_sum is None else {"dq_gmem": dq_sum},
    )
    return results["dk_gmem"].reshape(k.shape), results["dv_gmem"].reshape(v.shape), results.get("dq_gmem")


@dataclasses.dataclass(frozen=True)
class _Together(KeyKernel):
    name = "jaxflash_backward_keys"
    dq_gmem: Any = None
    d_scores: Any = None
    staging: Any = None

    def consume(self, consumer: Index) -> None:
        turns = ptx.Turns(consumer, self.sizes.consumers, "(" in self.sizes.order)
        turns.start()
        self.each_tile(lambda *a: self.differentiate(consumer, turns, *a))
        if self.staging is not None:
            ptx.await_additions()

    def differentiate(self, consumer, turns, number, first, end):
        sizes, dtype = self.sizes, self.q_gmem.dtype
        dim, v_dim = self.k_gmem.shape[-1], self.v_gmem.shape[-1]
        single, skip = self.dq_gmem is not None, 64 * consumer
        tile, scale = self.tile(number), self.scale(number)
        part = self.schedule.part(tile, skip)
        if single:
            half, panel = (consumer, 0) if dim <= 64 else (0, consumer)
            origin = tile.span.origin + 64 * half
            token, count, head = map(ptx.uniform, (self.schedule.token(tile, "q", origin), tile.sequence.q.stop - origin, tile.lane * self.group))
        k_slot, v_slot = self.keys[number].wait(), self.values[number].wait()
        k, v = k_slot.factor(dim).rows(skip, 64), v_slot.factor(v_dim).rows(skip, 64)
        held_k, held_v = k.hold(sizes.held_k), v.hold(sizes.held_v)

        def start_dq(step):
            return ptx.matmul(self.d_scores[step].matrix().columns(64 * half, 64).T, k_slot.matrix().columns(64 * panel, 64).afresh())

        def add_dq(step, dq, valid=None):
            block, member = self.block(end - 1 - step)
            rows = count - block * sizes.queries
            where = self.dq_gmem.at[head + member], token + block * sizes.queries, rows if valid is None else jnp.where(valid, rows, 0), panel * 4, dq
            ptx.add_chunks(*where) if sizes.direct else ptx.add_chunks_async(*where, self.staging.buffer.at[consumer])

        def block(step, sums):
            dk, dv = sums
            q_slot, do_slot = self.queries[step], self.d_outs[step]
            issued, pending, x = [], {}, {}

            def issue(name, p):
                issued.append(name); pending[name] = p

            def get(name):
                return pending.pop(name).result(later=len(issued) - 1 - issued.index(name))

            for op in sizes.order:
                if op == "S": issue("S", ptx.matmul(k.afresh(), q_slot.wait().factor(dim).T, held=held_k))
                if op == "P": issue("P", ptx.matmul(v.afresh(), do_slot.wait().factor(v_dim).T, held=held_v))
                if op == "l": x["shift"] = self.shift(step)
                if op == "m": x["delta"] = self.delta(step)
                if op == "e":
                    s = get("S")
                    x["p"] = self.weights(s, x["shift"] if "shift" in x else self.shift(step), scale, number, skip, part, end - 1 - step)
                if op == "n": x["p"] = lax.optimization_barrier(x["p"].astype(dtype))
                if op == "-": x["p"] = ptx.settle(x["p"])
                if op == "V": issue("V", ptx.matmul(x["p"].astype(dtype), do_slot.matrix(v_dim), onto=dv))
                if op == "d":
                    dp = get("P")
                    if single: v_slot.release(when=step == end - 1)
                    x["ds"] = (x["p"].astype(jnp.float32) * (dp + (x["delta"] if "delta" in x else self.delta(step)))).astype(dtype)
                if op == "s":
                    shared = self.d_scores[step]
                    if "Q" in sizes.order: shared.acquire()
                    shared.matrix().rows(skip, 64).write(x["ds"])
                if op == "f":
                    ptx.commit_writes()
                    self.d_scores[step].publish()
                if op == "K": issue("K", ptx.matmul(x["ds"], q_slot.matrix(dim), onto=dk))
                if op == "q":
                    self.d_scores[step].wait()
                    issue("q", start_dq(step))
                if op == "Q":
                    before = jnp.maximum(step - 1, first)
                    pl.when(step > first)(lambda: (self.d_scores[before].wait(), None)[1])
                    issue("q", start_dq(before))
                if op == "g":
                    x["dq"] = get("q")
                    if "Q" in sizes.order: self.d_scores[before].release(when=step > first)
                if op == "o":
                    add_dq(before, x["dq"], step > first) if "Q" in sizes.order else add_dq(step, x["dq"])
                if op == "v": dv = get("V"); do_slot.release()
                if op == "k": dk = get("K"); q_slot.release()
                if op == "(": turns.take()
                if op == ")": turns.pass_on()
            assert not pending
            return dk, dv

        begin, stop = (first, end) if single or "(" in sizes.order else (end - part.end * self.group, end - part.begin * self.group)
        early = not single and sizes.held_k >= k.width and sizes.held_v >= v.width
        if early:
            k_slot.release(); v_slot.release()
        if not single:
            pass_over(first, begin, self.queries, self.d_outs)
        dk, dv = lax.fori_loop(begin, stop, block, (ptx.zeros(64, dim), ptx.zeros(64, v_dim)))
        if "Q" in sizes.order:
            self.d_scores[end - 1].wait()
            dq = start_dq(end - 1).result()
            self.d_scores[end - 1].release()
            add_dq(end - 1, dq)
        if not early:
            k_slot.release()
        if not single:
            if not early: v_slot.release()
            pass_over(stop, end, self.queries, self.d_outs)
        self.write(self.dv_gmem, number, skip, dv)
        self.write(self.dk_gmem, number, skip, dk * scale)


@dataclasses.dataclass(frozen=True)
class _Split(KeyKernel):
    """Wide heads leave a consumer room for one gradient only. One makes P and dV, the other dS and dK."""

    name = "jaxflash_backward_wide_keys"
    shared_weights: Ring

    def consume(self, consumer: Index) -> None:
        pl.when(consumer == 0)(lambda: self.each_tile(self.value_gradient))
        pl.when(consumer == 1)(lambda: self.each_tile(self.key_gradient))

    def value_gradient(self, number: Index, first: Index, end: Index) -> None:
        dim, v_dim = self.k_gmem.shape[-1], self.v_gmem.shape[-1]
        part, scale = self.schedule.part(self.tile(number), 0), self.scale(number)
        k_slot = self.keys[number].wait()
        held = k_slot.factor(dim).hold(self.sizes.held_k)

        def block(step: Index, dv: jax.Array) -> jax.Array:
            q_slot, do_slot = self.queries[step].wait(), self.d_outs[step]
            scores = ptx.matmul(k_slot.factor(dim).afresh(), q_slot.factor(dim).T, held=held)
            shift = self.shift(step)
            weights = self.weights(scores.result(), shift, scale, number, 0, part, end - 1 - step)
            q_slot.release()
            k_slot.release(when=step == end - 1)
            shared = self.shared_weights[step].acquire()
            ptx.spill(shared.ref, weights)
            shared.publish()
            dv = ptx.matmul(weights.astype(self.q_gmem.dtype), do_slot.wait().matrix(v_dim), onto=dv).result()
            do_slot.release()
            return dv

        self.write(self.dv_gmem, number, 0, lax.fori_loop(first, end, block, ptx.zeros(64, v_dim)))

    def key_gradient(self, number: Index, first: Index, end: Index) -> None:
        dim, v_dim = self.k_gmem.shape[-1], self.v_gmem.shape[-1]
        v_slot = self.values[number].wait()
        held = v_slot.factor(v_dim).hold(self.sizes.held_v)

        def block(step: Index, dk: jax.Array) -> jax.Array:
            do_slot = self.d_outs[step].wait()
            d_weights = ptx.matmul(v_slot.factor(v_dim).afresh(), do_slot.factor(v_dim).T, held=held)
            q_slot = self.queries[step].wait()
            delta = self.delta(step)
            d_weights = d_weights.result() + delta
            do_slot.release()
            v_slot.release(when=step == end - 1)
            shared = self.shared_weights[step].wait()
            d_scores = (ptx.read_spilled(shared.ref) * d_weights).astype(self.q_gmem.dtype)
            dk = ptx.matmul(d_scores, q_slot.matrix(dim), onto=dk)
            shared.release()
            dk = dk.result()
            q_slot.release()
            return dk

        self.write(self.dk_gmem, number, 0, lax.fori_loop(first, end, block, ptx.zeros(64, dim)) * self.scale(number))
