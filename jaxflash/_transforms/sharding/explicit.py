"""Shards by the operands' types, which tell how explicit mesh axes split them."""

import functools
import itertools
import string
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

import jaxflash._transforms.sharding.shards as shards
from jaxflash._core.spec import Spec
from jaxflash._transforms.primitive import Operands, Step, step_primitive, type_of
from jaxflash._transforms.sharding.shards import Layout, MeshAxes


def shard_together[T: Operands](operands: T) -> T:
    """Shards each operand over every explicit axis that any of them is, which takes no communication.

    Raises:
        ValueError: if the operands disagree, or are split along more than the batch and the heads.
    """
    mesh = mesh_of(operands)
    if not mesh.explicit_axes:
        return operands
    leaves, tree = jax.tree.flatten(operands)
    axes = shards.operand_axes(operands)
    splits = [shards.split_of(jax.typeof(x).sharding.spec) for x in leaves]
    names = ["block_indices" if name == "selected" else name for name in shards.operand_names(operands)]
    layout = _agree(mesh, names, axes, splits)

    def aligned(x: jax.Array, axes: Sequence[str], own: Sequence[MeshAxes]) -> jax.Array:
        split = [
            shards.dividing(mesh, layout[axis], size) if axis in layout else kept
            for axis, size, kept in zip(axes, x.shape, own, strict=True)
        ]
        return jax.sharding.reshard(x, NamedSharding(mesh, shards.spec_of(split)))

    with jax.sharding.use_abstract_mesh(mesh):
        return jax.tree.unflatten(tree, map(aligned, leaves, axes, splits))


def replicated(x: jax.Array) -> jax.Array:
    """Whole on each device, if its type says that it is sharded."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x


def mesh_of(operands: Operands) -> AbstractMesh:
    current = jax.sharding.get_abstract_mesh()
    meshes = current, *(type_of(x).sharding.mesh for x in jax.tree.leaves(operands))
    return next((mesh for mesh in meshes if not mesh.empty), current)


def _agree(mesh: Any, names: list[str], axes: list[tuple[str, ...]], splits: list[list[MeshAxes]]) -> Layout:
    """The one layout that every operand is in, or can be sliced into."""
    claims, allowed = [], "the heads" if "page_table" in names else "the batch and the heads"
    for name, own, split in zip(names, axes, splits, strict=True):
        for axis, mesh_axes in zip(own, split, strict=True):
            if shards.can_split(axis):
                claims.append((name, axis, mesh_axes))
            elif shards.count(mesh, mesh_axes) > 1:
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


def _lower(ctx: Any, *values: Any, step: Step, spec: Spec, tree: Any) -> Any:
    """Applies `shard_map` only now, because under a sharded `vmap` tracing may not name the mapped axis."""
    mesh = mesh_of(tree.unflatten(ctx.avals_in))
    in_specs, out_specs = ([x.sharding.spec for x in types] for types in (ctx.avals_in, ctx.avals_out))
    return lower_in_shard_map(ctx, values, step, spec, tree, mesh, in_specs, out_specs)


def lower_in_shard_map(
    ctx: Any,
    values: Any,
    step: Step,
    spec: Spec,
    tree: Any,
    mesh: AbstractMesh,
    in_specs: Any,
    out_specs: Any,
) -> Any:
    sharded = jax.shard_map(
        functools.partial(shards.on_shard, step, spec, tree, in_specs, out_specs),
        mesh=mesh,
        in_specs=tuple(in_specs),
        out_specs=out_specs,
        axis_names=set(mesh.axis_names) - set(mesh.manual_axes),
        check_vma=False,
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return mlir.lower_fun(sharded)(ctx, *values)


sharded_p = step_primitive("jaxflash_sharded")
mlir.register_lowering(sharded_p, _lower)
