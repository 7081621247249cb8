"""The second pass of selection attention's backward: dK and dV.

A tile is one block of keys. The heads of the queries that chose it are gathered, 64 rows a step.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash import softmax
from jaxflash.indices import Index, ceil_divide, divide
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.kernel import Role
from jaxflash.kernels.hopper.key_pass import OneGradientEach
from jaxflash.kernels.hopper.rings import Slots
from jaxflash.kernels.hopper.rowwise import DELTA, ORIGIN, SHIFT
from jaxflash.kernels.hopper.schedule import Claim, Schedule, Tile
from jaxflash.kernels.hopper.spans import Part, Span
from jaxflash.scores import Scorer, Scores
from jaxflash.selection import Choosers, choosers
from jaxflash.sequences import broadcast_index, entry
from jaxflash.spec import Extras, Spec

_SEEN = ORIGIN  # No query has an origin here. In its place stands how many of the tile's keys it sees.


def key_pass(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, d_out: jax.Array, terms: jax.Array
) -> tuple[jax.Array, ...]:
    assert spec.block_size is not None
    (batch, q_rows, heads, _), (_, kv_rows, kv_heads, _) = q.shape, k.shape
    sizes = _KeyPass.choose(tuning.SELECTION_KEY_PASS, spec, k, v, extras)
    schedule = _BlockSchedule(
        *(spec, extras._replace(selected=None), batch, q_rows, kv_rows),
        side="kv",
        tile_rows=spec.block_size,
        block_rows=sizes.queries,
        lanes=kv_heads,
        siblings=kv_heads,  # Every head's first blocks start first, since most queries choose those.
        choosers=choosers(spec, extras, kv_rows),
        group=heads // kv_heads,
    )
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "d_out_gmem": d_out, "terms_gmem": terms}
    writes = {f"d{name}_gmem": jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in (("k", k), ("v", v))}
    return _KeyPass.launch(schedule.planned(), sizes, reads, writes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class _BlockSchedule(Schedule):
    """A tile's span counts the steps that its list takes."""

    choosers: Choosers
    group: int

    @property
    def uneven(self) -> bool:
        return True

    def list_of(self, tile: Tile) -> tuple[Index, Index]:
        """Where the queries that chose a tile begin in `choosers`, and how many rows they make."""
        number = self._first_list(tile.sequence, tile.sequence.kv.first) + divide(tile.top, self.tile_rows)[0]
        begin, end = (
            entry(self.choosers.starts, tile.batch, tile.lane, jnp.where(tile.existing > 0, number + i, 0))
            for i in range(2)
        )
        return begin, (end - begin) * self.group

    def _tile(self, ticket: Index, cursor: Any) -> Tile:
        tile = super()._tile(ticket, cursor)
        steps = jnp.maximum(ceil_divide(self.list_of(tile)[1], self.block_rows), 1)
        return tile._replace(span=Span(0, steps, 0, 0))


@dataclasses.dataclass(frozen=True)
class _KeyPass(OneGradientEach):
    name = "jaxflash_selection_keys"
    registers: ClassVar = {2: (56, 224)}
    schedule: _BlockSchedule

    @classmethod
    def rings(cls, sizes: tuning.KeyTiles, k: Any, v: Any) -> dict[str, Slots]:
        rings = super().rings(sizes, k, v)
        return rings | {name: rings[name].gathered() for name in ("queries", "d_outs")}

    @classmethod
    def roles(cls, sizes: Any) -> list[Role]:
        """In the interpreter the producer stands for its whole warpgroup."""
        consumers, producer = super().roles(sizes)
        return [consumers, producer if ptx.is_interpreted() else producer._replace(beside="help_gather")]

    @property
    def heads(self) -> int:
        """As far as steps are counted."""
        return 1

    def produce(self, producer: Index) -> None:
        def fetch(number: Index, tile: Tile, claim: Claim, first: Index) -> tuple[Index, Index]:
            place = tile.batch, tile.sequence.kv.first + tile.top, tile.lane
            count = jnp.where(self.schedule.list_of(tile)[1] > 0, tile.existing, 0)  # Or it may hold NaN.
            self.keys[number].acquire().fetch(self.k_gmem, place, count)
            self.values[number].acquire().fetch(self.v_gmem, place, count)
            return claim.during(tile.span.blocks, *self.gathering(tile, first))[0], first + tile.span.blocks

        self.announce(fetch, jnp.int32(0))

    def help_gather(self, _: Index) -> None:
        def gather(number: Index, first: Index, end: Index) -> None:
            lax.fori_loop(0, end - first, *self.gathering(self.tile(number), first))

        self.each_tile(gather)

    def gathering(self, tile: Tile, first: Index) -> tuple[Callable[[Index, Index], Index], Index]:
        """The body and the start of a loop over a tile's steps. It looks up each query one step ahead."""
        schedule, height = self.schedule, self.sizes.queries
        (begin, rows), lists = schedule.list_of(tile), schedule.choosers.queries
        lists = lists.at[broadcast_index(lists, tile.batch, tile.lane)]

        def query_of(visit: Index) -> Index:
            row = visit * height + ptx.own_row(height)
            return ptx.look_up(lists, begin + divide(row, schedule.group)[0], row < rows)

        def step(visit: Index, query: Index) -> Index:
            following = query_of(visit + 1)
            head = (
                tile.lane * schedule.group + divide(visit * height + ptx.own_row(height), schedule.group)[1]
            )
            flat = jnp.where(query < 0, -1, schedule.token(tile, "q", query) * self.q_gmem.shape[2] + head)
            slot, terms = self.queries[first + visit].acquire(), self.terms[first + visit].ref
            for i, fill in ((SHIFT, -math.inf), (DELTA, 0.0)):
                ptx.gather_entries(terms.at[i], self.terms_gmem.at[0, i], flat, fill)
            if schedule.spec.causal:
                ptx.store_entries(terms.at[_SEEN], jnp.float32(tile.sequence.keys_seen(query)[1] - tile.top))
            index = tile.sequence.q.first, query, head
            slot.gather(self.q_gmem.at[tile.batch], *index)
            self.d_outs[first + visit].acquire().gather(self.d_out_gmem.at[tile.batch], *index)
            return following

        return step, query_of(0)

    def score_steps(self, number: Index, holder: Index, part: Part, end: Index) -> Callable[..., Any]:
        """Spare rows of a tile need no mask: they spoil only their own gradients, which are not stored."""
        scorer = self.scorer(number)

        def score(step: Index, products: jax.Array) -> tuple[Scorer, Scores]:
            def hide(scores: jax.Array) -> jax.Array:
                key = softmax.across(ptx.row_index().astype(jnp.float32), scores)
                return jnp.where(key < self.term(step, _SEEN)(), scores, -jnp.inf)

            return scorer, scorer.scores(products, None, hide if self.schedule.spec.causal else lambda x: x)

        return score
