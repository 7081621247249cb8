"""The schedule of a dBias kernel, and what it makes of each block of scores."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import least
from jaxflash._base.indices import Index
from jaxflash._core import softmax
from jaxflash._core.block_range import BlockRange
from jaxflash._core.dbias_cells import Cells
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.seqlens import read_sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.mosaic import ptx, tuning
from jaxflash._kernels.mosaic.launch import tunes
from jaxflash._kernels.mosaic.pre_post import DELTA, weights_of_rows
from jaxflash._kernels.mosaic.tile_kernel import QueryRows
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class CellScheduler(TileScheduler):
    """Each member of a cell is a tile that meets a block for each piece. See `_core/dbias_cells.py`."""

    cells: Cells
    meets_padding: ClassVar[bool] = True

    @staticmethod
    def of(
        spec: Spec,
        q: jax.Array,
        k: jax.Array,
        extras: Extras,
        block: tuple[int, int],
        at_once: int,
        pieces: int = 1,
    ) -> "CellScheduler":
        """For blocks of so many queries and keys, and so many CTAs `at_once`.

        A cell has `pieces` blocks, unless so few cells would then have to be summed in parts.
        """
        (batch, q_rows, heads, _), (_, kv_rows, kv_heads, _) = q.shape, k.shape
        enough = tuning.BIAS_WAVES * at_once if tunes() else 1
        cells = Cells(extras.bias, batch, heads, q_rows, kv_rows, block[0], block[1] * pieces, enough, pieces)
        if pieces > 1 and cells.parts > 1:
            cells = dataclasses.replace(cells, width=block[1], pieces=1)
        grid = least(cells.count, at_once)
        return CellScheduler(
            spec, extras, batch, q_rows, kv_rows, "q", *block, heads, heads // kv_heads, grid, cells=cells
        )

    @property
    def uneven(self) -> bool:
        return False

    @property
    def keys_aligned(self) -> bool:
        return True

    def each_cell[T](self, work: Callable[[Index, T], T], state: T) -> None:
        """Runs `state = work(cell, state)` for each cell that falls to this CTA."""
        first = jnp.int32(lax.axis_index("cta")), state
        lax.while_loop(lambda c: c[0] < self.cells.count, lambda c: (c[0] + self.grid, work(*c)), first)

    def each_member[T](self, cell: Index, work: Callable[[WorkTile, T], T], state: T) -> T:
        """Runs `state = work(tile, state)` for each member that is within reach."""

        def visit(member: Index, state: T) -> T:
            batch, head, top, key = self.cells.block(cell, member)
            sequence = read_sequence(self.spec, self.extras, batch, 0, self.q_rows, self.kv_rows)
            tile = WorkTile(batch, head, top, 0, sequence.q.stop - top, sequence, BlockRange(key, 1, 1, 0))
            return lax.cond(
                self.reaches(tile, key, self.cells.width), lambda: work(tile, state), lambda: state
            )

        return lax.fori_loop(*self.cells.members(cell), visit, state)

    def reaches(self, tile: WorkTile, key: Index, count: int) -> jax.Array:
        """Whether a query of the tile sees any of so many keys from `key` on."""
        seen = tile.sequence.sees_some(tile.top, tile.top + self.tile_rows, key, key + count)
        return ptx.uniform(seen.astype(jnp.int32)) > 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class CellSums(QueryRows):
    scheduler: CellScheduler
    terms_gmem: ptx.Ref
    sums_gmem: ptx.Ref

    def load_terms(self, tile: WorkTile, consumer: Index) -> list[jax.Array]:
        (head, skip), token = self.share(tile, consumer), self.first_token(tile, consumer)
        return [
            ptx.load_column(self.terms_gmem.at[head, i], token, tile.existing - skip)
            for i in range(self.terms_gmem.shape[1])
        ]

    def d_bias(
        self,
        scorer: Scorer,
        scores: Scores,
        terms: Sequence[jax.Array],
        wait_for_dp: Callable[[], jax.Array],
        count: Index,
    ) -> jax.Array:
        """A member's part of its cell, for a consumer of which `count` rows exist. Padding may be NaN."""
        p = weights_of_rows(scores, terms)
        ds = scores.through_function(scorer.d_scores(p, wait_for_dp(), softmax.across(terms[DELTA], p)))
        return jnp.where((softmax.across(ptx.row_index(), p) < count) & (p != 0), ds, 0.0)

    def store_cell(self, cell: Index, consumer: Index, totals: Sequence[jax.Array]) -> None:
        """Stores a consumer's sum for each piece."""
        (plane, top, first), skip = self.scheduler.cells.place(cell), self.skip(consumer)
        (_, rows, columns), width = self.sums_gmem.shape, self.scheduler.block_rows
        count = jnp.minimum(rows - top, self.scheduler.tile_rows) - skip
        for i, total in enumerate(totals):
            left = first + i * width
            sums = self.sums_gmem.at[plane, :, pl.ds(jnp.where(left < columns, left, 0), width)]
            ptx.store_rows(sums, top + skip, jnp.where(left < columns, count, 0), total.astype(sums.dtype))
