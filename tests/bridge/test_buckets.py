"""The DLPack transport pads a call to its bucket, and nothing but the number of programs shows it."""

import dataclasses
import itertools
import random

import jax
import numpy as np
import pytest
import torch

import jaxflash
from jaxflash._api.append_kv import append_call
from jaxflash._api.attention import dense_call, packed_call
from jaxflash._api.paged import paged_call
from jaxflash._core.spec import Saved
from tests.support.tensors import (
    DEVICE,
    DIM,
    HEADS,
    KV_HEADS,
    assert_tensors_accurate,
    inputs,
    normal,
    one_worker,
    to_numpy,
)
from torch_bridge import plan_paged
from torch_bridge._runtime.xla import buckets, calls, dlpack, jitted

pytestmark = one_worker
PAGES, PAGE_SIZE, WILD = 12, 8, 1000


def integers(values):
    return torch.as_tensor(values, device=DEVICE)


def checked(check, *arguments, **options):
    """What the transport is given. The checks see no tensor's values, as on a GPU."""
    tensors = {}

    def hide(x):
        if not torch.is_tensor(x):
            return x
        stand_in = jax.ShapeDtypeStruct(x.shape, str(x.dtype).removeprefix("torch."))
        tensors[id(stand_in)] = x
        return stand_in

    arguments, options = jax.tree.map(hide, (arguments, options))
    static, *arrays = check(*arguments, **options)
    return static, *jax.tree.map(lambda x: tensors[id(x)] if id(x) in tensors else x.item(), arrays)


def both_passes(check, q, k, v, d_out, d_lse=None, learn=(), **options):
    spec, *operands = checked(check, q, k, v, **options)
    out, lse, *lse_error = calls.forward(spec, *operands)
    saved = Saved(out, lse, d_out, d_lse, *lse_error)
    spec = dataclasses.replace(spec, learned=frozenset(learn))
    names = "out", "lse", "dq", "dk", "dv", *(f"d_{name}" for name in learn)
    return dict(zip(names, [out, lse, *calls.backward(spec, *operands, saved)], strict=True))


def assert_own_memory(*results):
    for x in results:
        assert x.is_contiguous()
        assert x._base is None
        assert x.untyped_storage().nbytes() == x.nbytes


def queries_and_keys(q_rows, kv_rows):
    (q, _, _, d_out), (_, k, v, _) = inputs(q_rows), inputs(kv_rows, seed=1)
    return q, k, v, d_out


def dropout():
    return {"dropout_rate": 0.25, "dropout_key": integers([3, 4]).int()}


@pytest.mark.parametrize(("per_octave", "most"), [(1, 2), (2, 1.5), (4, 1.25)])
def test_sizes_are_few_and_close(per_octave, most):
    rounded = {size: buckets.round_up(size, per_octave) for size in range(4097)}
    assert all(size <= x <= most * size and rounded[x] == x for size, x in rounded.items())
    assert len({x for x in rounded.values() if x > 64}) == 6 * per_octave


@pytest.mark.parametrize(("batch", "queries", "keys"), [(3, 21, 37), (4, 40, 19)])
@pytest.mark.slow
def test_a_dense_call_with_every_option(batch, queries, keys):
    tensors = *queries_and_keys((batch, queries), (batch, keys)), normal(batch, queries, HEADS)
    ids = tuple((torch.arange(n, device=DEVICE) > n - 9).expand(batch, n).long() for n in (queries, keys))
    options = {
        "causal": True,
        "segment_ids": ids,
        "mask": normal(batch, 1, queries, keys) < 1,
        "bias": normal(HEADS, 1, keys),
        "sinks": normal(HEADS),
        "alibi_slopes": normal(batch, HEADS).abs() / 8,
        "learn": ("alibi_slopes", "sinks", "bias"),
        **dropout(),
    }
    results = both_passes(dense_call, *tensors, **options)
    assert_own_memory(*results.values())
    assert_tensors_accurate(results, *tensors, **options)


def test_wild_dense_lengths_are_clamped_to_the_real_sizes():
    q, k, v, _ = queries_and_keys((3, 2, 5), (3, 2, 11))
    options = {"causal": True, "kv_starts": 1, "q_offset": integers([[9], [2], [20]]), "bias": normal(5, 11)}
    wild = {"q_lengths": integers([WILD, 3]), "kv_lengths": integers([[2**40], [7], [12]])}
    out, lse, _ = calls.forward(*checked(dense_call, q, k, v, **options, **wild))
    tame = {"q_lengths": integers([5, 3]), "kv_lengths": integers([[11], [7], [11]])}
    assert_tensors_accurate({"out": out, "lse": lse}, q, k, v, **options, **tame)


