"""`torch_bridge.flex_attention` against PyTorch's own, eager one."""

import functools
import math
from unittest import mock

import jax
import pytest
import torch
from torch._higher_order_ops.flex_attention import math_attention
from torch.nn.attention import flex_attention as pytorch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, and_masks, create_block_mask, or_masks
from torch.utils.checkpoint import checkpoint

from jaxflash._kernels.devices import current_target
from tests.support.accuracy import EPS32, assert_within_rule, largest
from tests.support.tensors import BATCH, DEVICE, DIM, HEADS, assert_same, inputs, one_worker, to_numpy
from torch_bridge import flex_attention

pytestmark = one_worker
ROWS = 130  # Each table by position has exactly so many entries, which is hard case 16.
AT = torch.arange(ROWS)
DOCUMENTS = torch.stack([torch.bucketize(AT, torch.tensor(ends)) for ends in ([9, 70], [63, 128])])
KERNELS = ["ampere", "hopper"] if current_target().is_hopper else [None]


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def causal(b, h, q, kv):
    return q >= kv


# A pattern makes its functions from its tensors. Those of floats are learned.


def documents(ids, table):
    return {
        "mask_mod": and_masks(causal, lambda b, h, q, kv: ids[b][q] == ids[b][kv]),
        "score_mod": lambda s, b, h, q, kv: s + table[q - kv],
    }


def prefix_lm(ends):
    return {"mask_mod": or_masks(causal, lambda b, h, q, kv: kv < ends[b])}


def alibi(slopes):
    return {"score_mod": lambda s, b, h, q, kv: s - torch.exp2(-slopes)[h] * (q - kv).abs()}


def capped_window():
    return {
        "mask_mod": lambda b, h, q, kv: (q >= kv) & (q - kv <= 8 * (h + 1)),
        "score_mod": lambda s, b, h, q, kv: 2 * torch.tanh(s / 2),
    }


def empty_rows(valid):
    return {"mask_mod": lambda b, h, q, kv: valid[q] & valid[kv] & (q > kv)}


def hiding_score():
    return {"score_mod": lambda s, b, h, q, kv: torch.where((q - kv) % 3 == b + 1, s, -math.inf)}


def whole_bias(bias):
    return {"score_mod": lambda s, b, h, q, kv: s + bias[b][0][q][kv]}


def t5(table):
    def score_mod(s, b, h, q, kv):
        distance = (q - kv).abs()
        far = 4 + (torch.log(distance.clamp(min=4) / 3.9) * 1.7).long()
        return s + table[torch.where(distance < 4, distance, far.clamp(max=7)) + 8 * (kv > q), h]

    return {"score_mod": score_mod}


def gates(decay, temperature):
    total = torch.nn.functional.logsigmoid(decay + 3).cumsum(-1)
    return {
        "mask_mod": causal,
        "score_mod": lambda s, b, h, q, kv: s * temperature + total[b, h, q] - total[b, h, kv],
    }


