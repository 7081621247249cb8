"""`jaxflash.selection_attention` on tensors."""

from typing import Any

import torch
from jax.lax import PrecisionLike
from torch.autograd import forward_ad

from jaxflash._core.spec import Backend
from torch_bridge._api.selection import operators
from torch_bridge._runtime.arguments import Integers, autocast_dtype, cast, common_device
from torch_bridge._runtime.autograd import refuse, refuse_functorch
from torch_bridge._runtime.distributed import refuse_context_parallel


def selection_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    block_indices: Integers,
    block_counts: Integers | None,
    cu_seqlens: Integers | None = None,
    *,
    block_size: int = 64,
    causal: bool = False,
    scale: torch.Tensor | float | None = None,
    precision: PrecisionLike = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    return_stats: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`jaxflash.selection_attention` on tensors, which describes the options.

    The call is ordered on the current stream, and the tensors may have any strides.

    Args:
        q: `[*batch, queries, heads, dim]`, or with `cu_seqlens` `[tokens, heads, dim]`. In bfloat16,
            float16 or float32, on a CPU or a CUDA device.
        k: `[*batch, keys, kv_heads, dim]` or `[tokens, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: shaped like k, with a last axis `v_dim` of its own.
        block_indices: `[*batch, queries, kv_heads, choices]` or `[tokens, kv_heads, choices]`.
        block_counts: how many of the choices hold, for each token and KV head. None takes them all.

    Returns:
        The output, shaped like q with `v_dim` for its last axis. With `return_lse`, a pair of that and the
        log-sum-exp, `[..., heads]` in float32. With `return_stats`, `(out, m, l)`, the last two
        `[..., heads, 1]` in float32. All but `m` are differentiable in q, k, v and `scale`.
    """
    common_device(q=q, k=k, v=v)
    _refuse_transforms(q, k, v, scale)
    refuse_context_parallel()
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v = (cast(x, dtype) for x in (q, k, v))
        out_dtype = dtype if out_dtype in (torch.bfloat16, torch.float16) else out_dtype
    out, lse, m = operators.attend(
        q,
        k,
        v,
        scale,
        block_indices=block_indices,
        block_counts=block_counts,
        cu_seqlens=cu_seqlens,
        block_size=block_size,
        causal=causal,
        precision=precision,
        out_dtype=out_dtype,
        return_lse=return_lse,
        return_stats=return_stats,
        backend=backend,
    )
    if not return_stats:
        return (out, lse) if return_lse else out
    m = m.detach()[..., None]
    return out, m, (lse[..., None] - m.masked_fill(m == -torch.inf, 0)).exp()


def _refuse_transforms(*operands: Any) -> None:
    """An operator would drop a tangent without a word."""
    refuse_functorch()
    if torch.compiler.is_compiling():
        return
    if any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in operands):
        refuse("forward-mode derivatives")
