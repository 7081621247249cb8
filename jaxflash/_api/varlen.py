"""Attention over sequences that are packed end to end."""

from collections.abc import Callable
from typing import Any, Unpack

from jax.typing import ArrayLike, DTypeLike

from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import Integers, check_descales, take
from jaxflash._api.checks.lengths import check_values
from jaxflash._api.checks.mask_extents import check_extents
from jaxflash._api.checks.options import check_options
from jaxflash._core.keywords import PackedOptions, with_keywords
from jaxflash._core.spec import DESCALES
from jaxflash._transforms.jit import Call, flash_attention


@with_keywords
def varlen_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers | None = None,
    *,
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
        q: `[q_tokens, heads, dim]` in bfloat16, float16, float32 or float8_e4m3fn, with
            `dim <= 512`.
        k: `[kv_tokens, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[kv_tokens, kv_heads, v_dim]`, with `v_dim <= 512`.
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
    call = packed_call(q, k, v, cu_seqlens_q, cu_seqlens_k, mask=mask, score_mod=score_mod, **options)
    return flash_attention(*call, arguments.flag("return_lse", return_lse))


def packed_call(q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any = None, **options: Any) -> Call:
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
    lengths, descales = take(options, "kv_lengths", "kv_starts"), take(options, *DESCALES)
    spec, extras = check_options(q, (sequences,), "sequences", **options)
    members = arguments.per_sequence((sequences,), "[sequences]", **lengths)
    members |= check_descales(q, descales, (sequences, k.shape[-2]), "[sequences, kv_heads]")
    extras = extras._replace(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **members)
    extras = check_values(extras, q_tokens, kv_tokens)
    check_extents(spec.functions, sequences, extras)
    return Call(spec, q, k, v, extras)
