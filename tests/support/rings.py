"""Runs a problem as a ring, on a mesh or with `vmap` standing in for one."""

import functools

import jax
import numpy as np
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxflash
from tests.support.accuracy import differentiate
from tests.support.meshes import cpu_mesh
from tests.support.problems import judge, split_arguments

SEQUENCE = P(None, "seq")


def mesh_of(mode=AxisType.Explicit, **sizes):
    return cpu_mesh(sizes, (mode,) * len(sizes))


def on_mesh(mesh, q_spec=SEQUENCE, kv_spec=None, **how):
    """`ring_attention` over "seq" as a function of whole arrays, which are already in the ring's order."""
    kv_spec = q_spec if kv_spec is None else kv_spec

    def attend(q, k, v, segment_ids=None, scale=None, **options):
        def local(q, k, v, segment_ids, traced):
            given = {"scale": scale, "segment_ids": segment_ids} | traced | options
            return jaxflash.ring_attention(q, k, v, axis_name="seq", **given)

        traced = {"scale": scale} if isinstance(scale, jax.Array) else {}
        specs = q_spec, kv_spec, kv_spec, P(*q_spec[:2]), P()
        sharded = jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=q_spec, **how)
        return sharded(q, k, v, segment_ids, traced)

    return attend


def on_one_device(devices):
    """The same with the shards side by side in a `vmap`, whose transfers are copies."""

    def attend(q, k, v, segment_ids=None, **options):
        def local(q, k, v, segment_ids):
            return jaxflash.ring_attention(q, k, v, axis_name="seq", segment_ids=segment_ids, **options)

        shards = jax.tree.map(lambda x: x.reshape(len(x), devices, -1, *x.shape[2:]), (q, k, v, segment_ids))
        results = jax.vmap(local, 1, 1, axis_name="seq")(*shards)
        return jax.tree.map(lambda x: x.reshape(len(x), -1, *x.shape[3:]), results)

    return attend


def reordered(function, devices, tree):
    """Applies `to_zigzag` or `from_zigzag` to all but scalars."""
    return jax.tree.map(lambda x: function(x, devices) if np.ndim(x) else x, tree)


def run(problem, attend, devices, zigzag, backend=None, place=lambda arguments: arguments):
    """The results of a problem in its own order, and the compiled forward and backward that gave them."""
    static, arguments = split_arguments(problem, backend)
    arguments = place(reordered(jaxflash.to_zigzag, devices, arguments) if zigzag else arguments)
    function = functools.partial(differentiate, attend, zigzag=zigzag, **dict(static))
    program = jax.jit(lambda arrays, traced: function(*arrays, **traced)).lower(*arguments).compile()
    results = jax.device_get(program(*arguments))
    return reordered(jaxflash.from_zigzag, devices, results) if zigzag else results, program


def check(problem, mesh, q_spec=SEQUENCE, kv_spec=None, *, zigzag=False, attend=None):
    """Runs a problem on a mesh, judges the results, and returns the compiled program."""
    kv_spec = q_spec if kv_spec is None else kv_spec

    def put(x, spec):
        return jax.tree.map(lambda x: jax.device_put(x, P(*spec[: x.ndim])), x)

    def place(arguments):
        arrays, traced = arguments
        return list(map(put, arrays, (q_spec, kv_spec, kv_spec, q_spec, q_spec))), put(traced, q_spec)

    with jax.set_mesh(mesh):
        attend = attend or on_mesh(mesh, q_spec, kv_spec)
        results, program = run(problem, attend, mesh.shape["seq"], zigzag, place=place)
    judge(problem, results)
    return program
