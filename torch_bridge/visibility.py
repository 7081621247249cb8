"""The mask of a transformers model, as the options of `flash_attn` that say the same."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.utils._pytree import tree_map_only

from torch_bridge.predicates import Pattern, recognise


@dataclasses.dataclass(eq=False)
class Visibility:
    """Which keys each query sees. It is made once a forward, and passes through the model as its mask.

    A model that computes with its mask finds here the additive one of eager attention.
    """

    shape: tuple[int, int, int, int]  # `[batch, 1, queries, keys]`
    dtype: torch.dtype
    device: torch.device
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    q_offset: torch.Tensor | int | None = None
    kv_starts: torch.Tensor | None = None
    kv_lengths: torch.Tensor | None = None
    segment_ids: tuple[torch.Tensor, torch.Tensor] | None = None
    mask: torch.Tensor | None = None
    cu_seqlens: torch.Tensor | None = None  # Says what `segment_ids` do, of the flattened batch.
    # The `position_ids` that a layer last saw, and this mask with their packing, if they have any.
    _restarts: "tuple[torch.Tensor, Visibility | None] | None" = None

    ndim: ClassVar[int] = 4

    @property
    def has_positions(self) -> bool:
        return self.causal or self.window is not None

    @property
    def is_ragged(self) -> bool:
        """Whether it hides keys that neither positions nor packing do."""
        unpacked_ids = self.segment_ids is not None and self.cu_seqlens is None
        return self.kv_lengths is not None or self.mask is not None or unpacked_ids

    def with_segments(
        self, q_ids: torch.Tensor, kv_ids: torch.Tensor, cu_seqlens: torch.Tensor | None = None
    ) -> "Visibility":
        """A copy with other segments. Dynamo cannot trace `dataclasses.replace` in a checkpointed layer."""
        seen = Visibility(self.shape, self.dtype, self.device, self.causal, self.window, self.q_offset)
        seen.kv_starts, seen.kv_lengths, seen.mask = self.kv_starts, self.kv_lengths, self.mask
        seen.segment_ids, seen.cu_seqlens = (q_ids, kv_ids), cu_seqlens
        return seen

    def packed(self, documents: torch.Tensor) -> "Visibility":
        """This mask within the runs of equal numbers in `documents`, `[batch, tokens]`."""
        ids = documents.to(torch.int32)
        cu_seqlens = None
        if can_read(ids):
            starts = _changes(ids).flatten()
            cu_seqlens = torch.cat([starts, starts.new_ones(1)]).nonzero().flatten().to(torch.int32)
        return self.with_segments(ids, ids, cu_seqlens)

    def packed_by(self, position_ids: torch.Tensor) -> "Visibility":
        """This mask with a new sequence wherever `position_ids` restart, if it is causal and has no padding.

        transformers tells the mask function of that only in some models, and only without a cache.
        """
        batch, _, queries, keys = self.shape
        if not self.causal or self.segment_ids is not None or queries != keys or queries == 1:
            return self
        if position_ids.ndim != 2 or position_ids.shape[1] != queries:
            return self
        if not can_read(position_ids):
            restarts = _restarts(position_ids, batch)
            if self.kv_starts is not None and self.kv_lengths is not None:  # They may hide nothing.
                restarts = restarts & (self.kv_lengths - self.kv_starts == keys).all()
            if self.mask is not None:
                restarts = restarts & self.mask.all()
            return self.packed(restarts.cumsum(-1))
        if self.is_ragged:
            return self
        if self._restarts is None or self._restarts[0] is not position_ids:
            restarts = _restarts(position_ids, batch)
            self._restarts = position_ids, self.packed(restarts.cumsum(-1)) if restarts[:, 1:].any() else None
        return self._restarts[1] or self

    def additive(self, rows: slice | None = None) -> torch.Tensor:
        """The mask of some or all queries: 0 where a key is seen, and the dtype's lowest number elsewhere."""
        rows = slice(None) if rows is None else rows  # Dynamo cannot trace a slice as a default.
        batch, _, queries, keys = self.shape
        kv = torch.arange(keys, device=self.device)
        offset = keys - queries if self.q_offset is None else self.q_offset
        q = torch.arange(queries, device=self.device)[rows, None] + _by_row(offset)
        left, right = self.window or (None, None)
        seen = torch.ones((batch, 1, q.shape[-2], keys), dtype=torch.bool, device=self.device)
        if self.causal:
            seen &= kv <= q
        if left is not None:
            seen &= kv >= q - left
        if right is not None:
            seen &= kv <= q + right
        if self.kv_lengths is not None:
            seen &= (kv >= _by_row(self.kv_starts)) & (kv < _by_row(self.kv_lengths))
        if self.segment_ids is not None:
            seen &= self.segment_ids[0][:, None, rows, None] == self.segment_ids[1][:, None, None, :]
        if self.mask is not None:
            seen &= self.mask.expand(-1, -1, queries, -1)[:, :, rows]
        return torch.zeros_like(seen, dtype=self.dtype).masked_fill(~seen, torch.finfo(self.dtype).min)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A move to another device, as between the layers of a split model, keeps the mask small."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if target.dtype != self.dtype:
            return self.additive().to(*args, **kwargs)
        if target.device == self.device:
            return self
        moved = tree_map_only(torch.Tensor, lambda x: x.to(target.device), vars(self))
        return Visibility(**moved | {"device": target.device, "_restarts": None})

    def __getitem__(self, index: Any) -> Any:
        """Gemma 4 slices out the queries whose logits it keeps. The other queries' rows are never built."""
        slices = isinstance(index, tuple) and len(index) == 4 and all(isinstance(x, slice) for x in index)
        if not slices or not all(_is_whole(index[axis]) for axis in (0, 1, 3)):
            return self.additive()[index]
        if _is_whole(index[2]):
            return self
        packed = None if self._restarts is None else self._restarts[1]  # As the layers before saw it.
        return (packed or self).additive(index[2])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, cls.additive, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_additive(name: str) -> Callable[..., Any]:
    return lambda self, *operands: getattr(self.additive(), name)(*operands)


