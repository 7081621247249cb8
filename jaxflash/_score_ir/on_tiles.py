"""A graph on a kernel's tile of scores. Each node is a scalar, a vector or a tile, whichever is enough."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxflash._base.broadcast import Broadcast
from jaxflash._base.indices import Index
from jaxflash._score_ir.graph import BOOL, Node, evaluate, run

type Axes = tuple[int, ...]  # Those of the tile along which a value varies.
TILE = (0, 1)


class Part(NamedTuple):
    """A node's value on a tile: a scalar, a vector or the whole tile, by the `axes` along which it varies."""

    array: Any
    axes: Axes = ()

    def over(self, axes: Axes, shape: Sequence[int]) -> jax.Array:
        """Repeated along more of a tile's axes."""
        if axes == self.axes and isinstance(self.array, jax.Array):
            return self.array
        return lax.broadcast_in_dim(self.array, [shape[a] for a in axes], [axes.index(a) for a in self.axes])


class Tools(NamedTuple):
    """What differs between the kernel sets.

    Attributes:
        read: `(ref, row, index, axes)` gives `ref[row, index]`, for an index that has those axes.
        run: `(axes, node, *inputs)` does what `graph.run` does.
        alias: `(function, node, input)` gives an alias's value.
        lay_out: gives a tile that was made from one scalar the layout that any other has.
    """

    read: Callable[[Any, Index, Any, Axes], jax.Array] = lambda ref, row, index, _: ref[row, index]
    run: Callable[..., jax.Array] = lambda _, *operands: run(*operands)
    alias: Callable[["OnTile", Node, Part], Part] = lambda _, __, x: x
    lay_out: Callable[[jax.Array], jax.Array] = lambda x: x


@dataclasses.dataclass(frozen=True)
class OnTile:
    """One function's nodes, for one entry of the batch. `known` has the arguments, and grows."""

    function: Node
    tools: Tools
    arrays: Sequence[Broadcast]
    batch: Index
    known: dict[Node, Part]
    shape: tuple[int, ...] = (0, 0)

    def given(self, more: Mapping[Node, Part], shape: tuple[int, ...]) -> "OnTile":
        """A copy that knows more. What it works out stays with it, so it may be used in a branch."""
        return dataclasses.replace(self, known={**self.known, **more}, shape=shape)

    def part(self, node: Node) -> Part:
        return evaluate(node, self.known, self._compute)

    def tile(self, node: Node | None = None) -> jax.Array:
        """By default the function's result."""
        part = self.part(node or self.function)
        tile = part.over(TILE, self.shape)
        return tile if part.axes or node else self.tools.lay_out(tile)

    def _compute(self, node: Node, *inputs: Part) -> Part:
        if node.op in ("constant", "alias"):
            return self.tools.alias(self, node, *inputs) if inputs else Part(node.value)
        if node.op == "size":
            return Part(self.arrays[node.detail])
        axes = tuple(sorted({axis for x in inputs for axis in x.axes}))
        operands = [x.over(axes, self.shape) for x in inputs]
        if node.op != "read":
            return Part(self.tools.run(axes, node, *operands), axes)
        operand = self.arrays[node.detail]
        found = self.tools.read(operand.data, operand.entry(self.batch), operands[0], axes)
        value = found != 0 if node.dtype == BOOL and found.dtype != BOOL else found.astype(node.dtype)
        return Part(value, axes)
