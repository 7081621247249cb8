"""Dense and packed attention on tensors."""

from typing import Any, Unpack

import torch

from jaxflash._api.checks.arguments import flag, latent_values
from jaxflash._core.keywords import DenseOptions, PackedOptions, as_asked, with_keywords
from torch_bridge._api.dropout import key_for_call
from torch_bridge._runtime import custom_ops
from torch_bridge._runtime.arguments import Integers, autocast_dtype, cast, common_device
from torch_bridge._runtime.autograd import attend, refuse_transforms
from torch_bridge._runtime.checked_calls import device_of_qkv
from torch_bridge._runtime.distributed import is_dtensor, refuse_context_parallel
from torch_bridge._runtime.encoding import encode
from torch_bridge._runtime.op import ATTENTION
from torch_bridge._runtime.shards import Shards


@with_keywords
def flash_attn(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    *,
    v_dim: int | None = None,
    mask: torch.Tensor | None = None,
    generator: torch.Generator | None = None,
    return_lse: bool = False,
    **options: Unpack[DenseOptions[torch.Tensor, torch.dtype]],
) -> Any:
    """`jaxflash.attention` on tensors, which describes the options.

    The call is ordered on the current stream, and the tensors may have any strides.

    Args:
        q: `[*batch, queries, heads, dim]` in bfloat16, float16, float32 or float8_e4m3fn, on a CPU or a
            CUDA device.
        k: `[*batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[*batch, keys, kv_heads, v_dim]`. None for latent attention.
        v_dim: for latent attention (MLA), where the values are the first `v_dim` columns of k.
        generator: draws the dropout key. By default PyTorch's generator for the device does.
        dropout_key: a key from `draw_dropout_key`, to use instead of a new one.
        deterministic: is also turned on by `torch.use_deterministic_algorithms`.

    Returns:
        The output, `[*batch, queries, heads, v_dim]`. With `return_lse`, a pair of that and the
        log-sum-exp, `[*batch, queries, heads]` in float32. Both are differentiable in every tensor
        of floats. A call in fp8 has no derivative. With `return_max`, each row's largest score comes last.
    """
    return _attend({"q": q, "k": k, "v": v, "mask": mask, **options}, v_dim, generator, return_lse)


@with_keywords
def varlen_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    cu_seqlens_q: Integers,
    cu_seqlens_k: Integers | None = None,
    *,
    v_dim: int | None = None,
    generator: torch.Generator | None = None,
    return_lse: bool = False,
    **options: Unpack[PackedOptions[torch.Tensor, torch.dtype]],
) -> Any:
    """`jaxflash.varlen_attention` on tensors, which describes the options.

    The call is ordered on the current stream, and the tensors may have any strides.

    Args:
        q: `[q_tokens, heads, dim]` in bfloat16, float16, float32 or float8_e4m3fn, on a CPU or a
            CUDA device.
        k: `[kv_tokens, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[kv_tokens, kv_heads, v_dim]`, or None with `v_dim`, as in `flash_attn`.
        cu_seqlens_q: `[sequences + 1]`, where each sequence's queries start, and where the last one's end.
        cu_seqlens_k: the same for the keys. By default it is `cu_seqlens_q`.
        generator: as in `flash_attn`, like `dropout_key` and `deterministic`.

    Returns:
        The output, `[q_tokens, heads, v_dim]`. With `return_lse`, a pair of that and the log-sum-exp,
        `[q_tokens, heads]` in float32. Both are differentiable in every tensor of floats. A call in fp8 has
        no derivative.
    """
    offsets = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return _attend({"q": q, "k": k, "v": v, **offsets, **options}, v_dim, generator, return_lse)


def take_values(arguments: dict[str, Any], v_dim: int | None) -> None:
    """In a latent call, makes v a view of the keys' columns, through which its gradient then flows."""
    if arguments["v"] is None:
        common_device(k=arguments["k"])
    arguments["v"], arguments["latent"] = latent_values(arguments["k"], arguments["v"], v_dim)


def _attend(
    arguments: dict[str, Any], v_dim: int | None, generator: torch.Generator | None, return_lse: bool
) -> Any:
    refuse_context_parallel()
    q = arguments["q"]
    if (is_watched := custom_ops.is_watched(q)) and is_dtensor(q):
        return _on_shards(arguments, v_dim, generator, return_lse)
    if (dtype := autocast_dtype(q)) is not None:
        arguments |= {name: cast(arguments[name], dtype) for name in "qkv"}
        if arguments.get("out_dtype") in (torch.bfloat16, torch.float16):
            arguments["out_dtype"] = dtype
    if v_dim is not None or arguments["v"] is None:
        take_values(arguments, v_dim)
    rate, key = arguments.get("dropout_rate", 0.0), arguments.get("dropout_key")
    if not isinstance(rate, float) or rate or key is not None or generator is not None:
        arguments["dropout_key"] = key_for_call(device_of_qkv(arguments), rate, key, generator)
    if return_max := "return_max" in arguments and flag("return_max", arguments.pop("return_max")):
        arguments["return_max"] = True
    if is_watched:
        refuse_transforms(*arguments.values())
        device_of_qkv(arguments)
        if torch.are_deterministic_algorithms_enabled():
            arguments["deterministic"] = True
        results = custom_ops.attention(*encode({name: x for name, x in arguments.items() if x is not None}))
    else:
        return_lse = flag("return_lse", return_lse)
        results = attend(ATTENTION, arguments, not (return_lse or return_max))
    return as_asked(results, return_lse, return_max)


def _on_shards(
    arguments: dict[str, Any], v_dim: int | None, generator: torch.Generator | None, return_lse: bool
) -> Any:
    device = common_device(q=arguments["q"], k=arguments["k"])
    shards, rate = Shards(arguments["q"], arguments["k"]), arguments.get("dropout_rate", 0.0)
    if not isinstance(rate, (int, float)) or rate:
        arguments |= {
            name: x for name, x in shards.dropout_ids(device).items() if arguments.get(name) is None
        }
    results = _attend(shards.local(arguments), v_dim, generator, return_lse)
    return tuple([shards.whole(x) for x in results]) if isinstance(results, tuple) else shards.whole(results)
