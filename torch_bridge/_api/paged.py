"""`paged_attention` and its plan, on tensors."""

from typing import Any

import torch
from jax.lax import PrecisionLike

from jaxflash._api.checks.arguments import flag
from jaxflash._api.paged import PagedPlan
from jaxflash._core.spec import Backend
from torch_bridge._private_torch import is_differentiated
from torch_bridge._runtime import custom_ops, serving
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
from torch_bridge._runtime.distributed import refuse_context_parallel


def paged_attention(
    q: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor | None,
    page_table: Integers | None,
    kv_lengths: Integers,
    *,
    cu_seqlens_q: Integers | None = None,
    kv_starts: Integers | None = None,
    plan: PagedPlan | None = None,
    batch_invariant: bool = False,
    v_dim: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: torch.Tensor | float | None = None,
    softcap: float | None = None,
    alibi_slopes: Reals | None = None,
    sinks: Reals | None = None,
    q_descale: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
    precision: PrecisionLike = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`jaxflash.paged_attention` on tensors, which describes the options.

    The call is ordered on the current stream. It has no derivative, and never copies the cache.

    Args:
        q: `[sequences, q_len, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`.
        k_pages: `[pages, page_size, kv_heads, dim]`, in the dtype of q or float8_e4m3fn.
        v_pages: the same with `v_dim`. None if `k_pages` is the fused `[2, pages, ...]`, or latent.
        page_table: `[sequences, pages]`, or for a contiguous cache `[sequences]` or None.
        kv_lengths: `[sequences]`. How many keys each has, those of its queries included.
        plan: from `torch_bridge.plan_paged`.

    Returns:
        The output, shaped as q with `v_dim` for its last axis. With `return_lse`, a pair of that and
        the log-sum-exp, in float32 and without that axis.
    """
    arguments = dict(
        q=q,
        k_pages=k_pages,
        v_pages=v_pages,
        page_table=page_table,
        kv_lengths=kv_lengths,
        cu_seqlens_q=cu_seqlens_q,
        kv_starts=kv_starts,
        plan=plan,
        batch_invariant=batch_invariant,
        v_dim=v_dim,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        precision=precision,
        out_dtype=out_dtype,
        backend=backend,
    )
    refuse_context_parallel()
    if not (isinstance(q, torch.Tensor) and isinstance(k_pages, torch.Tensor)):
        common_device(q=q, k_pages=k_pages)
    if (dtype := autocast_dtype(q)) is not None:
        arguments["q"] = cast(q, dtype if k_pages.dtype == FP8 else k_pages.dtype)
    if custom_ops.is_watched(q) and not is_differentiated(*arguments.values()):
        out, lse = custom_ops.paged_attention(*custom_ops.encode(arguments))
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
    arguments = dict(
        kv_lengths=kv_lengths,
        heads=heads,
        kv_heads=kv_heads,
        q_len=q_len,
        cu_seqlens_q=cu_seqlens_q,
        kv_starts=kv_starts,
        causal=causal,
        window=window,
        num_splits=num_splits,
        sm_margin=sm_margin,
    )
    if (
        custom_ops.is_watched(kv_lengths)
        if isinstance(kv_lengths, torch.Tensor)
        else torch.compiler.is_compiling()
    ):
        arguments["kv_lengths"] = torch.as_tensor(kv_lengths)
        splits: Any = custom_ops.plan_paged(*custom_ops.encode(arguments))
    else:
        splits = serving.plan(arguments)
    fixed = None if num_splits is None else int(number("num_splits", num_splits))
    return PagedPlan(splits, fixed, int(number("sm_margin", sm_margin)))
