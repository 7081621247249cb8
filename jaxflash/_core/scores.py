"""What the options do to a tile of scores, forward and backward. Every kernel traces these functions.

    S = score_mod(transform(softcap(scale * Q K^T)) + bias - slope * distance)
    P = softmax(S)      O = dropout(P) V

`transform` chains the `on_scores` of those records in `options.py` that have no hand-written form here.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.broadcast import entry_of
from jaxflash._base.dynamic_size import Ramp
from jaxflash._base.indices import Index
from jaxflash._core import dropout, softmax
from jaxflash._core.options import OPTIONS, options_on
from jaxflash._core.seqlens import Sequence, entry, read_first_key, read_scale
from jaxflash._core.spec import Extras, Spec
from jaxflash._score_ir.derivatives import ONE, derivative, reads_of
from jaxflash._score_ir.from_jaxpr import inline
from jaxflash._score_ir.graph import BATCH, FLOAT, HEAD, KV, SCORE, Node, Q, constant, make
from jaxflash._score_ir.on_tiles import TILE, OnTile, Part, Tools

LEAST_FACTOR = 2**-20  # A scale above this is left to the multiply-add before the exponential.

type Gather = Callable[..., jax.Array]  # Reads as `entry` does, for a column of heads too.


class Scores(NamedTuple):
    """The scores are `values * factor`, in the unit of `base`. The factor is left to a later multiply-add."""

    values: jax.Array
    factor: Any
    base: softmax.Base
    tanh: jax.Array | None
    modified: OnTile | None
    ends_in_sum: bool  # Whether the scores come from an addition, which no later one can be fused with.
    hide: Callable[[jax.Array], jax.Array] = lambda x: x  # If that was left for `weights` to do.
    transformed: OnTile | None = None

    def weights(self, shift: jax.Array) -> jax.Array:
        """P, given a tile of the rows' `backward_shift`. Any origin must have been taken from `values`."""
        return jnp.exp2(self.hide(self.values * (self.factor * (softmax.TWO.unit / self.base.unit)) + shift))

    def from_origin(self, origin: jax.Array | None) -> "Scores":
        """The scores minus the origins of `backward_shift`, which broadcast to the tile."""
        return self if origin is None else self._replace(values=softmax.from_origin(self.values, origin))

    @property
    def is_unmodified(self) -> bool:
        """Whether the backward of the score function and of the transform is the identity."""
        return all(
            x is None or derivative(x.function, SCORE) is ONE for x in (self.modified, self.transformed)
        )

    def to_qk(self, d_scores: jax.Array) -> jax.Array:
        """From the gradient of S to that of `scale * Q K^T`."""
        return self.through_transforms(self.through_function(d_scores))

    def through_function(self, d_scores: jax.Array) -> jax.Array:
        """Backward of the score function: from the gradient of S to that of its argument."""
        return _chain_rule(self.modified, SCORE, d_scores)

    def to_arrays(
        self, d_scores: jax.Array, arrays: tuple[int, ...]
    ) -> Iterator[tuple[int, Part, jax.Array]]:
        """For each read of these arrays: its array's number, its index, and each score's gradient in it."""
        assert self.modified is not None
        for read in reads_of(self.modified.function, arrays):
            yield read.detail, self.modified.part(read.inputs[0]), _chain_rule(self.modified, read, d_scores)

    def through_transforms(self, d_scores: jax.Array) -> jax.Array:
        """Backward of the transform and the softcap: from `through_function` to the raw scores' gradient."""
        d_scores = _chain_rule(self.transformed, SCORE, d_scores)
        if self.tanh is None:
            return d_scores
        slope = 1 - self.tanh * self.tanh  # The tanh of a hidden key may be -inf or NaN.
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
    transform: OnTile | None = None
    queries: Any = None  # Their positions.
    keys: Any = None
    transposed: bool = False
    is_scale_positive: bool = False  # A promise that one that is traced can be left so too.
    first_key: Index | None = None

    @staticmethod
    def read(
        spec: Spec,
        extras: Extras,
        batch: Index,
        sequence: Sequence,
        head: Index,
        kv_head: Index = None,
        gather: Gather = entry,
        tools: Tools = Tools(),  # noqa: B008
    ) -> "Scorer":
        """Loads a head's options. With packed GQA, in a forward without dropout, `head` is a column."""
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
        transform = _transform(spec, extras, batch, sequence, head, gather, tools)
        base = softmax.base_for(extras)
        members = spec, base, scale, slope, seeds, sequence.offset, v_scale, mask, function, transform
        return Scorer(
            *members, is_scale_positive=scale is spec.scale, first_key=read_first_key(extras, batch)
        )

    def at(self, queries: jax.Array, keys: jax.Array, transposed: bool = False) -> "Scorer":
        """For the tile of these rows of the sequence. A transposed tile has a row for each key."""
        if self.first_key is not None:
            queries, keys = queries + self.first_key, keys + self.first_key
        return dataclasses.replace(self, queries=queries + self.offset, keys=keys, transposed=transposed)

    def scores(self, qk: jax.Array, bias: jax.Array | None, hide: Callable[[jax.Array], jax.Array]) -> Scores:
        """S, from `Q K^T`. `hide` puts -inf where a query does not see a key."""
        values, factor, tanh = qk, self.scale, None
        if (cap := self.spec.softcap) is not None:
            values = tanh = jnp.tanh(qk * (self.scale / cap))
            factor = cap
        transformed = self.transform and self._placed(self.transform, {SCORE: Part(values * factor, TILE)})
        if transformed:
            values, factor = transformed.tile(), 1.0
        can_wait = factor > LEAST_FACTOR if isinstance(factor, float) else self.is_scale_positive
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
        return Scores(
            hidden, factor * self.base.unit, self.base, tanh, modified, ends_in_sum, transformed=transformed
        )

    def shown(self, known: dict[Node, Part] | None = None) -> jax.Array:
        """The mask function's tile, given any of its nodes that are `known`."""
        assert self.mask is not None
        return self._placed(self.mask, known or {}).tile()

    def dropped(self, tile: jax.Array) -> jax.Array:
        """Zeroes what dropout drops. The `gain` on the rest is left to whatever is summed from the tile."""
        return tile if self.seeds is None else jnp.where(self._kept, tile, 0.0)

    def d_scores(self, weights: jax.Array, dp: jax.Array, minus_delta: jax.Array) -> jax.Array:
        """The gradient of S, from P, `dO V^T`, and a tile of the rows' `d_lse - dO·O`."""
        return weights * self.dp(dp, minus_delta)

    def dp(self, dp: jax.Array, minus_delta: jax.Array) -> jax.Array:
        """`dropout(dP) - delta`, which is the gradient of S without its factor P."""
        return self.gain(self.dropped(dp)) + minus_delta

    def d_slope(self, d_scores: jax.Array, scores: Scores) -> jax.Array:
        """Each query's part of the learned per-head option's gradient, from `Scores.through_function`."""
        axis = int(not self.transposed)
        (name,) = (name for name, x in OPTIONS.items() if name in self.spec.learned and x.needs == "d_slopes")
        if name == "alibi_slopes":
            return -(d_scores * self.distances).sum(axis=axis)
        return _chain_rule(scores.transformed, _value_of(name), d_scores).sum(axis=axis)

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
        """Broadcasts a vector over the queries and one over the keys to the tile."""
        shape = (per_query.size, per_key.size)[:: -1 if self.transposed else 1]
        return (
            lax.broadcast_in_dim(per_query, shape, [int(self.transposed)]),
            lax.broadcast_in_dim(per_key, shape, [int(not self.transposed)]),
        )


