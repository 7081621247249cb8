"""`flex_attention`: PyTorch's signature and layout, around the `Op` of `checks.py`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from jax.lax import PrecisionLike
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from jaxflash._api.checks.arguments import flag
from jaxflash._core.spec import Backend
from torch_bridge._adapters.flex import blocks, compiled, sharded
from torch_bridge._adapters.flex.checks import FLEX
from torch_bridge._private_torch import (
    disable_dynamo,
    dispatch_modes,
    dynamo_callback,
    graph_must_not_break,
    is_jit_tracing,
    proxy_mode,
)
from torch_bridge._runtime import flops
from torch_bridge._runtime.arguments import FP8, autocast_dtype, cast, common_device, number
from torch_bridge._runtime.autograd import attend, refuse_functorch
from torch_bridge._runtime.distributed import is_dtensor, refuse_context_parallel

type Function = Callable[..., Any]


def flex_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Function | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    mask_mod: Function | None = None,
    return_aux: AuxRequest | None = None,
    deterministic: bool = False,
    precision: PrecisionLike = None,
    backend: Backend | None = None,
) -> Any:
    """PyTorch's `flex_attention`, on jaxflash's kernels.

    The functions are written with PyTorch's operations on scalars, and may close over tensors. They are
    traced again unless nothing that they can reach has changed, and only a new structure compiles.
    Queries and keys both count from 0.

    Args:
        query: `[batch, heads, queries, dim]` in bfloat16, float16 or float32, on a CPU or a CUDA device.
        key: `[batch or 1, kv_heads, keys, dim]`.
        value: `[batch or 1, kv_heads, keys, v_dim]`.
        score_mod: from `(score, batch, head, q, kv)` to the score that the softmax gets.
        block_mask: PyTorch's. Both its blocks and its `mask_mod` apply.
        scale: the factor on `q·k`, by default `dim ** -0.5`.
        enable_gqa: lets `kv_heads` be any divisor of `heads`.
        return_lse: whether to return the log-sum-exp of each row's scores too.
        kernel_options: ignored.
        mask_mod: from `(batch, head, q, kv)` to whether the key is seen. It needs no `block_mask`.
        return_aux: asks for an `AuxOutput` after the output. Its `max_scores` have no gradient.
        deterministic: as in `flash_attn`, like `precision` and `backend`.

    Returns:
        The output, `[batch, heads, queries, v_dim]`. With `return_lse`, a pair of that and the natural
        log-sum-exp, `[batch, heads, queries]` in float32. Both are differentiable in the query, the key, the
        value and what `score_mod` closes over. In memory their queries come before their heads.
    """
    is_sharded = is_dtensor(query)
    if is_sharded and _breaks_graph():  # At once, since no graph can return a view of such an input.
        given = query, key, value, score_mod, block_mask, scale, enable_gqa, return_lse
        named = dict(mask_mod=mask_mod, deterministic=deterministic, precision=precision, backend=backend)
        return _wholly_hidden(*given, return_aux=return_aux, **named)
    if return_aux is not None and return_lse:
        raise ValueError("Pass return_lse or return_aux, but not both.")
    refuse_functorch()
    refuse_context_parallel()
    common_device(query=query, key=key, value=value)
    q, k, v = _in_kernel_layout(query, key, value, flag("enable_gqa", enable_gqa))
    batch, heads, queries, _ = query.shape
    listed = None if block_mask is None else blocks.read(block_mask, (batch, heads, queries, key.shape[2]))
    options = {"scale": number("scale", scale), "deterministic": deterministic, "precision": precision}
    functions = {"score_mod": score_mod, "mask_mod": mask_mod, "listed": listed}
    arguments = {"q": q, "k": k, "v": v, "backend": backend, **options, **functions}
    if return_aux is not None and return_aux.max_scores:
        arguments["return_max"] = True
    results = sharded.attend(_attend, arguments) if is_sharded else _attend(arguments)
    out = results[0].transpose(1, 2)
    if return_aux is not None:
        lse, row_max = (x.transpose(1, 2) for x in (results[1], results[-1]))
        return out, AuxOutput(lse if return_aux.lse else None, row_max if return_aux.max_scores else None)
    return (out, results[1].transpose(1, 2)) if flag("return_lse", return_lse) else out


def _attend(arguments: dict[str, Any]) -> Sequence[torch.Tensor]:
    if _breaks_graph():
        return _hidden_from_dynamo(arguments)
    return (compiled.attend if torch.compiler.is_dynamo_compiling() else _eagerly)(arguments)


def _breaks_graph() -> bool:
    """Dynamo cannot follow every function, so it is asked to only if the graph must not break."""
    if torch.compiler.is_dynamo_compiling():
        return not graph_must_not_break()
    return dynamo_callback() is not None


def _eagerly(arguments: dict[str, Any]) -> Sequence[torch.Tensor]:
    if proxy_mode() is not None or is_jit_tracing():
        raise NotImplementedError(
            "torch_bridge.flex_attention cannot be exported, or traced into a graph, other than by Dynamo."
        )
    results = attend(FLEX, arguments)
    if dispatch_modes():
        flops.report(arguments, results[0])
    return results


_hidden_from_dynamo = disable_dynamo(_eagerly)  # Its first call imports Dynamo.
_wholly_hidden = disable_dynamo(flex_attention)


def _in_kernel_layout(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, gqa: bool) -> list[torch.Tensor]:
    """Views of shape `[batch, rows, heads, dim]`, or under autocast copies."""
    shapes = q.shape, k.shape, v.shape
    for name, x, shape in zip(("query", "key", "value"), (q, k, v), shapes, strict=True):
        if len(shape) != 4:
            raise ValueError(f"{name} must be [batch, heads, seq, dim], but has shape {tuple(shape)}.")
        if x.dtype == FP8:
            raise TypeError(
                f"{name} is in fp8, but flex_attention has no descales. Use flash_attn, or cast it."
            )
        if shape[0] != shapes[0][0] and shape[0] != 1:
            raise ValueError(f"{name} has a batch of {shape[0]}, but needs the query's {shapes[0][0]}, or 1.")
    (batch, heads, _, _), (k_batch, kv_heads, _, _), (v_batch, _, _, _) = shapes
    if not gqa and heads != kv_heads:
        raise ValueError(f"query has {heads} heads and key has {kv_heads}. Pass enable_gqa=True.")
    tensors = [q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)]
    if (dtype := autocast_dtype(q)) is not None:
        tensors = [cast(x, dtype) for x in tensors]
    if k_batch != batch or v_batch != batch:
        tensors[1:] = [x.expand(batch, -1, -1, -1) for x in tensors[1:]]
    return tensors
