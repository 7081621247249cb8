"""How a gathering producer names its rows. Each thread names one: its `ptx.own_row`."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.q_stationary import QueryKernel
from jaxflash._kernels.hopper.score_operands import StagedScoring
from jaxflash._kernels.mosaic.split_kv.packed_gqa import GroupRows, GroupScoring
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile
from jaxflash._kernels.mosaic.tile_scores import Patch


@dataclasses.dataclass(frozen=True)
class _Scoring(GroupScoring, StagedScoring):
    """A patch's stage tells which of its keys lie in no page, or are none."""

    def hide_always(self, scores: jax.Array, patch: Patch) -> jax.Array:
        return ptx.hide_absent(scores, patch.stage.ref) if self.scheduler.looks_keys_up else scores


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatheredRows(GroupRows, QueryKernel):
    scoring_type = _Scoring

    def named_queries(self, tile: WorkTile, consumer: Index) -> tuple[Index, Index, Index]:
        """How `ptx.gather_rows` finds a consumer's rows in the tile's entry of the batch."""
        row = 64 * consumer + ptx.own_row(self.queries.buffer.shape[1])
        first, token, head = self.query_at(tile, row)
        return first, jnp.where(row < tile.existing, token, -1), head

    def own_key(self, tile: WorkTile, visit: Index) -> Index:
        first = self.scheduler.block_row(tile, tile.range.masked_first(visit))
        return first + ptx.own_row(self.scheduler.block_rows)