def _chain_rule(function: OnTile | None, variable: Node, d_result: jax.Array) -> jax.Array:
    """Each score's gradient in a variable of a function. At a hidden key the derivative may be anything."""
    if function is None or (slope := derivative(function.function, variable)) is ONE:
        return d_result
    product = d_result * function.tile(slope)
    return jnp.where(d_result == 0, 0.0, product) if slope.arguments else product


def _value_of(name: str) -> Node:
    return make("argument", (), FLOAT, name)


@functools.lru_cache(maxsize=256)
def _chained(*numbers: tuple[str, float | None]) -> Node:
    """The graph of these options' `on_scores` in turn. Each has its number, or None if it is an array."""
    graph = SCORE
    for name, number in numbers:
        option, value = OPTIONS[name], _value_of(name) if number is None else constant(number, FLOAT)
        assert option.on_scores is not None
        graph = inline(option.on_scores, graph, value, *((Q, KV) if option.uses_positions else ()))
    return graph


def _transform(
    spec: Spec, extras: Extras, batch: Index, sequence: Sequence, head: Index, gather: Gather, tools: Tools
) -> OnTile | None:
    """The options that have no hand-written form, as one graph that knows this head's values."""
    options = [x for x in options_on(spec, extras) if x.on_scores and not x.by_hand]
    known, index = {}, {"sequences": sequence.number, "heads": head}
    for option in (x for x in options if x.axes):
        value = gather(getattr(extras, option.name), batch, *(index[axis] for axis in option.axes or ()))
        known[_value_of(option.name)] = Part(value, (0,) * value.ndim)
    graph = _chained(*((x.name, None if x.axes else getattr(spec, x.name)) for x in options))
    return OnTile(graph, tools, (), batch, known) if options else None


def _read_descale(descales: Any, batch: Index, sequence: Sequence, kv_head: Index) -> jax.Array | None:
    """A sequence's descale, or 1 if it has no keys: its own may then be anything, or a neighbour's."""
    if descales is None:
        return None
    has_keys = sequence.kv.start < sequence.kv.stop
    return jnp.where(has_keys, entry(descales, batch, sequence.number, kv_head), 1.0)


def _functions(
    spec: Spec, extras: Extras, batch: Index, sequence: Sequence, head: Index, tools: Tools
) -> tuple[OnTile | None, OnTile | None]:
    """The mask and the score function of a head. The latter's nodes that need no position are run here."""
    known, axes = {}, (0,) * jnp.ndim(head)
    if extras.batch_numbers is not None:
        known[BATCH] = Part(entry(extras.batch_numbers, batch, sequence.number))
    if isinstance(heads := extras.head_numbers, Ramp):
        known[HEAD] = Part(heads[0, head], axes)
    elif heads is not None:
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


def read_sink(extras: Extras, batch: Index, head: Index, gather: Gather = entry) -> jax.Array | None:
    return None if extras.sinks is None else gather(extras.sinks, batch, head)


def allowed(extras: Extras, tile_of: Callable[[str], jax.Array]) -> jax.Array:
    """Which scores the mask and the segment ids let through. `tile_of` reads the table of a name."""
    if extras.q_segment_ids is None:
        return tile_of("mask") != 0
    same = tile_of("q_segment_ids") == tile_of("kv_segment_ids")
    return same if extras.mask is None else same & (tile_of("mask") != 0)
