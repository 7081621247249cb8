"""flash-attn's `S_dmask`: the softmax's weights, negative where dropout dropped them.

It serves tests, so it is plain PyTorch, holds the whole score matrix, and waits for the device.
"""

import math
from typing import Any

import torch

from torch_bridge._adapters.flash_attn.arguments import Length
from torch_bridge._api.dropout import dropout_mask
from torch_bridge._private_torch import disable_dynamo
from torch_bridge._runtime.arguments import FP8, number

BLOCK = 128  # flash-attn pads the rows and columns of its per-sequence results to a multiple of this.


def padded(length: int) -> int:
    return -(-length // BLOCK) * BLOCK


@disable_dynamo
def dense(q: torch.Tensor, k: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    return _signed_weights(
        q, [(*pair, 0) for pair in zip(q, k, strict=True)], q.shape[1], k.shape[1], options
    )


@disable_dynamo
def packed(
    q: torch.Tensor, k: torch.Tensor, max_seqlen_q: Length, max_seqlen_k: Length, options: dict[str, Any]
) -> torch.Tensor:
    """`options` are those of `varlen_attention`, with the offsets."""
    queries, keys = _sequences(q, options["cu_seqlens_q"]), _sequences(k, options["cu_seqlens_k"])

    def per_sequence(name: str, default: int) -> list[int]:
        given = options.get(name)
        return torch.as_tensor(default if given is None else given).clamp(min=0).expand(len(keys)).tolist()

    keys = [x[:stop] for x, stop in zip(keys, per_sequence("kv_lengths", len(k)), strict=True)]
    rows, columns = max([int(max_seqlen_q), *map(len, queries)]), max([int(max_seqlen_k), *map(len, keys)])
    sequences = list(zip(queries, keys, per_sequence("kv_starts", 0), strict=True))
    return _signed_weights(q, sequences, rows, columns, options)


def _sequences(x: torch.Tensor, offsets: torch.Tensor) -> list[torch.Tensor]:
    return list(x.tensor_split(offsets.clamp(min=0).tolist())[1:-1])


@torch.no_grad()
def _signed_weights(
    like: torch.Tensor,
    sequences: list[tuple[torch.Tensor, torch.Tensor, int]],
    rows: int,
    columns: int,
    options: dict[str, Any],
) -> torch.Tensor:
    """A sequence is its queries, its keys, and how many of those are left padding, which gets no column."""
    if like.dtype == FP8:
        raise NotImplementedError("A call in fp8 cannot return its weights (S_dmask, or the debug mask).")
    shape = len(sequences), like.shape[-2], padded(rows), padded(columns)
    result = like.new_zeros(shape)
    if not result.numel():
        return result
    kept = torch.ones((), dtype=torch.bool, device=like.device).expand(shape)
    if rate := number("dropout_rate", options["dropout_rate"]):
        offsets = [len(k) - len(q) for q, k, _ in sequences]
        kept = dropout_mask(options["dropout_key"], rate, shape, q_offset=offsets)
    slopes = 0.0 if options["alibi_slopes"] is None else options["alibi_slopes"]
    slopes = torch.as_tensor(slopes, device=like.device).expand(shape[:2])
    for s, (q, k, start) in enumerate(sequences):
        weights = _weights(q, k[start:], slopes[s], options)
        signed = torch.where(kept[s, :, : len(q), start : len(k)], weights, -weights)
        result[s, :, : len(q), : signed.shape[-1]] = signed
    return result


def _weights(q: torch.Tensor, k: torch.Tensor, slopes: torch.Tensor, options: dict[str, Any]) -> torch.Tensor:
    """`[heads, queries, keys]`. Only a hidden key's weight is 0, so that every other can bear a sign."""
    scale = q.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
    k = k.repeat_interleave(q.shape[1] // k.shape[1], dim=1)
    with torch.autocast(q.device.type, enabled=False):
        scores = scale * torch.einsum("qhd,khd->hqk", q.float(), k.float())
    if softcap := options["softcap"]:
        scores = softcap * torch.tanh(scores / softcap)
    positions = torch.arange(len(k) - len(q), len(k), device=q.device)
    ahead = torch.arange(len(k), device=q.device) - positions[:, None]
    left, right = (math.inf if side is None else side for side in options["window"] or (None, None))
    seen = (-left <= ahead) & (ahead <= (0 if options["causal"] else right))
    scores = torch.where(seen, scores - slopes[:, None, None] * ahead.abs(), -math.inf)
    return torch.where(seen, scores.softmax(-1).clamp(min=torch.finfo(q.dtype).tiny), 0)
