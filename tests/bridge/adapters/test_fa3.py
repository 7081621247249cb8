"""FlashAttention-3's functions, against what it computes, in plain PyTorch and one sequence at a time."""

import functools
import inspect
import itertools
import math
import random

import numpy as np
import pytest
import torch

import torch_bridge
from tests.bridge.adapters.test_fa2_kvcache import HELD, ROOM, TABLE, problem, rotary, turn
from tests.bridge.adapters.test_fa2_oracle import assert_follows, int32, randn
from tests.support.tensors import DEVICE, assert_same, one_worker
from torch_bridge import fa3
from torch_bridge._adapters.fa3 import attention, cache, pieces

pytestmark = one_worker

DESCALES = "q_descale=None k_descale=None v_descale=None"
MASKING = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
OPTIONS = (
    f"softmax_scale=None causal=False qv=None {DESCALES} {MASKING} num_splits=1 pack_gqa=None "
    "deterministic=False sm_margin=0 return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_func": f"q k v {OPTIONS}",
    "flash_attn_qkvpacked_func": f"qkv softmax_scale=None causal=False {DESCALES} {MASKING} "
    "deterministic=False num_heads_q=None sm_margin=0 return_attn_probs=False",
    "flash_attn_varlen_func": "q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k seqused_q=None "
    f"seqused_k=None {OPTIONS}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None qv=None rotary_cos=None rotary_sin=None "
    "cache_seqlens=None cache_batch_idx=None cache_leftpad=None page_table=None cu_seqlens_q=None "
    f"cu_seqlens_k_new=None max_seqlen_q=None rotary_seqlens=None {DESCALES} softmax_scale=None causal=False "
    f"{MASKING} rotary_interleaved=True scheduler_metadata=None num_splits=0 pack_gqa=None sm_margin=0 "
    "return_softmax_lse=False",
    "flash_attn_combine": "out_partial lse_partial out=None out_dtype=None",
    "_flash_attn_forward": "q k v k_new=None v_new=None qv=None out_=None cu_seqlens_q=None "
    "cu_seqlens_k=None cu_seqlens_k_new=None seqused_q=None seqused_k=None max_seqlen_q=None "
    "max_seqlen_k=None page_table=None kv_batch_idx=None leftpad_k=None rotary_cos=None rotary_sin=None "
    f"seqlens_rotary=None {DESCALES} softmax_scale=None causal=False window_size_left=-1 "
    "window_size_right=-1 attention_chunk=0 softcap=0.0 rotary_interleaved=True scheduler_metadata=None "
    "num_splits=1 pack_gqa=None sm_margin=0",
    "_flash_attn_backward": "dout q k v out softmax_lse cu_seqlens_q=None cu_seqlens_k=None sequed_q=None "
    "sequed_k=None max_seqlen_q=None max_seqlen_k=None dq=None dk=None dv=None softmax_scale=None "
    "is_causal=False window_size_left=-1 window_size_right=-1 softcap=0.0 deterministic=False sm_margin=0",
}
# Tests share these, and their shapes, since each new combination is compiled.
SCORES = {"softmax_scale": 0.2, "causal": True, "window_size": (6, -1), "softcap": 3.0}
OFFSETS = {"cu_seqlens_q": int32([0, 7, 7, 24]), "cu_seqlens_k": int32([0, 4, 10, 30])}
USED = {"seqused_q": int32([6, 0, 11]), "seqused_k": int32([4, 3, 19])}


def test_signatures_are_those_of_flash_attention_3():
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(getattr(fa3, name)).parameters.values()
        assert all(x.kind is x.POSITIONAL_OR_KEYWORD for x in parameters)
        assert [str(x.replace(annotation=x.empty)).replace(" ", "") for x in parameters] == expected.split()
    assert fa3.get_scheduler_metadata is torch_bridge.get_scheduler_metadata


