"""A function of scalars, as its last node. Equal graphs are one object, so they hash and compare at once."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

BOOL, INT, UINT, FLOAT = map(np.dtype, ("bool", "int32", "uint32", "float32"))

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = "add sub mul div rem neg abs max min floor pow sqrt rsqrt cbrt nextafter erf_inv"
_BITS = "shift_left shift_right_logical shift_right_arithmetic population_count clz"
_EXPONENTIAL = "exp exp2 expm1 log log1p logistic sinh cosh tanh asinh acosh atanh"
_CIRCULAR = "sin cos tan asin acos atan atan2"
# What a node can do to operands of one dtype. Every kernel set runs all of it.
OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    **{op: getattr(lax, op) for op in f"{_ARITHMETIC} {_BITS} {_EXPONENTIAL} {_CIRCULAR}".split()},
    **{op: getattr(lax, op) for op in COMPARISONS},
    **{op: getattr(lax, f"bitwise_{op}") for op in ("and", "or", "xor", "not")},
    "fmod": lax.rem,  # Of floats.
    "log2": jax.numpy.log2,
    "select": lax.select,
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One of the `OPERATIONS`, or one of these:

    | `op` | Value | `detail` |
    |---|---|---|
    | argument | one of the function's | its name |
    | constant | | its bytes |
    | convert | its input, in `dtype` | |
    | read | an entry of a flat array, at its input, which is always in range | the array's number |
    | size | an integer of the launch, which lies among the arrays | its number there |
    | alias | its input | the node whose derivative it has, if any, or an index's `Extent` |
    """

    op: str
    inputs: tuple["Node", ...]
    dtype: np.dtype
    detail: Any
    arguments: frozenset[str]  # The function's arguments on which it depends.

    @property
    def value(self) -> Any:
        """A constant's value, or else None."""
        return np.frombuffer(self.detail, self.dtype)[0] if self.op == "constant" else None

    def nodes(self) -> list["Node"]:
        """This node, and all that it or its derivative depends on."""
        found, waiting = {}, [self]
        while waiting:
            if (node := waiting.pop()) not in found:
                found[node] = None
                waiting += (x for x in (*node.inputs, node.detail) if isinstance(x, Node))
        return list(found)

    def __reduce__(self) -> tuple[Any, ...]:
        """Flat, since a graph may be deeper than the stack, and the same in every process."""
        numbers: dict[Node, int] = {}
        records, waiting = [], [self]
        while waiting:
            node = waiting[-1]
            sources = [x for x in (*node.inputs, node.detail) if isinstance(x, Node)]
            if missing := [x for x in sources if x not in numbers]:
                waiting += missing
            elif waiting.pop() not in numbers:
                numbers[node], details = len(numbers), () if isinstance(node.detail, Node) else (node.detail,)
                records.append((node.op, tuple(numbers[x] for x in sources), node.dtype.name, details))
        return _rebuilt, (records,)

    def __repr__(self) -> str:
        return f"<function of {', '.join(sorted(self.arguments)) or 'nothing'}>"


_made: weakref.WeakValueDictionary[Any, Node] = weakref.WeakValueDictionary()


def make(op: str, inputs: tuple[Node, ...], dtype: np.dtype, detail: Any = None) -> Node:
    arguments = frozenset([detail] if op == "argument" else ()).union(*(x.arguments for x in inputs))
    return _made.setdefault((op, inputs, dtype, detail), Node(op, inputs, dtype, detail, arguments))


def _rebuilt(records: list[tuple[Any, ...]]) -> Node:
    """A record names its inputs by number, and then its `detail` if that is a node."""
    nodes: list[Node] = []
    for op, sources, dtype, details in records:
        *inputs, detail = [nodes[number] for number in sources] + list(details)
        nodes.append(make(op, tuple(inputs), np.dtype(dtype), detail))
    return nodes[-1]


SCORE = make("argument", (), FLOAT, "score")
BATCH, HEAD, Q, KV = INDICES = tuple(make("argument", (), INT, name) for name in ("batch", "head", "q", "kv"))


def constant(value: Any, dtype: np.dtype = INT) -> Node:
    with np.errstate(over="ignore", invalid="ignore"):
        return make("constant", (), dtype, np.asarray(value).astype(dtype).tobytes())


def convert(x: Node, dtype: np.dtype) -> Node:
    if x.dtype == dtype:
        return x
    if dtype == BOOL:
        return apply("ne", x, constant(0, x.dtype))
    if x.dtype == BOOL:
        return apply("select", x, constant(1, dtype), constant(0, dtype))
    return make("convert", (x,), dtype) if x.value is None or x.dtype == FLOAT else constant(x.value, dtype)


_FOLDS: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
}
_NEUTRAL = {"add": 0, "mul": 1, "or": 0}


def apply(op: str, *inputs: Node) -> Node:
    """An operation's node, unless constants settle it. Most of those stand for static indices."""
    first, last, dtype = inputs[0], inputs[-1], BOOL if op in COMPARISONS else inputs[-1].dtype
    if op == "rem" and dtype == FLOAT:
        op = "fmod"
    elif op == "select":
        if first.value is not None:
            return inputs[1] if first.value else last
        if dtype == BOOL:
            return apply("or", apply("and", first, inputs[1]), apply("and", apply("not", first), last))
    elif op in _FOLDS and all(x.value is not None for x in inputs):
        with np.errstate(all="ignore"):
            return constant(_FOLDS[op](*(x.value for x in inputs)), dtype)
    elif last.dtype == BOOL and op not in ("and", "or", "xor", "not"):
        return convert(apply(op, *(convert(x, INT) for x in inputs)), BOOL)
    neutral = True if (op, dtype) == ("and", BOOL) else _NEUTRAL.get(op)
    if neutral is not None and neutral in (first.value, last.value):
        return last if first.value == neutral else first
    return make(op, inputs, dtype)


def run(node: Node, *inputs: Any) -> Any:
    """A node other than an argument, a size or a read, on JAX arrays of one shape."""
    if node.op == "constant":
        return node.value
    if node.op == "convert":
        return lax.convert_element_type(inputs[0], node.dtype)
    return inputs[0] if node.op == "alias" else OPERATIONS[node.op](*inputs)


def evaluate[T](node: Node, known: dict[Node, T], compute: Callable[..., T]) -> T:
    """Runs `compute(node, *inputs)` for each node that is needed and not yet `known`, and adds it there."""
    waiting = [node]
    while waiting:
        if (last := waiting[-1]) in known:
            waiting.pop()
        elif missing := [x for x in last.inputs if x not in known]:
            waiting += reversed(missing)
        else:
            known[last] = compute(last, *(known[x] for x in last.inputs))
    return known[node]
