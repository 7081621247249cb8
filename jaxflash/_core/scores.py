"""What the options do to a tile of scores, forward and backward. Every kernel traces these functions.

S = score_mod(softcap(scale * Q K^T) + bias - slope * distance)      P = softmax(S)      O = dropout(P) V
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.broadcast import entry_of
from jaxflash._base.indices import Index
from jaxflash._core import dropout, softmax
from jaxflash._core.seqlens import Sequence, entry, read_scale
from jaxflash._core.spec import Extras, Spec
from jaxflash._score_ir.derivatives import ONE, derivative, reads_of
from jaxflash._score_ir.graph import BATCH, HEAD, KV, SCORE, Node, Q
from jaxflash._score_ir.on_tiles import TILE, OnTile, Part, Tools


class Scores(NamedTuple):
    """The scores are `values * factor`, in the unit of `base`. The factor is left to a later multiply-add."""

    values: jax.Array
    factor: Any
    base: softmax.Base
    tanh: jax.Array | None
    modified: OnTile | None
    ends_in_sum: bool  # Whether the scores come from an addition, which no later one can be fused with.
    hide: Callable[[jax.Array], jax.Array] = lambda x: x  # If that was left for `weights` to do.

    def weights(self, shift: jax.Array) -> jax.Array:
        """P, given a tile of the rows' `backward_shift`. Any origin must have been taken from `values`."""
        return jnp.exp2(self.hide(self.values * (self.factor * (softmax.TWO.unit / self.base.unit)) + shift))

    def from_origin(self, origin: jax.Array | None) -> "Scores":
        """Less the origins of `backward_shift`, which broadcast to the tile."""
        return self if origin is None else self._replace(values=softmax.from_origin(self.values, origin))

    @property
    def is_unmodified(self) -> bool:
        """Whether `through_function` does nothing."""
        return self.modified is None or derivative(self.modified.function, SCORE) is ONE

    def to_qk(self, d_scores: jax.Array) -> jax.Array:
        """From the gradient of S to that of `scale * Q K^T`."""
        return self.through_transforms(self.through_function(d_scores))

    def through_function(self, d_scores: jax.Array) -> jax.Array:
        """From the gradient of S to that of what the score function was given."""
        return d_scores if self.is_unmodified else self._through(d_scores, SCORE)

    def to_arrays(
        self, d_scores: jax.Array, arrays: tuple[int, ...]
    ) -> Iterator[tuple[int, Part, jax.Array]]:
        """For each read of these arrays: its array's number, its index, and each score's gradient in it."""
        assert self.modified is not None
        for read in reads_of(self.modified.function, arrays):
            yield read.detail, self.modified.part(read.inputs[0]), self._through(d_scores, read)

    def _through(self, d_scores: jax.Array, variable: Node) -> jax.Array:
        """At a hidden key, the derivative may be anything."""
        assert self.modified is not None
        if (slope := derivative(self.modified.function, variable)) is ONE:
            return d_scores
        product = d_scores * self.modified.tile(slope)
        return jnp.where(d_scores == 0, 0.0, product) if slope.arguments else product

    def through_transforms(self, d_scores: jax.Array) -> jax.Array:
        """From there to that of `scale * Q K^T`. The tanh of a hidden key may be -inf or NaN."""
        if self.tanh is None:
            return d_scores
        slope = 1 - self.tanh * self.tanh
        return d_scores * jnp.where(slope > 0, slope, 0.0)


