"""What flash-attn 2 computes, in plain PyTorch and one sequence at a time, for the tests of its stand-ins."""

import itertools
import math

import torch
from torch.nn.attention.bias import causal_lower_right

from tests.support.accuracy import EPS32, assert_within_rule, largest
from tests.support.tensors import DEVICE, to_numpy


def randn(*shape, seed=0):
    generator = torch.Generator().manual_seed(seed + math.prod(shape))
    return torch.randn(shape, generator=generator).to(DEVICE, torch.bfloat16)


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def attend(q, k, v, kept=None, dropout_p=0.0, softmax_scale=None, causal=False, **options):
    """One sequence's `out`, `lse` and weights, in the dtype of its `[tokens, heads, dim]` inputs."""
    group = q.shape[1] // k.shape[1]
    k, v = (x.repeat_interleave(group, 1).transpose(0, 1) for x in (k, v))
    scores = q.transpose(0, 1) @ k.mT * (softmax_scale or 1 / math.sqrt(q.shape[-1]))
    if (softcap := options.get("softcap", 0.0)) > 0:
        scores = (scores / softcap).tanh() * softcap
    rows, columns = scores.shape[1:]
    i, j = torch.arange(rows)[:, None] + columns - rows, torch.arange(columns)
    if options.get("alibi_slopes") is not None:
        scores = scores - (options["alibi_slopes"][:, None, None] * (i - j).abs()).to(q.dtype)
    left, right = options.get("window_size", (-1, -1))
    right = 0 if causal else right
    hidden = (j < i - left) & (left >= 0) | (j > i + right) & (right >= 0)
    weights = scores.masked_fill(hidden & ~hidden.all(-1, True), -math.inf).softmax(-1) * ~hidden
    dropped = weights if kept is None else weights * kept[:, :rows, :columns] / (1 - dropout_p)
    return (dropped @ v).transpose(0, 1), scores.masked_fill(hidden, -math.inf).logsumexp(-1), weights


def batch(queries, keys, values, probs=None, alibi_slopes=None, **options):
    """Sequences on the CPU. `out` is packed, `lse` is `[heads, tokens]`, and dropout follows `probs`."""
    outs, lses, signed = [], [], None if probs is None else queries[0].new_zeros(probs.shape)
    for s, (q, k, v) in enumerate(zip(queries, keys, values, strict=True)):
        slopes = None if alibi_slopes is None else alibi_slopes.detach().cpu().expand(len(queries), -1)[s]
        kept = None if probs is None else probs[s].cpu() >= 0
        out, lse, weights = attend(q, k, v, kept, alibi_slopes=slopes, **options)
        outs.append(out), lses.append(lse)
        if probs is not None:
            signed[s, :, : len(q), : len(k)] = weights * (2 * kept[:, : len(q), : len(k)] - 1)
    return {"out": torch.cat(outs), "lse": torch.cat(lses, 1), "probs": signed}


def dense(q, k, v, **options):
    results = batch(q, k, v, **options)
    lse = results["lse"].unflatten(1, q.shape[:2]).transpose(0, 1)
    return results | {"out": results["out"].unflatten(0, q.shape[:2]), "lse": lse}


def cut(x, offsets):
    return [x[first:end] for first, end in itertools.pairwise(offsets.tolist())]


def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, **options):
    return batch(cut(q, cu_seqlens_q), cut(k, cu_seqlens_k), cut(v, cu_seqlens_k), **options)


def assert_follows(oracle, results, q, k, v, dout=None, **options):
    """Judges results by name against `oracle(q, k, v, **options)`, under the rule of `accuracy.py`."""

    def run(dtype):
        inputs = [x.detach().to("cpu", dtype).requires_grad_() for x in (q, k, v)]
        expected = oracle(*inputs, **options)
        if dout is None:
            return expected
        gradients = torch.autograd.grad(expected["out"], inputs, dout.to("cpu", dtype))
        return expected | dict(zip(("dq", "dk", "dv"), gradients, strict=True))

    exact, plain = run(torch.float32), run(q.dtype)
    for name, x in results.items():
        assert x.dtype == (torch.float32 if name == "lse" else q.dtype), name
        actual, wanted = to_numpy(x), to_numpy(exact[name])
        floor = EPS32 * math.sqrt(q.shape[-1]) * largest(wanted) if name == "lse" else None
        assert_within_rule(actual, wanted, to_numpy(plain[name]), floor=floor, name=name)


def test_the_oracle_agrees_with_pytorch():
    q, k, v = (randn(2, rows, heads, 8).cpu().double() for rows, heads in ((3, 4), (7, 2), (7, 2)))
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    mask = causal_lower_right(3, 7)._materialize()
    expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True)
    torch.testing.assert_close(dense(q, k, v, causal=True)["out"], expected.transpose(1, 2))
