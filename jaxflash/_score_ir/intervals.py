"""Which blocks a mask function leaves empty and which full, without asking it about every score.

This is plain JAX. Each node gets a least and a greatest value for each block, by interval arithmetic. What
depends on the queries alone or on the keys alone is worked out for each of them. If that leaves a node with
no rule, such as a read at `[q, kv]`, the blocks that are still in doubt are looked at score by score.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxflash._base.broadcast import Broadcast
from jaxflash._score_ir.graph import BATCH, BOOL, FLOAT, HEAD, INT, KV, Node, Q, evaluate, run
from jaxflash._score_ir.recursion import Recursion

EMPTY, PARTIAL, FULL = 0, 1, 2
_SCORES_A_STEP = 1 << 25
SIDES = frozenset(("q", "kv"))
# Integer operations whose extremes lie at the corners of their operands' ranges.
_MONOTONE = ("add", "sub", "mul", "neg", "max", "min", "lt", "le", "gt", "ge")
_OVERFLOWING = ("add", "sub", "mul", "neg")


class PositionRange(NamedTuple):
    """The positions from `first` to `last`, of which there are at most `size`."""

    first: Any
    last: Any
    size: int

    @property
    def positions(self) -> jax.Array:
        """Along a new last axis. A short run repeats its last."""
        return jnp.minimum(self.first[..., None] + np.arange(self.size, dtype=INT), self.last[..., None])


class Blocks(NamedTuple):
    """Blocks of scores, as arrays of one rank that broadcast together.

    `batch` and `head` are the function's arguments. `entry` is the batch index at which its arrays are read.
    """

    entry: Any
    batch: Any
    head: Any
    queries: PositionRange
    keys: PositionRange


class Range(NamedTuple):
    """The values that a node may have in a block."""

    low: Any
    high: Any
    residues: Any = None  # Of integers, the set of their values modulo 32.


def everywhere(node: Node, arrays: Sequence[Broadcast], entry: Any, known: Mapping[Node, Any]) -> jax.Array:
    """A node's values, for arguments in `known` that broadcast together."""
    return jnp.asarray(evaluate(node, dict(known), functools.partial(_compute, arrays, entry)))


def _compute(arrays: Sequence[Broadcast], entry: Any, node: Node, *inputs: Any) -> Any:
    if node.op != "read":
        return run(node, *jnp.broadcast_arrays(*inputs))
    operand = arrays[node.detail]
    found = operand.data.at[operand.entry(entry), inputs[0]].get(mode="clip", wrap_negative_indices=False)
    return found.astype(node.dtype)


def classify(
    mask: Node, arrays: Sequence[Broadcast], blocks: Blocks, wanted: Any, exact: bool = False
) -> jax.Array:
    """Each block's kind, as int8, on the axes along which that may vary.

    Unless it is `exact`, a block may be called partial that is not. Only those that are `wanted` matter.
    """
    bounds = _Bounds(arrays, blocks)
    every, some, _ = bounds.of(mask)
    kinds = some.astype(jnp.int8) + every.astype(jnp.int8)
    kinds = kinds.reshape(kinds.shape or (1,) * blocks.entry.ndim)
    if bounds.gave_up or (exact and mask.arguments & SIDES):
        _, batch, head, queries, keys = blocks
        varying = {"batch": batch, "head": head, "q": queries.first, "kv": keys.first}
        shape = np.broadcast_shapes(kinds.shape, wanted.shape, *(varying[x].shape for x in mask.arguments))
        kinds = _settle(mask, arrays, blocks, jnp.broadcast_to(jnp.where(wanted, kinds, EMPTY), shape))
    return kinds


@dataclasses.dataclass
class _Bounds:
    arrays: Sequence[Broadcast]
    blocks: Blocks
    gave_up: bool = False

    def __post_init__(self) -> None:
        self.of = Recursion().remembered(self._find)

    def _find(self, node: Node) -> Range:
        blocks, sides = self.blocks, node.arguments & SIDES
        if not sides:
            value = everywhere(node, self.arrays, blocks.entry, {BATCH: blocks.batch, HEAD: blocks.head})
            return Range(value, value)
        if node in (Q, KV):
            return Range(*(blocks.queries if node is Q else blocks.keys)[:2])
        rule = rule_for(node)
        if is_pooled(node):
            return self._pooled(node)
        inputs = [*map(self.of, node.inputs)]
        if rule is not None:
            return rule(node, *inputs)
        self.gave_up = True
        value = _compute(self.arrays, blocks.entry, node, *(x.low for x in inputs))
        return _unless(functools.reduce(jnp.logical_or, (x.low != x.high for x in inputs)), value, value)

    def _pooled(self, node: Node) -> Range:
        """The exact range of a node that depends on one side only, from its value at every position."""
        entry, batch, head, queries, keys = self.blocks
        side = {Q: queries.positions} if "q" in node.arguments else {KV: keys.positions}
        known = {BATCH: batch[..., None], HEAD: head[..., None], **side}
        values = everywhere(node, self.arrays, entry[..., None], known)
        residues = jnp.bitwise_or.reduce(1 << (values & 31), axis=-1) if node.dtype == INT else None
        return Range(values.min(-1), values.max(-1), residues)