for _name in (
    "add",
    "radd",
    "sub",
    "rsub",
    "mul",
    "rmul",
    "truediv",
    "neg",
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
):
    setattr(Visibility, f"__{_name}__", _on_additive(f"__{_name}__"))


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
    use_vmap: bool = False,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **_: Any,
) -> Visibility:
    """The mask function for `AttentionMaskInterface`. The offsets place the first query and key."""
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

        pattern = Pattern()
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        seen.mask = sdpa_mask(
            *sizes, mask_function, allow_is_causal_skip=False, use_vmap=use_vmap, device=device
        )

    seen.causal, seen.window = pattern.causal, pattern.window
    if seen.has_positions:
        offset = q_offset - kv_offset
        if steady or isinstance(offset, torch.Tensor):  # A copy: the cache counts on in place.
            offset = (torch.zeros(batch_size, dtype=torch.int32, device=device) + offset).to(torch.int32)
        seen.q_offset = offset
    if attention_mask is not None:
        _hide_padding(seen, attention_mask[:, kv_offset : kv_offset + kv_length], steady)
    if pattern.chunks is not None and pattern.documents is not None:
        starts, size = pattern.chunks
        places = torch.arange(q_length, device=device) if pattern.positions is None else pattern.positions
        ids = (_changes(pattern.documents) | _changes((places - starts[:, None]) // size)).cumsum(-1).int()
        return seen.with_segments(ids, ids)
    if pattern.chunks is not None:
        starts, size = pattern.chunks
        q_ids, kv_ids = (
            ((torch.arange(length, device=device) + first - starts[:, None]) // size).to(torch.int32)
            for length, first in ((q_length, q_offset), (kv_length, kv_offset))
        )
        seen.segment_ids = q_ids, kv_ids
    return seen if pattern.documents is None else seen.packed(pattern.documents)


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


def _hide_padding(seen: Visibility, present: torch.Tensor, steady: bool) -> None:
    """Bounds each row's keys, and adds a mask only for holes between the bounds."""
    keys = seen.shape[-1]
    present = torch.nn.functional.pad(present.bool(), (0, keys - present.shape[-1]))  # A cache's free slots.
    index = torch.arange(keys, dtype=torch.int32, device=present.device)
    ends = torch.where(present, index + 1, 0).amax(-1)
    starts = torch.where(present, index, ends[:, None]).amin(-1)
    padded = holes = True
    if can_read(present):
        count, spanned = torch.stack([present.sum(), (ends - starts).sum()]).tolist()
        padded, holes = count < present.numel(), count < spanned
    if padded or steady:
        seen.kv_starts, seen.kv_lengths = starts, ends
    if holes:
        present = present[:, None, None, :]
        seen.mask = present if seen.mask is None else seen.mask & present


def _changes(ids: torch.Tensor) -> torch.Tensor:
    """Where a run of equal numbers starts in each row of `ids`."""
    return ids.diff(prepend=ids[:, :1] - 1) != 0


def _restarts(position_ids: torch.Tensor, batch: int) -> torch.Tensor:
    return (position_ids == position_ids.amin(-1, keepdim=True)).expand(batch, -1)


def _is_whole(index: slice) -> bool:
    return index.start in (None, 0) and index.stop is None and index.step is None


def _by_row(x: Any) -> Any:
    return x.view(-1, 1, 1, 1) if isinstance(x, torch.Tensor) else x


def can_read(x: torch.Tensor) -> bool:
    """Whether the host may wait for `x`: not while compiling, exporting or capturing a graph."""
    from transformers.utils.import_utils import is_tracing

    return not is_tracing(x)
