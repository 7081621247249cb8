"""The gathering forward for tiles of at most 32 rows, such as one token's 16 heads.

A matmul's first factor has 64 rows, so here the keys take that side, and the tile's rows are its columns.
The sums then fit one warpgroup.

    leader:    for j in the tile's blocks:  S^T = K_j Q^T;  m, P^T, rescale = online_softmax(S^T)
    follower:  for j in the tile's blocks:  O^T = O^T * rescale + V_j^T P^T

What belongs to a row of the tile, such as m, is kept in all 64 rows of its column.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed, divide
from jaxflash._core import softmax
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Pipeline, Stage, Stages
from jaxflash._kernels.hopper.tuning import WideQueryTiles
from jaxflash._kernels.hopper.wide.forward import WideForward
from jaxflash._kernels.hopper.wide.gather import Gathering
from jaxflash._kernels.hopper.wide.pieces import Matmuls, columns
from jaxflash._kernels.mosaic.split_kv.packed_gqa import GroupResults
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransposedForward(GroupResults, Gathering, WideForward):
    """For calls whose scores are `is_elementwise`. A note has 1 for each key that was found."""

    sizes: WideQueryTiles
    scratch: Pipeline  # The leader's own, without barriers.

    @classmethod
    def pipelines(cls, sizes: Any, k: Typed, v: Typed) -> dict[str, Stages]:
        return super().pipelines(sizes, k, v) | {
            "weights": Stages.of_matrices(2, 64, sizes.rows, k.dtype, WARPGROUP, WARPGROUP),
            "rescales": columns(2),
            "notes": columns(sizes.notes),
            "scratch": Stages(1, (256,), jnp.float32, WARPGROUP),
        }

    @property
    def has_notes(self) -> bool:
        return True

    def note_present(self, note: ptx.Ref, row: Index) -> None:
        ptx.store_entries(note, jnp.where(row < 0, 0.0, 1.0))

    def _rows(self) -> jax.Array:
        """Which row of the work tile each entry belongs to."""
        return lax.broadcast_in_dim(ptx.column_index(self.sizes.rows), (64, self.sizes.rows), [1])

    def _read(self, stage: Stage) -> jax.Array:
        return ptx.read_across(stage.ref.at[pl.ds(0, self.sizes.rows)])

    def attend(self, number: Index, first: Index) -> Index:
        tile, latent, scratch = self.tile(number), self.spec.latent, self.scratch[0].ref
        end, scorer = first + ptx.uniform(tile.range.blocks), self.scoring.scorer(tile, 0)
        q, kept = self.queries[number].wait(), len(self.values_of(first)) if latent else 0
        meeting, base = scratch.at[pl.ds(0, 128)], scorer.base

        def block(step: Index, stats: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            (old_max, row_sum), matmuls = stats, Matmuls(transposed=True)
            qk = matmuls.contract(q, self.pieces_of(step, 0), kept)
            seen = self._seen(self.tile(number), step, step - first)
            matmuls.release()
            scores = scorer.scores(qk(), None, lambda x: jnp.where(seen, x, -jnp.inf))
            q.release(when=step == end - 1)
            row_max = jnp.maximum(old_max, ptx.over_rows("max", scores.values, meeting) * scores.factor)
            self.notes[step].release()
            origin, rest = softmax.split_shift(shift := softmax.finite(row_max))
            p, rescale = base.exp(scores.values * scores.factor - rest - origin), base.exp(old_max - shift)
            shared = self.weights[step].acquire(vote=False)
            shared.matrix(self.sizes.rows).write(p.astype(self.dtype))
            ptx.hand_over_row(self.rescales[step].ref, rescale)
            ptx.commit_writes()
            self.await_pieces(() if latent else self.values_of(step))
            shared.publish()
            return row_max, row_sum * rescale + p

        zeros = ptx.zeros(64, self.sizes.rows)
        row_max, row_sum = lax.fori_loop(first, end, block, (zeros - jnp.inf, zeros))
        by_row = []
        for at, x in ((128, row_max), (192, ptx.over_rows("add", row_sum, meeting))):
            ptx.hand_over_row(scratch.at[pl.ds(at, 64)], x)
            by_row.append(ptx.receive_column(scratch.at[pl.ds(at, 64)]))
        self.store(self.tile(number), 0, None, self.hand_over_factor(number, *by_row)[1])
        self.tiles[number].release()
        return end

    def _seen(self, tile: WorkTile, step: Index, visit: Index) -> jax.Array:
        """Which keys of a step each row sees. A token's list has been checked by the producer."""
        rows, sequence = self._rows(), tile.sequence
        seen = softmax.across(ptx.receive_column(self.notes[step].wait().ref), rows) != 0
        if self.spec.block_size is None:
            key = softmax.across(self.patch(tile, step, visit).block + ptx.row_index(), rows)
            distance = key - divide(rows, self.scheduler.group)[0]
            seen = seen if sequence.low is None else seen & (distance >= sequence.low)
            seen = seen if sequence.high is None else seen & (distance <= sequence.high)
        return seen

    def follow(self) -> None:
        def add(step: Index, out: list[jax.Array]) -> list[jax.Array]:
            p, matmuls = self.weights[step].wait(), Matmuls(transposed=True)
            rescale = self._read(self.rescales[step])
            out = ptx.settle([x * rescale for x in out])
            out = matmuls.finish(matmuls.accumulate(p.matrix(self.sizes.rows), self.values_of(step), out))
            p.release()
            return out

        def one(number: Index, first: Index) -> Index:
            end = first + ptx.uniform(self.tile(number).range.blocks)
            out = lax.fori_loop(first, end, add, [ptx.zeros(64, self.sizes.rows)] * pl.cdiv(self.v_dim, 64))
            factor = self._read(stage := self.factors[number].wait())
            self.store(self.tile(number), 0, [x * factor for x in out], None)
            stage.release()
            self.tiles[number].release()
            return end

        self.consume_tiles(one, jnp.int32(0))

    def store_out(
        self, tile: WorkTile, target: ptx.Ref, first: Index, rows: tuple[Index, Index], out: Any, left: int
    ) -> None:
        """`out` has a tile for each 64 columns."""
        places = first + self.row_in_sequence(tile, self._rows())
        for left, x in zip(range(0, self.v_dim, 64), out, strict=True):
            ptx.store_transposed(ptx.columns_of(target, left, min(64, self.v_dim - left)), places, rows[1], x)
