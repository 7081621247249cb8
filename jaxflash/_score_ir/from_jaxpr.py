"""From a JAX function of scalars to a graph, and the arrays that the graph reads.

What does not depend on the function's arguments stays outside, as plain JAX. So it may use any operation,
runs once, and carries gradients on to whatever it was made from.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive
from jax.interpreters import batching, mlir

from jaxflash._base.varying_axes import vary_together
from jaxflash._score_ir import graph, indexing
from jaxflash._score_ir.graph import BOOL, FLOAT, INT, SCORE, UINT, Node, apply, constant, convert, make
from jaxflash._score_ir.indexing import MOST_TERMS, PLURAL_RULES, RULES, Array, Entries, NodeIndex
from jaxflash._score_ir.recursion import Recursion
from jaxflash._score_ir.rewrites import REWRITES

_CALLS = ("jit", "closed_call", "checkpoint", "remat", "custom_jvp_call", "custom_vjp_call")
_PLACEMENTS = ("pvary", "device_put", "reshard", "sharding_constraint")
_IDENTITIES = ("optimization_barrier", "name", "copy", *_PLACEMENTS)
_SCALAR = (*graph.OPERATIONS, *REWRITES, "select_n", "convert_element_type", "stop_gradient")
_STORED = ("bool", "int8", "uint8", "int16", "uint16", "bfloat16", "float16")  # As well as 32 bits.
_MOST_COMPILED_IN = 64  # Entries of a constant array.


class Extent(NamedTuple):
    """The array `name` has `size` entries along the axis that an index runs over."""

    name: str
    size: int


_within = Primitive("jaxflash_within")
_within.def_impl(lambda index, *, extent: index)
_within.def_abstract_eval(lambda index, *, extent: index)
mlir.register_lowering(_within, lambda _, index, *, extent: [index])
batching.primitive_batchers[_within] = lambda xs, axes, *, extent: (within(xs[0], extent), *axes)


def within(index: Any, extent: Extent) -> Any:
    """Marks an index as reaching `extent`, for a call to check. In a graph it becomes an alias."""
    return _within.bind(index, extent=extent)


@dataclasses.dataclass(frozen=True)
class _Value:
    """An array of the function.

    Attributes:
        outside: computes it in plain JAX, if it depends on no argument.
        compiled_in: whether it also depends on no array, and is small.
    """

    array: Array
    outside: Callable[[], Any] | None = None
    compiled_in: bool = False


def trace(
    name: str, function: Callable[..., Any], arguments: Sequence[Node], whole: bool = False
) -> tuple[Node, tuple[Any, ...]]:
    """The graph of a function that returns one scalar, and the arrays, in the shapes that they came in.

    If `whole`, nothing stays outside and there are no arrays: the function reads `tables.Table`s instead.

    Raises:
        NotImplementedError: for an operation that no kernel has. `name` stands for the function there.
    """
    tracer = _Tracer(name, differentiable=SCORE in arguments, whole=whole)
    # JAX remembers a function's trace by its identity, though what it closes over may have changed.
    results = tracer.call(lambda *xs: function(*xs), [_scalar(x) for x in arguments], arguments)
    if len(results) != 1 or math.prod(results[0].array.shape) != 1:
        shapes = " and ".join(str(x.array.shape) for x in results)
        raise TypeError(
            f"{name} must return one scalar, but returned {f'shape {shapes}' if results else None}."
        )
    shape, at = results[0].array
    return at([indexing.ZERO] * len(shape)), tuple(tracer.arrays)


def inline(function: Callable[..., Any], *operands: Node) -> Node:
    """The graph of a function of our own, which reads no array."""
    return trace("A derivative", function, operands)[0]


def _scalar(node: Node) -> _Value:
    return _Value(Array((), lambda _: node))


@dataclasses.dataclass(frozen=True)
class _Tracer:
    name: str
    differentiable: bool
    whole: bool
    arrays: list[Any] = dataclasses.field(default_factory=list)
    recursion: Recursion = dataclasses.field(default_factory=Recursion)

    def call(
        self, function: Callable[..., Any], operands: list[_Value], types: Sequence[Any]
    ) -> list[_Value]:
        types = [jax.ShapeDtypeStruct((), x.dtype) if isinstance(x, Node) else x for x in types]
        return self.jaxpr(jax.make_jaxpr(function)(*types), operands)

    def jaxpr(self, jaxpr: Any, operands: Sequence[_Value]) -> list[_Value]:
        given = (*map(self.closed_over, jaxpr.consts), *operands)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), given, strict=True))

        def value(x: Any) -> _Value:
            if not isinstance(x, Literal):
                return values[x]
            kind: Any = x.aval
            return self.closed_over(x.val) if kind.shape else self.literal(np.asarray(x.val, kind.dtype))

        for equation in jaxpr.eqns:
            results = self.equation(equation, [*map(value, equation.invars)])
            values.update(zip(equation.outvars, results, strict=True))
        return [*map(value, jaxpr.outvars)]

    def literal(self, x: np.ndarray) -> _Value:
        def at(_: NodeIndex) -> Node:
            dtype = self.widened(x.dtype)
            if dtype in (INT, UINT) and not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max:
                raise ValueError(f"{self.name} computes with integers of 32 bits, but uses {x}.")
            return constant(x, dtype)

        return _Value(Array((), at), lambda: x, compiled_in=True)

    def closed_over(self, x: Any) -> _Value:
        if not self.whole:
            return self.read_from(lambda: x, np.shape(x))
        if np.size(x) > MOST_TERMS:
            raise self.refusal(f"a list of {np.size(x)} numbers")
        entries = [self.literal(entry).array.at(()) for entry in np.asarray(x).flat]
        return _Value(self.array(x.shape, lambda at: indexing.choose(indexing.ravel(at, x.shape), *entries)))

    def read_from(self, outside: Callable[[], Any], shape: tuple[int, ...]) -> _Value:
        @functools.cache
        def stored() -> tuple[np.dtype, int]:
            x = outside()
            dtype = self.widened(x.dtype)
            if x.size >= 2**31:
                raise ValueError(
                    f"{self.name} reads an array of shape {shape}, but 2**31 - 1 entries are the most."
                )
            self.arrays.append(x if x.dtype.name in _STORED else _narrowed(x, dtype))
            return dtype, len(self.arrays) - 1

        return _Value(
            Array(shape, lambda index: make("read", (indexing.ravel(index, shape),), *stored())), outside
        )

    def equation(self, equation: Any, operands: list[_Value]) -> list[_Value]:
        op, types = equation.primitive.name, [x.aval for x in equation.outvars]
        independent = not self.whole and all(x.outside for x in operands)
        if op in _IDENTITIES:
            return operands
        if op == "jaxflash_within":
            mark = functools.partial(_marked, equation.params["extent"])
            return operands if independent else [_Value(self.each(mark, types[0].shape, operands))]
        if op == "jaxflash_node":
            members = equation.params | {"dtype": self.widened(types[0].dtype)}
            return [_Value(self.each(lambda *xs: make(inputs=xs, **members), types[0].shape, operands))]
        if op in _CALLS and not (independent and op.startswith("custom")):
            return self.called(equation, operands)
        if op == "cond" and not independent:
            which, *rest = operands
            branches = [self.jaxpr(branch, rest) for branch in equation.params["branches"]]
            return [
                _Value(self.each(indexing.choose, x.shape, [which, *cases]))
                for x, *cases in zip(types, *branches, strict=True)
            ]
        if not independent:
            return [_Value(self.result(equation, operands, i)) for i in range(len(types))]

        @self.recursion.remembered
        def outside() -> list[Any]:
            return _bind(equation, *vary_together([x.outside() for x in operands if x.outside]))

        results = [lambda i=i: outside()[i] for i in range(len(types))]
        small = all(x.compiled_in for x in operands) and all(x.size <= _MOST_COMPILED_IN for x in types)
        if small and op in (*_SCALAR, *RULES, *PLURAL_RULES):
            return [_Value(self.result(equation, operands, i), x, True) for i, x in enumerate(results)]
        return [self.read_from(x, kind.shape) for x, kind in zip(results, types, strict=True)]

    def called(self, equation: Any, operands: list[_Value]) -> list[_Value]:
        """A call's results. Under a custom rule, each takes its derivative from a linear stand-in."""
        params = equation.params
        results = self.jaxpr(params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"], operands)
        if not (self.differentiable and equation.primitive.name.startswith("custom")):
            return results
        types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
        linear_part = functools.partial(_linear_part, equation)
        stand_ins = dataclasses.replace(self, differentiable=False).call(linear_part, operands, types)

        def alias(x: Node, stand_in: Node) -> Node:
            return make("alias", (x,), x.dtype, stand_in) if x.dtype == FLOAT else x

        return [
            _Value(self.each(alias, pair[0].array.shape, pair))
            for pair in zip(results, stand_ins, strict=True)
        ]

    def result(self, equation: Any, operands: list[_Value], number: int) -> Array:
        op, params, kind = equation.primitive.name, equation.params, equation.outvars[number].aval
        arrays = [x.array for x in operands]

        def at(index: NodeIndex) -> Node:
            if op in _SCALAR:
                found = self.scalar(op, params, kind.dtype, *_entries(operands, index))
            elif op in RULES or op in PLURAL_RULES:
                rule = RULES.get(op) or functools.partial(PLURAL_RULES[op], number)
                try:
                    found = rule(index, *arrays, **params)
                except indexing.TooLongError as error:
                    raise self.refusal(f"{op} over {error} values (the most is {MOST_TERMS})") from None
            else:
                raise self.refusal(type(params["_prim"]).__name__ if "_prim" in params else op)
            found = convert(found, self.widened(kind.dtype))
            return _wrapped(found, kind.dtype) if op in _SCALAR or op.startswith(("reduce", "dot")) else found

        return self.array(kind.shape, at)

    def array(self, shape: tuple[int, ...], at: Entries) -> Array:
        once = self.recursion.remembered(at)
        return Array(shape, lambda index: once(tuple(index)))

    def each(
        self, function: Callable[..., Node], shape: tuple[int, ...], operands: Sequence[_Value]
    ) -> Array:
        """A function of scalars, entry by entry."""
        return self.array(shape, lambda index: function(*_entries(operands, index)))

    def scalar(self, op: str, params: dict[str, Any], dtype: np.dtype, *inputs: Node) -> Node:
        if op == "select_n":
            return indexing.choose(*inputs)
        if op == "convert_element_type":
            return inputs[0]
        if op == "stop_gradient":
            return make("alias", inputs, FLOAT) if inputs[0].dtype == FLOAT else inputs[0]
        if op in REWRITES:
            return _rewritten(op, tuple(params.items()), inputs)
        return apply(op, *(convert(x, self.widened(dtype)) if op in ("pow", "mul") else x for x in inputs))

    def widened(self, dtype: Any) -> np.dtype:
        """The dtype of 32 bits in which a graph computes."""
        if jnp.issubdtype(dtype, jnp.integer):
            return UINT if dtype in (np.uint32, np.uint64) else INT
        if not (dtype == BOOL or jnp.issubdtype(dtype, jnp.floating)):
            raise self.refusal(f"values of dtype {dtype}")
        return BOOL if dtype == BOOL else FLOAT

    def refusal(self, what: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self.name} uses {what}, which no kernel can lower. Compute that part beforehand into an "
            "array, and index the array in the function."
        )


