"""vLLM's cache and its slots, as views that the calls on a paged cache take."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge._api.paged import append_kv
from torch_bridge._runtime.arguments import FP8


def fused(kv_cache: Tensor, head_size: int) -> Tensor:
    """From `[blocks, 2, block_size, kv_heads * head_size]` to `[2, blocks, ..., kv_heads, head_size]`."""
    return _typed(kv_cache).transpose(0, 1).unflatten(-1, (-1, head_size))


def latent(kv_cache: Tensor) -> Tensor:
    """From `[blocks, block_size, head_size]` to `[blocks, block_size, 1, head_size]`."""
    return _typed(kv_cache).unsqueeze(2)


def _typed(kv_cache: Tensor) -> Tensor:
    """vLLM keeps fp8 as bytes."""
    return kv_cache.view(FP8) if kv_cache.dtype is torch.uint8 else kv_cache


def descales(pages: Tensor, **scales: Tensor) -> dict[str, Any]:
    """A checkpoint may have scales where the cache is not in fp8. They then count for nothing."""
    return scales if pages.dtype is FP8 else {}


def write(pages: Tensor, k: Tensor, v: Tensor | None, slot_mapping: Tensor, **scales: Tensor) -> None:
    """The tokens may be padded beyond their slots, or the slots beyond their tokens."""
    count = min(len(k), slot_mapping.numel())
    # The low halves of the int64s, which spares each layer the kernels of a cast.
    slots = slot_mapping.flatten().contiguous().view(torch.int32)[:: slot_mapping.itemsize // 4][:count]
    append_kv(k[:count], v if v is None else v[:count], pages, None, slots=slots, **descales(pages, **scales))
