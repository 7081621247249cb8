"""FlashAttention-3's `get_scheduler_metadata`, and the plan that a kvcache call runs with."""

from typing import Any

import torch

from jaxflash import PagedPlan
from torch_bridge._adapters.flash_attn import arguments
from torch_bridge._adapters.flash_attn.arguments import Length, Names, WindowSize
from torch_bridge._api.paged import plan_paged
from torch_bridge._runtime.arguments import number

_NAMES = {
    "heads": "num_heads_q",
    "kv_heads": "num_heads_kv",
    "q_len": "max_seqlen_q",
    "kv_lengths": "cache_seqlens",
    "kv_starts": "cache_leftpad",
}


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: Length,
    max_seqlen_k: Length,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Length,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k_new: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: Length = 0,
    causal: bool = False,
    window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> PagedPlan:
    """`plan_paged` under FlashAttention-3's signature, for the calls of `flash_attn_with_kvcache` in a step.

    A plan changes only their speed. It does not depend on the arguments that are not described here.

    Args:
        max_seqlen_q: how many queries each sequence has, as an int. It is unread with `cu_seqlens_q`.
        num_heads_q: the heads of q, and `num_heads_kv` those of the cache.
        cache_seqlens: an int or `[batch_size]`. How many keys each sequence has before the step.
        max_seqlen_k_new: how many the step adds to each, unless `cu_seqlens_k_new` has their running sum.
        cache_leftpad: as in the calls. So are `causal`, `window_size` and `num_splits`.
        sm_margin: how many SMs to leave free.
    """
    lengths: Any = arguments.lengths("cache_seqlens", cache_seqlens, batch_size)
    lengths = lengths.expand(batch_size) if torch.is_tensor(lengths) else torch.full((batch_size,), lengths)
    if cu_seqlens_k_new is not None:
        _check_size("cu_seqlens_k_new", cu_seqlens_k_new, batch_size + 1)
        new = arguments.summable("cu_seqlens_k_new", cu_seqlens_k_new).diff()
        lengths = with_new_tokens(lengths.to(new.device), new)
    elif isinstance(max_seqlen_k_new, torch.Tensor):
        lengths = with_new_tokens(lengths.to(max_seqlen_k_new.device), max_seqlen_k_new)
    elif max_seqlen_k_new:
        lengths = with_new_tokens(lengths, max_seqlen_k_new)
    q_len: Any = max_seqlen_q if cu_seqlens_q is None else 1
    with Names(_NAMES):
        return plan_paged(
            lengths,
            heads=num_heads_q,
            kv_heads=num_heads_kv,
            q_len=q_len,
            cu_seqlens_q=cu_seqlens_q,
            kv_starts=cache_leftpad,
            causal=causal,
            window=arguments.window(window_size),
            num_splits=_splits(num_splits),
            sm_margin=sm_margin,
        )


def plan_for(
    q: torch.Tensor, sequences: int, metadata: PagedPlan | None, num_splits: int
) -> PagedPlan | None:
    """A call's own `num_splits` overrides that of its metadata. This launches nothing."""
    if metadata is not None and not isinstance(metadata, PagedPlan):
        raise TypeError(
            "scheduler_metadata must come from torch_bridge.get_scheduler_metadata, but got "
            f"{type(metadata).__name__}."
        )
    if (splits := _splits(num_splits)) is None:
        return metadata
    if metadata is not None:
        return PagedPlan(metadata.splits, splits, metadata.sm_margin)
    unread: Any = q.new_empty(sequences, dtype=torch.int32)
    return PagedPlan(unread, splits)


def with_new_tokens(held: Length, new: Length) -> Length:
    """A negative length stays as it is wherever the checks may see it, so that they refuse it."""
    if not isinstance(held, torch.Tensor):
        return held if held < 0 else held + new
    if torch.compiler.is_compiling() or arguments.is_read_on_host(held):
        return torch.where(held < 0, held, held + new)
    return held + new


def _splits(num_splits: int) -> int | None:
    num_splits = number("num_splits", num_splits)
    if not arguments.is_int(num_splits):
        raise TypeError(f"num_splits must be an int, or 0 for any, but got {type(num_splits).__name__}.")
    return num_splits if num_splits > 0 else None


def _check_size(name: str, x: torch.Tensor, size: int) -> None:
    arguments.check_axes((str(size),), **{name: x})
    if x.shape[0] != size:
        raise ValueError(f"{name} has {x.shape[0]} entries, but batch_size calls for {size}.")
