"""The primitive that stands for the kernels until JAX lowers it, when the device is known.

While a function is traced nobody knows yet where it will run: its arrays may lie on the CPU of a
GPU machine, or it may be exported. Operands have any number of batch axes, the same for all, and
those of an `Extras` member or a paged cache may have size 1.
"""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jaxflash._base.broadcast import Broadcast
from jaxflash._base.private_jax import without_check_vma
from jaxflash._base.promotion import standard_promotion
from jaxflash._core.options import traits
from jaxflash._core.spec import CLOSED_OVER, TABLES, Array, Extras, Gradients, Saved, Spec
from jaxflash._kernels import backends, devices
from jaxflash._transforms.around_kernels import lse_without_keys, without_sinks_in_padding

type Step = Literal["forward", "backward", "tangent"]
# (q, k, v, extras), and in a backward also the members of `Saved`, or in a tangent step one `Tangents`.
type Operands = tuple[Array, Array, Array, Extras, *tuple[Array, ...]]


def dispatch(step: Step, spec: Spec, operands: Operands) -> tuple[jax.Array, ...]:
    """Gives the output and the `Spec.row_results`, or `Gradients`, or the tangents of `(out, lse)`."""
    if backends.is_interpreted(spec):
        # The interpreter's callbacks are ordered effects, which JAX must see while it traces.
        return _launch(devices.current_target(), step, spec, operands)
    leaves, tree = jax.tree.flatten(operands)
    results = jax.tree.structure(result_types(step, spec, operands))
    return jax.tree.unflatten(results, kernels_p.bind(*leaves, step=step, spec=spec, tree=tree))


def flatten_batch(operands: Operands) -> Operands:
    """Merges the batch axes into one. An operand that the whole batch shares keeps size 1 there."""
    q, k, v, extras, *saved = operands
    batch = q.shape[:-3]

    def flatten(x: jax.Array) -> jax.Array:
        own, rest = x.shape[: len(batch)], x.shape[len(batch) :]
        if math.prod(own) == 1:
            return x.reshape(1, *rest)
        return jnp.broadcast_to(x, batch + rest).reshape(math.prod(batch), *rest)

    def table(x: jax.Array) -> Broadcast:
        own = x.shape[: len(batch)]
        return Broadcast(x.reshape(math.prod(own), *x.shape[len(batch) :]), batch, own)

    tables = {name: jax.tree.map(table, getattr(extras, name)) for name in TABLES + CLOSED_OVER}
    extras = jax.tree.map(flatten, extras._replace(**dict.fromkeys(tables)))._replace(**tables)
    flat: Any = *map(flatten, (q, k, v)), extras, *jax.tree.map(flatten, saved)
    return flat


def result_types(step: Step, spec: Spec, operands: Operands) -> tuple[Any, ...]:
    """The results' abstract values, which are sharded and vary over a mesh as the operands do."""
    q, k, v, extras = jax.tree.map(type_of, operands[:4])
    wide, rows = q.update(dtype=jnp.dtype("float32"), weak_type=False), type_of_rows(q)
    if step != "backward":
        out = wide.update(shape=(*q.shape[:-1], spec.v_dim(v)), dtype=spec.out_dtype)
        return out, *[rows] * (spec.row_results(extras) if step == "forward" else 1)
    asked = traits(spec, extras)
    delta, d_slopes = (rows if x else None for x in (asked.wants_delta, asked.wants_row_gradient))
    d_bias = extras.bias if asked.wants_d_bias else None
    arrays = tuple(extras.score_arrays[number] for number in spec.learned_arrays)
    return Gradients(wide if spec.raw_dq else q, k, v, delta, d_slopes, d_bias, arrays or None)


def type_of_rows(x: Any) -> Any:
    """That of the lse, from that of q or the output."""
    sharding = x.sharding.update(spec=PartitionSpec(*x.sharding.spec[:-1]))
    return x.update(shape=x.shape[:-1], dtype=jnp.dtype("float32"), weak_type=False, sharding=sharding)


def type_of(x: Any) -> Any:
    return x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x)


def is_empty(q: Array, k: Array, extras: Extras) -> bool:
    """Whether there is no score to compute. It reads only shapes, so it serves any kind of array."""
    no_pages = extras.page_table is not None and 0 in extras.page_table.shape
    return 0 in q.shape[:-1] or 0 in k.shape[:-1] or extras.sequences == 0 or no_pages


