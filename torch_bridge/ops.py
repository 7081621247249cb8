"""The five ops beneath flash-attn 2's Python functions, with their arguments in its order.

They record nothing for autograd. Shapes and options are those of the Python functions. `out`, `dq`, `dk` and
`dv` are optional buffers with any strides, which are written whole and returned.
"""

from typing import Any

import torch
from torch import Generator, Tensor

from torch_bridge._adapters import no_autograd
from torch_bridge._adapters.flash_attn import arguments, pages, probabilities, results, scheduling
from torch_bridge._adapters.flash_attn.arguments import (
    DENSE,
    OFFSETS,
    PACKED,
    Length,
    Names,
    check_axes,
    score_options,
)
from torch_bridge._adapters.flash_attn.kvcache import flash_attn_with_kvcache
from torch_bridge._runtime.arguments import FP8
from torch_bridge._runtime.distributed import refuse_context_parallel

__all__ = ["mha_bwd", "mha_fwd", "mha_fwd_kvcache", "mha_varlen_bwd", "mha_varlen_fwd"]

type Four = tuple[Tensor, Tensor, Tensor, Tensor]

_NAMES = {
    "scale": "softmax_scale",
    "dropout_rate": "p_dropout",
    "generator": "gen",
    "causal": "is_causal",
    "window_size": "(window_left, window_right)",
    "kv_lengths": "seqused_k",
    "kv_starts": "leftpad_k",
    "plan.num_splits": "num_splits",
    "k_cache": "kcache",
    "v_cache": "vcache",
    "cache_seqlens": "seqlens_k",
    "cache_leftpad": "leftpad_k",
    "rotary_interleaved": "is_rotary_interleaved",
}


@torch.no_grad()
def mha_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: Generator | None = None,
) -> Four:
    """The forward of `flash_attn_func`: `(out, lse, probs, rng_state)`.

    `probs` is its `S_dmask`, and empty without `return_softmax`. `rng_state` holds the dropout key that was
    drawn from `gen`, for `mha_bwd`.
    """
    with Names(_NAMES):
        check_axes(DENSE, q=q, k=k, v=v)
        _refuse_fp8(k, "flash_attn_func")
        results.check_buffer("out", out, q, v.shape[-1])
        options = score_options(softmax_scale, is_causal, (window_left, window_right), softcap, alibi_slopes)
        options |= results.dropout_options(q, p_dropout, gen)
        out, lse = _forward(q, k, v, out, options)
    probs = probabilities.dense(q, k, options) if return_softmax else q.new_empty(0)
    return out, lse, probs, results.rng_state(q, options["dropout_key"])


@torch.no_grad()
def mha_varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: Length = 0,
    max_seqlen_k: Length = 0,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    return_softmax: bool = False,
    gen: Generator | None = None,
    num_splits: int = 0,
) -> Four:
    """The forward of `flash_attn_varlen_func`, with the results of `mha_fwd`.

    Of a sequence's keys, those from `leftpad_k` up to `seqused_k` exist. Tokens of no sequence always get
    output 0 and lse `-inf`, which is what `zero_tensors` asks for. As in flash-attn, `num_splits` counts only
    with `block_table`.
    """
    with Names(_NAMES | {"kv_lengths": "cu_seqlens_k.diff()"} if seqused_k is None else _NAMES):
        check_axes(PACKED, q=q)
        check_axes(PACKED if block_table is None else pages.CACHE, k=k, v=v)
        _refuse_fp8(k, "flash_attn_varlen_func")
        results.check_buffer("out", out, q, v.shape[-1])
        options = score_options(softmax_scale, is_causal, (window_left, window_right), softcap, alibi_slopes)
        options |= {"cu_seqlens_q": cu_seqlens_q, "kv_lengths": seqused_k, "kv_starts": leftpad_k}
        if block_table is not None:
            options["kv_lengths"] = pages.key_counts(k, v, block_table, cu_seqlens_q, cu_seqlens_k, seqused_k)
            if not (p_dropout or return_softmax):
                plan = scheduling.plan_for(q, len(block_table), None, num_splits)
                result, lse = pages.attend(q, k, v, block_table, plan=plan, return_lse=True, **options)
                lse = arguments.heads_first(lse)
                return _deliver(result, out), lse, q.new_empty(0), results.rng_state(q, None)
            k, v, cu_seqlens_k = pages.gather(q, k, v, block_table, options)
        check_axes(OFFSETS, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
        options |= {"cu_seqlens_k": cu_seqlens_k} | results.dropout_options(q, p_dropout, gen)
        out, lse = _forward(q, k, v, out, options)
    probs = (
        probabilities.packed(q, k, max_seqlen_q, max_seqlen_k, options) if return_softmax else q.new_empty(0)
    )
    return out, lse, probs, results.rng_state(q, options["dropout_key"])


@torch.no_grad()
def mha_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: Generator | None = None,
    rng_state: Tensor | None = None,
) -> Four:
    """The backward of `mha_fwd`: `(dq, dk, dv, softmax_d)`.

    Dropout takes its key from `rng_state`, or else draws it from `gen`, which must then be in the state that
    the forward found it in. `softmax_d` is each row's `dout·out * (1 - p_dropout)`, as
    `[batch, heads, queries]` padded to a multiple of 128.
    """
    with Names(_NAMES):
        check_axes(DENSE, q=q, k=k, v=v)
        options = score_options(softmax_scale, is_causal, (window_left, window_right), softcap, alibi_slopes)
        options |= {"deterministic": deterministic} | results.dropout_options(q, p_dropout, gen, rng_state)
        dq, dk, dv = _backward(dout, q, k, v, out, lse, (dq, dk, dv), options)
    return dq, dk, dv, results.dense_softmax_d(dout, out, p_dropout)


