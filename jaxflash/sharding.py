"""Runs a step on each device's shard of the batch and the heads.

| The mesh's axes | Who cuts the shards |
|---|---|
| all manual | the caller's `shard_map` |
| explicit, or partly manual | a `shard_map` of ours, since the operands' types tell the sharding |
| automatic, or no mesh in sight | XLA, which asks `_partition` once it has settled the sharding |
"""

import functools
import itertools
import math
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from jaxflash import backends
from jaxflash.dispatch import (
    Operands,
    Step,
    dispatch,
    is_empty,
    result_types,
    run_eagerly,
    type_of,
    without_mesh,
)
from jaxflash.spec import AXES, Extras, Gradients, Spec

type MeshAxes = tuple[Any, ...]
type Layout = dict[str, MeshAxes]  # The mesh axes that split each batch axis, "heads" and "kv_heads".

sharded_p = Primitive("jaxflash_sharded")
sharded_p.multiple_results = True


def run_sharded(step: Step, spec: Spec, operands: Operands) -> tuple[jax.Array, ...]:
    """Runs a step on operands that have been through `shard_together`."""
    q, k, _, extras, *_ = operands
    mesh = _mesh_of(operands)
    if mesh.are_all_axes_manual or is_empty(q, k, extras) or backends.hopper_is_interpreted(spec):
        return dispatch(step, spec, operands)
    leaves, tree = jax.tree.flatten(operands)
    if mesh.manual_axes or mesh.are_all_axes_explicit:
        results = sharded_p.bind(*leaves, step=step, spec=spec, tree=tree)
    else:
        results = _partitioned(step, spec, tree, *leaves)
    return jax.tree.unflatten(jax.tree.structure(result_types(step, spec, operands)), results)


def shard_together(operands: Operands) -> Operands:
    """Shards each operand over every explicit axis that any of them is, which takes no communication.

    Raises:
        ValueError: if the operands disagree, or are split along more than the batch and the heads.
    """
    mesh = _mesh_of(operands)
    if not mesh.explicit_axes:
        return operands
    leaves, tree = jax.tree.flatten(operands)
    axes = _operand_axes(operands)
    splits = [_split_of(jax.typeof(x).sharding.spec) for x in leaves]
    names = ["block_indices" if name == "selected" else name for name in _operand_names(operands)]
    layout = _agree(mesh, names, axes, splits)

    def aligned(x: jax.Array, axes: Sequence[str], own: Sequence[MeshAxes]) -> jax.Array:
        split = [
            _dividing(mesh, layout[axis], size) if axis in layout else kept
            for axis, size, kept in zip(axes, x.shape, own, strict=True)
        ]
        return jax.sharding.reshard(x, NamedSharding(mesh, _spec_of(split)))

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.unflatten(tree, map(aligned, leaves, axes, splits))


