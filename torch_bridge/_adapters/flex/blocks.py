"""Turns PyTorch's `BlockMask` into a mask function.

Its lists may hide more than its `mask_mod` does, or less, and only their values would tell. So the function
reads both, as the compiled FlexAttention does. A `mask_mod` that does not suit a kernel can be run by PyTorch
instead, on the partial blocks alone, into a table with a bit for each score.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention.flex_attention import BlockMask

from jaxflash._score_ir.intervals import FULL, PARTIAL
from torch_bridge._adapters.flex.scalar_indices import ScalarsAsIndices
from torch_bridge._private_torch import with_vmap
from torch_bridge._runtime import transport
from torch_bridge._runtime.admission import direct

DIRECT = "torch_bridge._adapters.flex.direct"
_UNBOUNDED = 1 << 30  # The block size of a mask that serves any lengths.
_SCORES_A_STEP = 1 << 22


type Shape = tuple[int, int, int, int]  # That of the scores, `[batch, heads, q, kv]`.


class Blocks(NamedTuple):
    """What a call reads of a `BlockMask`.

    Attributes:
        lists: the counts and the indices of the partial blocks, and then those of the full ones, if any.
        size: the queries and the keys of a block.
    """

    lists: tuple[torch.Tensor, ...]
    size: tuple[int, int]
    mask_mod: Callable[..., Any]


def read(mask: Any, shape: Shape) -> Blocks:
    _check(mask, shape)
    lists: tuple[Any, ...] = mask.kv_num_blocks, mask.kv_indices
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        lists += mask.full_kv_num_blocks, mask.full_kv_indices
    return Blocks(lists, mask.BLOCK_SIZE, mask.mask_mod)


def kinds_of(mask: Blocks, keys: int) -> torch.Tensor:
    """Each block's kind, `[batch or 1, heads or 1, rows, columns]`. Anything may have edited the lists."""
    lists, columns = mask.lists, -(-keys // mask.size[1])
    gpu = transport.direct_gpu(lists[0].device)
    if gpu and (kinds := direct(DIRECT).block_kinds(gpu, lists, columns)) is not None:
        return kinds
    kinds = _listed(lists[0], lists[1], columns, PARTIAL)
    kinds = kinds.maximum(_listed(lists[2], lists[3], columns, FULL)) if lists[2:] else kinds
    return kinds[(None,) * (4 - kinds.ndim)]


def as_function(mask: Blocks, kinds: torch.Tensor) -> Callable[..., Any]:
    _, (q_block, kv_block), mask_mod = mask
    by_batch, by_head = kinds.shape[0] > 1, kinds.shape[1] > 1

    def function(batch: Any, head: Any, q: Any, kv: Any) -> Any:
        # No position is negative, and truncation takes a tenth of the operations of `//`.
        row, column = q.div(q_block, rounding_mode="trunc"), kv.div(kv_block, rounding_mode="trunc")
        kind = kinds[batch if by_batch else 0, head if by_head else 0, row, column]
        return (kind >= FULL) | ((kind >= PARTIAL) & mask_mod(batch, head, q, kv))

    return function


def tabulated(mask: Blocks, kinds: torch.Tensor, shape: Shape) -> Callable[..., Any]:
    """What `mask_mod` says within the partial blocks. To count those, it waits for the device."""
    device, partial = kinds.device, (kinds == PARTIAL).expand(*shape[:2], -1, -1)
    height, width = map(min, mask.size, shape[2:])
    if not (count := len(blocks := partial.nonzero())):
        return lambda batch, head, q, kv: False

    def as_bits(blocks: torch.Tensor) -> torch.Tensor:
        """`[blocks, height, words]`, where a word has 16 keys."""
        batch, head, row, column = blocks.unbind(1)
        q = (row[:, None] * height + torch.arange(height, device=device)).clamp(max=shape[2] - 1)
        kv = (column[:, None] * width + torch.arange(width + -width % 16, device=device)).clamp(
            max=shape[3] - 1
        )
        in_row = torch.vmap(mask.mask_mod, (None, None, None, 0))
        with with_vmap(), ScalarsAsIndices():
            seen = torch.vmap(torch.vmap(in_row, (None, None, 0, None)))(batch, head, q, kv)
        bits = seen.unflatten(-1, (-1, 16)).short() << torch.arange(16, dtype=torch.int16, device=device)
        return bits.sum(-1, dtype=torch.int16)

    table = torch.cat([as_bits(x) for x in blocks.split(max(_SCORES_A_STEP // (height * width), 1))])
    spare = (1 << (count - 1).bit_length()) - count  # Over DLPack, each size of the table compiles.
    table = torch.nn.functional.pad(table, (0, 0, 0, 0, 0, spare))
    numbers = (partial.flatten().cumsum(0, dtype=torch.int32) - 1).view(partial.shape)

    def look_up(batch: Any, head: Any, q: Any, kv: Any) -> Any:
        row, column = q.div(height, rounding_mode="trunc"), kv.div(width, rounding_mode="trunc")
        i, j = q - row * height, kv - column * width
        return (table[numbers[batch, head, row, column], i, j >> 4].int() >> (j & 15)) & 1 == 1

    return look_up


def _listed(counts: torch.Tensor, indices: torch.Tensor, columns: int, kind: int) -> torch.Tensor:
    """`kind` for each block that the lists name, and 0 for the others. A spare column takes the rest."""
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    places = torch.where(used & (indices >= 0), indices, columns).clamp(max=columns).long()
    kinds = places.new_zeros(*places.shape[:-1], columns + 1, dtype=torch.int32)
    return kinds.scatter_(-1, places, kind)[..., :columns]


def _check(mask: Any, shape: Shape) -> None:
    if not isinstance(mask, BlockMask):
        raise TypeError(
            f"block_mask must be a BlockMask of PyTorch's, but got {type(mask).__name__}. "
            "Pass a function as mask_mod."
        )
    *outer, q, kv = mask.shape
    lengths_fit = (q, kv) == shape[2:] or min(mask.BLOCK_SIZE) >= _UNBOUNDED
    broadcasts = len(outer) <= 2 and all(
        [n == 1 or n == m for n, m in zip(outer[::-1], shape[1::-1], strict=False)]
    )
    if not (lengths_fit and broadcasts):
        raise ValueError(
            f"block_mask was made for shape {mask.shape}, but [batch, heads, q, kv] is {shape}. "
            "Only its batch and heads may be 1 instead."
        )
