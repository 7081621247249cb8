"""The schedule of dKV in a selection. A step's rows are the heads of the queries that chose a tile."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Index, ceil_divide, divide
from jaxflash._core.block_lists import first_tile
from jaxflash._core.block_range import BlockRange
from jaxflash._core.selection_lists import Choosers
from jaxflash._core.seqlens import broadcast_index, entry
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockScheduler(TileScheduler):
    """A tile's block range counts the steps that its list of queries takes."""

    choosers: Choosers
    group: int

    @staticmethod
    def of(
        spec: Spec, q: jax.Array, k: jax.Array, extras: Extras, choosers: Choosers, sizes: tuple[int, int]
    ) -> "BlockScheduler":
        """For tiles of so many keys, which is at most a block, and steps of so many rows."""
        (batch, q_rows, heads, _), (_, kv_rows, kv_heads, _) = q.shape, k.shape
        return BlockScheduler(
            *(spec, extras._replace(selected=None), batch, q_rows, kv_rows, "kv", *sizes),
            head_groups=kv_heads,
            groups_per_kv=kv_heads,  # Every head's first blocks start first: most queries choose those.
            choosers=choosers,
            group=heads // kv_heads,
        )

    @property
    def uneven(self) -> bool:
        return True

    def list_of(self, tile: WorkTile) -> tuple[Index, Index]:
        """Where the queries that chose a tile begin in `choosers`, and how many rows they make."""
        size, sequence = self.spec.block_size, tile.sequence
        assert size is not None
        first = first_tile(sequence.kv.first, sequence.number, size) if self.extras.packed else 0
        number = first + divide(tile.top, size)[0]
        begin, end = (
            entry(
                self.choosers.starts, tile.batch, tile.head_group, jnp.where(tile.existing > 0, number + i, 0)
            )
            for i in range(2)
        )
        return begin, (end - begin) * self.group

    def chooser(self, tile: WorkTile, listed: tuple[Index, Index], row: Index) -> Index:
        """Starts to look up the query of one of the rows of the tile's `list_of`, or gives -1."""
        lists = self.choosers.queries.at[broadcast_index(self.choosers.queries, tile.batch, tile.head_group)]
        return ptx.look_up(lists, listed[0] + divide(row, self.group)[0], row < listed[1])

    def head_of(self, tile: WorkTile, row: Index) -> Index:
        return tile.head_group * self.group + divide(row, self.group)[1]

    def _tile(self, work_index: Index, cursor: Any) -> WorkTile:
        tile = super()._tile(work_index, cursor)
        steps = jnp.maximum(ceil_divide(self.list_of(tile)[1], self.block_rows), 1)
        return tile._replace(range=BlockRange(0, steps, 0, 0))
