"""The tokens that the sparse latent rows choose, and plain attention to them."""

import torch

from benchmarks.row import Row

_AT_ONCE = 1 << 27  # Random ranks, or gathered elements.


def choose_tokens(row: Row, generator: torch.Generator) -> torch.Tensor:
    """For each query, distinct random keys among those that it sees, in no order, as a top-k gives them."""
    device, shape = generator.device, row.extras()["block_indices"][0]
    last = (torch.tensor(row.lengths)[:, None] + torch.arange(-row.q_len, 0)).flatten().to(device)
    assert min(row.lengths) - row.q_len + 1 >= row.blocks, "Every query must have enough keys to choose from."
    key, chosen = torch.arange(max(row.lengths), device=device), []
    for part in last.split(max(1, _AT_ONCE // len(key))):
        rank = torch.rand((len(part), len(key)), generator=generator, device=device)
        chosen.append(rank.masked_fill_(key > part[:, None], -1).topk(row.blocks).indices)
    return torch.cat(chosen).int().view(shape)


def plain_attention(
    row: Row, q: torch.Tensor, k: torch.Tensor, d_out: torch.Tensor, indices: torch.Tensor, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """The output of one sequence, and if the row has a backward dQ and dK, which is summed in fp32."""
    (q,), (d_out,), keys, trains = q, d_out, k[0, :, 0].to(dtype), "backward" in row.directions
    chosen, step = indices[0, :, 0].long(), max(1, _AT_ONCE // (row.blocks * row.d))
    out, dq, dk = [], [], torch.zeros_like(keys, dtype=torch.float32)
    for start in range(0, len(q), step):
        part = slice(start, start + step)
        queries, gathered = (
            x.detach().requires_grad_(trains) for x in (q[part].to(dtype), keys[chosen[part]])
        )
        result = (queries @ gathered.mT * row.d**-0.5).softmax(-1) @ gathered[..., : row.dv]
        out.append(result.detach())
        if trains:
            d_queries, d_gathered = torch.autograd.grad(result, (queries, gathered), d_out[part].to(dtype))
            dq.append(d_queries)
            dk.index_add_(0, chosen[part].flatten(), d_gathered.flatten(0, 1).float())
    return {"out": torch.cat(out)} | ({"dq": torch.cat(dq), "dk": dk[:, None].to(dtype)} if trains else {})
