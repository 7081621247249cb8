"""Where the documents of a packed row start, and what the running transformers model was told of that."""

import dataclasses
import threading
from typing import Any

import torch

from torch_bridge._private_torch import assert_async


@dataclasses.dataclass(eq=False)
class Packing:
    """What one call of a model's `forward` says about packing. The masks made during that call read it."""

    config: Any
    position_ids: torch.Tensor | None
    cu_seq_lens_q: torch.Tensor | None
    cu_seq_lens_k: torch.Tensor | None
    attention_mask: Any  # The caller's. Some models make one up if there is none.
    may_repeat: bool  # Whether the caller passed a mask or a cache. `generate` drops a mask of ones.
    crosses: bool  # Whether the caller passed an encoder's states, so that a mask may be of cross attention.
    own_positions: bool  # Whether the caller has left it to the model to number the tokens.
    heeded: bool  # Whether a mask has taken the documents in, or the caller's own mask replaces them.
    found: bool | torch.Tensor = False  # Whether a row holds several documents. In a trace it is a tensor.

    def is_about(self, config: Any) -> bool:
        """Whether a mask made with `config` is of this call's tokens, and not of a vision or audio tower."""
        return isinstance(config, (type(self.config), type(getattr(self.config, "text_config", self.config))))

    def note_traced(self, restarts: torch.Tensor) -> None:
        """Keeps what `note_documents` would, where the host cannot look."""
        if not can_read(restarts):
            self.found = restarts.any()

    def refuse_restarts(self, message: str) -> None:
        """Refuses `position_ids` that restart."""
        positions = self.position_ids
        if positions is None or positions.ndim != 2 or positions.shape[1] < 2:
            return
        real = self.attention_mask
        if isinstance(real, torch.Tensor) and real.ndim == 2 and real.shape[1] >= positions.shape[1]:
            real = real[:, -positions.shape[1] :].to(positions.device, torch.bool)
            positions = positions.expand_as(real)
        else:
            real = None
        packed = find_restarts(positions, real, self.may_repeat).any()
        refuse(packed, message + " Pad the batch instead of packing it.")


class _Running(threading.local):
    """Dynamo can trace a thread-local, but no `ContextVar`."""

    def __init__(self) -> None:
        self.packing: Packing | None = None  # That of the innermost model.


running = _Running()


def find_restarts(position_ids: torch.Tensor, real: torch.Tensor | None, may_repeat: bool) -> torch.Tensor:
    """The tokens that start a document, but for each row's first. All tensors are `[batch, tokens]`.

    A document starts at each token that is `real`, which padding is not, and has its row's lowest position.
    But positions that never come back down to it only repeat. With `may_repeat` they split nothing.
    Otherwise they are documents of one token, as in a flattened batch, unless they never rise either.
    Positions that reach the lowest once, and also fall elsewhere, are those of one shuffled document.

        positions   0 1 2 0 0 1    5 6 0 1    0 0 0 1 2    0 0 0    3 1 0 2
        may_repeat  . . . x x .    . . x .    . . . . .    . . .    . . . .
        otherwise   . . . x x .    . . x .    . x x . .    . . .    . . . .
    """
    real = torch.ones_like(position_ids, dtype=torch.bool) if real is None else real
    lowest = torch.where(real, position_ids, position_ids.amax(-1, keepdim=True)).amin(-1, keepdim=True)
    starts = real & (position_ids == lowest)
    higher = real ^ starts
    risen = higher.cumsum(-1) > 0
    packed = (starts & risen).any(-1, keepdim=True) if may_repeat else risen[:, -1:]
    falls = (position_ids.diff() < 0) & real[:, :-1] & higher[:, 1:]
    shuffled = falls.any(-1, keepdim=True) & (starts.sum(-1, keepdim=True) == 1)
    return starts & (packed & ~shuffled) & (real.cumsum(-1) > 1)


def sequence_ids(cu_seqlens: torch.Tensor, batch: int, tokens: int, device: torch.device) -> torch.Tensor:
    """`[batch, tokens]`: the number of each token's sequence, given offsets into the flattened batch."""
    index = torch.arange(batch * tokens, dtype=cu_seqlens.dtype, device=device)
    return torch.searchsorted(cu_seqlens.to(device), index, right=True, out_int32=True).view(batch, tokens)


def changes(ids: torch.Tensor) -> torch.Tensor:
    """Where a run of equal numbers starts in each row of `ids`."""
    return ids.diff(prepend=ids[:, :1] - 1) != 0


def note_documents() -> None:
    """Tells the running model, if there is one, that a row holds several documents."""
    if running.packing is not None:
        running.packing.found = True


def refuse(condition: bool | torch.Tensor, message: str) -> None:
    """Raises if the condition holds. Where the host cannot look, the device asserts that it does not."""
    if isinstance(condition, torch.Tensor) and not can_read(condition):
        assert_async(~condition, message)
    elif condition:
        raise NotImplementedError(message)


def can_read(x: torch.Tensor) -> bool:
    """Whether the host may wait for `x`: not while compiling, exporting or capturing a graph."""
    from transformers.utils.import_utils import is_tracing

    return not is_tracing(x)
