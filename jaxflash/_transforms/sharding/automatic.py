"""Leaves the sharding to XLA, which asks `_partition` once it has settled on one."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxflash._transforms.sharding.shards as shards
from jaxflash._core.spec import Spec
from jaxflash._transforms.primitive import Step, dispatch, without_mesh
from jaxflash._transforms.sharding.shards import Layout, MeshAxes


def _whole(step: Step, spec: Spec, tree: Any, *leaves: jax.Array) -> list[jax.Array]:
    """The step on whole operands, which is what a program for one device runs."""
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
        if size > 1 and shards.can_split(axis):
            return "heads" if axis == "kv_heads" and k.shape[-2] == q.shape[-2] else axis
        whole.append(f"whole{len(whole)}")
        return whole[-1]

    sides = (shards.operand_axes(operands), ins), (shards.result_axes(step, spec, operands), outs)
    rule = " -> ".join(
        ", ".join(" ".join(map(factor, axes, t.shape)) for axes, t in zip(*side, strict=True))
        for side in sides
    )
    return rule, {"need_replication_factors": tuple(whole)}


def _partition(step: Step, spec: Spec, tree: Any, mesh: Mesh, ins: Any, outs: Any) -> tuple[Any, ...]:
    """Follows the sharding of the batch and the heads that XLA proposes, and replicates all else."""
    operands = tree.unflatten(jax.core.ShapedArray(x.shape, x.dtype) for x in ins)
    in_axes, out_axes = shards.operand_axes(operands), shards.result_axes(step, spec, operands)
    mesh = _prime_mesh(mesh, ins[0])
    layout = _proposed(mesh, ins[0], ins[1], outs[0])

    def placed(x: Any, axes: Sequence[str]) -> PartitionSpec:
        return shards.spec_of(
            [shards.dividing(mesh, layout.get(a, ()), n) for a, n in zip(axes, x.shape, strict=True)]
        )

    in_specs, out_specs = list(map(placed, ins, in_axes)), list(map(placed, outs, out_axes))

    def local(*leaves: jax.Array) -> list[jax.Array]:
        with without_mesh(mesh.abstract_mesh):
            return shards.on_shard(step, spec, tree, in_specs, out_specs, *leaves)

    place = functools.partial(NamedSharding, mesh)
    return mesh, local, list(map(place, out_specs)), tuple(map(place, in_specs))


def _proposed(mesh: Mesh, q: Any, k: Any, result: Any) -> Layout:
    """The mesh axes on each axis of q. One that q leaves whole follows the result, or else k."""
    layout: Layout = {}
    for x in (q, result, k):
        for axis, size, mesh_axes in zip(
            shards.batch_axes(q) + shards.Q_AXES, x.shape, _read_split(mesh, x), strict=True
        ):
            if shards.can_split(axis) and not layout.get(axis):
                free = tuple(name for name in mesh_axes if name not in sum(layout.values(), ()))
                layout[axis] = shards.dividing(mesh, free, size)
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
    slices = x.sharding.devices_indices_map((mesh.size,) * x.ndim)  # Its own shape may not divide.
    unit_steps = np.eye(len(mesh.axis_names), dtype=int)
    moves = {
        name: [index.start or 0 for index in slices[mesh.devices[tuple(step)]]]
        for name, step in zip(mesh.axis_names, unit_steps, strict=True)
    }
    return [
        tuple(sorted((name for name in moves if moves[name][axis]), key=lambda name: -moves[name][axis]))
        for axis in range(x.ndim)
    ]


partitioned = custom_partitioning(_whole, static_argnums=(0, 1, 2))
partitioned.def_partition(_partition, sharding_rule=_propagation_rule, decode_shardings=False)
