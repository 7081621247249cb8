"""The oracle: attention by its definition, with the whole score matrix in memory.

It shares nothing with the kernels or the argument checks but the dropout bits. Both matrix products
are rounded to the dtype of the inputs, so pass float32 or float64 inputs to get a ground truth.
In fp8 only the weights are rounded, as in FlashAttention-3, and descales serve inputs of any dtype.
`deterministic`, `precision` and `backend` have no effect.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxflash._core import dropout

_FP8 = jnp.float8_e4m3fn


class _Scores(NamedTuple):
    """What becomes of `q·k`. The arrays broadcast to `[*batch, heads, queries, keys]`."""

    scale: Any
    softcap: float | None
    added: list[Any]
    score_mod: Callable[..., Any] | None
    indices: list[jax.Array]  # What a user's function gets: batch, head, q and kv.
    visible: jax.Array
    sinks: Any
    kept: jax.Array | None
    dropout_rate: float
    descales: list[Any]  # Those of q, k and v, for each query: `[*batch, heads, queries, 1]`.


def reference(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    kv_starts: Any = None,
    q_offset: Any = None,
    segment_ids: Any = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    window: Any = None,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    mask: ArrayLike | Callable[..., Any] | None = None,
    score_mod: Callable[..., Any] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Any = None,
    batch_ids: Any = None,
    head_ids: Any = None,
    q_descale: ArrayLike | None = None,
    k_descale: ArrayLike | None = None,
    v_descale: ArrayLike | None = None,
    deterministic: bool = False,
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """What `attention` computes, in plain `jax.numpy` and quadratic memory."""
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    queries, keys = q.shape[-3], k.shape[-3]
    i, j = jnp.arange(queries), jnp.arange(keys)
    sequence = jnp.arange(math.prod(q.shape[:-3])).reshape(q.shape[:-3])
    if q_offset is None:
        q_offset = getattr(mask, "q_offset", None)

    def per_sequence(x: Any, default: int) -> jax.Array:
        return jnp.asarray(default if x is None else x)[..., None]

    q_exists = i < per_sequence(q_lengths, queries)
    kv_exists = (per_sequence(kv_starts, 0) <= j) & (j < per_sequence(kv_lengths, keys))
    position = (i + per_sequence(q_offset, keys - queries))[..., None, :, None]
    visible = _in_reach(j - position, causal, window)
    if segment_ids is not None:
        paired = isinstance(segment_ids, tuple) and len(segment_ids) == 2 and not jnp.isscalar(segment_ids[0])
        q_ids, kv_ids = map(jnp.asarray, segment_ids if paired else (segment_ids, segment_ids))
        q_exists, kv_exists = q_exists & (q_ids >= 0), kv_exists & (kv_ids >= 0)
        visible &= q_ids[..., None, :, None] == kv_ids[..., None, None, :]
    indices = _indices(sequence[..., None, None, None], q, position, j)
    if mask is not None:
        visible &= jnp.vectorize(mask)(*indices) if callable(mask) else jnp.asarray(mask)
        if not callable(mask) and jnp.shape(jnp.asarray(mask))[-2:-1] in ((), (1,)):  # It marks padding.
            kv_exists &= jnp.array(mask, ndmin=3).any((-3, -2))

    added, kept = [] if bias is None else [jnp.asarray(bias)], None
    if alibi_slopes is not None:
        added.append(-_wide(alibi_slopes, q)[..., None, None] * abs(j - position))
    if dropout_rate:
        dropout_key = dropout.for_this_shard(dropout_key, (q, k, v, added), batch_ids, head_ids)
        ids = sequence if batch_ids is None else jnp.asarray(batch_ids)
        kept = dropout.mask(
            dropout_key, dropout_rate, ids[..., None, None, None], _heads(head_ids, q), position, j
        )
    descales = [_by_head(x, q, k, q.shape[:-3])[..., None, None] for x in (q_descale, k_descale, v_descale)]
    scores = _Scores(scale, softcap, added, score_mod, indices, visible, sinks, kept, dropout_rate, descales)
    out, lse = _attend(q, k, v, q_exists, kv_exists, scores, out_dtype)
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
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    mask: Callable[..., Any] | None = None,
    score_mod: Callable[..., Any] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: Any = None,
    batch_ids: Any = None,
    head_ids: Any = None,
    q_descale: ArrayLike | None = None,
    k_descale: ArrayLike | None = None,
    v_descale: ArrayLike | None = None,
    deterministic: bool = False,
    precision: Any = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """What `varlen_attention` computes, as one score matrix over all tokens.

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

    def for_each_query(x: jax.Array) -> jax.Array:
        """From `[sequences, heads]` to `[heads, queries, 1]`."""
        return jnp.where(q_member, x.T[:, None], 0).sum(-1, keepdims=True)

    ids = jnp.arange(len(cu_q) - 1)
    position = i + of_own_sequence(q_member, key_end - cu_q[1:])  # As a row of k.
    visible = of_own_sequence(q_member, ids) == of_own_sequence(kv_member, ids).T
    visible &= _in_reach(j.T - position, causal, window)
    first = of_own_sequence(q_member, cu_k[:-1])
    indices = _indices(of_own_sequence(q_member, ids), q, position - first, j.T - first)
    if mask is not None:
        visible &= jnp.vectorize(mask)(*indices)

    added, kept = [], None
    if alibi_slopes is not None:
        slopes = jnp.broadcast_to(_wide(alibi_slopes, q), (len(ids), q.shape[1]))
        added.append(-for_each_query(slopes) * abs(j.T - position))
    if dropout_rate:
        dropout_key = dropout.for_this_shard(dropout_key, (q, k, v, added), batch_ids, head_ids)
        sequence = of_own_sequence(q_member, ids if batch_ids is None else jnp.asarray(batch_ids))
        kept = dropout.mask(
            dropout_key, dropout_rate, sequence, _heads(head_ids, q), position - first, j.T - first
        )
    descales = [for_each_query(_by_head(x, q, k, ids.shape)) for x in (q_descale, k_descale, v_descale)]
    scores = _Scores(scale, softcap, added, score_mod, indices, visible, sinks, kept, dropout_rate, descales)
    out, lse = _attend(q, k, v, q_member.any(axis=1), kv_member.any(axis=1), scores, out_dtype)
    return (out, lse) if return_lse else out


