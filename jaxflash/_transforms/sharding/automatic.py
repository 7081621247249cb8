"""Leaves the sharding to XLA, which asks `_partition` once it has settled on one.

The kernels are lowered only then, so the call's name stands for them in the key of JAX's compilation cache.
A program that cannot call back gets a sharding by rule: one that is exported, has no devices, or uses GSPMD.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import jaxpr_as_fun
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

import jaxflash._transforms.sharding.proposals as proposals
import jaxflash._transforms.sharding.shards as shards
from jaxflash._base.fingerprint import fingerprint, of_sources
from jaxflash._base.private_jax import rename_partitioning
from jaxflash._core.spec import Spec
from jaxflash._transforms.primitive import Step, devices_of, dispatch, step_primitive, without_mesh
from jaxflash._transforms.sharding.explicit import lower_in_shard_map, mesh_of
from jaxflash._transforms.sharding.shards import Layout


def partitioned(step: Step, spec: Spec, tree: Any, *leaves: jax.Array) -> list[jax.Array]:
    """Outside a `shard_map`, JAX tells a lowering its devices only if it sees a `call` that needs them."""
    mesh = mesh_of(tree.unflatten(leaves))
    call = None if mesh.manual_axes else jax.make_jaxpr(_with_callbacks(step, spec, tree, mesh))(*leaves)
    return automatic_p.bind(*leaves, step=step, spec=spec, tree=tree, call=call)


@functools.lru_cache(maxsize=256)
def _with_callbacks(step: Step, spec: Spec, tree: Any, mesh: AbstractMesh) -> Callable[..., Any]:
    """`static_argnums` would spare these closures, but trips `jax.checking_leaks`."""
    function = custom_partitioning(lambda *leaves: _whole(step, spec, tree, *leaves))
    rule = functools.partial(_propagation_rule, step, spec, tree)
    partition = functools.partial(_partition, step, spec, tree, mesh)
    function.def_partition(partition, sharding_rule=rule, decode_shardings=False)
    return function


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


def _partition(
    step: Step, spec: Spec, tree: Any, traced: AbstractMesh, mesh: Mesh, ins: Any, outs: Any
) -> tuple[Any, ...]:
    """Follows the sharding of the batch and the heads that XLA proposes, and replicates all else."""
    whole, free = proposals.prime_meshes(traced if traced.manual_axes else mesh, ins[0])
    proposals.warn_of_gathers(free, ins)
    layout = proposals.layout_of(free, ins[0], ins[1], outs[0])
    in_specs, out_specs = shards.specs_of(step, spec, tree, free, layout, ins)

    def local(*leaves: jax.Array) -> list[jax.Array]:
        with without_mesh(whole.abstract_mesh):
            return shards.on_shard(step, spec, tree, in_specs, out_specs, *leaves)

    place = functools.partial(NamedSharding, free)
    return whole, local, list(map(place, out_specs)), tuple(map(place, in_specs))


def _by_rule(mesh: AbstractMesh, q: Any) -> Layout:
    """Each automatic axis takes the batch, or else the heads. The last of several prefers the heads."""
    axes = shards.batch_axes(q) + shards.Q_AXES
    layout = dict(zip(axes, shards.split_of(q.sharding.spec), strict=True))
    for name in mesh.auto_axes:
        order = [*shards.batch_axes(q), "heads"]
        prefers_heads = name == mesh.axis_names[-1] and len(mesh.axis_names) > 1
        for axis in reversed(order) if prefers_heads else order:
            if q.shape[axes.index(axis)] % shards.count(mesh, (*layout[axis], name)) == 0:
                layout[axis] += (name,)
                break
    return {axis: x for axis, x in layout.items() if shards.can_split(axis)} | {"kv_heads": layout["heads"]}


def _lower(ctx: Any, *values: Any, step: Step, spec: Spec, tree: Any, call: Any) -> Any:
    module, mesh = ctx.module_context, mesh_of(tree.unflatten(ctx.avals_in))
    mesh = (getattr(module.axis_context, "abstract_mesh", None) or mesh) if mesh.empty else mesh
    devices, is_exported = devices_of(module.axis_context), module.lowering_parameters.for_export
    if mesh.size > 1 and (is_exported or not devices or not jax.config.jax_use_shardy_partitioner):
        specs = shards.specs_of(step, spec, tree, mesh, _by_rule(mesh, ctx.avals_in[0]), ctx.avals_in)
        return lower_in_shard_map(ctx, values, step, spec, tree, mesh, *specs)
    results = mlir.lower_fun(jaxpr_as_fun(call) if call else _with_callbacks(step, spec, tree, mesh))(
        ctx, *values
    )
    if len(devices) > 1:
        where = module.platforms, [(x.id, x.device_kind) for x in devices], [*mesh.shape.items()]
        name = fingerprint((of_sources(), step, spec, str(tree), str(where), str(mesh.manual_axes)))
        rename_partitioning(ctx, results[0], f"jaxflash_{name.hex()}")
    return results


automatic_p = step_primitive("jaxflash_automatic")
mlir.register_lowering(automatic_p, _lower)
