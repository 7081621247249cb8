"""The two JAX programs of selection attention, as `torch_bridge._runtime.xla.jitted` has them for the other calls.

A packed call's operands are padded, and `sizes` are their real `buckets.Sizes`.
"""

from typing import Any

import jax

from jaxflash._api.selection import Choices, arrange_selected, attend_selected
from jaxflash._core.spec import Extras, Spec
from jaxflash._transforms.autodiff import Residuals, pull_back
from jaxflash._transforms.jit import pad_dim
from torch_bridge._runtime.xla import buckets


def forward(spec: Spec, tensors: Any, extras: Extras, choices: Choices, sizes: Any) -> list[jax.Array]:
    """From `(q, k, v)` to `(out, lse)`, and with `Spec.with_max` each row's largest score."""
    q, k, v = tensors
    out, lse, *stats = attend_selected(spec, q, k, v, extras, _confined(spec, q, choices, sizes))
    return [out, lse, *(m[..., 0] for m in stats[:1])]


def backward(spec: Spec, tensors: Any, extras: Extras, choices: Choices, sizes: Any) -> list[jax.Array]:
    """From `(q, k, v, out, lse, d_out, d_lse)` to `(dq, dk, dv)`, and the gradient of a learned scale."""
    q, k, v, out, lse, d_out, d_lse = tensors
    inputs = arrange_selected(spec, q, k, v, extras, _confined(spec, q, choices, sizes))
    out, d_out = jax.tree.map(pad_dim, (out, d_out))
    *gradients, d_extras = pull_back(spec, Residuals(inputs, out, lse, None, spec.learned), (d_out, d_lse))
    gradients = [dx[..., : x.shape[-1]] for dx, x in zip(gradients, (q, k, v), strict=True)]
    return [*gradients, d_extras.scale.reshape(())] if spec.learned else gradients


def _confined(spec: Spec, q: jax.Array, choices: Choices, sizes: Any) -> Choices:
    """With offsets that keep the kernels out of the padding."""
    if (offsets := choices.cu_seqlens) is None:
        return choices
    extras = buckets.confine(spec, q, Extras(cu_seqlens_q=offsets, cu_seqlens_k=offsets), sizes)
    return choices._replace(cu_seqlens=extras.cu_seqlens_q)