def neighbourhood():
    def mask_mod(b, h, q, kv):
        return ((q // 13 - kv // 13).abs() <= 2) & (((q % 13).clamp(2, 10) - kv % 13).abs() <= 2)

    return {"mask_mod": mask_mod}


def points(places):
    return {"mask_mod": lambda b, h, q, kv: ((places[q] - places[kv]).abs() <= 3).all()}


def tree(ancestors):
    return {"mask_mod": lambda b, h, q, kv: ancestors[q, kv]}


def undefined_in_the_padding():
    return {"score_mod": lambda s, b, h, q, kv: s * torch.sqrt((ROWS - q) / 99) + torch.log(ROWS - kv)}


PATTERNS = {
    "documents": (documents, DOCUMENTS, normal(ROWS)),
    "prefix_lm": (prefix_lm, torch.tensor([5, 129])),
    "alibi": (alibi, torch.arange(2.0, 2 + HEADS)),
    "capped_window": (capped_window,),
    "empty_rows": (empty_rows, AT % 5 != 2),
    "whole_bias": (whole_bias, normal(BATCH, 1, ROWS, ROWS)),
    "plain": (dict,),
    "causal": (lambda: {"mask_mod": causal},),
    "hiding_score": (hiding_score,),
    "t5": (t5, normal(16, HEADS)),
    "gates": (gates, normal(BATCH, HEADS, ROWS), torch.tensor(0.7)),
    "neighbourhood": (neighbourhood,),
    "points": (points, torch.stack([AT % 11, AT // 11], -1)),
    "tree": (tree, (AT[:, None] + 1) % (AT + 1) == 0),
    "undefined_in_the_padding": (undefined_in_the_padding,),
}
QUICK = list(PATTERNS)[:4]
each_pattern = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in PATTERNS]
)


def problem(rows=ROWS, keys=ROWS, **options):
    """q, k and v with two heads to a group, and gradients for the output and the lse."""
    (q, _, _, d_out), (_, k, v, _) = (inputs((BATCH, n), **options) for n in (rows, keys))
    return *(x.transpose(1, 2).contiguous() for x in (q, k, v, d_out)), normal(BATCH, HEADS, rows).to(DEVICE)


def ours(q, k, v, function=flex_attention, **options):
    return function(q, k, v, enable_gqa=True, return_lse=True, **options)


def eager(q, k, v, score_mod=lambda s, *_: s, mask_mod=pytorch.noop_mask, scale=None):
    """The forward that PyTorch's function runs without `torch.compile`, for autograd to go through."""
    with mock.patch("torch._dynamo._trace_wrapped_higher_order_op.mod_index", torch.ops.aten.index):
        out, lse, _ = math_attention(q, k, v, score_mod, (mask_mod,), scale or q.shape[-1] ** -0.5, {})
    return out, lse * math.log(2)


def differentiate(function, pattern, q, k, v, d_out, d_lse, **options):
    make, *tensors = pattern
    tensors = [x.to(q.device, copy=True) for x in tensors]
    learned = {f"d_{n}": x.requires_grad_() for n, x in enumerate(tensors) if x.is_floating_point()}
    leaves = {name: x.detach().requires_grad_() for name, x in (("dq", q), ("dk", k), ("dv", v))}
    out, lse = function(*leaves.values(), **make(*tensors), **options)
    cotangents = d_out.to(out.dtype), d_lse.to(lse.dtype)
    gradients = torch.autograd.grad((out, lse), [*(leaves | learned).values()], cotangents)
    return {"out": out.detach(), "lse": lse.detach(), **dict(zip(leaves | learned, gradients, strict=True))}


def in_float64(pattern):
    return pattern[0], *(x.double() if x.is_floating_point() else x for x in pattern[1:])


def assert_as_in_pytorch(results, pattern, *tensors, **options):
    """The rule of `tests.support.accuracy`, with its floors."""
    tensors = [x.cpu() for x in tensors]
    plain = differentiate(eager, pattern, *tensors, **options)
    q, k, v, d_out, d_lse = (x.double() for x in tensors)
    wide = in_float64(pattern)
    exact = differentiate(eager, wide, q, k, v, d_out, d_lse, **options)
    weight = (d_out * exact["out"]).norm(dim=-1)
    cancelled = differentiate(eager, wide, q, k, v, 0 * d_out, weight, **options)

    summing, lse = EPS32 * math.sqrt(DIM), largest(exact["lse"])
    rounding = torch.finfo(tensors[0].dtype).eps + summing + EPS32 * lse
    assert results.keys() == exact.keys()
    for name, actual in results.items():
        assert (actual.dtype, actual.device.type) == (plain[name].dtype, DEVICE), name
        # In the gradient of a function's tensor, the rows' errors add as squares.
        terms = largest(cancelled[name]) / (math.sqrt(q.shape[2]) if name.startswith("d_") else 1)
        floor = (
            (EPS32 + summing) * max(1, lse) if name == "lse" else rounding * max(largest(exact[name]), terms)
        )
        assert_within_rule(
            to_numpy(actual), exact[name].numpy(), to_numpy(plain[name]), floor=floor, name=name
        )


def check(pattern, tensors, **options):
    assert_as_in_pytorch(differentiate(ours, pattern, *tensors, **options), pattern, *tensors)


@each_pattern
@pytest.mark.parametrize("kernels", KERNELS)
def test_results_and_gradients_are_pytorchs(name, kernels):
    check(PATTERNS[name], problem(), backend=kernels)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gates"])
def test_float32(name):
    check(PATTERNS[name], problem(dtype=torch.float32))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(torch.compile|return_lse)")
@pytest.mark.parametrize("name", [name for name in PATTERNS if name not in ("whole_bias", "gates")])
def test_the_oracle_is_pytorchs_public_function(name, monkeypatch):
    """That has no gradient for a chain of lookups, or for a tensor with no axes."""

    def public(q, k, v, score_mod=None, mask_mod=None):
        mask = mask_mod and create_block_mask(mask_mod, BATCH, HEADS, ROWS, ROWS, "cpu")
        return ours(q, k, v, pytorch.flex_attention, score_mod=score_mod, block_mask=mask)

    monkeypatch.setattr(pytorch, "_validate_device", lambda *_: None)  # It refuses gradients on a CPU.
    torch.compiler.reset()
    # Its threads sum a captured tensor's gradient in any order, which float32 would show.
    case = in_float64(PATTERNS[name]), *(x.cpu().double() for x in problem())
    torch.testing.assert_close(differentiate(public, *case), differentiate(eager, *case))


def test_new_contents_and_new_closures_compile_nothing():
    tensors, other = problem(), (documents, DOCUMENTS.flip(0) // 2, normal(ROWS).flip(0))
    differentiate(ours, PATTERNS["documents"], *tensors)
    with jax.no_tracing(True):
        results = differentiate(ours, other, *tensors)
    assert_as_in_pytorch(results, other, *tensors)


def test_new_lengths_within_a_bucket_compile_nothing():
    differentiate(ours, PATTERNS["capped_window"], *problem())
    tensors = problem(150, 141)  # Queries count from 0 all the same.
    with jax.no_tracing(True):
        results = differentiate(ours, PATTERNS["capped_window"], *tensors)
    assert_as_in_pytorch(results, PATTERNS["capped_window"], *tensors)


def test_keys_shared_by_the_batch():
    q, k, v, *cotangents = problem()
    check(PATTERNS["prefix_lm"], (q, k[:1], v[:1], *cotangents))


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "keys", "dim", "v_dim"), [(1, ROWS, 64, 64), (40, 20, 20, 36)])
def test_other_shapes_and_a_scale(rows, keys, dim, v_dim):
    pattern, tensors = PATTERNS["alibi"], problem(rows, keys, dim=dim, v_dim=v_dim)
    assert_as_in_pytorch(differentiate(ours, pattern, *tensors, scale=0.3), pattern, *tensors, scale=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "keys"), [(0, ROWS), (ROWS, 0)])
def test_empty_tensors(rows, keys):
    results = differentiate(ours, PATTERNS["documents"], *problem(rows, keys))
    assert results.pop("lse").isneginf().all()
    assert not any(x.any() for x in results.values())


@pytest.mark.slow
@pytest.mark.gpu_too
def test_only_some_tensors_are_learned():
    (q, k, v, d_out, d_lse), (_, decay, temperature) = problem(), PATTERNS["gates"]
    whole = differentiate(ours, PATTERNS["gates"], q, k, v, d_out, 0 * d_lse)
    decay = decay.double().requires_grad_()  # On the host too, wherever the others are.
    out, _ = ours(q, k, v, **gates(decay, temperature))
    out.backward(d_out)
    assert decay.grad.dtype == torch.float64
    assert_same({"d_0": decay.grad.bfloat16()}, {"d_0": whole["d_0"].bfloat16()})


@pytest.mark.slow
@pytest.mark.gpu_too
def test_a_block_mask_made_from_a_function():
    pattern, tensors = PATTERNS["prefix_lm"], problem()

    def blocked(q, k, v, mask_mod):
        return ours(q, k, v, block_mask=create_block_mask(mask_mod, BATCH, None, ROWS, ROWS, DEVICE, 32))

    assert_as_in_pytorch(differentiate(blocked, pattern, *tensors), pattern, *tensors)


def test_a_block_masks_lists_apply_as_in_the_compiled_flex_attention():
    def lists(*rows):
        return (torch.tensor([[x]], dtype=torch.int32, device=DEVICE) for x in rows)

    # Entries beyond a row's count name nothing. Full blocks ignore the function, and the others need it.
    partial = lists([1, 2, 0], [[0, 1, 2], [2, 1, 0], [0, 1, 2]])
    full = lists([1, 0, 1], [[2, 0, 1], [0, 1, 2], [1, 0, 2]])
    mask = BlockMask.from_kv_blocks(*partial, *full, (64, 48), causal, seq_lengths=(ROWS, ROWS))
    kinds = torch.tensor([[1, 0, 2], [0, 1, 1], [0, 2, 0]])[AT[:, None] // 64, AT // 48]
    seen = ((kinds == 2) | ((kinds == 1) & (AT[:, None] >= AT))) & (AT != 100)

    tensors = problem()
    results = differentiate(ours, (dict,), *tensors, block_mask=mask, mask_mod=lambda b, h, q, kv: kv != 100)
    assert_as_in_pytorch(results, (tree, seen), *tensors)


def compiled(q, k, v, **functions):
    def layer(q, k, v):
        return ours(q.neg().neg(), k, v, **functions)

    torch.compiler.reset()
    return torch.compile(layer, fullgraph=True, backend="inductor" if DEVICE == "cuda" else "aot_eager")(
        q, k, v
    )


def checkpointed(q, k, v, **functions):
    return checkpoint(ours, q, k, v, use_reentrant=False, **functions)


def autocast(q, k, v, **functions):
    with torch.autocast(DEVICE, torch.bfloat16):
        return ours(q.float(), k.float(), v.float(), **functions)


def with_aux(q, k, v, **functions):
    out, aux = flex_attention(q, k, v, enable_gqa=True, return_aux=AuxRequest(lse=True), **functions)
    return out, aux.lse


@pytest.mark.parametrize("function", [compiled, checkpointed, autocast, with_aux])
def test_other_ways_to_call(function):
    pattern, tensors = PATTERNS["documents"], problem()
    assert_as_in_pytorch(differentiate(function, pattern, *tensors), pattern, *tensors)


def test_inference_mode():
    q, k, v, *_ = problem()
    functions = documents(DOCUMENTS.to(DEVICE), normal(ROWS).to(DEVICE))
    with torch.inference_mode():
        out = flex_attention(q, k, v, enable_gqa=True, **functions)
    assert torch.equal(out, ours(q, k, v, **functions)[0])


def test_editing_a_table_before_the_backward_raises():
    (q, k, v, *_), ids = problem(), DOCUMENTS.to(DEVICE, copy=True)
    out, _ = ours(q.requires_grad_(), k, v, **documents(ids, normal(ROWS)))
    ids += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_other_derivatives_and_export_raise():
    q, k, v, d_out, _ = problem()
    attend = functools.partial(flex_attention, key=k, value=v, enable_gqa=True, **capped_window())
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        torch.func.vjp(attend, q)
    with pytest.raises(NotImplementedError, match="forward-mode"), torch.autograd.forward_ad.dual_level():
        attend(torch.autograd.forward_ad.make_dual(q, q))
    with pytest.raises(NotImplementedError, match="cannot be exported"):
        torch.export.export(type("Layer", (torch.nn.Module,), {"forward": lambda _, q: attend(q)})(), (q,))
    out, lse = attend(q.requires_grad_(), return_lse=True)
    (dq,) = torch.autograd.grad((out, lse), q, (d_out, torch.ones_like(lse)), create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        dq.sum().backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"enable_gqa": False}, ValueError, "4 heads and key has 2. Pass enable_gqa"),
        ({"query": torch.Tensor.double}, TypeError, "float64"),
        ({"query": lambda q: q[0]}, ValueError, r"query must be \[batch, heads, seq, dim\]"),
        ({"query": lambda q: q[:, :3]}, ValueError, "3.*2|2.*3"),
        ({"query": lambda q: q[:1]}, ValueError, "key has a batch of 2"),
        ({"query": lambda q: None}, TypeError, "query must be a torch.Tensor"),
        ({"scale": torch.ones(2)}, TypeError, "scale must be one number"),
        ({"block_mask": causal}, TypeError, "Pass a function as mask_mod"),
        ({"block_mask": create_block_mask(causal, 1, 1, 128, ROWS, "cpu")}, ValueError, "made for shape"),
        ({"block_mask": create_block_mask(causal, 3, 1, ROWS, ROWS, "cpu")}, ValueError, "made for shape"),
        ({"mask_mod": AT > 0}, TypeError, "mask_mod must be a function"),
        ({"score_mod": causal}, TypeError, r"score_mod must take \(score, batch, head, q, kv\)"),
        ({"score_mod": lambda s, *_: s.lgamma()}, NotImplementedError, "score_mod uses aten.lgamma"),
        ({"return_aux": AuxRequest(lse=True), "return_lse": True}, ValueError, "not both"),
    ],
)
def test_errors(change, error, message):
    q, k, v, *_ = problem()
    arguments = {"enable_gqa": True} | change | {"query": change.get("query", lambda q: q)(q)}
    with pytest.raises(error, match=message):
        flex_attention(key=k, value=v, **arguments)


@pytest.mark.gpu
def test_a_learned_tensor_has_no_deterministic_gradient():
    with pytest.raises(RuntimeError, match="no deterministic gradient"):
        differentiate(ours, PATTERNS["alibi"], *problem(), deterministic=True)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with pytest.warns(UserWarning, match="no deterministic gradient"):
            differentiate(ours, PATTERNS["alibi"], *problem())
    finally:
        torch.use_deterministic_algorithms(False)
