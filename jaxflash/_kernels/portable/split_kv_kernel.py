"""The split-KV forward (Flash-Decoding, Dao et al. 2023), for few queries and many keys.

It also serves every paged cache (PagedAttention, Kwon et al. 2023, arXiv:2309.06180), MLA included.

    for each work tile (rows of a packed GQA group, and one split of their keys), on a persistent grid:
        for j in the split's blocks:  K_j, V_j = gather by the page table
                                      S = Q K_j^T;  online softmax;  O = O * rescale + P V_j
        epilogue: with one split, store O and the lse; else a partial O, row_max and row_sum for `combine.py`

`_core/split_kv.py` decides how many splits a sequence gets.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, ceil_divide, divide
from jaxflash._core.block_lists import BlockLists, first_tile, list_blocks
from jaxflash._core.scores import Scorer, read_sink
from jaxflash._core.seqlens import Sequence
from jaxflash._core.softmax import SoftmaxStats, base_for
from jaxflash._core.spec import Extras
from jaxflash._core.split_kv import Splitting, narrowed, share
from jaxflash._kernels.portable.cache import as_read, load_cached, look_up
from jaxflash._kernels.portable.combine import Results, combine
from jaxflash._kernels.portable.memory import Block, Grid, RowIndex, Scattered, Tensor
from jaxflash._kernels.portable.pieces import cut
from jaxflash._kernels.portable.scheduler import SplitSchedule, for_each_work_tile, persistent_grid
from jaxflash._kernels.portable.tile_ops import Accumulator, dot, dot_transposed
from jaxflash._kernels.portable.tuning import Tiles, split_tiles


@dataclasses.dataclass(frozen=True)
class _SplitTile:
    """A work tile. Its row `r` is head `heads[r]` of query `queries[r]`: for a GQA group of 3,

        row    0 1 2 3 4 5 ...
        query  0 0 0 1 1 1
        head   0 1 2 0 1 2      + kv_head * 3

    Without block lists, `sequence` has only this split's keys. With them, `number` is the tile's place there.
    """

    batch: Index
    sequence: Sequence
    kv_head: Index
    split: Index
    queries: jax.Array
    heads: jax.Array
    splits: Index
    number: Index

    @staticmethod
    def find(splitting: Splitting, tiles: Tiles, number: Index, rank: Index, splits: Index) -> "_SplitTile":
        """Unravels `rank` as `[tiles of rows, splits, kv_heads]`. The last rows, the slowest, come first."""
        (batch, sequence), group = splitting.sequence(number), splitting.group
        rank, kv_head = divide(rank, splitting.kv_heads)
        rank, split = divide(rank, splits)
        top = (ceil_divide(sequence.q.count * group, tiles.held) - 1 - rank) * tiles.held
        first, end = divide(top, group)[0], jnp.minimum(ceil_divide(top + tiles.held, group), sequence.q.stop)
        if not splitting.extras.sparse:
            sequence = narrowed(sequence, first, end - 1, split, splits, tiles.step)
        keys = sequence.kv._replace(stop=jnp.where(first < end, jnp.int32(sequence.kv.stop), 0))
        queries, member = divide(top + lax.iota(jnp.int32, tiles.held), group)
        number = first_tile(sequence.q.first * group, sequence.number, tiles.held)
        number += divide(top, tiles.held)[0]
        heads = kv_head * group + member
        return _SplitTile(batch, sequence._replace(kv=keys), kv_head, split, queries, heads, splits, number)

    def walk(
        self, lists: BlockLists | None, step: int, visit: Callable[..., Accumulator], state: Accumulator
    ) -> Accumulator:
        """Folds `visit(block, masked, state)` over this split's keys. Only a mask function heeds `masked`."""
        keys, place = self.sequence.kv, (self.batch, self.kv_head, self.number)

        def run(begin: Index, end: Index, masked: bool, state: Accumulator) -> Accumulator:
            def one(i: Index, state: Accumulator) -> Accumulator:
                first = lists.row(*place, i) if lists else keys.start + i * step
                return visit(Block(keys, first, step), masked, state)

            return lax.fori_loop(begin, end, one, state)

        if lists is None:
            return run(jnp.int32(0), ceil_divide(jnp.maximum(keys.stop - keys.start, 0), step), False, state)
        blocks, masked = lists.tally(*place, keys.stop > 0)
        begin, end = share(blocks, self.split, self.splits)
        middle = jnp.clip(masked, begin, end)
        return run(middle, end, False, run(begin, middle, True, state))

    def rows(self, first: Index, heads: int, wanted: jax.Array | bool = True) -> Scattered:
        """Its rows in an array `[queries * heads, ...]`, where the sequence begins at row `first`."""
        q, places = self.sequence.q, first + self.queries * heads + self.heads
        return Scattered(places, self.queries < q.stop, (self.queries < q.count) & wanted)


def _look_up(splitting: Splitting, tile: _SplitTile, block: Block) -> tuple[RowIndex, RowIndex]:
    """The rows of the cache that hold a block's keys, and those that hold its values."""
    if (paging := splitting.spec.paging) is None:
        return block, block
    return look_up(paging, splitting.extras, tile.batch, tile.sequence.number, block.positions, block.exists)