def replicated(x: jax.Array) -> jax.Array:
    """Whole on each device, if its type says that it is sharded."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x


def _mesh_of(operands: Operands) -> AbstractMesh:
    current = jax.sharding.get_abstract_mesh()
    meshes = current, *(type_of(x).sharding.mesh for x in jax.tree.leaves(operands))
    return next((mesh for mesh in meshes if not mesh.empty), current)


def _split_of(spec: PartitionSpec) -> list[MeshAxes]:
    return [() if x is None else x if isinstance(x, tuple) else (x,) for x in spec.partitions]


def _spec_of(split: Sequence[MeshAxes]) -> PartitionSpec:
    return PartitionSpec(*(mesh_axes or None for mesh_axes in split))


def _shards(mesh: Any, mesh_axes: MeshAxes) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes)


def _dividing(mesh: Any, mesh_axes: MeshAxes, size: int) -> MeshAxes:
    """The leading mesh axes that divide an axis. Over the others a broadcast axis or a KV head is shared."""
    while size % _shards(mesh, mesh_axes):
        mesh_axes = mesh_axes[:-1]
    return mesh_axes


_Q, _KV, _ROWS = ("q", "heads", "dim"), ("kv", "kv_heads", "dim"), ("q", "heads")
_OWN_AXES = {"q": _Q, "k": _KV, "v": _KV, **AXES, "out": _Q, "lse": _ROWS, "d_out": _Q, "d_lse": _ROWS}
_GRADIENT_AXES = Gradients(_Q, _KV, _KV, _ROWS, _ROWS, AXES["bias"], AXES["score_arrays"])


def _can_split(axis: str) -> bool:
    return axis in ("heads", "kv_heads") or axis.startswith("batch")


def _batch_axes(q: Any) -> tuple[str, ...]:
    return tuple(f"batch{i}" for i in range(q.ndim - 3))


def _operand_names(operands: Operands) -> list[str]:
    q, k, v, extras, *saved = operands
    names = "q", "k", "v", *Extras._fields, "out", "lse", "d_out", "d_lse"
    return [
        name for name, x in zip(names, (q, k, v, *extras, *saved), strict=False) for _ in jax.tree.leaves(x)
    ]


def _operand_axes(operands: Operands) -> list[tuple[str, ...]]:
    return [_batch_axes(operands[0]) + _OWN_AXES[name] for name in _operand_names(operands)]


def _result_axes(step: Step, spec: Spec, operands: Operands) -> list[tuple[str, ...]]:
    types = result_types(step, spec, operands)
    own = (_Q, _ROWS, _ROWS)[: len(types)] if step == "forward" else _GRADIENT_AXES
    return [
        _batch_axes(operands[0]) + axes
        for axes, t in zip(own, types, strict=True)
        for _ in jax.tree.leaves(t)
    ]


def _agree(mesh: Any, names: list[str], axes: list[tuple[str, ...]], splits: list[list[MeshAxes]]) -> Layout:
    """The one layout that every operand is in, or can be sliced into."""
    claims, allowed = [], "the heads" if "page_table" in names else "the batch and the heads"
    for name, own, split in zip(names, axes, splits, strict=True):
        for axis, mesh_axes in zip(own, split, strict=True):
            if _can_split(axis):
                claims.append((name, axis, mesh_axes))
            elif _shards(mesh, mesh_axes) > 1:
                dense_sequence = name in ("q", "k", "v") and axis != "dim" and "cu_seqlens_q" not in names
                ring = ", or call ring_attention inside jax.shard_map" if dense_sequence else ""
                raise ValueError(
                    f"{name} is sharded along its {_plainly(axis)} axis, over the explicit mesh axes "
                    f"{mesh_axes}, but attention can be split only along {allowed}. "
                    f"Reshard it with jax.reshard{ring}."
                )
    claims.sort(key=lambda claim: len(claim[2]))
    for (name, axis, few), (other, other_axis, many) in itertools.combinations(claims, 2):
        same = axis.removeprefix("kv_") == other_axis.removeprefix("kv_")
        if many[: len(few)] != few if same else set(few) & set(many):
            raise ValueError(
                f"{name} has its {_plainly(axis)} sharded over {few}, and {other} its {_plainly(other_axis)} "
                f"over {many}. Shard them alike with jax.reshard, or replicate one."
            )
    layout = {axis: mesh_axes for _, axis, mesh_axes in claims}  # The longest comes last.
    return layout | {"heads": max(layout["heads"], layout["kv_heads"], key=len)}


def _plainly(axis: str) -> str:
    names = {"q": "sequence", "kv": "sequence", "dim": "head dim", "kv_heads": "heads"}
    return names.get(axis, axis.rstrip(string.digits))


def _on_shard(
    step: Step, spec: Spec, tree: Any, in_specs: Sequence[Any], out_specs: Sequence[Any], *leaves: jax.Array
) -> list[jax.Array]:
    """One device's part of a step. The gradient of an operand that several devices share is summed."""
    q, k, v, *rest = tree.unflatten(leaves)
    q_split, kv_split = map(_split_of, in_specs[:2])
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
        kept = sum(_split_of(out_spec), ())
        return jax.lax.psum(x, tuple(name for name in sum(q_split, ()) if name not in kept))

    return list(map(summed, results, out_specs))


def _with_kv_heads(operands: Operands, own: jax.Array) -> Operands:
    """Leaves these KV heads in every operand that has such an axis."""

    def picked(x: jax.Array, axes: tuple[str, ...]) -> jax.Array:
        if "kv_heads" not in axes or x.shape[axis := axes.index("kv_heads")] == 1:
            return x
        return x[(slice(None),) * axis + (own,)]

    leaves, tree = jax.tree.flatten(operands)
    return jax.tree.unflatten(tree, map(picked, leaves, _operand_axes(operands)))


def _over_shared_cache(spec: Spec, operands: Operands, sharing: MeshAxes) -> list[jax.Array]:
    """Picking this device's KV heads would copy the cache, so its queries stand in for the others' too."""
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


def _own_kv_heads(heads: int, kv_heads: int, sharing: MeshAxes) -> jax.Array:
    """Which of the KV heads that the devices along `sharing` all hold serve this device's `heads`."""
    group = heads * jax.lax.axis_size(sharing) // kv_heads
    first = jax.lax.axis_index(sharing) * heads
    return (first + jnp.arange(0, heads, math.gcd(heads, group), dtype=jnp.int32)) // group


@sharded_p.def_abstract_eval
def _abstract_eval(*types: Any, step: Step, spec: Spec, tree: Any) -> list[Any]:
    return jax.tree.leaves(result_types(step, spec, tree.unflatten(types)))


