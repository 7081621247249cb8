"""The primitive that stands for the kernels until JAX lowers it, when the device is known.

While a function is traced nobody knows yet where it will run: its arrays may lie on the CPU of a
GPU machine, or it may be exported. Operands have any number of batch axes, the same for all, and
those of an `Extras` member may have size 1.
"""

import functools
import math
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax._src.config import _check_vma
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.sharding import AbstractMesh, PartitionSpec

from jaxflash import backends
from jaxflash.spec import Extras, Spec

type Step = Literal["forward", "backward"]
type Operands = tuple[Any, ...]  # (q, k, v, extras), and backward also (out, lse, d_out, d_lse).

kernels_p = Primitive("jaxflash")
kernels_p.multiple_results = True


def dispatch(step: Step, spec: Spec, operands: Operands) -> tuple[jax.Array, ...]:
    """Runs a step, giving `(out, lse)` or `(dq, dk, dv)`."""
    if backends.hopper_is_interpreted(spec):
        # The interpreter's callbacks are ordered effects, which JAX must see while it traces.
        return _launch(backends.current_target(), step, spec, operands)
    leaves, tree = jax.tree.flatten(operands)
    return tuple(kernels_p.bind(*leaves, step=step, spec=spec, tree=tree))


def flatten_batch(operands: Operands) -> Operands:
    """Leaves one batch axis. An operand that the whole batch shares keeps size 1 there."""
    batch = operands[0].shape[:-3]

    def flatten(x: jax.Array) -> jax.Array:
        own, rest = x.shape[: len(batch)], x.shape[len(batch) :]
        if math.prod(own) == 1:
            return x.reshape(1, *rest)
        return jnp.broadcast_to(x, batch + rest).reshape(math.prod(batch), *rest)

    return jax.tree.map(flatten, operands)


def _result_types(step: Step, spec: Spec, q: Any, k: Any, v: Any) -> list[Any]:
    """The results' abstract values, which are sharded and vary over a mesh as the operands do."""
    if step == "backward":
        return [q.update(dtype=jnp.dtype("float32")) if spec.raw_dq else q, k, v]
    rows = q.sharding.update(spec=PartitionSpec(*q.sharding.spec[:-1]))
    out = q.update(shape=(*q.shape[:-1], v.shape[-1]), dtype=spec.out_dtype, weak_type=False)
    return [out, out.update(shape=q.shape[:-1], dtype=jnp.dtype("float32"), sharding=rows)]


def _is_empty(q: jax.Array, k: jax.Array, extras: Extras) -> bool:
    return q.size == 0 or k.size == 0 or extras.sequences == 0


def _launch(target: backends.Target, step: Step, spec: Spec, operands: Operands) -> tuple[jax.Array, ...]:
    types = _result_types(step, spec, *map(jax.typeof, operands[:3]))
    q, k, v, extras, *saved = flatten_batch(operands)
    if _is_empty(q, k, extras):
        fills = (0, -jnp.inf) if step == "forward" else (0, 0, 0)
        return tuple(jnp.full(t.shape, fill, t.dtype) for t, fill in zip(types, fills, strict=True))

    backend, fallback = backends.choose(target, spec, q, k, v, extras)
    if fallback is not None:
        backends.warn_once(fallback)
    mode = {"interpret": target.platform == "cpu"} if backend == "portable" else {}
    results = getattr(backends.kernel_set(backend), step)(spec, q, k, v, extras, *saved, **mode)
    return tuple(x.reshape(t.shape) for x, t in zip(results, types, strict=True))


@kernels_p.def_abstract_eval
def _abstract_eval(q: Any, k: Any, v: Any, *_: Any, step: Step, spec: Spec, tree: Any) -> list[Any]:
    return _result_types(step, spec, q, k, v)


@kernels_p.def_impl
def _run_eagerly(*leaves: jax.Array, **params: Any) -> list[jax.Array]:
    """Reached only under `jax.disable_jit`. The kernels have to be compiled all the same."""
    with jax.disable_jit(False):
        return jax.jit(functools.partial(kernels_p.bind, **params))(*leaves)


def _refuse_derivative(*_: Any, **__: Any) -> Any:
    raise NotImplementedError("jaxflash has no second derivative. jaxflash.reference has all of them.")


ad.primitive_jvps[kernels_p] = _refuse_derivative


def _lower(platform: str, ctx: Any, *values: Any, step: Step, spec: Spec, tree: Any) -> Any:
    """Traces the kernels on plain shapes: they work on one shard, and know nothing of a mesh."""
    target = backends.current_target(platform)

    def launch(*leaves: jax.Array) -> tuple[jax.Array, ...]:
        return _launch(target, step, spec, tree.unflatten(leaves))

    device = jax.sharding.get_abstract_mesh().abstract_device
    with (
        jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)),
        _check_vma(False),  # Within `shard_map`, Pallas would ask over which mesh axes each result varies.
        jax.enable_x64(False),  # The kernels count in 32 bits, whatever the program around them does.
    ):
        plain = [jax.core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in]
        return mlir.lower_fun(launch)(ctx.replace(avals_in=plain), *values)


for _platform in ("cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(kernels_p, functools.partial(_lower, _platform), platform=_platform)
