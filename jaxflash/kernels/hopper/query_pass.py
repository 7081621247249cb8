"""The first of two passes: dQ, with three matmuls a block, and the row terms that the second pass reads."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash import softmax
from jaxflash.indices import Index
from jaxflash.kernels.hopper import centres, ptx, tuning
from jaxflash.kernels.hopper.array_sums import ArraySums, empty_sums
from jaxflash.kernels.hopper.query_tiles import GradientKernel
from jaxflash.kernels.hopper.rings import WARPGROUP, Slot, Slots, pass_over
from jaxflash.kernels.hopper.rowwise import DELTA, SHIFT, RowTile, count_terms, row_terms, weights_of_rows
from jaxflash.kernels.hopper.schedule import Claim, Tile
from jaxflash.kernels.hopper.scoring import Patch
from jaxflash.kernels.hopper.weights import partial_row_sums
from jaxflash.spec import Extras, Saved, Spec


def query_pass(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    d_out: jax.Array,
    saved: Saved,
    key_centres: jax.Array | None,
) -> tuple[Any, ...]:
    """dQ, the `row_terms` of every query that is no padding, `Gradients.d_slopes`, and the arrays' sums."""
    batch, rows, heads, _ = q.shape
    per_row = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    writes = {
        "dq_gmem": jax.ShapeDtypeStruct(q.shape, spec.dq_dtype(q)),
        "terms_gmem": jax.ShapeDtypeStruct((heads, count_terms(saved), batch * rows), jnp.float32),
        **({"d_slopes_gmem": per_row} if "alibi_slopes" in spec.learned else {}),
    }
    reads = {"d_out_gmem": d_out, "saved_gmem": saved, "centres_gmem": key_centres}
    kernel = _QueryPass if key_centres is None else _CentredQueryPass
    updates = {"sums_gmem": empty_sums(spec, extras) or None}
    sums, dq, terms, *d_slopes = kernel.run(spec, q, k, v, extras, tuning.QUERY_PASS, writes, reads, updates)
    return dq, terms, d_slopes[0] if d_slopes else None, sums