@pytest.mark.parametrize(("q_rows", "kv_rows"), [((0, 5), (0, 5)), ((3, 0), (3, 5)), ((5,), (0,))])
def test_empty_axes_stay_empty(q_rows, kv_rows):
    q, k, v, d_out = queries_and_keys(q_rows, kv_rows)
    results = both_passes(dense_call, q, k, v, d_out)
    assert results.pop("lse").eq(-torch.inf).all()
    for x, like in zip(results.values(), (q, q, k, v), strict=True):
        assert torch.equal(x, torch.zeros_like(like))


@pytest.mark.slow
def test_a_packed_call_with_spare_rows_and_a_wild_offset():
    tensors = queries_and_keys((30,), (45,))
    for x in (tensors[0], tensors[3]):
        x[:2] = x[27:] = torch.nan
    options = {
        "cu_seqlens_q": integers([2, 9, 9, 27]),
        "kv_starts": integers([0, 1, 3]),
        "causal": True,
        "alibi_slopes": normal(3, HEADS).abs() / 8,
        "sinks": normal(HEADS),
        "learn": ("alibi_slopes", "sinks"),
        **dropout(),
    }
    results = both_passes(packed_call, *tensors, cu_seqlens_k=integers([0, 12, 20, WILD]), **options)
    assert_own_memory(*results.values())
    assert_tensors_accurate(results, *tensors, cu_seqlens_k=integers([0, 12, 20, 45]), **options)


def cache_and_table(sequences=3, columns=3):
    _, k_pages, v_pages, _ = inputs((PAGES, PAGE_SIZE), seed=2)
    return k_pages, v_pages, integers(range(PAGES)).flip(0)[: sequences * columns].view(sequences, columns)


@pytest.mark.parametrize("q_len", [pytest.param(1, marks=pytest.mark.slow), buckets.FEW + 1])
def test_a_paged_call_is_clamped_to_the_real_table(q_len):
    q, (k_pages, v_pages, table) = inputs((3, q_len))[0], cache_and_table()
    options = {"causal": True, "page_table": table, "alibi_slopes": normal(3, HEADS).abs() / 8}
    call = checked(paged_call, q, k_pages, v_pages, kv_lengths=integers([10, WILD, 17]), **options)
    out, lse = calls.forward(*call)
    assert_own_memory(out, lse)
    tame = integers([10, 3 * PAGE_SIZE, 17])
    assert_tensors_accurate({"out": out, "lse": lse}, q, k_pages, v_pages, kv_lengths=tame, **options)


def append(k, v, k_pages, v_pages, **options):
    names = "q", "rotary_cos", "rotary_sin", "k_descale", "v_descale", "kv_lengths", "slots", "positions"
    options = dict.fromkeys(names) | {"rotary_interleaved": False, "rotary_first_column": 0} | options
    layout, _, _, tokens = checked(append_call, k, v, k_pages, v_pages, **options)
    return calls.append(layout, k_pages, v_pages, tokens)


APPENDS = {
    "decode": ((3, 1), {"kv_lengths": [5, 3 * PAGE_SIZE + 1, 9]}),
    "one_length_and_no_table": ((3, 2), {"kv_lengths": 4, "page_table": None}),
    "prefill": ((3, 9), {"kv_lengths": [9, 3 * PAGE_SIZE + 4, 12], "positions": list(range(9))}),
    "packed": ((11,), {"kv_lengths": [4, 9, 20], "cu_seqlens_q": [1, 4, 4, WILD]}),
    "slots": ((3,), {"slots": [7, -1, 30], "positions": [1, 2, 3], "page_table": None}),
}