def wide_dtype(q: jax.Array) -> DTypeLike:
    return jnp.float32 if q.dtype == _FP8 else jnp.promote_types(q.dtype, jnp.float32)


def _wide(x: Any, q: jax.Array) -> jax.Array:
    return jnp.asarray(x, wide_dtype(q))


def _by_head(descale: Any, q: jax.Array, k: jax.Array, sequences: tuple[int, ...]) -> jax.Array:
    """As `[*sequences, heads]`."""
    descale = jnp.broadcast_to(_wide(1 if descale is None else descale, q), (*sequences, k.shape[-2]))
    return descale.repeat(q.shape[-2] // max(k.shape[-2], 1), axis=-1)


def _heads(head_ids: Any, q: jax.Array) -> jax.Array:
    return (jnp.arange(q.shape[-2]) if head_ids is None else jnp.asarray(head_ids))[..., None, None]


def _indices(sequence: jax.Array, q: jax.Array, position: jax.Array, key: jax.Array) -> list[jax.Array]:
    return [x.astype(jnp.int32) for x in (sequence, _heads(None, q), position, key)]


def _modified(
    scores: jax.Array, visible: jax.Array, score_mod: Callable[..., Any], indices: list[jax.Array]
) -> jax.Array:
    """The scores after `score_mod`, and -inf where they are hidden.

    The function's derivative at a hidden score may be NaN, which a cotangent of 0 would not remove. So
    there it is given the arguments of a visible score instead.
    """

    def apply(*arguments: jax.Array) -> jax.Array:
        return jnp.vectorize(score_mod)(*arguments).astype(scores.dtype)

    def at_visible_scores() -> jax.Array:
        spot = jnp.unravel_index(visible.argmax(), visible.shape)
        arguments = jnp.broadcast_arrays(scores, *indices)
        return jnp.where(visible, apply(*(jnp.where(visible, x, x[spot]) for x in arguments)), -jnp.inf)

    if not scores.size:
        return scores
    visible &= apply(scores, *indices) != -jnp.inf
    return jax.lax.cond(visible.any(), at_visible_scores, lambda: jnp.full_like(scores, -jnp.inf))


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
    how: _Scores,
    out_dtype: DTypeLike | None,
) -> tuple[jax.Array, jax.Array]:
    wide, in_fp8, (q_descale, k_descale, v_descale) = wide_dtype(q), q.dtype == _FP8, how.descales
    if in_fp8:
        q, k, v, out_dtype = _wide(q, q), _wide(k, q), _wide(v, q), out_dtype or jnp.bfloat16
    group = q.shape[-2] // max(k.shape[-2], 1)
    scale = max(q.shape[-1], 1) ** -0.5 if how.scale is None else how.scale
    q = jnp.where(q_exists[..., None, None], q, 0)
    k, v = (jnp.where(kv_exists[..., None, None], x, 0).repeat(group, axis=-2) for x in (k, v))
    q_exists = q_exists[..., None, :, None]

    scores = jnp.einsum("...qhd,...khd->...hqk", q, k, precision="highest").astype(wide) * _wide(scale, q)
    scores *= q_descale * k_descale
    if how.softcap is not None:
        scores = how.softcap * jnp.tanh(scores / how.softcap)
    scores = sum((x.astype(wide) for x in how.added), scores)
    visible = how.visible & q_exists & kv_exists[..., None, None, :]
    if how.score_mod is not None:
        scores = _modified(scores, visible, how.score_mod, how.indices)
    scores = jnp.where(visible, scores, -jnp.inf)
    sink = (
        -jnp.inf if how.sinks is None else jnp.where(q_exists, _wide(how.sinks, q)[..., None, None], -jnp.inf)
    )

    best = scores.max(axis=-1, keepdims=True, initial=-jnp.inf)
    row_max = jax.lax.stop_gradient(jnp.maximum(best, sink))
    empty = row_max == -jnp.inf
    weights, sink = (jnp.exp(x - jnp.where(empty, 0, row_max)) for x in (scores, sink))
    total = jnp.where(empty, 1, weights.sum(axis=-1, keepdims=True) + sink)
    if in_fp8:
        top = jnp.where(best == -jnp.inf, 0, best)
        weights = _wide((jnp.exp(scores - top) * 256).astype(_FP8), q) / 256
        weights *= jnp.exp(best - jnp.where(empty, 0, row_max))
    weights /= total
    if how.kept is not None:
        weights = jnp.where(how.kept, weights / ((1 - how.dropout_rate) or 1), 0)

    weights = weights.astype(v.dtype)
    out = jnp.einsum("...hqk,...khd->...qhd", weights, v, precision="highest", preferred_element_type=wide)
    out = jnp.where((best == -jnp.inf).swapaxes(-2, -3), 0, out * v_descale.swapaxes(-2, -3))
    lse = jnp.where(empty, -jnp.inf, row_max + jnp.log(total))
    return out.astype(v.dtype if out_dtype is None else out_dtype), lse[..., 0].swapaxes(-1, -2)
