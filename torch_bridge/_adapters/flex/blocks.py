"""Turns PyTorch's `BlockMask` into a mask function.

Its lists may hide more than its `mask_mod` does, or less, and only their values would tell. So the function
reads both, as the compiled FlexAttention does. A `mask_mod` that does not suit a kernel can be run by PyTorch
instead, on the partial blocks alone, into a table with a bit for each score.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_mask

PARTIAL, FULL = 1, 2
_UNBOUNDED = 1 << 30  # The block size of a mask that serves any lengths.
_SCORES_A_STEP = 1 << 22


def as_function(mask: BlockMask, shape: tuple[int, int, int, int], *, tabulated: bool) -> Callable[..., Any]:
    """For scores of shape `[batch, heads, q, kv]`."""
    _check(mask, shape)
    q_block, kv_block = mask.BLOCK_SIZE
    columns = -(-shape[3] // kv_block)
    kinds = _listed(mask.kv_num_blocks, mask.kv_indices, columns, PARTIAL)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        kinds = kinds | _listed(mask.full_kv_num_blocks, mask.full_kv_indices, columns, FULL)
    kinds = kinds[(None,) * (4 - kinds.ndim)]
    mask_mod = _tabulate(mask, shape, kinds[..., :columns] == PARTIAL) if tabulated else mask.mask_mod

    def function(batch: Any, head: Any, q: Any, kv: Any) -> Any:
        outer = [at if size > 1 else 0 for at, size in zip((batch, head), kinds.shape, strict=False)]
        # No position is negative, and truncation takes a tenth of the operations of `//`.
        kind = kinds[*outer, q.div(q_block, rounding_mode="trunc"), kv.div(kv_block, rounding_mode="trunc")]
        return (kind >= FULL) | ((kind == PARTIAL) & mask_mod(batch, head, q, kv))

    return function


def _tabulate(mask: BlockMask, shape: tuple[int, int, int, int], partial: torch.Tensor) -> Callable[..., Any]:
    """What `mask_mod` says within the partial blocks. To count those, it waits for the device."""
    device, partial = partial.device, partial.expand(*shape[:2], -1, -1)
    height, width = map(min, mask.BLOCK_SIZE, shape[2:])
    if not (count := len(blocks := partial.nonzero())):
        return lambda batch, head, q, kv: False

    def as_bits(blocks: torch.Tensor) -> torch.Tensor:
        """`[blocks, height, words]`, where a word has 16 keys."""
        batch, head, row, column = blocks.unbind(1)

        def in_block(n: Any, _: Any, i: Any, j: Any) -> Any:
            q, kv = row[n] * height + i, column[n] * width + j
            return mask.mask_mod(batch[n], head[n], q.clamp(max=shape[2] - 1), kv.clamp(max=shape[3] - 1))

        seen = create_mask(in_block, len(blocks), 1, height, -(-width // 16) * 16, device)[:, 0]
        bits = seen.unflatten(-1, (-1, 16)).short() << torch.arange(16, dtype=torch.int16, device=device)
        return bits.sum(-1, dtype=torch.int16)

    table = torch.cat([as_bits(x) for x in blocks.split(max(_SCORES_A_STEP // (height * width), 1))])
    spare = (1 << (count - 1).bit_length()) - count  # Each size of the table compiles.
    table = torch.nn.functional.pad(table, (0, 0, 0, 0, 0, spare))
    numbers = (partial.flatten().cumsum(0, dtype=torch.int32) - 1).view(partial.shape)

    def read(batch: Any, head: Any, q: Any, kv: Any) -> Any:
        row, column = q.div(height, rounding_mode="trunc"), kv.div(width, rounding_mode="trunc")
        i, j = q - row * height, kv - column * width
        return (table[numbers[batch, head, row, column], i, j >> 4].int() >> (j & 15)) & 1 == 1

    return read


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
