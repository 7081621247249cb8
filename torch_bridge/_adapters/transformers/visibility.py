"""The mask of a transformers model, as the options of `flash_attn` that say the same."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from torch_bridge._adapters.transformers.packing import (
    Packing,
    can_read,
    changes,
    find_restarts,
    note_documents,
    sequence_ids,
)
from torch_bridge._private_torch import assert_async, tree_map_only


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
    # What it takes to split the rows into documents.
    among_keys: bool = False  # Whether the queries are known to be the keys from `q_offset` on.
    present: torch.Tensor | None = None  # `[batch, keys]`, from the `attention_mask`.
    chunk_size: int | None = None  # Of the chunks that `segment_ids` number.
    settled: bool = False  # Whether its documents are known, so that no layer need look for them.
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

    def settle(self) -> "Visibility":
        """A copy that is `settled`. Dynamo cannot trace `dataclasses.replace` in a checkpointed layer."""
        seen = Visibility(self.shape, self.dtype, self.device, self.causal, self.window, self.q_offset)
        seen.kv_starts, seen.kv_lengths, seen.mask = self.kv_starts, self.kv_lengths, self.mask
        seen.among_keys, seen.present, seen.chunk_size = self.among_keys, self.present, self.chunk_size
        seen.segment_ids, seen.cu_seqlens, seen.settled = self.segment_ids, self.cu_seqlens, True
        return seen

    def with_segments(
        self, q_ids: torch.Tensor, kv_ids: torch.Tensor, cu_seqlens: torch.Tensor | None = None
    ) -> "Visibility":
        seen = self.settle()
        seen.segment_ids, seen.cu_seqlens = (q_ids, kv_ids), cu_seqlens
        return seen

    def split(self, documents: torch.Tensor, cu_seqlens: torch.Tensor | None = None) -> "Visibility":
        """This mask within `documents`, `[batch, queries]`, which count up from 0 in each row.

        Keys that were cached before belong to document 0. `cu_seqlens` say the same of the flattened batch.
        """
        _, _, queries, keys = self.shape
        ids = documents.to(torch.int32)
        if self.segment_ids is not None and self.chunk_size is not None:  # Chunks start anew in a document.
            index, starts = torch.arange(queries, device=self.device), changes(ids)
            places = index - torch.where(starts, index, 0).cummax(-1).values
            later = ((places % self.chunk_size == 0) & (ids > 0)).cumsum(-1, dtype=torch.int32)
            q_ids, kv_ids = self.segment_ids
            last, later_keys = q_ids[:, -1:], self._at_keys(later)
            return self.with_segments(
                torch.where(later > 0, last + later, q_ids),
                torch.where(later_keys > 0, last + later_keys, kv_ids),
            )
        if self.segment_ids is not None:  # Both ids rise along a row, so their sum changes where either does.
            return self.with_segments(self.segment_ids[0] + ids, self.segment_ids[1] + self._at_keys(ids))
        if queries != keys or self.is_ragged:
            return self.with_segments(ids, self._at_keys(ids))
        if cu_seqlens is None and can_read(ids):
            starts = changes(ids).flatten()
            cu_seqlens = torch.cat([starts, starts.new_ones(1)]).nonzero().flatten().to(torch.int32)
        return self.with_segments(ids, ids, cu_seqlens)

    def split_at(self, cu_q: torch.Tensor, cu_k: torch.Tensor | None) -> "Visibility":
        """This mask within the sequences that `cu_q` cuts the flattened queries into.

        It stays as it is if `cu_k` places a cache's keys too. A collator's counts only the new tokens.
        """
        batch, _, queries, keys = self.shape
        if keys != queries and cu_k is not None and cu_k is not cu_q and self._counts_cache(cu_q, cu_k):
            return self
        ids = sequence_ids(cu_q, batch, queries, self.device)
        if len(cu_q) > batch + 1:
            note_documents()
        return self.split(ids - ids[:, :1], cu_q.to(self.device))

    def restarts(self, position_ids: torch.Tensor | None, may_repeat: bool) -> torch.Tensor | None:
        """`find_restarts` among the queries, or None if `position_ids` are not one for each."""
        batch, _, queries, keys = self.shape
        if position_ids is None or queries == 1 or position_ids.shape[-1:] != (queries,):
            return None
        if position_ids.ndim > 2 or (position_ids.ndim == 2 and len(position_ids) not in (1, batch)):
            return None
        real = self.present
        if real is not None and queries != keys:
            index = torch.arange(queries, device=self.device) + self._first_query()
            real = real.gather(1, index.clamp(0, keys - 1).expand(batch, -1))
        return find_restarts(position_ids.to(self.device).expand(batch, -1), real, may_repeat)

    def restarted(self, restarts: torch.Tensor, found: bool | None = None) -> "Visibility | None":
        """This mask with a document from each of `restarts` on. None if the host sees that there is none."""
        if can_read(restarts):
            if not (restarts.any() if found is None else found):
                return None
            note_documents()
        return self.split(restarts.cumsum(-1))

    def packed_as(self, packing: Packing) -> "Visibility":
        """This mask of self-attention, within the documents that the call of a model names."""
        if self.settled or not (self.among_keys or self.shape[2] == self.shape[3]):
            return self
        if packing.cu_seq_lens_q is not None:
            return self.split_at(packing.cu_seq_lens_q, packing.cu_seq_lens_k)
        restarts = self.restarts(packing.position_ids, packing.may_repeat)
        if restarts is None:
            return self
        packing.note_traced(restarts)
        return self.restarted(restarts) or self.settle()

    def packed_by(self, position_ids: torch.Tensor) -> "Visibility":
        """The same for the `position_ids` of a layer, which may also be one of cross attention."""
        if self.settled or not self.among_keys:
            return self
        remembers = can_read(position_ids)  # A checkpointed layer must change nothing while it is compiled.
        if remembers and self._restarts is not None and self._restarts[0] is position_ids:
            return self._restarts[1] or self
        restarts = self.restarts(position_ids, self.present is not None)
        packed = None if restarts is None else self.restarted(restarts)
        if remembers:
            self._restarts = position_ids, packed
        return packed or self

    def _counts_cache(self, cu_q: torch.Tensor, cu_k: torch.Tensor) -> bool:
        if can_read(cu_k):
            return bool(cu_k[-1] != cu_q[-1])
        expected = not isinstance(self.q_offset, torch.Tensor) and bool(self.q_offset)
        assert_async(
            (cu_k[-1] != cu_q[-1]) == expected,
            "In a compiled call, cu_seq_lens_k must count all keys of a dynamic cache, but only the new ones "
            "of a static cache.",
        )
        return expected

    def _first_query(self) -> Any:
        return self.q_offset[:, None] if isinstance(self.q_offset, torch.Tensor) else self.q_offset

    def _at_keys(self, ids: torch.Tensor) -> torch.Tensor:
        """From an id for each query to one for each key. Earlier keys get 0, and later ones the last id."""
        batch, _, queries, keys = self.shape
        if queries == keys:
            return ids
        index = (torch.arange(keys, device=self.device) - self._first_query()).expand(batch, -1)
        return torch.where(index < 0, 0, ids.gather(1, index.clamp(0, queries - 1)))

    def shows(self, columns: torch.Tensor, keys: int) -> torch.Tensor:
        """Whether each query sees each of its `columns`, `[batch, 1, queries, n]`, among a layer's `keys`."""
        batch, _, queries, _ = columns.shape
        shape = batch, 1, queries, keys
        seen = self._within_bounds(torch.arange(queries, device=self.device), columns)
        if self.segment_ids is not None:
            q_ids, kv_ids = self.segment_ids
            seen &= q_ids[:, None, :, None] == kv_ids[:, None, None].expand(shape).gather(-1, columns)
        if self.mask is not None:
            seen &= self.mask.expand(shape).gather(-1, columns)
        return seen

    def additive(self, rows: slice | None = None) -> torch.Tensor:
        """The mask of some or all queries: 0 where a key is seen, and the dtype's lowest number elsewhere."""
        rows = slice(None) if rows is None else rows  # Dynamo cannot trace a slice as a default.
        _, _, queries, keys = self.shape
        q, kv = torch.arange(queries, device=self.device)[rows], torch.arange(keys, device=self.device)
        seen = self._within_bounds(q, kv)
        if self.segment_ids is not None:
            seen &= self.segment_ids[0][:, None, rows, None] == self.segment_ids[1][:, None, None, :]
        if self.mask is not None:
            seen &= self.mask.expand(-1, -1, queries, -1)[:, :, rows]
        return torch.zeros_like(seen, dtype=self.dtype).masked_fill(~seen, torch.finfo(self.dtype).min)

    def _within_bounds(self, rows: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
        """`[batch, 1, rows, n]`: whether positions and lengths let these queries see their `n` keys `kv`."""
        batch, _, queries, keys = self.shape
        q = rows[:, None] + _by_row(keys - queries if self.q_offset is None else self.q_offset)
        left, right = self.window or (None, None)
        seen = torch.ones((batch, 1, rows.shape[0], kv.shape[-1]), dtype=torch.bool, device=self.device)
        if self.causal:
            seen &= kv <= q
        if left is not None:
            seen &= kv >= q - left
        if right is not None:
            seen &= kv <= q + right
        if self.kv_lengths is not None:
            seen &= (kv >= _by_row(self.kv_starts)) & (kv < _by_row(self.kv_lengths))
        return seen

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


def _is_whole(index: slice) -> bool:
    return index.start in (None, 0) and index.stop is None and index.step is None


def _by_row(x: Any) -> Any:
    return x.view(-1, 1, 1, 1) if isinstance(x, torch.Tensor) else x
