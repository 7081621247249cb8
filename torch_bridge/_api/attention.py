"""The public functions: jaxflash's, on tensors."""

from typing import Any

import torch
from jax.lax import PrecisionLike

from jaxflash._api.checks.arguments import flag
from jaxflash._core.spec import Backend
from torch_bridge._api.dropout import key_for_call
from torch_bridge._runtime import custom_ops
from torch_bridge._runtime.arguments import Integers, Reals, Window, autocast_dtype, cast
from torch_bridge._runtime.autograd import attend, refuse_functorch
from torch_bridge._runtime.checked_calls import device_of_qkv
from torch_bridge._runtime.distributed import refuse_context_parallel
from torch_bridge._runtime.encoding import encode
from torch_bridge._runtime.op import ATTENTION


def flash_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    q_lengths: Integers | None = None,
    kv_lengths: Integers | None = None,
    kv_starts: Integers | None = None,
    q_offset: Integers | None = None,
    segment_ids: Integers | tuple[Integers, Integers] | None = None,
    bias: torch.Tensor | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: torch.Tensor | float | None = None,
    softcap: float | None = None,
    alibi_slopes: Reals | None = None,
    sinks: Reals | None = None,
    mask: torch.Tensor | None = None,
    dropout_rate: float = 0.0,
    generator: torch.Generator | None = None,
    dropout_key: torch.Tensor | None = None,
    batch_ids: Integers | None = None,
    head_ids: Integers | None = None,
    q_descale: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
    deterministic: bool = False,
    precision: PrecisionLike = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`jaxflash.attention` on tensors, which describes the options.

    The call is ordered on the current stream, and the tensors may have any strides.

    Args:
        q: `[*batch, queries, heads, dim]` in bfloat16, float16, float32 or float8_e4m3fn, on a CPU or a
            CUDA device.
        k: `[*batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[*batch, keys, kv_heads, v_dim]`.
        generator: draws the dropout key. By default PyTorch's generator for the device does.
        dropout_key: a key from `draw_dropout_key`, to use instead of a new one.
        deterministic: is also turned on by `torch.use_deterministic_algorithms`.

    Returns:
        The output, `[*batch, queries, heads, v_dim]`. With `return_lse`, a pair of that and the
        log-sum-exp, `[*batch, queries, heads]` in float32. Both are differentiable in every tensor
        of floats. A call in fp8 has no derivative.
    """
    return _attend(
        q=q,
        k=k,
        v=v,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        kv_starts=kv_starts,
        q_offset=q_offset,
        segment_ids=segment_ids,
        bias=bias,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        mask=mask,
        dropout_rate=dropout_rate,
        generator=generator,
        dropout_key=dropout_key,
        batch_ids=batch_ids,
        head_ids=head_ids,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        deterministic=deterministic,
        precision=precision,
        out_dtype=out_dtype,
        return_lse=return_lse,
        backend=backend,
    )


def varlen_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers | None = None,
    *,
    kv_lengths: Integers | None = None,
    kv_starts: Integers | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: torch.Tensor | float | None = None,
    softcap: float | None = None,
    alibi_slopes: Reals | None = None,
    sinks: Reals | None = None,
    dropout_rate: float = 0.0,
    generator: torch.Generator | None = None,
    dropout_key: torch.Tensor | None = None,
    batch_ids: Integers | None = None,
    head_ids: Integers | None = None,
    q_descale: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
    deterministic: bool = False,
    precision: PrecisionLike = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`jaxflash.varlen_attention` on tensors, which describes the options.

    The call is ordered on the current stream, and the tensors may have any strides.

    Args:
        q: `[q_tokens, heads, dim]` in bfloat16, float16, float32 or float8_e4m3fn, on a CPU or a
            CUDA device.
        k: `[kv_tokens, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[kv_tokens, kv_heads, v_dim]`.
        cu_seqlens_q: `[sequences + 1]`, where each sequence's queries start, and where the last one's end.
        cu_seqlens_k: the same for the keys. By default it is `cu_seqlens_q`.
        generator: draws the dropout key. By default PyTorch's generator for the device does.
        dropout_key: a key from `draw_dropout_key`, to use instead of a new one.
        deterministic: is also turned on by `torch.use_deterministic_algorithms`.

    Returns:
        The output, `[q_tokens, heads, v_dim]`. With `return_lse`, a pair of that and the log-sum-exp,
        `[q_tokens, heads]` in float32. Both are differentiable in every tensor of floats. A call in fp8 has
        no derivative.
    """
    return _attend(
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        kv_lengths=kv_lengths,
        kv_starts=kv_starts,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        dropout_rate=dropout_rate,
        generator=generator,
        dropout_key=dropout_key,
        batch_ids=batch_ids,
        head_ids=head_ids,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        deterministic=deterministic,
        precision=precision,
        out_dtype=out_dtype,
        return_lse=return_lse,
        backend=backend,
    )


def _attend(generator: torch.Generator | None, return_lse: bool, **arguments: Any) -> Any:
    refuse_functorch()
    refuse_context_parallel()
    q = arguments["q"]
    if (dtype := autocast_dtype(q)) is not None:
        arguments |= {name: cast(arguments[name], dtype) for name in "qkv"}
        if arguments["out_dtype"] in (torch.bfloat16, torch.float16):
            arguments["out_dtype"] = dtype
    rate, key = arguments["dropout_rate"], arguments["dropout_key"]
    if not isinstance(rate, float) or rate or key is not None or generator is not None:
        arguments["dropout_key"] = key_for_call(device_of_qkv(arguments), rate, key, generator)
    if custom_ops.is_watched(q):
        device_of_qkv(arguments)
        if torch.are_deterministic_algorithms_enabled():
            arguments["deterministic"] = True
        results = custom_ops.attention(*encode({name: x for name, x in arguments.items() if x is not None}))
    else:
        return_lse = flag("return_lse", return_lse)
        results = attend(ATTENTION, arguments)
    return (results[0], results[1]) if return_lse else results[0]
