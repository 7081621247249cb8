"""The calls on a paged KV cache, on tensors: attention, its split-KV plan, and the append."""

from typing import Any, Unpack

import torch

from jaxflash._api.checks.arguments import flag
from jaxflash._api.paged import PagedPlan
from jaxflash._core.keywords import PagedOptions, with_keywords
from torch_bridge._private_torch import is_differentiated
from torch_bridge._runtime import custom_ops, serving, sharded_caches
from torch_bridge._runtime.arguments import (
    FP8,
    Integers,
    Reals,
    Window,
    autocast_dtype,
    cast,
    common_device,
    number,
)
from torch_bridge._runtime.autograd import without_derivative
from torch_bridge._runtime.distributed import is_dtensor, refuse_context_parallel
from torch_bridge._runtime.encoding import encode


@with_keywords
def paged_attention(
    q: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor | None,
    page_table: Integers | None,
    kv_lengths: Integers,
    *,
    cu_seqlens_q: Integers | None = None,
    plan: PagedPlan | None = None,
    batch_invariant: bool = False,
    v_dim: int | None = None,
    block_indices: Integers | None = None,
    block_counts: Integers | None = None,
    block_size: int = 64,
    assume_unique: bool = False,
    return_lse: bool = False,
    **options: Unpack[PagedOptions[torch.Tensor, torch.dtype]],
) -> Any:
    """`jaxflash.paged_attention` on tensors, which describes the options.

    The call is ordered on the current stream. It has no derivative, and never copies the cache.

    Args:
        q: `[sequences, q_len, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`.
        k_pages: `[pages, page_size, kv_heads, dim]`, in the dtype of q or float8_e4m3fn.
        v_pages: the same with `v_dim`. None if `k_pages` is the fused `[2, pages, ...]`, or latent. The first
            three axes of a fused cache may lie in any order.
        page_table: `[sequences, pages]`, or for a contiguous cache `[sequences]` or None.
        kv_lengths: `[sequences]`. How many keys each has, those of its queries included.
        plan: from `torch_bridge.plan_paged`.
        block_indices: `[sequences, q_len, kv_heads, choices]` or `[tokens, kv_heads, choices]`: the blocks of
            its sequence that each query sees. With `assume_unique` and no `block_counts`, a contiguous tensor
            of int32 goes to the kernels as it is.

    Returns:
        The output, shaped as q with `v_dim` for its last axis. With `return_lse`, a pair of that and
        the log-sum-exp, in float32 and without that axis.
    """
    arguments: dict[str, Any] = dict(q=q, k_pages=k_pages, v_pages=v_pages, page_table=page_table, plan=plan)
    arguments.update(kv_lengths=kv_lengths, cu_seqlens_q=cu_seqlens_q, v_dim=v_dim)
    arguments.update(batch_invariant=batch_invariant, **options)
    if block_indices is not None or block_counts is not None or block_size != 64 or assume_unique:
        arguments.update(block_indices=block_indices, block_counts=block_counts)
        arguments.update(block_size=block_size, assume_unique=assume_unique)
    refuse_context_parallel()
    if not (isinstance(q, torch.Tensor) and isinstance(k_pages, torch.Tensor)):
        common_device(q=q, k_pages=k_pages)
    if (dtype := autocast_dtype(q)) is not None:
        arguments["q"] = cast(q, dtype if k_pages.dtype == FP8 else k_pages.dtype)
    if (is_watched := custom_ops.is_watched(q)) and is_dtensor(q):
        return sharded_caches.attend(paged_attention, arguments, return_lse)
    if is_watched and not is_differentiated(*arguments.values()):
        out, lse = custom_ops.paged_attention(*encode(arguments))
    else:
        return_lse = flag("return_lse", return_lse)
        out, lse = without_derivative("paged_attention", serving.attend, arguments)
    return (out, lse) if return_lse else out


def plan_paged(
    kv_lengths: Integers,
    *,
    heads: int,
    kv_heads: int,
    q_len: int = 1,
    cu_seqlens_q: Integers | None = None,
    kv_starts: Integers | None = None,
    causal: bool = False,
    window: Window | None = None,
    num_splits: int | None = None,
    sm_margin: int = 0,
) -> PagedPlan:
    """`jaxflash.plan_paged` on tensors, which describes the arguments.

    The plan's `splits` is a tensor on the device of `kv_lengths`. If that is on the host and there is a
    GPU, it is on the current one.
    """
    arguments: dict[str, Any] = dict(kv_lengths=kv_lengths, cu_seqlens_q=cu_seqlens_q, kv_starts=kv_starts)
    arguments.update(heads=heads, kv_heads=kv_heads, q_len=q_len, causal=causal, window=window)
    arguments.update(num_splits=num_splits, sm_margin=sm_margin)
    is_tensor = isinstance(kv_lengths, torch.Tensor)
    if torch.compiler.is_compiling() or (is_tensor and custom_ops.is_watched(arguments["kv_lengths"])):
        arguments["kv_lengths"] = torch.as_tensor(kv_lengths)
        splits: Any = custom_ops.plan_paged(*encode(arguments))
    else:
        splits = serving.plan(arguments)
    fixed = None if num_splits is None else int(number("num_splits", num_splits))
    return PagedPlan(splits, fixed, int(number("sm_margin", sm_margin)))


def append_kv(
    k: torch.Tensor,
    v: torch.Tensor | None,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor | None,
    page_table: Integers | None = None,
    kv_lengths: Integers | None = None,
    *,
    cu_seqlens_q: Integers | None = None,
    kv_starts: Integers | None = None,
    slots: Integers | None = None,
    q: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    rotary_interleaved: bool = False,
    rotary_first_column: int = 0,
    positions: Integers | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
) -> Any:
    """`jaxflash.append_kv` on tensors, which describes the options. It updates the cache in place.

    The call is ordered on the current stream, and has no derivative.

    Args:
        k: `[sequences, new, kv_heads, dim]`, or packed as `[tokens, kv_heads, dim]`.
        v: the same with `v_dim`. None for a latent cache.
        k_pages: `[pages, page_size, kv_heads, dim]`.
        v_pages: the same with `v_dim`. None if `k_pages` is the fused `[2, pages, ...]`, or latent.
        page_table: `[sequences, pages]`, or for a contiguous cache `[sequences]` or None.
        kv_lengths: `[sequences]`. How many keys each has, the new ones included.
        slots: in place of those two, each token's `page * page_size + row`. A negative one skips it.

    Returns:
        `(k_pages, v_pages)`, the very tensors that were given. With `q`, the rotated queries follow as a
        third, in a new tensor.
    """
    arguments: dict[str, Any] = dict(k=k, v=v, k_pages=k_pages, v_pages=v_pages, page_table=page_table, q=q)
    arguments.update(kv_lengths=kv_lengths, cu_seqlens_q=cu_seqlens_q, kv_starts=kv_starts, slots=slots)
    arguments.update(rotary_cos=rotary_cos, rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved)
    arguments.update(rotary_first_column=rotary_first_column, positions=positions)
    arguments.update(k_descale=k_descale, v_descale=v_descale)
    common_device(k=k, k_pages=k_pages)
    if (is_watched := custom_ops.is_watched(k)) and is_dtensor(k):
        rotated = sharded_caches.append(append_kv, arguments)
    elif is_watched and not is_differentiated(q):
        rotated = custom_ops.append(arguments)
    else:
        rotated = without_derivative("append_kv", serving.append, arguments)
    return (k_pages, v_pages) if q is None else (k_pages, v_pages, rotated)
