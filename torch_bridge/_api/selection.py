"""`jaxflash.selection_attention` on tensors.

Between the check and either transport, `Extras.selected` holds `(block_indices, block_counts)`, and
`Extras.cu_seqlens_q` and `cu_seqlens_k` the offsets as they were given.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, Unpack

import jax
import torch

from jaxflash._api.selection import Choices, arrange_selected, attend_selected, selection_call
from jaxflash._core.keywords import SelectionOptions, with_keywords
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._transforms.jit import Call
from torch_bridge._api.attention import take_values
from torch_bridge._runtime import custom_ops
from torch_bridge._runtime.arguments import Integers, autocast_dtype, cast, common_device, counted
from torch_bridge._runtime.autograd import attend, refuse_transforms
from torch_bridge._runtime.checked_calls import check_call, device_of_qkv
from torch_bridge._runtime.distributed import is_dtensor, refuse_context_parallel
from torch_bridge._runtime.encoding import encode
from torch_bridge._runtime.op import Op
from torch_bridge._runtime.shards import Shards
from torch_bridge._runtime.xla import buckets, jitted


@with_keywords
def selection_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    block_indices: Integers,
    block_counts: Integers | None,
    cu_seqlens: Integers | None = None,
    *,
    block_size: int = 64,
    v_dim: int | None = None,
    scale: torch.Tensor | float | None = None,
    return_lse: bool = False,
    return_stats: bool = False,
    **options: Unpack[SelectionOptions[torch.Tensor, torch.dtype]],
) -> Any:
    """`jaxflash.selection_attention` on tensors, which describes the options.

    The call is ordered on the current stream, and the tensors may have any strides.

    Args:
        q: `[*batch, queries, heads, dim]`, or with `cu_seqlens` `[tokens, heads, dim]`. In bfloat16,
            float16 or float32, on a CPU or a CUDA device.
        k: `[*batch, keys, kv_heads, dim]` or `[tokens, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: shaped like k, with a last axis `v_dim` of its own. None for latent attention.
        block_indices: `[*batch, queries, kv_heads, choices]` or `[tokens, kv_heads, choices]`.
        block_counts: how many of the choices hold, for each token and KV head. None takes them all.
        v_dim: for latent attention (MLA), where the values are the first `v_dim` columns of k.

    Returns:
        The output, shaped like q with `v_dim` for its last axis. With `return_lse`, a pair of that and the
        log-sum-exp, `[..., heads]` in float32. With `return_stats`, `(out, m, l)`, the last two
        `[..., heads, 1]` in float32. All but `m` are differentiable in q, k, v, `scale` and `sinks`.
    """
    arguments: dict[str, Any] = dict(q=q, k=k, v=v, block_indices=block_indices, block_counts=block_counts)
    arguments.update(cu_seqlens=cu_seqlens, block_size=block_size, scale=scale, return_lse=return_lse)
    arguments.update(return_stats=return_stats, **options)
    refuse_context_parallel()
    if (is_watched := custom_ops.is_watched(q)) and is_dtensor(q):
        return _on_shards(arguments, v_dim)
    if (dtype := autocast_dtype(q)) is not None:
        arguments |= {name: cast(arguments[name], dtype) for name in "qkv"}
        if options.get("out_dtype") in (torch.bfloat16, torch.float16):
            arguments["out_dtype"] = dtype
    take_values(arguments, v_dim)
    device_of_qkv(arguments)
    if is_watched:
        refuse_transforms(*arguments.values())
        qkv = [arguments.pop(name) for name in "qkv"]
        learnable = arguments.pop("scale") if isinstance(scale, torch.Tensor) else None
        out, lse, *row_max = _operator(*qkv, learnable, *encode(arguments))
    else:
        out, lse, *row_max = attend(SELECTION, arguments)
    if not return_stats:
        return (out, lse) if return_lse else out
    m = row_max[0].detach()[..., None]
    return out, m, (lse[..., None] - m.masked_fill(m == -torch.inf, 0)).exp()


def _on_shards(arguments: dict[str, Any], v_dim: int | None) -> Any:
    common_device(q=arguments["q"], k=arguments["k"])
    shards = Shards(arguments["q"], arguments["k"])
    results = selection_attention(**shards.local(arguments), v_dim=v_dim)
    return tuple([shards.whole(x) for x in results]) if isinstance(results, tuple) else shards.whole(results)


def _check(**arguments: Any) -> Call:
    spec, q, k, v, extras, (indices, counts, q_offsets, k_offsets) = selection_call(**arguments)
    extras = extras._replace(cu_seqlens_q=q_offsets, cu_seqlens_k=k_offsets, selected=(indices, counts))
    return Call(spec, q, k, v, extras)


def _padded_axes(call: Call) -> buckets.PaddedAxes:
    """The kernels take lengths only as offsets. So a dense call with as many queries as keys goes as a packed
    one, and any other keeps its shapes."""
    spec, q, k, v, extras = call
    offsets, rows = extras.cu_seqlens_q, q.shape[:-2]
    if offsets is None and rows[-1] == k.shape[-3] > 0:
        offsets = buckets.even_offsets(math.prod(rows[:-1]), rows[-1], q.device)
    if offsets is None:
        return buckets.PaddedAxes(call, buckets.Sizes(0, 0, 0), (), (), {})
    q, k, v, indices = (x.flatten(0, -3) for x in (q, k, v, counted(*extras.selected)))
    call = Call(spec, q, k, v, extras._replace(cu_seqlens_q=offsets, selected=(indices, None)))
    members = {"cu_seqlens_q": ("offsets",), "cu_seqlens_k": ("offsets",), "selected": ("q", None, None)}
    real, kv_rows = (
        buckets.Sizes(len(offsets) - 1, len(q), len(k)),
        "q" if extras.cu_seqlens_k is None else "kv",
    )
    return buckets.PaddedAxes(call, real, ("q",), (kv_rows,), members)


def _choices(spec: Spec, q: jax.Array, extras: Extras, sizes: jax.Array | None) -> tuple[Extras, Choices]:
    """Takes the choices out of the extras again, with offsets that keep the kernels out of the padding."""
    (indices, counts), q_offsets, k_offsets = extras.selected, extras.cu_seqlens_q, extras.cu_seqlens_k
    if q_offsets is not None and sizes is not None:
        both = extras._replace(cu_seqlens_k=q_offsets) if k_offsets is None else extras
        both = buckets.confine(spec, q, both, sizes)
        q_offsets, k_offsets = both.cu_seqlens_q, None if k_offsets is None else both.cu_seqlens_k
    extras = extras._replace(cu_seqlens_q=None, cu_seqlens_k=None, selected=None)
    return extras, Choices(indices, counts, q_offsets, k_offsets)


def _forward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, sizes: Any = None) -> Any:
    out, lse, *stats = attend_selected(spec, q, k, v, *_choices(spec, q, extras, sizes))
    return out, lse, *(m[..., 0] for m in stats[:1])


def _backward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, saved: Saved, sizes: jax.Array
) -> tuple[jax.Array, ...]:
    arranged = arrange_selected(spec, q, k, v, *_choices(spec, q, extras, sizes))
    return jitted.gradients(Call(spec, q, k, v, extras), arranged, saved)


class _Operators(custom_ops.Operators):
    """The third result is the row maximum, or else empty. Exported programs hold the forward's schema."""

    named = ("q", "Tensor"), ("k", "Tensor"), ("v", "Tensor"), ("scale", "Tensor?")
    results = "(Tensor, Tensor, Tensor)"

    def pack_results(self, results: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return (*results, results[1].new_empty(0))[:3]


SELECTION = Op(
    functools.partial(check_call, _check, device_of_qkv),
    _forward,
    _backward,
    _padded_axes,
    direct="torch_bridge._runtime.direct.selection",
    unpadded=_forward,
)
_operator = _Operators("selection_attention", SELECTION).forward
