"""What the kernels share that hold a tile of tokens while the blocks that those chose stream by.

One token's heads are too few rows to pay for fetching a block: the L2 cache would be the limit. So a tile
has as many tokens as the registers hold, and fetches a block once however many of them chose it. A consumer
lets a block go by unless one of its own tokens did, and then hides it from the others.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed, divide
from jaxflash._core.scores import Scores
from jaxflash._core.selection_lists import NONE
from jaxflash._core.seqlens import broadcast_index
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Pipeline, Stage, Stages
from jaxflash._kernels.hopper.q_stationary import QStationary
from jaxflash._kernels.hopper.tuning import QueryTiles, Row
from jaxflash._kernels.mosaic.pre_post import FlatRows, RowTile
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, TileScheduler, WorkTile


class Note(NamedTuple):
    """What the producer tells the consumers of a step: its first key, whether it ends its tile, and for
    each consumer a bit for each token that chose the block.
    """

    key: Index
    is_last: Index
    chosen: tuple[Index, ...]


class Step(NamedTuple):
    """A block that a consumer needs. It must release both stages."""

    keys: Stage
    values: Stage
    score: Callable[[jax.Array], Scores]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _TokenScheduler(TileScheduler):
    choices: int  # How long each token's list of blocks is.


def _shape_of_rows(group: int) -> tuple[int, int]:
    """How many tokens a consumer has, and how many heads of each. A token takes a lane of the producer."""
    members = pl.cdiv(group, pl.cdiv(group, 64))
    return min(64 // members, 32), members


@dataclasses.dataclass(frozen=True)
class TokenKernel(QStationary):
    """A head group is a whole GQA group, or a part of one that has more than 64 heads."""

    held: ClassVar[tuple[str, ...]] = ("queries",)  # The pipelines that consumers fill for themselves.
    scheduler: _TokenScheduler
    selected_gmem: ptx.Ref  # `[batch, q_rows * kv_heads * choices]`
    notes: Pipeline

    @classmethod
    def pipelines(cls, sizes: QueryTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        pipelines = super().pipelines(sizes, k, v)
        pipelines |= {name: pipelines[name].gathered() for name in cls.held}
        return pipelines | {"notes": Stages(sizes.stages[1], (8,), jnp.int32, WARPGROUP * sizes.consumers)}

    @classmethod
    def run(
        cls,
        spec: Spec,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        extras: Extras,
        table: Sequence[Row[Any]],
        writes: Mapping[str, Any],
        reads: Mapping[str, Any] = {},
        updates: Mapping[str, Any] = {},
    ) -> tuple[jax.Array, ...]:
        assert spec.block_size is not None
        (batch, q_rows, heads, _), (_, kv_rows, kv_heads, _) = q.shape, v.shape
        sizes = cls.choose(table, spec, k, v, extras)
        sizes = dataclasses.replace(sizes, keys=min(sizes.keys, spec.block_size))
        tokens, members = _shape_of_rows(heads // kv_heads)
        parts = pl.cdiv(heads // kv_heads, members)
        scheduler = _TokenScheduler(
            *(spec, extras._replace(selected=None), batch, q_rows, kv_rows),
            side="q",
            tile_rows=tokens * sizes.consumers,
            block_rows=sizes.keys,
            head_groups=kv_heads * parts,
            groups_per_kv=parts,
            choices=extras.selected.shape[-1],
        )
        selected = extras.selected.reshape(extras.selected.shape[0], math.prod(extras.selected.shape[1:]))
        reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "selected_gmem": selected, **reads}
        return cls.launch(scheduler.planned(), sizes, reads, writes, updates)

    def produce(self, producer: Index) -> None:
        def fetch(number: Index, tile: WorkTile, next_work: NextWork, first: Index) -> tuple[Index, Index]:
            return next_work.during(1, lambda _, step: self.fetch_blocks(tile, step), first)

        self.schedule_tiles(fetch, jnp.int32(0))

    def fetch_blocks(self, tile: WorkTile, first: Index) -> Index:
        """Merges the tokens' ascending lists, and fetches each block once. Returns the next step.

        A lane follows one token of each consumer. A tile without blocks still takes a step, to end it.
        """
        kv_heads, keys, lane = self.k_gmem.shape[2], self.sizes.keys, ptx.own_lane()
        (tokens, _), block_size, choices = (
            _shape_of_rows(self.group),
            self.spec.block_size,
            self.scheduler.choices,
        )
        assert block_size is not None
        lists = self.selected_gmem.at[broadcast_index(self.selected_gmem, tile.batch)]

        def next_key(consumer: int, taken: Index) -> Index:
            token, (choice, part) = consumer * tokens + lane, divide(taken, block_size // keys)
            own = (tile.sequence.q.first + tile.top + token) * kv_heads + self.scoring.kv_head(tile)
            wanted = (lane < tokens) & (token < tile.existing) & (choice < choices)
            block = ptx.look_up(lists, own * choices + choice, wanted)
            return jnp.where((block < 0) | (block == NONE), NONE, block * block_size + part * keys)

        def look(taken: list[Index]) -> tuple[list[Index], list[Index], Index]:
            heads = [next_key(consumer, x) for consumer, x in enumerate(taken)]
            return taken, heads, ptx.least_of_lanes(functools.reduce(jnp.minimum, heads))

        def step(carry: Any) -> Any:
            number, (taken, heads, key) = carry
            chosen = [(head == key) & (key != NONE) for head in heads]
            place, count = self.keys_from(tile, jnp.where(key == NONE, 0, key))
            following = look([x + c.astype(jnp.int32) for x, c in zip(taken, chosen, strict=True)])
            self.notes[number].send(Note(key, following[2] == NONE, tuple(map(ptx.ballot, chosen))))
            for pipeline, source in ((self.keys, self.k_gmem), (self.values, self.v_gmem)):
                pipeline[number].acquire().fetch(
                    source, place, count if self.scheduler.ragged("kv") else None
                )
            return number + 1, following

        start = first, look([lane * 0] * self.sizes.consumers)
        return lax.while_loop(lambda c: (c[0] == first) | (c[1][2] != NONE), step, start)[0]

    def locate(self, tile: WorkTile, consumer: Index, row: Index) -> tuple[Index, Index]:
        """The token in the tile, and the head, of one of a consumer's rows."""
        tokens, members = _shape_of_rows(self.group)
        token, member = divide(row, members)
        kv_head, part = divide(tile.head_group, self.scheduler.groups_per_kv)
        head = kv_head * self.group + part * members + member
        return consumer * tokens + jnp.minimum(token, tokens - 1), head

    def count(self, tile: WorkTile, consumer: Index, of_tokens: Index) -> Index:
        """How many of a consumer's rows belong to the first so many tokens of the tile."""
        tokens, members = _shape_of_rows(self.group)
        members = jnp.minimum(
            members, self.group - divide(tile.head_group, self.scheduler.groups_per_kv)[1] * members
        )
        return jnp.clip(of_tokens - consumer * tokens, 0, tokens) * members

    def rows(self, number: Index, consumer: Index) -> RowTile:
        """The rows that a consumer writes, in arrays of `[batch * tokens * heads, ...]`."""
        tile = self.tile(number)
        token, head = self.locate(tile, consumer, ptx.row_index())
        flat = self.scheduler.token(tile, "q", tile.top + token) * self.q_gmem.shape[2] + head
        return FlatRows((0, 0, 0), flat, self.count(tile, consumer, tile.owned))

    def gather(self, pipeline: Pipeline, source: ptx.Ref, number: Index, consumer: Index) -> Stage:
        """Starts to fill a consumer's own stage with its rows."""
        tile, row = self.tile(number), ptx.own_row(64)
        token, head = self.locate(tile, consumer, row)
        token = jnp.where(row < self.count(tile, consumer, tile.existing), token, -1)
        stage = pipeline[number * self.sizes.consumers + consumer].acquire()
        stage.gather(source.at[tile.batch], tile.sequence.q.first + tile.top, token, head)
        return stage

    def walk[T](
        self, number: Index, consumer: Index, first: Index, visit: Callable[[Step, T], T], state: T
    ) -> tuple[Index, T]:
        """Folds `visit` over the tile's steps that a consumer needs. Also returns the step after them all."""
        tile, (tokens, _) = self.tile(number), _shape_of_rows(self.group)
        scorer, (token, _) = self.scoring.scorer(tile, 0), self.locate(tile, consumer, ptx.row_index())
        bit = 1 << (token - consumer * tokens)
        end = tile.sequence.keys_seen(tile.top + token)[1] + ptx.zeros(64, dtype=jnp.int32)

        def step(carry: tuple[Index, Index, T]) -> tuple[Index, Index, T]:
            step, _, state = carry
            note = self.notes[step].wait()
            key, is_last, chosen = (ptx.uniform(note.buffer[note.index, i]) for i in (0, 1, 2 + consumer))
            note.release()
            keys, values = self.keys[step].wait(), self.values[step]

            def hide(scores: jax.Array) -> jax.Array:
                return ptx.hide_outside(scores, None, jnp.where(chosen & bit != 0, end - key, 0))

            def skip(state: T) -> T:
                keys.release()
                values.wait().release()
                return state

            block = Step(keys, values, lambda qk: scorer.scores(qk, None, hide))
            return step + 1, is_last, lax.cond(chosen != 0, lambda x: visit(block, x), skip, state)

        following, _, state = lax.while_loop(lambda c: c[1] == 0, step, (first, jnp.int32(0), state))
        return following, state
