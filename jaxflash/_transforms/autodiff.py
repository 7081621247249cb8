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

from jaxflash._core.spec import REAL, Extras, Spec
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

    The peak or the lse's error may follow, whose cotangent is ignored.
    """
    return _attend(run, spec, *_mark(reverse_only_p, (q, k, v, extras)))


def attend_only(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras
) -> tuple[jax.Array, ...]:
    """The forward of a call that is paged or in fp8, and so has no derivative."""
    mark = quantized_p if q.dtype == jnp.float8_e4m3fn else constant_p
    return run_step("forward", spec, _mark(mark, (q, k, v, extras)))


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
    out, *rows = run("forward", spec, _mark(final_p, inputs))
    out = checkpoint_name(out, RESIDUAL_NAMES[0])
    lse, *more = (checkpoint_name(x, RESIDUAL_NAMES[1]) for x in rows)
    lse_error = more[0] if spec.gives_lse_error(inputs[3]) else None
    return (out, lse, *more), Residuals(inputs, out, lse, lse_error, learned)


def pull_back(
    spec: Spec, residuals: Residuals, cotangents: tuple[Any, ...], run: Run = run_step
) -> tuple[Any, ...]:
    """The gradients of q, k, v and the extras, from those of `(out, lse)`, either of which may be None."""
    (q, _, _, extras), out, lse, learned = residuals.inputs, residuals.out, residuals.lse, residuals.learned
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents[:2])
    if d_out is None:
        d_out = jnp.zeros_like(out)
    spec = dataclasses.replace(spec, learned=learned)
    dq, dk, dv, delta, d_slopes, d_bias, d_arrays = run(
        "backward", spec, _mark(final_p, (*residuals.inputs, out, lse, d_out, d_lse, residuals.lse_error))
    )

    def summed(parts: jax.Array, to_rows: Callable[[jax.Array], jax.Array], like: jax.Array) -> jax.Array:
        """Adds up the rows' parts of the gradient of what `to_rows` hands out. Empty rows may hold NaN."""
        _, transpose = jax.vjp(lambda x: jnp.where(lse == -jnp.inf, 0, to_rows(x)), like)
        return transpose(parts)[0]

    d_extras: dict[str, Any] = {"bias": d_bias}
    if d_arrays is not None:
        by_number = dict(zip(spec.learned_arrays, d_arrays, strict=True))
        d_extras["score_arrays"] = tuple(map(by_number.get, range(len(extras.score_arrays))))
    if "scale" in learned:  # The scores depend on `scale` and q only through their product.
        parts = (q.astype(dq.dtype) * dq).sum(-1)
        d_extras["scale"] = summed(parts, lambda x: x[..., None, None], extras.scale)
        dq = (dq * extras.scale[..., None, None, None]).astype(q.dtype)
    if "sinks" in learned:  # A sink is a key whose value is 0.
        lse_error = 0 if residuals.lse_error is None else residuals.lse_error
        parts = -jnp.exp(extras.sinks[..., None, :] - lse - lse_error) * delta
        d_extras["sinks"] = summed(parts, lambda x: x[..., None, :], extras.sinks)
    if "alibi_slopes" in learned:
        to_rows = functools.partial(_of_own_sequence, extras.cu_seqlens_q, lse.shape[-2])
        d_extras["alibi_slopes"] = summed(d_slopes, to_rows, extras.alibi_slopes)
    return dq, dk, dv, Extras(**d_extras)


def _of_own_sequence(offsets: jax.Array | None, rows: int, x: jax.Array) -> jax.Array:
    """From `[sequences, heads]` to what broadcasts to `[rows, heads]`."""
    if offsets is None or x.shape[-2] == 1:
        return x
    # Not a gather, whose transpose would add atomically.
    row = jnp.arange(rows)[:, None]
    member = (offsets[:-1] <= row) & (row < offsets[1:])
    return jnp.where(member[..., None], x, 0).sum(-2)


_attend.defvjp(_forward, lambda run, spec, saved, d: pull_back(spec, saved, d, run), symbolic_zeros=True)


def _identity(name: str) -> Primitive:
    """A primitive that lowers to nothing, and is there for its derivative's rule."""
    primitive = Primitive(name)
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda x: x)
    batching.primitive_batchers[primitive] = lambda xs, axes: (primitive.bind(*xs), *axes)
    mlir.register_lowering(primitive, lambda _, x: [x])
    return primitive


def _mark[T](primitive: Primitive, operands: T) -> T:
    return jax.tree.map(lambda x: primitive.bind(x) if jnp.issubdtype(x.dtype, jnp.floating) else x, operands)


def _refuse_forward_mode(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "jaxflash has no forward-mode derivative (jvp, jacfwd, linearize). Use reverse mode (grad, vjp, "
        f"jacrev), or {_WAY_ROUND}"
    )


def _refuse_second_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(f"jaxflash has no second derivative (hessian, grad of grad). Use {_WAY_ROUND}")


def _refuse_any_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "jaxflash.paged_attention has no derivative. Train with jaxflash.attention or "
        "jaxflash.varlen_attention, or put jax.lax.stop_gradient on its arguments."
    )


def _refuse_fp8_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "Attention in fp8 has no derivative. Train in bfloat16 or float16, or put jax.lax.stop_gradient on "
        "its arguments."
    )


_WAY_ROUND = (
    "jaxflash.reference, varlen_reference or selection_reference, which have every derivative but take "
    "memory quadratic in the sequence length."
)

# Marks a tangent on its way into the `custom_vjp`. Reverse mode transposes the mark away. Forward mode
# evaluates it, and so meets our error before JAX's own.
tangent_p = Primitive("jaxflash_tangent")
tangent_p.def_abstract_eval(lambda x: x)
ad.deflinear2(tangent_p, lambda cotangent, _: [cotangent])
tangent_p.def_impl(_refuse_forward_mode)
batching.primitive_batchers[tangent_p] = _refuse_forward_mode
mlir.register_lowering(tangent_p, _refuse_forward_mode)

reverse_only_p = _identity("jaxflash_reverse_only")
ad.primitive_jvps[reverse_only_p] = lambda xs, tangents: (xs[0], tangent_p.bind(*tangents))

# Marks the operands of the two rules, which only a second derivative differentiates.
final_p = _identity("jaxflash_final")
ad.primitive_jvps[final_p] = _refuse_second_derivative

# Marks the operands of a paged call.
constant_p = _identity("jaxflash_constant")
ad.primitive_jvps[constant_p] = _refuse_any_derivative

# Marks the operands of a call in fp8.
quantized_p = _identity("jaxflash_quantized")
ad.primitive_jvps[quantized_p] = _refuse_fp8_derivative
