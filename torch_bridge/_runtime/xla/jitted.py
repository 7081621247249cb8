"""The JAX programs that run on PyTorch's tensors.

The two halves of jaxflash's `custom_vjp` are separate ones, so that PyTorch keeps what lies between.
A step's operands are padded, and `sizes` are their real `buckets.Sizes`.
"""

import jax
import jax.numpy as jnp

from jaxflash._api.paged_plan import choose_splits
from jaxflash._core.kv_append import Layout, Tokens, prepare
from jaxflash._core.spec import Extras, Spec
from jaxflash._transforms.autodiff import Residuals, pull_back
from jaxflash._transforms.jit import arrange, forward_results, pad_dim
from torch_bridge._runtime.xla import buckets


def forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, sizes: jax.Array
) -> tuple[jax.Array, ...]:
    """Returns the `forward_results` of the members of a `Call`."""
    extras = buckets.confine(spec, q, extras, sizes)
    return forward_results(spec, q, k, v, extras)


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
    lse_error: jax.Array | None,
    sizes: jax.Array,
) -> tuple[jax.Array, ...]:
    """Returns `(dq, dk, dv)`, and after them the gradients of `spec.learned` in the order of `Extras`."""
    extras = buckets.confine(spec, q, extras, sizes)
    inputs = arrange(spec, q, k, v, extras)
    out, d_out = jax.tree.map(pad_dim, (out, d_out))
    residuals = Residuals(inputs, out, lse, lse_error, spec.learned)
    dq, dk, dv, d_extras = pull_back(spec, residuals, (d_out, d_lse))
    learned = (
        dx.reshape(x.shape).astype(x.dtype)
        for name, x, dx in zip(Extras._fields, extras, d_extras, strict=True)
        if name in spec.learned
    )
    return dq[..., : q.shape[-1]], dk[..., : k.shape[-1]], dv[..., : v.shape[-1]], *learned


def plan(static: tuple[Spec, int, int], extras: Extras, sizes: jax.Array) -> tuple[jax.Array]:
    """Returns `(splits,)` for the members of a `plan_call`."""
    return (choose_splits(*static, buckets.confine_plan(extras, sizes)),)


def writes(layout: Layout, tokens: Tokens, sizes: jax.Array) -> list[jax.Array]:
    """Returns `(page, row, any_live, k, v, q)` for an append, without the last two where they are absent.

    PyTorch's indexing cannot skip a write, so each skipped token repeats that of the first live one.
    """
    tokens = tokens._replace(places=buckets.confine_places(tokens.places, len(tokens.k), sizes))
    slot, k, v, q = prepare(layout, tokens)
    live = slot >= 0
    source = jnp.where(live, jnp.arange(len(slot)), jnp.argmax(jnp.append(live, True)) % max(len(slot), 1))
    page, row = jnp.divmod(jnp.maximum(slot[source], 0), layout.paging.page_size)
    rows = [x[source] for x in (k, v) if x is not None]
    return [page, row, live.any().astype(jnp.int32), *rows, *([] if q is None else [q])]
