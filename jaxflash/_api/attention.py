"""Attention over a dense batch, and over sequences that are packed end to end."""

import math
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxflash._api.block_mask import BlockMask, fit
from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import Integers, check_descales, latent_values, take, take_descales
from jaxflash._api.checks.functions import check_extents
from jaxflash._api.checks.lengths import check_values
from jaxflash._api.checks.options import check_options
from jaxflash._core.keywords import DenseOptions, PackedOptions, with_keywords
from jaxflash._core.options import options_on
from jaxflash._transforms.jit import Call, flash_attention, promise_latent


@with_keywords
def attention(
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
    """Computes `softmax(scale * q·kᵀ) · v` in memory linear in the sequence length.

    Query `i` stands at key position `i + q_offset`. A query that is padding or sees no key has
    output 0, lse `-inf` and gradient 0. Padding never reaches a result, even if it holds NaN. That is what
    lies outside the lengths, has a negative segment id, or is hidden by a `mask` without a query axis.

    Args:
        q: `[*batch, queries, heads, dim]` in bfloat16, float16, float32 or float8_e4m3fn, with
            `dim <= 512`.
        k: `[*batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`, as in GQA and MQA.
        v: `[*batch, keys, kv_heads, v_dim]`, with `v_dim <= 512`. None for latent attention.
        v_dim: for latent attention (MLA), where `v` is None and the values are the first `v_dim` columns of
            k. `dim` may then be up to 576, and `v_descale` is `k_descale` by default.
        q_lengths: `[*batch]`. Queries from this index on are padding.
        kv_lengths: `[*batch]`. Keys from this index on are padding.
        kv_starts: `[*batch]`. Keys before this index are padding.
        q_offset: an int or `[*batch]`. The default, `keys - queries`, aligns the last query with the
            last key. 0 aligns the first with the first, as `jax.nn.dot_product_attention` does.
        segment_ids: `[*batch, queries]`, or a tuple of that and `[*batch, keys]`. A query sees the keys
            with its own id. A negative id is padding.
        bias: added to the scores, after the softcap. It broadcasts to `[*batch, heads, queries, keys]`.
        causal: whether to hide the keys after a query's position.
        window: `(left, right)`, how far a query sees from its position, inclusive. None leaves a
            side open. The bounds may be traced.
        scale: a scalar, by default `dim ** -0.5`. It may be traced.
        softcap: bounds the scaled scores, as `softcap * tanh(score / softcap)`.
        alibi_slopes: `[heads]` or `[*batch, heads]`. Adds `-slope * abs(position - key)` to the scores.
        sinks: `[heads]`. A logit that joins each row's softmax and has no value.
        mask: booleans that broadcast to `[*batch, heads, queries, keys]`, or a function from
            `(batch, head, q, kv)` to one, or its `block_mask`. False hides a key.
        score_mod: from `(score, batch, head, q, kv)` to the score that the softmax gets, after the softcap,
            the bias and ALiBi. In both functions `q` is a position, and `batch` counts over all batch axes.
        dropout_rate: the share of the weights to drop. The others are divided by `1 - dropout_rate`.
        dropout_key: a key of `jax.random`. `dropout_mask` tells which weights it keeps.
        batch_ids: `[*batch]`. The number by which dropout knows each sequence, by default its index.
        head_ids: `[heads]`. The same for heads. Equal ids drop the same weights.
        q_descale, k_descale, v_descale: for inputs in fp8, factors that broadcast to `[*batch, kv_heads]`.
            See `quantize_fp8`. Such inputs need all three. Pass 1.0 for values that are not scaled.
        deterministic: whether the gradients must have the same bits on every run.
        precision: as in `jax.lax.dot`. A level below the highest lets float32 be multiplied in TF32.
        out_dtype: the dtype of q (the default), or float32. In fp8, bfloat16 (the default), float16
            or float32.
        return_lse: whether to return the log-sum-exp of each row's scores too.
        return_max: whether to return each row's largest visible score too, as QK-clip needs.
        backend: "hopper", "ampere" or "portable". None picks the fastest that supports the call.

    Returns:
        The output, `[*batch, queries, heads, v_dim]`. With `return_lse`, a pair of that and the
        natural log-sum-exp, `[*batch, queries, heads]` in float32. Both are differentiable in every
        array of floats, also those that `score_mod` closes over. A call in fp8 has no derivative.
        With `return_max` the maximum comes last. It is shaped as the lse, and has no gradient.
    """
    v, latent = latent_values(k, v, v_dim)
    call = dense_call(q, k, v, latent=latent, mask=mask, score_mod=score_mod, **options)
    return flash_attention(*call, arguments.flag("return_lse", return_lse))


def dense_call(
    q: Any, k: Any, v: Any, *, segment_ids: Any = None, bias: Any = None, mask: Any = None, **options: Any
) -> Call:
    """Checks the arguments of `attention`, with v and `latent` from `latent_values`."""
    latent = options.pop("latent", False)
    q, k, v = arguments.check_tensors(q, k, v, packed=False, fp8=True, latent=latent)
    batch, (queries, heads), keys = q.shape[:-3], q.shape[-3:-1], k.shape[-3]
    function, mask = (mask, None) if callable(mask) else (None, mask)
    lengths = take(options, "q_lengths", "kv_lengths", "kv_starts", "q_offset")
    descales = take_descales(options, latent)
    spec, extras = check_options(q, batch, "*batch", mask=function, **options)
    members = arguments.per_sequence(batch, "[*batch]", **lengths)
    members |= check_descales(q, descales, (*batch, k.shape[-2]), "[*batch, kv_heads]")
    scores = (*batch, heads, queries, keys), "[*batch, heads, q, kv]"
    if isinstance(function, BlockMask):
        members |= fit(function, scores[0], members.get("q_offset"))

    bounds = (spec.window_left, spec.window_right, extras.window_left, extras.window_right)
    uses_positions = spec.causal or any(x is not None for x in bounds)
    uses_positions |= any(option.uses_positions for option in options_on(spec, extras))
    uses_positions |= any("q" in x.arguments for x in spec.functions)
    if uses_positions and "kv_lengths" in members and members.get("q_offset") is None and queries != keys:
        raise ValueError(
            f"With {queries} queries, {keys} keys and kv_lengths, causal, window, ALiBi and functions need a "
            f"q_offset. Pass q_offset=kv_lengths - {queries} if the queries are each sequence's last "
            "tokens, or q_offset=0 if they are its first."
        )

    if segment_ids is not None:
        members |= _segment_ids(segment_ids, batch, queries, keys)
    if bias is not None:
        if (bias := arguments.as_array("bias", bias)).dtype == bool:
            raise TypeError("bias must hold real numbers, but is boolean. Pass it as mask.")
        members["bias"] = arguments.reals("bias", bias, *scores)
    if mask is not None:
        members["mask"] = mask = arguments.as_array("mask", mask)
        if mask.dtype != bool:
            raise TypeError(f"mask must be boolean, True where a key is seen, but has dtype {mask.dtype}.")
        arguments.check_broadcasts("mask", mask, *scores)
    extras = check_values(extras._replace(**members), queries, keys)
    check_extents(spec.functions, math.prod(batch), extras, queries, keys)
    return Call(promise_latent(spec, k, v, latent), q, k, v, extras)


def _segment_ids(ids: Any, batch: tuple[int, ...], queries: int, keys: int) -> dict[str, Any]:
    paired = isinstance(ids, tuple) and len(ids) == 2 and not any(map(np.isscalar, ids))
    if isinstance(ids, list) and len(ids) == 2 and all(getattr(x, "ndim", 0) for x in ids):
        raise TypeError(
            "segment_ids is a list of two arrays. Make it a tuple (query ids, key ids), or stack them."
        )
    if not paired and queries != keys:
        raise ValueError(
            f"With {queries} queries and {keys} keys, segment_ids must be a tuple (query ids, key ids)."
        )
    members = {}
    for side, (member, rows, axis) in enumerate((("q", queries, "queries"), ("kv", keys, "keys"))):
        name = f"segment_ids[{side}]" if paired else "segment_ids"
        members[f"{member}_segment_ids"] = x = arguments.integers(name, ids[side] if paired else ids)
        if x.shape[-1:] != (rows,):
            raise ValueError(f"{name} has shape {x.shape}, but needs an id for each of the {rows} {axis}.")
        arguments.check_broadcasts(name, x, (*batch, rows), f"[*batch, {axis}]")
    return members


@with_keywords
def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers | None = None,
    *,
    v_dim: int | None = None,
    mask: Callable[..., Any] | None = None,
    score_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    **options: Unpack[PackedOptions[ArrayLike, DTypeLike]],
) -> Any:
    """Computes `attention` for each sequence of a packed batch. New lengths compile nothing.

    The last query of a sequence stands at the position of its last key. Tokens that belong to no
    sequence have output 0, lse `-inf` and gradient 0. No sequence reaches another's results, even
    if it holds NaN.

    Args:
        q: `[q_tokens, heads, dim]`, with the dtypes and head dims of `attention`.
        k: `[kv_tokens, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[kv_tokens, kv_heads, v_dim]`, or None with `v_dim`, as in `attention`.
        cu_seqlens_q: `[sequences + 1]`. Sequence `s` has the queries from `cu_seqlens_q[s]` up to
            `cu_seqlens_q[s + 1]`.
        cu_seqlens_k: the same for the keys. By default it is `cu_seqlens_q`.
        mask: from `(sequence, head, q, kv)` to whether the key is seen. `q` and `kv` are positions within
            the sequence.
        score_mod: from `(score, sequence, head, q, kv)` to the score that the softmax gets, after the
            softcap and ALiBi.
        return_lse: whether to return the log-sum-exp of each row's scores too.
        **options: as in `attention`, with `[sequences]` for `[*batch]`. `kv_starts` and `kv_lengths` count
            within each sequence.

    Returns:
        The output, `[q_tokens, heads, v_dim]`. With `return_lse`, a pair of that and the natural
        log-sum-exp, `[q_tokens, heads]` in float32. Both are differentiable in every
        array of floats, also those that `score_mod` closes over. A call in fp8 has no derivative.
    """
    v, latent = latent_values(k, v, v_dim)
    own = dict(latent=latent, mask=mask, score_mod=score_mod)
    call = packed_call(q, k, v, cu_seqlens_q, cu_seqlens_k, **own, **options)
    return flash_attention(*call, arguments.flag("return_lse", return_lse))


