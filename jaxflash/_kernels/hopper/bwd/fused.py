"""The fused backward, with five matmuls a block, after FlashAttention-3 (Shah et al. 2024, arXiv:2407.08608).

    for each work tile (64 keys a consumer):
        for i in blocks of queries, of each head of the GQA group:
            S^T = K Q_i^T;  dP^T = V dO_i^T;  P = exp2(S - lse);  dS = P * (dP - delta)
            dV += P^T dO_i;  dK += dS^T Q_i;  dQ_(i-1) += dS_(i-1) K, atomically in global memory

Both consumers lay their dS into shared memory, and each makes half of the block's dQ from the whole of it.
They do so one step late, so that neither waits for the other, and one's softmax runs during the other's
matmuls.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Flag, Index, Typed
from jaxflash._core.spec import Saved
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.kv_stationary import Call, KvStationary
from jaxflash._kernels.hopper.pipeline import PRODUCER, WARPGROUP, Pipeline, Stages, pass_over
from jaxflash._kernels.hopper.tuning import KeyTiles
from jaxflash._kernels.hopper.warp_specialized import Role, with_idle_warps
from jaxflash._kernels.mosaic import centres
from jaxflash._kernels.mosaic.pre_post import DELTA, SHIFT, postprocess, preprocess

IDLE_WARPS = WARPGROUP - PRODUCER


@dataclasses.dataclass(frozen=True)
class FusedBackward(KvStationary):
    """`dq_gmem` is dQ's fp32 sum, `[heads * tokens, dim]` in the layout of `ptx.chunked`."""

    name = "jaxflash_backward"
    table: ClassVar[Sequence[tuning.Row[KeyTiles | None]]] = tuning.FUSED_BACKWARD
    most_heads = max(tuning.FUSED_BACKWARD_HEADS)
    dq_gmem: ptx.Ref
    ds: Pipeline  # A stage is `[queries, keys]`, which wgmma reads a little faster than the transpose.
    centred_keys: Pipeline | None = None

    @classmethod
    def pipelines(cls, sizes: KeyTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        both = 2 * WARPGROUP
        return super().pipelines(sizes, k, v) | {
            "ds": Stages.of_matrices(2, sizes.queries, 128, k.dtype, both, both)
        }

    @classmethod
    def gradients_of(
        cls, call: Call, saved: Saved, sizes: KeyTiles, reads: dict[str, Any]
    ) -> tuple[jax.Array, ...]:
        """The `row_terms`, dQ, dK and dV, and then any `other_sums`."""
        spec, q, _, _, extras, _ = call
        terms, dq_sum = preprocess(q, saved)
        reads, updates = {"terms_gmem": terms, **reads}, {"dq_gmem": dq_sum, **cls.other_sums(call)}
        dq_sum, *others, dk, dv = cls.run_on(cls.schedule(call, sizes), call, sizes, reads, {}, updates)
        return terms, postprocess(spec, q, extras, dq_sum), dk, dv, *others

    @staticmethod
    def other_sums(call: Call) -> dict[str, jax.Array]:
        """The zeroed arrays to which a subclass adds, by their fields."""
        return {}

    def consume(self, consumer: Index) -> None:
        self.each_tile(lambda number, first, end: self.differentiate(consumer, number, first, end))

    def differentiate(self, consumer: Index, number: Index, first: Index, end: Index) -> None:
        (dim, v_dim), dtype, skip = self.dims, self.q_gmem.dtype, 64 * consumer
        tile = self.tile(number)
        sub_range = self.scheduler.sub_range(tile, skip)
        score = self.score_steps(number, consumer, sub_range, end)
        # A block's dQ is two squares of 64, above each other or side by side. Or it is one, for the first.
        top, left = skip if self.sizes.queries > 64 else 0, skip if dim > 64 else 0
        origin = top + (tile.range.origin if self.scheduler.lists is None else 0)
        tokens = self.terms_gmem.shape[2]
        corner = tile.head_group * self.heads * tokens + self.scheduler.token(tile, "q", origin)
        count = tile.sequence.q.stop - origin
        count = count if max(dim, self.sizes.queries) > 64 else jnp.where(consumer == 0, count, 0)
        corner, count = ptx.uniform(corner), ptx.uniform(count)
        k_stage, v_stage = self.keys[number].wait(), self.values[number].wait()
        k, v = k_stage.factor(dim).rows(skip, 64), v_stage.factor(v_dim).rows(skip, 64)
        dq_keys = k_stage if self.centred_keys is None else self.centred_keys[number]

        def start_dq(step: Index, due: Flag) -> ptx.Pending:
            if dq_keys is not k_stage:
                dq_keys.wait(when=(step == first) & due)
            ds = self.ds[step].wait(when=due).matrix().rows(top, 64)
            return ptx.matmul(ds, dq_keys.matrix().columns(left, 64), needed=due)

        def add_dq(step: Index, dq: jax.Array, due: Flag) -> None:
            self.ds[step].release(when=due)
            block, member = self.block(end - 1 - step)
            row = (
                self.scheduler.block_row(self.tile(number), block)
                if self.scheduler.lists
                else block * self.sizes.queries
            )
            ptx.add_chunks(
                self.dq_gmem, corner + member * tokens + row, jnp.where(due, count - row, 0), left, dq
            )

        def release_keys(step: Index) -> None:
            for stage in (v_stage,) if dq_keys is k_stage else (k_stage, v_stage):
                stage.release(when=step == end - 1)

        def hidden_block(step: Index) -> None:
            """None of its queries sees this consumer's keys, so only the previous block's dQ is left."""
            pass_over(step, step + 1, self.queries, self.d_outs)
            release_keys(step)
            previous, due = jnp.maximum(step - 1, first), step > first
            shared, dq = self.ds[step], start_dq(previous, due)
            nothing = ptx.zeros(64, self.sizes.queries, dtype=dtype)
            shared.acquire(vote=False).matrix().columns(skip, 64).T.write(nothing)
            ptx.commit_writes()
            shared.publish()
            add_dq(previous, dq.result(), due)

        def block(step: Index, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            q_stage, do_stage = self.queries[step].wait(), self.d_outs[step]
            p_of = self.weights_in(step)
            qk = self.start_product(step, SHIFT, k, q_stage.factor(dim))
            dp = self.start_product(step, DELTA, v, do_stage.wait().factor(v_dim))
            here, scores = score(step, qk.result(later=1))
            p = p_of(scores)
            delta = self.term(step, DELTA)
            if scores.tanh is None and scores.is_unmodified:
                p = ptx.settle(p)
                kept = here.dropped(p)
            else:
                kept, p = ptx.settle((here.dropped(p).astype(dtype), scores.to_qk(p)))
            ds = here.d_scores(p, dp.result(), delta()).astype(dtype)
            release_keys(step)

            shared, previous, due = self.ds[step], jnp.maximum(step - 1, first), step > first
            early = None if self.sizes.tight else start_dq(previous, due)
            shared.acquire(vote=False).matrix().columns(skip, 64).T.write(ds)
            dq = early or start_dq(previous, due)
            dv = ptx.matmul(kept.astype(dtype), do_stage.matrix(v_dim), onto=sums[1])
            dk = ptx.matmul(ds, q_stage.matrix(dim), onto=sums[0])
            ptx.commit_writes()
            shared.publish()
            add_dq(previous, dq.result(later=2), due)
            dv = dv.result(later=1)
            do_stage.release()
            dk = dk.result()
            q_stage.release()
            return dk, dv

        # A block of 128 queries that sees one consumer's keys nearly always sees the other's too.
        skips = self.scheduler.uneven and self.scheduler.lists is None and self.sizes.queries == 64
        begin, stop = first, end
        if skips and self.scheduler.blank.sequence.low is not None:
            begin = end - sub_range.end * self.heads
            pl.loop(first, begin)(hidden_block)
        if skips:
            stop = jnp.where(sub_range.end > 0, end - sub_range.begin * self.heads, begin)
        dk, dv = lax.fori_loop(begin, stop, block, (ptx.zeros(64, dim), ptx.zeros(64, v_dim)))
        if skips:
            pl.loop(stop, end)(hidden_block)
        add_dq(end - 1, start_dq(end - 1, True).result(), True)
        dq_keys.release()
        self.write_dv(number, skip, dv)
        self.write_dk(number, skip, dk)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CentredFusedBackward(FusedBackward):
    """Makes dQ from the keys less their centre, which the producer's idle warps work out once a tile."""

    table = tuning.CENTRED_FUSED_BACKWARD
    centres_gmem: ptx.Ref

    @classmethod
    def pipelines(cls, sizes: KeyTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        pipelines = super().pipelines(sizes, k, v)
        return pipelines | {
            "keys": dataclasses.replace(pipelines["keys"], readers=pipelines["keys"].readers + IDLE_WARPS),
            "centred_keys": dataclasses.replace(pipelines["keys"], writers=IDLE_WARPS),
        }

    @classmethod
    def roles(cls, sizes: KeyTiles) -> list[Role]:
        return with_idle_warps(super().roles(sizes), cls.centre_keys)

    def centre_keys(self, _: Index) -> None:
        def one(number: Index, _: None) -> None:
            assert self.centred_keys is not None
            tile = self.tile(number)
            row = centres.row_of(tile, self.extras, self.kv_head(tile), self.k_gmem.shape[2])
            keys, centred = self.keys[number].wait(), self.centred_keys[number]
            ptx.subtract_vector(keys.ref, self.centres_gmem.at[row], centred.ref, IDLE_WARPS)
            ptx.commit_writes()
            centred.publish()
            keys.release()
            self.during_tile(number)
            self.centred_keys[number + 1].acquire()
            self.after_tile(number)
            self.tiles[number].release()

        self.consume_tiles(one, None)

    def during_tile(self, number: Index) -> None:
        """What else the idle warps do while the consumers work,"""

    def after_tile(self, number: Index) -> None:
        """and once those have added the tile's last dQ."""