def is_pooled(node: Node) -> bool:
    """Whether a node depends on one side only, and its inputs' ranges would give no tight one for it."""
    varying = sum(bool(x.arguments & SIDES) for x in node.inputs)
    is_loose = rule_for(node) is None or (varying > 1 and node.dtype != BOOL)
    return len(node.arguments & SIDES) == 1 and is_loose


def rule_for(node: Node) -> Any:
    """From the node and its inputs' ranges to its own, or None. A rule takes only integers and booleans."""
    op, last = node.op, node.inputs[-1]
    if last.dtype == BOOL:
        return _equality if op == "xor" else _corners if op in ("and", "or", "not") else None
    if last.dtype != INT:
        return None
    if op in _MONOTONE or (op in ("div", "shift_right_arithmetic") and (last.value or 0) > 0):
        return _corners
    return {"eq": _equality, "ne": _equality, "abs": _magnitude, "select": _selection}.get(op)


def _corners(node: Node, *inputs: Range) -> Range:
    ends = [[x.low] if x.low is x.high else [x.low, x.high] for x in inputs]
    corners = [jnp.broadcast_arrays(*corner) for corner in itertools.product(*ends)]
    values = [run(node, *corner) for corner in corners]
    extremes = (jnp.logical_and, jnp.logical_or) if node.dtype == BOOL else (jnp.minimum, jnp.maximum)
    low, high = (functools.reduce(extreme, values) for extreme in extremes)
    if node.op not in _OVERFLOWING:
        return Range(low, high)
    wraps = (abs(run(node, *(x.astype(FLOAT) for x in corner))) > 2.14e9 for corner in corners)
    return _unless(functools.reduce(jnp.logical_or, wraps), low, high)


def _equality(node: Node, x: Range, y: Range) -> Range:
    """The ranges are exact for ids that rise along a row, and the residues serve for those that do not."""
    some, every = (x.low <= y.high) & (y.low <= x.high), (x.low == y.high) & (y.low == x.high)
    if x.residues is not None and y.residues is not None:
        some &= x.residues & y.residues != 0
    return Range(every, some) if node.op == "eq" else Range(~some, ~every)


def _magnitude(_: Node, x: Range) -> Range:
    low, high = jnp.maximum(jnp.maximum(x.low, -x.high), 0), jnp.maximum(-x.low, x.high)
    return _unless(x.low == np.iinfo(INT).min, low, high)


def _selection(_: Node, which: Range, x: Range, y: Range) -> Range:
    low = jnp.where(which.low, x.low, jnp.where(which.high, jnp.minimum(x.low, y.low), y.low))
    high = jnp.where(which.low, x.high, jnp.where(which.high, jnp.maximum(x.high, y.high), y.high))
    return Range(low, high)


def _unless(unknown: jax.Array, low: jax.Array, high: jax.Array) -> Range:
    """The range from `low` to `high`, or the dtype's whole range where it is `unknown`."""
    dtype = low.dtype
    ends = {BOOL: (0, 1), FLOAT: (-np.inf, np.inf)}.get(dtype) or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return Range(*(jnp.where(unknown, dtype.type(end), x) for end, x in zip(ends, (low, high), strict=True)))


def _settle(mask: Node, arrays: Sequence[Broadcast], blocks: Blocks, kinds: jax.Array) -> jax.Array:
    """Looks at every score of the partial blocks, a bounded number of them at a time."""
    shape, sizes = kinds.shape, (blocks.queries.size, blocks.keys.size)
    ranks = jnp.cumsum(kinds.ravel() == PARTIAL, dtype=INT)
    share = min(max(_SCORES_A_STEP // math.prod(sizes), 1), kinds.size)

    def step(number: Any, kinds: jax.Array) -> jax.Array:
        cells = jnp.searchsorted(
            ranks, number * share + np.arange(1, share + 1, dtype=INT), method="scan_unrolled"
        )
        index = jnp.unravel_index(cells, shape)

        def pick(x: Any) -> jax.Array:
            own = tuple(i if size > 1 else 0 * i for i, size in zip(index, x.shape, strict=True))
            return jnp.asarray(x)[own]

        entry, batch, head = (pick(x)[:, None, None] for x in blocks[:3])
        q, kv = (PositionRange(pick(x.first), pick(x.last), x.size).positions for x in blocks[3:])
        seen = everywhere(mask, arrays, entry, {BATCH: batch, HEAD: head, Q: q[:, :, None], KV: kv[:, None]})
        met = lax.reduce(jnp.where(seen, np.int32(1), np.int32(2)), np.int32(0), lax.bitwise_or, (1, 2))
        found = jnp.where(met == 1, FULL, jnp.where(met == 2, EMPTY, PARTIAL))
        return kinds.at[cells].set(found.astype(kinds.dtype), mode="drop")

    return lax.fori_loop(np.int32(0), -(-ranks[-1] // share), step, kinds.ravel()).reshape(shape)
