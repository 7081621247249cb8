"""The consumers of a forward kernel.

A tile is 64 queries for each consumer. In one step a consumer starts this block's `Q K^T` and the
previous block's `P V`, and takes this block's softmax while the latter runs. Steps run on across
tiles: a tile's last `P V` and its results go out during the first step of the next.
"""

import abc
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._core import softmax
from jaxflash._core.scores import Scorer, Scores
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.fwd.mainloop_fp8 import Fp8Consumer
from jaxflash._kernels.hopper.pipeline import Pipeline, Stage, Stages, wait_for
from jaxflash._kernels.hopper.q_stationary import QStationary
from jaxflash._kernels.mosaic.lazy_softmax import Weights, may_reuse_max
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile
from jaxflash._kernels.mosaic.tile_scores import Patch


@dataclasses.dataclass(frozen=True)
class ForwardKernel(QStationary):
    """The pipelines of tiles and of values each open with a blank, which the very first step takes for the
    tile and the block before it. So `keys[step]` and `values[step]` are used in the same step.

    In fp8 no block is left for the next step, and there is no blank of values. Those land in `raw_values`,
    and reach `values` transposed.
    """

    converting_warps: ClassVar[int]
    out_gmem: Any
    lse_gmem: Any
    _: dataclasses.KW_ONLY
    lse_error_gmem: Any = None
    raw_values: Pipeline | None = None

    @property
    def is_fp8(self) -> bool:
        return self.q_gmem.dtype.itemsize == 1

    @classmethod
    def pipelines(cls, sizes: Any, k: Any, v: Any) -> dict[str, Stages]:
        pipelines = super().pipelines(sizes, k, v)
        if v.dtype.itemsize == 1:
            values, rows = pipelines["values"], pl.cdiv(v.shape[-1], 32) * 32
            warps = cls.converting_warps
            pipelines["raw_values"] = dataclasses.replace(values, count=sizes.raw, readers=warps)
            pipelines["values"] = Stages.of_matrices(
                values.count, rows, sizes.keys, v.dtype, values.readers, warps
            )
        return pipelines

    @abc.abstractmethod
    def store(self, tile: WorkTile, consumer: Index, out: jax.Array, stats: softmax.SoftmaxStats) -> None: ...

    def statistics(self, stats: softmax.SoftmaxStats) -> Iterator[tuple[Any, jax.Array]]:
        """The lse and perhaps its error, each after the array that it goes into."""
        columns = softmax.base_for(self.scheduler.extras).statistics(stats, self.lse_error_gmem is not None)
        return zip((self.lse_gmem, self.lse_error_gmem), columns, strict=False)

    def consume(self, consumer: Index) -> None:
        (Fp8Consumer if self.is_fp8 else _Consumer)(self, consumer).run()

    def convert(self, *streams: tuple[Any, Pipeline]) -> None:
        """Brings each step's fp8 stages into the form that wgmma takes, from one pipeline to another."""

        def step(number: Index, streams: Any = streams) -> None:
            for raw, ready in streams:
                source, target = raw[number].wait(), ready[number].acquire()
                if self.is_fp8:
                    ptx.transpose(source.ref, target.ref, self.converting_warps)
                else:
                    ptx.widen(source.ref, target.ref)
                ptx.commit_writes()
                target.publish()
                source.release()

        def one(number: Index, first: Index) -> Index:
            end = first + ptx.uniform(self.tile(number).block_range.blocks)
            self.tiles[number].release()
            pl.loop(first, end)(step)
            return end

        self.tiles[0].wait().release()
        end = self.consume_tiles(one, jnp.int32(0), first=1)[1]
        if not self.is_fp8:
            step(end, [x for x in streams if x[1] is self.values])

    def q_stage(self, number: Index, consumer: Index) -> Stage:
        return self.queries[(number - 1) * self.sizes.consumers + consumer]

    def visited(self, number: Index, consumer: Index, step: Index, visit: Index) -> Patch:
        """The patch of a step, which is the tile's `visit`."""
        tile = self.tile(number)
        return self.patch(
            tile, consumer, step, self.scheduler.block_row(tile, tile.block_range.masked_first(visit))
        )

    def write(
        self, number: Index, consumer: Index, out: jax.Array, row_max: jax.Array, row_sum: jax.Array
    ) -> jax.Array:
        """Normalises and stores a consumer's output, and returns it. That ends its use of the tile."""
        tile = self.tile(number)
        head, skip = self.share(tile, consumer)
        scorer, exists = self.scoring.scorer(tile, head), ptx.row_index() < tile.existing - skip
        if (sink := self.scoring.sink(tile, head)) is not None:
            sink = jnp.where(exists, sink, -jnp.inf)
        row_max, row_sum = jnp.where(exists, row_max, -jnp.inf), jnp.where(exists, row_sum.sum(axis=1), 0.0)
        factor, stats = scorer.base.conclude(row_max, row_sum, sink)
        out = out * softmax.across(scorer.gain(factor), out)
        if scorer.function is not None:  # It may have made NaN of a padded row.
            out = jnp.where(softmax.across(exists, out), out, 0.0)
        self.store(tile, consumer, out, stats)
        self.tiles[number].release()
        return out


class _State(NamedTuple):
    """A tile under way. `out` still lacks the last block, whose weights are `owed`.

    While that block is the tile's first, `out` has not `begun`, and holds what the tile before left.
    """

    out: jax.Array
    owed: jax.Array
    row_max: jax.Array
    row_sum: jax.Array
    begun: jax.Array


