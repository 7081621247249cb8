"""Reads the sharding that XLA proposes for a step on automatic axes."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.sharding import AbstractMesh, Mesh

import jaxflash._transforms.sharding.shards as shards
from jaxflash._base.private_jax import tiles_of
from jaxflash._transforms.sharding.shards import Layout, MeshAxes


def prime_meshes(mesh: Mesh | AbstractMesh, x: Any) -> tuple[Mesh, Mesh]:
    """The mesh with its axes cut into prime factors, since XLA may shard over a part of an axis.

    The second has only the factors of the axes that are not manual. Within a `shard_map`, XLA's shardings
    count those devices alone. No sharding depends on which device stands where.
    """
    devices = sorted(x.sharding.device_set, key=lambda device: device.id)
    sizes, is_manual = [], []
    for name, size in mesh.shape.items() if mesh.size == len(devices) else [(None, len(devices))]:
        while size > 1:
            sizes.append(next(prime for prime in range(2, size + 1) if size % prime == 0))
            is_manual.append(name in mesh.manual_axes)
            size //= sizes[-1]
    whole = Mesh(np.reshape(devices, sizes), tuple(f"part{i}" for i in range(len(sizes))))
    free = whole.devices[*(0 if manual else slice(None) for manual in is_manual), ...]
    return whole, Mesh(free, [x for x, manual in zip(whole.axis_names, is_manual, strict=True) if not manual])


def layout_of(mesh: Mesh, q: Any, k: Any, result: Any) -> Layout:
    """The mesh axes on each axis of q. One that q leaves whole follows the result, or else k."""
    layout: Layout = {}
    for x in (q, result, k):
        for axis, size, mesh_axes in zip(
            shards.batch_axes(q) + shards.Q_AXES, x.shape, _split_of(mesh, x), strict=True
        ):
            if shards.can_split(axis) and not layout.get(axis):
                free = tuple(name for name in mesh_axes if name not in sum(layout.values(), ()))
                layout[axis] = shards.dividing(mesh, free, size)
    heads, kv_heads = layout["heads"], _split_of(mesh, k)[-2]
    shared = k.shape[-2] < q.shape[-2] and heads[: len(kv_heads)] == kv_heads
    return layout | {"kv_heads": kv_heads if shared else heads}


def warn_of_gathers(mesh: Mesh, qkv: Sequence[Any]) -> None:
    for name, x in zip("qkv", qkv, strict=False):
        if (count := math.prod(mesh.shape[axis] for axis in _split_of(mesh, x)[-3])) > 1:
            warnings.warn(
                f"{name} is sharded {count} ways along its sequence, so jaxflash gathers it, and those "
                "devices repeat each other's work. Call ring_attention inside jax.shard_map, or first shard "
                "q, k and v over the batch or the heads alone, with jax.lax.with_sharding_constraint.",
                stacklevel=1,
            )
            return


def _split_of(mesh: Mesh, x: Any) -> list[MeshAxes]:
    """For each axis of an array, the mesh axes along which its shards move, farthest first."""
    tiles = tiles_of(x.sharding, x.ndim, mesh.size)
    moves = {name: tiles[math.prod(mesh.axis_sizes[i + 1 :])] for i, name in enumerate(mesh.axis_names)}
    return [
        tuple(sorted((name for name in moves if moves[name][axis]), key=lambda name: -moves[name][axis]))
        for axis in range(x.ndim)
    ]