def packed_call(q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any = None, **options: Any) -> Call:
    """Checks the arguments of `varlen_attention`, with v and `latent` from `latent_values`."""
    latent = options.pop("latent", False)
    q, k, v = arguments.check_tensors(q, k, v, packed=True, fp8=True, latent=latent)
    q_tokens, kv_tokens = q.shape[0], k.shape[0]
    if cu_seqlens_k is None and q_tokens != kv_tokens:
        raise ValueError(f"cu_seqlens_k is needed, because q has {q_tokens} tokens and k has {kv_tokens}.")
    cu_seqlens_q = arguments.offsets("cu_seqlens_q", cu_seqlens_q)
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else arguments.offsets("cu_seqlens_k", cu_seqlens_k)
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must describe the same number of sequences, but have shapes "
            f"{cu_seqlens_q.shape} and {cu_seqlens_k.shape}."
        )
    sequences = cu_seqlens_q.shape[0] - 1
    lengths, descales = take(options, "kv_lengths", "kv_starts"), take_descales(options, latent)
    spec, extras = check_options(q, (sequences,), "sequences", **options)
    members = arguments.per_sequence((sequences,), "[sequences]", **lengths)
    members |= check_descales(q, descales, (sequences, k.shape[-2]), "[sequences, kv_heads]")
    extras = extras._replace(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **members)
    extras = check_values(extras, q_tokens, kv_tokens)
    check_extents(spec.functions, sequences, extras)
    return Call(promise_latent(spec, k, v, latent), q, k, v, extras)
