"""`attention_chunk` and `seqused_q`, by cutting each sequence into pieces that are sequences to the kernels.

The queries of a chunk see only its keys, and the last of them stands at its last key. So a chunk is a
sequence of its own, in which `causal` and a window mean the same. With 7 queries of 9 in use and chunks of 4:

    keys       0 1 2 3 | 4 5 6 7 | 8 9 |
    queries          0 | 1 2 3 4 | 5 6 | 7 8

A last piece without keys takes the unused queries, and a first one any that stand before key 0. All of this
is arithmetic on the device, whose shapes do not depend on the lengths.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxflash._api.checks.lengths import check_values
from jaxflash._core.spec import DESCALES, Extras
from torch_bridge._adapters.flash_attn import arguments
from torch_bridge._adapters.flash_attn.arguments import Length


class Pieces(NamedTuple):
    """Each piece's `sequence`, its queries, and its keys `kv_starts <= j < kv_lengths` in that sequence."""

    sequence: Tensor
    cu_seqlens_q: Tensor
    kv_starts: Tensor
    kv_lengths: Tensor


def cut(
    q: Tensor, cu_seqlens_q: Tensor, seqused_q: Length | None, starts: Length | None, ends: Length, chunk: int
) -> Pieces:
    """Cuts the sequences of a packed q. Their keys lie from `starts`, where chunk 0 begins, to `ends`."""
    offsets, batch = cu_seqlens_q.to(q.device), cu_seqlens_q.shape[0] - 1
    starts, keys = _keys(starts, ends, batch, q.device)
    queries = offsets.diff()
    if seqused_q is not None:
        queries = queries.minimum(arguments.per_sequence(seqused_q, batch, q.device))
    queries = queries.clamp(min=0)
    sequence, top, begin, end = _chunks(queries, keys, q.shape[0], chunk) if chunk else _halves(queries, keys)
    offsets, starts = torch.cat([offsets[sequence] + top, offsets[-1:]]), starts[sequence]
    return Pieces(sequence, offsets.int(), (starts + begin).int(), (starts + end).int())


def last_chunk(q: Tensor, starts: Length | None, ends: Length, chunk: int) -> Tensor:
    """Where the keys start that a sequence's only query sees. A step of decoding needs no more than that."""
    starts, keys = _keys(starts, ends, q.shape[0], q.device)
    return (starts + (keys - 1).clamp(min=0) // chunk * chunk).int()


def _keys(starts: Length | None, ends: Length, batch: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each sequence's keys start, and how many it has."""
    first, last = (arguments.per_sequence(0 if x is None else x, batch, device) for x in (starts, ends))
    first = first.minimum(last).clamp(min=0)
    return first, (last - first).clamp(min=0)


def _halves(queries: Tensor, keys: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """For each piece: its sequence, its first query, and where its keys begin and end."""
    piece = torch.arange(2 * keys.shape[0], device=keys.device)
    sequence, is_unused = piece // 2, piece % 2
    return sequence, queries[sequence] * is_unused, keys[sequence] * is_unused, keys[sequence]


def _chunks(queries: Tensor, keys: Tensor, tokens: int, chunk: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `_halves`. Chunk -1 has all positions below 0. The pieces that are left over have no keys."""
    lowest = ((keys - queries) // chunk).clamp(min=-1)
    counts = (keys + chunk - 1) // chunk + 1 - lowest  # At most `queries // chunk + 3`.
    firsts, batch = counts.cumsum(0) - counts, keys.shape[0]
    piece = torch.arange(tokens // chunk + 3 * batch if batch else 0, device=keys.device)
    sequence = torch.searchsorted(firsts, piece, right=True) - 1
    number, queries, keys = piece + (lowest - firsts)[sequence], queries[sequence], keys[sequence]
    begin, end = ((n * chunk).clamp(min=0).minimum(keys) for n in (number, number + 1))
    return sequence, torch.where(number < 0, 0, (begin + queries - keys).clamp(min=0)), begin, end


def rows(name: str, x: Any, pieces: Pieces, batch: int) -> Any:
    """From a row for each sequence to one for each piece."""
    if x.shape[0] != batch:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but the call has {batch} sequences.")
    return x.to(pieces.sequence.device)[pieces.sequence]


def descales(options: dict[str, Any], pieces: Pieces, batch: int) -> dict[str, Tensor]:
    """Those of the options' descales that differ between sequences, for the pieces."""
    given = {name: options[name] for name in DESCALES if not isinstance(options[name], (float, type(None)))}
    given = {name: torch.as_tensor(x, dtype=torch.float32) for name, x in given.items()}
    return {name: rows(name, x, pieces, batch) for name, x in given.items() if x.ndim == 2 and len(x) != 1}


def check(q_rows: int, kv_rows: int, seqused_q: Length | None, **members: Any) -> None:
    """Checks what the host knows of these members of `Extras`, since the kernels get only the pieces."""
    given = {name: x for name, x in (members | {"q_lengths": seqused_q}).items() if x is not None}
    known = {
        name: x.numpy(force=True) if isinstance(x, Tensor) else np.asarray(x)
        for name, x in given.items()
        if arguments.may_check(x)
    }
    if known:
        used = known.pop("q_lengths", None)
        check_values(Extras(**known), q_rows, kv_rows)
        owned: Any = np.diff(known["cu_seqlens_q"]) if "cu_seqlens_q" in known else q_rows
        check_values(Extras(q_lengths=used), owned, kv_rows)
