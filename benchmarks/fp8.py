"""Dense tensors in e4m3 with descales of `[batch, kv_heads]`, and plain attention to judge fp8 by."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch

E4M3 = torch.float8_e4m3fn
DESCALES = ("q_descale", "k_descale", "v_descale")
_WEIGHT_SCALE = 256  # FlashAttention-3's. It keeps small weights from rounding to 0.


def quantize(x: torch.Tensor, kv_heads: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Maps the largest entry of each sequence and KV head to e4m3's largest. Returns the descale too."""
    grouped = x.float().unflatten(2, (kv_heads, -1))
    descale = grouped.abs().amax((1, 3, 4)) / torch.finfo(E4M3).max
    return (grouped / descale[:, None, :, None, None]).flatten(2, 3).to(E4M3), descale


def dequantize(qkv: Sequence[torch.Tensor], descales: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
    """Q, K and V in fp32."""
    kv_heads = qkv[1].shape[2]
    return [
        (x.float().unflatten(2, (kv_heads, -1)) * descales[name][:, None, :, None, None]).flatten(2, 3)
        for x, name in zip(qkv, DESCALES, strict=True)
    ]


def plain_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False, rounded: bool = False
) -> torch.Tensor:
    """In fp32. `rounded` rounds as an fp8 kernel must: the weights to e4m3, and the output to bf16."""
    out = q.new_empty((*q.shape[:-1], v.shape[-1]))
    group = q.shape[2] // k.shape[2]
    later = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device)
    later = later.triu_(1 + k.shape[1] - q.shape[1])
    for b, h in itertools.product(range(len(q)), range(q.shape[2])):
        scores = (q[b, :, h] * q.shape[-1] ** -0.5) @ k[b, :, h // group].T
        if causal:
            scores.masked_fill_(later, -math.inf)
        p = scores.sub_(scores.amax(-1, keepdim=True)).exp_().mul_(_WEIGHT_SCALE)
        row_sum = p.sum(-1, keepdim=True)
        out[b, :, h] = (p.to(E4M3).float() if rounded else p) @ v[b, :, h // group] / row_sum
    return out.bfloat16() if rounded else out


def rms_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    return float((result.float() - exact).square().mean().sqrt())
