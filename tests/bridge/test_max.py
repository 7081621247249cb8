"""`return_max` from PyTorch, and FlexAttention's `max_scores`."""

import functools

import pytest
import torch
from torch.nn.attention.flex_attention import AuxRequest

from tests.bridge.test_compile import BACKEND
from tests.support.tensors import DEVICE, assert_same, inputs, one_worker
from torch_bridge import flash_attn, flex_attention, varlen_attention

pytestmark = [one_worker, pytest.mark.gpu_too]
ROWS = 40
BIAS = torch.randn(ROWS, ROWS, generator=torch.Generator().manual_seed(0))


def causal_maxima(q, k, bias=0):
    k = k.repeat_interleave(q.shape[-2] // k.shape[-2], -2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) * q.shape[-1] ** -0.5 + bias
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf).amax(-1).mT


def gradients(out, leaves, d_out):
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
def test_the_maxima_come_last_and_change_no_gradient(attend, biased, compiled, transport):
    *leaves, d_out = inputs((2, ROWS))
    leaves, bias = [x.requires_grad_() for x in leaves], BIAS.to(DEVICE) if biased else None
    run = torch.compile(attend, fullgraph=True, backend=BACKEND) if compiled else attend
    out, lse, row_max = run(*leaves, bias=bias, return_max=True)
    plain_out, plain_lse = attend(*leaves, bias=bias)
    assert not row_max.requires_grad
    torch.testing.assert_close(
        row_max, causal_maxima(*leaves[:2], bias if biased else 0), rtol=1e-4, atol=1e-4
    )
    torch.testing.assert_close(lse, plain_lse)
    assert_same(gradients(out, leaves, d_out), gradients(plain_out, leaves, d_out))


def test_packed_sequences_and_a_spare_token(transport):
    q, k, v, _ = (x[0] for x in inputs((1, ROWS + 1)))
    _, row_max = varlen_attention(q, k, v, [0, ROWS], causal=True, return_max=True)
    torch.testing.assert_close(
        row_max[:-1], causal_maxima(q[None, :-1], k[None, :-1])[0], rtol=1e-4, atol=1e-4
    )
    assert (row_max[-1] == -torch.inf).all()


def test_under_forward_mode_and_vmap():
    q, k, v, d_out = inputs((2, ROWS))
    attend = functools.partial(flash_attn, causal=True, return_max=True)
    (_, row_max), (_, change) = torch.func.jvp(lambda q: attend(q, k, v), (q,), (d_out,))
    for x in (row_max, torch.func.vmap(attend)(q, k, v)[1]):
        torch.testing.assert_close(x, causal_maxima(q, k), rtol=1e-4, atol=1e-4)
    assert not change.any()


def test_without_keys_and_on_meta_tensors(transport):
    q, k, v, _ = inputs((2, ROWS))
    assert (flash_attn(q, k[:, :0], v[:, :0], return_max=True)[1] == -torch.inf).all()
    assert flash_attn(*(x.to("meta") for x in (q, k, v)), return_max=True)[1].shape == q.shape[:-1]
