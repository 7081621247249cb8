"""The wide kernels' gathering producer: a whole warpgroup, in which each thread names one key of a block.

It copies by `cp.async`, so that each key may lie anywhere. fp8 goes through its registers, and is widened
there, since shared memory has no room for a raw copy.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed
from jaxflash._core.seqlens import broadcast_index
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Stages
from jaxflash._kernels.hopper.split_kv.gathered_rows import GatheredRows
from jaxflash._kernels.hopper.wide.pieces import Piece
from jaxflash._kernels.hopper.wide.queries import WideQueries
from jaxflash._kernels.mosaic.split_kv import pages
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, WorkTile

_RUN = 128  # Columns of fp8 that are loaded at once.

# From a visit and what was carried to it, to the row of the thread's key and what to carry on.
type Finder = Callable[[Index, Any], tuple[Index, Any]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gathering(GatheredRows, WideQueries):
    gathers: ClassVar = True
    sizes: Any
    table_gmem: ptx.Ref  # From which the scheduler makes its tiles.

    @classmethod
    def pipelines(cls, sizes: Any, k: Typed, v: Typed) -> dict[str, Stages]:
        pipelines = super().pipelines(sizes, k, v)
        gathered = {
            x: pipelines[x].gathered() for x in ("queries", "d_outs", "pieces", "tail") if x in pipelines
        }
        return pipelines | gathered | {"notes": dataclasses.replace(pipelines["notes"], writers=WARPGROUP)}

    @property
    def has_notes(self) -> bool:
        return self.scheduler.looks_keys_up

    @property
    def prefetches(self) -> bool:
        """Whether a cache's keys are drawn into the L2 cache while no stage is free. fp8 needs no stage."""
        return self.sizes.prefetches and self.spec.paging is not None and self.k_gmem.dtype == self.dtype

    @abc.abstractmethod
    def finder(self, tile: WorkTile) -> tuple[Finder, Any]:
        """A function that looks each key up a step ahead, and what it is to begin with."""

    def produce(self, producer: Index) -> None:
        """The first warp schedules each tile, and then all four fetch it."""
        leads, scheduler = ptx.first_warp(), self.scheduler

        def schedule(number: Index, work_index: Index) -> None:
            @pl.when(leads)
            def _() -> None:
                self.tiles[number].send(scheduler.tile(self.table_gmem, ptx.uniform(work_index)))

        def one(number: Index, carry: tuple[Index, Index]) -> tuple[Index, Index]:
            next_work = NextWork(self.counter, carry[0] + scheduler.stride, leads)
            work_index, step = self.fetch(number, next_work, carry[1])
            self.tiles[number].release()
            schedule(number + 1, work_index)
            return work_index, step

        schedule(0, work_index := scheduler.first_work(self.table_gmem))
        self.consume_tiles(one, (work_index, jnp.int32(0)))

    def fetch(self, number: Index, next_work: NextWork, first: Index) -> tuple[Index, Index]:
        """Fetches a tile from step `first`. Returns the next work index and the next step."""
        tile = self.tile(number)
        blocks, (find, start) = ptx.uniform(tile.range.blocks), self.finder(tile)
        first_key, first_value = pages.first_rows(self.scheduler, tile)
        rows = [
            (
                x.at[*broadcast_index(x, tile.batch), :, tile.head_group],
                first_key if x is self.k_gmem else first_value,
            )
            for x in self.sources
        ]

        def gather_held() -> None:
            tile = self.tile(number)
            for pipeline, source in self.held:
                whole = Piece(pipeline[number], 0, source.shape[-1])
                _gather_pieces([whole], source.at[tile.batch], *self.named_queries(tile, 0))
            self.look_ahead(next_work.following)

        def block(visit: Index, carried: Any) -> Any:
            step, (row, carried) = first + visit, find(visit, carried)
            for source, origin in rows if self.prefetches else ():
                ptx.prefetch_named(source, origin, row)
            _gather_pieces(self.pieces_of(step, 0), *rows[0], row)
            pl.when(visit == 0)(gather_held)
            if self.has_notes:
                self.note_present(self.notes[step].acquire().ref, row)
                self.notes[step].publish()
            if len(rows) > 1:
                _gather_pieces(self.pieces_of(step, 1), *rows[1], row)
            return carried

        for _, source in self.held:
            ptx.prefetch_named(source.at[tile.batch], *self.named_queries(tile, 0))
        return next_work.during(blocks, block, start)[0], first + blocks

    def note_present(self, note: ptx.Ref, row: Index) -> None:
        ptx.note_present(note, row)

    def look_ahead(self, work_index: Index) -> None:
        """Draws into the L2 cache what a later tile will need first."""


def _gather_pieces(pieces: Sequence[Piece], source: ptx.Ref, *names: Index) -> None:
    if source.dtype.itemsize == 2:
        for stage, left, width in pieces:
            stage.acquire().gather(ptx.columns_of(source, left, width), *names)
        return

    def load(piece: Piece) -> list[jax.Array]:
        runs = ((piece.left + x, min(_RUN, piece.width - x)) for x in range(0, piece.width, _RUN))
        return [ptx.load_named(ptx.columns_of(source, *run), *names) for run in runs]

    for piece, loaded in zip(pieces, [*map(load, pieces)], strict=True):
        whole = piece.stage.acquire().matrix()
        for left, rows in zip(range(0, whole.width, _RUN), loaded, strict=False):
            ptx.store_widened(whole.columns(left, min(_RUN, whole.width - left)), rows)
        piece.stage.publish()
