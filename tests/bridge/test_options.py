"""The options through torch_bridge: their gradients, dropout's randomness, and expanded tensors."""

import contextlib
import functools
import itertools

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest
from torch.utils.checkpoint import checkpoint

import jaxflash
from jaxflash._core.spec import Extras, Spec
from tests.bridge.test_compile import BACKEND
from tests.support import problems
from tests.support.tensors import (
    DEVICE,
    DIM,
    HEADS,
    KV_HEADS,
    assert_same,
    assert_tensors_accurate,
    differentiate,
    inputs,
    normal,
    one_worker,
    to_numpy,
)
from torch_bridge import draw_dropout_key, dropout_mask, flash_attn, flex_attention, varlen_attention
from torch_bridge._runtime.direct import calls as direct
from torch_bridge._runtime.xla import calls

pytestmark = [one_worker, pytest.mark.usefixtures("transport")]
BATCH, ROWS, RATE = 3, 20, 0.25
SCORES = BATCH, HEADS, ROWS, ROWS
LEARNED = "bias", "sinks", "alibi_slopes"
small = functools.partial(inputs, (BATCH, ROWS))
with_dropout = functools.partial(flash_attn, dropout_rate=RATE, deterministic=True)


def slopes(*shape):
    return torch.from_numpy(problems.slopes(*shape)).to(DEVICE)


@pytest.fixture
def launches(monkeypatch):
    """The spec and the extras of each step that runs."""
    seen = []

    def spy(step, *operands):
        seen.append([x for x in operands if isinstance(x, Spec | Extras)])
        return step(*operands)

    for module, name in itertools.product((calls, direct), ("forward", "backward")):
        monkeypatch.setattr(module, name, functools.partial(spy, getattr(module, name)))
    monkeypatch.setattr(direct, "forward_plan", lambda *_: None)
    return seen


def dense_problem():
    """Tensors, and every option at once."""
    ids = torch.from_numpy(problems.documents([(0, 20)], [(4, 9), (2, 11)], [(1, 15), (-1, 5)])).long()
    return (*small(), normal(BATCH, ROWS, HEADS)), {
        "segment_ids": (ids.to(DEVICE), ids),
        "mask": normal(BATCH, 1, 1, ROWS) < 1,
        "softcap": 4.0,
        "dropout_rate": RATE,
        "dropout_key": draw_dropout_key(DEVICE, torch.Generator().manual_seed(0)),
        "head_ids": torch.tensor([7, 7, 1, 0]),
        "alibi_slopes": slopes(BATCH, HEADS).requires_grad_(),
        "sinks": normal(HEADS, dtype=torch.bfloat16).cpu().requires_grad_(),
        "bias": normal(1, HEADS, ROWS, ROWS),
    }


def test_every_dense_option_at_once():
    tensors, options = dense_problem()
    results = differentiate(flash_attn, *tensors, learn=LEARNED, **options)
    assert_tensors_accurate(results, *tensors, learn=LEARNED, **options)


def test_every_packed_option_at_once():
    tensors = inputs((ROWS,))[:3]
    options = {
        "cu_seqlens_q": torch.tensor([0, 7, 7, 18], device=DEVICE),
        "causal": True,
        "softcap": 4.0,
        "dropout_rate": RATE,
        "dropout_key": draw_dropout_key("cpu", torch.Generator().manual_seed(0)),
        "batch_ids": torch.tensor([5, 0, 9]),
        "alibi_slopes": slopes(HEADS).double().tolist(),
        "sinks": normal(HEADS),
    }
    out = varlen_attention(*tensors, **options)
    assert_tensors_accurate({"out": out}, *tensors, **options | {"alibi_slopes": slopes(HEADS)})


def kept(**options):
    """Which weights a call keeps, as `[batch, heads, q, kv]`. Each key's value is a unit vector."""
    q, k, _, _ = small()
    v = torch.eye(ROWS, DIM).to(q)[:, None].expand(BATCH, ROWS, KV_HEADS, DIM)
    return with_dropout(q, k, v, **options)[..., :ROWS].transpose(1, 2) != 0


def rng_state():
    return torch.cuda.get_rng_state() if DEVICE == "cuda" else torch.get_rng_state()


def test_dropout_follows_the_seed_and_differs_from_call_to_call():
    torch.manual_seed(1)
    first, second = kept(), kept()
    assert not torch.equal(first, second)
    torch.manual_seed(1)
    assert torch.equal(kept(), first) and torch.equal(kept(), second)
    torch.manual_seed(2)
    assert not torch.equal(kept(), first)


