"""The derivatives of dense, packed, selection and ring calls, on every kernel set.

| Derivative | Runs on | Through |
|---|---|---|
| reverse mode | the backward kernels | the one `custom_vjp` |
| forward mode | the tangent kernels | a `custom_jvp` around that, whose tangent's transpose is its pullback |
| the same, unless `_has_tangent_kernel` | `blockwise.py` | the same |
| any further one | `blockwise.py` | `with_derivatives_of`, on the results of the kernels |
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters import ad

from jaxflash._base.promotion import standard_promotion
from jaxflash._base.varying_axes import vary_together
from jaxflash._core import softmax
from jaxflash._core.spec import REAL, Extras, Gradients, Saved, Spec, Tangents
from jaxflash._kernels import backends
from jaxflash._transforms import blockwise
from jaxflash._transforms.around_kernels import all_gradients
from jaxflash._transforms.derivative_rules import Arrays, Linear, in_some, with_derivatives_of
from jaxflash._transforms.primitive import Operands, Step
from jaxflash._transforms.sharding import shard_together
from jaxflash._transforms.vmap import run_step

type Inputs = tuple[jax.Array, jax.Array, jax.Array, Extras]  # q, k and v, as a forward step takes them.
type Run = Callable[[Step, Spec, Operands], tuple[jax.Array, ...]]  # `run_step`, or what a ring makes of it.

# For `jax.checkpoint_policies.save_only_these_names`. With both saved, remat runs no second forward.
RESIDUAL_NAMES = ("jaxflash_out", "jaxflash_lse")
_TANGENT_ROW_BYTES = 512  # The tangent kernels hold twice a forward's operands in shared memory.
_WAY_ROUND = "Use jaxflash.reference, which takes memory quadratic in the sequence length."


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residuals:
    inputs: Inputs
    out: jax.Array
    lse: jax.Array  # While JAX holds it, its bits as int32.
    lse_error: jax.Array | None
    learned: frozenset[str | int] = dataclasses.field(metadata={"static": True})  # As in `Spec`.

    def unpacked(self) -> "Residuals":
        return dataclasses.replace(self, lse=lax.bitcast_convert_type(self.lse, jnp.float32))


def attend(spec: Spec, inputs: Inputs, run: Run = run_step) -> tuple[jax.Array, ...]:
    """`(out, lse)`, both differentiable in q, k, v and the extras that are floats.

    The other `Spec.row_results` follow, and count as constants.
    """
    if backends.is_interpreted(spec):  # It keeps state, which JAX cannot lower in a `custom_jvp`.
        return _attend(run, spec, inputs)[0]
    return _in_both_modes(run, spec, inputs)


def attend_only(spec: Spec, inputs: Inputs) -> Arrays:
    """The forward of a call that is paged or in fp8, and so has no derivative."""
    results = run_step("forward", spec, lax.stop_gradient(inputs))
    return with_derivatives_of(_refuse_derivative, inputs, [*results])


def _refuse_derivative(inputs: Inputs) -> NoReturn:
    if inputs[0].dtype == jnp.float8_e4m3fn:
        cause = "Attention in fp8 has no derivative. Train in bfloat16 or float16"
    else:
        cause = (
            "jaxflash.paged_attention has no derivative. Train with jaxflash.attention or varlen_attention"
        )
    raise NotImplementedError(f"{cause}, or put jax.lax.stop_gradient on its arguments.")


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(run: Run, spec: Spec, inputs: Inputs) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """The results, and the lse's bits to keep: `jax_debug_infs` would take a kept -inf for a fault."""
    results = run("forward", spec, inputs)
    return (*results,), lax.bitcast_convert_type(results[1], jnp.int32)


def _forward(run: Run, spec: Spec, inputs: Any) -> tuple[Any, Residuals]:
    floats: dict[str | int, Any] = {name: getattr(inputs[3], name) for name in REAL}
    floats.update(enumerate(inputs[3].score_arrays or ()))
    learned = frozenset(name for name, x in floats.items() if x is not None and x.perturbed)
    inputs = custom_vjp_primal_tree_values(inputs)
    out, lse, *more = run("forward", spec, lax.stop_gradient(inputs))
    # A transformation further out, as in the gradient of a `jvp`'s primal, gets the kernels too.
    out, lse = with_derivatives_of(lambda x: [*attend(spec, x, run)[:2]], inputs, [out, lse])
    out, bits = checkpoint_name(out, RESIDUAL_NAMES[0]), lax.bitcast_convert_type(lse, jnp.int32)
    bits, lse, *more = (checkpoint_name(x, RESIDUAL_NAMES[1]) for x in (bits, lse, *more))
    lse_error = more[0] if spec.gives_lse_error(inputs[3]) else None
    return ((out, lse, *more), bits), Residuals(inputs, out, bits, lse_error, learned)


def _backward(run: Run, spec: Spec, residuals: Residuals, cotangents: tuple[Any, ...]) -> tuple[Any]:
    return (pull_back(spec, residuals.unpacked(), cotangents[0], run),)


