"""`flash_attn_with_kvcache`, its op, and its scheduler metadata."""

import functools
import math

import pytest
import torch

from tests.bridge.adapters import test_fa2_oracle as oracle
from tests.bridge.adapters.test_fa2_oracle import assert_follows, int32, randn
from tests.support.accuracy import assert_within_rule
from tests.support.tensors import DEVICE, one_worker, to_numpy
from torch_bridge import PagedPlan, flash_attn_with_kvcache, get_scheduler_metadata, ops
from torch_bridge._adapters.flash_attn import kvcache, scheduling

pytestmark = one_worker

ROOM = 32
TABLE = int32([[6, 9, 1, 4], [2, 7, 8, 11], [5, 0, 3, 10]])
HELD = int32([11, 0, 29])
SCORES = {"softmax_scale": 0.2, "softcap": 4.0, "alibi_slopes": torch.linspace(0.05, 0.4, 4, device=DEVICE)}


def rotary(positions=ROOM):
    """Tables that turn half of the head."""
    angles = 3 * randn(positions, 16).float()
    return {"rotary_cos": angles.cos().bfloat16(), "rotary_sin": angles.sin().bfloat16()}


def problem(queries=1, new=1, cache=(3, ROOM)):
    """q, the two caches, and the new k and v."""
    caches = [randn(*cache, 2, 64, seed=seed) for seed in (1, 2)]
    return randn(3, queries, 4, 64), *caches, randn(3, new, 2, 64, seed=3), randn(3, new, 2, 64, seed=4)


def turn(x, positions, rotary_cos=None, rotary_sin=None, rotary_interleaved=True):
    """`[tokens, heads, dim]`, each pair of columns multiplied as a complex number."""
    if rotary_cos is None:
        return x
    angle = torch.complex(rotary_cos.cpu().float(), rotary_sin.cpu().float())[positions, None]
    pair = torch.arange(angle.shape[-1])
    real, imaginary = (2 * pair, 2 * pair + 1) if rotary_interleaved else (pair, pair + len(pair))
    result = x.float().clone()
    turned = torch.complex(result[..., real], result[..., imaginary]) * angle
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(x.dtype)


def step(q, k_cache, v_cache, k=None, v=None, *, cache_seqlens=None, advancing=True, **options):
    """What a call gives, and the caches that it leaves. `advancing` tells how the queries turn."""
    slots = torch.arange(k_cache.shape[:2].numel()).view(k_cache.shape[:2])
    table = options.get("block_table", options.get("cache_batch_idx", torch.arange(len(q))))
    slots = slots[table.cpu().long()].flatten(1)
    held = torch.as_tensor(slots.shape[1] if cache_seqlens is None else cache_seqlens).expand(len(q)).tolist()
    starts = options.get("cache_leftpad", torch.zeros(len(q), dtype=int)).tolist()
    tables = {name: x for name, x in options.items() if name.startswith("rotary")}
    keys, values = (x.detach().flatten(0, 1).clone() for x in (k_cache, v_cache))
    queries, used = [], []
    for s, (start, first) in enumerate(zip(starts, held, strict=True)):
        end = first + (0 if k is None else k.shape[1])
        if k is not None:
            keys[slots[s, first:end]] = turn(k[s].to(keys), torch.arange(first, end), **tables)
            values[slots[s, first:end]] = v[s].to(values)
        queries.append(turn(q[s], first + advancing * torch.arange(q.shape[1]), **tables))
        used.append(slots[s, start:end])
    results = oracle.dense(
        torch.stack(queries), [keys[x] for x in used], [values[x] for x in used], **options
    )
    return results | {"k_cache": keys.view(k_cache.shape), "v_cache": values.view(v_cache.shape)}


def assert_step(call, q, k_cache, v_cache, k=None, v=None, advancing=True, **options):
    """Runs `call`, which returns `(out, lse)`, and judges those and the caches."""
    before = k_cache.clone(), v_cache.clone()
    out, lse = call(q, k_cache, v_cache, k, v, **options)
    expected = functools.partial(step, k=k, v=v, advancing=advancing, **options)
    assert_follows(expected, {"out": out, "lse": lse}, q, *before)
    assert lse.is_contiguous()
    exact, plain = (
        expected(*(x.to("cpu", dtype) for x in (q, *before))) for dtype in (torch.float32, q.dtype)
    )
    assert_within_rule(*map(to_numpy, (k_cache, exact["k_cache"], plain["k_cache"])), name="k_cache")
    untouched = exact["k_cache"] == before[0].cpu()
    assert torch.equal(k_cache.cpu()[untouched], before[0].cpu()[untouched])
    assert torch.equal(v_cache.cpu(), plain["v_cache"])


with_lse = functools.partial(flash_attn_with_kvcache, return_softmax_lse=True)


