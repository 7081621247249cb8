"""The Ampere kernels from `torch_bridge` down to the stand-in driver, for the compute capability in `CHIP`.

Each kernel is compiled for that chip, read as machine code, loaded and launched. Mosaic assembles for one
chip in a process, so `compiled/test_ampere_compiled.py` starts one for each.
"""

import functools
import os
import re
import types

import jax
import numpy as np
import pytest
import torch

import jaxflash
import torch_bridge
from jaxflash._aot import compiler
from tests.support import direct_interpreter, offline
from tests.support.on_stand_in_driver import STREAM, launches
from torch_bridge._runtime.arguments import FP8
from torch_bridge._runtime.direct import kernel_cache
from torch_bridge._runtime.driver import Gpu

CHIP = os.environ["CHIP"]
SHARED_BYTES = {"8.0": 166912, "8.6": 101376, "8.9": 101376, "9.0": 232448, "10.0": 232448, "12.0": 101376}
NEWER = r"wgmma|tcgen05|cp\.async\.bulk|mbarrier\.(?!init\b)|stmatrix|e4m3|red\.global\.add\.v"


class Job(direct_interpreter.Job):
    """Compiles in this process, where `clean_kernels` sees it."""

    def wait(self):
        self.binary = compiler.build(self.kernel)
        return self.binary


@pytest.fixture(scope="module", autouse=True)
def gpu():
    major, minor = map(int, CHIP.split("."))
    chip = types.SimpleNamespace(multi_processor_count=84, name="GPU", major=major, minor=minor)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_properties", lambda device: chip)
        patch.setattr(kernel_cache, "Job", Job)
        direct_interpreter.launch_on_cpu_tensors(patch, Gpu.open(torch.device("cuda", 0)), STREAM)
        yield


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def train(attend, *arguments, rows=(1, 512), dim=128, dtype=torch.bfloat16, **options):
    q, k, v = (empty(*rows, heads, dim, dtype=dtype).requires_grad_() for heads in (4, 2, 2))
    attend(q, k, v, *arguments, **options, backend="ampere").backward(torch.empty_like(q))


def decode(queries, heads, dim, dtype, **options):
    cache = empty(64, 16, 1, dim, dtype=dtype)
    places = cache, None if "v_dim" in options else cache, integers(2, 128), integers(2)
    torch_bridge.paged_attention(empty(2, queries, heads, dim), *places, **options, backend="ampere")


def serve_from_fp8():
    cache, new = empty(64, 16, 1, 128, dtype=FP8), empty(2, 1, 1, 128)
    torch_bridge.append_kv(
        new, new, cache, cache.clone(), integers(2, 128), integers(2), k_descale=1.0, v_descale=1.0
    )
    plan = torch_bridge.plan_paged(integers(2), heads=4, kv_heads=1)
    decode(1, 4, 128, FP8, k_descale=1.0, v_descale=1.0, plan=plan)


def dense(**options):
    train(torch_bridge.flash_attn, **options)


CALLS = {  # Every chip takes those that are `usual`.
    "usual-training": lambda: dense(causal=True),
    "usual-float32": lambda: dense(dim=64, dtype=torch.float32),
    "usual-decode": serve_from_fp8,
    "usual-selection": lambda: train(torch_bridge.selection_attention, integers(1, 512, 2, 4), None, dim=64),
    "usual-bias": lambda: dense(
        dim=64, bias=empty(512, 512).requires_grad_(), mask=empty(512, 512, dtype=torch.bool)
    ),
    "packed-64": lambda: train(torch_bridge.varlen_attention, integers(3), rows=(512,), dim=64, causal=True),
    "options": lambda: dense(softcap=30.0, dropout_rate=0.1, alibi_slopes=torch.ones(4), window=(9, 0)),
    "256": lambda: dense(dim=256, dtype=torch.float16),
    "512": lambda: dense(dim=512),
    "float32-128": lambda: dense(dtype=torch.float32, causal=True),
    "prefill": lambda: decode(300, 4, 128, torch.bfloat16),
    "latent": lambda: decode(1, 128, 576, torch.bfloat16, v_dim=512),
}


@pytest.mark.parametrize("call", CALLS)
def test_it_compiles_cleanly_and_launches(call, clean_kernels, monkeypatch, capfd):
    printed = []
    read = compiler.host_function.read
    monkeypatch.setattr(
        compiler.host_function, "read", lambda text, cubin: printed.append(text) or read(text, cubin)
    )
    CALLS[call]()
    print(*printed)  # The compiler has taken the output for itself.
    kernels, launched = clean_kernels(), launches()
    assert any("mma.sync" in x.ptx for x in kernels) and len(launched) >= 2
    assert all(re.search(rf"\.target sm_{CHIP.replace('.', '')}[af]?\b", x.ptx) for x in kernels)
    assert not [
        (x.name, found[0]) for x in kernels if "_mma_" in x.name and (found := re.search(NEWER, x.ptx))
    ]
    assert all(x.ctas > 0 and x.smem <= SHARED_BYTES[CHIP] for x in launched)


@pytest.mark.parametrize(
    ("dim", "dtype", "options"),
    [
        pytest.param(128, "bfloat16", {}, id="usual"),
        (64, "bfloat16", {}),
        (128, "bfloat16", {"softcap": 30.0}),
        (256, "float16", {}),
        (64, "float32", {"bias": np.float32([[0]]), "mask": np.array([[True]])}),
        (128, "float32", {}),
    ],
)
def test_the_tangent_compiles_cleanly(dim, dtype, options, clean_kernels):
    """XLA alone launches it."""
    attend = functools.partial(jaxflash.attention, causal=True, backend="ampere", **options)
    qkv = (jax.ShapeDtypeStruct((1, 512, 2, dim), dtype),) * 3
    offline.compile_for(compiler.absent_device(CHIP), lambda x, dx: jax.jvp(attend, x, dx), qkv, qkv)
    (kernel,) = (x for x in clean_kernels() if "tangent" in x.name)
    assert "mma.sync" in kernel.ptx and not re.search(NEWER, kernel.ptx)


@pytest.mark.skipif(SHARED_BYTES[CHIP] > 101376, reason="this chip has room for that backward")
def test_a_forward_runs_even_if_its_backward_would_not_fit():
    q = empty(1, 512, 4, 512, dtype=torch.float32).requires_grad_()
    out = torch_bridge.flash_attn(q, q, q)
    assert launches()
    with pytest.raises(ValueError, match="99 KB of shared memory"):
        out.backward(torch.empty_like(out))
