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
from jaxflash.indices import Index
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.query_tiles import QueryKernel
from jaxflash.kernels.hopper.schedule import Claim, Tile
from jaxflash.kernels.hopper.scoring import Patch
from jaxflash.kernels.hopper.weights import Weights, may_reuse_peak
from jaxflash.scores import Scorer, Scores, read_sink
from jaxflash.spec import Extras, Spec


def forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras
) -> tuple[jax.Array, jax.Array]:
    (batch, rows, heads, _), v_dim = q.shape, v.shape[-1]
    writes = {
        "out_gmem": jax.ShapeDtypeStruct((batch * rows, heads, v_dim), spec.out_dtype),
        "lse_gmem": jax.ShapeDtypeStruct((batch * rows, heads), jnp.float32),
    }
    out, lse = _Forward.run(spec, q, k, v, extras, tuning.FORWARD, writes)
    return out.reshape(batch, rows, heads, v_dim), lse.reshape(batch, rows, heads)


@dataclasses.dataclass(frozen=True)
class _Forward(QueryKernel):
    """The rings of tiles and of values each open with a blank, which the very first step takes for the
    tile and the block before it. So `keys[step]` and `values[step]` are used in the same step."""

    name = "jaxflash_forward"
    out_gmem: Any
    lse_gmem: Any

    def produce(self, counter: Any) -> None:
        sizes = self.sizes

        def fetch_values(step: Index, owed: tuple[Index, ...]) -> None:
            *place, count = owed
            self.values[step].acquire().fetch(
                self.v_gmem, tuple(place), count if self.schedule.ragged("kv") else None
            )

        def fetch(number: Index, tile: Tile, claim: Claim, state: Any) -> Any:
            step, owed = state
            fetch_queries = functools.partial(
                self.fetch_queries, number - 1, tile, (self.queries, self.q_gmem)
            )
            # With one slot, Q must wait for the tile before to end, and must not hold up its last V.
            fetch_queries() if sizes.slots[0] > 1 else self.prefetch(tile, self.q_gmem)

            def block(visit: Index, owed: Any) -> Any:
                key = self.schedule.block_row(tile, tile.span.edges_first(visit))
                place, count = self.keys_from(tile, key)
                self.fetch_keys(step + visit, tile, key, visit < tile.span.edges, None)
                fetch_values(step + visit, owed)
                if sizes.slots[0] == 1:
                    pl.when(visit == 0)(fetch_queries)
                return *place, count

            ticket, owed = claim.during(tile.span.blocks, block, owed)
            return ticket, (step + tile.span.blocks, owed)

        self.tiles[0].send(self.schedule.blank)
        zero = jnp.int32(0)
        fetch_values(*self.announce(counter, fetch, (zero, (zero, zero, zero, zero + sizes.keys)), first=1))

    def consume(self, consumer: Index) -> None:
        _Consumer(self, consumer).run()


class _State(NamedTuple):
    """A tile under way. `out` still lacks the last block, whose weights are `owed`.

    While that block is the tile's first, `out` has not `begun`, and holds what the tile before left.
    """

    out: jax.Array
    owed: jax.Array
    peak: jax.Array
    total: jax.Array
    begun: jax.Array


