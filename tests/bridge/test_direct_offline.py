"""What can be known of direct launch without a GPU: which kernels a call takes, and that they compile."""

import dataclasses
import functools
import random

import jax
import pytest
import torch

from jaxflash._api.append_kv import append_call
from jaxflash._api.paged import paged_call
from jaxflash._core.spec import DESCALES
from tests.support.direct_offline import absent_gpu, compile_for_h100, general, kernels_of, step
from torch_bridge._runtime.arguments import FP8
from torch_bridge._runtime.checked_calls import check_attention, check_call
from torch_bridge._runtime.direct import host_code, layouts, operands, steps
from torch_bridge._runtime.direct.appending import AppendingPaged


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def integers(*shape):
    return empty(*shape, dtype=torch.int32)


def checked(check, **arguments):
    call, tensors = check_call(check, lambda _: torch.device("meta"), arguments)
    return call.call(tensors)


def training(q_rows, kv_rows, dim=128, group=4, learned=(), kv_heads=2, **options):
    q, k = empty(*q_rows, kv_heads * group, dim), empty(*kv_rows, kv_heads, dim)
    call, tensors = check_attention({"q": q, "k": k, "v": k, "causal": True, **options})
    spec, *_, extras = call.call(tensors)
    spec = dataclasses.replace(spec, learned=frozenset(learned))
    given = *map(operands.plain, (q, k, k)), *operands.arranged(spec, q, extras)
    saved = given[0], empty(*given[0].shape[:-1], dtype=torch.float32), given[0], None
    saved += (saved[1] if spec.gives_lse_error(extras) else None,)
    return [step(host_code.Forward, spec, *given), step(host_code.Backward, spec, *given, *saved)]


def serving(batch, queries, keys, page_size=None, together=False):
    width, size = -(-keys // (page_size or keys)), page_size or keys
    q, k, cache = (
        empty(batch, queries, 8, 64),
        empty(batch, queries, 2, 64),
        empty(2, batch * width, size, 2, 64),
    )
    places = {"k_pages": cache, "v_pages": None, "kv_lengths": integers(batch)}
    places["page_table"] = integers(batch, width) if page_size else None
    spec, *tensors, extras = checked(paged_call, q=q, **places)
    rotary = {"rotary_cos": empty(keys, 32), "rotary_sin": empty(keys, 32), "rotary_first_column": 0}
    absent = dict.fromkeys(("cu_seqlens_q", "kv_starts", "slots", "positions", "k_descale", "v_descale"))
    layout, *caches, tokens = checked(
        append_call, k=k, v=k, q=q, rotary_interleaved=False, **rotary | places | absent
    )
    reading, writing = (*tensors, *extras), (*caches, *tokens[:-1], *tokens.places)
    if together:
        return [step(AppendingPaged, (spec, layout.rotary), *reading, *writing)]
    return [step(host_code.Paged, spec, *reading), step(host_code.Append, layout.rotary, *writing)]


def in_fp8(batch, queries, keys, layout):
    rows = [(batch * n,) if layout == "packed" else (batch, n) for n in (queries, keys)]
    q, k = (empty(*x, heads, 128, dtype=FP8) for x, heads in zip(rows, (8, 2), strict=True))
    options = {"causal": True} | dict.fromkeys(DESCALES, empty(batch, 2, dtype=torch.float32))
    if layout == "cache":
        places = {"k_pages": k, "v_pages": k, "page_table": None, "kv_lengths": integers(batch)}
        spec, *tensors, extras = checked(paged_call, q=q, **places, **options)
        return [step(host_code.Paged, spec, *tensors, *extras)]
    if layout == "packed":
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), integers(batch + 1))
    call, tensors = check_attention({"q": q, "k": k, "v": k, **options})
    spec, *tensors, extras = call.call(tensors)
    return [step(host_code.Forward, spec, *tensors, *extras)]


CALLS = {
    "dense": lambda b, q, k: training((b, q), (b, k)),
    "dense, dim 64, no groups": lambda b, q, k: training(
        (b, q), (b, k), 64, 1, kv_lengths=integers(b), q_offset=k - q
    ),
    "dense, dim 96, groups of 12": lambda b, q, k: training((b, q), (b, k), 96, 12),
    "dense, 32 heads": lambda b, q, k: training((b, q), (b, k), kv_heads=8),
    "dense, not causal": lambda b, q, k: training((b, q), (b, k), 64, 1, kv_heads=8, causal=False),
    "segments": lambda b, q, k: training((b, q), (b, k), segment_ids=(integers(b, q), integers(b, k))),
    "packed": lambda b, q, k: training(
        (b * q,), (b * k,), cu_seqlens_q=integers(b + 1), cu_seqlens_k=integers(b + 1)
    ),
    "tables": lambda b, q, k: training(
        (b, q + 1),
        (b, k + 1),
        64,
        1,
        ["bias"],
        bias=empty(2, q + 1, k + 1),
        mask=empty(b, 1, q + 1, k + 1, dtype=torch.bool),
    ),
    "two batch axes": lambda b, q, k: training(
        (2, b + 1, q + 1),
        (2, b + 1, k + 1),
        64,
        1,
        ["bias"],
        bias=empty(2, 1, 2, q + 1, k + 1),
        mask=empty(b + 1, 1, q + 1, k + 1, dtype=torch.bool),
    ),
    "a learned bias": lambda b, q, k: training(
        (b, q + 1), (b, k + 1), 64, 1, ["bias"], bias=empty(2, q + 1, k + 1)
    ),
    "numbers": lambda b, q, k: training(
        (b, q), (b, k), window=(k, 0), scale=1 / k, dropout_rate=1 / (q + 1), dropout_key=integers(2)
    ),
    "paged": lambda b, q, k: serving(b, q, k, page_size=16),
    "paged, with the write": functools.partial(serving, page_size=16, together=True),
    "contiguous cache": serving,
    **{f"fp8, {x}": functools.partial(in_fp8, layout=x) for x in ("dense", "packed", "cache")},
}


