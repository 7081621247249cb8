"""The axes of a step's operands and results, the mesh axes that may split them, and one device's work."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxflash._base.promotion import standard_promotion
from jaxflash._core.spec import AXES, Extras, Gradients, Saved, Spec, Tangents, axes_of
from jaxflash._transforms.primitive import Operands, Step, dispatch, result_types

type MeshAxes = tuple[Any, ...]
type Layout = dict[str, MeshAxes]  # The mesh axes that split each batch axis, "heads" and "kv_heads".

Q_AXES, _KV, _ROWS = ("q", "heads", "dim"), ("kv", "kv_heads", "dim"), ("q", "heads")
_OWN_AXES = {"q": Q_AXES, "k": _KV, "v": _KV, **AXES, **axes_of(Saved), **axes_of(Tangents)}


def can_split(axis: str) -> bool:
    return axis in ("heads", "kv_heads") or axis.startswith("batch")


def batch_axes(q: Any) -> tuple[str, ...]:
    return tuple(f"batch{i}" for i in range(q.ndim - 3))


def operand_names(operands: Operands) -> list[str]:
    q, k, v, extras, *saved = operands
    rest = saved[0] if saved and isinstance(saved[0], Tangents) else saved
    names = "q", "k", "v", *Extras._fields, *getattr(rest, "_fields", Saved._fields)
    return [
        name for name, x in zip(names, (q, k, v, *extras, *rest), strict=False) for _ in jax.tree.leaves(x)
    ]


def operand_axes(operands: Operands) -> list[tuple[str, ...]]:
    return [batch_axes(operands[0]) + _OWN_AXES[name] for name in operand_names(operands)]


def result_axes(step: Step, spec: Spec, operands: Operands) -> list[tuple[str, ...]]:
    types = result_types(step, spec, operands)
    own = axes_of(Gradients).values() if step == "backward" else (Q_AXES, *[_ROWS] * (len(types) - 1))
    return [
        batch_axes(operands[0]) + axes for axes, t in zip(own, types, strict=True) for _ in jax.tree.leaves(t)
    ]


def split_of(spec: PartitionSpec) -> list[MeshAxes]:
    return [() if x is None else x if isinstance(x, tuple) else (x,) for x in spec.partitions]


def spec_of(split: Sequence[MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes or None for mesh_axes in split))


def count(mesh: Any, mesh_axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes)


def dividing(mesh: Any, mesh_axes: MeshAxes, size: int) -> MeshAxes:
    """The leading mesh axes that divide an axis. Over the others a broadcast axis or a KV head is shared."""
    while size % count(mesh, mesh_axes):
        mesh_axes = mesh_axes[:-1]
    return mesh_axes


def specs_of(
    step: Step, spec: Spec, tree: Any, mesh: Any, layout: Layout, leaves: Sequence[Any]
) -> tuple[list[PartitionSpec], list[PartitionSpec]]:
    """Those of a step's operands and of its results, under a layout."""
    operands = tree.unflatten(jax.core.ShapedArray(x.shape, x.dtype) for x in leaves)

    def placed(x: Any, axes: Sequence[str]) -> PartitionSpec:
        return spec_of([dividing(mesh, layout.get(a, ()), n) for a, n in zip(axes, x.shape, strict=True)])

    results = jax.tree.leaves(result_types(step, spec, operands))
    out_specs = [*map(placed, results, result_axes(step, spec, operands))]
    return [*map(placed, leaves, operand_axes(operands))], out_specs


@standard_promotion()
def on_shard(
    step: Step, spec: Spec, tree: Any, in_specs: Sequence[Any], out_specs: Sequence[Any], *leaves: jax.Array
) -> list[jax.Array]:
    """One device's part of a step. The gradient of an operand that several devices share is summed."""
    q, k, v, *rest = tree.unflatten(leaves)
    q_split, kv_split = map(split_of, in_specs[:2])
    sharing = tuple(name for name in q_split[-2] if name not in kv_split[-2])
    if (kv_heads := k.shape[-2]) == 1 or not sharing:
        results = jax.tree.leaves(dispatch(step, spec, (q, k, v, *rest)))
    elif spec.paging is not None:
        results = _over_shared_cache(spec, (q, k, v, *rest), sharing)
    else:
        own = _own_kv_heads(q.shape[-2], kv_heads, sharing)
        results = jax.tree.leaves(dispatch(step, spec, _with_kv_heads((q, k, v, *rest), own)))
        if step == "backward":  # Not a scatter, which would add atomically.
            place = (jnp.arange(kv_heads)[:, None] == own)[..., None]
            results[1:3] = (jnp.where(place, x[..., None, :, :], 0).sum(-2) for x in results[1:3])

    def summed(x: jax.Array, out_spec: PartitionSpec) -> jax.Array:
        kept = sum(split_of(out_spec), ())
        return jax.lax.psum(x, tuple(name for name in sum(q_split, ()) if name not in kept))

    return list(map(summed, results, out_specs))


def _own_kv_heads(heads: int, kv_heads: int, sharing: MeshAxes) -> jax.Array:
    """Which of the KV heads that the devices along `sharing` all hold serve this device's `heads`."""
    group = heads * jax.lax.axis_size(sharing) // kv_heads
    first = jax.lax.axis_index(sharing) * heads
    return (first + jnp.arange(0, heads, math.gcd(heads, group), dtype=jnp.int32)) // group


def _with_kv_heads(operands: Operands, own: jax.Array) -> Operands:
    """Keeps only the KV heads `own`, in every operand that has such an axis."""

    def picked(x: jax.Array, axes: tuple[str, ...]) -> jax.Array:
        if "kv_heads" not in axes or x.shape[axis := axes.index("kv_heads")] == 1:
            return x
        return x[(slice(None),) * axis + (own,)]

    leaves, tree = jax.tree.flatten(operands)
    return jax.tree.unflatten(tree, map(picked, leaves, operand_axes(operands)))


def _over_shared_cache(spec: Spec, operands: Operands, sharing: MeshAxes) -> list[jax.Array]:
    """Paged GQA. Picking this device's KV heads would copy the cache, so it repeats its queries instead."""
    q, k, v, extras = operands
    heads, devices = q.shape[-2], jax.lax.axis_size(sharing)
    by_head = {
        name: jnp.tile(x, devices)
        for name, x in extras._asdict().items()
        if x is not None and "heads" in AXES[name] and x.shape[-1] > 1
    }
    results = dispatch("forward", spec, (jnp.tile(q, (devices, 1)), k, v, extras._replace(**by_head)))
    first = jax.lax.axis_index(sharing) * heads
    return [jax.lax.dynamic_slice_in_dim(x, first, heads, q.ndim - 2) for x in results]
