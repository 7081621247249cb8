"""The lists of `jaxflash/_core/selection_lists.py`, which describes them, made by PyTorch's operators.

No operator here waits for the GPU or sends it anything. Where JAX relies on XLA to fuse many small steps,
this takes a library's sort or search, since each operator is a launch. All integers are int32.
"""

import math

import torch
from torch import Tensor

from jaxflash._core.selection_lists import NONE, Choosers, list_count
from jaxflash._core.spec import Extras, Spec
from torch_bridge._runtime.arguments import counted
from torch_bridge._runtime.direct.layouts import PIECE, is_row_major


def tidy(offsets: Tensor, rows: int) -> Tensor:
    return offsets.clamp(0, rows).cummax(0).values


def selected(
    spec: Spec, indices: Tensor, counts: Tensor | int | None, extras: Extras, kv_rows: int
) -> Tensor:
    """`Extras.selected`, row-major and with the leading axes of the `indices`."""
    assert spec.block_size is not None
    if spec.assume_unique:
        return _listed(spec, indices, counts, NONE)
    seen, span = (
        _keys_seen(spec, extras, indices.shape[-3], kv_rows, indices),
        spec.block_size * spec.block_parts,
    )
    blocks = _listed(spec, indices, counts, (seen + (span - 1)) // span)
    if spec.block_parts == 1:
        return blocks
    parts = torch.add(
        _arange(0, spec.block_parts, blocks), blocks[..., None], alpha=spec.block_parts
    ).flatten(-2)
    return parts.masked_fill_(parts >= (seen + (spec.block_size - 1)) // spec.block_size, NONE)


def over_cache(spec: Spec, indices: Tensor, counts: Tensor | int | None) -> Tensor:
    return _listed(spec, indices, counts, NONE)


def is_ready(spec: Spec, indices: Tensor, counts: Tensor | int | None) -> bool:
    """Whether the caller's indices are `Extras.selected` just as they lie."""
    if not spec.assume_unique or counts is not None or indices.dtype is not torch.int32 or indices.is_neg():
        return False
    return indices.shape[-1] > 0 and not indices.data_ptr() % PIECE and is_row_major(indices)


def _listed(spec: Spec, indices: Tensor, counts: Tensor | int | None, reach: Tensor | int) -> Tensor:
    if indices.shape[-1] == 0:
        return indices.new_full((*indices.shape[:-1], 1), NONE, dtype=torch.int32)
    blocks = counted(indices, counts)
    if spec.assume_unique:
        return blocks if is_ready(spec, blocks, None) else blocks.clone(memory_format=torch.contiguous_format)
    blocks = blocks.masked_fill((blocks < 0) | (blocks >= reach), NONE).sort().values
    blocks[..., 1:].masked_fill_(blocks[..., 1:] == blocks[..., :-1], NONE)
    return blocks.sort().values.contiguous()


def choosers(spec: Spec, extras: Extras, kv_rows: int) -> Choosers:
    """Inverts `extras.selected`, which has at most one batch axis. The results have exactly one."""
    assert spec.block_size is not None
    blocks, lists = extras.selected, list_count(spec, extras, kv_rows)
    batch, q_rows, kv_heads, choices = (1, *blocks.shape)[-4:]
    if spec.assume_unique:  # The lists are the caller's own.
        reach = (_keys_seen(spec, extras, q_rows, kv_rows, blocks) + (spec.block_size - 1)) // spec.block_size
        blocks = blocks.masked_fill((blocks < 0) | (blocks >= reach), NONE)
    query, own_list = _arange(0, q_rows, blocks), blocks
    if extras.packed:
        number, first, _ = _owners(extras.cu_seqlens_q, query)
        first_key = extras.cu_seqlens_k.index_select(0, number)
        query, own_list = query - first, blocks + (first_key // spec.block_size + number)[:, None, None]

    shape = batch, kv_heads, lists + 1
    key_type = torch.int16 if math.prod(shape) < 1 << 15 else torch.int32  # Narrow keys halve the passes.
    names = torch.arange(math.prod(shape), dtype=key_type, device=blocks.device).view(shape)
    keys = names[:, None, :, :1] + own_list.clamp(max=lists).to(key_type)
    sorted_keys, order = keys.flatten().sort(stable=True)
    by_head = batch, kv_heads, q_rows * choices
    starts = torch.searchsorted(sorted_keys.view(by_head), names, out_int32=True)
    return Choosers._make((starts, query[:, None, None].expand(keys.shape).take(order).view(by_head)))


def _keys_seen(spec: Spec, extras: Extras, q_rows: int, kv_rows: int, like: Tensor) -> Tensor | int:
    """How many of its sequence's keys each query may see, as `[q_rows, 1, 1]`. Below 0 means none."""
    if not extras.packed:
        return _arange(kv_rows - q_rows + 1, kv_rows + 1, like)[:, None, None] if spec.causal else kv_rows
    rows = _arange(0, q_rows, like)
    number, first, end = _owners(extras.cu_seqlens_q, rows)
    keys = end - first
    if (offsets := extras.cu_seqlens_k) is not extras.cu_seqlens_q:
        keys = offsets.diff(append=offsets[-1:]).index_select(0, number).masked_fill_(keys == 0, 0)
    return (keys - (end - rows).sub_(1).clamp_(min=0) if spec.causal else keys)[:, None, None]


def _owners(offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row, its sequence's number, first row and end. The last two are equal for a spare row."""
    passed = torch.searchsorted(offsets, rows, right=True, out_int32=True)
    number, following = (passed - 1).clamp_(min=0), passed.clamp(max=len(offsets) - 1)
    return number, offsets.index_select(0, number), offsets.index_select(0, following)


def _arange(start: int, stop: int, like: Tensor) -> Tensor:
    return torch.arange(start, stop, dtype=torch.int32, device=like.device)