@pytest.mark.parametrize("device", sorted({"cpu", DEVICE}))
def test_dropout_follows_a_generator_and_leaves_the_default_one_alone(device):
    generator, before = torch.Generator(device).manual_seed(1), rng_state()
    first, second = kept(generator=generator), kept(generator=generator)
    assert not torch.equal(first, second)
    assert torch.equal(kept(generator=generator.manual_seed(1)), first)
    assert torch.equal(rng_state(), before)


def test_without_dropout_no_generator_advances():
    before = rng_state()
    flash_attn(*inputs((0, ROWS))[:3], dropout_rate=0.0)
    assert torch.equal(rng_state(), before)


def test_the_mask_can_be_asked_for():
    torch.manual_seed(3)
    key = draw_dropout_key(DEVICE)
    mask = dropout_mask(key, RATE, SCORES, batch_ids=torch.arange(BATCH, device=DEVICE))
    torch.manual_seed(3)
    assert torch.equal(kept(), mask) and torch.equal(kept(dropout_key=key), mask)
    expected = jaxflash.dropout_mask(to_numpy(key), RATE, SCORES)
    np.testing.assert_array_equal(to_numpy(mask), expected)


def two_layers(layer, wrap):
    """The results of two calls in a row, each wrapped, from the same seed."""
    torch.manual_seed(4)
    q, k, v, d_out = small()
    out = wrap(layer, wrap(layer, q.requires_grad_(), k, v), k, v.requires_grad_())
    out.backward(d_out)
    return {"out": out.detach(), "dq": q.grad, "dv": v.grad}


@pytest.mark.parametrize("reentrant", [False, True])
class TestCheckpointing:
    @pytest.mark.parametrize("source", ["seed", "generator made inside", "key"])
    def test_hard_case_22_dropout_replays(self, reentrant, source):
        key = draw_dropout_key(DEVICE)

        def layer(*tensors):
            generator = torch.Generator(DEVICE).manual_seed(5) if "generator" in source else None
            options = {"generator": generator, "dropout_key": key if source == "key" else None}
            return with_dropout(*tensors, **options)

        expected = two_layers(layer, lambda f, *tensors: f(*tensors))
        assert_same(two_layers(layer, functools.partial(checkpoint, use_reentrant=reentrant)), expected)

    def test_a_generator_that_is_not_rewound_is_an_error(self, reentrant):
        generator = torch.Generator(DEVICE).manual_seed(6)
        layer = functools.partial(with_dropout, generator=generator)
        with pytest.raises(RuntimeError, match=r"did not rewind generator.*draw_dropout_key"):
            two_layers(layer, functools.partial(checkpoint, use_reentrant=reentrant))


@contextlib.contextmanager
def deterministic_algorithms(enabled):
    torch.use_deterministic_algorithms(enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("during", ["forward", "backward", "neither"])
def test_use_deterministic_algorithms_reaches_the_backward(launches, during):
    q, k, v, d_out = inputs((0, ROWS))
    with deterministic_algorithms(during == "forward"):
        out = flash_attn(q.requires_grad_(), k, v)
    with deterministic_algorithms(during == "backward"):
        out.backward(d_out)
    assert launches[-1][0].deterministic == (during != "neither")


def test_precision_reaches_the_kernels(launches):
    for precision in (None, "high"):
        flash_attn(*inputs((0, ROWS), dtype=torch.float32)[:3], precision=precision)
    assert [spec.tf32 for spec, _ in launches] == [False, True]


EXPANSIONS = {
    "expanded": lambda x: x.expand(SCORES),
    "computed": lambda x: (x * 1).expand(SCORES),
    "expanded and sliced": lambda x: x.expand(5, *SCORES[1:])[1:4],
}


@pytest.mark.parametrize("leaf", ["owner", "view"])
@pytest.mark.parametrize("expansion", EXPANSIONS)
def test_an_expanded_bias_and_mask_stay_small(launches, expansion, leaf):
    tensors, options = dense_problem()
    bias, mask = options["bias"], options["mask"]
    bias = (bias if leaf == "owner" else torch.cat([-bias, bias])[1:]).requires_grad_()
    large = {"bias": EXPANSIONS[expansion](bias), "mask": mask.expand(SCORES)}
    outputs = flash_attn(*tensors[:3], return_lse=True, **options | large)
    torch.autograd.backward(outputs, tensors[3:], retain_graph=True)
    for d_bias in (bias.grad, *torch.autograd.grad(outputs, bias, tensors[3:])):
        assert_tensors_accurate({"out": outputs[0], "d_bias": d_bias}, *tensors, learn=LEARNED, **options)
    assert [(x.bias.shape, x.mask.shape) for _, x in launches[:2]] == [(bias.shape, mask.shape)] * 2


@pytest.mark.parametrize(
    "asked_by",
    ["leaf", "view of a leaf", "retain_grad", "late retain_grad", "autograd.grad", "with its source"],
)
def test_the_expanded_bias_itself_gets_a_gradient_for_each_copy(monkeypatch, asked_by):
    def backward(spec, q, k, v, extras, *_):
        """Stands in for the kernels, with a gradient that differs from copy to copy."""
        return q.clone(), k.clone(), v.clone(), normal(*extras.bias.shape)

    monkeypatch.setattr(
        "torch_bridge._runtime.transport.checked_forward",
        lambda _, tensors, *rest: (-tensors[0], -tensors[0][..., 0]),
    )
    monkeypatch.setattr("torch_bridge._runtime.transport.backward", backward)
    bias = normal(HEADS, ROWS, ROWS).requires_grad_("leaf" not in asked_by).expand(SCORES).requires_grad_()
    if asked_by == "retain_grad":
        bias.retain_grad()
    loss = flash_attn(*small()[:3], bias=bias[:] if asked_by == "view of a leaf" else bias).sum()
    if asked_by == "autograd.grad":
        (d_bias,) = torch.autograd.grad(loss, bias)
    elif asked_by == "with its source":
        d_bias, _ = torch.autograd.grad(loss, (bias, bias._base))
    else:
        if asked_by == "late retain_grad":
            bias.retain_grad()
        loss.backward()
        d_bias = bias.grad
    assert torch.equal(d_bias, normal(*SCORES))


@pytest.mark.parametrize("blocks", [False, True])
def test_a_mask_function_is_pointed_to_flex_attention(blocks):
    mask = jaxflash.block_mask(jaxflash.masks.causal, ROWS, ROWS) if blocks else jaxflash.masks.causal
    with pytest.raises(TypeError, match=r"mask must be a tensor.*flex_attention"):
        flash_attn(*small()[:3], mask=mask)


def causal_maxima(q, k, bias=0):
    k = k.repeat_interleave(q.shape[-2] // k.shape[-2], -2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5 + bias
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).amax(-1).mT


def qkv_gradients(out, leaves, d_out):
    return dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, leaves, d_out), strict=True))