_attend.defvjp(_forward, _backward, symbolic_zeros=True)


@standard_promotion()
def pull_back(
    spec: Spec, residuals: Residuals, cotangents: tuple[Any, ...], run: Run = run_step
) -> tuple[Any, ...]:
    """The gradients of q, k, v and the extras, from those of `(out, lse)`, either of which may be None."""
    (q, k, v, extras), out = residuals.inputs, residuals.out
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents[:2])
    saved = Saved(
        out, residuals.lse, jnp.zeros_like(out) if d_out is None else d_out, d_lse, residuals.lse_error
    )
    spec, operands = dataclasses.replace(spec, learned=residuals.learned), (q, k, v, extras, *saved)
    gradients, d_extras = all_gradients(
        jnp, spec, q, extras, saved, lambda x: Gradients(*run("backward", x, operands))
    )
    if gradients.d_arrays is not None:
        by_number = dict(zip(spec.learned_arrays, gradients.d_arrays, strict=True))
        d_extras["score_arrays"] = tuple(map(by_number.get, range(len(extras.score_arrays))))
    return *gradients[:3], Extras(**d_extras)


@standard_promotion()
def push_forward(spec: Spec, residuals: Residuals, tangents: Arrays) -> Arrays:
    """The tangents of `(out, lse)`, from those of q, k and v."""
    never_void = jnp.zeros((), jnp.float32)  # The kernels normalise anew, and fail only if P overflows.
    terms = softmax.backward_shift(residuals.lse, never_void, residuals.lse_error)
    given = Tangents._make((*tangents, *terms))
    return [*run_step("tangent", spec, vary_together(shard_together((*residuals.inputs, given))))]


def _has_tangent_kernel(spec: Spec, inputs: Inputs, moving: list[int]) -> bool:
    """Whether only q, k and v move, in a dense or packed call whose heads are not too wide."""
    fits = all(x.shape[-1] * x.dtype.itemsize <= _TANGENT_ROW_BYTES for x in inputs[:3])
    return fits and spec.block_size is None and all(i < 3 for i in moving)


_in_both_modes = jax.custom_jvp(
    lambda run, spec, inputs: _attend(run, spec, inputs)[0], nondiff_argnums=(0, 1)
)


@functools.partial(_in_both_modes.defjvp, symbolic_zeros=True)
def _jvp(run: Run, spec: Spec, primals: tuple[Inputs], tangents: Any) -> tuple[Any, Any]:
    (inputs,), tangents = primals, jax.tree.leaves(tangents)
    moving = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)]

    def results(inputs: Inputs) -> tuple[Any, Any]:
        (out, lse, *more), bits = _attend(run, spec, inputs)
        return [out, lse], (more, bits)

    (out, lse), pullback, (more, bits) = jax.vjp(*in_some(results, inputs, moving), has_aux=True)
    zeros = [ad.Zero(jax.typeof(x).to_ct_aval()) for x in (out, lse)]
    plain = functools.partial(_plain, spec, run)

    def plain_tangents(given: Any) -> Arrays:
        inputs, tangents = given
        function, values = in_some(plain, inputs, moving)
        return jax.jvp(function, (values,), (tangents,))[1]

    def push(fixed: Any, tangents: Arrays) -> Arrays:
        residuals, _ = fixed
        if run is not run_step or not _has_tangent_kernel(spec, residuals.inputs, moving):
            return plain_tangents((residuals.inputs, tangents))
        given = dict(zip(moving, tangents, strict=True))
        dots = [given.get(i, jnp.zeros_like(x)) for i, x in enumerate(residuals.inputs[:3])]
        changes = push_forward(spec, *lax.stop_gradient((residuals.unpacked(), dots)))
        return with_derivatives_of(plain_tangents, (residuals.inputs, tangents), changes)

    def through(pullback: Any, cotangents: list[Any]) -> Arrays:
        return pullback([zero if x is None else x for x, zero in zip(cotangents, zeros, strict=True)])[0]

    def plain_gradients(given: Any) -> Arrays:
        inputs, cotangents = given
        return through(jax.vjp(*in_some(plain, inputs, moving))[1], cotangents)

    def pull(fixed: Any, cotangents: list[Any]) -> Arrays:
        residuals, pullback = fixed
        gradients = through(*lax.stop_gradient((pullback, cotangents)))
        return with_derivatives_of(plain_gradients, (residuals.inputs, cotangents), gradients)

    lse_error = more[0] if spec.gives_lse_error(inputs[3]) else None
    residuals = Residuals(inputs, out, bits, lse_error, frozenset())
    changes = Linear(push, pull)(out, (residuals, pullback), [tangents[i] for i in moving])
    return (out, lse, *more), (*changes, *(SymbolicZero.from_primal_value(x) for x in more))


@standard_promotion()
def _plain(spec: Spec, run: Run, inputs: Inputs) -> Arrays:
    if run is not run_step:
        raise NotImplementedError(f"ring_attention has no forward-mode or second derivative. {_WAY_ROUND}")
    return [*blockwise.forward(spec, *inputs)]
