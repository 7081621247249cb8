"""The plain JAX before and after the backward's kernels. Direct launch does the same in PyTorch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._core import dbias_cells
from jaxflash._core.selection_lists import choosers
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.mosaic.pre_post import DELTA


def backward(
    launch: Callable[..., Gradients],
    needs_choosers: Callable[[Spec, int, int], bool],
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    *saved: Any,
) -> Gradients:
    """A set's `launch` leaves `delta` among the `row_terms`, and `d_bias` and `d_arrays` as partial sums."""
    lists = choosers(spec, extras, k.shape[1]) if needs_choosers(spec, k.shape[-1], v.shape[-1]) else None
    dq, dk, dv, terms, d_slopes, d_bias, sums = launch(spec, q, k, v, extras, Saved(*saved), lists)
    dv = jnp.zeros_like(v) if dv is None else dv
    if d_bias is not None:
        d_bias = dbias_cells.gradient(d_bias, extras.bias.data.shape, k.shape[1]).astype(
            extras.bias.data.dtype
        )
    d_arrays = sums and tuple(
        x.sum(0).astype(extras.score_arrays[i].data.dtype) for i, x in sorted(sums.items())
    )
    return Gradients(dq, dk, dv, delta_from(terms, q.shape[:3]), d_slopes, d_bias, d_arrays)


def delta_from(terms: Any, shape: tuple[int, ...]) -> Any:
    """`Gradients.delta`, in the lse's shape, from the `row_terms` of `[heads, terms, tokens]`."""
    return None if terms is None else -terms[:, DELTA].T.reshape(shape)
