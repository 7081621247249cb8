"""`jaxflash.selection_attention` on tensors.

Between the check and either transport, `Extras.selected` holds `(block_indices, block_counts)`, and
`Extras.cu_seqlens_q` the offsets.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Unpack

import jax
import torch
from torch.autograd import forward_ad

from jaxflash._api.selection import Choices, arrange_selected, attend_selected, selection_call
from jaxflash._core.keywords import KernelOptions, with_keywords
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._transforms.jit import Call
from torch_bridge._runtime import custom_ops
from torch_bridge._runtime.arguments import Integers, autocast_dtype, cast, common_device
from torch_bridge._runtime.autograd import attend, refuse, refuse_functorch
from torch_bridge._runtime.checked_calls import check_call, device_of_qkv
from torch_bridge._runtime.distributed import refuse_context_parallel
from torch_bridge._runtime.encoding import encode
from torch_bridge._runtime.op import Op
from torch_bridge._runtime.xla import buckets, jitted


@with_keywords
def selection_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    block_indices: Integers,
    block_counts: Integers | None,
    cu_seqlens: Integers | None = None,
    *,
    block_size: int = 64,
    scale: torch.Tensor | float | None = None,
    return_lse: bool = False,
    return_stats: bool = False,
    **options: Unpack[KernelOptions[torch.dtype]],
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
        if options.get("out_dtype") in (torch.bfloat16, torch.float16):
            options["out_dtype"] = dtype
    choices = {"block_indices": block_indices, "block_counts": block_counts, "cu_seqlens": cu_seqlens}
    rest = dict(block_size=block_size, return_lse=return_lse, return_stats=return_stats, **choices, **options)
    if not custom_ops.is_watched(q):
        out, lse, *row_max = attend(SELECTION, {"q": q, "k": k, "v": v, "scale": scale, **rest})
    elif isinstance(scale, torch.Tensor):
        out, lse, *row_max = _operator(q, k, v, scale, *encode(rest))
    else:
        out, lse, *row_max = _operator(q, k, v, None, *encode({"scale": scale, **rest}))
    if not return_stats:
        return (out, lse) if return_lse else out
    m = row_max[0].detach()[..., None]
    return out, m, (lse[..., None] - m.masked_fill(m == -torch.inf, 0)).exp()


def _refuse_transforms(*operands: Any) -> None:
    """An operator would drop a tangent without a word."""
    refuse_functorch()
    if torch.compiler.is_compiling():
        return
    if any(isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in operands):
        refuse("forward-mode derivatives")


def _check(**arguments: Any) -> Call:
    spec, q, k, v, extras, (indices, counts, offsets) = selection_call(**arguments)
    return Call(spec, q, k, v, extras._replace(cu_seqlens_q=offsets, selected=(indices, counts)))


def _padded_axes(call: Call) -> buckets.PaddedAxes:
    """The kernels take lengths only as offsets. So a dense call with as many queries as keys goes as a packed
    one, and any other keeps its shapes."""
    spec, q, k, v, extras = call
    (indices, counts), offsets, rows = extras.selected, extras.cu_seqlens_q, q.shape[:-2]
    if offsets is None and rows[-1] == k.shape[-3] > 0:
        offsets = buckets.even_offsets(math.prod(rows[:-1]), rows[-1], q.device)
    if offsets is None:
        return buckets.PaddedAxes(call, buckets.Sizes(0, 0, 0), (), (), {})
    q, k, v, indices = (x.flatten(0, -3) for x in (q, k, v, indices))
    if counts is not None:  # With the axes of the indices, they are padded alike.
        counts = counts.expand(*rows, k.shape[-2]).flatten(0, -2)[..., None]
    call = Call(spec, q, k, v, extras._replace(cu_seqlens_q=offsets, selected=(indices, counts)))
    members = {"cu_seqlens_q": ("offsets",), "selected": ("q", None, None)}
    return buckets.PaddedAxes(call, buckets.Sizes(len(offsets) - 1, len(q), len(q)), ("q",), ("q",), members)


def _choices(spec: Spec, q: jax.Array, extras: Extras, sizes: jax.Array) -> tuple[Extras, Choices]:
    """Takes the choices out of the extras again, with offsets that keep the kernels out of the padding."""
    (indices, counts), offsets = extras.selected, extras.cu_seqlens_q
    if offsets is not None:
        offsets = buckets.confine(spec, q, extras._replace(cu_seqlens_k=offsets), sizes).cu_seqlens_q
        counts = None if counts is None else counts[..., 0]
    return extras._replace(cu_seqlens_q=None, selected=None), Choices(indices, counts, offsets)


def _forward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, sizes: jax.Array) -> Any:
    out, lse, *stats = attend_selected(spec, q, k, v, *_choices(spec, q, extras, sizes))
    return out, lse, *(m[..., 0] for m in stats[:1])


def _backward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, saved: Saved, sizes: jax.Array
) -> tuple[jax.Array, ...]:
    arranged = arrange_selected(spec, q, k, v, *_choices(spec, q, extras, sizes))
    return jitted.gradients(Call(spec, q, k, v, extras), arranged, saved)


class _Operators(custom_ops.Operators):
    """The third result is the row maximum, or else empty. q, k and v always get their gradients."""

    named = ("q", "Tensor"), ("k", "Tensor"), ("v", "Tensor"), ("scale", "Tensor?")
    results = "(Tensor, Tensor, Tensor)"
    request = "bool learn_scale"

    def pack_results(self, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return (*results, results[1].new_empty(0))[:3]

    def write_request(self, lse_error: torch.Tensor | None, wanted: list[bool]) -> tuple[Any, ...]:
        return (wanted[3],)

    def read_request(self, *request: Any) -> tuple[Any, ...]:
        return None, [True, True, True, *request]


SELECTION = Op(
    functools.partial(check_call, _check, device_of_qkv),
    _forward,
    _backward,
    _padded_axes,
    direct="torch_bridge._runtime.direct.selection",
)
_operator = _Operators("selection_attention", SELECTION).forward
