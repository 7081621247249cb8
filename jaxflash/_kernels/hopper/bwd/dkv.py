"""The dKV kernel, with four matmuls a block, after FlashAttention-2 (Dao 2023, arXiv:2307.08691).

for each work tile (64 keys a consumer):
    for i in blocks of queries, of each head of the GQA group:
        S^T = K Q_i^T;  dP^T = V dO_i^T;  P = exp2(S - lse);  dS = P * (dP - delta)
        dV += P^T dO_i;  dK += dS^T Q_i
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed
from jaxflash._core.options import traits
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.kv_stationary import KvStationary
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Pipeline, Stages, pass_over, wait_for
from jaxflash._kernels.hopper.tuning import KeyTiles
from jaxflash._kernels.mosaic.pre_post import DELTA, SHIFT


def run_dkv(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, terms: jax.Array
) -> tuple[Any, ...]:
    """dK and dV. They may be in fp32 and in parts, which `rounded` sums."""
    sizes = OneGradientEach.choose(tuning.DKV, spec, k, v, extras)
    seeks = extras.packed and not traits(spec, extras).takes_registers
    kernel: type[KvStationary]
    if sizes.split:
        kernel = _PackedOneGradientEach if seeks else OneGradientEach
    else:
        kernel = _PackedGradients if seeks and not sizes.tight else _BothGradients
    return kernel.run((spec, q, k, v, extras, d_out), terms, sizes)


@dataclasses.dataclass(frozen=True)
class _BothGradients(KvStationary):
    """Each consumer has 64 keys of its own, and lets the blocks that do not see them go by."""

    name = "jaxflash_backward_dkv"

    def consume(self, consumer: Index) -> None:
        self.each_tile(lambda number, first, end: self.differentiate(consumer, number, first, end))

    def differentiate(self, consumer: Index, number: Index, first: Index, end: Index) -> None:
        (dim, v_dim), dtype, skip = self.dims, self.q_gmem.dtype, 64 * consumer
        sub_range = self.scheduler.sub_range(self.tile(number), skip)
        score = self.score_steps(number, consumer, sub_range, end)
        k_stage, v_stage = self.keys[number].wait(), self.values[number].wait()
        k, v = k_stage.factor(dim).rows(skip, 64), v_stage.factor(v_dim).rows(skip, 64)

        def block(step: Index, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            q_stage, do_stage = self.queries[step].wait(), self.d_outs[step]

            def start_dp() -> ptx.Pending:
                return self.start_product(step, DELTA, v, do_stage.wait().factor(v_dim))

            p_of = self.weights_in(step)
            qk = self.start_product(step, SHIFT, k, q_stage.factor(dim))
            dp = None if self.sizes.tight else start_dp()
            here, scores = score(step, qk.result(later=int(dp is not None)))
            p = p_of(scores)
            delta = self.term(step, DELTA)
            kept, p = here.dropped(p).astype(dtype), scores.to_qk(p)
            if dp is None:  # Only once P is rounded is there room for dP.
                kept, p = lax.optimization_barrier((kept, p.astype(dtype)))
                dp = start_dp()
            dv = ptx.matmul(kept, do_stage.matrix(v_dim), onto=sums[1])
            ds = here.d_scores(p, dp.result(later=1), delta())
            dk = ptx.matmul(ds.astype(dtype), q_stage.matrix(dim), onto=sums[0])
            dv = dv.result(later=1)
            do_stage.release()
            dk = dk.result()
            q_stage.release()
            return dk, dv

        begin, stop = end - sub_range.end * self.heads, end - sub_range.begin * self.heads
        pass_over(first, begin, self.queries, self.d_outs)
        dk, dv = lax.fori_loop(begin, stop, block, (ptx.zeros(64, dim), ptx.zeros(64, v_dim)))
        k_stage.release()
        v_stage.release()
        pass_over(stop, end, self.queries, self.d_outs)
        self.write_dv(number, skip, dv)
        self.write_dk(number, skip, dk)


class _PackedGradients(_BothGradients):
    """The producer has packed sequences to seek, and gets the registers that no option needs."""

    registers: ClassVar = {2: (40, 232)}


@dataclasses.dataclass(frozen=True)
class OneGradientEach(KvStationary):
    """Wide heads leave a consumer room for one gradient only. One makes P and dV, the other dS and dK."""

    name = "jaxflash_backward_wide_dkv"
    p: Pipeline

    @classmethod
    def pipelines(cls, sizes: KeyTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        p = Stages(1, (64, sizes.queries), jnp.float32, WARPGROUP, WARPGROUP)
        return super().pipelines(sizes, k, v) | ({"p": p} if sizes.split else {})

    def consume(self, consumer: Index) -> None:
        pl.when(consumer == 0)(lambda: self.each_tile(self.value_gradient))
        pl.when(consumer == 1)(lambda: self.each_tile(self.key_gradient))

    def value_gradient(self, number: Index, first: Index, end: Index) -> None:
        dim, v_dim = self.dims
        score = self.score_steps(number, 0, self.scheduler.sub_range(self.tile(number), 0), end)
        k_stage = self.keys[number].wait()

        def block(step: Index, dv: jax.Array) -> jax.Array:
            q_stage, do_stage = self.queries[step], self.d_outs[step]
            wait_for(q_stage, do_stage) if do_stage.fenced else q_stage.wait()  # One fence serves both.
            qk = self.start_product(step, SHIFT, k_stage.factor(dim), q_stage.factor(dim))
            p_of = self.weights_in(step)
            here, scores = score(step, qk.result())
            p = p_of(scores)
            p = ptx.settle(p) if self.scoring.buffers else p
            q_stage.release()
            k_stage.release(when=step == end - 1)
            shared = self.p[step].acquire(vote=False)
            ptx.hand_over(shared.ref, scores.to_qk(p))
            shared.publish()
            kept = here.dropped(p).astype(self.q_gmem.dtype)
            dv = ptx.matmul(kept, do_stage.wait(when=not do_stage.fenced).matrix(v_dim), onto=dv).result()
            do_stage.release()
            return dv

        self.write_dv(number, 0, lax.fori_loop(first, end, block, ptx.zeros(64, v_dim)))

    def key_gradient(self, number: Index, first: Index, end: Index) -> None:
        dim, v_dim = self.dims
        v_stage = self.values[number].wait()

        def block(step: Index, dk: jax.Array) -> jax.Array:
            q_stage, do_stage = self.queries[step], self.d_outs[step]
            wait_for(q_stage, do_stage) if do_stage.fenced else do_stage.wait()
            q_stage.wait(when=not q_stage.fenced)
            product = self.start_product(step, DELTA, v_stage.factor(v_dim), do_stage.factor(v_dim))
            delta = self.term(step, DELTA)
            patch = self.patch(self.tile(number), 0, step, end - 1 - step)
            here = self.scoring.place(self.scoring.scorer(patch.tile, patch.head), patch)
            dp = here.dp(product.result(), delta())
            do_stage.release()
            v_stage.release(when=step == end - 1)
            shared = self.p[step].wait()
            ds = ptx.receive(shared.ref) * dp
            product = ptx.matmul(ds.astype(self.q_gmem.dtype), q_stage.matrix(dim), onto=dk)
            shared.release()
            dk = product.result()
            q_stage.release()
            return dk

        dk = lax.fori_loop(first, end, block, ptx.zeros(64, dim))
        self.write_dk(number, 0, dk)


class _PackedOneGradientEach(OneGradientEach):
    """Its producer has packed sequences to seek. With one accumulator each, the consumers can spare more."""

    registers: ClassVar = {2: (56, 224)}
