"""The cases of test_hard_cases_serving.py on tensors, and those of flash-attn's functions."""

import functools

import numpy as np
import pytest
import torch

import jaxflash
import torch_bridge
from tests.support.tensors import DEVICE, DIM, integers, normal, one_worker
from torch_bridge import append_kv, flash_attn_func, flash_attn_with_kvcache, ops, paged_attention

pytestmark = one_worker
FP8 = torch.float8_e4m3fn
ONES = {"k_descale": 1.0, "v_descale": 1.0}


def tokens(*shape, dtype=torch.bfloat16):
    return normal(*shape, 1, DIM).to(dtype)


def caches(dtype=torch.bfloat16, shape=(1, 260)):
    return [torch.zeros(*shape, 1, DIM, device=DEVICE).to(dtype) for _ in "kv"]


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.usefixtures("transport")
def test_hard_case_47_an_fp8_cache_needs_descales():
    x, cache, places = tokens(1, 1), caches(FP8), (None, integers([1]))
    for call in (
        functools.partial(append_kv, x, x, *cache, *places),
        functools.partial(paged_attention, x, *cache, *places),
        functools.partial(flash_attn_with_kvcache, x, *cache, x, x, cache_seqlens=0),
        functools.partial(flash_attn_with_kvcache, x, *cache, x.to(FP8), x.to(FP8), cache_seqlens=0),
    ):
        with pytest.raises(ValueError, match=r"no k_descale or v_descale\. Pass .* or 1\.0"):
            call()
    assert not cache[0].float().any()
    out = flash_attn_with_kvcache(x, *cache, x, x, cache_seqlens=0, **ONES)
    assert torch.equal(out, x.to(FP8).to(x.dtype))


@pytest.mark.usefixtures("transport")
@pytest.mark.filterwarnings("error::UserWarning")
def test_hard_case_47_flash_attns_functions_keep_their_default_of_one():
    x, offsets = tokens(1, 1, dtype=FP8), integers([0, 1])
    results = (
        flash_attn_func(x, x, x),
        compiled(flash_attn_func)(x, x, x),
        torch_bridge.flash_attn_qkvpacked_func(x[:, :, None].expand(1, 1, 3, 1, DIM)),
        torch_bridge.flash_attn_varlen_func(x[0], x[0], x[0], offsets, offsets, 1, 1)[None],
        flash_attn_with_kvcache(x, *caches(FP8), x, x, cache_seqlens=0),
        flash_attn_func(x, x, x, v_descale=0.5) * 2,
    )
    assert all(torch.equal(out, x.bfloat16()) for out in results)


def test_hard_case_47_the_ops_refuse_fp8_as_flash_attns_do():
    x, offsets = tokens(1, 1, dtype=FP8), integers([0, 1])
    for call in (
        lambda: ops.mha_fwd(x, x, x),
        lambda: ops.mha_varlen_fwd(x[0], x[0], x[0], None, offsets, offsets),
        lambda: ops.mha_fwd_kvcache(x.bfloat16(), x, x),
    ):
        with pytest.raises(TypeError, match="no descales, and takes no fp8"):
            call()


@pytest.mark.usefixtures("transport")
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("length", [-1, torch.tensor([-1]), torch.tensor([-1], dtype=torch.int8)])
def test_hard_case_50_a_negative_length_raises(length, wrap):
    x, cache = tokens(1, 2), caches()
    with pytest.raises(ValueError, match="holds -1"):
        wrap(flash_attn_with_kvcache)(x, *cache, x, x, cache_seqlens=length)
    assert not cache[0].any()


@pytest.mark.usefixtures("transport", "integers_on_the_device")
def test_hard_case_50_debug_checks_see_a_negative_length_on_the_device():
    x = tokens(1, 1)
    with jaxflash.debug_checks(), pytest.raises(ValueError, match=r"cache_seqlens .* holds -1"):
        flash_attn_with_kvcache(x, *caches(), x, x, cache_seqlens=integers([-1]))


@pytest.mark.usefixtures("transport")
@pytest.mark.parametrize(
    "narrow",
    [lambda: integers([255], torch.uint8), lambda: integers([127], torch.int8), lambda: np.uint8(255)],
    ids=["uint8", "int8", "numpy"],
)
def test_hard_case_50_a_narrow_length_does_not_wrap(narrow):
    x, cache, length = tokens(1, 1), caches(), int(narrow())
    out = flash_attn_with_kvcache(x, *cache, x, x, cache_seqlens=narrow())
    assert torch.equal(cache[0][:, length], x[:, 0])
    assert out.any() and torch.equal(out, flash_attn_with_kvcache(x, *cache, cache_seqlens=length + 1))


