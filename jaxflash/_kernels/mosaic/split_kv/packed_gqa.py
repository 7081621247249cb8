"""Packed GQA: a tile's rows are pairs of a token and a head, so each key is read once for its whole group.

With groups of 4:  row    0 1 2 3 4 5 6 7 ...
                   token  0 0 0 0 1 1 1 1
                   head   0 1 2 3 0 1 2 3
"""

import abc
import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, divide
from jaxflash._core.scores import Scorer, read_sink
from jaxflash._core.softmax import SoftmaxStats
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.forward_results import ForwardResults
from jaxflash._kernels.mosaic.tile_kernel import QueryRows
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile
from jaxflash._kernels.mosaic.tile_scores import TOOLS, Patch, Scoring


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupScheduler(TileScheduler, abc.ABC):
    """A head group is a KV head's whole GQA group, packed into a tile's rows."""

    group: int

    @property
    def heads(self) -> int:
        return self.head_groups * self.group

    @property
    def stride(self) -> Index:
        """From a CTA's work index to its next, unless it draws that from the counter."""
        return self.grid

    def first_work(self, table: Any) -> Index:
        return jnp.int32(lax.axis_index("cta"))

    @abc.abstractmethod
    def tile(self, table: Any, work_index: Index) -> WorkTile:
        """The work tile of an index. Past the last index, it owns -1 rows."""

    @property
    def blank(self) -> WorkTile:
        return super().blank._replace(split=0, partial=-1)

    @property
    def looks_keys_up(self) -> bool:
        """Whether a page table or a list may leave a key absent."""
        return self.spec.paging is not None or self.spec.block_size is not None


@dataclasses.dataclass(frozen=True)
class GroupScoring(Scoring):
    """Each row has a head of its own. A kernel set adds how it hides the keys that are absent."""

    scheduler: GroupScheduler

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


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupRows(QueryRows):
    """Where the rows of such tiles lie."""

    scheduler: GroupScheduler

    def share(self, tile: WorkTile, consumer: Index) -> tuple[Index, Index]:
        row = tile.top + (skip := self.skip(consumer)) + ptx.row_index()
        return tile.head_group * self.scheduler.group + divide(row, self.scheduler.group)[1], skip

    def first_row(self, tile: WorkTile) -> Index:
        """Where the tile's sequence begins, in an array whose tokens and heads are one axis."""
        return self.scheduler.token(tile, "q", 0) * self.scheduler.heads

    def query_at(self, tile: WorkTile, row: Index) -> tuple[Index, Index, Index]:
        """The tile's first token in its entry of the batch, a row's token counted from that, and its head."""
        first, spare = divide(tile.top, self.scheduler.group)
        token, member = divide(spare + row, self.scheduler.group)
        return tile.sequence.q.first + first, token, tile.head_group * self.scheduler.group + member

    def row_in_sequence(self, tile: WorkTile, row: Index) -> jax.Array:
        """Counts a row of the tile from there."""
        token, member = divide(tile.top + row, self.scheduler.group)
        return token * self.scheduler.heads + tile.head_group * self.scheduler.group + member


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupResults(GroupRows, ForwardResults):
    """A forward on such tiles. Its results are `[tokens * heads, ...]`."""

    partial_out_gmem: Any = None
    partial_sums_gmem: Any = None  # A `SoftmaxStats`, since a large lse would lose how many keys tie.

    def store(
        self,
        tile: WorkTile,
        consumer: Index,
        out: Any,
        stats: SoftmaxStats | None,
        left: Index = 0,
    ) -> None:
        skip = self.skip(consumer)
        rows, count = self.row_in_sequence(tile, skip + ptx.row_index()), tile.owned - skip

        def into(out_gmem: ptx.Ref, columns: Iterable[tuple[Any, jax.Array]], first: Index) -> None:
            if out is not None:
                self.store_out(tile, out_gmem, first, (rows, count), out, left)
            for target, column in columns:
                ptx.store_column(target, first + rows, count, column)

        def final() -> None:
            into(self.out_gmem, self.statistics(stats), self.first_row(tile))

        def partial() -> None:
            into(self.partial_out_gmem, zip(self.partial_sums_gmem, stats or (), strict=False), tile.partial)

        if self.partial_out_gmem is None:
            return final()
        lax.cond(ptx.uniform(tile.partial) < 0, final, partial)

    def store_out(
        self, tile: WorkTile, target: ptx.Ref, first: Index, rows: tuple[Index, Index], out: Any, left: Index
    ) -> None:
        """Into the final or the partial results, at a consumer's `rows` from the `first`, and their count."""
        ptx.store_rows(
            ptx.columns_of(target, left, out.shape[1]), first + rows[0], rows[1], out.astype(target.dtype)
        )


def partial_types(rows: int, v_dim: int) -> dict[str, Any]:
    """The splits' results by their fields, unless there are no `rows` of them."""
    out, per_row = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((rows, v_dim), (rows,)))
    return {"partial_out_gmem": out, "partial_sums_gmem": (per_row, per_row)} if rows else {}
