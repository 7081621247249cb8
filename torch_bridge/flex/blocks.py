"""Turns PyTorch's `BlockMask` into a mask function.

Its lists may hide more than its `mask_mod` does, or less, and only their values would tell. So the function
reads both, as the compiled FlexAttention does.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask

PARTIAL, FULL = 1, 2
_UNBOUNDED = 1 << 30  # The block size of a mask that serves any lengths.


def as_function(mask: BlockMask, shape: tuple[int, int, int, int]) -> Callable[..., Any]:
    """For scores of shape `[batch, heads, q, kv]`."""
    _check(mask, shape)
    q_block, kv_block = mask.BLOCK_SIZE
    columns = -(-shape[3] // kv_block)
    kinds = _listed(mask.kv_num_blocks, mask.kv_indices, columns, PARTIAL)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        kinds = kinds | _listed(mask.full_kv_num_blocks, mask.full_kv_indices, columns, FULL)
    kinds = kinds[(None,) * (4 - kinds.ndim)]

    def function(batch: Any, head: Any, q: Any, kv: Any) -> Any:
        outer = [at if size > 1 else 0 for at, size in zip((batch, head), kinds.shape, strict=False)]
        # No position is negative, and truncation takes a tenth of the operations of `//`.
        kind = kinds[*outer, q.div(q_block, rounding_mode="trunc"), kv.div(kv_block, rounding_mode="trunc")]
        return (kind >= FULL) | ((kind == PARTIAL) & mask.mask_mod(batch, head, q, kv))

    return function


def _listed(counts: torch.Tensor, indices: torch.Tensor, columns: int, kind: int) -> torch.Tensor:
    """`kind` for each block that the lists name, and 0 for the others. A last column takes what is unused."""
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    places = torch.where(used & (indices >= 0), indices, columns).clamp(max=columns).long()
    return places.new_zeros(*places.shape[:-1], columns + 1, dtype=torch.int32).scatter_(-1, places, kind)


def _check(mask: Any, shape: tuple[int, int, int, int]) -> None:
    if not isinstance(mask, BlockMask):
        raise TypeError(
            f"block_mask must be a BlockMask of PyTorch's, but got {type(mask).__name__}. "
            "Pass a function as mask_mod."
        )
    *outer, q, kv = mask.shape
    lengths_fit = (q, kv) == shape[2:] or min(mask.BLOCK_SIZE) >= _UNBOUNDED
    broadcasts = len(outer) <= 2 and all(n in (1, m) for n, m in zip(outer[::-1], shape[1::-1], strict=False))
    if not (lengths_fit and broadcasts):
        raise ValueError(
            f"block_mask was made for shape {mask.shape}, but [batch, heads, q, kv] is {shape}. "
            "Only its batch and heads may be 1 instead."
        )
