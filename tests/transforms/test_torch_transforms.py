"""From PyTorch, forward mode, second derivatives and `torch.func` give what they give on plain attention."""

import functools

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_bridge
from tests.support.tensors import DEVICE
from torch_bridge._runtime import transport

pytestmark = [
    pytest.mark.newest,
    pytest.mark.gpu_too,
    pytest.mark.filterwarnings("ignore:.*torch.jit.script", "ignore::jaxflash.FallbackWarning"),
]
assert_close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=2e-4)
ROWS = 10


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(DEVICE)


Q, K, V = normal(3, 2, ROWS, 2, 8)
BIAS = normal(2, ROWS, ROWS)
INPUTS, TANGENTS = (Q, K, V, BIAS), (K, V, Q, BIAS.mT)


def ours(q, k, v, bias, lengths=7):
    return torch_bridge.flash_attn(q, k, v, bias=bias, causal=True, kv_lengths=lengths, return_lse=True)


def plain(q, k, v, bias, lengths=7):
    key = torch.arange(ROWS, device=DEVICE)
    return masked(q, k, v, (key <= key[:, None]) & (key < lengths), bias)


def masked(q, k, v, seen, bias=0):
    scores = torch.einsum("...qhd,...khd->...hqk", q, k) / q.shape[-1] ** 0.5 + bias
    scores = scores.masked_fill(~seen, -1e9)
    return torch.einsum("...hqk,...khd->...qhd", scores.softmax(-1), v), scores.logsumexp(-1).mT


def loss(attend, *inputs):
    return attend(*inputs)[0].sin().sum()


def leaves(inputs=INPUTS):
    return [x.clone().requires_grad_() for x in inputs]


def with_dual_tensors(attend):
    with forward_ad.dual_level():
        results = attend(*map(forward_ad.make_dual, INPUTS, TANGENTS))
        return [tuple(forward_ad.unpack_dual(x)) for x in results]


def meanflow(attend):
    """The target is a tangent, and the loss is differentiated through the output alone."""
    (out, _), (tangent, _) = func.jvp(attend, tuple(inputs := leaves()), TANGENTS)
    return torch.autograd.grad((out - tangent.detach()).square().sum(), inputs)


def gradient_penalty(attend, inputs=INPUTS):
    gradients = torch.autograd.grad(loss(attend, *(inputs := leaves(inputs))), inputs, create_graph=True)
    return gradients, torch.autograd.grad(sum(x.square().sum() for x in gradients), inputs)


def per_sample_gradients(attend):
    lengths = torch.tensor([3, ROWS], device=DEVICE)
    gradient = func.grad(functools.partial(loss, attend), (0, 3))
    return func.vmap(gradient, (0, 0, None, None, 0))(Q, K, V[0], BIAS, lengths)


def hessian(attend):
    return func.hessian(lambda x: loss(attend, x[0] * Q, x[1] * K, V, BIAS))(torch.ones(2, device=DEVICE))


def mapped_backward(attend):
    out = attend(*(inputs := leaves()))[0]
    return func.vmap(lambda d_out: torch.autograd.grad(out, inputs[:2], d_out))(torch.stack([Q, K]))


@pytest.mark.parametrize(
    "program",
    [
        with_dual_tensors,
        meanflow,
        gradient_penalty,
        per_sample_gradients,
        *(pytest.param(x, marks=pytest.mark.slow) for x in (hessian, mapped_backward)),
    ],
)
def test_dense(program):
    assert_close(program(ours), program(plain))


def test_a_tangent_through_flash_attns_packed_function():
    offsets, (q, k, v) = torch.tensor([0, 4, ROWS], dtype=torch.int32, device=DEVICE), (Q[0], K[0], V[0])
    first = torch.arange(ROWS, device=DEVICE) < 4

    def packed(q):
        return torch_bridge.flash_attn_varlen_func(q, k, v, offsets, offsets, ROWS, ROWS)

    expected = func.jvp(lambda q: masked(q, k, v, first == first[:, None])[0], (q,), (v,))
    assert_close(func.jvp(packed, (q,), (v,)), expected)


@pytest.mark.slow
def test_second_derivatives_of_selection_on_a_latent():
    indices = (torch.arange(ROWS)[:, None] + torch.tensor([0, 3, 4])).to(DEVICE) % ROWS
    seen = (indices[..., None] == torch.arange(ROWS, device=DEVICE)).any(1)

    def selected(q, k):
        chosen = indices[:, None].expand(2, -1, 2, -1)
        return [torch_bridge.selection_attention(q, k, None, chosen, None, block_size=1, v_dim=4)]

    expected = gradient_penalty(lambda q, k: masked(q, k, k[..., :4], seen), (Q, K))
    assert_close(gradient_penalty(selected, (Q, K)), expected)


def test_an_operator_refuses_the_tangent_that_it_would_drop():
    with FlopCounterMode(display=False):
        with pytest.raises(NotImplementedError, match=r"forward-mode.*SDPBackend.MATH"):
            with_dual_tensors(ours)
        with pytest.raises(NotImplementedError, match=r"torch\.func transforms"):
            per_sample_gradients(ours)


def test_compiled_code_drops_no_tangent():
    with pytest.raises(NotImplementedError, match="forward-mode"):
        with_dual_tensors(torch.compile(ours, backend="eager"))
    torch.compiler.reset()


def test_a_checkpoint_without_tangents_may_leave_forward_mode():
    inputs = leaves()
    with forward_ad.dual_level():
        total = checkpoint(functools.partial(loss, ours), *inputs, use_reentrant=False)
    assert_close(torch.autograd.grad(total, inputs), torch.autograd.grad(loss(plain, *inputs), inputs))


def test_func_grad_with_a_generator_and_an_expanded_mask(monkeypatch):
    def total(q):
        generator, mask = torch.Generator().manual_seed(0), (BIAS[0, 0] > 0).expand(2, 2, ROWS, ROWS)
        return torch_bridge.flash_attn(q, K, V, mask=mask, dropout_rate=0.3, generator=generator).sum()

    shapes, run = [], transport.run_in_jax
    monkeypatch.setattr(
        transport, "run_in_jax", lambda f, xs: shapes.extend(x.shape for x in xs) or run(f, xs)
    )
    (q,) = leaves([Q])
    assert_close(func.grad(total)(Q), *torch.autograd.grad(total(q), q))
    assert (1, 1, 1, ROWS) in shapes


@pytest.mark.slow
def test_vmap_of_flash_attention_3_with_splits():
    attend = functools.partial(torch_bridge.fa3.flash_attn_func, num_splits=0)
    mapped = func.vmap(attend)(Q[:, None], K[:, None], V[:, None])[:, 0]
    assert_close(mapped, masked(Q, K, V, BIAS.isfinite())[0])