@standard_promotion()
def _launch(target: devices.Target, step: Step, spec: Spec, operands: Operands) -> tuple[jax.Array, ...]:
    results = _run_kernels(target, step, spec, operands)
    if step != "forward":
        return results
    return results[0], without_sinks_in_padding(jnp, results[1], operands[3]), *results[2:]


def _run_kernels(target: devices.Target, step: Step, spec: Spec, operands: Operands) -> tuple[jax.Array, ...]:
    types = result_types(step, spec, operands)
    q, k, v, extras, *saved = flatten_batch(operands)
    if is_empty(q, k, extras):
        results = jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype), types)
        if step == "tangent":
            return results
        if step == "backward":
            d_lse = Saved._make(operands[4:]).d_lse
            return results if results.delta is None or d_lse is None else results._replace(delta=-d_lse)
        lse = lse_without_keys(jnp, q, extras).reshape(types[1].shape)
        out, _, *more = results
        return (out, lse, *more[:-1], more[-1] - jnp.inf) if spec.with_max else (out, lse, *more)

    backend = backends.announced(backends.choose_for_xla(target, spec, q, k, v, extras), q)
    if backend != "portable":
        devices.claim_mosaic(target)
    mode = {"interpret": target.platform == "cpu"} if backend == "portable" else {}
    results = getattr(backends.kernel_set(backend), step)(spec, q, k, v, extras, *saved, **mode)
    return jax.tree.map(lambda t, x: x.reshape(t.shape), types, results)


def step_primitive(name: str) -> Primitive:
    """A primitive that is bound to the leaves of a step's operands, with `step`, `spec` and their `tree`."""

    def abstract_eval(*types: Any, step: Step, spec: Spec, tree: Any, **_: Any) -> list[Any]:
        return jax.tree.leaves(result_types(step, spec, tree.unflatten(types)))

    def run_eagerly(*leaves: jax.Array, **params: Any) -> list[jax.Array]:
        """Reached only under `jax.disable_jit`. The kernels have to be compiled all the same."""
        with jax.disable_jit(False):
            return jax.jit(functools.partial(primitive.bind, **params))(*leaves)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(abstract_eval)
    primitive.def_impl(run_eagerly)
    return primitive


def without_mesh(mesh: AbstractMesh) -> contextlib.AbstractContextManager[Any]:
    """A context that keeps nothing of a mesh but the kind of its devices."""
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=mesh.abstract_device))


def devices_of(axis_context: Any) -> Sequence[Any]:
    """The devices on which the program that is being lowered will run. An abstract mesh names none."""
    if isinstance(mesh := getattr(axis_context, "mesh", None), Mesh):
        return [*mesh.devices.flat]
    return getattr(axis_context, "device_assignment", None) or ()


def _lower(platform: str, ctx: Any, *values: Any, step: Step, spec: Spec, tree: Any) -> Any:
    """Traces the kernels on plain shapes: they work on one shard, and know nothing of a mesh."""

    def launch(*leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(_launch(target, step, spec, tree.unflatten(leaves)))

    with (
        devices.as_default(next(iter(devices_of(ctx.module_context.axis_context)), None)),
        without_mesh(jax.sharding.get_abstract_mesh()),
        without_check_vma(),  # Within `shard_map`, Pallas would ask over which mesh axes each result varies.
        jax.enable_x64(False),  # The kernels count in 32 bits, whatever the program around them does.
        jax.check_tracer_leaks(False),  # It takes what Mosaic keeps of a kernel's trace for a leak.
    ):
        plain = [jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
        target = devices.current_target(platform)
        # A program that is exported for a GPU of unknown compute capability is to run on any.
        is_unknown = platform == "cuda" and not (
            target.capability or target.is_hopper or spec.backend == "hopper"
        )
        with devices.lowering_for(devices.SMALLEST_CHIP) if is_unknown else contextlib.nullcontext():
            return mlir.lower_fun(launch)(ctx.replace(avals_in=plain), *values)


kernels_p = step_primitive("jaxflash")
for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(kernels_p, functools.partial(_lower, _platform), platform=_platform)
