"""The first of two passes: dQ, with three matmuls a block, and the row terms that the second pass reads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash import softmax
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.query_tiles import QueryKernel
from jaxflash.kernels.hopper.rings import WARPGROUP, Ring, Slots, pass_over
from jaxflash.kernels.hopper.rowwise import Saved, row_terms
from jaxflash.kernels.hopper.schedule import Claim, Tile
from jaxflash.sequences import Index
from jaxflash.spec import Extras, Spec


def query_pass(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, saved: Saved
) -> tuple[jax.Array, jax.Array]:
    """dQ, and the `row_terms` of every query that is no padding."""
    (batch, rows, heads, dim), sizes = q.shape, tuning.look_up(tuning.QUERY_PASS, spec, k, v, extras)
    writes = {
        "dq_gmem": jax.ShapeDtypeStruct((batch * rows, heads, dim), jnp.float32 if spec.raw_dq else q.dtype),
        "terms_gmem": jax.ShapeDtypeStruct((heads, 2, batch * rows), jnp.float32),
    }
    reads = {"d_out_gmem": d_out, "saved_gmem": saved}
    d_outs = Slots.of_matrices(sizes.slots[0] * sizes.consumers, 64, v.shape[-1], q.dtype, WARPGROUP)
    dq, terms = _QueryPass.run(spec, q, k, v, extras, sizes, writes, reads, {"d_outs": d_outs})
    return dq.reshape(q.shape), terms


@dataclasses.dataclass(frozen=True)
class _QueryPass(QueryKernel):
    name = "jaxflash_backward_queries"
    d_out_gmem: Any
    saved_gmem: Saved
    dq_gmem: Any
    terms_gmem: Any
    d_outs: Ring

    def produce(self, counter: Any) -> None:
        def fetch(number: Index, tile: Tile, claim: Claim, step: Index) -> tuple[Index, Index]:
            self.prefetch(tile, self.q_gmem, self.d_out_gmem)

            @pl.loop(0, self.sizes.consumers)
            def _(consumer: Index) -> None:
                head, skip = self.share(tile, consumer)
                token = self.schedule.token(tile, "q", tile.top + skip)
                ptx.prefetch_rows(self.saved_gmem.out, (token, head), 64)

            def block(visit: Index, _: None) -> None:
                place, count = self.keys_from(tile, tile.span.origin + visit * self.sizes.keys)
                count = count if self.schedule.ragged("kv") else None
                self.keys[step + visit].acquire().fetch(self.k_gmem, place, count)
                self.values[step + visit].acquire().fetch(self.v_gmem, place, count)
                streams = (self.queries, self.q_gmem), (self.d_outs, self.d_out_gmem)
                pl.when(visit == 0)(lambda: self.fetch_queries(number, tile, *streams))

            return claim.during(tile.span.blocks, block, None)[0], step + tile.span.blocks

        self.announce(counter, fetch, jnp.int32(0))

    def consume(self, consumer: Index) -> None:
        self.follow(lambda number, first: self.differentiate(consumer, number, first), jnp.int32(0))

    def differentiate(self, consumer: Index, number: Index, first: Index) -> Index:
        """Does one tile, whose blocks begin at step `first`. Returns the step after them."""
        dim, v_dim, dtype = self.q_gmem.shape[-1], self.v_gmem.shape[-1], self.q_gmem.dtype
        tile, scale = self.tile(number), self.scale(number)
        head, skip = self.share(tile, consumer)
        token = self.schedule.token(tile, "q", tile.top + skip)
        shift, delta = row_terms(self.saved_gmem, head, token, tile.existing - skip, dtype, self.terms_gmem)
        part, end = self.schedule.part(tile, skip), first + ptx.uniform(tile.span.blocks)

        slots = [
            ring[number * self.sizes.consumers + consumer].wait() for ring in (self.queries, self.d_outs)
        ]
        q, d_out = slots[0].factor(dim), slots[1].factor(v_dim)

        def mask(scores: jax.Array, block: Index) -> jax.Array:
            tile = self.tile(number)
            return self.mask(scores, tile, consumer, tile.span.origin + block * self.sizes.keys)

        def step(block: Index, dq: jax.Array) -> jax.Array:
            k_slot, v_slot = self.keys[first + block].wait(), self.values[first + block]
            scores = ptx.matmul(q, k_slot.factor(dim).T)
            d_weights = ptx.matmul(d_out, v_slot.wait().factor(v_dim).T)
            scores = scores.result(later=1)
            scores = scores * (scale * softmax.LOG2_E) + softmax.across(shift, scores)
            weights = ptx.settle(jnp.exp2(lax.cond(part.masks(block), mask, lambda x, _: x, scores, block)))
            d_weights = d_weights.result()
            v_slot.release()
            d_scores = weights * (d_weights + softmax.across(delta, weights))
            dq = ptx.matmul(d_scores.astype(dtype), k_slot.matrix(dim), onto=dq).result()
            k_slot.release()
            return dq

        pass_over(first, first + part.begin, self.keys, self.values)
        dq = lax.fori_loop(part.begin, part.end, step, ptx.zeros(64, dim))
        for slot in slots:
            slot.release()
        pass_over(first + part.end, end, self.keys, self.values)

        tile = self.tile(number)
        head, skip = self.share(tile, consumer)
        dq = dq if self.schedule.spec.raw_dq else (dq * scale).astype(dtype)
        ptx.store_rows(
            self.dq_gmem.at[:, head], self.schedule.token(tile, "q", tile.top + skip), tile.owned - skip, dq
        )
        self.tiles[number].release()
        return end
