"""Plain attention, one sequence at a time, and the rule of `tests.support.accuracy` applied on the device."""

import functools
import math

import torch

import torch_bridge
from tests.fuzz.cases import DROPOUT_LENGTH, MOST_SEQUENCES, dropout_key
from tests.fuzz.configurations import FP8
from tests.support import accuracy
from tests.support.tensors import to_numpy
from torch_bridge._runtime.arguments import jax_dtype


def assert_accurate(case, results):
    exact, plain = expected(case, wide=True), expected(case, wide=False)
    measures = {("size", name): _finite(x) for name, x in exact.items()}
    for name, x in results.items():
        measures["error", name] = torch.where(x == exact[name], 0, x - exact[name]).nan_to_num(math.inf)
        measures["plain", name] = _finite(plain[name] - exact[name])
    largest = torch.stack([x.abs().max() for x in measures.values()]).tolist()  # The one wait for the device.
    largest = dict(zip(measures, largest, strict=True))

    dtype, dim = jax_dtype(case.q.dtype), max(case.q.shape[-1], case.v.shape[-1])
    bound = _score_bound(case) if case.q.dtype == FP8 else 0
    sizes = {name: largest["size", name] for name in exact}
    floors = accuracy.floors(sizes, dtype, jax_dtype(results["out"].dtype), dim, bound)
    for name, x in results.items():
        if largest["error", name] > accuracy.allowed(largest["plain", name], floors[name]):
            arrays = map(to_numpy, (x, exact[name], plain[name]))
            accuracy.assert_within_rule(*arrays, floor=floors[name], name=name)


def expected(case, wide):
    """The results in float32, or with the roundings of the inputs' dtype."""
    dtype = torch.float32 if wide or case.q.dtype == FP8 else case.q.dtype
    names = "q", "k", "v", *case.learned
    given = {"q": case.q, "k": case.k, "v": case.v} | case.options
    leaves = {name: given[name].to(dtype if given[name].itemsize < 4 else torch.float32) for name in names}
    leaves = {name: x.detach().requires_grad_(case.d_out is not None) for name, x in leaves.items()}
    gradients = [f"d{name}" if len(name) == 1 else f"d_{name}" for name in names]

    out = case.q.new_zeros((*case.q.shape[:-1], case.v.shape[-1]), dtype=torch.float32)
    results = {"out": out, "lse": torch.full_like(out[..., 0], -math.inf)}
    if case.d_out is not None:
        kinds = gradients + [f"cancelled_{name}" for name in gradients if wide and name != "dv"]
        like = dict(zip(gradients, leaves.values(), strict=True))
        results |= {
            x: torch.zeros_like(like[x.removeprefix("cancelled_")], dtype=torch.float32) for x in kinds
        }

    def add(prefix, names, outputs, cotangents, unit=None):
        inputs = [like[name] for name in names]
        parts = torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True, materialize_grads=True)
        for name, part in zip(names, parts, strict=True):
            results[prefix + name] = results[prefix + name] + (part if unit is None else part.double() * unit)

    for number, sequence in enumerate(case.sequences):
        out, lse = _attend(number, sequence, given | leaves, rounds_to_fp8=case.q.dtype == FP8 and not wide)
        results["out"][sequence.queries], results["lse"][sequence.queries] = (
            out.detach().float(),
            lse.detach(),
        )
        if case.d_out is None:
            continue
        d_out = case.d_out[sequence.queries].to(out.dtype)
        d_lse = torch.zeros_like(lse) if case.d_lse is None else case.d_lse[sequence.queries]
        add("", gradients, (out, lse), (d_out, d_lse))
        if wide:  # The terms that cancel within a gradient. `tests.support.accuracy` gives the reasons.
            weight = (d_out * out.detach()).double().norm(dim=-1)  # Its square may be too small for float32.
            add("cancelled_", gradients[:2], lse, weight.float())
            if case.learned and weight.numel():
                unit = weight.max().square().clamp(min=torch.finfo(torch.float64).tiny)
                add("cancelled_", gradients[3:], lse, (weight**2 / unit).float(), unit)
    if wide:
        for name in case.learned:
            factor = case.q.shape[-3] + case.k.shape[-3] if name == "alibi_slopes" else 1
            results[f"cancelled_d_{name}"] = (factor * results[f"cancelled_d_{name}"].abs()).sqrt().float()
    elif case.q.dtype == FP8:
        results["out"] = results["out"].bfloat16().float()
    return results


