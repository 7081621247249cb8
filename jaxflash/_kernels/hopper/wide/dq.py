"""The wide dQ kernel's consumers, and its launch for dense and packed calls.

    leader:    delta = rowsum(dO * O), stored with the lse for the other passes
               for j in the tile's blocks:
                   dP = dO V_j^T;  S = Q K_j^T;  dS = exp2(S - lse) * (dP - delta);  hand dS over
                   dQ_left += dS K_j
    follower:  for j in the tile's blocks:  dQ_right += dS K_j

Q and dO leave room for little more than one block. V goes first, since its pieces are spent at once, while
those of K must stay.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, Typed
from jaxflash._core.scores import Scores
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.bwd.dq_results import DqResults, centre_stages
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Pipeline, Stage, Stages
from jaxflash._kernels.hopper.wide.pieces import Matmuls, Piece, columns, empty_sums, halves
from jaxflash._kernels.hopper.wide.queries import WideQueries
from jaxflash._kernels.mosaic.lazy_softmax import partial_row_sums
from jaxflash._kernels.mosaic.pre_post import row_terms
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


def run_dq(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    d_out: jax.Array,
    saved: Saved,
    key_centres: jax.Array | None,
) -> tuple[Any, ...]:
    """See `DqResults.run_dq`."""
    kernel = WideDq if key_centres is None else _CentredDq
    return kernel.run_dq(spec, q, k, v, extras, tuning.WIDE_DQ, d_out, saved, key_centres)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideDq(DqResults, WideQueries):
    name = "jaxflash_wide_dq"
    d_out_gmem: ptx.Ref
    d_outs: Pipeline
    residues: Any = None  # For each tile, its rows' sums of dS.

    @classmethod
    def pipelines(cls, sizes: Any, k: Typed, v: Typed) -> dict[str, Stages]:
        d_outs = Stages.of_matrices(sizes.stages[0], 64, v.shape[-1], v.dtype, WARPGROUP)
        return super().pipelines(sizes, k, v) | {"d_outs": d_outs}

    @property
    def v_dim(self) -> int:
        return self.d_out_gmem.shape[-1]

    @property
    def held(self) -> list[tuple[Pipeline, ptx.Ref]]:
        return [(self.d_outs, self.d_out_gmem), *super().held]

    @property
    def sources(self) -> list[ptx.Ref]:
        return super().sources[::-1]

    @property
    def streamed(self) -> tuple[int, ...]:
        return self.dims[:1] if self.spec.latent else self.dims[::-1]

    def keys_of(self, step: Index) -> list[Piece]:
        return self.pieces_of(step, len(self.streamed) - 1)

    def after_tile(self, number: Index, tile: WorkTile) -> None:
        self.fetch_centre(number, tile)

    def lead(self) -> None:
        self.consume_tiles(self.differentiate, jnp.int32(0))

    def differentiate(self, number: Index, first: Index) -> Index:
        """The leader's part of a tile, whose blocks begin at step `first`. Returns the step after them."""
        tile = self.tile(number)
        terms = row_terms(self.saved_gmem, self.row_tile(tile, 0), self.dtype, self.terms_gmem)
        end, score = first + ptx.uniform(tile.range.blocks), self.score_steps(number, first)
        d_out, q = self.d_outs[number].wait(), self.queries[number].wait()

        def block(step: Index, sums: tuple[Any, ...]) -> tuple[Any, ...]:
            (dq, options, residue), keys, matmuls = sums, self.keys_of(step), Matmuls()
            if self.spec.latent:
                qk = matmuls.contract(q, keys, len(keys))
                dp = matmuls.contract(d_out, values := self.pieces_of(step, 0, self.v_dim), len(keys), True)
                later = len(values)
            else:
                dp = matmuls.contract(d_out, self.pieces_of(step, 0), 0)
                qk, later = matmuls.contract(q, keys, len(keys)), 0
            self.await_note(step)
            here, scores = score(step, qk(later))
            shared = self.weights[step].acquire(vote=False)
            self.hand_over_p(shared, scores, terms)
            ds, options = self.d_scores(self.tile(number), 0, here, scores, terms, dp, options)
            ds = self.release_note(step, self.without_padding(ds, terms))
            for stage in (q, d_out):
                stage.release(when=step == end - 1)
            shared.matrix(self.sizes.keys).write(rounded := ds.astype(self.dtype))
            ptx.commit_writes()
            shared.publish()
            pending = matmuls.accumulate(rounded, halves(keys)[0], dq)
            if residue is not None:  # dS's own rounding stays in dQ, as in plain attention.
                residue = ptx.settle(residue + partial_row_sums(ds))
            return matmuls.finish(pending), options, residue

        residue = None if self.centres_gmem is None else ptx.zeros(64, 8)
        start = empty_sums(halves(self.keys_of(first))[0]), self.no_option_sums(self.tile(number), 0), residue
        dq, options, residue = lax.fori_loop(first, end, block, start)
        self.store_option_sums(self.tile(number), 0, options)
        if residue is not None:
            stage, residue = self.residues[number].acquire(vote=False), residue.sum(axis=1)
            ptx.hand_over_column(stage.ref, residue)
            stage.publish()
        self.finish(number, dq, residue, 0)
        return end

    def hand_over_p(self, shared: Stage, scores: Scores, terms: Any) -> None:
        """Lays P beside dS, if the follower needs it."""

    def follow(self) -> None:
        def one(number: Index, first: Index) -> Index:
            end, own = first + ptx.uniform(self.tile(number).range.blocks), halves(self.keys_of(first))[1]
            dq = lax.fori_loop(first, end, functools.partial(self.add, number, first), empty_sums(own))
            self.after_steps(number)
            if self.centres_gmem is None:
                self.finish(number, dq, None, own[0].left)
            else:
                stage = self.residues[number].wait()
                self.finish(number, dq, ptx.receive_column(stage.ref), own[0].left)
                stage.release()
            return end

        self.consume_tiles(one, jnp.int32(0))

    def add(self, number: Index, first: Index, step: Index, dq: list[jax.Array]) -> list[jax.Array]:
        """The follower's step."""
        dq = self.add_dq(step, dq)
        self.weights[step].release()
        return dq

    def add_dq(self, step: Index, dq: list[jax.Array]) -> list[jax.Array]:
        ds, matmuls = self.weights[step].wait().matrix(self.sizes.keys), Matmuls()
        return matmuls.finish(matmuls.accumulate(ds, halves(self.keys_of(step))[1], dq))

    def after_steps(self, number: Index) -> None:
        """What the follower does when a tile's steps are over."""

    def finish(self, number: Index, pieces: list[jax.Array], residue: jax.Array | None, left: int) -> None:
        """Stores a consumer's part of dQ. That releases the tile."""
        if pieces:
            dq, tile = jnp.concatenate(pieces, axis=1), self.tile(number)
            dq = dq if residue is None else self.centred(number, dq, residue, left)
            self.store_dq(number, 0, dq, self.scoring.scorer(tile, self.share(tile, 0)[0]), left)
        self.tiles[number].release()


class _CentredDq(WideDq):
    @classmethod
    def pipelines(cls, sizes: Any, k: Typed, v: Typed) -> dict[str, Stages]:
        return super().pipelines(sizes, k, v) | {"key_centres": centre_stages(k, 2), "residues": columns(1)}
