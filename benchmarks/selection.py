"""The blocks that the selection rows choose, and plain attention to them."""

import math

import torch

from benchmarks.row import Row

_GATHERED_AT_ONCE = 1 << 28


def choose_blocks(row: Row, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """For each token and KV head: the first block, its own and random ones between, ascending, then -1s."""
    shape, _ = row.extras()["block_counts"]
    own = torch.arange(shape[1], device=generator.device)[:, None, None] // row.block_size
    block = torch.arange(max(-(-shape[1] // row.block_size), row.blocks), device=generator.device)
    rank = torch.rand((*shape, len(block)), generator=generator, device=generator.device)
    rank.masked_fill_((block == 0) | (block == own), 2).masked_fill_(block > own, -1)
    indices = rank.topk(row.blocks, sorted=False).indices.sort().values
    indices.masked_fill_(indices > own, -1)
    return {"block_indices": indices.int(), "block_counts": (indices >= 0).sum(-1).int()}


def plain_attention(
    row: Row, operands: tuple[torch.Tensor, ...], block_indices: torch.Tensor, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """The output and the gradients as `[tokens, heads, dim]`, from a copy of each token's keys and values.

    `operands` are Q, K, V and the output's gradient. dK and dV are summed over the tokens in fp32.
    """
    q, k, v, d_out = operands
    # A query is one token's heads that share a KV head.
    q, d_out = (x.view(-1, row.heads // row.kv_heads, x.shape[-1]) for x in (q, d_out))
    k, v = (_to_blocks(row, x).float() for x in (k, v))
    out, dq = (torch.empty_like(x, dtype=dtype) for x in (d_out, q))
    dk, dv = torch.zeros_like(k), torch.zeros_like(v)
    k, v, length = k.to(dtype), v.to(dtype), row.lengths[0]
    token, kv_head = torch.unravel_index(
        torch.arange(len(q), device=q.device), (len(q) // row.kv_heads, row.kv_heads)
    )
    chosen = block_indices.flatten(0, 2).long()
    first = token // length * (length // row.block_size)
    sources = (first[:, None] + chosen.clamp_min(0)) * row.kv_heads + kv_head[:, None]
    offsets = torch.arange(row.block_size, device=q.device)
    step = max(1, _GATHERED_AT_ONCE // (row.blocks * row.block_size * row.d))
    for start in range(0, len(q), step):
        part = slice(start, start + step)
        source = sources[part].flatten()
        positions = (chosen[part, :, None] * row.block_size + offsets).flatten(1)
        last = token[part, None] % length if row.causal else length
        hidden = (positions < 0) | (positions > last)
        gathered = (x.index_select(0, source).view(*hidden.shape, -1) for x in (k, v))
        leaves = [x.detach().requires_grad_() for x in (q[part].to(dtype), *gathered)]
        scores = leaves[0] @ leaves[1].mT * row.d**-0.5
        result = scores.masked_fill(hidden[:, None], -math.inf).softmax(-1) @ leaves[2]
        out[part] = result.detach()
        dq[part], *gradients = torch.autograd.grad(result, leaves, d_out[part].to(dtype))
        for total, gradient in zip((dk, dv), gradients, strict=True):
            total.index_add_(0, source, gradient.reshape(len(source), row.block_size, -1).float())
    out, dq = (x.view(-1, row.heads, x.shape[-1]) for x in (out, dq))
    return {
        "out": out,
        "dq": dq,
        "dk": _from_blocks(row, dk).to(dtype),
        "dv": _from_blocks(row, dv).to(dtype),
    }


def _to_blocks(row: Row, x: torch.Tensor) -> torch.Tensor:
    """K or V as `[batch * blocks * kv_heads, block_size, dim]`."""
    return x.unflatten(1, (-1, row.block_size)).transpose(2, 3).flatten(0, 2)


def _from_blocks(row: Row, x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(0, (-1, row.kv_heads)).transpose(1, 2).flatten(0, 1)
