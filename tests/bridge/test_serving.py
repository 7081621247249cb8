"""The paged cache and merging through torch_bridge."""

import jax
import numpy as np
import pytest
import torch

import jaxflash
from tests.support.accuracy import assert_within_rule
from tests.support.tensors import (
    DEVICE,
    DIM,
    HEADS,
    KV_HEADS,
    assert_tensors_accurate,
    inputs,
    integers,
    one_worker,
    to_numpy,
)
from torch_bridge import append_kv, merge_attention, paged_attention, plan_paged
from torch_bridge._runtime.xla import dlpack

pytestmark = [one_worker, pytest.mark.usefixtures("transport")]
FP8 = torch.float8_e4m3fn
TABLE = [[4, 1, 6], [0, 5, 2]]


def nan_cache(dtype=torch.bfloat16):
    return torch.full((2, 7, 4, KV_HEADS, DIM), torch.nan, device=DEVICE).to(dtype)


def bits(x):
    return x.view(torch.uint8).cpu().numpy().copy() if torch.is_tensor(x) else np.asarray(x).view("uint8")


@pytest.fixture
def handed_over(monkeypatch):
    """The addresses of the tensors that JAX has been given."""
    addresses, from_dlpack = [], jax.dlpack.from_dlpack

    def record(tensor):
        addresses.append(tensor.data_ptr())
        return from_dlpack(tensor)

    monkeypatch.setattr(dlpack.jax.dlpack, "from_dlpack", record)
    return addresses


@pytest.mark.usefixtures("integers_on_the_device")
@pytest.mark.parametrize("dtype", [torch.bfloat16, FP8])
def test_append_then_attend_without_a_copy_of_the_cache(dtype, handed_over, transport):
    q, k, v, _ = inputs((14,))
    whole, fused = nan_cache(dtype), dtype == FP8
    cache = (whole, None) if fused else tuple(whole)
    places, offsets = (integers(TABLE), integers([9, 5])), integers([0, 9, 14])
    options = {"cu_seqlens_q": offsets}
    if dtype == FP8:
        options |= {"k_descale": 0.25, "v_descale": torch.full((KV_HEADS,), 0.5, device=DEVICE)}
    returned = append_kv(k, v, *cache, *places, **options)
    assert all(x is y for x, y in zip(returned, cache, strict=True))
    if dtype == FP8:
        k, v = ((x / descale).to(FP8).to(x.dtype) * descale for x, descale in ((k, 0.25), (v, 0.5)))

    plan = plan_paged(places[1], heads=HEADS, kv_heads=KV_HEADS, cu_seqlens_q=offsets, causal=True)
    out, lse = paged_attention(
        q.requires_grad_(), *cache, *places, **options, plan=plan, causal=True, return_lse=True
    )
    assert_tensors_accurate({"out": out, "lse": lse}, q, k, v, cu_seqlens_q=offsets.int(), causal=True)
    addresses = {x.data_ptr() for x in cache if x is not None}
    assert not handed_over if transport == "direct" else addresses <= set(handed_over)
    with pytest.raises(NotImplementedError, match=r"paged_attention .* no derivative"):
        out.sum().backward()


@pytest.mark.usefixtures("integers_on_the_device")
def test_hard_case_24_append_drops_what_jax_drops():
    q, k, v, _ = inputs((2, 2))
    angles = torch.arange(12.0, device=DEVICE)[:, None] / torch.arange(1, 9, device=DEVICE)
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "q": q.requires_grad_()}
    for table, lengths, writes in [
        (TABLE, [13, 2], 3),
        ([[2**32 + 1] * 3, [-1, 5, 7]], [2, 5], 1),
        (TABLE, [2**40, -3], 0),
    ]:
        cache = nan_cache()
        cache[:, 0, 0] = 1
        before = bits(cache)
        narrow = (jax.numpy.asarray(np.clip(x, -(2**31), 2**31 - 1)) for x in (table, lengths))
        expected, _, turned = jaxflash.append_kv(
            *map(to_numpy, (k, v, cache)), None, *narrow, **jax.tree.map(to_numpy, rotary)
        )
        expected = np.where(np.isnan(expected), before.view(expected.dtype), expected)
        with torch.inference_mode(writes == 1):
            *_, rotated = append_kv(k, v, cache, None, integers(table), integers(lengths), **rotary)
        np.testing.assert_array_equal(bits(cache), bits(expected))
        np.testing.assert_array_equal(to_numpy(rotated), turned)
        assert (bits(cache) != before).any((0, 3, 4)).sum() == writes
    with pytest.raises(NotImplementedError, match=r"append_kv .* no derivative"):
        rotated.sum().backward()


