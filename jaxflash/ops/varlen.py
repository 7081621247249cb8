"""Attention over sequences that are packed end to end."""

from typing import Any

from jax.typing import ArrayLike, DTypeLike

from jaxflash.call import Call, flash_attention
from jaxflash.ops import arguments
from jaxflash.ops.arguments import Integers, Window
from jaxflash.ops.values import check_values
from jaxflash.spec import Backend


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
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Computes `attention` for each sequence of a packed batch. New lengths compile nothing.

    The last query of a sequence stands at the position of its last key. Tokens that belong to no
    sequence have output 0, lse `-inf` and gradient 0. No sequence reaches another's results, even
    if it holds NaN.

    Args:
        q: `[q_tokens, heads, dim]` in bfloat16, float16 or float32, with `dim <= 256`.
        k: `[kv_tokens, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[kv_tokens, kv_heads, v_dim]`, with `v_dim <= 256`.
        cu_seqlens_q: `[sequences + 1]`. Sequence `s` has the queries from `cu_seqlens_q[s]` up to
            `cu_seqlens_q[s + 1]`.
        cu_seqlens_k: the same for the keys. By default it is `cu_seqlens_q`.
        kv_lengths: `[sequences]`. A sequence's keys from this index on are padding.
        kv_starts: `[sequences]`. A sequence's keys before this index are padding.
        causal: whether to hide the keys after a query's position.
        window: `(left, right)`, how far a query sees from its position, inclusive. None leaves a
            side open. The bounds may be traced.
        scale: a scalar, by default `dim ** -0.5`. It may be traced, and is then differentiable.
        out_dtype: the dtype of q (the default), or float32.
        return_lse: whether to return the log-sum-exp of each row's scores too.
        backend: "hopper" or "portable". None picks the fastest that supports the call.

    Returns:
        The output, `[q_tokens, heads, v_dim]`. With `return_lse`, a pair of that and the natural
        log-sum-exp, `[q_tokens, heads]` in float32. Both are differentiable.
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
    **options: Any,
) -> Call:
    """Checks the arguments of `varlen_attention`."""
    q, k, v = arguments.check_tensors(q, k, v, packed=True)
    spec, extras = arguments.check_options(q, **options)
    q_tokens, kv_tokens = q.shape[0], k.shape[0]
    if cu_seqlens_k is None and q_tokens != kv_tokens:
        raise ValueError(f"cu_seqlens_k is needed, because q has {q_tokens} tokens and k has {kv_tokens}.")
    cu_seqlens_q = _offsets("cu_seqlens_q", cu_seqlens_q)
    cu_seqlens_k = cu_seqlens_q if cu_seqlens_k is None else _offsets("cu_seqlens_k", cu_seqlens_k)
    if cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise ValueError(
            "cu_seqlens_q and cu_seqlens_k must describe the same number of sequences, but have shapes "
            f"{cu_seqlens_q.shape} and {cu_seqlens_k.shape}."
        )
    sequences = cu_seqlens_q.shape[0] - 1
    members = arguments.per_sequence((sequences,), "[sequences]", kv_lengths=kv_lengths, kv_starts=kv_starts)
    extras = extras._replace(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **members)
    return Call(spec, q, k, v, check_values(extras, q_tokens, kv_tokens))


def _offsets(name: str, x: Any) -> Any:
    x = arguments.integers(name, x)
    if x.ndim != 1 or x.size == 0:
        raise ValueError(f"{name} must be [sequences + 1], such as [0, 3, 8], but has shape {x.shape}.")
    return x
