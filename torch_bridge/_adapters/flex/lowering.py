"""From a traced graph to the one that kernels inline, without JAX's arrays or any of its devices."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from jaxflash._score_ir.from_jaxpr import trace
from jaxflash._score_ir.graph import BOOL, FLOAT, INDICES, SCORE, Node, convert
from jaxflash._score_ir.tables import Table
from torch_bridge._adapters.flex.evaluation import evaluate
from torch_bridge._adapters.flex.graphs import Graph
from torch_bridge._runtime.arguments import jax_dtype

_MOST_VARIANTS = 16


def lowered(graph: Graph, is_score: bool, tensors: Sequence[torch.Tensor]) -> Node:
    """It reads the tensors by their numbers, and after those the size of each of their axes, in order."""
    variants = _variants(graph, is_score, *[(x.ndim, x.dtype) for x in tensors])
    sizes = [None] * len(tensors) + [n for x in tensors for n in x.shape]
    for fixed, node in variants:
        if all([sizes[place] == n for place, n in fixed.items()]):
            return node
    fixed, firsts = {}, itertools.accumulate((x.ndim for x in tensors), initial=len(tensors))
    tables = [
        Table(number, jax_dtype(x.dtype), tuple(x.shape), first, (None,) * x.ndim, fixed)
        for number, (x, first) in enumerate(zip(tensors, firsts, strict=False))
    ]
    name, arguments = ("score_mod", (SCORE, *INDICES)) if is_score else ("mask_mod", INDICES)
    node, _ = trace(name, functools.partial(evaluate, graph, tables), arguments, whole=True)
    if is_score and node.dtype == BOOL:
        raise TypeError("score_mod must return a number, but returned a boolean. To hide keys, use mask_mod.")
    node = convert(node, FLOAT) if is_score else node
    variants[:] = (fixed, node), *variants[:_MOST_VARIANTS]
    return node


@functools.lru_cache(maxsize=1024)
def _variants(*family: Any) -> list[tuple[dict[int, int], Node]]:
    """The graphs so far, each with the sizes that are compiled into it."""
    return []
