"""The oracle for selection attention: the chosen blocks as a mask on the whole score matrix."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxflash._reference.dense import reference


def selection_reference(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    block_indices: Any,
    block_counts: Any,
    cu_seqlens: Any = None,
    *,
    block_size: int = 64,
    causal: bool = False,
    scale: ArrayLike | None = None,
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    return_stats: bool = False,
    backend: str | None = None,
) -> Any:
    """What `selection_attention` computes, in plain `jax.numpy` and quadratic memory.

    Spare tokens may hold NaN, but unlike in the kernels a NaN within one sequence spreads to the others.
    """
    q, k, v, indices = map(jnp.asarray, (q, k, v, block_indices))
    queries, keys, group = q.shape[-3], k.shape[-3], q.shape[-2] // max(k.shape[-2], 1)
    i, j = jnp.arange(queries), jnp.arange(keys)
    visible = j <= i[:, None] + (keys - queries) if causal else jnp.ones((queries, keys), bool)
    if cu_seqlens is not None:
        offsets = jnp.asarray(cu_seqlens)
        member = (offsets[:-1] <= j[:, None]) & (j[:, None] < offsets[1:])  # [tokens, sequences]
        first, exists = jnp.where(member, offsets[:-1], 0).sum(axis=1), member.any(axis=1)
        visible &= (first[:, None] == first) & exists[:, None] & exists
        q, k, v = (jnp.where(exists[:, None, None], x, 0) for x in (q, k, v))
        j -= first

    if block_counts is not None:
        indices = jnp.where(jnp.arange(indices.shape[-1]) < jnp.asarray(block_counts)[..., None], indices, -1)
    chosen = (indices[..., None] == jnp.arange(keys // block_size + 1)).any(axis=-2)[..., j // block_size]
    visible &= chosen.repeat(group, axis=-2).swapaxes(-2, -3)  # [*batch, heads, queries, keys]

    out, lse = reference(q, k, v, mask=visible, scale=scale, out_dtype=out_dtype, return_lse=True)
    if not return_stats:
        return (out, lse) if return_lse else out
    products = jnp.einsum("...qhd,...khd->...hqk", q, k.repeat(group, axis=-2), precision="highest")
    scores = products.astype(lse.dtype) * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    scores = jnp.where(visible, scores, -jnp.inf).swapaxes(-2, -3)
    row_max = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True, initial=-jnp.inf))
    return (
        out,
        row_max,
        jnp.exp(scores - jnp.where(row_max == -jnp.inf, 0, row_max)).sum(axis=-1, keepdims=True),
    )
