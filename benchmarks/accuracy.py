"""Checks every element of a contender's results against plain attention in a wider dtype."""

import itertools
import math
from collections.abc import Sequence
from functools import partial

import jax
import numpy as np
import torch

import jaxflash
from benchmarks import fp8, latent, selection
from benchmarks.calls import Inputs, hidden_keys, synchronize
from benchmarks.row import TABLE_REACH, Direction, Row

_SCORES_AT_ONCE = 1 << 28
# Errors are judged for each head and block of tokens, so that one wrong tile cannot hide in a large norm.
_BLOCK = 64
_dropout_mask = jax.jit(jaxflash.dropout_mask, static_argnums=(1, 2))


class Reference:
    """Allows twice the error of the plain algorithm in the row's dtype, plus one rounding of the result.

    Where Q, K and V are all e4m3, that algorithm rounds its weights to e4m3 and nothing else.
    """

    def __init__(self, row: Row, inputs: Inputs) -> None:
        leaves = "qk" if row.latent else (*"qkv", *row.learned)
        self._names = {"forward": ["out"], "backward": [f"d{name}" for name in leaves]}
        self._block = min(_BLOCK, row.q_len) if row.page_size else _BLOCK  # A block lies in one sequence.
        norms = partial(_block_norms, block=self._block)
        dtype = getattr(torch, row.dtype)
        self._exact = plain_attention(row, inputs, torch.float64 if row.float32 else torch.float32)
        rounding = torch.finfo(dtype).eps / 2
        if row.float32:  # A flash backward recovers its weights from the lse, which is rounded too.
            rounding *= 1 + math.log(max(row.lengths))
        self._allowed = {
            name: 2 * norms(rough - self._exact[name]) + rounding * norms(self._exact[name])
            for name, rough in plain_attention(row, inputs, dtype).items()
        }

    def errors(self, direction: Direction, results: Sequence[torch.Tensor]) -> dict[str, float]:
        """The error of each result's worst block, as a share of what is allowed. Above 1 is a failure."""
        shares = {}
        for name, result in zip(self._names[direction], results, strict=True):
            error = _block_norms(_by_token(name, result.detach()) - self._exact[name], self._block)
            worst = float((error / self._allowed[name].clamp_min(1e-30)).max())
            shares[name] = math.inf if math.isnan(worst) else worst
        return shares

    def rms_error(self, out: torch.Tensor) -> float:
        return fp8.rms_error(_by_token("out", out.detach()), self._exact["out"])