@torch.no_grad()
def mha_varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None = None,
    max_seqlen_q: Length = 0,
    max_seqlen_k: Length = 0,
    p_dropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    gen: Generator | None = None,
    rng_state: Tensor | None = None,
) -> Four:
    """The backward of `mha_varlen_fwd`, with the results of `mha_bwd`.

    `softmax_d` is `[heads, q_tokens + 128 * batch]`, with sequence `s` from `cu_seqlens_q[s] + 128 * s` on.
    Tokens of no sequence always get gradient 0, which is what `zero_tensors` asks for.
    """
    with Names(_NAMES):
        check_axes(PACKED, q=q, k=k, v=v)
        check_axes(OFFSETS, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
        options = score_options(softmax_scale, is_causal, (window_left, window_right), softcap, alibi_slopes)
        options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
        options |= {"deterministic": deterministic} | results.dropout_options(q, p_dropout, gen, rng_state)
        dq, dk, dv = _backward(dout, q, k, v, out, lse, (dq, dk, dv), options)
    return dq, dk, dv, results.packed_softmax_d(dout, out, p_dropout, cu_seqlens_q)


@torch.no_grad()
def mha_fwd_kvcache(
    q: Tensor,
    kcache: Tensor,
    vcache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    seqlens_k: Length | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    block_table: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_left: int = -1,
    window_right: int = -1,
    softcap: float = 0.0,
    is_rotary_interleaved: bool = True,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_with_kvcache`, which updates the cache in place: `(out, lse)`."""
    check_axes(DENSE, q=q)
    check_axes(pages.CACHE, vcache=vcache)
    _refuse_fp8(vcache, "flash_attn_with_kvcache")
    results.check_buffer("out", out, q, vcache.shape[-1])
    with Names(_NAMES):
        result, lse = flash_attn_with_kvcache(
            q,
            kcache,
            vcache,
            k,
            v,
            rotary_cos=rotary_cos,
            rotary_sin=rotary_sin,
            cache_seqlens=seqlens_k,
            cache_batch_idx=cache_batch_idx,
            cache_leftpad=leftpad_k,
            block_table=block_table,
            softmax_scale=softmax_scale,
            causal=is_causal,
            window_size=(window_left, window_right),
            softcap=softcap,
            rotary_interleaved=is_rotary_interleaved,
            alibi_slopes=alibi_slopes,
            num_splits=num_splits,
            return_softmax_lse=True,
        )
    return _deliver(result, out), lse


def _refuse_fp8(x: Tensor, instead: str) -> None:
    if x.dtype == FP8:
        raise TypeError(f"Like flash-attn 2's, this op has no descales, and takes no fp8. Use {instead}.")


def _forward(q: Tensor, k: Tensor, v: Tensor, out: Tensor | None, options: Any) -> tuple[Tensor, Tensor]:
    refuse_context_parallel()
    lse = q.new_empty(results.lse_shape(q), dtype=torch.float32)
    return no_autograd.forward(q, k, v, into=(out, lse.mT), **options)[0], lse


def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, into: Any, options: Any
) -> Any:
    results.check_backward(dout, q, k, v, out, lse, into)
    return no_autograd.backward(q, k, v, out, lse.mT, dout, into=into, **options)


def _deliver(result: Tensor, buffer: Tensor | None) -> Tensor:
    return result if buffer is None else buffer.copy_(result)
