"""Rotary embedding in plain PyTorch: flash-attn's functions, and the queries that `append_kv` leaves."""

from typing import Any

import torch
from torch import Tensor

from torch_bridge._adapters.flash_attn import arguments
from torch_bridge._adapters.flash_attn.arguments import DENSE, OFFSETS, PACKED, Length, Names


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Length = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Length | None = None,
) -> Tensor:
    """That of `flash_attn.layers.rotary`. It is differentiable in x.

    Args:
        x: `[batch, seq, heads, dim]`, or with `cu_seqlens` `[tokens, heads, dim]`.
        cos: `[positions, rotary_dim / 2]`, like `sin`. They turn the first `rotary_dim` columns.
        interleaved: whether neighbouring columns pair up. If not, the halves of `rotary_dim` do.
        seqlen_offsets: an int or `[batch]`, the position of each sequence's first token.
        max_seqlen: is not needed.
    """
    arguments.check_axes(DENSE if cu_seqlens is None else PACKED, x=x)
    arguments.check_axes(("positions", "rotary_dim / 2"), cos=cos, sin=sin)
    if cu_seqlens is not None:
        arguments.check_axes(OFFSETS, cu_seqlens=cu_seqlens)
    if cos.shape != sin.shape or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin must have one shape, with a column for each pair that turns of x's {x.shape[-1]}, "
            f"but are {tuple(cos.shape)} and {tuple(sin.shape)}."
        )
    first = arguments.lengths("seqlen_offsets", seqlen_offsets, arguments.count_sequences(x, cu_seqlens))
    with Names({"rotary_cos": "cos", "query": "token"}):
        turned = rotate(x, cos.detach(), sin.detach(), interleaved, first, cu_seqlens)
    return x.copy_(turned) if inplace else turned


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: Length = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: Length | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """That of `flash_attn.ops.triton.rotary`: `apply_rotary_emb`, which under `conjugate` turns back."""
    sin = -sin if conjugate else sin
    return apply_rotary_emb(x, cos, sin, interleaved, inplace, seqlen_offsets, cu_seqlens, max_seqlen)


def rotate(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    first: Length,
    cu_seqlens: Tensor | None = None,
    advancing: bool = True,
    first_column: int = 0,
) -> Tensor:
    """Turns each token of x at the position that `positions` gives it.

    As in `append_kv`, the arithmetic is float32, and a position that the tables lack raises if the host knows
    it, and else leaves its token unchanged.
    """
    if x.numel() and arguments.may_check(first) and arguments.may_check(cu_seqlens):
        _check_positions(len(cos), first, x.shape[1] if cu_seqlens is None else cu_seqlens.diff(), advancing)
    wanted = positions(x, first, cu_seqlens, advancing)
    rows, pairs = wanted.clamp(0, cos.shape[0] - 1), cos.shape[1]
    cos, sin = (table.to(x.device)[rows].unsqueeze(-2).float() for table in (cos, sin))
    before, turning, after = x.tensor_split((first_column, first_column + 2 * pairs), -1)
    axis, split = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    a, b = turning.unflatten(-1, split).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)
    return torch.where((rows == wanted)[..., None, None], torch.cat([before, turned, after], -1), x)


def positions(x: Tensor, first: Length, cu_seqlens: Tensor | None, advancing: bool = True) -> Tensor:
    """A sequence's tokens stand at `first`, or if `advancing` at the positions from there on.

    The result broadcasts to the tokens of x. It is -1 for a packed token of no sequence.
    """
    first = arguments.per_sequence(first, arguments.count_sequences(x, cu_seqlens), x.device)
    if cu_seqlens is None:
        return first[:, None] + torch.arange(x.shape[1] if advancing else 1, device=x.device)
    offsets = arguments.summable("cu_seqlens", cu_seqlens).to(x.device).contiguous()
    token = torch.arange(x.shape[0], device=x.device)
    sequence = torch.searchsorted(offsets, token, right=True) - 1
    result = torch.nn.functional.pad(first, (0, 1))[sequence]
    result = result + token - offsets[sequence] if advancing else result
    return torch.where((sequence >= 0) & (sequence < first.shape[0]), result, -1)


def _check_positions(rows: int, first: Any, counts: Any, advancing: bool) -> None:
    first, counts = (torch.as_tensor(x, device="cpu").long() for x in (first, counts))
    last = torch.where(counts > 0, first + advancing * (counts - 1), -1)
    if (last >= rows).any():
        raise ValueError(f"A query has position {int(last.max())}, but rotary_cos has only {rows} rows.")
