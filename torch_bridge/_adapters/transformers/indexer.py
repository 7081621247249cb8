"""Attention to the keys that a layer's indexer has chosen, as in DeepSeek Sparse Attention.

Each token gathers its own keys, for a tile of 64 heads that share them. That beats a masked pass over all
keys only if few are chosen or many heads share them, so each call estimates both ways from its shapes.
Here `indices` are `[batch, 1 or heads, queries, choices]`, and an unused one is out of range.
"""

import inspect
from typing import Any

import torch

from torch_bridge._adapters.transformers import latents
from torch_bridge._adapters.transformers.launch import launches_directly
from torch_bridge._adapters.transformers.visibility import Visibility
from torch_bridge._api.selection import selection_attention

_TILE = 64  # Fewer rows of a matmul take as long.
_ATOMICS = 2  # How much more the selection kernels' backward slows a call than the dense one's.


def with_head_axis(indices: torch.Tensor) -> torch.Tensor:
    if indices.ndim not in (3, 4):
        raise ValueError(
            f"indices has shape {tuple(indices.shape)}, but must be [batch, queries, choices] or "
            "[batch, heads, queries, choices]."
        )
    return indices[:, None] if indices.ndim == 3 else indices


def masks_by_indices(layer: type) -> bool:
    """Whether the layer's mask of floats is made from its `indices`, and so adds nothing to a seen score."""
    module = inspect.getmodule(layer)
    return layer.__module__.startswith("transformers.") and hasattr(module, "build_attention_mask_from_topk")


def as_mask(seen: Visibility, indices: torch.Tensor, keys: int) -> Visibility:
    """A copy of `seen` that also hides the keys which `indices` do not name."""
    columns = torch.where((indices >= 0) & (indices < keys), indices, keys).long()  # Or a spare one.
    chosen = columns.new_zeros((*columns.shape[:-1], keys + 1), dtype=torch.bool)
    chosen = chosen.scatter_(-1, columns, True)[..., :keys]
    seen = seen.settle()
    seen.mask = chosen if seen.mask is None else seen.mask & chosen
    return seen


def attend_if_cheaper(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seen: Visibility,
    indices: torch.Tensor,
    options: dict[str, Any],
) -> Any:
    """The results of the selection kernels, or None if a mask is better. k and v are as the layer passed."""
    trains = module.training or q.requires_grad or k.requires_grad
    if not _is_served(seen, indices, trains, options):
        return None
    (batch, queries, heads, dim), keys = q.shape, k.shape[1]
    is_latent = latents.passes_latents(module)
    kv_heads, width = (heads, dim + module.v_head_dim) if is_latent else (k.shape[2], dim + v.shape[-1])

    # Each cost counts multiplications. Half of the queries' own keys are taken to be hidden, as if causal.
    chosen = batch * queries * min(indices.shape[-1], keys) * (_ATOMICS if trains else 1)
    masked = batch * (keys - min(queries, keys) // 2) * max(queries * heads, kv_heads * _TILE) * width
    gathered = chosen * max(heads, kv_heads * _TILE) * width
    if is_latent and latents.can_absorb(module, q, k, v):
        rank, columns = k.shape[-1], k.shape[-1] + v.shape[-1]
        projection = rank * heads * width  # Of one token.
        absorbed = chosen * max(heads, _TILE) * (columns + rank) + (batch * queries + columns) * projection
        if _is_cheaper(absorbed, min(masked, gathered) + batch * keys * projection):
            return _attend_to_latents(module, q, k, v, seen, indices, options)
    if not _is_cheaper(gathered, masked):
        return None
    return _attend(q, *latents.keys_and_values(module, k, v), seen, indices, options)


def _is_cheaper(cost: int, other: int) -> bool:
    return cost < other


def _is_served(seen: Visibility, indices: torch.Tensor, trains: bool, options: dict[str, Any]) -> bool:
    """A deterministic backward on single tokens is slow, and a KV head's queries must have one list."""
    deterministic = options["deterministic"] or torch.are_deterministic_algorithms_enabled()
    if options["softcap"] or options["dropout_rate"] or (trains and deterministic):
        return False
    return indices.shape[1] == 1 and (seen.mask is None or seen.mask.ndim < 3 or seen.mask.shape[-3] == 1)


def _attend_to_latents(
    module: Any,
    q: torch.Tensor,
    compressed: torch.Tensor,
    rotary: torch.Tensor,
    seen: Visibility,
    indices: torch.Tensor,
    options: dict[str, Any],
) -> Any:
    w_k, w_v = latents.matrices(module, compressed, rotary)
    scale = q.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    q, k = torch.einsum("bqhd,chd->bqhc", q, w_k), torch.cat([compressed, rotary], -1)
    out, lse = _attend(q, k, None, seen, indices, options | {"scale": scale, "return_lse": True}, len(w_v))
    out = torch.einsum("bqhc,chd->bqhd", out.reshape(*q.shape[:3], len(w_v)), w_v)
    return (out, lse) if options["return_lse"] else out


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor | None,
    seen: Visibility,
    indices: torch.Tensor,
    options: dict[str, Any],
    v_dim: int | None = None,
) -> Any:
    """A top-k names hidden keys where a query sees fewer than k, so those are struck from its list."""
    (batch, queries, *_), (_, keys, kv_heads, _) = q.shape, k.shape
    indices = indices.expand(batch, 1, queries, -1)
    shown = (indices >= 0) & (indices < keys) & seen.shows(indices.clamp(0, keys - 1).long(), keys)
    indices = torch.where(shown, indices, -1).int().transpose(1, 2).expand(-1, -1, kv_heads, -1)
    kept = {name: options[name] for name in ("scale", "sinks", "return_lse")}
    if launches_directly(q.device):
        return selection_attention(q, k, v, indices, None, block_size=1, v_dim=v_dim, **kept)
    # DLPack would compile for each length of a cache, unless the call is packed. That may copy the cache.
    rows = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
    q, k, indices = q.flatten(0, 1), k.flatten(0, 1), indices.flatten(0, 1)
    v, kept["cu_seqlens_k"] = None if v is None else v.flatten(0, 1), rows * keys
    return selection_attention(q, k, v, indices, None, rows * queries, block_size=1, v_dim=v_dim, **kept)
