"""The JAX programs that run on PyTorch's tensors.

The two halves of jaxflash's `custom_vjp` are separate ones, so that PyTorch keeps what lies between.
A program's operands are padded, and `sizes` are their real `buckets.Sizes`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._api.paged import choose_splits
from jaxflash._core.kv_append import AppendSpec, Tokens, prepare
from jaxflash._core.spec import REAL, Extras, Saved, Spec
from jaxflash._transforms.autodiff import Residuals, pull_back
from jaxflash._transforms.jit import Call, arrange, forward_results, pad_dim
from torch_bridge._runtime.xla import buckets


def forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, sizes: jax.Array
) -> tuple[jax.Array, ...]:
    """Returns the `forward_results` of the members of a `Call`."""
    extras = buckets.confine(spec, q, extras, sizes)
    return forward_results(spec, q, k, v, extras)


def backward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, saved: Saved, sizes: jax.Array
) -> tuple[jax.Array, ...]:
    """Returns `(dq, dk, dv)`, and after them the gradients of `spec.learned` in the order of `Extras`."""
    extras = buckets.confine(spec, q, extras, sizes)
    return gradients(Call(spec, q, k, v, extras), arrange(spec, q, k, v, extras), saved)


def gradients(call: Call, arranged: Any, saved: Saved) -> tuple[jax.Array, ...]:
    """The results of `backward`, in the shapes of `call`. `arranged` are the operands of its kernels."""
    spec, q, k, v, extras = call
    out, d_out = jax.tree.map(pad_dim, (saved.out, saved.d_out))
    residuals = Residuals(arranged, out, saved.lse, saved.lse_error, spec.learned)
    dq, dk, dv, d_extras = pull_back(spec, residuals, (d_out, saved.d_lse))
    learned = (
        dx.reshape(x.shape).astype(x.dtype)
        for name, x, dx in zip(Extras._fields, extras, d_extras, strict=True)
        if name in spec.learned
    )
    return dq[..., : q.shape[-1]], dk[..., : k.shape[-1]], dv[..., : v.shape[-1]], *learned


def learnable(extras: Extras) -> dict[str | int, Any]:
    """The extras that can have a gradient, by their keys in `Spec.learned` and in a backward's order."""
    named = [(name, x) for name, x in extras._asdict().items() if x is not None and name in REAL]
    return dict([*named, *enumerate(extras.score_arrays or ())])


def plan(static: tuple[Spec, int, int], extras: Extras, sizes: jax.Array) -> tuple[jax.Array]:
    """Returns `(splits,)` for the members of a `plan_call`."""
    return (choose_splits(*static, buckets.confine_plan(extras, sizes)),)


def writes(layout: AppendSpec, tokens: Tokens, sizes: jax.Array) -> list[jax.Array]:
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
