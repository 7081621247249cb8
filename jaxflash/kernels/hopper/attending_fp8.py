"""The consumers of a forward kernel when q, k and v are fp8.

The tensor cores add fp8 products in about 14 bits, too few for a long row. So each block's `P V` goes into
registers of its own, a piece at a time, and joins the output in the multiply-add that rescales it. That
leaves no registers for the next block's scores: a consumer does one thing at a time, and the others fill
its waits.
"""

import dataclasses
import functools
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash import softmax
from jaxflash.indices import Index
from jaxflash.kernels.hopper import ptx
from jaxflash.kernels.hopper.rings import Slot
from jaxflash.kernels.hopper.weights import Weights

if TYPE_CHECKING:
    from jaxflash.kernels.hopper.attending import Attending

_LARGEST_WEIGHT = 256  # Instead of 1, which would leave half of e4m3's exponents unused.
_LEAST_SCALE = 2.0**-100  # As good as 0, but keeps a hidden score at -inf.
KNOBS: dict[str, Any] = {"piece": 64, "ahead": 1, "turn": "pv"}


class _State(NamedTuple):
    out: jax.Array
    peak: jax.Array
    total: jax.Array


@dataclasses.dataclass(frozen=True)
class Fp8Consumer:
    kernel: "Attending"
    number: Index

    @property
    def turns(self) -> ptx.Turns:
        return ptx.Turns(self.number, self.kernel.sizes.consumers)

    def run(self) -> None:
        self.turns.start()
        self.kernel.tiles[0].wait().release()
        self.kernel.follow(self.attend, jnp.int32(0), first=1)

    def attend(self, number: Index, first: Index) -> Index:
        """Goes through the blocks of one tile, from step `first`, and returns the next step."""
        kernel, tile = self.kernel, self.kernel.tile(number)
        blocks, edges = ptx.uniform(tile.span.blocks), ptx.uniform(tile.span.edges)
        scorer = kernel.scoring.scorer(tile, kernel.share(tile, self.number)[0])
        # A scale that is known to be positive costs no instruction, so its sign goes to the products.
        flips = ptx.uniform(jnp.int32(scorer.scale < 0)) != 0
        scale = jnp.maximum(jnp.abs(jnp.float32(scorer.scale)), _LEAST_SCALE)
        scorer = dataclasses.replace(scorer, scale=scale, is_scale_positive=True)
        lift = math.log(_LARGEST_WEIGHT) * scorer.base.unit
        q_slot, dim = kernel.query_slot(number, self.number).wait(), kernel.q_gmem.shape[-1]

        def block(masked: bool, step: Index, state: _State) -> _State:
            def release_keys() -> None:
                kernel.keys[step].release()
                q_slot.release(when=step == first + blocks - 1)

            keys = kernel.keys[step].wait()
            if KNOBS["turn"] == "qk":
                self.turns.take()
            pending = ptx.matmul(q_slot.factor(dim), keys.factor(dim).T)
            if KNOBS["turn"] == "qk":
                self.turns.pass_on()
            products = pending.result()
            if not kernel.scoring.buffers:
                release_keys()
            if KNOBS["turn"] == "softmax":
                self.turns.take()
            products = lax.cond(flips, jnp.negative, lambda x: x, products)
            patch = functools.partial(kernel.visited, number, self.number, step, step - first)
            here, scores = kernel.scoring.score(scorer, products, patch, masked)
            weights, shrink = Weights.online(scores, state.peak, lift)
            if kernel.scoring.buffers:
                release_keys()
            total = state.total * softmax.across(shrink, state.total) + weights.sums
            rounded = ptx.to_fp8(weights.dropped(here).values)
            if KNOBS["turn"] == "softmax":
                self.turns.pass_on()
            out = self.add_values(state.out, shrink, rounded, kernel.values[step])
            return _State(out, weights.peak, total)

        state = _State(ptx.zeros(64, kernel.out_gmem.shape[-1]), ptx.zeros(64) - jnp.inf, ptx.zeros(64, 8))
        state = lax.fori_loop(first, first + edges, functools.partial(block, True), state)
        state = lax.fori_loop(first + edges, first + blocks, functools.partial(block, False), state)
        kernel.write(number, self.number, *state)
        return first + blocks

    def add_values(self, out: jax.Array, shrink: jax.Array, weights: Any, slot: Slot) -> jax.Array:
        """`out * shrink + weights @ V`."""
        width, piece, ahead = out.shape[1], KNOBS["piece"], KNOBS["ahead"]
        lefts = range(0, width, piece)
        values = slot.wait().matrix(self.kernel.sizes.keys)
        if KNOBS["turn"] == "pv":
            self.turns.take()
        pending: list[ptx.Pending] = []
        pieces = []
        for i, left in enumerate(lefts):
            for following in lefts[len(pending) : i + 1 + ahead]:
                pending.append(ptx.matmul(weights, values.rows(following, min(piece, width - following)).T))
                if following == lefts[-1] and KNOBS["turn"] == "pv":
                    self.turns.pass_on()
            product = pending[i].result(later=len(pending) - 1 - i)
            if left == lefts[-1]:
                slot.release()
            pieces.append(out[:, left : left + piece] * softmax.across(shrink, product) + product)
            if len(pending) < len(lefts):
                pieces[-1] = ptx.settle(pieces[-1])
        return jnp.concatenate(pieces, axis=1)