def _lower(ctx: Any, *values: Any, step: Step, spec: Spec, tree: Any) -> Any:
    """Applies `shard_map` only now, because under a sharded `vmap` tracing may not name the mapped axis."""
    mesh = _mesh_of(tree.unflatten(ctx.avals_in))
    in_specs, out_specs = ([x.sharding.spec for x in types] for types in (ctx.avals_in, ctx.avals_out))
    sharded = jax.shard_map(
        functools.partial(_on_shard, step, spec, tree, in_specs, out_specs),
        mesh=mesh,
        in_specs=tuple(in_specs),
        out_specs=out_specs,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(sharded)(ctx, *values)


sharded_p.def_impl(functools.partial(run_eagerly, sharded_p))
mlir.register_lowering(sharded_p, _lower)


def _whole(step: Step, spec: Spec, tree: Any, *leaves: jax.Array) -> list[jax.Array]:
    """What a program for one device is left with."""
    return jax.tree.leaves(dispatch(step, spec, tree.unflatten(leaves)))


def _propagation_rule(step: Step, spec: Spec, tree: Any, _: Any, ins: Any, outs: Any) -> tuple[str, Any]:
    """Tells Shardy which axes go together.

    Fewer KV heads than query heads stand apart, or a mesh that does not divide them would stop the
    queries' sharding from reaching the output.
    """
    operands = tree.unflatten(jax.core.ShapedArray(tuple(t.shape), np.float32) for t in ins)
    q, k = operands[:2]
    whole: list[str] = []

    def factor(axis: str, size: int) -> str:
        if size > 1 and _can_split(axis):
            return "heads" if axis == "kv_heads" and k.shape[-2] == q.shape[-2] else axis
        whole.append(f"whole{len(whole)}")
        return whole[-1]

    sides = (_operand_axes(operands), ins), (_result_axes(step, spec, operands), outs)
    rule = " -> ".join(
        ", ".join(" ".join(map(factor, axes, t.shape)) for axes, t in zip(*side, strict=True))
        for side in sides
    )
    return rule, {"need_replication_factors": tuple(whole)}


def _partition(step: Step, spec: Spec, tree: Any, mesh: Mesh, ins: Any, outs: Any) -> tuple[Any, ...]:
    """Follows the sharding of the batch and the heads that XLA proposes, and replicates all else."""
    operands = tree.unflatten(jax.core.ShapedArray(x.shape, x.dtype) for x in ins)
    in_axes, out_axes = _operand_axes(operands), _result_axes(step, spec, operands)
    mesh = _prime_mesh(mesh, ins[0])
    layout = _proposed(mesh, ins[0], ins[1], outs[0])

    def spec_of(x: Any, axes: Sequence[str]) -> PartitionSpec:
        return _spec_of([_dividing(mesh, layout.get(a, ()), n) for a, n in zip(axes, x.shape, strict=True)])

    in_specs, out_specs = list(map(spec_of, ins, in_axes)), list(map(spec_of, outs, out_axes))

    def on_shard(*leaves: jax.Array) -> list[jax.Array]:
        with without_mesh(mesh.abstract_mesh):
            return _on_shard(step, spec, tree, in_specs, out_specs, *leaves)

    place = functools.partial(NamedSharding, mesh)
    return mesh, on_shard, list(map(place, out_specs)), tuple(map(place, in_specs))


def _proposed(mesh: Mesh, q: Any, k: Any, result: Any) -> Layout:
    """The layout of q. An axis that q leaves whole follows the result, or else k."""
    layout: Layout = {}
    for x in (q, result, k):
        for axis, size, mesh_axes in zip(_batch_axes(q) + _Q, x.shape, _read_split(mesh, x), strict=True):
            if _can_split(axis) and not layout.get(axis):
                free = tuple(name for name in mesh_axes if name not in sum(layout.values(), ()))
                layout[axis] = _dividing(mesh, free, size)
    heads, kv_heads = layout["heads"], _read_split(mesh, k)[-2]
    shared = k.shape[-2] < q.shape[-2] and heads[: len(kv_heads)] == kv_heads
    return layout | {"kv_heads": kv_heads if shared else heads}


def _prime_mesh(mesh: Mesh, x: Any) -> Mesh:
    """The mesh with its axes cut into prime factors, since XLA may shard over a part of an axis."""
    devices = list(x.sharding.devices_indices_map((x.sharding.num_devices,) * x.ndim))
    sizes = []
    for size in mesh.axis_sizes if mesh.size == len(devices) else (len(devices),):
        while size > 1:
            sizes.append(next(prime for prime in range(2, size + 1) if size % prime == 0))
            size //= sizes[-1]
    return Mesh(np.reshape(devices, sizes), tuple(f"part{i}" for i in range(len(sizes))))


def _read_split(mesh: Mesh, x: Any) -> list[MeshAxes]:
    """For each axis of an array, the mesh axes along which its shards move, farthest first."""
    shards = x.sharding.devices_indices_map((mesh.size,) * x.ndim)  # Its own shape may not divide.
    unit_steps = np.eye(len(mesh.axis_names), dtype=int)
    moves = {
        name: [index.start or 0 for index in shards[mesh.devices[tuple(step)]]]
        for name, step in zip(mesh.axis_names, unit_steps, strict=True)
    }
    return [
        tuple(sorted((name for name in moves if moves[name][axis]), key=lambda name: -moves[name][axis]))
        for axis in range(x.ndim)
    ]


_partitioned = custom_partitioning(_whole, static_argnums=(0, 1, 2))
_partitioned.def_partition(_partition, sharding_rule=_propagation_rule, decode_shardings=False)
