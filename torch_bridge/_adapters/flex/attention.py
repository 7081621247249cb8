"""`flex_attention`: it traces the mask and score functions, and runs them as an `Op` through DLPack."""

from collections.abc import Callable
from typing import Any

import torch
from jax.lax import PrecisionLike
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask, and_masks

from jaxflash._api.checks.arguments import flag
from jaxflash._api.checks.lengths import debugging
from jaxflash._core.spec import Backend, Extras
from jaxflash._transforms.jit import Call
from torch_bridge._adapters.flex import blocks, jitted
from torch_bridge._adapters.flex.graphs import Graph
from torch_bridge._adapters.flex.tracing import Traced, trace_mask, trace_score
from torch_bridge._private_torch import disable_dynamo, is_jit_tracing, proxy_mode, without_dispatch_modes
from torch_bridge._runtime import expanded
from torch_bridge._runtime.arguments import FP8, autocast_dtype, cast, common_device, narrowed, number
from torch_bridge._runtime.autograd import attend, refuse_functorch
from torch_bridge._runtime.checked_calls import CheckedCall, check_attention
from torch_bridge._runtime.distributed import refuse_context_parallel, unwrapped
from torch_bridge._runtime.op import Op

type Function = Callable[..., Any]

_INT64 = torch.iinfo(torch.int64)
_LONGEST_INLINED = 64  # A longer reduction takes minutes to compile, which a finished block mask can spare.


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
    traced in each call, and only a new structure compiles. Queries and keys both count from 0.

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
        return_aux: asks for an `AuxOutput` after the output. Only its `lse` is served.
        deterministic: as in `flash_attn`, like `precision` and `backend`.

    Returns:
        The output, `[batch, heads, queries, v_dim]`. With `return_lse`, a pair of that and the natural
        log-sum-exp, `[batch, heads, queries]` in float32. Both are differentiable in the query, the key, the
        value and what `score_mod` closes over. In memory their queries come before their heads.
    """
    if return_aux is not None and return_lse:
        raise ValueError("Pass return_lse or return_aux, but not both.")
    if return_aux is not None and return_aux.max_scores:
        raise NotImplementedError("return_aux asks for max_scores, but torch_bridge has only the lse.")
    options = {"scale": scale, "deterministic": deterministic, "precision": precision, "backend": backend}
    functions = {"score_mod": score_mod, "mask_mod": mask_mod, "block_mask": block_mask}
    out, lse = _attend(query=query, key=key, value=value, enable_gqa=enable_gqa, **functions, **options)
    if return_aux is not None:
        return out, AuxOutput(lse=lse if return_aux.lse else None)
    return (out, lse) if flag("return_lse", return_lse) else out


@disable_dynamo
def _attend(**arguments: Any) -> tuple[torch.Tensor, torch.Tensor]:
    refuse_functorch()
    refuse_context_parallel()
    if proxy_mode() is not None or is_jit_tracing():
        raise NotImplementedError("torch_bridge.flex_attention cannot be exported, or traced into a graph.")
    out, lse, *_ = attend(FLEX, arguments)
    return out.transpose(1, 2), lse.transpose(1, 2)


def _check(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    score_mod: Function | None,
    mask_mod: Function | None,
    block_mask: BlockMask | None,
    enable_gqa: bool,
    **options: Any,
) -> Call:
    device = common_device(query=query, key=key, value=value)
    q, k, v = unwrapped("query", query), unwrapped("key", key), unwrapped("value", value)
    options["scale"] = number("scale", options["scale"])
    q, k, v = _in_kernel_layout(q, k, v, flag("enable_gqa", enable_gqa))
    checked, _ = check_attention({"q": q, "k": k, "v": v, **options})

    sizes = len(q), q.shape[2], q.shape[1], k.shape[1]
    with without_dispatch_modes():
        mask, of_mask = _for_jax(_trace_masks(block_mask, mask_mod, device, sizes), device)
        traced = None if score_mod is None else trace_score(score_mod, device, sizes)
        score, of_score = _for_jax(traced, device)
    spec = jitted.FlexSpec(**vars(checked.spec), mask_graph=mask, score_graph=score)
    return Call(spec, q, k, v, Extras(mask_arrays=of_mask, score_arrays=of_score))


FLEX = Op(lambda arguments: CheckedCall.of(_check(**arguments)), jitted.forward, jitted.backward)


def _in_kernel_layout(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, gqa: bool) -> list[torch.Tensor]:
    """Views of shape `[batch, rows, heads, dim]`, or under autocast copies."""
    for name, x in (("query", q), ("key", k), ("value", v)):
        if x.ndim != 4:
            raise ValueError(f"{name} must be [batch, heads, seq, dim], but has shape {tuple(x.shape)}.")
        if x.dtype == FP8:
            raise TypeError(
                f"{name} is in fp8, but flex_attention has no descales. Use flash_attn, or cast it."
            )
        if len(x) not in (1, len(q)):
            raise ValueError(f"{name} has a batch of {len(x)}, but needs the query's {len(q)}, or 1.")
    if not gqa and q.shape[1] != k.shape[1]:
        raise ValueError(f"query has {q.shape[1]} heads and key has {k.shape[1]}. Pass enable_gqa=True.")
    tensors = [x.transpose(1, 2) for x in (q, k, v)]
    if (dtype := autocast_dtype(q)) is not None:
        tensors = [cast(x, dtype) for x in tensors]
    return [x if len(x) == len(q) else x.expand(len(q), -1, -1, -1) for x in tensors]


def _trace_masks(
    block_mask: Any, mask_mod: Function | None, device: torch.device, sizes: tuple[int, int, int, int]
) -> Traced | None:
    if block_mask is None:
        return None if mask_mod is None else trace_mask(mask_mod, device, sizes)

    def both(tabulated: bool) -> Function:
        listed = blocks.as_function(block_mask, sizes, tabulated=tabulated)
        return listed if mask_mod is None else and_masks(listed, mask_mod)

    try:
        return trace_mask(both(tabulated=False), device, sizes, _LONGEST_INLINED)
    except NotImplementedError:
        pass
    return trace_mask(both(tabulated=True), device, sizes)


def _check_fits(x: torch.Tensor) -> None:
    """Ids that saturate would all be equal. The extremes of int64 stand for no bound, and still do after."""
    if x.dtype == torch.int64 and (x.is_cpu or debugging.value):
        lost = (x != narrowed(x)) & (x != _INT64.min) & (x != _INT64.max)
        if lost.any():
            raise ValueError(
                f"Mask and score functions compute with integers of 32 bits, but one reads {x[lost][0]}."
            )


def _for_jax(traced: Traced | None, device: torch.device) -> tuple[Graph | None, tuple[torch.Tensor, ...]]:
    """A function's graph, and its tensors as JAX can take them."""
    if traced is None:
        return None, ()
    graph, tensors = traced
    tensors = [unwrapped("A tensor that a function closes over", x) for x in tensors]
    for x in tensors:
        _check_fits(x)
    narrow = (x.float() if x.dtype == torch.float64 else x for x in tensors)
    return graph, tuple(expanded.to_device(x, device) for x in narrow)
