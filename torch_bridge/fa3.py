"""FlashAttention-3's `flash_attn_interface`, with its signatures, defaults and results.

Unlike flash-attn 2's functions, these have no dropout and no ALiBi, and their fourth argument is the scale.
"""

from typing import Any

import torch
from torch import Tensor

from jaxflash import PagedPlan
from torch_bridge._adapters.fa3 import arguments, attention, cache
from torch_bridge._adapters.fa3.arguments import Sequences
from torch_bridge._adapters.flash_attn import results
from torch_bridge._adapters.flash_attn.arguments import (
    DENSE,
    QKV_NAMES,
    Length,
    Names,
    WindowSize,
    check_axes,
    unpack,
)
from torch_bridge._adapters.flash_attn.pages import CACHE
from torch_bridge._adapters.flash_attn.scheduling import get_scheduler_metadata
from torch_bridge._api.merge import merge_attention
from torch_bridge._runtime.arguments import Reals, common_device, number

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_NAMES = {
    "scale": "softmax_scale",
    "q_lengths": "seqused_q",
    "kv_lengths": "seqused_k",
    "kv_starts": "leftpad_k",
    "k_pages": "k",
    "v_pages": "v",
}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over a dense batch. The last query stands at the position of the last key.

    Args:
        q: `[batch, queries, heads, dim]`.
        k: `[batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[batch, keys, kv_heads, v_dim]`.
        softmax_scale: the factor on a score, by default `dim ** -0.5`, or with `qv` `(dim + v_dim) ** -0.5`.
        causal: whether to hide the keys after a query's position.
        qv: `[batch, queries, heads, v_dim]`, for latent attention (MLA). A score is then `q·k + qv·v`.
        q_descale: with `k_descale` and `v_descale`, the factors on inputs in fp8. Each broadcasts to
            `[batch, kv_heads]`, and is 1 by default.
        window_size: how far a query sees to the left and to the right, inclusive. -1 leaves a side open.
        attention_chunk: if positive, a query sees only the chunk of so many keys that it stands in.
        softcap: if positive, bounds the scaled scores as `softcap * tanh(score / softcap)`.
        num_splits: in inference, cuts every sequence's keys into so many parts. 0 chooses by length.
        pack_gqa: is left to the kernels.
        deterministic: whether the gradients must have the same bits on every run.
        sm_margin: in inference, how many SMs to leave free.
        return_attn_probs: whether to return `(out, lse)`.

    Returns:
        The output, `[batch, queries, heads, v_dim]`, in bfloat16 for inputs in fp8. The lse is
        `[batch, heads, queries]`.
    """
    options = arguments.options(
        q, k, softmax_scale, causal, window_size, softcap, q_descale, k_descale, v_descale
    )
    options |= {"deterministic": deterministic, "return_lse": bool(return_attn_probs)}
    sequences = Sequences(attention_chunk=arguments.chunk_size(attention_chunk))
    with Names(_NAMES):
        return attention.forward(
            q, k, v, qv, sequences, arguments.tuning(num_splits, pack_gqa, sm_margin), options
        )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on the parts of `qkv`.

    Args:
        qkv: `[batch, seq, 3, heads, dim]`, or for GQA `[batch, seq, num_heads_q + 2 * kv_heads, dim]`.
    """
    if num_heads_q is None or getattr(qkv, "ndim", None) == 5:
        q, k, v = unpack("qkv", qkv, DENSE)
    else:
        check_axes(DENSE, qkv=qkv)
        heads = number("num_heads_q", num_heads_q)
        if not 0 < heads < qkv.shape[2] or (qkv.shape[2] - heads) % 2:
            raise ValueError(
                f"qkv has {qkv.shape[2]} heads, which is not num_heads_q={heads} + 2 * kv_heads."
            )
        q, k, v = qkv.split([heads, *[(qkv.shape[2] - heads) // 2] * 2], 2)
    scores = (
        softmax_scale,
        causal,
        None,
        q_descale,
        k_descale,
        v_descale,
        window_size,
        attention_chunk,
        softcap,
    )
    with Names(QKV_NAMES):
        return flash_attn_func(q, k, v, *scores, 1, None, deterministic, sm_margin, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: Length | None,
    max_seqlen_k: Length | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for each sequence of a packed batch.

    Args:
        q: `[q_tokens, heads, dim]`, like `qv`.
        k: `[kv_tokens, kv_heads, dim]`, like v.
        cu_seqlens_q: `[batch + 1]`, where each sequence's queries start, and where the last one's end. If it
            is None, q is a dense batch.
        cu_seqlens_k: the same for the keys.
        max_seqlen_q: is not needed, nor is `max_seqlen_k`.
        seqused_q: `[batch]`. Only so many of a sequence's queries exist, and the last of those stands at its
            last key. The others get output 0, lse `-inf` and gradient 0.
        seqused_k: `[batch]`. Only so many of its keys exist.

    Returns:
        The output, `[q_tokens, heads, v_dim]`. With `return_attn_probs`, also the lse as `[heads, q_tokens]`.
    """
    options = arguments.options(
        q, k, softmax_scale, causal, window_size, softcap, q_descale, k_descale, v_descale
    )
    options |= {"deterministic": deterministic, "return_lse": bool(return_attn_probs)}
    chunk = arguments.chunk_size(attention_chunk)
    sequences = Sequences(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, None, chunk)
    with Names(_NAMES):
        return attention.forward(
            q, k, v, qv, sequences, arguments.tuning(num_splits, pack_gqa, sm_margin), options
        )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Length | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: Length | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: PagedPlan | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the cache in place, and attends over it. There is no derivative.

    `flash_attn_func` describes the options, and `torch_bridge.flash_attn_with_kvcache` the cache.

    Args:
        qv: reads the cache where it lies if `v_cache` and `k_cache` are the first and the last columns of one
            tensor. Any other pair is copied in each call.
        page_table: `[batch, pages]`, each sequence's pages in order.
        cu_seqlens_q: `[batch + 1]`, for q and `qv` that are packed as `[tokens, heads, dim]`.
        cu_seqlens_k_new: the same for k and v.
        rotary_seqlens: `[batch]`, the position at which each sequence's first new key and first query turn.
            By default it is `cache_seqlens`.
        attention_chunk: chunks count from `cache_leftpad`.

    Returns:
        The output, shaped as q with `v_dim` for its last axis. With `return_softmax_lse`, four tensors: that,
        the lse, and two empty ones in place of the accumulators of split-KV.
    """
    check_axes(CACHE, k_cache=k_cache)
    descales = q_descale, k_descale, v_descale
    options = arguments.options(q, k_cache, softmax_scale, causal, window_size, softcap, *descales)
    rotary = rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens, max_seqlen_q
    result = cache.step(
        q,
        qv,
        cache.Cache(k_cache, v_cache, page_table, cache_batch_idx),
        cache.NewTokens(k, v, cu_seqlens_k_new, *rotary),
        Sequences(
            cu_seqlens_q, None, None, cache_seqlens, cache_leftpad, arguments.chunk_size(attention_chunk)
        ),
        scheduler_metadata,
        arguments.tuning(num_splits, pack_gqa, sm_margin),
        options | {"return_lse": bool(return_softmax_lse)},
    )
    return _with_accumulators(*result) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`merge_attention` of parts that are stacked: the `(out, lse)` of attention over all their keys.

    Args:
        out_partial: `[splits, batch, queries, heads, v_dim]`.
        lse_partial: `[splits, batch, queries, heads]`. The lse that results has the heads last too.
        out: a buffer to write into and return.
        out_dtype: by default that of `out`, or else of `out_partial`.
    """
    common_device(out_partial=out_partial, lse_partial=lse_partial)
    if lse_partial.shape != out_partial.shape[:-1] or lse_partial.ndim < 2 or not lse_partial.shape[0]:
        raise ValueError(
            "out_partial must be [splits, batch, queries, heads, v_dim] with a split at least, and "
            f"lse_partial the same without v_dim, but they are {tuple(out_partial.shape)} and "
            f"{tuple(lse_partial.shape)}."
        )
    parts = zip(out_partial.unbind(), lse_partial.unbind(), strict=True)
    merged, lse = merge_attention(*parts, out_dtype=out_dtype or getattr(out, "dtype", None))
    return _deliver("out", merged, out), lse


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: Length | None = None,
    max_seqlen_k: Length | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: PagedPlan | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Any of the forwards, as libraries of ring attention call it. It has the cache call's four results."""
    window = window_size_left, window_size_right
    options = arguments.options(q, k, softmax_scale, causal, window, softcap, q_descale, k_descale, v_descale)
    options["return_lse"], tuning = True, arguments.tuning(num_splits, pack_gqa, sm_margin)
    chunk = arguments.chunk_size(attention_chunk)
    sequences = Sequences(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, leftpad_k, chunk)
    new = k_new, v_new, cu_seqlens_k_new, rotary_cos, rotary_sin
    if all([x is None for x in (*new, page_table, kv_batch_idx)]):
        with Names(_NAMES):
            out, lse = attention.forward(q, k, v, qv, sequences, tuning, options)
    elif cu_seqlens_k is not None:
        raise ValueError("cu_seqlens_k describes packed keys, but the other arguments call for a cache.")
    else:
        tokens = cache.NewTokens(*new, rotary_interleaved, seqlens_rotary, max_seqlen_q)
        pages = cache.Cache(k, v, page_table, kv_batch_idx)
        out, lse = cache.step(q, qv, pages, tokens, sequences, scheduler_metadata, tuning, options)
    return _with_accumulators(_deliver("out_", out, out_), lse)


@torch.no_grad()
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: Length | None = None,
    max_seqlen_k: Length | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes `dq`, `dk` and `dv`, and returns `softmax_d` as `ops.mha_bwd` or `ops.mha_varlen_bwd` does.

    `sequed_q` and `sequed_k` are FlashAttention-3's spellings of `seqused_q` and `seqused_k`.
    """
    window = window_size_left, window_size_right
    options = arguments.options(q, k, softmax_scale, is_causal, window, softcap, None, None, None)
    options["deterministic"], sequences = (
        deterministic,
        Sequences(cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k),
    )
    attention.warn_of_margin(sm_margin)
    with Names(_NAMES | {"lse": "softmax_lse"}):
        attention.backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), sequences, options)
    if cu_seqlens_q is None:
        return results.dense_softmax_d(dout, out, 0.0)
    return results.packed_softmax_d(dout, out, 0.0, cu_seqlens_q)


def _deliver(name: str, result: Tensor, buffer: Tensor | None) -> Tensor:
    results.check_buffer(name, buffer, result, result.shape[-1])
    return result if buffer is None else buffer.copy_(result)


def _with_accumulators(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return out, lse, lse.new_empty(0), lse.new_empty(0)