def _attend(
    splitting: Splitting,
    tiles: Tiles,
    lists: BlockLists | None,
    tile: _SplitTile,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    out: Tensor,
) -> tuple[jax.Array, SoftmaxStats]:
    """The normalised output `[rows, v_dim]` and its stats. In MLA `v` is None: V is K's first columns."""
    spec, extras, sequence = splitting.spec, splitting.extras, tile.sequence
    scorer = Scorer.read(spec, extras, tile.batch, sequence, tile.heads, tile.kv_head)
    rows, pieces = tile.rows(sequence.q.first * splitting.heads, splitting.heads), cut(q.shape[-1])
    q_tiles = [q.only(piece).load(tile.batch, rows) for piece in pieces]
    begin, end = sequence.keys_seen(tile.queries[:, None])
    values_are_keys = v is None and pieces[0] == range(out.shape[-1])

    def load(x: Tensor, run: RowIndex, columns: range) -> jax.Array:
        return load_cached(x, columns, tile.batch, run, tile.kv_head).astype(q.ref.dtype)

    def visit(block: Block, masked: bool, state: Accumulator) -> Accumulator:
        keys, values = _look_up(splitting, tile, block)
        k_tiles = [load(k, keys, piece) for piece in pieces]
        qk = functools.reduce(jnp.add, map(functools.partial(dot_transposed, spec), q_tiles, k_tiles))
        seen = keys.exists[None, :] & (block.positions[None, :] >= begin) & (block.positions[None, :] < end)
        here = scorer.at(tile.queries, block.positions)
        scores = here.scores(
            qk, None, lambda x: jnp.where(seen & here.shown() if masked else seen, x, -jnp.inf)
        )

        def times_v(p: jax.Array) -> jax.Array:
            v_tile = k_tiles[0] if values_are_keys else load(v or k, values, range(out.shape[-1]))
            return dot(spec, p, v_tile)

        return state.add(scores, times_v)

    acc, row_max, row_sum = tile.walk(lists, tiles.step, visit, Accumulator.empty(tiles.held, out.width))
    if (sink := read_sink(extras, tile.batch, tile.heads)) is not None:
        sink = jnp.where(tile.split == 0, sink, -jnp.inf)
    norm, stats = scorer.base.conclude(row_max, row_sum, sink)
    return acc * scorer.gain(norm)[:, None], stats


def _kernel(
    splitting: Splitting,
    tiles: Tiles,
    ctas: int,
    extras: Extras,
    plans: tuple[SplitSchedule, BlockLists | None],
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    results: Results[Tensor],
    partials: Results[Tensor] | None,
) -> None:
    schedule, lists = plans
    splitting, heads = dataclasses.replace(splitting, extras=extras), splitting.heads

    def task(number: Index, rank: Index) -> None:
        splits = schedule.splits[number]
        tile = _SplitTile.find(splitting, tiles, number, rank, splits)
        (out, stats), own = _attend(splitting, tiles, lists, tile, q, k, v, results.out), tile.sequence.q
        final = tile.rows(own.first * heads, heads, splits == 1)
        results.store(tile.batch, final, out, base_for(extras), stats)
        if partials is not None:
            first = schedule.first_partial[number] + tile.split * own.count * heads
            partials.store_partial(tile.rows(first, heads, splits > 1), out, stats)

    for_each_work_tile(schedule.first_tile, ctas, task)


def split_forward(
    splitting: Splitting, q: jax.Array, k: jax.Array, v: jax.Array, interpret: bool
) -> tuple[jax.Array, ...]:
    spec, batch, rows = splitting.spec, splitting.batch, splitting.q_rows * splitting.heads
    v_dim = spec.v_dim(v)
    latent = v_dim < v.shape[-1]
    tiles = split_tiles(splitting, q, v_dim, interpret)
    schedule = SplitSchedule.tabulate(splitting, tiles.held)
    lists = None
    if splitting.extras.sparse:
        sizes = (splitting.q_rows, splitting.kv_rows), (tiles.held, tiles.step)
        lists = list_blocks(spec, splitting.extras, *sizes, "q", splitting.kv_heads, group=splitting.group)
    unsplit = batch * rows // tiles.held + splitting.count * splitting.kv_heads
    ctas = persistent_grid(
        splitting, unsplit + splitting.partial_rows // min(splitting.group, tiles.held), interpret
    )

    grid = Grid("portable_split_forward", (ctas,), tiles, interpret)
    kernel = functools.partial(_kernel, splitting, tiles, ctas)
    results = Results.shaped(batch, rows, v_dim, spec.out_dtype, 1 + spec.gives_lse_error(splitting.extras))
    room = splitting.partial_rows
    outputs = results, Results.shaped(1, room, v_dim, jnp.float32, 2) if room else None
    inputs, cache = (
        (q.reshape(batch, rows, -1),),
        (as_read(k, interpret), None if latent else as_read(v, interpret)),
    )
    results, partials = grid.launch(kernel, splitting.extras, (schedule, lists), inputs, outputs, cache)
    if partials is not None:
        results = combine(splitting, schedule, partials, results, interpret)
    return results.out.reshape(*q.shape[:3], v_dim), *(x.reshape(q.shape[:3]) for x in results.rows)