def test_a_cache_that_is_only_read():
    q, k_cache, v_cache, _, _ = problem()
    assert_step(with_lse, q, k_cache, v_cache)
    assert_step(with_lse, q, k_cache, v_cache, cache_seqlens=7)
    assert torch.equal(flash_attn_with_kvcache(q, k_cache, v_cache), with_lse(q, k_cache, v_cache)[0])


@pytest.mark.parametrize("held", [HELD, pytest.param(5, marks=pytest.mark.slow)], ids=["tensor", "int"])
def test_decode(held):
    assert_step(with_lse, *problem(), cache_seqlens=held, **rotary())


@pytest.mark.parametrize(
    ("queries", "options", "advancing"),
    [
        (3, {"causal": True}, True),
        (3, {"window_size": (-1, 1)}, True),
        (3, {"window_size": torch.tensor([5, -1]), "num_splits": torch.tensor(2)}, True),
        (3, {}, False),
        (3, {"window_size": (ROOM, -1)}, False),
        (2, {"causal": True}, True),
        (2, {}, False),
    ],
)
def test_where_queries_turn(queries, options, advancing, monkeypatch):
    monkeypatch.setattr(kvcache, "paged_attention", lambda q, *_, **__: q)
    (q, *rest), tables = problem(queries, 3), rotary() | {"rotary_interleaved": queries == 3}
    turned = flash_attn_with_kvcache(q, *rest, cache_seqlens=HELD.cpu(), **tables, **options)
    positions = (HELD.cpu()[:, None] + advancing * torch.arange(queries)).flatten()
    exact, plain = (turn(x.flatten(0, 1).cpu(), positions, **tables) for x in (q.float(), q))
    assert_within_rule(*map(to_numpy, (turned.flatten(0, 1), exact, plain)), name="q")


@pytest.mark.slow
def test_queries_that_all_turn_at_one_position():
    assert_step(with_lse, *problem(3, 2), advancing=False, cache_seqlens=5, **rotary())


def op(q, k_cache, v_cache, k, v, **options):
    """Through every argument of the op, by position."""
    out = torch.full_like(q, math.nan)
    places = "cache_seqlens rotary_cos rotary_sin cache_batch_idx cache_leftpad block_table alibi_slopes"
    masking = options["causal"], *options["window_size"], options["softcap"]
    rest = out, options["softmax_scale"], *masking, options["rotary_interleaved"], options["num_splits"]
    result, lse = ops.mha_fwd_kvcache(q, k_cache, v_cache, k, v, *map(options.get, places.split()), *rest)
    assert result is out
    return out, lse


@pytest.mark.parametrize("call", [with_lse, op], ids=["function", "op"])
@pytest.mark.parametrize("paged", [pytest.param(False, marks=pytest.mark.slow), True])
def test_every_option(call, paged):
    """Left padding hides keys, but does not shift rotary positions."""
    options = {"block_table": TABLE} if paged else {"cache_batch_idx": int32([4, 0, 2])}
    options |= {"cache_seqlens": HELD, "cache_leftpad": int32([9, 0, 3]), "num_splits": 2}
    options |= {"causal": True, "window_size": (12, -1), "rotary_interleaved": False}
    assert_step(call, *problem(3, 3, (12, 8) if paged else (5, ROOM)), **options, **SCORES, **rotary())


@pytest.mark.filterwarnings("ignore:Each call copies a whole cache")
def test_a_strided_cache_is_updated_in_place():
    q, k_cache, v_cache, k, v = problem()
    both = torch.stack([k_cache, v_cache], 2)
    assert_step(with_lse, q, *both.unbind(2), k, v, cache_seqlens=HELD, **rotary())


@pytest.mark.slow
def test_decode_from_blocks_with_scheduler_metadata():
    metadata = get_scheduler_metadata(3, 1, ROOM, 4, 2, 64, HELD, max_seqlen_k_new=1, page_size=8)
    call = functools.partial(with_lse, scheduler_metadata=metadata)
    assert_step(call, *problem(cache=(12, 8)), cache_seqlens=HELD, block_table=TABLE)


def test_num_splits_overrides_that_of_the_metadata(monkeypatch):
    monkeypatch.setattr(kvcache, "paged_attention", lambda *_, plan, **__: plan)
    plan_of, metadata = functools.partial(flash_attn_with_kvcache, *problem()[:3]), PagedPlan(HELD, 5, 2)
    assert plan_of() is None
    assert plan_of(num_splits=3).num_splits == 3
    assert plan_of(scheduler_metadata=metadata) is metadata
    plan = plan_of(scheduler_metadata=metadata, num_splits=3)
    assert (plan.num_splits, plan.sm_margin) == (3, 2)


