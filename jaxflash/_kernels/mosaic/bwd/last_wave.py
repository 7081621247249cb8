"""A schedule of dK and dV that fills the last wave of CTAs, by cutting the queries of its tiles into splits.

5 tiles on 4 SMs:   0 0 0 0 | 4          Each split stores fp32 parts of the gradients,
                    1 1 1 1 | 4          and a small kernel sums them.
                    2 2 2 2 | 4
                    3 3 3 3 | 4
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import Size, least
from jaxflash._base.indices import Index, ceil_divide, divide, unravel
from jaxflash._core.split_kv import share
from jaxflash._kernels.mosaic import ptx, tuning
from jaxflash._kernels.mosaic.launch import Launch, tunes, usable_sms
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile

_AT_ONCE = 4  # So many parts are loaded together.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LastWave(TileScheduler):
    """The last `cut` tiles have `splits` adjacent work indices each. `WorkTile.partial` numbers those."""

    splits: int

    @staticmethod
    def where_it_pays(whole: TileScheduler, heads: int) -> TileScheduler:
        """For head groups of so many `heads`. Tiles that differ in cost fill the last wave by their order."""
        at_once = usable_sms(whole.spec)
        if whole.extras.packed or whole.extras.sparse or not tunes():
            return whole
        if whole.uneven:  # Its costliest tiles are twice the mean under `causal`.
            cut, room = whole.count, at_once * (1 + whole.spec.causal)
            splits = least(room // cut, whole.q_rows // tuning.LEAST_SPLIT_QUERIES, max(tuning.QUERY_SPLITS))
        else:
            cut = whole.count - whole.count // at_once * at_once
            splits = _fastest(whole, cut, heads, at_once)
        return LastWave.of(whole, Size(cut), Size(splits)) if splits > 1 else whole

    @staticmethod
    def of(whole: TileScheduler, cut: int, splits: int) -> "LastWave":
        return LastWave(**vars(dataclasses.replace(whole, cut=cut)), splits=splits)

    @property
    def blank(self) -> WorkTile:
        return super().blank._replace(split=0, partial=0)

    @property
    def parts(self) -> int:
        """Unequal tiles are all cut, or none. Their parts are then summed with those of a cut GQA group."""
        return self.splits if self.uneven else 1

    @property
    def count(self) -> int:
        return self._uncut + self.cut * self.splits

    @property
    def _uncut(self) -> int:
        return super().count - self.cut

    def _ctas(self) -> int:
        return least(self.count, usable_sms(self.spec))

    def _tile(self, work_index: Index, cursor: Any) -> WorkTile:
        partial = work_index - self._uncut
        splits = jnp.where(partial < 0, 1, self.splits)
        number, split = divide(jnp.maximum(partial, 0), splits)
        tile = super()._tile(jnp.minimum(work_index, self._uncut) + number, cursor)
        queries, (begin, end) = tile.sequence.q, share(tile.range.blocks, split, splits)
        start, stop = (
            jnp.where(begin < end, jnp.minimum(self.block_row(tile, x), queries.stop), queries.stop)
            for x in (begin, end)
        )
        sequence = tile.sequence._replace(q=queries._replace(start=start, stop=stop))
        block_range = self.block_range(sequence, tile.top, tile.existing)
        return tile._replace(sequence=sequence, range=block_range, split=split, partial=partial)

    def parts_type(self, x: Any) -> jax.ShapeDtypeStruct:
        """Where the splits store their parts of the gradient of `x`."""
        return jax.ShapeDtypeStruct((self.cut * self.splits, self.tile_rows, x.shape[3]), jnp.float32)

    def summed(self, parts: Sequence[jax.Array], gradients: Sequence[jax.Array]) -> list[jax.Array]:
        """The gradients, with the rows of the cut tiles filled in. A CTA takes 64 rows of a few columns."""
        dims = [x.shape[3] for x in gradients]
        width = math.gcd(32, *dims)
        patches = self.tile_rows // 64, max(dims) // width
        operands, grid = (self, list(parts), patches, width), self.cut * math.prod(patches)
        return Launch("jaxflash_sum_splits", _sum, operands, updates=list(gradients), grid=grid).run()[0]

    def cut_tile(self, number: Index) -> WorkTile:
        return self._tile(self._uncut + number * self.splits, None)


def _fastest(whole: TileScheduler, cut: int, heads: int, at_once: int) -> int:
    """How many splits end a last wave of `cut` equal tiles soonest. It compares sizes without a branch."""
    blocks, costs, radix = pl.cdiv(whole.q_rows, whole.block_rows), tuning.SPLIT_COSTS, 32

    def time(splits: int) -> int:
        each = pl.cdiv(blocks, splits) * heads * costs.step + costs.tile
        return pl.cdiv(cut * splits, at_once) * each

    not_worth_it = costs.launch + whole.count * blocks * heads * costs.step // (at_once * costs.least_gain)
    best = least(
        time(1) * radix + 1,
        *((time(n) + cut * n * costs.part + not_worth_it) * radix + n for n in tuning.QUERY_SPLITS),
    )
    return best - best // radix * radix


def _sum(operands: Any, gradients: Any, _: Any) -> None:
    scheduler, parts, patches, width = operands
    number, holder, run = unravel(lax.axis_index("cta"), (scheduler.cut, *patches))
    tile, skip, left = scheduler.cut_tile(number), 64 * holder, run * width
    count, place = tile.owned - skip, (tile.batch, tile.top + skip, tile.head_group)

    def sum_into(target: Any, source: Any) -> None:
        def add(i: Index, total: jax.Array) -> jax.Array:
            loads = []
            for split in (_AT_ONCE * i + j for j in range(_AT_ONCE)):
                part = source.at[tile.partial + jnp.minimum(split, scheduler.splits - 1)]
                rows = jnp.where(split < scheduler.splits, count, 0)
                loads.append(ptx.load_rows(ptx.columns_of(part, left, width), skip, rows))
            return sum(loads, total)

        total = lax.fori_loop(0, ceil_divide(scheduler.splits, _AT_ONCE), add, ptx.zeros(64, width))
        rows = ptx.from_place(ptx.columns_of(target, left, width), place)
        ptx.store_rows(*rows, count, total.astype(target.dtype))

    for target, source in zip(gradients, parts, strict=True):
        pl.when(left < target.shape[3])(functools.partial(sum_into, target, source))
