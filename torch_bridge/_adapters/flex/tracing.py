"""From a mask or score function to its graph."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_bridge._adapters.flex.autograd_tape import TapeWithAutograd
from torch_bridge._adapters.flex.tape import MASK_ARGUMENTS, SCORE_ARGUMENTS, Context, Tape, Traced

_NOTHING = contextlib.nullcontext()


def trace_mask(
    function: Callable[..., Any],
    device: torch.device,
    sizes: Sequence[int] = (),
    longest: int | None = None,
    *,
    around: Context = _NOTHING,
) -> Traced:
    """`sizes` are those of `[batch, heads, q, kv]`. A vector may have `longest` entries, if that is given.

    The function itself runs within the context `around`.
    """
    tape = Tape("mask_mod", device, sizes)
    traced = tape.trace(function, MASK_ARGUMENTS, around)
    if longest is not None and (terms := tape.most_terms()) > longest:
        raise NotImplementedError(f"mask_mod reduces {terms} values, but {longest} are the most.")
    return traced


def trace_score(
    function: Callable[..., Any],
    device: torch.device,
    sizes: Sequence[int] = (),
    *,
    around: Context = _NOTHING,
) -> Traced:
    tape = Tape("score_mod", device, sizes)
    traced = tape.trace(function, SCORE_ARGUMENTS, around)
    if tape.owes_backward:
        return TapeWithAutograd("score_mod", device, sizes).trace(function, SCORE_ARGUMENTS, around)
    return traced
