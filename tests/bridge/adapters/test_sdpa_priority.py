"""Activating "pallas" is all that it takes for PyTorch to choose its flash backend over cuDNN."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

import torch_bridge
from tests.support.processes import ROOT
from torch_bridge._adapters.sdpa import priority

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
FLASH, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
ON_HOPPER = [int(x) for x in (CUDNN, FLASH, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH)]
ON_HOPPER.append(int(SDPBackend.OVERRIDEABLE))


def order():
    return torch._C._get_sdp_priority_order()


@pytest.fixture
def activate():
    before = order()
    torch_bridge.register_sdpa()
    yield lambda: attention.activate_flash_attention_impl("pallas")
    attention.restore_flash_attention_impl(_raise_warn=False)
    torch._C._set_sdp_priority_order(before)


@pytest.fixture
def start_cuda(monkeypatch):
    """Plays a PyTorch on Hopper that has not started CUDA, and will put cuDNN first in its first choice."""
    waiting = []
    monkeypatch.setattr(torch.cuda, "_lazy_call", waiting.append)

    def start():
        rank = functools.partial(torch._C._set_sdp_priority_order, ON_HOPPER)
        monkeypatch.setattr("torch_bridge._adapters.sdpa.priority._choose_as_for_cuda", rank)
        for call in waiting:
            call()

    return start


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of PyTorch")
def test_pytorchs_choice_for_cuda_can_be_had_without_starting_it():
    started, before = torch.cuda.is_initialized(), order()
    with sdpa_kernel(SDPBackend.MATH):
        priority._choose_as_for_cuda()
    assert torch.cuda.is_initialized() == started and sorted(order()) == sorted(before)


def test_flash_stays_first_when_pytorch_ranks_the_backends(activate, start_cuda):
    activate()
    start_cuda()
    assert order() == [int(FLASH), int(CUDNN), *ON_HOPPER[2:]]
    assert torch.backends.cuda.cudnn_sdp_enabled()
    attention.restore_flash_attention_impl()
    assert order() == ON_HOPPER


def test_restoring_before_cuda_starts_leaves_nothing_behind(activate, start_cuda):
    before = order(), torch.compiler.config.cache_key_tag
    activate()
    assert torch.compiler.config.cache_key_tag != before[1]
    attention.restore_flash_attention_impl()
    start_cuda()
    assert (order(), torch.compiler.config.cache_key_tag) == before


def test_one_thread_may_activate_and_another_restore(activate):
    tag = torch.compiler.config.cache_key_tag
    with ThreadPoolExecutor(1) as thread:
        thread.submit(activate).result()
    assert torch.compiler.config.cache_key_tag != tag
    attention.restore_flash_attention_impl()
    assert (torch.compiler.config.cache_key_tag, attention.current_flash_attention_impl()) == (tag, None)


def test_an_explicit_order_wins(activate, start_cuda):
    activate()
    with sdpa_kernel([CUDNN, FLASH], set_priority=True):
        start_cuda()
        assert order()[0] == int(CUDNN)
    assert order()[0] == int(FLASH)


@pytest.mark.skipif(not hasattr(varlen, "_select_backend"), reason="needs torch 2.15")
def test_varlen_attn_prefers_flash_too(activate, monkeypatch):
    monkeypatch.setattr(varlen, "_cudnn_rejection_reasons", lambda *_: [])

    def chosen():
        return SDPBackend(varlen._select_backend(*[torch.empty(0)] * 5, 200, [-1, -1]))

    assert chosen() == CUDNN
    activate()
    assert chosen() == FLASH
    for explicit in (sdpa_kernel(CUDNN), sdpa_kernel([CUDNN, FLASH], set_priority=True)):
        with explicit:
            assert chosen() == CUDNN
    attention.restore_flash_attention_impl()
    assert chosen() == CUDNN


FRESH_PROCESS = """
import sys, torch, torch_bridge
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel

def chosen(**options):
    q = torch.randn(2, 4, 72, 64, dtype=torch.bfloat16, device="cuda")
    return SDPBackend(torch._fused_sdp_choice(q, q, q, **options))

if sys.argv[1] == "late":
    chosen()
torch_bridge.register_sdpa()
attention.activate_flash_attention_impl("pallas")
if sys.argv[1] == "early":
    assert not torch.cuda.is_initialized()
    torch.cuda.init()
    assert not torch._C._cuda_hasPrimaryContext(0)

from torch_bridge._adapters import no_autograd
calls, forward = [], no_autograd.forward
no_autograd.forward = lambda *tensors, **options: calls.append(1) or forward(*tensors, **options)
layer = torch.nn.TransformerEncoderLayer(256, 4, dropout=0.0, device="cuda", dtype=torch.bfloat16)
layer(torch.randn(72, 2, 256, dtype=torch.bfloat16, device="cuda"))
assert calls == [1]
masked = {"attn_mask": torch.zeros(72, 72, dtype=torch.bfloat16, device="cuda")}
with_mask = chosen(**masked)
with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    assert chosen() == SDPBackend.CUDNN_ATTENTION
attention.restore_flash_attention_impl()
assert chosen() == SDPBackend.CUDNN_ATTENTION and chosen(**masked) == with_mask
"""


@pytest.mark.hopper
@pytest.mark.parametrize("when", ["early", "late"])
def test_hard_case_30_a_model_reaches_these_kernels(when):
    """PyTorch ranks its backends once in a process, so each order of events needs a new one."""
    subprocess.run([sys.executable, "-c", FRESH_PROCESS, when], cwd=ROOT, check=True)