@dataclasses.dataclass(frozen=True)
class _Consumer:
    kernel: ForwardKernel
    number: Index

    @property
    def ping_pong(self) -> ptx.PingPong:
        return ptx.PingPong(self.number, self.kernel.sizes.consumers)

    def run(self) -> None:
        kernel = self.kernel
        self.ping_pong.start()
        kernel.tiles[0].wait()
        owed = ptx.zeros(64, kernel.sizes.keys, dtype=kernel.q_gmem.dtype)
        state = _State(
            ptx.zeros(64, kernel.out_gmem.shape[-1]), owed, ptx.zeros(64), ptx.zeros(64, 8), jnp.bool_(False)
        )
        number, (step, state) = kernel.consume_tiles(
            lambda number, c: self.attend(number, *c), (jnp.int32(0), state), first=1
        )
        self.write(
            number - 1, state._replace(out=self.weigh_values(kernel.values[step].wait(), state).result())
        )

    def attend(self, number: Index, first: Index, before: _State) -> tuple[Index, _State]:
        """Goes through the blocks of one tile, from step `first`, and completes the tile before."""
        kernel, tile = self.kernel, self.kernel.tile(number)
        blocks, masked_blocks = (
            ptx.uniform(tile.block_range.blocks),
            ptx.uniform(tile.block_range.masked_blocks),
        )
        scorer = kernel.scoring.scorer(tile, kernel.share(tile, self.number)[0])
        q_stage = kernel.q_stage(number, self.number).wait()

        def factors(step: Index) -> tuple[ptx.Matrix, ptx.Matrix]:
            dim = kernel.q_gmem.shape[-1]
            return q_stage.factor(dim), kernel.keys[step].factor(dim).T

        def start(step: Index, state: _State) -> tuple[jax.Array, ptx.Pending]:
            keys, values = kernel.keys[step], kernel.values[step]
            wait_for(keys, values) if values.fenced else keys.wait()  # No fence is to part the two matmuls.
            self.ping_pong.take()
            scores = ptx.matmul(*factors(step))
            out = self.weigh_values(values if values.fenced else values.wait(), state)
            self.ping_pong.pass_on()
            return scores.result(later=1), out

        def score(qk: jax.Array, step: Index, masked: Any) -> tuple[Scorer, Scores]:
            return kernel.scoring.score(
                scorer, qk, lambda: kernel.visited(number, self.number, step, step - first), masked
            )

        def release_keys(step: Index) -> None:
            kernel.keys[step].release()
            q_stage.release(when=step == first + blocks - 1)

        def online(step: Index, state: _State, row_max: jax.Array, masked: Any) -> tuple[Any, Weights, Any]:
            """The ordinary softmax. Returns `out` with the block before, the weights, and the shrinkage."""
            qk, out = start(step, state)
            holds_tables = bool(kernel.scoring.buffers)
            if not holds_tables:
                release_keys(step)
            here, scores = score(qk, step, masked)
            weights, rescale = Weights.online(scores, row_max)
            weights = ptx.settle(weights.dropped(here))
            if holds_tables:
                release_keys(step)
            out = out.result()
            kernel.values[step].release()
            return out, weights, rescale

        def fold(state: _State, out: jax.Array, weights: Weights, rescale: jax.Array | None) -> _State:
            row_sum = state.row_sum
            if rescale is not None:
                out, row_sum = out * softmax.across(rescale, out), row_sum * softmax.across(rescale, row_sum)
            owed = weights.values.astype(state.owed.dtype)
            return _State(out, owed, weights.row_max, row_sum + weights.sums, jnp.bool_(True))

        def first_step() -> _State:
            out, weights, _ = online(first, before, ptx.zeros(64) - jnp.inf, masked_blocks > 0)
            owed = weights.values.astype(before.owed.dtype)
            out = self.write(number - 1, before._replace(out=out))
            return _State(out, owed, weights.row_max, weights.sums, jnp.bool_(False))

        def online_step(masked: Any, step: Index, state: _State) -> _State:
            return fold(state, *online(step, state, state.row_max, masked))

        def reusing_step(step: Index, carry: tuple[_State, jax.Array]) -> tuple[_State, jax.Array]:
            """It carries whether the maximum is large, or it would have to look in every step."""
            state, large = carry

            def rescore() -> Scores:
                q, k = factors(step)
                return score(ptx.matmul(q.afresh(), k.afresh()).result(), step, False)[1]

            def repaired() -> tuple[_State, jax.Array]:
                mended, rescale = weights.repaired(self.number, scorer.base, rescore)
                return fold(state, out, mended.dropped(here), rescale), ptx.any_large(mended.row_max)

            qk, pending = start(step, state)
            here, scores = score(qk, step, False)
            weights = Weights.under(scores, state.row_max)
            outgrown = weights.outgrown(self.number, large)
            out = pending.result()
            kernel.values[step].release()
            carry = lax.cond(
                outgrown, repaired, lambda: (fold(state, out, weights.dropped(here), None), large)
            )
            release_keys(step)
            return carry

        state = first_step()
        state = lax.fori_loop(first + 1, first + masked_blocks, functools.partial(online_step, True), state)
        interior = first + jnp.maximum(masked_blocks, 1), first + blocks
        if may_reuse_max(kernel.scheduler.spec, kernel.scheduler.extras):
            state, _ = lax.fori_loop(*interior, reusing_step, (state, ptx.any_large(state.row_max)))
        else:
            state = lax.fori_loop(*interior, functools.partial(online_step, False), state)
        return first + blocks, state

    def weigh_values(self, values: Stage, state: _State) -> ptx.Pending:
        return ptx.matmul(state.owed, values.matrix(state.out.shape[1]), onto=state.out, adds=state.begun)

    def write(self, number: Index, state: _State) -> jax.Array:
        """Returns the finished output, whose registers the next tile takes over."""
        return self.kernel.write(number, self.number, state.out, state.row_max, state.row_sum)
