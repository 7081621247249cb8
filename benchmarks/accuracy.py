"""Checks every element of a contender's results against plain attention in fp32."""

import itertools
import math
from collections.abc import Sequence

import torch

from benchmarks.calls import Inputs
from benchmarks.rows import Direction, Row

_RESULTS: dict[Direction, tuple[str, ...]] = {"forward": ("out",), "backward": ("dq", "dk", "dv")}
_SCORES_AT_ONCE = 1 << 28
# Errors are judged for each head and block of tokens, so that one wrong tile cannot hide in a large norm.
_BLOCK = 64


class Reference:
    """Allows twice the error of the plain algorithm in bf16, plus one rounding of the result."""

    def __init__(self, row: Row, inputs: Inputs) -> None:
        self._exact = plain_attention(row, inputs, torch.float32)
        rounding = torch.finfo(torch.bfloat16).eps / 2
        self._allowed = {
            name: 2 * _block_norms(rough - self._exact[name]) + rounding * _block_norms(self._exact[name])
            for name, rough in plain_attention(row, inputs, torch.bfloat16).items()
        }

    def errors(self, direction: Direction, results: Sequence[torch.Tensor]) -> dict[str, float]:
        """The error of each result's worst block, as a share of what is allowed. Above 1 is a failure."""
        shares = {}
        for name, result in zip(_RESULTS[direction], results, strict=True):
            error = _block_norms(result.detach().flatten(0, -3) - self._exact[name])
            worst = float((error / self._allowed[name].clamp_min(1e-30)).max())
            shares[name] = math.inf if math.isnan(worst) else worst
        return shares


def plain_attention(row: Row, inputs: Inputs, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """The output and the gradients, each `[tokens, heads, dim]`, from whole score matrices."""
    group = row.heads // row.kv_heads
    q, k, v, d_out = (x.flatten(0, -3).to(dtype) for x in inputs[:4])
    k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))
    out, dq, dk, dv = (torch.empty_like(x) for x in (d_out, q, k, v))
    for start, end in itertools.pairwise([0, *itertools.accumulate(row.lengths)]):
        hidden = _hidden_keys(row, end - start, q.device)
        step = max(1, _SCORES_AT_ONCE // hidden.numel())
        for head in range(0, row.heads, step):
            part = (slice(start, end), slice(head, head + step))
            leaves = [x[part].requires_grad_() for x in (q, k, v)]
            scores = torch.einsum("qhd,khd->hqk", leaves[0], leaves[1]) * row.d**-0.5
            weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
            result = torch.einsum("hqk,khd->qhd", weights, leaves[2])
            out[part] = result.detach()
            dq[part], dk[part], dv[part] = torch.autograd.grad(result, leaves, d_out[part])
    dk, dv = (x.unflatten(1, (row.kv_heads, group)).sum(2) for x in (dk, dv))
    return {"out": out, "dq": dq, "dk": dk, "dv": dv}


def _hidden_keys(row: Row, length: int, device: torch.device) -> torch.Tensor:
    key = torch.arange(length, device=device)
    query = key[:, None]
    left = length if row.window_left is None else row.window_left
    right = 0 if row.causal else length
    return (key < query - left) | (key > query + right)


def _block_norms(x: torch.Tensor) -> torch.Tensor:
    squares = x.square().sum(-1)
    squares = torch.nn.functional.pad(squares, (0, 0, 0, -len(squares) % _BLOCK))
    return squares.unflatten(0, (-1, _BLOCK)).sum(1).sqrt()
