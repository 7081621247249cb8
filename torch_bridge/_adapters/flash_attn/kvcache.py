"""`flash_attn_with_kvcache`: `append_kv` and then `paged_attention`, in one step if it can be."""

from typing import Any

import torch

from jaxflash import PagedPlan
from torch_bridge._adapters.flash_attn import arguments, pages, scheduling
from torch_bridge._adapters.flash_attn.arguments import DENSE, OFFSETS, PACKED, Length, Names, WindowSize
from torch_bridge._adapters.flash_attn.new_tokens import Turning, Write, append, in_one_step
from torch_bridge._api.paged import paged_attention
from torch_bridge._runtime.arguments import FP8, Reals

NAMES = arguments.OPTION_NAMES | {
    "k_pages": "k_cache",
    "v_pages": "v_cache",
    "kv_lengths": "cache_seqlens (with any new tokens)",
    "kv_starts": "cache_leftpad",
    "plan": "scheduler_metadata",
    "plan.num_splits": "num_splits",
    "jaxflash.plan_paged": "get_scheduler_metadata",
}
_PAGED_NAMES = NAMES | {"page_table": "block_table"}
CONTIGUOUS_NAMES = NAMES | {"page_table": "cache_batch_idx"}


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: Length | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    scheduler_metadata: PagedPlan | None = None,
    q_descale: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
) -> Any:
    """Writes k and v into the cache in place, and attends over it. `flash_attn_func` describes the options.

    There is no derivative.

    Args:
        q: `[batch, queries, heads, dim]`.
        k_cache: `[slots, max_length, kv_heads, dim]`, or with `block_table` `[blocks, block_size, ...]`.
        v_cache: the same with `v_dim`.
        k: `[batch, new, kv_heads, dim]`, to be written from index `cache_seqlens` on.
        v: the same with `v_dim`.
        rotary_cos: `[positions, rotary_dim / 2]`. With `rotary_sin`, it turns each new key at its index in
            the cache. Under `causal` or a window, query `i` turns at `cache_seqlens + i`, and otherwise
            every query at `cache_seqlens`.
        cache_seqlens: an int or `[batch]`. Where each sequence's keys end before the call, left padding
            included. It is not advanced. None means that the cache is full.
        cache_batch_idx: `[batch]`, each sequence's slot. By default sequence `s` has slot `s`.
        cache_leftpad: `[batch]`, where each sequence's keys start.
        block_table: `[batch, blocks]`, each sequence's blocks in order.
        rotary_interleaved: whether neighbouring columns pair up. If not, the halves of `rotary_dim` do.
        num_splits: cuts every sequence's keys into so many parts, up to 128. 0 chooses by length.
        scheduler_metadata: from `get_scheduler_metadata`.
        q_descale: the factor on a q in fp8. It broadcasts to `[batch, kv_heads]`.
        k_descale: the same for `k_cache`. New keys are divided by it, unless they are in fp8 already.
        v_descale: the same for `v_cache`. All three are 1 by default if q is in fp8. Under any other q, an
            fp8 cache needs its two.

    Returns:
        The output, `[batch, queries, heads, v_dim]`. With `return_softmax_lse`, a pair of that and the
        log-sum-exp, `[batch, heads, queries]`.
    """
    arguments.check_axes(DENSE, q=q)
    arguments.check_axes(pages.CACHE, k_cache=k_cache, v_cache=v_cache)
    options = arguments.score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= arguments.descale_options(q, q_descale, k_descale, v_descale)
    plan = scheduling.plan_for(q, q.shape[0], scheduler_metadata, num_splits)
    table, room = table_and_room(block_table, cache_batch_idx, k_cache.shape[1])
    lengths = room if cache_seqlens is None else arguments.lengths("cache_seqlens", cache_seqlens, q.shape[0])
    check_new_tokens(q, k, v, cache_seqlens, rotary_cos is not None or rotary_sin is not None)
    keys, values = pages.usable("k_cache", k_cache), pages.usable("v_cache", v_cache)

    with Names(CONTIGUOUS_NAMES if block_table is None else _PAGED_NAMES):
        call = options | {"k_pages": keys, "v_pages": values, "page_table": table, "kv_lengths": lengths}
        call |= {"kv_starts": cache_leftpad, "plan": plan, "return_lse": bool(return_softmax_lse)}
        result = None
        if k is not None:
            # flash-attn takes a window that reaches past the whole cache for no window.
            bounds = options["window"] or ()
            advancing = q.shape[1] == 1 or causal or any(x is not None and x < room for x in bounds)
            new = Write(k, v, None, Turning(rotary_cos, rotary_sin, rotary_interleaved, advancing))
            if (result := in_one_step(q, new, call)) is None:
                q, call = append(q, new, call)
            write_back(k_cache, keys)
            write_back(v_cache, values)
        if result is None:
            result = paged_attention(q, **call)
    return (result[0], arguments.heads_first(result[1])) if return_softmax_lse else result


def write_back(cache: torch.Tensor, written: torch.Tensor) -> None:
    if written is not cache:
        cache.detach().copy_(written.detach())


def table_and_room(
    block_table: Any, cache_batch_idx: Any, block_size: int
) -> tuple[torch.Tensor | None, int]:
    """The page table, and how many keys a sequence has room for."""
    if block_table is None:
        if cache_batch_idx is not None:
            arguments.check_axes(("batch",), cache_batch_idx=cache_batch_idx)
        return cache_batch_idx, block_size
    if cache_batch_idx is not None:
        raise ValueError("Pass block_table or cache_batch_idx, not both: each says where a sequence lies.")
    arguments.check_axes(pages.TABLE, block_table=block_table)
    return block_table, block_size * block_table.shape[1]


def check_new_tokens(
    q: torch.Tensor,
    k: Any,
    v: Any,
    cache_seqlens: Any,
    rotating: bool,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: Any = None,
) -> None:
    if k is None and v is None:
        if rotating:
            raise ValueError("rotary_cos and rotary_sin need k and v. They turn new keys, and q with them.")
        return
    arguments.check_axes(DENSE if cu_seqlens_k_new is None else PACKED, k=k, v=v)
    if cu_seqlens_k_new is not None:
        arguments.check_axes(OFFSETS, cu_seqlens_k_new=cu_seqlens_k_new)
    if rotating and FP8 in (q.dtype, k.dtype):
        raise TypeError("rotary_cos and rotary_sin cannot turn a q or k in fp8. Turn them before quantizing.")
    if cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens, which tells where in the cache they go.")
    of_q, of_k = arguments.count_sequences(q, cu_seqlens_q), arguments.count_sequences(k, cu_seqlens_k_new)
    if of_k != of_q or k.shape[-1] != q.shape[-1] or k.device != q.device:
        raise ValueError(
            f"q and k must have the same batch, head dim and device, but are {of_q} sequences in "
            f"{tuple(q.shape)} on {q.device} and {of_k} in {tuple(k.shape)} on {k.device}."
        )
