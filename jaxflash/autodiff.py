"""The one `custom_vjp`, which serves dense and packed calls on every kernel set."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxflash.batching import run_step
from jaxflash.spec import Extras, Spec

# For `jax.checkpoint_policies.save_only_these_names`. With both saved, remat runs no second forward.
RESIDUAL_NAMES = ("jaxflash_out", "jaxflash_lse")


class Residuals(NamedTuple):
    inputs: tuple[jax.Array, jax.Array, jax.Array, Extras]
    out: jax.Array
    lse: jax.Array
    learned_scale: jax.Array | None  # `Extras.scale`, if its gradient is wanted.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> tuple[jax.Array, ...]:
    """`(out, lse)`, both differentiable in q, k, v and `extras.scale`."""
    return run_step("forward", spec, (q, k, v, extras))


def _forward(spec: Spec, q: Any, k: Any, v: Any, extras: Extras) -> tuple[Any, Residuals]:
    learned_scale = extras.scale.value if extras.scale is not None and extras.scale.perturbed else None
    inputs = custom_vjp_primal_tree_values((q, k, v, extras))
    out, lse = map(checkpoint_name, run_step("forward", spec, inputs), RESIDUAL_NAMES)
    return (out, lse), Residuals(inputs, out, lse, learned_scale)


def pull_back(spec: Spec, residuals: Residuals, cotangents: tuple[Any, Any]) -> tuple[Any, ...]:
    """The gradients of q, k, v and the extras, from those of `(out, lse)`, either of which may be None."""
    inputs, out, lse, scale = residuals
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    if d_out is None:
        d_out = jnp.zeros_like(out)
    spec = dataclasses.replace(spec, raw_dq=scale is not None)
    dq, dk, dv = run_step("backward", spec, (*inputs, out, lse, d_out, d_lse))
    if scale is None:
        return dq, dk, dv, None

    # The scores are linear in both `scale` and q. A padded row may hold NaN in q.
    q = inputs[0]
    d_scale = jnp.where(lse == -jnp.inf, 0, (q.astype(dq.dtype) * dq).sum(-1)).sum()
    return (dq * scale.reshape(())).astype(q.dtype), dk, dv, Extras(scale=d_scale.reshape(scale.shape))


attend.defvjp(_forward, pull_back, symbolic_zeros=True)
