"""The wide kernels that hold a tile of queries, and their producer for dense and packed calls."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.spec import Extras
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Pipeline, Stages, wait_for
from jaxflash._kernels.hopper.q_stationary import QueryKernel
from jaxflash._kernels.hopper.score_operands import operand_buffers
from jaxflash._kernels.hopper.wide.pieces import Piece, WideKernel, piece_pipelines
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, WorkTile
from jaxflash._kernels.mosaic.tile_scores import Patch


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideQueries(WideKernel, QueryKernel):
    sizes: Any
    notes: Pipeline  # Its barriers guard a step's bias and mask. Its stage tells which keys were not found.

    @classmethod
    def pipelines(cls, sizes: Any, k: Typed, v: Typed) -> dict[str, Stages]:
        return piece_pipelines(sizes, sizes.keys, k) | {
            "queries": Stages.of_matrices(sizes.stages[0], sizes.rows, k.shape[-1], k.dtype, WARPGROUP),
            "notes": Stages(sizes.notes, (sizes.keys,), jnp.int8, WARPGROUP),
        }

    @classmethod
    def operand_buffers(cls, sizes: Any, extras: Extras) -> dict[str, jax.ShapeDtypeStruct]:
        return operand_buffers(extras, sizes.notes, 1, (64, sizes.keys))

    @property
    def dims(self) -> tuple[int, int]:
        return self.k_gmem.shape[-1], self.v_dim

    @property
    @abc.abstractmethod
    def v_dim(self) -> int:
        """In latent attention `v_gmem` is the keys, at their full width."""

    @property
    def dtype(self) -> Any:
        """Of the matmuls' factors."""
        return self.pieces.buffer.dtype

    @property
    def has_notes(self) -> bool:
        return bool(self.scoring.buffers)

    @property
    def held(self) -> list[tuple[Pipeline, ptx.Ref]]:
        """The tile's own operands, each with its array."""
        return [(self.queries, self.q_gmem)]

    @property
    def sources(self) -> list[ptx.Ref]:
        """The arrays of the `streamed` operands."""
        return [self.k_gmem] if self.spec.latent else [self.k_gmem, self.v_gmem]

    def patch(self, tile: WorkTile, step: Index, visit: Index) -> Patch:
        key = self.scheduler.block_row(tile, tile.range.masked_first(visit))
        return Patch(tile, *self.share(tile, 0), key, self.notes[step], 0)

    def score_steps(self, number: Index, first: Index) -> Callable[[Index, jax.Array], tuple[Scorer, Scores]]:
        """A function from a step's `Q K^T` to its scorer and scores, for a tile from step `first` on."""
        tile = self.tile(number)
        scorer, masked_blocks = self.scoring.scorer(tile, self.share(tile, 0)[0]), tile.range.masked_blocks
        unmasked = None if self.spec.block_size else first + ptx.uniform(masked_blocks)

        def score(step: Index, qk: jax.Array) -> tuple[Scorer, Scores]:
            masked = False if unmasked is None else step < unmasked
            return self.scoring.score(
                scorer, qk, lambda: self.patch(self.tile(number), step, step - first), masked
            )

        return score

    def await_note(self, step: Index) -> None:
        self.notes[step].wait(when=self.has_notes)

    def release_note[T](self, step: Index, used: T) -> T:
        """Once what was loaded from it has been `used`."""
        if self.has_notes:
            used = ptx.settle(used) if self.scoring.buffers else used
            self.notes[step].release()
        return used

    def await_pieces(self, pieces: Sequence[Piece]) -> None:
        wait_for(*(piece.stage for piece in pieces))

    def produce(self, producer: Index) -> None:
        """Fetches by TMA. The tile's own operands must wait for the tile before, so they do not go first."""

        def fetch(number: Index, tile: WorkTile, next_work: NextWork, first: Index) -> tuple[Index, Index]:
            self.prefetch(tile, *(source for _, source in self.held))

            def block(visit: Index, _: None) -> None:
                step, masked = first + visit, visit < tile.range.masked_blocks
                patch = self.patch(tile, step, visit)
                rows = self.keys_from(tile, patch.block)[0], self.extent_of_keys(tile, patch.block, masked)
                self.fetch_pieces(step, 0, self.sources[0], *rows)
                pl.when(visit == 0)(lambda: self.fetch_queries(number, self.tile(number), *self.held))
                if self.has_notes:
                    patch.stage.acquire()
                    self.scoring.fetch(lambda _: patch, masked)
                    patch.stage.full.await_copies()
                    patch.stage.publish()
                if len(self.sources) > 1:
                    self.fetch_pieces(step, 1, self.sources[1], *rows)

            work_index, _ = next_work.during(tile.range.blocks, block, None)
            self.after_tile(number, tile)
            return work_index, first + tile.range.blocks

        self.schedule_tiles(fetch, jnp.int32(0))

    def after_tile(self, number: Index, tile: WorkTile) -> None:
        """Fetches whatever the epilogue needs."""
