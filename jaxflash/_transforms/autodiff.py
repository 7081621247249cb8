"""The one `custom_vjp`, which serves dense, packed and ring calls on every kernel set, and its limits."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxflash._core.spec import REAL, Extras, Gradients, Saved, Spec
from jaxflash._transforms.around_kernels import all_gradients
from jaxflash._transforms.primitive import Operands, Step
from jaxflash._transforms.vmap import run_step

type Run = Callable[[Step, Spec, Operands], tuple[jax.Array, ...]]  # `run_step`, or what a ring makes of it.

# For `jax.checkpoint_policies.save_only_these_names`. With both saved, remat runs no second forward.
RESIDUAL_NAMES = ("jaxflash_out", "jaxflash_lse")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residuals:
    inputs: tuple[jax.Array, jax.Array, jax.Array, Extras]
    out: jax.Array
    lse: jax.Array
    lse_error: jax.Array | None
    learned: frozenset[str | int] = dataclasses.field(metadata={"static": True})  # As in `Spec`.


def attend(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, run: Run = run_step
) -> tuple[jax.Array, ...]:
    """`(out, lse)`, both differentiable once, in reverse mode, in q, k, v and the extras that are floats.

    Each row's max or the lse's error may follow, whose cotangent is ignored.
    """
    return _attend(run, spec, *_guarded((q, k, v, extras), None))


def attend_only(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras
) -> tuple[jax.Array, ...]:
    """The forward of a call that is paged or in fp8, and so has no derivative."""
    refusal = "fp8" if q.dtype == jnp.float8_e4m3fn else "paged"
    return run_step("forward", spec, _guarded((q, k, v, extras), refusal))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(
    run: Run, spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras
) -> tuple[jax.Array, ...]:
    return run("forward", spec, (q, k, v, extras))


def _forward(run: Run, spec: Spec, q: Any, k: Any, v: Any, extras: Extras) -> tuple[Any, Residuals]:
    floats: dict[str | int, Any] = {name: getattr(extras, name) for name in REAL}
    floats.update(enumerate(extras.score_arrays or ()))
    learned = frozenset(name for name, x in floats.items() if x is not None and x.perturbed)
    inputs = custom_vjp_primal_tree_values((q, k, v, extras))
    out, *rows = run("forward", spec, _guarded(inputs, "second"))
    out = checkpoint_name(out, RESIDUAL_NAMES[0])
    lse, *more = (checkpoint_name(x, RESIDUAL_NAMES[1]) for x in rows)
    lse_error = more[0] if spec.gives_lse_error(inputs[3]) else None
    return (out, lse, *more), Residuals(inputs, out, lse, lse_error, learned)


def pull_back(
    spec: Spec, residuals: Residuals, cotangents: tuple[Any, ...], run: Run = run_step
) -> tuple[Any, ...]:
    """The gradients of q, k, v and the extras, from those of `(out, lse)`, either of which may be None."""
    (q, k, v, extras), out = residuals.inputs, residuals.out
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents[:2])
    saved = Saved(
        out, residuals.lse, jnp.zeros_like(out) if d_out is None else d_out, d_lse, residuals.lse_error
    )
    spec, operands = (
        dataclasses.replace(spec, learned=residuals.learned),
        _guarded((q, k, v, extras, *saved), "second"),
    )
    gradients, d_extras = all_gradients(
        jnp, spec, q, extras, saved, lambda x: Gradients(*run("backward", x, operands))
    )
    if gradients.d_arrays is not None:
        by_number = dict(zip(spec.learned_arrays, gradients.d_arrays, strict=True))
        d_extras["score_arrays"] = tuple(map(by_number.get, range(len(extras.score_arrays))))
    return *gradients[:3], Extras(**d_extras)


_attend.defvjp(_forward, lambda run, spec, saved, d: pull_back(spec, saved, d, run), symbolic_zeros=True)


def _guarded[T](operands: T, refusal: str | None) -> T:
    """The same operands, whose derivative raises one of the `_REFUSALS`. None refuses only forward mode."""
    return jax.tree.map(
        lambda x: guard_p.bind(x, refusal=refusal) if jnp.issubdtype(x.dtype, jnp.floating) else x, operands
    )


def _guard_jvp(primals: Any, tangents: Any, *, refusal: str | None) -> tuple[Any, Any]:
    if refusal is not None:
        raise NotImplementedError(_REFUSALS[refusal])
    return primals[0], tangent_p.bind(*tangents)


def _refuse_forward_mode(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "jaxflash has no forward-mode derivative (jvp, jacfwd, linearize). Use reverse mode (grad, vjp, "
        f"jacrev), or {_WAY_ROUND}"
    )


_WAY_ROUND = (
    "jaxflash.reference, varlen_reference or selection_reference, which have every derivative but take "
    "memory quadratic in the sequence length."
)
_REFUSALS = {
    "second": f"jaxflash has no second derivative (hessian, grad of grad). Use {_WAY_ROUND}",
    "paged": "jaxflash.paged_attention has no derivative. Train with jaxflash.attention or "
    "jaxflash.varlen_attention, or put jax.lax.stop_gradient on its arguments.",
    "fp8": "Attention in fp8 has no derivative. Train in bfloat16 or float16, or put "
    "jax.lax.stop_gradient on its arguments.",
}

# The identity. It lowers to nothing, and is there for its derivative's rule.
guard_p = Primitive("jaxflash_guard")
guard_p.def_impl(lambda x, refusal: x)
guard_p.def_abstract_eval(lambda x, refusal: x)
batching.primitive_batchers[guard_p] = lambda xs, axes, **params: (guard_p.bind(*xs, **params), *axes)
mlir.register_lowering(guard_p, lambda _, x, refusal: [x])
ad.primitive_jvps[guard_p] = _guard_jvp

# Marks a tangent on its way into the `custom_vjp`. Reverse mode transposes the mark away. Forward mode
# evaluates it, and so meets our error before JAX's own.
tangent_p = Primitive("jaxflash_tangent")
tangent_p.def_abstract_eval(lambda x: x)
ad.deflinear2(tangent_p, lambda cotangent, _: [cotangent])
tangent_p.def_impl(_refuse_forward_mode)
batching.primitive_batchers[tangent_p] = _refuse_forward_mode
mlir.register_lowering(tangent_p, _refuse_forward_mode)
