"""Attention over a dense batch."""

from typing import Any

from jax.typing import ArrayLike, DTypeLike

from jaxflash.call import Call, flash_attention
from jaxflash.ops import arguments
from jaxflash.ops.arguments import Integers, Window
from jaxflash.ops.values import check_values
from jaxflash.spec import Backend


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    q_lengths: Integers | None = None,
    kv_lengths: Integers | None = None,
    kv_starts: Integers | None = None,
    q_offset: Integers | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Computes `softmax(scale * q·kᵀ) · v` in memory linear in the sequence length.

    Query `i` stands at key position `i + q_offset`. A query that is padding or sees no key has
    output 0, lse `-inf` and gradient 0. Padding never reaches a result, even if it holds NaN.

    Args:
        q: `[*batch, queries, heads, dim]` in bfloat16, float16 or float32, with `dim <= 256`.
        k: `[*batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[*batch, keys, kv_heads, v_dim]`, with `v_dim <= 256`.
        q_lengths: `[*batch]`. Queries from this index on are padding.
        kv_lengths: `[*batch]`. Keys from this index on are padding.
        kv_starts: `[*batch]`. Keys before this index are padding.
        q_offset: an int or `[*batch]`. The default, `keys - queries`, aligns the last query with the
            last key. 0 aligns the first with the first, as `jax.nn.dot_product_attention` does.
        causal: whether to hide the keys after a query's position.
        window: `(left, right)`, how far a query sees from its position, inclusive. None leaves a
            side open. The bounds may be traced.
        scale: a scalar, by default `dim ** -0.5`. It may be traced, and is then differentiable.
        mask: booleans that broadcast to `[*batch, heads, queries, keys]`. False hides a key.
        out_dtype: the dtype of q (the default), or float32.
        return_lse: whether to return the log-sum-exp of each row's scores too.
        backend: "hopper" or "portable". None picks the fastest that supports the call.

    Returns:
        The output, `[*batch, queries, heads, v_dim]`. With `return_lse`, a pair of that and the
        natural log-sum-exp, `[*batch, queries, heads]` in float32. Both are differentiable.
    """
    call = dense_call(
        q,
        k,
        v,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        kv_starts=kv_starts,
        q_offset=q_offset,
        mask=mask,
        causal=causal,
        window=window,
        scale=scale,
        out_dtype=out_dtype,
        backend=backend,
    )
    return flash_attention(*call, arguments.flag("return_lse", return_lse))


def dense_call(
    q: Any,
    k: Any,
    v: Any,
    *,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    kv_starts: Any = None,
    q_offset: Any = None,
    mask: Any = None,
    **options: Any,
) -> Call:
    """Checks the arguments of `attention`."""
    q, k, v = arguments.check_tensors(q, k, v, packed=False)
    spec, extras = arguments.check_options(q, **options)
    batch, (queries, heads), keys = q.shape[:-3], q.shape[-3:-1], k.shape[-3]
    members = arguments.per_sequence(
        batch, "[*batch]", q_lengths=q_lengths, kv_lengths=kv_lengths, kv_starts=kv_starts, q_offset=q_offset
    )

    bounds = (spec.window_left, spec.window_right, extras.window_left, extras.window_right)
    uses_positions = spec.causal or any(bound is not None for bound in bounds)
    if uses_positions and kv_lengths is not None and q_offset is None and queries != keys:
        raise ValueError(
            f"With {queries} queries, {keys} keys and kv_lengths, causal and window need a q_offset. "
            f"Pass q_offset=kv_lengths - {queries} if the queries are each sequence's last tokens, "
            "or q_offset=0 if they are its first."
        )

    if mask is not None:
        members["mask"] = mask = arguments.as_array("mask", mask)
        if mask.dtype != bool:
            raise TypeError(f"mask must be boolean, True where a key is seen, but has dtype {mask.dtype}.")
        arguments.check_broadcasts("mask", mask, (*batch, heads, queries, keys), "[*batch, heads, q, kv]")
    return Call(spec, q, k, v, check_values(extras._replace(**members), queries, keys))
