"""Attention over sequences that are packed end to end."""

from collections.abc import Callable
from typing import Any

from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import Integers, Window
from jaxflash._api.checks.descales import check_descales
from jaxflash._api.checks.lengths import check_values
from jaxflash._api.checks.mask_extents import check_extents
from jaxflash._api.checks.options import check_options
from jaxflash._core.spec import Backend
from jaxflash._transforms.jit import Call, flash_attention


def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers | None = None,
    *,
    kv_lengths: Integers | None = None,
    kv_starts: Integers | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    mask: Callable[..., Any] | None = None,
    score_mod: Callable[..., Any] | None = None,
    dropout_rate: float = 0.0,
    dropout_key: ArrayLike | None = None,
    batch_ids: Integers | None = None,
    head_ids: Integers | None = None,
    q_descale: ArrayLike | None = None,
    k_descale: ArrayLike | None = None,
    v_descale: ArrayLike | None = None,
    deterministic: bool = False,
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Computes `attention` for each sequence of a packed batch. New lengths compile nothing.

    The last query of a sequence stands at the position of its last key. Tokens that belong to no
    sequence have output 0, lse `-inf` and gradient 0. No sequence reaches another's results, even
    if it holds NaN.

    Args:
        q: `[q_tokens, heads, dim]` in bfloat16, float16, float32 or float8_e4m3fn, with
            `dim <= 512`.
        k: `[kv_tokens, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[kv_tokens, kv_heads, v_dim]`, with `v_dim <= 512`.
        cu_seqlens_q: `[sequences + 1]`. Sequence `s` has the queries from `cu_seqlens_q[s]` up to
            `cu_seqlens_q[s + 1]`.
        cu_seqlens_k: the same for the keys. By default it is `cu_seqlens_q`.
        kv_lengths: `[sequences]`. A sequence's keys from this index on are padding.
        kv_starts: `[sequences]`. A sequence's keys before this index are padding.
        causal: whether to hide the keys after a query's position.
        window: `(left, right)`, how far a query sees from its position, inclusive. None leaves a
            side open. The bounds may be traced.
        scale: a scalar, by default `dim ** -0.5`. It may be traced.
        softcap: bounds the scaled scores, as `softcap * tanh(score / softcap)`.
        alibi_slopes: `[heads]` or `[sequences, heads]`. Adds `-slope * abs(position - key)` to the scores.
        sinks: `[heads]`. A logit that joins each row's softmax and has no value.
        mask: from `(sequence, head, q, kv)` to whether the key is seen. `q` and `kv` are positions within
            the sequence.
        score_mod: from `(score, sequence, head, q, kv)` to the score that the softmax gets, after the
            softcap and ALiBi.
        dropout_rate: the share of the weights to drop. The others are divided by `1 - dropout_rate`.
        dropout_key: a key of `jax.random`. `dropout_mask` tells which weights it keeps.
        batch_ids: `[sequences]`. The number by which dropout knows each sequence, by default its index.
        head_ids: `[heads]`. The same for heads. Equal ids drop the same weights.
        q_descale: for inputs in fp8, a factor on q that broadcasts to `[sequences, kv_heads]`. See
            `quantize_fp8`. Such inputs need all three. Pass 1.0 for values that are not scaled.
        k_descale: the same for k.
        v_descale: the same for v.
        deterministic: whether the gradients must have the same bits on every run.
        precision: as in `jax.lax.dot`. A level below the highest lets float32 be multiplied in TF32.
        out_dtype: the dtype of q (the default), or float32. In fp8, bfloat16 (the default), float16
            or float32.
        return_lse: whether to return the log-sum-exp of each row's scores too.
        backend: "hopper" or "portable". None picks the fastest that supports the call.

    Returns:
        The output, `[q_tokens, heads, v_dim]`. With `return_lse`, a pair of that and the natural
        log-sum-exp, `[q_tokens, heads]` in float32. Both are differentiable in every
        array of floats, also those that `score_mod` closes over. A call in fp8 has no derivative.
    """
    call = packed_call(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        kv_lengths=kv_lengths,
        kv_starts=kv_starts,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        mask=mask,
        score_mod=score_mod,
        dropout_rate=dropout_rate,
        dropout_key=dropout_key,
        batch_ids=batch_ids,
        head_ids=head_ids,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        deterministic=deterministic,
        precision=precision,
        out_dtype=out_dtype,
        backend=backend,
    )
    return flash_attention(*call, arguments.flag("return_lse", return_lse))


def packed_call(
    q: Any,
    k: Any,
    v: Any,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any = None,
    *,
    kv_lengths: Any = None,
    kv_starts: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    **options: Any,
) -> Call:
    """Checks the arguments of `varlen_attention`."""
    q, k, v = arguments.check_tensors(q, k, v, packed=True, fp8=True)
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
    spec, extras = check_options(q, (sequences,), "sequences", **options)
    members = arguments.per_sequence((sequences,), "[sequences]", kv_lengths=kv_lengths, kv_starts=kv_starts)
    descales = q_descale, k_descale, v_descale
    members |= check_descales(q, descales, (sequences, k.shape[-2]), "[sequences, kv_heads]")
    extras = extras._replace(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **members)
    extras = check_values(extras, q_tokens, kv_tokens)
    check_extents(spec.functions, sequences, extras)
    return Call(spec, q, k, v, extras)