@dataclasses.dataclass(frozen=True)
class _Consumer:
    kernel: _Forward
    number: Index

    @property
    def turns(self) -> ptx.Turns:
        return ptx.Turns(self.number, self.kernel.sizes.consumers)

    def run(self) -> None:
        kernel = self.kernel
        self.turns.start()
        kernel.tiles[0].wait()
        owed = ptx.zeros(64, kernel.sizes.keys, dtype=kernel.v_gmem.dtype)
        state = _State(
            ptx.zeros(64, kernel.v_gmem.shape[-1]), owed, ptx.zeros(64), ptx.zeros(64, 8), jnp.bool_(False)
        )
        number, (step, state) = kernel.follow(
            lambda number, c: self.attend(number, *c), (jnp.int32(0), state), first=1
        )
        self.write(number - 1, state._replace(out=self.weigh_values(step, state).result()))

    def attend(self, number: Index, first: Index, before: _State) -> tuple[Index, _State]:
        """Goes through the blocks of one tile, from step `first`, and completes the tile before."""
        kernel, tile = self.kernel, self.kernel.tile(number)
        blocks, edges = ptx.uniform(tile.span.blocks), ptx.uniform(tile.span.edges)
        scorer = kernel.scoring.scorer(tile, kernel.share(tile, self.number)[0])
        q_slot = kernel.queries[(number - 1) * kernel.sizes.consumers + self.number].wait()

        def factors(step: Index) -> tuple[ptx.Matrix, ptx.Matrix]:
            dim = kernel.q_gmem.shape[-1]
            return q_slot.factor(dim), kernel.keys[step].factor(dim).T

        def start(step: Index, state: _State) -> tuple[jax.Array, ptx.Pending]:
            kernel.keys[step].wait()
            self.turns.take()
            scores, out = ptx.matmul(*factors(step)), self.weigh_values(step, state)
            self.turns.pass_on()
            return scores.result(later=1), out

        def patch(step: Index) -> Patch:
            tile = kernel.tile(number)
            key = kernel.schedule.block_row(tile, tile.span.edges_first(step - first))
            return kernel.patch(tile, self.number, step, key)

        def score(products: jax.Array, step: Index, masked: Any) -> tuple[Scorer, Scores]:
            return kernel.scoring.score(scorer, products, lambda: patch(step), masked)

        def release_keys(step: Index) -> None:
            kernel.keys[step].release()
            q_slot.release(when=step == first + blocks - 1)

        def online(step: Index, state: _State, peak: jax.Array, masked: Any) -> tuple[Any, Weights, Any]:
            """The ordinary softmax. Returns `out` with the block before, the weights, and the shrinkage."""
            products, out = start(step, state)
            holds_tables = bool(kernel.scoring.buffers)
            if not holds_tables:
                release_keys(step)
            here, scores = score(products, step, masked)
            weights, shrink = Weights.online(scores, peak)
            weights = ptx.settle(weights.dropped(here))
            if holds_tables:
                release_keys(step)
            out = out.result()
            kernel.values[step].release()
            return out, weights, shrink

        def fold(state: _State, out: jax.Array, weights: Weights, shrink: jax.Array | None) -> _State:
            total = state.total
            if shrink is not None:
                out, total = out * softmax.across(shrink, out), total * softmax.across(shrink, total)
            owed = weights.values.astype(state.owed.dtype)
            return _State(out, owed, weights.peak, total + weights.sums, jnp.bool_(True))

        def first_step() -> _State:
            out, weights, _ = online(first, before, ptx.zeros(64) - jnp.inf, edges > 0)
            owed = weights.values.astype(before.owed.dtype)
            self.write(number - 1, before._replace(out=out))
            return _State(out, owed, weights.peak, weights.sums, jnp.bool_(False))

        def online_step(masked: Any, step: Index, state: _State) -> _State:
            return fold(state, *online(step, state, state.peak, masked))

        def reusing_step(step: Index, state: _State) -> _State:
            def rescore() -> Scores:
                q, k = factors(step)
                return score(ptx.matmul(q.afresh(), k.afresh()).result(), step, False)[1]

            def repaired() -> _State:
                mended, shrink = weights.repaired(self.number, rescore)
                return fold(state, out, mended.dropped(here), shrink)

            products, out = start(step, state)
            here, scores = score(products, step, False)
            weights = Weights.under(scores, state.peak)
            outgrown = weights.outgrown(self.number)
            out = out.result()
            kernel.values[step].release()
            state = lax.cond(outgrown, repaired, lambda: fold(state, out, weights.dropped(here), None))
            release_keys(step)
            return state

        reuses = may_reuse_peak(kernel.schedule.spec, kernel.schedule.extras)
        interior_step = reusing_step if reuses else functools.partial(online_step, False)
        state = first_step()
        state = lax.fori_loop(first + 1, first + edges, functools.partial(online_step, True), state)
        state = lax.fori_loop(first + jnp.maximum(edges, 1), first + blocks, interior_step, state)
        return first + blocks, state

    def weigh_values(self, step: Index, state: _State) -> ptx.Pending:
        values = self.kernel.values[step].wait().matrix(state.out.shape[1])
        return ptx.matmul(state.owed, values, onto=state.out, adds=state.begun)

    def write(self, number: Index, state: _State) -> None:
        kernel, tile = self.kernel, self.kernel.tile(number)
        head, token, skip = kernel.first_token(tile, self.number)
        scorer, exists = kernel.scoring.scorer(tile, head), ptx.row_index() < tile.existing - skip
        if (sink := read_sink(kernel.schedule.extras, tile.batch, head)) is not None:
            sink = jnp.where(exists, sink, -jnp.inf)
        factor, lse = scorer.base.conclude(state.peak, jnp.where(exists, state.total.sum(axis=1), 0.0), sink)
        factor = scorer.gain(factor)
        out = (state.out * softmax.across(factor, state.out)).astype(kernel.out_gmem.dtype)
        ptx.store_rows(kernel.out_gmem.at[:, head], token, tile.owned - skip, out)
        ptx.store_column(kernel.lse_gmem.at[:, head], token, tile.owned - skip, lse)
        kernel.tiles[number].release()
