"""Varying axes: the mesh axes along which a value inside `shard_map` differs between devices."""

from typing import Any

import jax

from jaxflash._base.private_jax import tracks_variation


def varying(arrays: Any) -> frozenset[Any]:
    """The mesh axes over which any array of a pytree is known to vary."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(arrays)))


def shard_axes(operands: Any, told_apart_by: Any) -> tuple[Any, ...]:
    """The mesh axes along which devices hold different operands and equal `told_apart_by`.

    Without operands, or with `check_vma` off, all devices are taken to hold different ones.
    """
    mesh = jax.sharding.get_abstract_mesh()
    apart = varying(operands) if tracks_variation() and operands is not None else frozenset(mesh.manual_axes)
    return tuple(x for x in mesh.manual_axes if x in apart - varying(told_apart_by) and mesh.shape[x] > 1)


def vary_together[T](operands: T, *also: Any) -> T:
    """Inside `shard_map`, marks each operand as varying over every mesh axis that any of them does.

    The transpose of this cast is what sums the gradient of a replicated operand over the devices.
    The axes in `also` count too.
    """
    axes = varying(operands).union(also)
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(sorted(axes - varying(x), key=str)), to="varying"), operands
    )