@pytest.mark.parametrize("case", APPENDS)
def test_an_append_writes_what_jax_writes_and_no_more(case):
    (rows, places), (k_pages, v_pages, table) = APPENDS[case], cache_and_table()
    q, k, v, _ = inputs(rows)
    options = {
        "page_table": table,
        "q": q,
        "rotary_cos": normal(32, 8).sign(),
        "rotary_sin": normal(32, 8).sign(),
    }
    options |= {name: x if x is None else integers(x) for name, x in places.items()}
    arguments, in_jax = jax.tree.map(
        lambda x: jax.numpy.array(to_numpy(x)), ((k, v, k_pages, v_pages), options)
    )
    expected = jaxflash.append_kv(*arguments, **in_jax)
    rotated = append(k, v, k_pages, v_pages, **options)
    assert_own_memory(rotated)
    for x, y in zip((k_pages, v_pages, rotated), expected, strict=True):
        np.testing.assert_array_equal(to_numpy(x), y, strict=True)


@pytest.mark.parametrize(("q_len", "offsets"), [(1, None), (70, None), (1, [0, 1, 200, 203])])
@pytest.mark.usefixtures("transport")
def test_a_plan_is_that_of_the_real_sequences(q_len, offsets):
    static = {"heads": HEADS, "kv_heads": KV_HEADS, "q_len": q_len}
    arrays = {"kv_lengths": [90_000, 300, 20_000], "kv_starts": 7} | (
        {"cu_seqlens_q": offsets} if offsets else {}
    )
    splits = plan_paged(**static, **{name: integers(x) for name, x in arrays.items()}).splits
    assert_own_memory(splits)
    assert splits.tolist() == jaxflash.plan_paged(**static, **arrays).splits.tolist()


@pytest.fixture
def programs(monkeypatch):
    """Runs no forward, but keeps its operands under what would be its key in JAX's cache."""
    seen = {}

    def run(step, spec, *operands):
        assert step is jitted.forward
        seen[spec, str(jax.tree.map(lambda x: (x.shape, x.dtype), operands))] = operands
        return [torch.empty_like(operands[0]), torch.empty_like(operands[0][..., 0])]

    monkeypatch.setattr(dlpack, "run", run)
    return seen


def blank(*rows):
    """q, k and v that take no memory."""
    return [torch.empty(*rows, HEADS, DIM, dtype=torch.bfloat16, device="meta")] * 3


def test_generation_compiles_a_few_programs(programs):
    for keys in range(1, 1025, 3):
        calls.forward(*checked(dense_call, blank(2, 1)[0], *blank(2, keys)[1:], causal=True))
    assert len(programs) == 4


def test_random_lengths_compile_a_few_programs(programs):
    for length in random.Random(0).sample(range(1, 8192), 200):
        calls.forward(*checked(dense_call, *blank(1, length), causal=True))
    assert len(programs) <= 8


def test_random_packings_compile_a_few_programs(programs):
    draw = random.Random(0).randint
    for _ in range(200):
        offsets = [0, *itertools.accumulate(draw(1, 512) for _ in range(draw(4, 16)))]
        calls.forward(*checked(packed_call, *blank(offsets[-1]), integers(offsets)))
    assert len(programs) <= 10


def test_a_changing_paged_batch_compiles_a_few_programs_and_copies_no_cache(programs):
    _, k_pages, v_pages = blank(1001, 13)
    for sequences, columns in itertools.product(range(5, 17), range(1, 65, 7)):
        table = torch.zeros(sequences, columns, dtype=torch.int32)
        calls.forward(*checked(paged_call, blank(sequences, 1)[0], k_pages, v_pages, table, table[:, 0]))
    assert len(programs) == 6
    assert all(k is k_pages and v is v_pages for _, k, v, *_ in programs.values())


@pytest.mark.parametrize("rows", [(2, 128), (1, 4096), (5, 6144), (65536, 1), (3, 7, 1536)])
def test_a_call_of_a_buckets_size_is_not_copied(rows, programs):
    q, k, v = blank(*rows)
    calls.forward(*checked(dense_call, q, k, v))
    (operands,) = programs.values()
    assert all(x is q for x in operands[:3])


@pytest.mark.parametrize("rows", [(5, 4097), (8300, 5), (65, 129)])
def test_large_operands_grow_by_about_half_at_most(rows, programs):
    q, k, v = blank(*rows)
    bias = torch.empty(rows[0], HEADS, rows[1], rows[1], device="meta")
    calls.forward(*checked(dense_call, q, k, v))
    calls.forward(*checked(dense_call, q, k, v, bias=bias))
    plain, biased = programs.values()
    assert plain[0].numel() <= 1.5 * q.numel()
    assert biased[3].bias.numel() <= 1.25**2 * bias.numel()
