"""What the kernels of the backward have in common."""

from typing import Any, NamedTuple

import jax


class Operands[T](NamedTuple):
    """What they multiply."""

    q: T
    k: T
    v: T
    d_out: T


class RowTerms[T](NamedTuple):
    """What the dQ kernel works out for each query and leaves for the others, `[batch, heads, rows]`."""

    shift: T
    minus_delta: T
    origin: T | None = None

    def load(self: "RowTerms[Any]", *index: Any) -> "RowTerms[jax.Array]":
        return jax.tree.map(lambda term: term.load(*index), self)