def test_what_scheduler_metadata_plans_for(monkeypatch):
    monkeypatch.setattr(scheduling, "plan_paged", lambda lengths, **options: (lengths.tolist(), options))
    metadata = functools.partial(get_scheduler_metadata, 3, 2, ROOM, 4, 1, 64)
    assert metadata(7)[0] == [7, 7, 7]
    assert (
        metadata(HELD, max_seqlen_k_new=2)[0] == metadata(HELD, max_seqlen_k_new=int32(2))[0] == [13, 2, 31]
    )
    assert metadata(HELD, cu_seqlens_k_new=int32([0, 1, 1, 4]), max_seqlen_k_new=3)[0] == [12, 0, 32]
    options = metadata(HELD, cache_leftpad=HELD, causal=True, window_size=(5, -1), num_splits=3, sm_margin=8)[
        1
    ]
    assert options.pop("kv_starts") is HELD
    sizes = {"heads": 4, "kv_heads": 1, "q_len": 2, "cu_seqlens_q": None}
    assert options == sizes | {"causal": True, "window": (5, None), "num_splits": 3, "sm_margin": 8}


def test_errors_use_the_callers_names():
    q, k_cache, v_cache, k, v = problem()
    before = k_cache.clone()
    read = functools.partial(flash_attn_with_kvcache, q, k_cache, v_cache)
    metadata = functools.partial(get_scheduler_metadata, 3, 1, ROOM)
    cases = {
        "v_cache must be a torch.Tensor": lambda: flash_attn_with_kvcache(q, k_cache, None),
        "k_cache and v_cache must have one dtype": lambda: flash_attn_with_kvcache(
            q, k_cache, v_cache.half()
        ),
        "v must be a torch.Tensor": lambda: read(k, cache_seqlens=1),
        "k and v need cache_seqlens": lambda: read(k, v),
        "q and k must have the same batch": lambda: read(k[:2], v[:2], cache_seqlens=1),
        "rotary_cos and rotary_sin need k and v": lambda: read(**rotary()),
        r"cache_seqlens \(with any new tokens\) holds 33": lambda: read(k, v, cache_seqlens=ROOM),
        "cache_seqlens must be an int or a tensor": lambda: read(cache_seqlens=1.5),
        "cache_leftpad has shape": lambda: read(cache_leftpad=HELD[:2]),
        "cache_batch_idx must be": lambda: read(cache_batch_idx=HELD[:2]),
        "block_table must be": lambda: read(block_table=TABLE[:2]),
        "block_table or cache_batch_idx, not both": lambda: read(block_table=TABLE, cache_batch_idx=HELD),
        "^num_splits must lie from 1 to 128": lambda: read(num_splits=129),
        "scheduler_metadata must come from": lambda: read(scheduler_metadata=HELD),
        "seqlens_k must be an int": lambda: ops.mha_fwd_kvcache(q, k_cache, v_cache, seqlens_k="1"),
        "kcache and vcache must have": lambda: ops.mha_fwd_kvcache(q, k_cache, v_cache.half()),
        r"cache_seqlens has shape \(2,\), but the call has 3": lambda: metadata(4, 2, 64, HELD[:2]),
        "3 num_heads_q must be a multiple of the 2 num_heads_kv": lambda: metadata(3, 2, 64, HELD),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert torch.equal(k_cache, before)


@pytest.mark.gpu
@pytest.mark.parametrize("paged", [False, True])
def test_a_captured_step_replays_with_much_longer_sequences(paged):
    """Hard case 23. The metadata stays that of the short sequences."""
    room = 8192
    q, k_cache, v_cache, k, v = problem(cache=(96, 256) if paged else (3, room))
    options = {"cache_seqlens": int32([3, 0, 9]), "causal": True, **rotary(room)}
    if paged:
        options["block_table"] = torch.arange(96, dtype=torch.int32, device=DEVICE).view(32, 3).T.contiguous()
    metadata = get_scheduler_metadata(3, 1, room, 4, 2, 64, options["cache_seqlens"]) if paged else None
    run = functools.partial(with_lse, q, k_cache, v_cache, k, v, **options, scheduler_metadata=metadata)
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run()

    def replay(*_, **__):
        graph.replay()
        return results

    for held in ([4, 1, 10], [room - 1, 700, 5000]):
        options["cache_seqlens"].copy_(int32(held))
        assert_step(replay, q, k_cache, v_cache, k, v, **options)


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_compiled_whole_with_dynamic_shapes(causal):
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, dynamic=True, backend="aot_eager")
    call = functools.partial(compiled, num_splits=2, return_softmax_lse=True)
    for queries in (2, 3):
        assert_step(call, *problem(queries, queries), causal, cache_seqlens=HELD, causal=causal, **rotary())
