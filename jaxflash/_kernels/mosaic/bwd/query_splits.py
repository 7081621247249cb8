"""A schedule of dK and dV for calls with too few tiles of keys: the queries of each are cut into splits.

Each split writes fp32 parts of the gradients, as the head groups of a cut GQA group do.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._base.dynamic_size import Size
from jaxflash._base.indices import Index, divide
from jaxflash._core.split_kv import share
from jaxflash._kernels.mosaic import tuning
from jaxflash._kernels.mosaic.launch import tunes
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class QuerySplits(TileScheduler):
    """A tile's splits have adjacent work indices. Each sees only its own run of the queries."""

    @staticmethod
    def where_it_pays(whole: TileScheduler, at_once: int) -> TileScheduler:
        """As many splits as fill one wave of CTAs, or two if the costliest tiles are twice the mean."""
        if whole.extras.packed or whole.extras.sparse or not tunes():
            return whole
        room = at_once * (1 + whole.spec.causal)
        for splits in tuning.QUERY_SPLITS:
            if whole.count * splits <= room and whole.q_rows >= splits * tuning.LEAST_SPLIT_QUERIES:
                return QuerySplits(**vars(dataclasses.replace(whole, parts=Size(splits))))
        return whole

    @property
    def blank(self) -> WorkTile:
        return super().blank._replace(split=0)

    def _tile(self, work_index: Index, cursor: Any) -> WorkTile:
        work_index, split = divide(work_index, self.parts)
        tile = super()._tile(work_index, cursor)
        queries, (begin, end) = tile.sequence.q, share(tile.range.blocks, split, self.parts)
        start, stop = (
            jnp.where(begin < end, jnp.minimum(self.block_row(tile, x), queries.stop), queries.stop)
            for x in (begin, end)
        )
        sequence = tile.sequence._replace(q=queries._replace(start=start, stop=stop))
        block_range = self.block_range(sequence, tile.top, tile.existing)
        return tile._replace(sequence=sequence, range=block_range, split=split)
