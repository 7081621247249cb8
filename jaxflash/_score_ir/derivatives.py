"""The derivatives of a score function, in the score and in each entry that it reads from an array."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxflash._score_ir.from_jaxpr import inline
from jaxflash._score_ir.graph import FLOAT, Node, constant, run
from jaxflash._score_ir.recursion import Recursion

ZERO, ONE = (constant(x, FLOAT) for x in (0, 1))


@functools.lru_cache(maxsize=1024)
def derivative(function: Node, variable: Node) -> Node:
    """By JAX's own rules, in forward mode, where a NaN in the branch that a `where` drops does no harm."""

    @Recursion().remembered
    def tangent(node: Node) -> Node:
        if node is variable:
            return ONE
        if node.op == "alias" and node.dtype == FLOAT:
            return ZERO if node.detail is None else tangent(node.detail)
        if node.dtype != FLOAT or not (
            moving := [i for i, x in enumerate(node.inputs) if tangent(x) is not ZERO]
        ):
            return ZERO
        return inline(_pushed(node, moving), *node.inputs, *(tangent(node.inputs[i]) for i in moving))

    return tangent(function)


def _pushed(node: Node, moving: list[int]) -> Callable[..., Any]:
    """A function from a node's inputs, and the tangents of those that move, to its own tangent."""

    def push(*operands: Any) -> Any:
        inputs, tangents = dict(enumerate(operands[: len(node.inputs)])), operands[len(node.inputs) :]

        def moved(*values: Any) -> Any:
            return run(node, *(inputs | dict(zip(moving, values, strict=True))).values())

        return jax.jvp(moved, tuple(inputs[i] for i in moving), tangents)[1]

    return push


def reads_of(function: Node, arrays: tuple[int, ...]) -> list[Node]:
    """Where the function reads those arrays, and its derivative in what it finds is not always 0."""
    reads = (x for x in function.nodes() if x.op == "read" and x.detail in arrays)
    return [x for x in reads if derivative(function, x) is not ZERO]
