"""`flash_attn_varlen_func` and its packed forms."""

from typing import Any

import torch

from torch_bridge._adapters.flash_attn import arguments, pages, probabilities
from torch_bridge._adapters.flash_attn.arguments import OFFSETS, PACKED, Length, Names, WindowSize
from torch_bridge._api.attention import varlen_attention
from torch_bridge._api.dropout import draw_dropout_key
from torch_bridge._runtime.arguments import Reals

_NAMES = arguments.OPTION_NAMES | {"kv_lengths": "cu_seqlens_k.diff()"}
_QKV_NAMES = arguments.QKV_NAMES | {"cu_seqlens_q": "cu_seqlens", "cu_seqlens_k": "cu_seqlens"}


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
    q_descale: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
) -> Any:
    """`varlen_attention` under flash-attn 2's signature. `flash_attn_func` describes the options.

    Args:
        q: `[q_tokens, heads, dim]`.
        k: `[kv_tokens, kv_heads, dim]`, or with `block_table` `[blocks, block_size, kv_heads, dim]`.
        v: the same with `v_dim`.
        cu_seqlens_q: `[batch + 1]`, where each sequence's queries start, and where the last one's end.
        cu_seqlens_k: the same for the keys. With `block_table`, only its differences count.
        max_seqlen_q: gives `S_dmask` its rows. Nothing else reads it.
        max_seqlen_k: the same for its columns.
        block_table: `[batch, blocks]`, each sequence's blocks in order. Such a call is for inference.

    Returns:
        The output, `[q_tokens, heads, v_dim]`. With `return_attn_probs`, also the lse as
        `[heads, q_tokens]`, and `S_dmask`.
    """
    arguments.check_axes(PACKED, q=q)
    options = arguments.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"cu_seqlens_q": cu_seqlens_q, "return_lse": bool(return_attn_probs)}
    options |= arguments.descale_options(q, q_descale, k_descale, v_descale)
    with Names(_NAMES):
        if block_table is not None:
            options["kv_lengths"] = pages.key_counts(k, v, block_table, cu_seqlens_q, cu_seqlens_k)
        if block_table is not None and not dropout_p:
            result = pages.attend(q, k, v, block_table, **options)
        else:
            if block_table is not None:
                k, v, cu_seqlens_k = pages.gather(q, k, v, block_table, options)
            arguments.check_axes(OFFSETS, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
            key = draw_dropout_key(q.device) if return_attn_probs and dropout_p else None
            options |= {"cu_seqlens_k": cu_seqlens_k, "dropout_rate": dropout_p, "dropout_key": key}
            result = varlen_attention(q, k, v, deterministic=deterministic, **options)
    if not return_attn_probs:
        return result
    signed = probabilities.packed(q, k, max_seqlen_q, max_seqlen_k, options) if dropout_p else q.new_empty(0)
    return result[0], arguments.heads_first(result[1]), signed


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on the parts of `qkv`, which is `[tokens, 3, heads, dim]`."""
    q, k, v = arguments.unpack("qkv", qkv, PACKED)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    with Names(_QKV_NAMES):
        return flash_attn_varlen_func(
            q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, return_attn_probs
        )


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on q and the parts of `kv`, which is `[kv_tokens, 2, kv_heads, dim]`."""
    k, v = arguments.unpack("kv", kv, PACKED)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    with Names(arguments.KV_NAMES):
        return flash_attn_varlen_func(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, return_attn_probs
        )