def visible(queries, keys, causal=False, window_size=(-1, -1), attention_chunk=0):
    i, j = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
    left, right = window_size[0], 0 if causal else window_size[1]
    seen = ((j >= i - left) | (left < 0)) & ((j <= i + right) | (right < 0))
    return seen & (i // attention_chunk == j // attention_chunk) if attention_chunk else seen


def attend(q, k, v, softmax_scale=None, softcap=0.0, **masking):
    """One sequence's `out` and `lse`, with the heads second. The columns of q beyond those of k are `qv`."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q[..., : k.shape[-1]], k)
    if q.shape[-1] > k.shape[-1]:
        scores = scores + torch.einsum("qhd,khd->hqk", q[..., k.shape[-1] :], v)
    scores = scores * (softmax_scale or q.shape[-1] ** -0.5)
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    seen = visible(len(q), len(k), **masking)
    weights = scores.masked_fill(~seen & seen.any(-1, True), -math.inf).softmax(-1) * seen
    return torch.einsum("hqk,khd->qhd", weights, v), scores.masked_fill(~seen, -math.inf).logsumexp(-1).T


def token_indices(x, offsets=None, used=None):
    """For each sequence, where the tokens that it uses lie in `x.flatten(0, -3)`."""
    offsets = range(0, x.shape[:2].numel() + 1, x.shape[1]) if offsets is None else offsets.tolist()
    owned = [torch.arange(first, end) for first, end in itertools.pairwise(offsets)]
    return owned if used is None else [rows[:n] for rows, n in zip(owned, used.tolist(), strict=True)]


def gathered(q, k, v, queries, keys, **options):
    """`out` and `lse` in FlashAttention-3's layouts, given each sequence's `token_indices`."""
    rows, (q, k, v) = q.shape[:-2], (x.flatten(0, -3) for x in (q, k, v))
    out, lse = q.new_zeros(*q.shape[:-1], v.shape[-1]), q.new_full(q.shape[:-1], -math.inf)
    for i, j in zip(queries, keys, strict=True):
        out[i], lse[i] = attend(q[i], k[j], v[j], **options)
    return {"out": out.unflatten(0, rows), "lse": lse.unflatten(0, rows).mT}


def oracle(q, k, v, cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None, **options):
    queries, keys = token_indices(q, cu_seqlens_q, seqused_q), token_indices(k, cu_seqlens_k, seqused_k)
    return gathered(q, k, v, queries, keys, **options)


def inputs(q_rows=(3, 8), kv_rows=(3, 10), dim=64):
    """q, k, v and a gradient for the output."""
    k, v = randn(2, *kv_rows, 2, 64)
    return randn(*q_rows, 4, dim), k, v, randn(*q_rows, 4, 64, seed=1)


def with_qv(function):
    """The function, taking q as `attend` does."""

    def call(q, k, *rest, **options):
        qv = q[..., k.shape[-1] :] if q.shape[-1] > k.shape[-1] else None
        return function(q[..., : k.shape[-1]], k, *rest, qv=qv, **options)

    return call


dense = with_qv(functools.partial(fa3.flash_attn_func, return_attn_probs=True))
UNSIZED = {"cu_seqlens_q": None, "cu_seqlens_k": None, "max_seqlen_q": None, "max_seqlen_k": None}
varlen = with_qv(functools.partial(fa3.flash_attn_varlen_func, return_attn_probs=True, **UNSIZED))


def differentiate(function, q, k, v, dout, **options):
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    out, lse = function(q, k, v, **options)
    assert lse.is_contiguous()
    gradients = torch.autograd.grad(out, (q, k, v), dout)
    return {"out": out, "lse": lse} | dict(zip(("dq", "dk", "dv"), gradients, strict=True))


def assert_trains(function, *tensors, **options):
    assert_follows(oracle, differentiate(function, *tensors, **options), *tensors, **options)


@pytest.mark.gpu_too
@pytest.mark.parametrize("chunk", [0, 4])
def test_a_dense_batch(chunk):
    assert_trains(dense, *inputs(), **SCORES, attention_chunk=chunk)


def test_the_fourth_argument_is_the_scale():
    q, k, v, _ = inputs()
    out = fa3.flash_attn_func(q, k, v, 0.2, True, None, None, None, None, (6, -1), 0, 3.0)
    assert_follows(oracle, {"out": out}, q, k, v, **SCORES)


@pytest.mark.gpu_too
@pytest.mark.parametrize("chunk", [0, 5])
@pytest.mark.parametrize("used", [{}, USED], ids=["all", "seqused"])
def test_packed_sequences(used, chunk):
    """The first sequence has more queries than keys, and the second none."""
    assert_trains(varlen, *inputs((24,), (30,)), **OFFSETS, **used, **SCORES, attention_chunk=chunk)


@pytest.mark.parametrize("packed", [(), ("q",), ("k",)], ids=["neither", "q", "k"])
def test_a_side_without_offsets_is_dense(packed):
    offsets = {f"cu_seqlens_{side}": OFFSETS[f"cu_seqlens_{side}"] for side in packed}
    tensors = inputs((24,) if "q" in packed else (3, 8), (30,) if "k" in packed else (3, 10))
    assert_trains(
        varlen, *tensors, **offsets, seqused_q=int32([6, 0, 8]), seqused_k=int32([4, 3, 9]), **SCORES
    )


def test_unused_tokens_may_hold_nan():
    tensors, options = inputs((24,), (30,)), OFFSETS | USED | SCORES
    q, k, v, dout = (x.clone() for x in tensors)
    q[6] = q[18:] = dout[6] = dout[18:] = k[7:10] = v[7:10] = k[29] = v[29] = math.nan
    assert_same(differentiate(varlen, q, k, v, dout, **options), differentiate(varlen, *tensors, **options))


def test_lengths_as_users_bring_them():
    q, k, v, _ = inputs((24,), (30,))
    options = SCORES | {"attention_chunk": 5}
    expected = varlen(q, k, v, **OFFSETS, **USED, **options)[0]
    other = {name: x.long().repeat_interleave(2)[::2] for name, x in OFFSETS.items()}
    other |= {name: x.to("cpu", torch.uint8) for name, x in USED.items()}
    for chunk in (np.int64(5), torch.tensor(5)):
        assert torch.equal(varlen(q, k, v, **other, **options | {"attention_chunk": chunk})[0], expected)


@pytest.mark.parametrize("chunk", [0, 1, 2, 3, 7, 100])
def test_pieces_show_each_query_the_same_keys(chunk):
    draw = random.Random(chunk).randint
    for _ in range(40):
        batch, masking = draw(0, 4), {"window_size": (draw(-1, 4), draw(-1, 2))}
        owned, starts, keys = ([draw(0, 9) for _ in range(batch)] for _ in range(3))
        used, offsets = [draw(0, n) for n in owned], int32([1, *owned]).cumsum(0)
        q = torch.empty(sum(owned) + 2, device=DEVICE)
        expected, actual = torch.zeros(2, len(q), batch, 20, dtype=torch.bool)
        for s, (top, n, start, count) in enumerate(zip(offsets, used, starts, keys, strict=False)):
            expected[top : top + n, s, start : start + count] = visible(
                n, count, attention_chunk=chunk, **masking
            )
        cut = pieces.cut(q, offsets, int32(used), int32(starts), int32(starts) + int32(keys), chunk)
        for s, top, start, end, bottom in zip(*cut, cut.cu_seqlens_q[1:], strict=False):
            actual[top:bottom, s, start:end] = visible(bottom - top, end - start, **masking)
        assert torch.equal(actual, expected)


@pytest.mark.gpu_too
def test_qv_has_a_gradient_and_counts_in_the_default_scale():
    q, k, v, dout = inputs(dim=96)
    assert_trains(dense, q, k[..., :32], v, dout, causal=True)


@pytest.mark.slow
def test_qv_in_packed_chunks_without_causal():
    q, k, v, dout = inputs((24,), (30,), dim=96)
    assert_trains(varlen, q, k[..., :32], v, dout, **OFFSETS, **USED, attention_chunk=5)


def test_qkvpacked_with_and_without_gqa(monkeypatch):
    monkeypatch.setattr(fa3, "flash_attn_func", lambda *given: given)
    qkv = randn(2, 5, 3, 4, 8)
    q, k, v, *rest = fa3.flash_attn_qkvpacked_func(
        qkv, 0.2, True, "q", "k", "v", (1, 2), 3, 4.0, True, None, 5, True
    )
    assert torch.equal(torch.stack([q, k, v], 2), qkv)
    assert rest == [0.2, True, None, "q", "k", "v", (1, 2), 3, 4.0, 1, None, True, 5, True]
    parts = fa3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), num_heads_q=8)[:3]
    assert [x.shape[2] for x in parts] == [8, 2, 2]
    assert torch.equal(torch.cat(parts, 2), qkv.flatten(2, 3))


@pytest.mark.gpu_too
def test_each_sequence_keeps_its_descales_in_chunks():
    narrow = [x.to(torch.float8_e4m3fn) for x in inputs()[:3]]
    factors = 2.0 ** torch.tensor([[0, -1], [1, 0], [-2, 1]], device=DEVICE)
    descales = {"k_descale": factors, "v_descale": factors.flip(0)}  # The missing one is 1.
    out = fa3.flash_attn_func(*narrow, causal=True, attention_chunk=4, **descales)
    k, v = (x.float() * y[:, None, :, None] for x, y in zip(narrow[1:], descales.values(), strict=True))
    expected = oracle(narrow[0].float().cpu(), k.cpu(), v.cpu(), causal=True, attention_chunk=4)["out"]
    assert out.dtype == torch.bfloat16
    assert (out.cpu() - expected).norm() < 0.04 * expected.norm()


def test_descales_count_only_in_fp8():
    q, k, v, _ = inputs()
    descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), torch.full((3, 2), 2.0, device=DEVICE))
    assert torch.equal(dense(q, k, v, **SCORES, **descales)[0], dense(q, k, v, **SCORES)[0])


def plans_of(module, monkeypatch):
    plans = []

    def spy(*given, plan, **options):
        plans.append(plan)
        return torch_bridge.paged_attention(*given, plan=plan, **options)

    monkeypatch.setattr(module, "paged_attention", spy)
    return plans


@pytest.mark.gpu_too
@pytest.mark.parametrize("packed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_inference_takes_num_splits_and_sm_margin(packed, monkeypatch):
    plans, (q, k, v, _) = plans_of(attention, monkeypatch), inputs((24,), (30,)) if packed else inputs()
    options = SCORES | (OFFSETS | USED | {"attention_chunk": 5} if packed else {})
    out, lse = varlen(q, k, v, num_splits=2, pack_gqa=True, sm_margin=8, deterministic=True, **options)
    assert_follows(oracle, {"out": out, "lse": lse}, q, k, v, **options)
    assert [(x.num_splits, x.sm_margin) for x in plans] == [(2, 8)]


def test_training_keeps_its_gradients_under_num_splits_and_warns_of_sm_margin():
    with pytest.warns(UserWarning, match="sm_margin"):
        assert_trains(functools.partial(dense, num_splits=3, sm_margin=8), *inputs(), **SCORES)


def test_combine():
    outs, lses = randn(3, 2, 5, 4, 8).float(), randn(3, 2, 4, 5).float().mT
    lses[1:, 0] = lses[:, 1, 2] = -math.inf
    lse = lses.logsumexp(0)
    out = ((lses - lse).exp().nan_to_num()[..., None] * outs).sum(0)
    torch.testing.assert_close(fa3.flash_attn_combine(outs, lses), (out, lse))
    torch.testing.assert_close(fa3.flash_attn_combine(outs, lses, out_dtype=torch.half)[0], out.half())
    buffer = torch.empty_like(out, dtype=torch.bfloat16)
    assert fa3.flash_attn_combine(outs, lses, buffer, torch.bfloat16)[0] is buffer
    torch.testing.assert_close(buffer, out.bfloat16())


def by_halves(q, k, v, dout, seqused_q=None, seqused_k=None, **offsets):
    """The private forward and backward, on `SCORES`."""
    options = offsets | {"softmax_scale": 0.2, "window_size_left": 6, "softcap": 3.0}
    used = {"seqused_q": seqused_q, "seqused_k": seqused_k}
    out, lse, _, _ = fa3._flash_attn_forward(
        q, k, v, out_=torch.empty_like(dout), causal=True, **used, **options
    )
    gradients = {"dq": torch.empty_like(q), "dk": torch.empty_like(k), "dv": torch.empty_like(v)}
    options |= {"sequed_q": seqused_q, "sequed_k": seqused_k, "is_causal": True}
    return {"out": out, "lse": lse} | gradients, fa3._flash_attn_backward(
        dout, q, k, v, out, lse, **gradients, **options
    )


@pytest.mark.parametrize("layout", ["dense", "padded", "packed"])
def test_the_private_forward_and_backward(layout):
    tensors = inputs((24,), (30,)) if layout == "packed" else inputs()
    padded = {"seqused_q": int32([6, 0, 8]), "seqused_k": int32([4, 3, 9])}
    places = {"dense": {}, "padded": padded, "packed": OFFSETS | USED}[layout]
    results, softmax_d = by_halves(*tensors, **places)
    assert_follows(oracle, results, *tensors, **places, **SCORES)
    torch.testing.assert_close(softmax_d[..., :7], (tensors[3].float() * results["out"]).sum(-1).mT[..., :7])


def step(q, k_cache, v_cache, k=None, v=None, *, cache_seqlens, advancing=True, **options):
    """What a call on a cache gives, and the caches that it leaves."""
    take, dim = lambda name: options.pop(name, None), k_cache.shape[-1]
    tables = [x for x in (take("page_table"), take("cache_batch_idx"), torch.arange(3)) if x is not None]
    slots = torch.arange(k_cache.shape[:2].numel()).view(k_cache.shape[:2])[tables[0].cpu().long()].flatten(1)
    held, starts = cache_seqlens.tolist(), options.pop("cache_leftpad", 0 * cache_seqlens).tolist()
    first = options.pop("rotary_seqlens", cache_seqlens).tolist()
    angles = {name: take(name) for name in list(options) if name.startswith("rotary")}
    queries, offsets = token_indices(q, take("cu_seqlens_q")), take("cu_seqlens_k_new")
    new = [[]] * len(held) if k is None else token_indices(k, offsets)
    turned, keys, values, used = *(x.detach().flatten(0, -3).clone() for x in (q, k_cache, v_cache)), []
    for s, (i, j) in enumerate(zip(queries, new, strict=True)):
        if k is not None:
            places = slots[s, held[s] : held[s] + len(j)]
            keys[places] = turn(k.flatten(0, -3)[j].to(keys), first[s] + torch.arange(len(j)), **angles)
            values[places] = v.flatten(0, -3)[j].to(values)
        turned[i, :, :dim] = turn(turned[i, :, :dim], first[s] + advancing * torch.arange(len(i)), **angles)
        used.append(slots[s, starts[s] : held[s] + len(j)])
    results = gathered(turned.view(q.shape), keys, values, queries, used, **options)
    return results | {"k_cache": keys.view(k_cache.shape), "v_cache": values.view(v_cache.shape)}


cached = with_qv(functools.partial(fa3.flash_attn_with_kvcache, return_softmax_lse=True))


def assert_step(call, q, k_cache, v_cache, k=None, v=None, advancing=True, **options):
    before = k_cache.clone(), v_cache.clone()
    out, lse, *accumulators = call(q, k_cache, v_cache, k, v, **options)
    assert [x.numel() for x in accumulators] == [0, 0]
    results = {"out": out, "lse": lse, "k_cache": k_cache, "v_cache": v_cache}
    assert_follows(functools.partial(step, k=k, v=v, advancing=advancing), results, q, *before, **options)


def mixed_batch():
    """Prefill, an idle sequence and decode, on pages. The queries and the new keys are packed differently."""
    _, k_cache, v_cache, _, _ = problem(cache=(12, 8))
    tensors = randn(12, 4, 64), k_cache, v_cache, randn(10, 2, 64), randn(10, 2, 64, seed=1)
    places = {"cu_seqlens_q": int32([0, 9, 9, 11]), "cu_seqlens_k_new": int32([0, 7, 7, 10])}
    return tensors, places | {"cache_seqlens": HELD, "page_table": TABLE, "cache_leftpad": int32([2, 0, 3])}


@pytest.mark.gpu_too
@pytest.mark.parametrize("chunk", [0, 6])
def test_decode(chunk, monkeypatch):
    plans = plans_of(cache, monkeypatch)
    options = {
        "cache_batch_idx": int32([4, 0, 2]),
        "cache_leftpad": int32([9, 0, 3]),
        "attention_chunk": chunk,
    }
    options |= {"cache_seqlens": HELD, "rotary_seqlens": HELD // 2, **rotary()}
    assert_step(functools.partial(cached, sm_margin=4), *problem(cache=(5, ROOM)), **options)
    assert [(x.num_splits, x.sm_margin, len(x.splits)) for x in plans] == [(None, 4, 3)]


@pytest.mark.gpu_too
@pytest.mark.parametrize("chunk", [0, 4])
def test_a_mixed_batch_with_scheduler_metadata(chunk):
    tensors, places = mixed_batch()
    described = {name: places[name] for name in ("cu_seqlens_q", "cu_seqlens_k_new", "cache_leftpad")}
    metadata = fa3.get_scheduler_metadata(3, 9, ROOM, 4, 2, 64, HELD, attention_chunk=chunk, **described)
    call = functools.partial(cached, scheduler_metadata=metadata, max_seqlen_q=9, pack_gqa=False)
    options = SCORES | rotary() | {"rotary_seqlens": HELD // 2, "rotary_interleaved": False}
    assert_step(call, *tensors, **places, **options, attention_chunk=chunk)


@pytest.mark.slow
def test_packed_queries_turn_with_their_keys():
    (q, *rest), places = mixed_batch()
    places["cu_seqlens_q"] = places["cu_seqlens_k_new"]
    assert_step(cached, q[:10], *rest, **places, **SCORES, **rotary())


@pytest.mark.slow
def test_chunks_of_a_contiguous_cache_that_is_only_read():
    assert_step(cached, *problem(5)[:3], cache_seqlens=HELD, attention_chunk=4)


@pytest.mark.parametrize(
    ("options", "advancing"),
    [
        ({}, False),
        ({"attention_chunk": 8}, True),
        ({"window_size": (ROOM - 2, -1)}, True),
        ({"window_size": (ROOM - 1, 8)}, False),
        ({"window_size": (-1, 7)}, True),
    ],
)
def test_where_packed_queries_turn(options, advancing, monkeypatch):
    monkeypatch.setattr(cache, "paged_attention", lambda q, **_: q)
    (q, *rest), places = mixed_batch()
    tables = rotary() | {"rotary_interleaved": False}
    turned = fa3.flash_attn_with_kvcache(
        q, *rest, **places, **tables, **options, rotary_seqlens=HELD // 2, max_seqlen_q=9
    )
    positions = torch.tensor([5] * 9 + [14] * 2) + advancing * torch.tensor([*range(9), 0, 1])
    torch.testing.assert_close(
        turned.cpu(), torch.cat([turn(q[:11].cpu(), positions, **tables), q[11:].cpu()])
    )


def latent_step():
    """The caches are the two parts of one tensor, each reshaped into pages as an engine does."""
    latents, new = randn(96, 1, 96), randn(3, 2, 1, 96)
    caches = latents[..., 64:].view(12, 8, 1, 32), latents[..., :64].view(12, 8, 1, 64)
    return randn(3, 2, 4, 96), *caches, new[..., 64:], new[..., :64]


@pytest.mark.gpu_too
@pytest.mark.filterwarnings("error:Each call")
def test_qv_reads_and_writes_a_latent_cache_where_it_lies():
    assert_step(cached, *latent_step(), cache_seqlens=HELD, page_table=TABLE, causal=True, **rotary())


def test_qv_copies_separate_caches_with_a_warning():
    tensors = [x.contiguous() for x in latent_step()]
    with pytest.warns(UserWarning, match="copies a whole cache"):
        assert_step(cached, *tensors, cache_seqlens=HELD, page_table=TABLE, causal=True, **rotary())


@pytest.mark.slow
def test_cache_batch_idx_chooses_rows_of_a_page_table():
    q, k, v = (x.contiguous() for x in latent_step()[:3])
    read, rows = functools.partial(fa3.flash_attn_with_kvcache, q[..., : k.shape[-1]], k, v), int32([2, 0, 1])
    chosen = read(cache_seqlens=5, page_table=TABLE, cache_batch_idx=rows)
    assert torch.equal(chosen, read(cache_seqlens=5, page_table=TABLE[rows]))
    assert not torch.equal(chosen, read(cache_seqlens=5, page_table=TABLE))


def test_the_private_forward_on_a_cache():
    def call(q, k_cache, v_cache, k, v, cache_seqlens, cache_leftpad, **options):
        return fa3._flash_attn_forward(
            q, k_cache, v_cache, k, v, seqused_k=cache_seqlens, leftpad_k=cache_leftpad, **options
        )

    tensors, places = mixed_batch()
    assert_step(call, *tensors, advancing=False, **places, **rotary())


def test_errors_use_the_callers_names():
    q, k, v, _ = inputs()
    batch = functools.partial(fa3.flash_attn_func, q, k, v)
    packed = functools.partial(varlen, *inputs((24,), (30,))[:3], **OFFSETS)
    tensors, places = mixed_batch()
    before = tensors[1].clone()
    read = functools.partial(fa3.flash_attn_with_kvcache, *problem(5)[:3], attention_chunk=4)
    write = functools.partial(fa3.flash_attn_with_kvcache, *tensors, **places)
    cpu = torch.tensor
    cases = {
        "q must be a torch.Tensor": lambda: fa3.flash_attn_func(None, k, v),
        "softmax_scale must be a scalar": lambda: batch([1.0, 2.0]),
        "attention_chunk must be an int": lambda: batch(attention_chunk=1.5),
        "num_splits must be an int": lambda: batch(num_splits=None),
        "pack_gqa must be None or a bool": lambda: batch(pack_gqa="yes"),
        "sm_margin is -1": lambda: batch(sm_margin=-1),
        "qv must be as q": lambda: batch(qv=q[..., :8]),
        "qv must have the dtype of q": lambda: batch(qv=q.half()),
        "qv does not work in fp8": lambda: fa3.flash_attn_func(
            *(x.to(torch.float8_e4m3fn) for x in (q, k, v)), qv=q
        ),
        "q has 2 sequences, but k has 3": lambda: fa3.flash_attn_func(q[:2], k, v, attention_chunk=4),
        "q has 1 sequences, but k has 3": lambda: fa3.flash_attn_func(q[:1], k, v, num_splits=2),
        "k and v may differ only": lambda: fa3.flash_attn_func(q, k, v.transpose(0, 1), attention_chunk=4),
        "is not num_heads_q=1": lambda: fa3.flash_attn_qkvpacked_func(q, num_heads_q=1),
        r"seqused_q has shape \(2,\)": lambda: packed(seqused_q=int32([1, 0])),
        "seqused_q must hold integers": lambda: packed(seqused_q=torch.zeros(3)),
        "seqused_q holds 25": lambda: packed(seqused_q=cpu([25, 0, 0])),
        "seqused_k holds 31": lambda: packed(seqused_k=cpu([31, 0, 0]), attention_chunk=4),
        "cu_seqlens_q falls": lambda: packed(cu_seqlens_q=cpu([0, 9, 7, 24]), attention_chunk=4),
        r"cache_seqlens \(with any new tokens\) holds 33": lambda: read(cache_seqlens=33),
        "cache_leftpad holds 9": lambda: read(cache_seqlens=8, cache_leftpad=cpu([9, 0, 0])),
        "cache_batch_idx has shape": lambda: read(cache_batch_idx=HELD[:2]),
        "cu_seqlens_k_new describes k and v": lambda: read(cu_seqlens_k_new=HELD),
        "q and k must have the same batch": lambda: write(cu_seqlens_k_new=int32([0, 10])),
        "cu_seqlens_k_new falls": lambda: write(cu_seqlens_k_new=cpu([0, 8, 7, 9]), cache_seqlens=4),
        "rotary_seqlens has shape": lambda: write(rotary_seqlens=HELD[:2], **rotary()),
        "pass max_seqlen_q": lambda: write(window_size=(-1, 3), **rotary()),
        "lse_partial the same without v_dim": lambda: fa3.flash_attn_combine(q[None], q[None, ..., 0].mT),
        "out must have dtype": lambda: fa3.flash_attn_combine(q[None], q[None, ..., 0], q, torch.float32),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert torch.equal(tensors[1], before)


whole = functools.partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")


@pytest.mark.newest
def test_compiled_whole():
    options = OFFSETS | USED | SCORES | {"attention_chunk": 5}
    assert_trains(whole(varlen, dynamic=False), *inputs((24,), (30,)), **options)


@pytest.mark.slow
def test_compiled_whole_with_dynamic_shapes():
    compiled = whole(dense)
    for rows, chunk in ((8, 4), (7, 3)):
        assert_trains(compiled, *inputs((3, rows)), **SCORES, attention_chunk=chunk)
    q, k, v, _ = inputs()
    with torch.no_grad():
        out, _ = compiled(q, k, v, num_splits=2, sm_margin=8, **SCORES)
    assert_follows(oracle, {"out": out}, q, k, v, **SCORES)
    tensors = inputs((24,), (30,))
    results, _ = whole(by_halves)(*tensors, **OFFSETS, **USED)
    assert_follows(oracle, results, *tensors, **OFFSETS, **USED, **SCORES)


@pytest.mark.slow
def test_a_cache_call_compiled_whole():
    tensors, places = mixed_batch()
    options = SCORES | rotary() | {"rotary_seqlens": HELD // 2, "rotary_interleaved": False}
    assert_step(
        functools.partial(whole(cached), sm_margin=4), *tensors, **places, **options, attention_chunk=4
    )
    options = {"cache_seqlens": HELD, "page_table": TABLE, "causal": True, **rotary()}
    assert_step(whole(cached, dynamic=False), *latent_step(), **options)


@pytest.mark.hopper
def test_a_captured_step_in_chunks_replays_with_other_lengths():
    tensors, places = mixed_batch()
    options = places | {"cache_seqlens": HELD.clone(), "causal": True, "attention_chunk": 4}
    cached(*tensors, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = cached(*tensors, **options)
    options["cache_seqlens"].copy_(int32([22, 5, 4]))
    assert_step(lambda *_, **__: graph.replay() or results, *tensors, **options)