def plain_attention(row: Row, inputs: Inputs, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The output and the gradients, each laid out by `_by_token`, from whole score matrices."""
    if row.page_size:
        return {"out": torch.cat([_from_pages(row, inputs, i, dtype) for i in range(len(row.lengths))])}
    if row.latent:
        return latent.plain_attention(row, *inputs[:2], inputs.d_out, inputs.extras["block_indices"], dtype)
    if row.blocks:
        return selection.plain_attention(row, inputs[:4], inputs.extras["block_indices"], dtype)
    if row.all_fp8:
        q, k, v = fp8.dequantize(inputs[:3], inputs.extras)
        return {"out": fp8.plain_attention(q, k, v, row.causal, rounded=dtype != torch.float32).flatten(0, 1)}
    group = row.heads // row.kv_heads
    q, k, v, d_out = (x.flatten(0, -3).to(dtype) for x in inputs[:4])
    k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
    out, dq, dk, dv = (torch.empty_like(x) for x in (d_out, q, k, v))
    by_head = {
        name: x[0] if name == "bias" else x.view(row.heads, 1, -1)
        for name, x in inputs.extras.items()
        if name in ("bias", "alibi_slopes", "sinks", "slopes", "table")
    }
    sums = {name: torch.zeros_like(by_head[name], dtype=torch.float32) for name in row.learned}
    for sequence, (start, end) in enumerate(itertools.pairwise([0, *itertools.accumulate(row.lengths)])):
        hidden = hidden_keys(row, end - start, q.device, row.chunk)
        queries = slice(sequence * row.chunk, (sequence + 1) * row.chunk) if row.chunk else slice(start, end)
        kept = _kept(row, inputs, sequence) if row.dropout else None
        step = max(1, _SCORES_AT_ONCE // hidden.numel())
        for head in range(0, row.heads, step):
            heads = slice(head, head + step)
            own, part = (queries, heads), (slice(start, end), heads)
            terms = {name: x[heads].to(dtype) for name, x in by_head.items()}
            leaves = [x.requires_grad_() for x in (q[own], k[part], v[part], *(terms[name] for name in sums))]
            p = _softmax(row, torch.einsum("qhd,khd->hqk", *leaves[:2]), hidden, terms)
            if kept is not None:
                p = p * kept[heads] / (1 - row.dropout)
            result = torch.einsum("hqk,khd->qhd", p, leaves[2])
            out[own] = result.detach()
            dq[own], dk[part], dv[part], *others = torch.autograd.grad(result, leaves, d_out[own])
            for total, gradient in zip(sums.values(), others, strict=True):
                total[heads] += gradient
    dk, dv = (x.unflatten(1, (row.kv_heads, group)).sum(2) for x in (dk, dv))
    learned = {f"d{name}": _by_token(f"d{name}", total) for name, total in sums.items()}
    return {"out": out, "dq": dq, "dk": dk, "dv": dv, **learned}


def _from_pages(row: Row, inputs: Inputs, sequence: int, dtype: torch.dtype) -> torch.Tensor:
    """One sequence's output, `[queries, heads, dim]`."""
    length = row.lengths[sequence]
    pages = inputs.extras["page_table"][sequence, : row.page_counts[sequence]]

    def gather(cache: torch.Tensor, descale: str) -> torch.Tensor:
        x = cache.view(torch.uint8)[pages].view(cache.dtype).flatten(0, 1)[:length]
        return (x.float() * inputs.extras[descale][:, None] if row.fp8 else x).to(dtype)

    k = gather(inputs.k, "k_descale")
    v = k[..., : row.dv] if row.latent else gather(inputs.v, "v_descale")
    q = inputs.q[sequence].to(dtype).unflatten(1, (row.kv_heads, -1))
    hidden = hidden_keys(row, length, q.device, row.q_len)
    if row.blocks:
        hidden |= torch.ones_like(hidden).scatter_(
            1, inputs.extras["block_indices"][sequence, :, 0].long(), False
        )
    p = _softmax(row, torch.einsum("qhgd,khd->hgqk", q, k), hidden, {})
    return torch.einsum("hgqk,khd->qhgd", p, v).flatten(1, 2)


def _softmax(
    row: Row, products: torch.Tensor, hidden: torch.Tensor, terms: dict[str, torch.Tensor]
) -> torch.Tensor:
    """The weights, from products of `[heads, queries, keys]`, to which each of `terms` broadcasts."""
    scores = products * row.d**-0.5
    if row.softcap:
        scores = row.softcap * torch.tanh(scores / row.softcap)
    if row.bias:
        scores = scores + terms["bias"]
    if row.score == "table":
        scores = scores + _by_distance(terms["table"][:, 0], len(hidden))
    if row.alibi or row.score == "slopes":  # The latter is causal, so no visible distance is negative.
        key = torch.arange(len(hidden), device=hidden.device)
        scores = scores - terms[row.score or "alibi_slopes"] * (key[:, None] - key).abs()
    scores = scores.masked_fill(hidden, -math.inf)
    if row.sinks:
        return torch.cat([scores, terms["sinks"].expand(-1, len(hidden), 1)], -1).softmax(-1)[..., :-1]
    return scores.softmax(-1)


def _by_distance(table: torch.Tensor, length: int) -> torch.Tensor:
    """`table[head, clip(query - key)]`, by diagonals. An index for each score makes a very slow gradient."""
    distances = torch.arange(1 - length, length, device=table.device).clip(0, TABLE_REACH)
    return table.float()[:, distances].unfold(1, length, 1).flip(2).to(table.dtype)


def _kept(row: Row, inputs: Inputs, sequence: int) -> torch.Tensor:
    """The weights of one sequence that jaxflash's dropout keeps."""
    key, length = np.asarray(inputs.extras["dropout_key"].cpu()), row.lengths[sequence]
    kept = _dropout_mask(key, row.dropout, (row.heads, length, length), batch_ids=sequence)
    # A copy, since XLA would reuse its own memory while PyTorch's stream still reads it.
    copy = torch.from_dlpack(kept.block_until_ready()).to(inputs.q.device, copy=True)
    synchronize(copy.device.type)
    return copy


def _by_token(name: str, x: torch.Tensor) -> torch.Tensor:
    """A result as `[tokens, heads, dim]`. A small array is judged whole: one number's error is luck."""
    if name in ("dsinks", "dslopes", "dtable"):
        return x.reshape(1, 1, -1)
    return x.flatten(0, -3).transpose(0, 1) if name == "dbias" else x.flatten(0, -3)


def _block_norms(x: torch.Tensor, block: int) -> torch.Tensor:
    squares = x.square().sum(-1)
    squares = torch.nn.functional.pad(squares, (0, 0, 0, -len(squares) % block))
    return squares.unflatten(0, (-1, block)).sum(1).sqrt()
