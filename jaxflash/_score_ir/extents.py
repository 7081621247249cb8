"""Lets a function say how far the array reaches that one of its arguments indexes, for a call to check."""

from typing import Any, NamedTuple

from jax.extend.core import Primitive
from jax.interpreters import batching, mlir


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
    """The index itself. In a graph, an argument becomes an alias whose `detail` is the extent."""
    return _within.bind(index, extent=extent)