CHIPS = pytest.mark.parametrize(
    "gpu", [absent_gpu("9.0"), absent_gpu("8.6")], ids=lambda gpu: gpu.target.capability
)


@CHIPS
@pytest.mark.parametrize("call", CALLS)
def test_the_first_call_compiles_the_kernels_of_all_sizes(call, gpu):
    draw, ahead = random.Random(0), set()
    for first in CALLS[call](1, 1, 1):
        ahead.update(steps.all_kernels(first, gpu), kernels_of(first, gpu))
    assert len(ahead) <= 32
    drawn = [[round(most ** draw.random()) for most in (300, 100_000)] for _ in range(100)]
    for batch, keys in [*drawn, *((1, n) for n in range(256, 8192, 256) for _ in range(2))]:
        more = [4096] * (call.startswith("dense") and keys < 4096)
        sizes = batch, draw.choice([keys, round(keys ** draw.random()), *more]), keys
        assert {x for each in CALLS[call](*sizes) for x in kernels_of(each, gpu)} <= ahead, sizes


@CHIPS
@pytest.mark.parametrize("call", [x for x in CALLS if "paged" not in x and "cache" not in x])
def test_the_general_kernels_are_the_same_for_all_sizes(call, gpu):
    sizes = (1, 1, 1), (1, 1, 9000), (2, 300, 300), (300, 70, 70), (1, 100_000, 100_000)
    assert (
        len({tuple(x for each in CALLS[call](*n) for x in kernels_of(general(each), gpu)) for n in sizes})
        == 1
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs these kernels instead")
@pytest.mark.parametrize(
    ("call", "sizes"),
    [
        pytest.param("packed", (16, 4096, 4096), marks=pytest.mark.slow),
        pytest.param("contiguous cache", (4, 1, 4096), marks=pytest.mark.slow),
        pytest.param("paged, with the write", (4, 1, 4096), marks=pytest.mark.slow),
        pytest.param("dense", (2, 512, 512), marks=pytest.mark.slow),
        pytest.param("dense, not causal", (5, 2000, 2000), marks=pytest.mark.slow),
        pytest.param("a learned bias", (2, 511, 511), marks=pytest.mark.slow),
        pytest.param("segments", (2, 500, 500), marks=pytest.mark.slow),
        pytest.param("tables", (2, 500, 500), marks=pytest.mark.slow),
        pytest.param("fp8, dense", (2, 4096, 4096), marks=pytest.mark.slow),
        pytest.param("fp8, packed", (16, 4096, 4096), marks=pytest.mark.slow),
        pytest.param("fp8, cache", (4, 1, 4096), marks=pytest.mark.slow),
    ],
)
def test_kernels_compile_cleanly(call, sizes, clean_kernels):
    for kernel in dict.fromkeys(x for each in CALLS[call](*sizes) for x in kernels_of(each)):
        compile_for_h100(kernel)
    assert any(("QGMMA" if "fp8" in call else "HGMMA") in x.sass for x in clean_kernels())


def test_the_trial_kernel_lowers_and_can_be_edited():
    (kernel,) = kernels_of(step(host_code.Trial, None, empty(3, 1, 32, dtype=torch.float32)))
    assert b"jaxflash_trial" in kernel.lower()


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (lambda x: x.transpose(1, 2), None),
        (lambda x: x[:, :, 1:3], None),
        (lambda x: x[:1, :1].as_strided((1, 1, 4, 64), (3, 5, 64, 1)), None),
        (lambda x: x[..., 1:9], "16-byte boundary"),
        (lambda x: x[..., ::2], "last axis"),
        (lambda x: x[:1].expand(x.shape), "positive multiples"),
        (lambda x: x.view(-1)[:240].view(2, 3, 2, 20)[..., :16], "positive multiples"),
        (torch._neg_view, "negated"),
    ],
)
def test_which_tensors_are_read_where_they_lie(view, reason):
    found = layouts.obstacle(view(torch.zeros(2, 3, 4, 64, dtype=torch.bfloat16)))
    assert found is None if reason is None else reason in found
