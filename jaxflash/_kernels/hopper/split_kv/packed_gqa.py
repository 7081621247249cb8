"""Packed GQA: a tile's rows are pairs of a token and a head, so each key is read once for its whole group.

With groups of 4:  row    0 1 2 3 4 5 6 7 ...
                   token  0 0 0 0 1 1 1 1
                   head   0 1 2 3 0 1 2 3
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, divide
from jaxflash._core.scores import Scorer, read_sink
from jaxflash._core.softmax import SoftmaxStats
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.fwd.mainloop import ForwardKernel
from jaxflash._kernels.hopper.pipeline import Pipeline
from jaxflash._kernels.hopper.score_operands import StagedScoring
from jaxflash._kernels.hopper.split_kv.scheduler import SplitScheduler
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile
from jaxflash._kernels.mosaic.tile_scores import TOOLS, Patch


@dataclasses.dataclass(frozen=True)
class _GroupScoring(StagedScoring):
    """Each row has a head of its own. A patch's stage tells which of its keys lie in no page."""

    scheduler: SplitScheduler

    def scorer(self, tile: WorkTile, head: Index) -> Scorer:
        spec, extras = self.scheduler.spec, self.scheduler.extras
        return Scorer.read(
            spec, extras, tile.batch, tile.sequence, head, tile.head_group, ptx.gather_column, TOOLS
        )

    def sink(self, tile: WorkTile, head: Index) -> jax.Array | None:
        sink = read_sink(self.scheduler.extras, tile.batch, head, ptx.gather_column)
        return None if sink is None else jnp.where(tile.split == 0, sink, -jnp.inf)

    def held(self, patch: Patch) -> jax.Array:
        """Spare rows repeat the last query's place, so that they too meet a key in the masked blocks."""
        row = jnp.minimum(patch.skip + ptx.row_index(), jnp.maximum(patch.tile.existing - 1, 0))
        return divide(patch.tile.top + row, self.scheduler.group)[0]

    def hide_always(self, scores: jax.Array, patch: Patch) -> jax.Array:
        return scores if self.scheduler.spec.paging is None else ptx.hide_absent(scores, patch.stage.ref)


@dataclasses.dataclass(frozen=True)
class GroupKernel(ForwardKernel):
    """A forward on such tiles. Its results are `[tokens * heads, ...]`."""

    scoring_type = _GroupScoring
    scheduler: SplitScheduler
    present: Pipeline  # Travels with `keys`. Its stages are so many that none is overwritten early.
    _: dataclasses.KW_ONLY
    partial_out_gmem: Any = None
    partial_sums_gmem: Any = None  # A `SoftmaxStats`, since a large lse would lose how many keys tie.

    def share(self, tile: WorkTile, consumer: Index) -> tuple[Index, Index]:
        row = tile.top + 64 * consumer + ptx.row_index()
        return tile.head_group * self.scheduler.group + divide(row, self.scheduler.group)[1], 64 * consumer

    def patch(self, tile: WorkTile, consumer: Index, step: Index, key: Index) -> Patch:
        return Patch(tile, *self.share(tile, consumer), key, self.present[step], consumer)

    def first_row(self, tile: WorkTile) -> Index:
        """Where the tile's sequence begins, in an array whose tokens and heads are one axis."""
        return self.scheduler.token(tile, "q", 0) * self.scheduler.splitting.heads

    def row_in_sequence(self, tile: WorkTile, row: Index) -> Index:
        token, member = divide(tile.top + row, self.scheduler.group)
        return token * self.scheduler.splitting.heads + tile.head_group * self.scheduler.group + member

    def store(self, tile: WorkTile, consumer: Index, out: jax.Array, stats: SoftmaxStats) -> None:
        rows, count = self.row_in_sequence(tile, 64 * consumer + ptx.row_index()), tile.owned - 64 * consumer

        def into(out_gmem: ptx.Ref, columns: Iterable[tuple[Any, jax.Array]], first: Index) -> None:
            ptx.store_rows(out_gmem, first + rows, count, out.astype(out_gmem.dtype))
            for target, column in columns:
                ptx.store_column(target, first + rows, count, column)

        def final() -> None:
            into(self.out_gmem, self.statistics(stats), self.first_row(tile))

        def partial() -> None:
            into(self.partial_out_gmem, zip(self.partial_sums_gmem, stats, strict=True), tile.partial)

        if self.partial_out_gmem is None:
            return final()
        lax.cond(ptx.uniform(tile.partial) < 0, final, partial)
