"""The name of each axis of a step's operands and results, and the mesh axes that may split it."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from jaxflash._core.spec import AXES, Extras, Gradients, Saved, Spec, axes_of
from jaxflash._transforms.primitive import Operands, Step, result_types

type MeshAxes = tuple[Any, ...]
type Layout = dict[str, MeshAxes]  # The mesh axes that split each batch axis, "heads" and "kv_heads".

Q_AXES, _KV, _ROWS = ("q", "heads", "dim"), ("kv", "kv_heads", "dim"), ("q", "heads")
_OWN_AXES = {"q": Q_AXES, "k": _KV, "v": _KV, **AXES, **axes_of(Saved)}


def can_split(axis: str) -> bool:
    return axis in ("heads", "kv_heads") or axis.startswith("batch")


def batch_axes(q: Any) -> tuple[str, ...]:
    return tuple(f"batch{i}" for i in range(q.ndim - 3))


def operand_names(operands: Operands) -> list[str]:
    q, k, v, extras, *saved = operands
    names = "q", "k", "v", *Extras._fields, *Saved._fields
    return [
        name for name, x in zip(names, (q, k, v, *extras, *saved), strict=False) for _ in jax.tree.leaves(x)
    ]


def operand_axes(operands: Operands) -> list[tuple[str, ...]]:
    return [batch_axes(operands[0]) + _OWN_AXES[name] for name in operand_names(operands)]


def result_axes(step: Step, spec: Spec, operands: Operands) -> list[tuple[str, ...]]:
    types = result_types(step, spec, operands)
    own = (Q_AXES, _ROWS, _ROWS)[: len(types)] if step == "forward" else axes_of(Gradients).values()
    return [
        batch_axes(operands[0]) + axes for axes, t in zip(own, types, strict=True) for _ in jax.tree.leaves(t)
    ]


def split_of(spec: PartitionSpec) -> list[MeshAxes]:
    return [() if x is None else x if isinstance(x, tuple) else (x,) for x in spec.partitions]


def spec_of(split: Sequence[MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes or None for mesh_axes in split))


def shards(mesh: Any, mesh_axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes)


def dividing(mesh: Any, mesh_axes: MeshAxes, size: int) -> MeshAxes:
    """The leading mesh axes that divide an axis. Over the others a broadcast axis or a KV head is shared."""
    while size % shards(mesh, mesh_axes):
        mesh_axes = mesh_axes[:-1]
    return mesh_axes
