"""Arrays within a traced function, each as the rule that gives its entry at an index.

So `table[head][q - kv]` comes down to one read, and no row of the table is ever made.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax import lax

from jaxflash._score_ir.graph import BOOL, FLOAT, INT, Node, apply, constant, convert

MOST_TERMS = 128  # Of a reduction, which is unrolled.
ZERO = constant(0)

type NodeIndex = Sequence[Node]  # Always within the shape.
type Entries = Callable[[NodeIndex], Node]


class Array(NamedTuple):
    shape: tuple[int, ...]
    at: Entries


class TooLongError(Exception):
    """A reduction has more than `MOST_TERMS` terms."""


def ravel(index: NodeIndex, shape: Sequence[int]) -> Node:
    flat = ZERO
    for i, size in zip(index, shape, strict=True):
        flat = flat if size == 1 else apply("add", apply("mul", flat, constant(size)), i)
    return flat


def _unravel(flat: Node, shape: Sequence[int]) -> NodeIndex:
    index = []
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        if flat.value is not None or size == 1:
            index.append(constant((flat.value or 0) // stride % size))
            continue
        i = flat if stride == 1 else apply("div", flat, constant(stride))
        index.append(i if math.prod(shape[:axis]) == 1 else apply("rem", i, constant(size)))
    return index


def _clamp(i: Node, most: int) -> Node:
    if i.dtype != INT:
        return convert(apply("min", i, constant(most, i.dtype)), INT)
    return apply("min", apply("max", i, ZERO), constant(most)) if most else ZERO


def _placed(index: NodeIndex, axes: Sequence[int], inserted: NodeIndex) -> NodeIndex:
    """`index` with more entries, which end up on `axes`."""
    kept, new = iter(index), dict(zip(axes, inserted, strict=True))
    return [new[axis] if axis in new else next(kept) for axis in range(len(index) + len(axes))]


def _every_index(shape: Sequence[int]) -> list[NodeIndex]:
    if math.prod(shape) > MOST_TERMS:
        raise TooLongError(math.prod(shape))
    return list(itertools.product(*([*map(constant, range(size))] for size in shape)))


def choose(which: Node, *cases: Node) -> Node:
    """`lax.select_n`."""
    if which.dtype == BOOL:
        return apply("select", which, cases[-1], cases[0])
    chosen = cases[0]
    for number, case in enumerate(cases[1:], 1):
        chosen = apply("select", apply("ge", which, constant(number, which.dtype)), case, chosen)
    return chosen


# Each rule takes the index of a result's entry, and then the primitive's operands and parameters.


def _broadcast_in_dim(index: NodeIndex, x: Array, *, broadcast_dimensions: Any, **_: Any) -> Node:
    return x.at(
        [ZERO if n == 1 else index[axis] for n, axis in zip(x.shape, broadcast_dimensions, strict=True)]
    )


def _reshape(index: NodeIndex, x: Array, *, new_sizes: Any, dimensions: Any, **_: Any) -> Node:
    order = dimensions or range(len(x.shape))
    return _transpose(
        _unravel(ravel(index, new_sizes), [x.shape[axis] for axis in order]), x, permutation=order
    )


def _transpose(index: NodeIndex, x: Array, *, permutation: Any) -> Node:
    return x.at(_placed((), permutation, index))


def _squeeze(index: NodeIndex, x: Array, *, dimensions: Any) -> Node:
    return x.at(_placed(index, dimensions, [ZERO] * len(dimensions)))


def _rev(index: NodeIndex, x: Array, *, dimensions: Any) -> Node:
    axes = enumerate(zip(x.shape, index, strict=True))
    return x.at([apply("sub", constant(n - 1), i) if axis in dimensions else i for axis, (n, i) in axes])


def _slice(index: NodeIndex, x: Array, *, start_indices: Any, strides: Any, **_: Any) -> Node:
    steps = zip(index, start_indices, strides or [1] * len(index), strict=True)
    return x.at([apply("add", apply("mul", i, constant(step)), constant(start)) for i, start, step in steps])


def _dynamic_slice(index: NodeIndex, x: Array, *starts: Array, slice_sizes: Any) -> Node:
    axes = zip(index, starts, x.shape, slice_sizes, strict=True)
    return x.at([apply("add", _clamp(start.at(()), size - taken), i) for i, start, size, taken in axes])


def _gather(
    index: NodeIndex,
    x: Array,
    starts: Array,
    *,
    dimension_numbers: Any,
    slice_sizes: Any,
    mode: Any,
    **more: Any,
) -> Node:
    how, inside = dimension_numbers, constant(True, BOOL)
    outer = [i for axis, i in enumerate(index) if axis not in how.offset_dims]
    dropped = sorted((*how.collapsed_slice_dims, *how.operand_batching_dims))
    place = list(_placed([index[axis] for axis in how.offset_dims], dropped, [ZERO] * len(dropped)))
    for axis, paired in zip(how.operand_batching_dims, how.start_indices_batching_dims, strict=True):
        place[axis] = outer[paired]
    for column, axis in enumerate(how.start_index_map):
        start = starts.at([*outer, constant(column)])
        first = _clamp(start, x.shape[axis] - slice_sizes[axis])
        place[axis] = apply("add", first, place[axis])
        inside = apply("and", inside, apply("eq", first, convert(start, INT)))
    found = x.at(place)
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return found
    return apply("select", inside, found, constant(more["fill_value"], found.dtype))


def _concatenate(index: NodeIndex, *parts: Array, dimension: int) -> Node:
    chosen, first = None, 0
    for x in (x for x in parts if x.shape[dimension]):
        within = apply("sub", index[dimension], constant(first))
        found = x.at([*index[:dimension], _clamp(within, x.shape[dimension] - 1), *index[dimension + 1 :]])
        chosen = found if chosen is None else apply("select", apply("ge", within, ZERO), found, chosen)
        first += x.shape[dimension]
    assert chosen is not None
    return chosen


def _stack(index: NodeIndex, *parts: Array, axis: int) -> Node:
    return choose(index[axis], *(x.at([*index[:axis], *index[axis + 1 :]]) for x in parts))


def _terms(index: NodeIndex, x: Array, axes: Sequence[int]) -> list[Node]:
    return [x.at(_placed(index, axes, inner)) for inner in _every_index([x.shape[axis] for axis in axes])]


def _reduce(op: str, index: NodeIndex, x: Array, *, axes: Any, **_: Any) -> Node:
    neutral = constant(op in ("and", "mul"), BOOL)
    return functools.reduce(functools.partial(apply, op), _terms(index, x, axes) or [neutral])


def _find_best(beats: str, index: NodeIndex, x: Array, *, axes: Any, **_: Any) -> Node:
    (best, *others), place = _terms(index, x, axes), ZERO
    for number, term in enumerate(others, 1):
        wins = apply(beats, term, best)
        best, place = apply("select", wins, term, best), apply("select", wins, constant(number), place)
    return place


def _dot_general(index: NodeIndex, x: Array, y: Array, *, dimension_numbers: Any, **_: Any) -> Node:
    (x_summed, y_summed), (x_shared, y_shared) = dimension_numbers
    shared, x_end = index[: len(x_shared)], len(x.shape) - len(x_summed)

    def product(inner: NodeIndex) -> Node:
        a = x.at(_placed(index[len(shared) : x_end], (*x_shared, *x_summed), (*shared, *inner)))
        b = y.at(_placed(index[x_end:], (*y_shared, *y_summed), (*shared, *inner)))
        return apply(
            "mul", *(convert(factor, FLOAT if FLOAT in (a.dtype, b.dtype) else INT) for factor in (a, b))
        )

    terms = [*map(product, _every_index([x.shape[axis] for axis in x_summed]))]
    return functools.reduce(functools.partial(apply, "add"), terms or [ZERO])


_REDUCTIONS = {"sum": "add", "prod": "mul", **{op: op for op in ("max", "min", "and", "or", "xor")}}
RULES: dict[str, Callable[..., Node]] = {
    "iota": lambda index, *, dimension, **_: index[dimension],
    "broadcast_in_dim": _broadcast_in_dim,
    "reshape": _reshape,
    "transpose": _transpose,
    "squeeze": _squeeze,
    "rev": _rev,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "concatenate": _concatenate,
    "stack": _stack,
    "argmax": functools.partial(_find_best, "gt"),
    "argmin": functools.partial(_find_best, "lt"),
    "dot_general": _dot_general,
    **{f"reduce_{name}": functools.partial(_reduce, op) for name, op in _REDUCTIONS.items()},
}


def _unstack(part: int, index: NodeIndex, x: Array, *, axis: int) -> Node:
    return x.at(_placed(index, [axis], [constant(part)]))


def _split(part: int, index: NodeIndex, x: Array, *, sizes: Any, axis: int) -> Node:
    return x.at([*index[:axis], apply("add", index[axis], constant(sum(sizes[:part]))), *index[axis + 1 :]])


# These have several results, and take the number of one first.
PLURAL_RULES: dict[str, Callable[..., Node]] = {"unstack": _unstack, "split": _split}