def _attend(number, sequence, given, rounds_to_fp8):
    """The output `[queries, heads, v_dim]` and the lse `[queries, heads]` of one sequence."""
    q, k, v = given["q"][sequence.queries], given["k"][sequence.keys], given["v"][sequence.keys]
    group = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    descales = {
        x: given[f"{x}_descale"][number].repeat_interleave(group)[:, None, None]
        if f"{x}_descale" in given
        else 1
        for x in "qkv"
    }
    # The first columns carry the pattern. Rounding their large product would make the rule let anything pass.
    scores = torch.einsum("qhd,khd->hqk", q[..., 1:], k[..., 1:]).float()
    scores = scores + q[..., 0].T.float()[:, :, None] * k[..., 0].T.float()[:, None]
    scores = scores * (q.shape[-1] ** -0.5 * descales["q"] * descales["k"])
    ahead = sequence.columns - sequence.positions[:, None]
    if "softcap" in given:
        scores = given["softcap"] * torch.tanh(scores / given["softcap"])
    if "bias" in given:
        scores = scores + given["bias"][number]
    if "alibi_slopes" in given:
        scores = scores - given["alibi_slopes"][number, :, None, None] * ahead.abs()
    scores = scores.masked_fill(~_visible(number, sequence, ahead, given), -math.inf)

    # The sink is one more column. Without one, a row that sees no key gets a column that only it uses.
    empty = scores.isinf().all(-1, keepdim=True)
    sink = (
        given["sinks"][:, None, None].expand(empty.shape)
        if "sinks" in given
        else torch.where(empty, 0, -math.inf)
    )
    scores = torch.cat([scores, sink], -1)
    weights, lse = scores.softmax(-1), scores.logsumexp(-1)
    if rounds_to_fp8:
        top = weights.amax(-1, keepdim=True) / 256
        weights = (weights / top).to(FP8).float() * top
    weights = weights[..., :-1]
    if rate := given.get("dropout_rate"):
        kept = _kept(rate, q.shape[1], q.device)[number][:, sequence.positions][..., sequence.columns]
        weights = weights * kept / (1 - rate)
    out = torch.einsum("hqk,khd->hqd", weights.to(v.dtype), v) * descales["v"]
    return out.transpose(0, 1), (lse if "sinks" in given else lse.masked_fill(empty[..., 0], -math.inf)).T


def _visible(number, sequence, ahead, given):
    left, right = given.get("window", (math.inf, math.inf))
    visible = (-left <= ahead) & (ahead <= (0 if given.get("causal") else right))
    if "segment_ids" in given:
        q_ids, kv_ids = given["segment_ids"]
        visible = visible & (q_ids[sequence.queries][:, None] == kv_ids[sequence.keys])
    return visible & given["mask"][number] if "mask" in given else visible


@functools.cache
def _kept(rate, heads, device):
    """Dropout's mask by sequence, head, position and key."""
    shape = MOST_SEQUENCES, heads, DROPOUT_LENGTH, DROPOUT_LENGTH
    return torch_bridge.dropout_mask(dropout_key(device), rate, shape)


def _finite(x):
    return x.nan_to_num(0, 0, 0)


def _score_bound(case):
    """What no partial sum of a scaled `q·k` exceeds."""
    norms = [_finite(x.float()).norm(dim=-1).max() for x in (case.q, case.k)]
    factors = *norms, case.options["q_descale"].max(), case.options["k_descale"].max()
    return math.prod(factors).item() * case.q.shape[-1] ** -0.5
