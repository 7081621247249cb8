"""Rotary embedding of queries whose positions are not those of the new keys. `append_kv` turns the rest."""

import torch

from torch_bridge._adapters.flash_attn.arguments import Length, is_read_on_host


def rotate(
    q: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, first: Length, advancing: bool, interleaved: bool
) -> torch.Tensor:
    """Turns a sequence's queries at position `first`, or if `advancing` at the positions from there on.

    As in `append_kv`, the arithmetic is float32, and a position that the tables lack raises if the host
    knows it, and else leaves its query unchanged.
    """
    if not torch.compiler.is_compiling() and is_read_on_host(first) and q.numel():
        last = int(first.max() if isinstance(first, torch.Tensor) else first) + advancing * (q.shape[1] - 1)
        if last >= len(cos):
            raise ValueError(f"A query has position {last}, but rotary_cos has only {len(cos)} rows.")
    start = first.to(q.device).reshape(-1, 1) if isinstance(first, torch.Tensor) else first
    positions = start + torch.arange(q.shape[1] if advancing else 1, device=q.device)
    rows, pairs = positions.clamp(0, cos.shape[0] - 1), cos.shape[1]
    cos, sin = (x.to(q.device)[rows].unsqueeze(-2).float() for x in (cos, sin))
    axis, split = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    a, b = q[..., : 2 * pairs].unflatten(-1, split).unbind(axis)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(q.dtype)
    return torch.where((rows == positions)[..., None, None], torch.cat([turned, q[..., 2 * pairs :]], -1), q)
