"""Large scores, NaN in padding, keys with a common mean and huge strides, through torch_bridge."""

import functools

import jax
import pytest
import torch

from tests.support.accuracy import assert_strictly_accurate
from tests.support.tensors import (
    BATCH,
    DEVICE,
    DIM,
    KV_HEADS,
    ROWS,
    assert_same,
    differentiate,
    inputs,
    integers,
    normal,
    one_worker,
    to_numpy,
)
from torch_bridge import flash_attn, flex_attention, paged_attention
from torch_bridge._adapters import no_autograd
from torch_bridge._runtime.direct import host_code, layouts

pytestmark = one_worker
compiled = functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
eager_and_compiled = pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])


def assert_strict(results, *tensors, **options):
    results, tensors, options = jax.tree.map(to_numpy, (results, tensors, options))
    assert_strictly_accurate(results, *tensors, **options)


def left_padding(value):
    """As transformers makes it: the first rows of the second sequence have `value` on every key."""
    seen = torch.ones(BATCH, 1, ROWS, ROWS, dtype=torch.bool, device=DEVICE).tril()
    seen[1, ..., :9] = False
    return torch.where(seen, 0.0, value)


@eager_and_compiled
@pytest.mark.parametrize("value", [-1e9, pytest.param(torch.finfo(torch.float).min, marks=pytest.mark.slow)])
def test_hard_case_38_a_float_mask_with_left_padding(transport, wrap, value):
    tensors, options = inputs(), {"bias": left_padding(value), "learn": ("bias",)}
    assert_strict(differentiate(wrap(flash_attn), *tensors, **options), *tensors, **options)


@pytest.mark.gpu_too
def test_hard_case_38_in_flex_attention():
    tensors, bias = inputs(), left_padding(-1e9)

    def attend(q, k, v, return_lse):
        qkv = (x.transpose(1, 2) for x in (q, k, v))
        out, lse = flex_attention(
            *qkv, lambda s, b, h, i, j: s + bias[b, 0, i, j], enable_gqa=True, return_lse=True
        )
        return out.transpose(1, 2), lse.mT

    assert_strict(differentiate(attend, *tensors), *tensors, bias=bias)


def test_hard_case_39_one_key_gives_its_value(transport):
    x = torch.full((1, 1, 1, DIM), 30_000, dtype=torch.bfloat16, device=DEVICE)
    assert torch.equal(flash_attn(x, x, x), x)


@pytest.mark.parametrize("kind", ["segment_ids", "mask"])
@pytest.mark.slow
def test_hard_case_40_nan_in_padding(transport, kind):
    ids = integers([[0] * 20 + [1] * 13 + [-1] * 39, [-1] * 3 + [0] * 69])
    options = {
        kind: ids if kind == "segment_ids" else ids[:, None, None] >= 0,
        "sinks": normal(4),
        "learn": ("sinks",),
    }
    clean = inputs()
    dirty = [x.masked_fill(ids[..., None, None] < 0, torch.nan) for x in clean]
    if kind == "mask":
        dirty[0], dirty[3] = clean[0], clean[3]
    assert_same(differentiate(flash_attn, *dirty, **options), differentiate(flash_attn, *clean, **options))


@pytest.mark.usefixtures("integers_on_the_device")
def test_ids_too_large_for_an_int32_stay_apart(transport):
    ids = integers([[0] * 20 + [1] * 13 + [2] * 30 + [3] * 9] * BATCH)
    wide, narrow = integers([1, 2**31, 2**40 + 1, -(2**40)])[ids], integers([0, 1, 2, -1])[ids]
    assert_same(*(differentiate(flash_attn, *inputs(), segment_ids=x) for x in (wide, narrow)))


def with_means(q, k, v, d_out):
    return (
        q,
        k + 30 * normal(KV_HEADS, DIM, dtype=k.dtype),
        v + 4 * normal(1, KV_HEADS, DIM, dtype=v.dtype),
        d_out,
    )


@pytest.mark.parametrize("rows", [ROWS, pytest.param(2048, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_hard_case_49_keys_with_a_common_mean(transport, rows):
    tensors = with_means(*inputs((BATCH, rows)))
    assert_strict({"dq": differentiate(flash_attn, *tensors, causal=True)["dq"]}, *tensors, causal=True)


def test_a_backward_over_part_of_the_keys_takes_out_no_mean(transport):
    """Its rows of dS do not sum to 0. Context parallelism calls SDPA's operators this way."""
    q, k, v, d_out = with_means(*inputs())
    k[:, ROWS // 2 :, :, 0] += 50  # The halves have different centres.
    q[..., 0] = 0
    out, lse = no_autograd.forward(q, k, v)
    halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    dq = sum(no_autograd.backward(q, *half, out, lse, d_out)[0].float() for half in halves)
    expected = differentiate(flash_attn, *(x.float() for x in (q, k, v, d_out)))["dq"]
    assert (dq - expected)[..., 0].norm() < 0.2 * expected[..., 0].norm()


FAR = 2**30  # Elements.


def test_hard_case_54_no_stride_of_rows_passes_an_int32():
    def strided(shape, strides):
        return torch.empty_strided(shape, strides, dtype=torch.bfloat16, device="meta")

    q, cache = strided((3, 1, 2, 64), (FAR, 64, 64, 1)), strided((3, 1, 1, 64), (FAR, 64, 64, 1))
    assert host_code.Paged.takes(layouts.keys_of((q, cache, cache))) == (False, True)
    rows, (page, _) = layouts.layouts_of(layouts.keys_of([cache]))[0].pages()
    assert rows.strides[1] * page == FAR and rows.strides[1] * cache.itemsize < 2**31


@pytest.mark.hopper
@pytest.mark.parametrize("stride", [FAR, 2 * FAR, FAR + 8])
def test_hard_case_54_pages_and_tokens_far_apart(stride):
    memory = torch.empty(2 * stride + 1024, dtype=torch.bfloat16, device="cuda")
    near = [x[:, :, :1] for x in inputs((3, 1))[:3]]
    far = [memory[64 * i :].as_strided(x.shape, (stride, 64, 64, 1)).copy_(x) for i, x in enumerate(near)]
    table, lengths = integers([[2, 0, 1]] * 3), integers([3, 1, 2])
    assert torch.equal(paged_attention(*far, table, lengths), paged_attention(*near, table, lengths))
