"""What a forward's consumers need to know of a tile whose rows are pairs of a query and a head."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash.indices import Index, divide
from jaxflash.kernels.hopper import ptx
from jaxflash.kernels.hopper.attending import Attending
from jaxflash.kernels.hopper.rings import Ring
from jaxflash.kernels.hopper.schedule import Tile
from jaxflash.kernels.hopper.scoring import TOOLS, Patch, Scoring
from jaxflash.kernels.hopper.split_schedule import SplitSchedule
from jaxflash.scores import Scorer, read_sink
from jaxflash.softmax import RowSum


@dataclasses.dataclass(frozen=True)
class _GroupScoring(Scoring):
    """Each row has a head of its own. A patch's slot tells which of its keys lie in no page."""

    schedule: SplitSchedule

    def scorer(self, tile: Tile, head: Index) -> Scorer:
        spec, extras = self.schedule.spec, self.schedule.extras
        return Scorer.read(spec, extras, tile.batch, tile.sequence, head, tile.lane, ptx.gather_column, TOOLS)

    def sink(self, tile: Tile, head: Index) -> jax.Array | None:
        sink = read_sink(self.schedule.extras, tile.batch, head, ptx.gather_column)
        return None if sink is None else jnp.where(tile.split == 0, sink, -jnp.inf)

    def held(self, patch: Patch) -> jax.Array:
        """Spare rows repeat the last query's place, so that they too meet a key in the edge blocks."""
        row = jnp.minimum(patch.skip + ptx.row_index(), jnp.maximum(patch.tile.existing - 1, 0))
        return divide(patch.tile.top + row, self.schedule.group)[0]

    def hide_always(self, scores: jax.Array, patch: Patch) -> jax.Array:
        return scores if self.schedule.spec.paging is None else ptx.hide_absent(scores, patch.slot.ref)


@dataclasses.dataclass(frozen=True)
class GroupKernel(Attending):
    """Results have their tokens and heads in one axis."""

    scoring_type = _GroupScoring
    schedule: SplitSchedule
    present: Ring  # Travels with `keys`. Its slots are so many that none is overwritten early.
    _: dataclasses.KW_ONLY
    partial_out_gmem: Any = None
    partial_sums_gmem: Any = None  # A `RowSum`, since a large lse would lose how many keys tie.

    def share(self, tile: Tile, consumer: Index) -> tuple[Index, Index]:
        row = tile.top + 64 * consumer + ptx.row_index()
        return tile.lane * self.schedule.group + divide(row, self.schedule.group)[1], 64 * consumer

    def patch(self, tile: Tile, consumer: Index, step: Index, key: Index) -> Patch:
        return Patch(tile, *self.share(tile, consumer), key, self.present[step], consumer)

    def first_row(self, tile: Tile) -> Index:
        """Where the tile's sequence begins, in an array whose tokens and heads are one axis."""
        return self.schedule.token(tile, "q", 0) * self.schedule.splitting.heads

    def row_in_sequence(self, tile: Tile, row: Index) -> Index:
        token, member = divide(tile.top + row, self.schedule.group)
        return token * self.schedule.splitting.heads + tile.lane * self.schedule.group + member

    def store(self, tile: Tile, consumer: Index, out: jax.Array, row_sum: RowSum) -> None:
        rows, count = self.row_in_sequence(tile, 64 * consumer + ptx.row_index()), tile.owned - 64 * consumer

        def into(out_gmem: Any, columns: Iterable[tuple[Any, jax.Array]], first: Index) -> None:
            ptx.store_rows(out_gmem, first + rows, count, out.astype(out_gmem.dtype))
            for target, column in columns:
                ptx.store_column(target, first + rows, count, column)

        def final() -> None:
            into(self.out_gmem, self.statistics(row_sum), self.first_row(tile))

        def partial() -> None:
            into(self.partial_out_gmem, zip(self.partial_sums_gmem, row_sum, strict=True), tile.partial)

        if self.partial_out_gmem is None:
            return final()
        lax.cond(ptx.uniform(tile.partial) < 0, final, partial)
