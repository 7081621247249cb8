"""`flash_attn_func` and its packed forms."""

from typing import Any

import torch

from torch_bridge._adapters.flash_attn import arguments, probabilities
from torch_bridge._adapters.flash_attn.arguments import DENSE, Names, WindowSize
from torch_bridge._api.attention import flash_attn
from torch_bridge._api.dropout import draw_dropout_key
from torch_bridge._runtime.arguments import Reals


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    q_descale: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
) -> Any:
    """`flash_attn` under flash-attn 2's signature. The last query stands at the position of the last key.

    Args:
        q: `[batch, queries, heads, dim]`.
        k: `[batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[batch, keys, kv_heads, v_dim]`.
        dropout_p: the share of the weights to drop. Pass 0 for evaluation.
        softmax_scale: the factor on `q·k`, by default `dim ** -0.5`.
        causal: whether to hide the keys after a query's position.
        window_size: how far a query sees to the left and to the right, inclusive. -1 leaves a side open.
        softcap: if positive, bounds the scaled scores as `softcap * tanh(score / softcap)`.
        alibi_slopes: `[heads]` or `[batch, heads]`. Adds `-slope * abs(position - key)` to the scores.
        deterministic: whether the gradients must have the same bits on every run.
        return_attn_probs: whether to return `(out, lse, S_dmask)`.
        q_descale: with `k_descale` and `v_descale`, the factors on inputs in fp8, as in FlashAttention-3.
            Each broadcasts to `[batch, kv_heads]`, and is 1 by default.

    Returns:
        The output, `[batch, queries, heads, v_dim]`. The lse is `[batch, heads, queries]`. `S_dmask` is
        empty without dropout. With it, it is `[batch, heads, queries, keys]`, padded to multiples of 128,
        and holds the softmax's weights, negated where they were dropped.
    """
    arguments.check_axes(DENSE, q=q, k=k, v=v)
    options = arguments.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["dropout_rate"] = dropout_p
    options |= arguments.descale_options(q, q_descale, k_descale, v_descale)
    with Names(arguments.OPTION_NAMES):
        if not return_attn_probs:
            return flash_attn(q, k, v, deterministic=deterministic, **options)
        options["dropout_key"] = draw_dropout_key(q.device) if dropout_p else None
        out, lse = flash_attn(q, k, v, deterministic=deterministic, return_lse=True, **options)
    signed = probabilities.dense(q, k, options) if dropout_p else q.new_empty(0)
    return out, arguments.heads_first(lse), signed


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on the parts of `qkv`, which is `[batch, seq, 3, heads, dim]`."""
    q, k, v = arguments.unpack("qkv", qkv, DENSE)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    with Names(arguments.QKV_NAMES):
        return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on q and the parts of `kv`, which is `[batch, keys, 2, kv_heads, dim]`."""
    k, v = arguments.unpack("kv", kv, DENSE)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    with Names(arguments.KV_NAMES):
        return flash_attn_func(q, k, v, *options, return_attn_probs)
