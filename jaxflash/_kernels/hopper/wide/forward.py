"""The wide forward's consumers, which serve a dense, a paged and a token-gathering producer alike.

    leader:    for j in the tile's blocks:
                   O_left = O_left * rescale + P V_(j-1);   hand P and rescale over
                   S = Q K_j^T, piece by piece;   m, P, rescale = softmax(S)
    follower:  for j in the tile's blocks:  O_right = O_right * rescale + P V_j

If the follower `lags`, it gets P only when the next `Q K^T` has been issued, so that the tensor cores have
its half to do during the softmax. In latent attention (DeepSeek-V2, arXiv:2405.04434) V's pieces are K's.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed
from jaxflash._core import softmax
from jaxflash._core.options import traits
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.pipeline import Pipeline, Stages
from jaxflash._kernels.hopper.wide.pieces import BODY, Matmuls, Piece, Product, columns, empty_sums, halves
from jaxflash._kernels.hopper.wide.queries import WideQueries
from jaxflash._kernels.mosaic.forward_results import ForwardResults, result_types
from jaxflash._kernels.mosaic.lazy_softmax import Weights, may_reuse_max


class _State(NamedTuple):
    """The leader's registers after a softmax. `out` lacks that block's `P V`, and its `rescale`."""

    out: list[jax.Array]
    p: jax.Array
    rescale: jax.Array
    row_max: jax.Array
    row_sum: jax.Array


def _rescaled(out: Sequence[jax.Array], rescale: jax.Array) -> list[jax.Array]:
    rescales = ptx.any_but_one(rescale)
    return [ptx.rescaled(x, rescale, rescales) for x in out]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideForward(ForwardResults, WideQueries):
    name = "jaxflash_wide_forward"
    sizes: tuning.WideQueryTiles
    rescales: Pipeline  # Travels with `weights`, and under its barriers.
    factors: Pipeline  # For each tile, what finishes its rows.

    @classmethod
    def pipelines(cls, sizes: Any, k: Typed, v: Typed) -> dict[str, Stages]:
        return super().pipelines(sizes, k, v) | {"rescales": columns(1), "factors": columns(1)}

    @property
    def streamed(self) -> tuple[int, ...]:
        return self.dims[:1] if self.spec.latent else self.dims

    def values_of(self, step: Index) -> list[Piece]:
        return self.pieces_of(step, 0 if self.spec.latent else 1, self.v_dim)

    @property
    def v_dim(self) -> int:
        return self.out_gmem.shape[-1]

    @property
    def lags(self) -> bool:
        """The next block of keys must find room while the follower still holds its pieces of this one."""
        keys, values = (pl.cdiv(min(dim, BODY), self.sizes.piece) for dim in self.dims)
        held = (keys if self.spec.latent else values) - values // 2
        return self.sizes.lags and self.sizes.slots >= keys + held

    def lead(self) -> None:
        self.consume_tiles(self.attend, jnp.int32(0))

    def attend(self, number: Index, first: Index) -> Index:
        """The leader's part of a tile, whose blocks begin at step `first`. Returns the step after them."""
        tile, latent = self.tile(number), self.spec.latent
        end, score = first + ptx.uniform(tile.range.blocks), self.score_steps(number, first)
        q, kept = self.queries[number].wait(), len(self.values_of(first)) if latent else 0

        def weigh(step: Index, matmuls: Matmuls, qk: Product, state: _State) -> _State:
            self.await_note(step)
            matmuls.release()
            product = qk()
            q.release(when=step == end - 1)
            here, scores = score(step, product)
            if step is first or self.spec.with_max or not may_reuse_max(self.spec, self.extras):
                p, rescale = Weights.online(scores, state.row_max)
            else:
                p, rescale = Weights.lazily(scores, state.row_max)
            p = self.release_note(step, p.dropped(here))
            row_sum = state.row_sum * softmax.across(rescale, state.row_sum) + p.sums
            return _State(state.out, p.values.astype(state.p.dtype), rescale, p.row_max, row_sum)

        def start_pv(step: Index, matmuls: Matmuls, state: _State) -> list[Product]:
            own = halves(self.values_of(step))[0]
            out = _rescaled(state.out, state.rescale)
            self.await_pieces(() if latent else own)
            pending = matmuls.accumulate(state.p, own, out)
            self.weights[step].acquire(vote=False).matrix(self.sizes.keys).write(state.p)
            ptx.hand_over_column(self.rescales[step].ref, state.rescale)
            if not self.pieces.fenced:
                ptx.commit_writes()
            return pending

        def publish(step: Index, is_committed: bool = False) -> None:
            if self.pieces.fenced and not is_committed:
                ptx.commit_writes()
            self.await_pieces(() if latent else halves(self.values_of(step))[1])
            self.weights[step].publish()

        def later_step(step: Index, state: _State) -> _State:
            pending = start_pv(step - 1, matmuls := Matmuls(), state)
            if not self.lags:
                publish(step - 1)
                matmuls.release()
            qk = matmuls.contract(q, self.pieces_of(step, 0), kept)
            if self.lags:
                publish(step - 1, True)  # The wait for K has had a fence.
            return weigh(step, matmuls, qk, state._replace(out=[result() for result in pending]))

        out, p = (
            empty_sums(halves(self.values_of(first))[0]),
            ptx.zeros(64, self.sizes.keys, dtype=self.dtype),
        )
        state = _State(out, p, ptx.zeros(64), ptx.zeros(64) - jnp.inf, ptx.zeros(64, 8))
        state = weigh(first, matmuls := Matmuls(), matmuls.contract(q, self.pieces_of(first, 0), kept), state)
        state = lax.fori_loop(first + 1, end, later_step, state)
        pending = start_pv(end - 1, matmuls, state)
        publish(end - 1)
        factor, stats = self.hand_over_factor(number, state.row_max, state.row_sum)
        self.store(self.tile(number), 0, self.finished(matmuls.finish(pending), factor), stats)
        self.tiles[number].release()
        return end

    def hand_over_factor(
        self, number: Index, row_max: jax.Array, row_sum: jax.Array
    ) -> tuple[jax.Array, softmax.SoftmaxStats]:
        """Concludes a tile's softmax, and tells the follower the factor that finishes each row."""
        factor, stats, _ = self.conclude(self.tile(number), 0, row_max, row_sum)
        ptx.hand_over_column((stage := self.factors[number].acquire(vote=False)).ref, factor)
        stage.publish()
        return factor, stats

    def follow(self) -> None:
        def add(step: Index, out: list[jax.Array]) -> list[jax.Array]:
            p, matmuls = self.weights[step].wait(), Matmuls()
            out = _rescaled(out, ptx.receive_column(self.rescales[step].ref))
            out = matmuls.finish(
                matmuls.accumulate(p.matrix(self.sizes.keys), halves(self.values_of(step))[1], out)
            )
            p.release()
            return out

        def one(number: Index, first: Index) -> Index:
            end, own = first + ptx.uniform(self.tile(number).range.blocks), halves(self.values_of(first))[1]
            out = lax.fori_loop(first, end, add, empty_sums(own))
            factor = ptx.receive_column((stage := self.factors[number].wait()).ref)
            self.store(self.tile(number), 0, self.finished(out, factor), None, own[0].left)
            stage.release()
            self.tiles[number].release()
            return end

        self.consume_tiles(one, jnp.int32(0))

    def finished(self, pieces: Sequence[jax.Array], factor: jax.Array) -> jax.Array | None:
        if not pieces:
            return None
        out = jnp.concatenate(pieces, axis=1)
        out, factor = out * softmax.across(factor, out), softmax.across(factor, out)
        may_make_nan = traits(self.spec, self.extras).may_make_nan  # In a padded row.
        return jnp.where(factor == 0, 0.0, out) if may_make_nan else out


def dense_forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras
) -> tuple[jax.Array, ...]:
    """For dense and packed calls, with the producer of `queries.py`."""
    writes = result_types(spec, extras, q.shape[:3], v.shape[-1])
    return WideForward.run(spec, q, k, k if spec.latent else v, extras, tuning.WIDE_FORWARD, writes)
