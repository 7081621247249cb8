"""Turns what a transformers model asks of its mask function into a `Visibility`."""

from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._adapters.transformers.packing import can_read, changes, running
from torch_bridge._adapters.transformers.predicates import Pattern, recognise
from torch_bridge._adapters.transformers.visibility import Visibility


def describe_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: torch.Tensor | int = 0,
    kv_offset: int = 0,
    *,
    mask_function: Callable[..., Any],
    attention_mask: torch.Tensor | Visibility | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool | None = None,
    use_vmap: bool = False,
    config: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Visibility:
    """The mask function for `AttentionMaskInterface`. The offsets place the first query and key.

    Only transformers' bidirectional masks, which serve cross attention too, pass
    `allow_is_bidirectional_skip`.
    """
    if isinstance(attention_mask, Visibility):  # `generate` made it ahead of the forward.
        return attention_mask
    if attention_mask is not None and attention_mask.ndim != 2:
        raise ValueError(
            f"attention_mask has shape {tuple(attention_mask.shape)}, "
            "but must be [batch, keys] or [batch, heads, queries, keys]."
        )
    # A decode step over a static cache. It may be compiled, so only tensors' values may differ from the last.
    steady = q_length == 1 and not allow_is_causal_skip
    pattern = None if use_vmap else recognise(mask_function)  # `use_vmap` marks a model's own overlay.
    seen = Visibility((batch_size, 1, q_length, kv_length), dtype, torch.device(device))
    if pattern is None or not _fits_kernels(pattern, q_length, kv_length):
        from transformers.masking_utils import sdpa_mask

        pattern, seen.among_keys = Pattern(), allow_is_bidirectional_skip is None
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        seen.mask = sdpa_mask(
            *sizes, mask_function, allow_is_causal_skip=False, use_vmap=use_vmap, device=device
        )

    seen.causal, seen.window = pattern.causal, pattern.window
    seen.among_keys |= pattern.causal
    if seen.has_positions or seen.among_keys:
        offset = q_offset - kv_offset
        if steady or isinstance(offset, torch.Tensor):  # A copy: the cache counts on in place.
            offset = (torch.zeros(batch_size, dtype=torch.int32, device=device) + offset).to(torch.int32)
        seen.q_offset = offset
    if attention_mask is not None:
        present = attention_mask[:, kv_offset : kv_offset + kv_length].bool()
        seen.present = torch.nn.functional.pad(present, (0, kv_length - present.shape[-1]))  # Free slots.

    packing = running.packing
    if packing is not None and not (
        packing.is_about(config) and (seen.among_keys or (q_length == kv_length and not packing.crosses))
    ):
        packing = None
    if packing is not None:
        packing.heeded = True
    restarts = None
    if packing is not None and packing.cu_seq_lens_q is None and pattern.documents is None:
        restarts = seen.restarts(packing.position_ids, packing.may_repeat)
    found = None if seen.present is None else _hide_padding(seen, seen.present, steady, restarts)

    if pattern.documents is not None:
        seen = _within_documents(seen, pattern, None if packing is None else packing.position_ids)
    elif pattern.chunks is not None:
        starts, seen.chunk_size = pattern.chunks
        q_ids, kv_ids = (
            ((torch.arange(length, device=device) + first - starts[:, None]) // seen.chunk_size).int()
            for length, first in ((q_length, q_offset), (kv_length, kv_offset))
        )
        seen.segment_ids = q_ids, kv_ids
    if packing is None or seen.settled:
        return seen
    if packing.cu_seq_lens_q is not None:
        return seen.split_at(packing.cu_seq_lens_q, packing.cu_seq_lens_k)
    # A model's own numbering is worth a look only if the host has not just waited for the padding.
    seen.settled = restarts is not None or (
        packing.own_positions and (seen.is_ragged or q_length != kv_length)
    )
    if restarts is None:
        return seen
    packing.note_traced(restarts)
    return seen.restarted(restarts, found) or seen


def _within_documents(seen: Visibility, pattern: Pattern, position_ids: torch.Tensor | None) -> Visibility:
    """For the packing that transformers has found itself. In 5.17 it counts chunks from the row's start."""
    documents: Any = pattern.documents
    if pattern.chunks is None:
        return seen.split(documents)
    starts, size = pattern.chunks
    places = position_ids if pattern.positions is None else pattern.positions
    if places is None or places.ndim != 2 or places.shape[1] != seen.shape[2]:
        places = torch.arange(seen.shape[2], device=seen.device)
    ids = (changes(documents) | changes((places.to(seen.device) - starts[:, None]) // size)).cumsum(-1).int()
    return seen.with_segments(ids, ids)


def _fits_kernels(pattern: Pattern, queries: int, keys: int) -> bool:
    """Whether the pattern's packing is of self-attention, and its positions differ as the indices do.

    They do where positions rise by one within each packed sequence. transformers finds the sequences by that
    rule, so a trace, which cannot look, relies on it.
    """
    documents, positions = pattern.documents, pattern.positions
    if documents is None:
        return positions is None
    if not documents.shape[1] == queries == keys:
        return False
    if positions is None or not can_read(positions):
        return True
    return bool(((positions.diff() == 1) | (documents.diff() != 0)).all())


def _hide_padding(
    seen: Visibility, present: torch.Tensor, steady: bool, restarts: torch.Tensor | None
) -> bool | None:
    """Bounds each row's keys, and adds a mask only for holes between the bounds.

    Its one wait for the device also tells whether there are any `restarts`.
    """
    keys = seen.shape[-1]
    index = torch.arange(keys, dtype=torch.int32, device=present.device)
    ends = torch.where(present, index + 1, 0).amax(-1)
    starts = torch.where(present, index, ends[:, None]).amin(-1)
    padded, holes, found = True, True, None
    if can_read(present):
        counted = present, ends - starts, *(() if restarts is None else (restarts,))
        count, spanned, *others = torch.stack([x.sum() for x in counted]).tolist()
        padded, holes, found = count < present.numel(), count < spanned, any(others)
    if padded or steady:
        seen.kv_starts, seen.kv_lengths = starts, ends
    if holes:
        present = present[:, None, None, :]
        seen.mask = present if seen.mask is None else seen.mask & present
    return found
