"""The lists of `jaxflash/_core/selection_lists.py`, which describes them, made by PyTorch's operators.

No operator here waits for the GPU or sends it anything. Where JAX relies on XLA to fuse many small steps,
this takes a library's sort or search, since each operator is a launch. All integers are int32.
"""

import math

import torch
from torch import Tensor

from jaxflash._core.selection_lists import NONE, Choosers, list_count
from jaxflash._core.spec import Extras, Spec


def tidy(offsets: Tensor, rows: int) -> Tensor:
    return offsets.clamp(0, rows).cummax(0).values


def selected(
    spec: Spec, indices: Tensor, counts: Tensor | int | None, offsets: Tensor | None, kv_rows: int
) -> Tensor:
    """`Extras.selected`, row-major and shaped as the `indices`, but with at least one choice."""
    assert spec.block_size is not None
    q_rows, _, choices = indices.shape[-3:]
    if choices == 0:
        return indices.new_full((*indices.shape[:-1], 1), NONE)
    seen = _keys_seen(spec, offsets, q_rows, kv_rows, indices)
    unwanted = (indices < 0) | (indices >= (seen + (spec.block_size - 1)) // spec.block_size)
    if counts is not None:
        unwanted |= _arange(0, choices, indices) >= (counts if isinstance(counts, int) else counts[..., None])
    blocks = indices.masked_fill(unwanted, NONE).sort().values
    blocks[..., 1:].masked_fill_(blocks[..., 1:] == blocks[..., :-1], NONE)
    return blocks.sort().values.contiguous()


def choosers(spec: Spec, extras: Extras, kv_rows: int) -> Choosers:
    """Inverts `extras.selected`, which has at most one batch axis. The results have exactly one."""
    assert spec.block_size is not None
    blocks, lists = extras.selected, list_count(spec, extras, kv_rows)
    batch, q_rows, kv_heads, choices = (1, *blocks.shape)[-4:]
    query, own_list = _arange(0, q_rows, blocks), blocks
    if extras.packed:
        number, first, _ = _owners(extras.cu_seqlens_q, query)
        query, own_list = query - first, blocks + (first // spec.block_size + number)[:, None, None]

    shape = batch, kv_heads, lists + 1
    key_type = torch.int16 if math.prod(shape) < 1 << 15 else torch.int32  # Narrow keys halve the passes.
    names = torch.arange(math.prod(shape), dtype=key_type, device=blocks.device).view(shape)
    keys = names[:, None, :, :1] + own_list.clamp(max=lists).to(key_type)
    sorted_keys, order = keys.flatten().sort(stable=True)
    by_head = batch, kv_heads, q_rows * choices
    starts = torch.searchsorted(sorted_keys.view(by_head), names, out_int32=True)
    return Choosers._make((starts, query[:, None, None].expand(keys.shape).take(order).view(by_head)))


def _keys_seen(spec: Spec, offsets: Tensor | None, q_rows: int, kv_rows: int, like: Tensor) -> Tensor | int:
    """How many of its sequence's keys each query may see, as `[q_rows, 1, 1]`. Below 0 means none."""
    if offsets is None:
        return _arange(kv_rows - q_rows + 1, kv_rows + 1, like)[:, None, None] if spec.causal else kv_rows
    rows = _arange(0, q_rows, like)
    _, first, end = _owners(offsets, rows)
    return ((end.minimum(rows + 1) if spec.causal else end) - first)[:, None, None]


def _owners(offsets: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each row, its sequence's number, first row and end. The last two are equal for a spare row."""
    passed = torch.searchsorted(offsets, rows, right=True, out_int32=True)
    number, following = (passed - 1).clamp_(min=0), passed.clamp(max=len(offsets) - 1)
    return number, offsets.index_select(0, number), offsets.index_select(0, following)


def _arange(start: int, stop: int, like: Tensor) -> Tensor:
    return torch.arange(start, stop, dtype=torch.int32, device=like.device)
