"""The schedule of a dBias kernel, and what it makes of each block of scores."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import least
from jaxflash._base.indices import Index, ceil_divide, divide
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
    """Each member of a cell is a tile that meets one block. See `_core/dbias_cells.py`."""

    cells: Cells
    meets_padding: ClassVar[bool] = True

    @staticmethod
    def of(
        spec: Spec, q: jax.Array, k: jax.Array, extras: Extras, block: tuple[int, int], at_once: int
    ) -> "CellScheduler":
        """For blocks of so many queries and keys, and so many CTAs `at_once`."""
        (batch, q_rows, heads, _), (_, kv_rows, kv_heads, _) = q.shape, k.shape
        enough = tuning.BIAS_WAVES * at_once if tunes() else 1
        cells = Cells(extras.bias, batch, heads, q_rows, kv_rows, *block, enough)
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

    def each_cell(self, work: Callable[[Index, Index], Index]) -> None:
        """Runs `step = work(cell, step)` for each cell that falls to this CTA.

        Its place in each full wave moves on by more and more. At a fixed stride it could follow a diagonal,
        where a causal mask hides all its cells or none.
        """
        own = jnp.int32(lax.axis_index("cta"))

        def visit(wave: Index, step: Index) -> Index:
            first, turns = wave * self.grid, divide(wave, self.grid)[1]
            moved = divide(own + turns * turns, self.grid)[1]
            return work(first + jnp.where(first + self.grid <= self.cells.count, moved, own), step)

        lax.fori_loop(0, ceil_divide(self.cells.count - own, self.grid), visit, jnp.int32(0))

    def each_member[T](
        self, cell: Index, work: Callable[[WorkTile, Index, T], T], step: Index, state: T
    ) -> Any:
        """Runs `state = work(tile, step, state)` and counts a step, for each member that is within reach."""

        def visit(member: Index, carry: tuple[Index, T]) -> tuple[Index, T]:
            batch, head, top, key = self.cells.block(cell, member)
            sequence = read_sequence(self.spec, self.extras, batch, 0, self.q_rows, self.kv_rows)
            tile = WorkTile(batch, head, top, 0, sequence.q.stop - top, sequence, BlockRange(key, 1, 1, 0))
            seen = sequence.sees_some(top, top + self.tile_rows, key, key + self.block_rows)
            seen = ptx.uniform(seen.astype(jnp.int32)) > 0
            return lax.cond(seen, lambda: (carry[0] + 1, work(tile, *carry)), lambda: carry)

        return lax.fori_loop(*self.cells.members(cell), visit, (step, state))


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

    def store_cell(self, cell: Index, consumer: Index, total: jax.Array) -> None:
        (plane, top, left), skip = self.scheduler.cells.place(cell), self.skip(consumer)
        sums = self.sums_gmem.at[plane, :, pl.ds(left, total.shape[1])]
        count = jnp.minimum(sums.shape[0] - top, self.scheduler.tile_rows) - skip
        ptx.store_rows(sums, top + skip, count, total.astype(sums.dtype))
