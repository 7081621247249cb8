"""The oracle: attention by its definition, with the whole score matrix in memory.

It shares nothing with the kernels but the dropout bits and the names of the keywords. Both matrix products
are rounded to the dtype of the inputs, so pass float32 or float64 inputs to get a ground truth.
In fp8 only the weights are rounded, as in FlashAttention-3, and descales serve inputs of any dtype.
`deterministic`, `precision` and `backend` have no effect.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxflash._base.promotion import standard_promotion
from jaxflash._core import dropout
from jaxflash._core.keywords import DenseOptions, PackedOptions, as_asked, with_keywords

_FP8 = jnp.float8_e4m3fn


class _Layout(NamedTuple):
    """Where the scores of a dense or a packed call lie. Arrays broadcast to `[*batch, heads, q, kv]`."""

    sequences: jax.Array  # `[*batch]` or `[sequences]`: their numbers.
    by_query: Callable[[jax.Array], jax.Array]  # From `[*sequences, heads]` to `[*batch, heads, q, 1]`.
    position: jax.Array  # The query's, in its sequence.
    key: jax.Array
    q_exists: jax.Array  # [*batch, q]
    kv_exists: jax.Array  # [*batch, kv]
    visible: jax.Array


@with_keywords
@standard_promotion()
def reference(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    *,
    v_dim: int | None = None,
    mask: ArrayLike | Callable[..., Any] | None = None,
    score_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    **options: Unpack[DenseOptions[ArrayLike, DTypeLike]],
) -> Any:
    """What `attention` computes, in plain `jax.numpy` and quadratic memory."""
    q, k, v = as_arrays(q, k, v, v_dim, options)
    queries, keys = q.shape[-3], k.shape[-3]
    i, j = jnp.arange(queries), jnp.arange(keys)
    sequence = jnp.arange(math.prod(q.shape[:-3])).reshape(q.shape[:-3])
    given: dict[str, Any] = {"q_offset": getattr(mask, "q_offset", None)}
    given |= {name: x for name, x in options.items() if x is not None}

    def per_sequence(name: str, default: int) -> jax.Array:
        return jnp.asarray(default if given.get(name) is None else given[name])[..., None]

    q_exists = i < per_sequence("q_lengths", queries)
    kv_exists = (per_sequence("kv_starts", 0) <= j) & (j < per_sequence("kv_lengths", keys))
    position, visible = (i + per_sequence("q_offset", keys - queries))[..., None, :, None], jnp.bool(True)
    if (segment_ids := given.get("segment_ids")) is not None:
        paired = isinstance(segment_ids, tuple) and len(segment_ids) == 2 and not jnp.isscalar(segment_ids[0])
        q_ids, kv_ids = map(jnp.asarray, segment_ids if paired else (segment_ids, segment_ids))
        q_exists, kv_exists = q_exists & (q_ids >= 0), kv_exists & (kv_ids >= 0)
        visible &= q_ids[..., None, :, None] == kv_ids[..., None, None, :]
    if mask is not None and not callable(mask):
        visible &= jnp.asarray(mask)
        if jnp.shape(jnp.asarray(mask))[-2:-1] in ((), (1,)):  # It marks padding.
            kv_exists &= jnp.array(mask, ndmin=3).any((-3, -2))
    layout = _Layout(sequence, lambda x: x[..., None, None], position, j, q_exists, kv_exists, visible)
    results = _attend(q, k, v, layout, mask if callable(mask) else None, score_mod, given)
    return as_asked(results, return_lse, given.get("return_max", False))


@with_keywords
@standard_promotion()
def varlen_reference(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any = None,
    *,
    v_dim: int | None = None,
    mask: Callable[..., Any] | None = None,
    score_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    **options: Unpack[PackedOptions[ArrayLike, DTypeLike]],
) -> Any:
    """What `varlen_attention` computes, as one score matrix over all tokens.

    Padding may hold NaN, but unlike in the kernels a NaN within one sequence spreads to the others.
    """
    q, k, v = as_arrays(q, k, v, v_dim, options)
    cu_q = jnp.asarray(cu_seqlens_q)
    cu_k = cu_q if cu_seqlens_k is None else jnp.asarray(cu_seqlens_k)
    i, j = jnp.arange(q.shape[0])[:, None], jnp.arange(k.shape[0])[:, None]

    key_begin, key_end = cu_k[:-1], cu_k[1:]
    if (kv_lengths := options.get("kv_lengths")) is not None:
        key_end = key_begin + jnp.clip(jnp.asarray(kv_lengths), 0, key_end - key_begin)
    if (kv_starts := options.get("kv_starts")) is not None:
        key_begin = key_begin + jnp.clip(jnp.asarray(kv_starts), 0, key_end - key_begin)
    q_member = (cu_q[:-1] <= i) & (i < cu_q[1:])  # [q_tokens, sequences]
    kv_member = (key_begin <= j) & (j < key_end)  # [kv_tokens, sequences]

    def of_own_sequence(member: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.where(member, x, 0).sum(axis=1, keepdims=True)

    def for_each_query(x: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(x, (len(ids), q.shape[1]))
        return jnp.where(q_member, x.T[:, None], 0).sum(-1, keepdims=True)

    ids = jnp.arange(len(cu_q) - 1)
    position = i + of_own_sequence(q_member, key_end - cu_q[1:])  # As a row of k.
    visible = of_own_sequence(q_member, ids) == of_own_sequence(kv_member, ids).T
    first, exist = of_own_sequence(q_member, cu_k[:-1]), (q_member.any(axis=1), kv_member.any(axis=1))
    layout = _Layout(ids, for_each_query, position - first, j.T - first, *exist, visible)
    results = _attend(q, k, v, layout, mask, score_mod, {n: x for n, x in options.items() if x is not None})
    return as_asked(results, return_lse, options.get("return_max", False))


def as_arrays(q: Any, k: Any, v: Any, v_dim: int | None, options: Any) -> tuple[jax.Array, ...]:
    """q, k and v. Latent values are cut from k, and get its descale in `options` unless they have one."""
    if v is None:
        if v_dim is None:
            raise TypeError("v is None, so v_dim must say how many of the keys' columns are the values.")
        v = jnp.asarray(k)[..., :v_dim]
        if options.get("v_descale") is None:
            options["v_descale"] = options.get("k_descale")
    return jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)


def wide_dtype(q: jax.Array) -> DTypeLike:
    return jnp.float32 if q.dtype == _FP8 else jnp.promote_types(q.dtype, jnp.float32)


def _wide(x: Any, q: jax.Array) -> jax.Array:
    return jnp.asarray(x, wide_dtype(q))


def _by_head(descale: Any, q: jax.Array, k: jax.Array, sequences: tuple[int, ...]) -> jax.Array:
    """A descale of each KV head as `[*sequences, heads]`, repeated over its GQA group."""
    descale = jnp.broadcast_to(_wide(1 if descale is None else descale, q), (*sequences, k.shape[-2]))
    return descale.repeat(q.shape[-2] // max(k.shape[-2], 1), axis=-1)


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
    q: jax.Array, k: jax.Array, v: jax.Array, at: _Layout, mask: Any, score_mod: Any, options: dict[str, Any]
) -> tuple[jax.Array, ...]:
    """The output, the lse and the rows' maxima. `options` has the keywords that are not None."""
    wide, in_fp8, out_dtype = wide_dtype(q), q.dtype == _FP8, options.get("out_dtype")
    heads, ahead, q_exists = jnp.arange(q.shape[-2]), at.key - at.position, at.q_exists[..., None, :, None]
    indices = at.by_query(at.sequences[..., None]), heads[:, None, None], at.position, at.key
    indices = [x.astype(jnp.int32) for x in indices]
    visible = at.visible & q_exists & at.kv_exists[..., None, None, :]
    visible &= _in_reach(ahead, options.get("causal", False), options.get("window"))
    if mask is not None:
        visible &= jnp.vectorize(mask)(*indices)

    added = [jnp.asarray(options["bias"])] if "bias" in options else []
    if "alibi_slopes" in options:
        added.append(-at.by_query(_wide(options["alibi_slopes"], q)) * abs(ahead))
    if rate := options.get("dropout_rate"):
        ids = options.get("batch_ids"), options.get("head_ids")
        key = dropout.for_this_shard(options.get("dropout_key"), (q, k, v, added), *ids)
        sequence = at.by_query(jnp.asarray(options.get("batch_ids", at.sequences))[..., None])
        head = jnp.asarray(options.get("head_ids", heads))[..., None, None]
        kept = dropout.mask(key, rate, sequence, head, at.position, at.key)
    q_descale, k_descale, v_descale = (
        at.by_query(_by_head(options.get(f"{x}_descale"), q, k, at.sequences.shape)) for x in "qkv"
    )

    if in_fp8:
        q, k, v, out_dtype = _wide(q, q), _wide(k, q), _wide(v, q), out_dtype or jnp.bfloat16
    group, scale = q.shape[-2] // max(k.shape[-2], 1), options.get("scale", max(q.shape[-1], 1) ** -0.5)
    q = jnp.where(at.q_exists[..., None, None], q, 0)
    k, v = (jnp.where(at.kv_exists[..., None, None], x, 0).repeat(group, axis=-2) for x in (k, v))
    scores = jnp.einsum("...qhd,...khd->...hqk", q, k, precision="highest").astype(wide) * _wide(scale, q)
    scores *= q_descale * k_descale
    if "softcap" in options:
        scores = options["softcap"] * jnp.tanh(scores / options["softcap"])
    scores = sum((x.astype(wide) for x in added), scores)
    if score_mod is not None:
        scores = _modified(scores, visible, score_mod, indices)
    scores, sink = jnp.where(visible, scores, -jnp.inf), jnp.array(-jnp.inf, wide)
    if "sinks" in options:
        sink = jnp.where(q_exists, _wide(options["sinks"], q)[..., None, None], sink)

    best = scores.max(axis=-1, keepdims=True, initial=-jnp.inf)
    row_max = jax.lax.stop_gradient(jnp.maximum(best, sink))
    empty = row_max == -jnp.inf
    weights, sink = (jnp.exp(x - jnp.where(empty, 0, row_max)) for x in (scores, sink))
    row_sum = jnp.where(empty, 1, weights.sum(axis=-1, keepdims=True) + sink)
    if in_fp8:
        top = jnp.where(best == -jnp.inf, 0, best)
        weights = _wide((jnp.exp(scores - top) * 256).astype(_FP8), q) / 256
        weights *= jnp.exp(best - jnp.where(empty, 0, row_max))
    weights /= row_sum
    if rate:
        weights = jnp.where(kept, weights / ((1 - rate) or 1), 0)

    weights = weights.astype(v.dtype)
    out = jnp.einsum("...hqk,...khd->...qhd", weights, v, precision="highest", preferred_element_type=wide)
    out = jnp.where((best == -jnp.inf).swapaxes(-2, -3), 0, out * v_descale.swapaxes(-2, -3))
    lse = jnp.where(empty, -jnp.inf, row_max + jnp.log(row_sum))
    rows = (x[..., 0].swapaxes(-1, -2) for x in (lse, jax.lax.stop_gradient(best)))
    return out.astype(v.dtype if out_dtype is None else out_dtype), *rows