def by_flex(q, k, v, bias=None, return_max=False):
    out, aux = flex_attention(
        *(x.transpose(1, 2) for x in (q, k, v)),
        score_mod=None if bias is None else lambda s, b, h, i, j: s + bias[i, j],
        mask_mod=lambda b, h, i, j: j <= i,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True, max_scores=return_max),
    )
    return tuple([x.transpose(1, 2) for x in (out, *aux) if x is not None])


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("biased", [False, True], ids=["plain", "biased"])
@pytest.mark.parametrize(
    "attend", [functools.partial(flash_attn, causal=True, return_lse=True), by_flex], ids=["dense", "flex"]
)
def test_the_maxima_come_last_and_change_no_gradient(attend, biased, compiled):
    *leaves, d_out = inputs((2, 40))
    leaves, bias = [x.requires_grad_() for x in leaves], normal(40, 40).float() if biased else None
    run = torch.compile(attend, fullgraph=True, backend=BACKEND) if compiled else attend
    out, lse, row_max = run(*leaves, bias=bias, return_max=True)
    plain_out, plain_lse = attend(*leaves, bias=bias)
    assert not row_max.requires_grad
    torch.testing.assert_close(
        row_max, causal_maxima(*leaves[:2], bias if biased else 0), rtol=1e-4, atol=1e-4
    )
    torch.testing.assert_close(lse, plain_lse)
    assert_same(qkv_gradients(out, leaves, d_out), qkv_gradients(plain_out, leaves, d_out))


def test_the_maxima_of_packed_sequences_and_a_spare_token():
    q, k, v, _ = (x[0] for x in inputs((1, 41)))
    _, row_max = varlen_attention(q, k, v, [0, 40], causal=True, return_max=True)
    torch.testing.assert_close(
        row_max[:-1], causal_maxima(q[None, :-1], k[None, :-1])[0], rtol=1e-4, atol=1e-4
    )
    assert (row_max[-1] == -torch.inf).all()


def test_the_maxima_under_forward_mode_and_vmap():
    q, k, v, d_out = inputs((2, 40))
    attend = functools.partial(flash_attn, causal=True, return_max=True)
    (_, row_max), (_, change) = torch.func.jvp(lambda q: attend(q, k, v), (q,), (d_out,))
    for x in (row_max, torch.func.vmap(attend)(q, k, v)[1]):
        torch.testing.assert_close(x, causal_maxima(q, k), rtol=1e-4, atol=1e-4)
    assert not change.any()


def test_the_maxima_without_keys_and_on_meta_tensors():
    q, k, v, _ = inputs((2, 40))
    assert (flash_attn(q, k[:, :0], v[:, :0], return_max=True)[1] == -torch.inf).all()
    assert flash_attn(*(x.to("meta") for x in (q, k, v)), return_max=True)[1].shape == q.shape[:-1]