@dataclasses.dataclass(frozen=True)
class Scorer:
    """The options of one head of one sequence, and once it is placed `at` a tile, of that tile."""

    spec: Spec
    base: softmax.Base
    scale: Any
    slope: jax.Array | None
    seeds: dropout.Seeds | None
    offset: Index
    v_scale: jax.Array | None = None
    mask: OnTile | None = None
    function: OnTile | None = None
    queries: Any = None  # Their positions.
    keys: Any = None
    transposed: bool = False
    is_scale_positive: bool = False  # A promise about one that is traced.

    @staticmethod
    def read(
        spec: Spec,
        extras: Extras,
        batch: Index,
        sequence: Sequence,
        head: Index,
        kv_head: Index = None,
        gather: Callable[..., jax.Array] = entry,
        tools: Tools = Tools(),  # noqa: B008
    ) -> "Scorer":
        """In a forward without dropout `head` may be a column, with which `gather` reads as `entry` does."""
        slopes, key = extras.alibi_slopes, extras.dropout_key
        slope = None if slopes is None else gather(slopes, batch, sequence.number, head)
        seeds = None
        if key is not None:
            seeds = dropout.Seeds.of(
                [entry(key, batch, word) for word in range(key.shape[1])],
                entry(extras.batch_ids, batch, sequence.number),
                entry(extras.head_ids, batch, head),
            )
        *factors, v_scale = (
            _read_descale(x, batch, sequence, kv_head)
            for x in (extras.q_descale, extras.k_descale, extras.v_descale)
        )
        scale = read_scale(spec, extras, batch)
        for factor in factors:
            scale = scale if factor is None else scale * factor
        mask, function = _functions(spec, extras, batch, sequence, head, tools)
        return Scorer(
            spec, softmax.base_for(extras), scale, slope, seeds, sequence.offset, v_scale, mask, function
        )

    def at(self, queries: jax.Array, keys: jax.Array, transposed: bool = False) -> "Scorer":
        """For the tile of these rows of the sequence. A transposed tile has a row for each key."""
        return dataclasses.replace(self, queries=queries + self.offset, keys=keys, transposed=transposed)

    def scores(self, qk: jax.Array, bias: jax.Array | None, hide: Callable[[jax.Array], jax.Array]) -> Scores:
        """S, from `Q K^T`. `hide` puts -inf where a query does not see a key."""
        values, factor, tanh = qk, self.scale, None
        if (cap := self.spec.softcap) is not None:
            values = tanh = jnp.tanh(qk * (self.scale / cap))
            factor = cap
        can_wait = (
            factor > 2**-20 if isinstance(factor, float) else self.is_scale_positive and self.slope is None
        )
        if bias is not None or self.function or not can_wait:
            values, factor = values * (factor * self.base.unit), 1 / self.base.unit
        if bias is not None:
            values += bias.astype(jnp.float32)
        if self.slope is not None:
            slope = self.slope * (1 / factor)
            values -= self.distances * (softmax.across(slope, values) if slope.ndim else slope)
        modified = self.function and self._placed(self.function, {SCORE: Part(values, TILE)})
        values = modified.tile() if modified else values
        hidden = hide(values)
        # Where one tile can serve as both, it saves the backward a tile of registers.
        tanh = hidden if values is tanh else tanh
        ends_in_sum = bias is not None and modified is None
        return Scores(hidden, factor * self.base.unit, self.base, tanh, modified, ends_in_sum)

    def shown(self) -> jax.Array:
        """The mask function's tile."""
        assert self.mask is not None
        return self._placed(self.mask, {}).tile()

    def dropped(self, tile: jax.Array) -> jax.Array:
        """Zeroes what dropout drops. The `gain` on the rest is left to whatever is summed from the tile."""
        return tile if self.seeds is None else jnp.where(self._kept, tile, 0.0)

    def d_scores(self, weights: jax.Array, dp: jax.Array, minus_delta: jax.Array) -> jax.Array:
        """The gradient of S, from P, `dO V^T`, and a tile of the rows' `d_lse - dO·O`."""
        return weights * self.dp(dp, minus_delta)

    def dp(self, dp: jax.Array, minus_delta: jax.Array) -> jax.Array:
        """`d_scores` without its factor P."""
        return self.gain(self.dropped(dp)) + minus_delta

    def d_slope(self, d_scores: jax.Array) -> jax.Array:
        """Each query's part of the gradient of the ALiBi slope."""
        return -(d_scores * self.distances).sum(axis=int(not self.transposed))

    def gain(self, x: jax.Array) -> jax.Array:
        """Applies the factors that dropout and fp8 put on the output."""
        x = x if self.v_scale is None else x * self.v_scale
        return x if self.seeds is None else x * dropout.gain(self.spec.dropout_rate)

    @property
    def distances(self) -> jax.Array:
        queries, keys = self._spread(self.queries, self.keys)
        return jnp.abs((queries - keys).astype(jnp.float32))

    @property
    def _kept(self) -> jax.Array:
        assert self.seeds is not None
        return dropout.keeps(
            *self._spread(*self.seeds.words(self.queries, self.keys)), self.spec.dropout_rate
        )

    def _placed(self, function: OnTile, more: dict[Node, Part]) -> OnTile:
        (q_axis, kv_axis), shape = (
            (x[::-1] if self.transposed else x) for x in (TILE, (self.queries.size, self.keys.size))
        )
        return function.given(
            {Q: Part(self.queries, (q_axis,)), KV: Part(self.keys, (kv_axis,)), **more}, shape
        )

    def _spread(self, per_query: jax.Array, per_key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Both as tiles."""
        shape = (per_query.size, per_key.size)[:: -1 if self.transposed else 1]
        return (
            lax.broadcast_in_dim(per_query, shape, [int(self.transposed)]),
            lax.broadcast_in_dim(per_key, shape, [int(not self.transposed)]),
        )


def is_linear(spec: Spec) -> bool:
    """Whether `Scores.to_qk` needs no more of the scores than where they lie."""
    function = spec.score_function
    return spec.softcap is None and (function is None or "score" not in derivative(function, SCORE).arguments)


def _read_descale(descales: Any, batch: Index, sequence: Sequence, kv_head: Index) -> jax.Array | None:
    """Without keys it is 1. An empty sequence's own may be anything, and spare rows have a neighbour's."""
    if descales is None:
        return None
    has_keys = sequence.kv.start < sequence.kv.stop
    return jnp.where(has_keys, entry(descales, batch, sequence.number, kv_head), 1.0)


def _functions(
    spec: Spec, extras: Extras, batch: Index, sequence: Sequence, head: Index, tools: Tools
) -> tuple[OnTile | None, OnTile | None]:
    """The mask function and the score function. What a whole head shares of the latter is worked out here."""
    known, axes = {}, (0,) * jnp.ndim(head)
    if extras.batch_numbers is not None:
        known[BATCH] = Part(entry(extras.batch_numbers, batch, sequence.number))
    if (heads := extras.head_numbers) is not None:
        known[HEAD] = Part(tools.read(heads, entry_of(heads, batch), head, axes), axes)
    mask = None
    if spec.mask_function is not None:
        mask = OnTile(spec.mask_function, tools, extras.mask_arrays, batch, known)
    if spec.score_function is None:
        return mask, None
    function = OnTile(spec.score_function, tools, extras.score_arrays, batch, {**known}, jnp.shape(head))
    for node in spec.score_function.nodes():
        if node.arguments <= {"batch", "head"}:
            function.part(node)
    return mask, function


def read_sink(
    extras: Extras, batch: Index, head: Index, gather: Callable[..., jax.Array] = entry
) -> jax.Array | None:
    return None if extras.sinks is None else gather(extras.sinks, batch, head)


def allowed(extras: Extras, tile_of: Callable[[str], jax.Array]) -> jax.Array:
    """Which scores the mask and the segment ids let through. `tile_of` reads the table of a name."""
    if extras.q_segment_ids is None:
        return tile_of("mask") != 0
    same = tile_of("q_segment_ids") == tile_of("kv_segment_ids")
    return same if extras.mask is None else same & (tile_of("mask") != 0)
