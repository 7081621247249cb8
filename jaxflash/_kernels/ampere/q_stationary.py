"""What the Q-stationary kernels share: they hold a tile of queries while blocks of K and V stream by.

The blocks' loads form one line, and each is started as soon as a stage is free. With one stage of each:

    wait for K_0, start V_0  |  Q K_0^T  |  wait for V_0, start K_1  |  softmax, P V_0  |  wait for K_1, ...
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Flag, Index, divide
from jaxflash._core.padding import tables_pad_keys
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.seqlens import broadcast_index
from jaxflash._kernels.ampere import ptx
from jaxflash._kernels.ampere.kernel import Kernel
from jaxflash._kernels.mosaic import padding
from jaxflash._kernels.mosaic.split_kv import pages
from jaxflash._kernels.mosaic.tile_kernel import QueryRows
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile
from jaxflash._kernels.mosaic.tile_scores import Patch

type Names = list[ptx.Name]


class Stream(NamedTuple):
    """The stages of K or of V, their `[rows, dim]` in global memory, and the row from which names count."""

    buffer: ptx.Ref
    source: ptx.Ref
    first: Index


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryKernel(QueryRows, Kernel):
    """Its tiles are those of a dense or packed call. `groups.py` has the others."""

    queries: ptx.Ref
    keys: ptx.Ref
    values: Any = None  # None if they lie in the keys.
    absent: Any = None  # If keys are looked up: `[stages + 1, block]`, with 1 for each that was not found.

    def name_query(self, tile: WorkTile, consumer: int, row: Index) -> ptx.Name:
        """One of a consumer's rows, in the tile's entry of the batch."""
        (_, first, head), count = self.queries_of(tile, consumer)
        row += self.repeats[0]
        return ptx.Name(first + row, row < count, head)

    def name_key(self, tile: WorkTile, visit: Index, row: Index) -> ptx.Name:
        """One of a block's rows, counted from `pages.first_rows`."""
        key, keys = self.first_key(tile, visit) + row, tile.sequence.kv
        exists = (key < keys.stop) & (visit < tile.range.blocks)
        if self.scheduler.meets_padding:
            exists &= key >= keys.start
        if tables_pad_keys(self.extras):
            exists &= padding.key_exists(self.scheduler, tile, self.scoring.kv_head(tile), self.group, key)
        return ptx.Name(key, exists)

    def first_key(self, tile: WorkTile, visit: Index) -> Index:
        """Masked blocks come first. Loads run ahead past the last block, but name no key there."""
        visit = visit if self.scheduler.lists is None else jnp.minimum(visit, tile.range.blocks - 1)
        return self.scheduler.block_row(tile, tile.range.masked_first(visit))

    def name_keys(self, tile: WorkTile, visit: Index) -> Names:
        return [self.name_key(tile, visit, row) for row in self.cta.own_rows(self.sizes.block)]

    def copy_queries(self, tile: WorkTile, *held: tuple[ptx.Ref, ptx.Ref]) -> None:
        """Starts to fill each consumer's stage, in each buffer from its array."""
        for consumer in range(self.sizes.consumers):
            names = [self.name_query(tile, consumer, row) for row in self.cta.own_rows(self.sizes.height)]
            for buffer, source in held:
                self.cta.copy_rows(ptx.stage_of(buffer, consumer), source.at[tile.batch], names)

    def streams(self, tile: WorkTile) -> list[Stream]:
        """That of K, and that of V if it has a buffer."""
        kv_head, arrays = self.scoring.kv_head(tile), (self.k_gmem, self.v_gmem)
        keys, values = (x.at[*broadcast_index(x, tile.batch), :, kv_head] for x in arrays)
        both = map(Stream, (self.keys, self.values), (keys, values), pages.first_rows(self.scheduler, tile))
        return [x for x in both if x.buffer is not None]

    def copy_block(self, stream: Stream, stage: Index, names: Names) -> None:
        names = [x._replace(row=stream.first + x.row) for x in names]
        self.cta.copy_rows(ptx.stage_of(stream.buffer, stage), stream.source, names)

    def walk[T](
        self,
        tile: WorkTile,
        streams: Sequence[Stream],
        step: Callable[[Flag, Index, Callable[[int], ptx.Padded], T], T],
        state: T,
        masked_apart: bool,
    ) -> T:
        """Folds `step(masked, visit, take, state)` over the tile's blocks.

        A step calls `take(i)` for each of the streams in turn, which gives its block, and frees the block
        that was taken before. The masked blocks, and in any case the first, may have a loop apart.
        """
        stages = streams[0].buffer.shape[0]
        ahead = len(streams) * stages - 1  # How many loads are under way.

        def start(visit: Index, load: int, names: Names) -> None:
            """The load that is so many behind the first of a visit."""
            blocks, which = divmod(load, len(streams))
            self.copy_block(streams[which], divide(visit + blocks, stages)[1], names)
            if which == 0 and self.absent is not None:
                flags = [jnp.where(x.exists, 0.0, 1.0) for x in names]
                self.cta.store_by_rows(self._absent(visit + blocks), flags)
            self.cta.commit()

        def one(masked: Flag | None, visit: Index, carry: tuple[Names | None, T]) -> tuple[Names | None, T]:
            """Names that are looked up are carried, and others worked out again."""
            last = carry[0] or self.name_keys(tile, visit + stages - 1)
            following = self.name_keys(tile, visit + stages)

            def take(which: int) -> ptx.Padded:
                block = ptx.stage_of(streams[which].buffer, divide(visit, stages)[1])
                self.cta.wait(ahead - 1)
                self.land(streams[which].source, block)
                self.cta.sync()
                start(visit, which + ahead, following if which else last)
                return block

            masked = visit < tile.range.masked_blocks if masked is None else masked
            return carry[0] and following, step(masked, visit, take, carry[1])

        self.cta.commit()  # That of the tile's own rows.
        names = [self.name_keys(tile, visit) for visit in range(stages)]
        for load in range(ahead):
            start(0, load, names[load // len(streams)])
        if self.q_gmem.dtype.itemsize == 1:
            self.cta.wait(ahead)
            self.land(self.q_gmem, *self.held(self.queries))
        carry, (_, blocks, masked_blocks, _) = (None if self.absent is None else names[-1], state), tile.range
        masked_blocks = jnp.maximum(masked_blocks, int(masked_apart))
        if self.spec.block_size is not None:
            loops = [(0, blocks, False)]
        else:
            loops = (
                [(0, masked_blocks, True), (masked_blocks, blocks, False)]
                if masked_apart
                else [(0, blocks, None)]
            )
        for begin, end, masked in loops:
            carry = lax.fori_loop(begin, end, functools.partial(one, masked), carry)
        self.cta.wait()
        return carry[1]

    def _absent(self, visit: Index) -> ptx.Ref:
        return self.absent.at[divide(visit, self.absent.shape[0])[1]]

    @property
    def own_consumers(self) -> list[Index]:
        """Those of this warpgroup: all of the tile's, or one."""
        return [self.cta.warpgroup] if self.sizes.warpgroups > 1 else [*range(self.sizes.consumers)]

    def scorers(self, tile: WorkTile) -> list[Scorer]:
        return [self.scoring.scorer(tile, self.share(tile, i)[0]) for i in self.own_consumers]

    def score(
        self, tile: WorkTile, scorer: Scorer, consumer: Index, visit: Index, qk: jax.Array, masked: Flag
    ) -> tuple[Scorer, Scores]:
        """A consumer's placed scorer and its scores, from its `Q K^T`."""
        absent = None if self.absent is None else self._absent(visit)
        patch = Patch(tile, *self.share(tile, consumer), self.first_key(tile, visit), absent, consumer)
        return self.scoring.score(scorer, qk, lambda: patch, masked)
