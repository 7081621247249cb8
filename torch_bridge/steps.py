"""The two halves of jaxflash's `custom_vjp` as separate programs, so that PyTorch keeps what lies between."""

import jax
import jax.numpy as jnp

from jaxflash.autodiff import Residuals, pull_back
from jaxflash.call import arrange, flash_attention
from jaxflash.spec import Extras, Spec


def forward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> tuple[jax.Array, ...]:
    """Returns `(out, lse)` for the members of a `Call`."""
    return flash_attention(spec, q, k, v, extras, True)


def backward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array | None,
    d_lse: jax.Array | None,
) -> tuple[jax.Array, ...]:
    """Returns `(dq, dk, dv)`, and after them the gradients of `spec.learned` in the order of `Extras`."""
    inputs = arrange(q, k, v, extras)
    padding = [(0, 0)] * (v.ndim - 1) + [(0, inputs[2].shape[-1] - v.shape[-1])]
    out, d_out = jax.tree.map(lambda x: jnp.pad(x, padding), (out, d_out))
    dq, dk, dv, d_extras = pull_back(spec, Residuals(inputs, out, lse, spec.learned), (d_out, d_lse))
    learned = (
        dx.reshape(x.shape).astype(x.dtype)
        for name, x, dx in zip(Extras._fields, extras, d_extras, strict=True)
        if name in spec.learned
    )
    return dq[..., : q.shape[-1]], dk[..., : k.shape[-1]], dv[..., : v.shape[-1]], *learned