@dataclasses.dataclass(frozen=True)
class _QueryPass(GradientKernel):
    name = "jaxflash_backward_queries"
    saved_gmem: Saved
    dq_gmem: Any
    sums_gmem: Any
    centres_gmem: Any
    key_centres: Any = None
    d_slopes_gmem: Any = None

    def produce(self, producer: Index) -> None:
        def fetch(number: Index, tile: Tile, claim: Claim, step: Index) -> tuple[Index, Index]:
            self.prefetch(tile, self.q_gmem, self.d_out_gmem, self.saved_gmem.out)

            def block(visit: Index, _: None) -> None:
                key = self.schedule.block_row(tile, visit)
                masked = visit < tile.span.edges
                extent = self.extent_of_keys(tile, key, masked)
                self.fetch_keys(step + visit, tile, key, masked, extent)
                self.values[step + visit].acquire().fetch(self.v_gmem, self.keys_from(tile, key)[0], extent)
                streams = (self.queries, self.q_gmem), (self.d_outs, self.d_out_gmem)
                # The tile is read anew, or its addresses would be worked out before the loop, and spill.
                pl.when(visit == 0)(lambda: self.fetch_queries(number, self.tile(number), *streams))

            ticket, _ = claim.during(tile.span.blocks, block, None)
            if self.centres_gmem is not None:
                self.fetch_centre(self.key_centres[number].acquire(), tile)
            return ticket, step + tile.span.blocks

        self.announce(fetch, jnp.int32(0))

    def fetch_centre(self, slot: Slot, tile: Tile) -> None:
        *_, kv_heads, dim = self.k_gmem.shape
        row = centres.row_of(tile, self.schedule.extras, self.scoring.kv_head(tile), kv_heads)
        ptx.fetch_vector(self.centres_gmem, row * dim, dim, slot.ref, 0.0)
        slot.full.await_copies()
        slot.publish()

    def consume(self, consumer: Index) -> None:
        self.follow(lambda number, first: self.differentiate(consumer, number, first), jnp.int32(0))

    def differentiate(self, consumer: Index, number: Index, first: Index) -> Index:
        """Does one tile, whose blocks begin at step `first`. Returns the step after them."""
        dim, v_dim, dtype = self.q_gmem.shape[-1], self.v_gmem.shape[-1], self.q_gmem.dtype
        tile = self.tile(number)
        (head, skip), (place, count) = self.share(tile, consumer), self.queries_of(tile, consumer)
        scorer = self.scoring.scorer(tile, head)
        rows = RowTile(place, self.first_token(tile, consumer), count)
        terms = row_terms(self.saved_gmem, rows, dtype, self.terms_gmem)
        part, end = self.schedule.part(tile, skip), first + ptx.uniform(tile.span.blocks)

        slots = [
            ring[number * self.sizes.consumers + consumer].wait() for ring in (self.queries, self.d_outs)
        ]
        q, d_out = slots[0].factor(dim), slots[1].factor(v_dim)

        def patch(block: Index) -> Patch:
            tile = self.tile(number)
            return self.patch(tile, consumer, first + block, self.schedule.block_row(tile, block))

        def arrays() -> ArraySums:
            return ArraySums(
                self.schedule.spec, self.schedule.extras, self.sums_gmem, consumer, self.tile(number).batch
            )

        def without_padding(x: jax.Array) -> jax.Array:
            """A score function may make NaN of a padded row, and one that a table marks comes as it is."""
            if scorer.function is None and not self.schedule.extras.hides_by_tables:
                return x
            return jnp.where(softmax.across(terms[SHIFT] != -jnp.inf, x), x, 0.0)

        def step(block: Index, sums: tuple[Any, ...]) -> tuple[Any, ...]:
            dq, d_slope, held, residue = sums
            k_slot = self.keys[first + block].wait()
            v_slot = self.values[first + block]
            products = ptx.matmul(q, k_slot.factor(dim).T)
            d_weights = ptx.matmul(d_out, v_slot.wait().factor(v_dim).T)
            here, scores = self.scoring.score(
                scorer, products.result(later=1), lambda: patch(block), part.masks(block)
            )
            weights = weights_of_rows(scores, terms)
            # The chain rule's factors go in early, unless a gradient needs dS without them.
            early = d_slope is None and not held
            weights = ptx.settle(scores.to_products(weights) if early else weights)
            d_weights = d_weights.result()
            v_slot.release()
            d_scores = here.d_scores(weights, d_weights, softmax.across(terms[DELTA], weights))
            if held:
                held = arrays().add(held, scores, without_padding(d_scores))
            if not early:
                d_scores = scores.through_function(d_scores)
                d_slope = None if d_slope is None else d_slope + here.d_slope(d_scores)
                d_scores = scores.through_softcap(d_scores)
            pending = ptx.matmul(d_scores.astype(dtype), k_slot.matrix(dim), onto=dq)
            if residue is not None:  # dS's own rounding stays in dQ, as in plain attention.
                residue = ptx.settle(residue + partial_row_sums(d_scores))
            dq = pending.result()
            k_slot.release()
            return dq, d_slope, held, residue

        pass_over(first, first + part.begin, self.keys, self.values)
        zeros = ptx.zeros(64, dim), None if self.d_slopes_gmem is None else ptx.zeros(64), arrays().start()
        residue = None if self.centres_gmem is None else ptx.zeros(64, 8)
        dq, d_slope, held, residue = lax.fori_loop(part.begin, part.end, step, (*zeros, residue))
        for slot in slots:
            slot.release()
        pass_over(first + part.end, end, self.keys, self.values)

        place, count = self.results_of(self.tile(number), consumer)
        arrays().finish(held)
        dq = without_padding(dq if residue is None else self.centred(number, dq, residue.sum(axis=1)))
        dq = dq if self.schedule.spec.raw_dq else (dq * scorer.scale).astype(dtype)
        ptx.store_rows(*ptx.from_place(self.dq_gmem, place), count, dq)
        if d_slope is not None:
            ptx.store_column(*ptx.from_place(self.d_slopes_gmem, place), count, d_slope)
        self.tiles[number].release()
        return end

    def centred(self, number: Index, dq: jax.Array, residue: jax.Array) -> jax.Array:
        """Takes out each row's sum of dS times the keys' centre, in pieces that fit the registers."""
        slot, pieces = self.key_centres[number].wait(), []
        for left in range(0, dq.shape[1], 64):
            piece = dq[:, left : left + 64]
            centre = ptx.read_across(slot.ref.at[pl.ds(left, piece.shape[1])])
            pieces.append(ptx.settle(piece - softmax.across(residue, piece) * centre))
        slot.release()
        return jnp.concatenate(pieces, axis=1)


class _CentredQueryPass(_QueryPass):
    @classmethod
    def rings(cls, sizes: tuning.QueryTiles, k: Any, v: Any) -> dict[str, Slots]:
        """The centres get one kilobyte, which is all that the largest tiles leave."""
        width = pl.cdiv(k.shape[-1], 64) * 64
        key_centres = Slots(min(256 // width, 2), (width,), jnp.float32, WARPGROUP * sizes.consumers)
        return super().rings(sizes, k, v) | {"key_centres": key_centres}
