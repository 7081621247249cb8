"""The oracle: attention by its definition, with the whole score matrix in memory.

It shares no code with the kernels or with the argument checks. Both matrix products are rounded to
the dtype of the inputs, so pass float32 or float64 inputs to get a ground truth.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike


def reference(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    kv_starts: Any = None,
    q_offset: Any = None,
    causal: bool = False,
    window: Any = None,
    scale: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """What `attention` computes, in plain `jax.numpy` and quadratic memory. `backend` has no effect."""
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    queries, keys = q.shape[-3], k.shape[-3]
    i, j = jnp.arange(queries), jnp.arange(keys)

    def per_sequence(x: Any, default: int) -> jax.Array:
        return jnp.asarray(default if x is None else x)[..., None]

    q_exists = i < per_sequence(q_lengths, queries)
    kv_exists = (per_sequence(kv_starts, 0) <= j) & (j < per_sequence(kv_lengths, keys))
    position = i + per_sequence(q_offset, keys - queries)
    visible = _in_reach(j - position[..., None], causal, window)[..., None, :, :]
    if mask is not None:
        visible &= jnp.asarray(mask)
    out, lse = _attend(q, k, v, q_exists, kv_exists, visible, scale, out_dtype)
    return (out, lse) if return_lse else out


def varlen_reference(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any = None,
    *,
    kv_lengths: Any = None,
    kv_starts: Any = None,
    causal: bool = False,
    window: Any = None,
    scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """What `varlen_attention` computes, as one score matrix over all tokens. `backend` has no effect.

    Padding may hold NaN, but unlike in the kernels a NaN within one sequence spreads to the others.
    """
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    cu_q = jnp.asarray(cu_seqlens_q)
    cu_k = cu_q if cu_seqlens_k is None else jnp.asarray(cu_seqlens_k)
    i, j = jnp.arange(q.shape[0])[:, None], jnp.arange(k.shape[0])[:, None]

    key_begin, key_end = cu_k[:-1], cu_k[1:]
    if kv_lengths is not None:
        key_end = key_begin + jnp.clip(jnp.asarray(kv_lengths), 0, key_end - key_begin)
    if kv_starts is not None:
        key_begin = key_begin + jnp.clip(jnp.asarray(kv_starts), 0, key_end - key_begin)
    q_member = (cu_q[:-1] <= i) & (i < cu_q[1:])  # [q_tokens, sequences]
    kv_member = (key_begin <= j) & (j < key_end)  # [kv_tokens, sequences]

    def of_own_sequence(member: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(member, x, 0).sum(axis=1, keepdims=True)

    ids = jnp.arange(len(cu_q) - 1)
    position = i + of_own_sequence(q_member, key_end - cu_q[1:])  # As a row of k.
    visible = of_own_sequence(q_member, ids) == of_own_sequence(kv_member, ids).T
    visible &= _in_reach(j.T - position, causal, window)
    out, lse = _attend(q, k, v, q_member.any(axis=1), kv_member.any(axis=1), visible, scale, out_dtype)
    return (out, lse) if return_lse else out


def _in_reach(ahead: jax.Array, causal: bool, window: Any) -> jax.Array:
    """Whether a query sees the key that lies `ahead` positions after its own."""
    left, right = (None, None) if window is None else window
    visible = ahead <= 0 if causal else jnp.ones(ahead.shape, bool)
    if left is not None:
        visible &= -ahead <= left
    if right is not None:
        visible &= ahead <= right
    return visible


def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_exists: jax.Array,  # [*batch, queries]
    kv_exists: jax.Array,  # [*batch, keys]
    visible: jax.Array,  # [*batch, heads, queries, keys]
    scale: Any,
    out_dtype: DTypeLike | None,
) -> tuple[jax.Array, jax.Array]:
    wide = jnp.promote_types(q.dtype, jnp.float32)
    group = q.shape[-2] // max(k.shape[-2], 1)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    q = jnp.where(q_exists[..., None, None], q, 0)
    k, v = (jnp.where(kv_exists[..., None, None], x, 0).repeat(group, axis=-2) for x in (k, v))
    visible = visible & q_exists[..., None, :, None] & kv_exists[..., None, None, :]

    scores = jnp.einsum("...qhd,...khd->...hqk", q, k, precision="highest")
    scores = jnp.where(visible, scores.astype(wide) * jnp.asarray(scale, wide), -jnp.inf)
    peak = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True, initial=-jnp.inf))
    empty = peak == -jnp.inf
    weights = jnp.exp(scores - jnp.where(empty, 0, peak))
    total = jnp.where(empty, 1, weights.sum(axis=-1, keepdims=True))
    weights = (weights / total).astype(v.dtype)

    out = jnp.einsum("...hqk,...khd->...qhd", weights, v, precision="highest", preferred_element_type=wide)
    out = jnp.where(empty.swapaxes(-2, -3), 0, out).astype(v.dtype if out_dtype is None else out_dtype)
    lse = jnp.where(empty, -jnp.inf, peak + jnp.log(total))
    return out, lse[..., 0].swapaxes(-1, -2)
