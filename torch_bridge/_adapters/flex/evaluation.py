"""Runs a graph on JAX arrays, in the dtypes that PyTorch would use, but for those of 64 bits."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from jaxflash._base.promotion import standard_promotion
from jaxflash._score_ir.tables import Table
from torch_bridge._adapters.flex import graphs
from torch_bridge._adapters.flex.aten_to_jax import CHOICES, COMPARISONS, OPERATIONS, PROMOTING, REDUCTIONS
from torch_bridge._adapters.flex.graphs import CLOSED_OVER, Graph, Node
from torch_bridge._runtime.arguments import INT32, jax_dtype

_NARROWED = {torch.int64: torch.int32, torch.float64: torch.float32}


@standard_promotion()
def evaluate(graph: Graph, closed_over: Sequence[jax.Array | Table], *arguments: Any) -> jax.Array:
    """The function's one value."""
    values = list(arguments)
    for node in graph.nodes:
        operation = closed_over.__getitem__ if node.name == CLOSED_OVER else functools.partial(_run, node)
        result = graphs.apply(operation, node.args, node.kwargs, values)
        is_unread = isinstance(result, Table) and result.ndim
        values.append(result if is_unread else jnp.asarray(_read(result)).astype(_dtype(node.dtype)))
    return jnp.reshape(_read(graphs.thaw(graph.result, values)), ())


def _read(x: Any) -> Any:
    """With an array for each `Table`."""
    return x.entries() if isinstance(x, Table) else tuple(map(_read, x)) if isinstance(x, tuple) else x


def _run(node: Node, *args: Any, **kwargs: Any) -> Any:
    def promote(x: Any) -> Any:
        return _promoted(x, _dtype(node.operand_dtype), rounded=node.name in COMPARISONS)

    args = (args[0], *_read(args[1:])) if node.name in ("index", "select") else _read(args)
    kwargs = {name: _read(x) for name, x in kwargs.items()}
    if node.name in PROMOTING or node.name in COMPARISONS:
        args = tuple(map(promote, args))
    elif node.name in REDUCTIONS:
        args = promote(args[0]), *args[1:]
    elif node.name in CHOICES:
        condition = 0 if node.name == "where" else 1
        args = tuple(x if at == condition else promote(x) for at, x in enumerate(args))
    return OPERATIONS[node.name](*args, **kwargs)


def _promoted(x: Any, dtype: np.dtype, rounded: bool) -> Any:
    """In the 32 bits in which PyTorch computes for `dtype`. A constant skips `dtype` unless `rounded`."""
    is_float = jnp.issubdtype(dtype, jnp.floating)
    wide = np.dtype(np.float32 if is_float else bool if dtype.kind == "b" else np.int32)
    if isinstance(x, jax.Array):
        return x.astype(dtype).astype(wide)
    if x is None:
        return None
    if wide == np.int32 and not INT32.min <= x <= INT32.max:
        raise ValueError(f"Mask and score functions compute with integers of 32 bits, but one uses {x}.")
    with np.errstate(over="ignore"):
        return np.asarray(x).astype(dtype if rounded and is_float else wide).astype(wide)[()]


def _dtype(dtype: torch.dtype) -> np.dtype:
    return jax_dtype(_NARROWED.get(dtype, dtype))