def test_hard_case_50_in_the_other_sums_of_lengths():
    plan = functools.partial(torch_bridge.get_scheduler_metadata, 1, 1, 260, 1, 1, DIM, max_seqlen_k_new=1)
    with pytest.raises(ValueError, match="cache_seqlens holds -1"):
        plan(cache_seqlens=-1)
    assert torch.equal(plan(cache_seqlens=torch.tensor([127], dtype=torch.int8)).splits, plan(127).splits)
    falling, table = torch.tensor([1, 0], dtype=torch.uint8), torch.tensor([[0]])
    with pytest.raises(ValueError, match="holds -1"):
        torch_bridge.flash_attn_varlen_func(
            tokens(1), *caches(), falling.flip(0), falling, 1, 1, block_table=table
        )
    with pytest.raises(TypeError, match="cache_seqlens must hold integers"):
        flash_attn_with_kvcache(tokens(1, 1), *caches(), *[tokens(1, 1)] * 2, cache_seqlens=table[0] == 0)


@pytest.mark.usefixtures("transport")
def test_hard_case_51_values_that_the_host_knows():
    x, cache, table = tokens(2, 3), caches(shape=(4, 8)), torch.tensor([[0], [4]])
    with pytest.raises(ValueError, match="kv_lengths holds 1 for a sequence with 3 new tokens"):
        append_kv(x, x, *cache, None, torch.tensor([3, 1]))
    with pytest.raises(ValueError, match="cache_batch_idx sends two new tokens"):
        flash_attn_with_kvcache(x, *cache, x, x, cache_seqlens=0, cache_batch_idx=torch.tensor([1, 1]))
    offsets = torch.tensor([0, 3, 6])
    with pytest.raises(ValueError, match="block_table holds 4"):
        torch_bridge.flash_attn_varlen_func(
            x.flatten(0, 1), *cache, offsets, offsets, 3, 3, dropout_p=0.5, block_table=table
        )
    angles, new = torch.ones(2, 2, 8, device=DEVICE), (x[:, :1], x[:, :1])
    with pytest.raises(ValueError, match="A query has position 2"):
        flash_attn_with_kvcache(x, *cache, *new, *angles, cache_seqlens=0, causal=True)


@pytest.mark.usefixtures("transport", "integers_on_the_device")
def test_hard_case_51_a_bad_page_beside_lengths_on_the_device():
    x, places = tokens(1, 1), (*caches(), [[1]], integers([1]))
    for call in functools.partial(paged_attention, x), functools.partial(append_kv, x, x):
        with pytest.raises(ValueError, match="page_table holds 1"):
            call(*places)


@pytest.mark.usefixtures("transport")
@pytest.mark.parametrize("dtype", [FP8, torch.float16])
def test_hard_case_52_only_finite_values_saturate(dtype):
    x, cache, largest = tokens(1, 1), caches(dtype), torch.finfo(dtype).max
    x[..., :5] = torch.tensor([torch.inf, -torch.inf, torch.nan, 3e38, -3e38])
    append_kv(x, x, *cache, None, integers([1]), k_descale=0.25, v_descale=1.0)
    infinity = np.nan if dtype == FP8 else np.inf
    for written in cache:
        expected = [infinity, -infinity, np.nan, largest, -largest]
        np.testing.assert_array_equal(written[0, 0, 0, :5].float().cpu(), expected)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_hard_case_52_flash_attns_empty_row_has_no_weight(wrap):
    out, lse = normal(3, 4), torch.tensor([0.5, torch.inf, -torch.inf], device=DEVICE)
    nothing = [torch.full_like(x, y).requires_grad_() for x, y in ((out, torch.nan), (lse, torch.inf))]
    merged = wrap(torch_bridge.merge_attention)((out, lse), tuple(nothing))
    assert torch.equal(merged[0][0], out[0]) and not merged[0][1:].any()
    assert merged[1].tolist() == [0.5, -torch.inf, -torch.inf]
    assert not any(x.any() for x in torch.autograd.grad(merged[0].sum() + merged[1][0], nothing))