def test_a_latent_cache_by_slots_and_no_tokens_at_all():
    k, cache = inputs((3,))[1], torch.zeros(2, 4, KV_HEADS, DIM, dtype=torch.bfloat16, device=DEVICE)
    version = cache._version
    append_kv(k[:0], None, cache, None, slots=[])
    append_kv(k, None, cache, None, slots=[-1, 7, 2])
    expected = torch.zeros_like(cache)
    expected[1, 3], expected[0, 2] = k[1], k[2]
    assert torch.equal(cache, expected)
    assert cache._version > version


@pytest.mark.parametrize(
    "options", [{"window": (40, None), "kv_starts": [5, 0]}, {"num_splits": 3, "sm_margin": 2}]
)
def test_plans_are_those_of_jax(options):
    plan, expected = (
        f([70000, 9], heads=8, kv_heads=2, **options) for f in (plan_paged, jaxflash.plan_paged)
    )
    assert plan.splits.device.type == DEVICE
    assert plan.splits.tolist() == expected.splits.tolist()
    assert (plan.num_splits, plan.sm_margin) == (expected.num_splits, expected.sm_margin)


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        (lambda x: x.transpose(1, 2).contiguous().transpose(1, 2), "is not contiguous"),
        (lambda x: torch.stack([x, x], dim=1)[:, 0], "is not contiguous"),
        (lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape), "does not start on"),
    ],
)
def test_a_cache_that_would_need_a_copy_is_refused(view, reason, transport):
    if transport == "direct" and "contiguous" in reason:
        view = lambda x, view=view: view(x).mT.contiguous().mT  # noqa: E731
    (q, k, v, _), (k_pages, v_pages) = inputs((2, 1)), nan_cache()
    with pytest.raises(ValueError, match=f"v_pages {reason}.* copy the cache"):
        paged_attention(q, k_pages, view(v_pages), TABLE, [1, 1])
    with pytest.raises(ValueError, match=f"k_pages {reason}.* copy the cache"):
        append_kv(k, v, view(k_pages), v_pages, TABLE, [1, 1])


def test_bad_arguments_are_named():
    (q, k, v, _), cache = inputs((2, 1)), nan_cache()
    lse, on_host = torch.zeros(q.shape[:-1], device=DEVICE), torch.tensor([13, 1])
    from_jax = jaxflash.PagedPlan(jax.numpy.ones(2, int))
    for message, call in {
        "kv_lengths holds 13": lambda: append_kv(k, v, cache, None, TABLE, on_host),
        "page_table holds 9": lambda: paged_attention(q, cache, None, [9, 0], [1, 1]),
        "k_pages must be a torch.Tensor": lambda: paged_attention(q, to_numpy(cache), None, TABLE, [1, 1]),
        "plan.splits must be a torch": lambda: paged_attention(q, cache, None, TABLE, [1, 1], plan=from_jax),
        "kv_lengths holds -13": lambda: plan_paged(-on_host, heads=2, kv_heads=2),
        "must be a multiple": lambda: plan_paged(on_host, heads=3, kv_heads=2),
        "num_splits must lie": lambda: plan_paged(on_host, heads=2, kv_heads=2, num_splits=0),
        "must be a pair": lambda: merge_attention(q, lse),
        r"merge_attention\(\*parts\)": lambda: merge_attention([(q, lse), (q, lse)]),
        "without its last axis": lambda: merge_attention((q, lse.transpose(1, 2))),
        "on one device": lambda: merge_attention((q, lse.to("meta"))),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_merging_and_its_gradients_with_empty_parts():
    dtype, generator = torch.bfloat16, torch.Generator().manual_seed(0)
    outs, lses = (
        torch.randn(4, 4, 8, generator=generator).to(dtype),
        3 * torch.randn(4, 4, generator=generator),
    )
    outs[0, :2], lses[0, :2], outs[1:3, 0], lses[1:3, 0] = (torch.nan, -torch.inf) * 2
    cotangents = outs[3], lses[3]

    def by_jax(out_dtype, lse_dtype):
        parts = [(to_numpy(outs[i]).astype(out_dtype), to_numpy(lses[i]).astype(lse_dtype)) for i in range(3)]
        results, pullback = jax.vjp(jaxflash.merge_attention, *parts)
        gradients = pullback(
            tuple(to_numpy(x).astype(y.dtype) for x, y in zip(cotangents, results, strict=True))
        )
        return jax.device_get(jax.tree.leaves((results, gradients)))

    parts = [tuple(x[i].to(DEVICE).requires_grad_() for x in (outs, lses)) for i in range(3)]
    results = merge_attention(*parts)
    gradients = torch.autograd.grad(results, jax.tree.leaves(parts), [x.to(DEVICE) for x in cotangents])
    assert [x.dtype for x in results] == [dtype, torch.float32]
    with jax.enable_x64():
        exact = by_jax("float64", "float64")
    for actual, wide, plain in zip(
        (*results, *gradients), exact, by_jax(to_numpy(outs).dtype, "float32"), strict=True
    ):
        assert_within_rule(to_numpy(actual), wide, plain)
