"""The one `custom_vjp`, which serves dense and packed calls on every kernel set."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxflash.batching import run_step
from jaxflash.spec import REAL, Extras, Spec

# For `jax.checkpoint_policies.save_only_these_names`. With both saved, remat runs no second forward.
RESIDUAL_NAMES = ("jaxflash_out", "jaxflash_lse")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residuals:
    inputs: tuple[jax.Array, jax.Array, jax.Array, Extras]
    out: jax.Array
    lse: jax.Array
    learned: frozenset[str] = dataclasses.field(metadata={"static": True})  # As in `Spec`.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def attend(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> tuple[jax.Array, ...]:
    """`(out, lse)`, both differentiable in q, k, v and the extras that are floats."""
    return run_step("forward", spec, (q, k, v, extras))


def _forward(spec: Spec, q: Any, k: Any, v: Any, extras: Extras) -> tuple[Any, Residuals]:
    learned = frozenset(name for name in REAL if (x := getattr(extras, name)) is not None and x.perturbed)
    inputs = custom_vjp_primal_tree_values((q, k, v, extras))
    out, lse = map(checkpoint_name, run_step("forward", spec, inputs), RESIDUAL_NAMES)
    return (out, lse), Residuals(inputs, out, lse, learned)


def pull_back(spec: Spec, residuals: Residuals, cotangents: tuple[Any, Any]) -> tuple[Any, ...]:
    """The gradients of q, k, v and the extras, from those of `(out, lse)`, either of which may be None."""
    (q, _, _, extras), out, lse, learned = residuals.inputs, residuals.out, residuals.lse, residuals.learned
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    if d_out is None:
        d_out = jnp.zeros_like(out)
    spec = dataclasses.replace(spec, learned=learned)
    dq, dk, dv, delta, d_slopes, d_bias = run_step(
        "backward", spec, (*residuals.inputs, out, lse, d_out, d_lse)
    )

    def summed(parts: jax.Array, to_rows: Callable[[jax.Array], jax.Array], like: jax.Array) -> jax.Array:
        """Adds up the rows' parts of the gradient of what `to_rows` hands out. Empty rows may hold NaN."""
        _, transpose = jax.vjp(lambda x: jnp.where(lse == -jnp.inf, 0, to_rows(x)), like)
        return transpose(parts)[0]

    d_extras = {"bias": d_bias}
    if "scale" in learned:  # The scores depend on `scale` and q only through their product.
        parts = (q.astype(dq.dtype) * dq).sum(-1)
        d_extras["scale"] = summed(parts, lambda x: x[..., None, None], extras.scale)
        dq = (dq * extras.scale[..., None, None, None]).astype(q.dtype)
    if "sinks" in learned:  # A sink is a key whose value is 0.
        parts = -jnp.exp(extras.sinks[..., None, :] - lse) * delta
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


attend.defvjp(_forward, pull_back, symbolic_zeros=True)