@functools.lru_cache(maxsize=1024)
def _rewritten(op: str, params: tuple[Any, ...], inputs: tuple[Node, ...]) -> Node:
    return inline(functools.partial(REWRITES[op], **dict(params)), *inputs)


def _entries(operands: Sequence[_Value], index: NodeIndex) -> list[Node]:
    """Of operands that are scalars, or have each axis in full or of size 1."""
    return [
        at([indexing.ZERO if size == 1 else i for size, i in zip(shape, index, strict=False)])
        for shape, at in (x.array for x in operands)
    ]


def _marked(extent: Extent, index: Node) -> Node:
    """A call knows the range of an argument, but not that of an index which is computed from it."""
    return make("alias", (index,), INT, extent) if index.op == "argument" else index


def _wrapped(x: Node, dtype: np.dtype) -> Node:
    """Overflows as an integer of fewer than 32 bits would."""
    if x.dtype != INT or (limits := jnp.iinfo(dtype)).bits >= 32:
        return x
    shifted = apply("and", apply("sub", x, constant(limits.min)), constant(2**limits.bits - 1))
    return apply("add", shifted, constant(limits.min))


def _narrowed(x: Any, dtype: np.dtype) -> Any:
    if x.dtype.itemsize == 8 and dtype != FLOAT:
        x = x.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x if x.dtype == dtype else x.astype(dtype)


def _bind(equation: Any, *operands: Any) -> list[Any]:
    results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
    return results if equation.primitive.multiple_results else [results]


def _linear_part(equation: Any, *operands: Any) -> list[Any]:
    """The derivative of a call with a custom rule, taken at its operands and applied to them."""
    moving = [
        i
        for i, x in enumerate(operands)
        if i >= equation.params["num_consts"] and jnp.issubdtype(x.dtype, jnp.floating)
    ]
    fixed = lax.stop_gradient(operands)

    def call(*values: Any) -> list[Any]:
        results = _bind(equation, *(dict(enumerate(fixed)) | dict(zip(moving, values, strict=True))).values())
        return [x.astype(jnp.float32) for x in results]

    results, pull_back = jax.vjp(call, *(fixed[i] for i in moving))
    return jax.linear_transpose(pull_back, results)(tuple(operands[i] for i in moving))[0]
