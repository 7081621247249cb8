"""The second of two passes: dK and dV, with four matmuls a block."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash.indices import Index
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.key_tiles import KeyKernel
from jaxflash.kernels.hopper.rings import WARPGROUP, Ring, Slots, pass_over, wait_for
from jaxflash.kernels.hopper.rowwise import DELTA
from jaxflash.kernels.hopper.tuning import KeyTiles
from jaxflash.spec import Extras, Spec


def key_pass(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, terms: jax.Array
) -> tuple[Any, ...]:
    """dK and dV, which may still have to be `rounded`."""
    sizes = OneGradientEach.choose(tuning.KEY_PASS, spec, k, v, extras)
    plain = spec.softcap is None and not (spec.dropout_rate or spec.functions) and extras.alibi_slopes is None
    kernel: type[KeyKernel]
    if sizes.split:
        kernel = _PackedOneGradientEach if extras.packed and plain else OneGradientEach
    else:
        kernel = _PackedGradients if extras.packed and plain and not sizes.tight else _BothGradients
    return kernel.run(spec, q, k, v, extras, d_out, terms, sizes)


@dataclasses.dataclass(frozen=True)
class _BothGradients(KeyKernel):
    """Each consumer has 64 keys of its own, and lets the blocks that do not see them go by."""

    name = "jaxflash_backward_keys"

    def consume(self, consumer: Index) -> None:
        self.each_tile(lambda number, first, end: self.differentiate(consumer, number, first, end))

    def differentiate(self, consumer: Index, number: Index, first: Index, end: Index) -> None:
        (dim, v_dim), dtype, skip = self.dims, self.q_gmem.dtype, 64 * consumer
        part = self.schedule.part(self.tile(number), skip)
        score = self.score_steps(number, consumer, part, end)
        k_slot, v_slot = self.keys[number].wait(), self.values[number].wait()
        k, v = k_slot.factor(dim).rows(skip, 64), v_slot.factor(v_dim).rows(skip, 64)

        def block(step: Index, sums: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            q_slot, do_slot = self.queries[step].wait(), self.d_outs[step]

            def start_d_weights() -> ptx.Pending:
                return ptx.matmul(v, do_slot.wait().factor(v_dim).T)

            weights_of = self.weights_in(step)
            products = ptx.matmul(k, q_slot.factor(dim).T)
            d_weights = None if self.sizes.tight else start_d_weights()
            here, scores = score(step, products.result(later=int(d_weights is not None)))
            weights = weights_of(scores)
            delta = self.term(step, DELTA)
            kept, weights = here.dropped(weights).astype(dtype), scores.to_products(weights)
            if d_weights is None:  # Only once P is rounded is there room for dP.
                kept, weights = lax.optimization_barrier((kept, weights.astype(dtype)))
                d_weights = start_d_weights()
            dv = ptx.matmul(kept, do_slot.matrix(v_dim), onto=sums[1])
            d_scores = here.d_scores(weights, d_weights.result(later=1), delta())
            dk = ptx.matmul(d_scores.astype(dtype), q_slot.matrix(dim), onto=sums[0])
            dv = dv.result(later=1)
            do_slot.release()
            dk = dk.result()
            q_slot.release()
            return dk, dv

        begin, stop = end - part.end * self.heads, end - part.begin * self.heads
        pass_over(first, begin, self.queries, self.d_outs)
        dk, dv = lax.fori_loop(begin, stop, block, (ptx.zeros(64, dim), ptx.zeros(64, v_dim)))
        k_slot.release()
        v_slot.release()
        pass_over(stop, end, self.queries, self.d_outs)
        self.write_dv(number, skip, dv)
        self.write_dk(number, skip, dk)


class _PackedGradients(_BothGradients):
    """The producer has packed sequences to seek, and gets the registers that no option needs."""

    registers: ClassVar = {2: (40, 232)}


@dataclasses.dataclass(frozen=True)
class OneGradientEach(KeyKernel):
    """Wide heads leave a consumer room for one gradient only. One makes P and dV, the other dS and dK."""

    name = "jaxflash_backward_wide_keys"
    weights: Ring

    @classmethod
    def rings(cls, sizes: KeyTiles, k: Any, v: Any) -> dict[str, Slots]:
        weights = Slots(1, (64, sizes.queries), jnp.float32, WARPGROUP, WARPGROUP)
        return super().rings(sizes, k, v) | ({"weights": weights} if sizes.split else {})

    def consume(self, consumer: Index) -> None:
        pl.when(consumer == 0)(lambda: self.each_tile(self.value_gradient))
        pl.when(consumer == 1)(lambda: self.each_tile(self.key_gradient))

    def value_gradient(self, number: Index, first: Index, end: Index) -> None:
        dim, v_dim = self.dims
        score = self.score_steps(number, 0, self.schedule.part(self.tile(number), 0), end)
        k_slot = self.keys[number].wait()

        def block(step: Index, dv: jax.Array) -> jax.Array:
            q_slot, do_slot = self.queries[step], self.d_outs[step]
            wait_for(q_slot, do_slot) if do_slot.fenced else q_slot.wait()  # One fence serves both.
            products = ptx.matmul(k_slot.factor(dim), q_slot.factor(dim).T)
            weights_of = self.weights_in(step)
            here, scores = score(step, products.result())
            weights = weights_of(scores)
            weights = ptx.settle(weights) if self.scoring.buffers else weights
            q_slot.release()
            k_slot.release(when=step == end - 1)
            shared = self.weights[step].acquire(vote=False)
            ptx.hand_over(shared.ref, scores.to_products(weights))
            shared.publish()
            kept = here.dropped(weights).astype(self.q_gmem.dtype)
            dv = ptx.matmul(kept, do_slot.wait(when=not do_slot.fenced).matrix(v_dim), onto=dv).result()
            do_slot.release()
            return dv

        self.write_dv(number, 0, lax.fori_loop(first, end, block, ptx.zeros(64, v_dim)))

    def key_gradient(self, number: Index, first: Index, end: Index) -> None:
        dim, v_dim = self.dims
        v_slot = self.values[number].wait()

        def block(step: Index, dk: jax.Array) -> jax.Array:
            q_slot, do_slot = self.queries[step], self.d_outs[step]
            wait_for(q_slot, do_slot) if do_slot.fenced else do_slot.wait()
            product = ptx.matmul(v_slot.factor(v_dim), do_slot.factor(v_dim).T)
            q_slot.wait(when=not q_slot.fenced)
            delta = self.term(step, DELTA)
            patch = self.patch(self.tile(number), 0, step, end - 1 - step)
            here = self.scoring.place(self.scoring.scorer(patch.tile, patch.head), patch)
            d_weights = here.d_weights(product.result(), delta())
            do_slot.release()
            v_slot.release(when=step == end - 1)
            shared = self.weights[step].wait()
            d_scores = ptx.receive(shared.ref) * d_weights
            product = ptx.matmul(d_scores.astype(self.q_gmem.dtype), q_slot.matrix(dim), onto=dk)
            shared.release()
            dk = product.result()
            q_slot.release()
            return dk

        dk = lax.fori_loop(first, end, block, ptx.zeros(64, dim))
        self.write_dk(number, 0, dk)


class _PackedOneGradientEach(OneGradientEach):
    """As in `_PackedGradients`. With one accumulator each, the consumers can spare more."""

    registers: ClassVar = {2: (56, 224)}
