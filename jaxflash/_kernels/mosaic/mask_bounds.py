"""`_score_ir/intervals.py` within a kernel: a warp finds how much of a block a mask function hides.

for the nodes that depend on one side, or that are constant on a few cells of the block:
    the lanes share out the positions, and pool the values into a range
for the others:  a range from those of the inputs, or the widest if no rule applies
if there was such a node, and the block is in doubt:  look at its scores, until two differ
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import INT32, Index, divide
from jaxflash._kernels.mosaic import ptx
from jaxflash._score_ir.graph import BOOL, INT, KV, Node, Q, evaluate
from jaxflash._score_ir.intervals import SIDES, PositionRange, Range, is_pooled, rule_for
from jaxflash._score_ir.on_tiles import OnTile, Part

SEEN, HIDDEN = 1, 2
_TOGETHER = 4  # Positions that each lane has under way.
_MOST_CELLS = 256  # Of a node that depends on both sides, and is pooled all the same.

type Cell = tuple[int, int]  # Queries and keys over which a node is constant. 0 stands for all.


@dataclasses.dataclass(frozen=True)
class MaskBounds:
    """One head's block. `scalars` knows the function's batch and head, and each lane gives it positions."""

    scalars: OnTile
    queries: PositionRange
    keys: PositionRange
    lane: Index
    lanes: int

    def outcomes(self) -> Index:
        """`SEEN` if the block may have a score that is seen, plus `HIDDEN` if it may have another."""
        function, cells = self.scalars.function, {Q: (1, 0), KV: (0, 1)}
        cell = evaluate(function, cells, _cell_of)
        ranges = {Q: Range(*self.queries[:2]), KV: Range(*self.keys[:2])}
        pooled: dict[Cell, list[Node]] = {}
        gave_up = False
        for node in self._without_rule():
            if not node.arguments & SIDES:
                ranges[node] = Range(*[self.scalars.part(node).over((), ())] * 2)
            elif is_pooled(node) or math.prod(self._counts(cells[node])) <= _MOST_CELLS:
                pooled.setdefault(cells[node], []).append(node)
            else:
                ends = (INT32.min, INT32.max) if node.dtype == INT else (False, True)
                ranges[node], gave_up = Range(*(jnp.array(x, node.dtype) for x in ends)), True
        for shared, nodes in pooled.items():
            ranges.update(zip(nodes, self._pool(nodes, shared), strict=True))
        every, some, _ = evaluate(function, ranges, _by_rule)
        met = jnp.where(some, SEEN, 0) | jnp.where(every, 0, HIDDEN)
        return self._settle(met, cell) if gave_up else met

    def _without_rule(self) -> Iterator[Node]:
        """The nodes from whose ranges, and those of the positions, rules lead to the function's."""
        met, waiting = {Q, KV}, [self.scalars.function]
        while waiting:
            if (node := waiting.pop()) not in met:
                met.add(node)
                if node.arguments & SIDES and rule_for(node) and not is_pooled(node):
                    waiting += node.inputs
                else:
                    yield node

    def _counts(self, cell: Cell) -> list[int]:
        """How many positions of each side meet every cell, wherever the block begins."""
        sides = zip((self.queries, self.keys), cell, strict=True)
        return [pl.cdiv(side.size - 1, step) + 1 if step else 1 for side, step in sides]

    def _turns(self, cell: Cell) -> int:
        return pl.cdiv(math.prod(self._counts(cell)), _TOGETHER * self.lanes)

    def _placed(self, cell: Cell, turn: Index) -> Iterator[OnTile]:
        """The function at each of this lane's positions in a turn. Spare lanes repeat some."""
        rows, columns = self._counts(cell)
        for i in range(min(_TOGETHER, pl.cdiv(rows * columns, self.lanes))):
            number = (turn * _TOGETHER + i) * self.lanes + self.lane
            index = divide(jnp.minimum(number, rows * columns - 1), columns)
            sides = zip((Q, KV), (self.queries, self.keys), index, cell, strict=True)
            places = {
                x: Part(jnp.minimum(side.first + n * min(step, side.size), side.last))
                for x, side, n, step in sides
            }
            yield self.scalars.given(places, ())

    def _pool(self, nodes: list[Node], cell: Cell) -> Iterator[Range]:
        def take(turn: Index, state: list[Any]) -> list[Any]:
            for placed in self._placed(cell, turn):
                values = (_as_int(placed.part(node).array) for node in nodes)
                state = [
                    (jnp.minimum(low, x), jnp.maximum(high, x), residues | 1 << (x & 31))
                    for (low, high, residues), x in zip(state, values, strict=True)
                ]
            return state

        neutral = [tuple(map(jnp.int32, (INT32.max, INT32.min, 0)))] * len(nodes)
        for node, found in zip(nodes, lax.fori_loop(0, self._turns(cell), take, neutral), strict=True):
            low, high, residues = map(ptx.over_lanes, ("min", "max", "or"), found)
            yield Range(low != 0, high != 0) if node.dtype == BOOL else Range(low, high, residues)

    def _settle(self, bound: Index, cell: Cell) -> Index:
        def look(state: tuple[Index, Index]) -> tuple[Index, Index]:
            turn, met = state
            for placed in self._placed(cell, turn):
                met |= jnp.where(placed.part(placed.function).array, SEEN, HIDDEN)
            return turn + 1, ptx.over_lanes("or", met)

        in_doubt = bound == SEEN | HIDDEN
        start = jnp.where(in_doubt, 0, self._turns(cell)), jnp.where(in_doubt, 0, bound)
        return lax.while_loop(lambda x: (x[0] < self._turns(cell)) & (x[1] != SEEN | HIDDEN), look, start)[1]


def _cell_of(node: Node, *inputs: Cell) -> Cell:
    if node.op == "div" and node.inputs[0] in (Q, KV) and (divisor := int(node.inputs[1].value or 0)) > 0:
        return inputs[0][0] * divisor, inputs[0][1] * divisor
    return math.gcd(*(x[0] for x in inputs)), math.gcd(*(x[1] for x in inputs))


def _by_rule(node: Node, *inputs: Range) -> Range:
    if node.op == "xor":  # Its rule compares the booleans.
        inputs = tuple(Range(_as_int(x.low), _as_int(x.high)) for x in inputs)
    return rule_for(node)(node, *inputs)


def _as_int(x: jax.Array) -> jax.Array:
    return jnp.where(x, 1, 0) if x.dtype == BOOL else x
