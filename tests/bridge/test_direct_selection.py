"""Direct launch of selection attention: its lists, its plans, its kernels, and on a GPU graphs."""

import random

import jax
import numpy as np
import pytest
import torch

from jaxflash._core import selection_lists as jax_lists
from jaxflash._core.spec import Extras, Spec
from tests.bridge.test_selection import on_device
from tests.support.direct_offline import compile_for_h100
from tests.support.problems import Problem
from tests.support.selections import dense, judge, packed, poisoned
from tests.support.tensors import differentiate, inputs, to_numpy
from torch_bridge import selection_attention
from torch_bridge._runtime.direct import kernel_cache, selection, selection_lists

without_a_gpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs these kernels instead")
WILD = [-(2**31), -1, 2**29, 2**31 - 1]


def make_lists(module, spec, indices, counts, offsets, k_offsets, kv_rows):
    offsets = None if offsets is None else module.tidy(offsets, indices.shape[1])
    k_offsets = offsets if k_offsets is None else module.tidy(k_offsets, kv_rows)
    extras = Extras(cu_seqlens_q=offsets, cu_seqlens_k=k_offsets)
    blocks = module.selected(spec, indices, counts, extras, kv_rows)
    if module is jax_lists:
        extras = jax.tree.map(lambda x: x[None], extras)
    inverse = module.choosers(spec, extras._replace(selected=blocks), kv_rows)
    return blocks, module.over_cache(spec, indices, counts), *inverse


@pytest.mark.parametrize(
    ("shape", "keys", "offsets", "causal", "parts"),
    [
        ((1, 90, 2, 5), 90, [[3, 3, 40, -7, 20, 85], None], True, 1),
        ((1, 90, 1, 40), 90, [[WILD[0], 33, WILD[-1], 5], None], False, 1),
        ((1, 60, 2, 5), 200, [[2, 2, 30, 40, 55], [1, 20, 130, 133, 190]], True, 2),
        ((3, 70, 2, 4), 40, [None, None], True, 2),
        ((2, 9, 2, 4), 2**17, [None, None], False, 1),  # Too many lists for keys of 16 bits.
        ((2, 9, 2, 0), 20, [None, None], False, 1),
    ],
)
@pytest.mark.promotes
def test_the_lists_are_those_of_jax(shape, keys, offsets, causal, parts):
    draw = np.random.default_rng(0)
    spec = Spec(out_dtype=None, scale=1.0, causal=causal, block_size=16, block_parts=parts)
    indices = draw.choice([*range(7), keys // 16 - 1, keys // 16, *WILD], shape).astype(np.int32)
    counts = draw.choice([*range(shape[-1] + 1), *WILD], shape[1:-1]).astype(np.int32)
    arrays = indices, counts, *(x and np.int32(x) for x in offsets)
    expected = jax.jit(lambda *x: make_lists(jax_lists, spec, *x, keys))(*arrays)
    tensors = jax.tree.map(torch.from_numpy, arrays)
    for x, y in zip(make_lists(selection_lists, spec, *tensors, keys), expected, strict=True):
        assert x.is_contiguous()
        np.testing.assert_array_equal(x.numpy(), y, strict=True)
    # A tensor without data refuses whatever would make a GPU's host wait.
    without_data = make_lists(selection_lists, spec, *jax.tree.map(lambda x: x.to("meta"), tensors), keys)
    assert [x.shape for x in without_data] == [x.shape for x in expected]


@pytest.fixture
def launches():
    """The `(kernel, ctas, words)` of each launch. No kernel runs."""
    from tests.support.direct_interpreter import pretended_gpu

    noted = []
    with pretended_gpu(lambda *launch: noted.append(launch)):
        yield noted


def draw_call(draw, is_packed, device):
    """q, k, v, d_out and the options of a call whose sizes are all random."""
    count, queries, keys, choices = (round(most ** draw.random()) for most in (6, 300, 300, 9))
    batch = draw.choice([(count,), (2, count), ()])
    q_rows, kv_rows = [(keys,)] * 2 if is_packed else [(*batch, n) for n in (queries, keys)]
    (q, _, _, d_out), (_, k, v, _) = (inputs(x, device=device) for x in (q_rows, kv_rows))
    options = {
        "block_indices": torch.randint(-1, keys // 16 + 2, (*q_rows, k.shape[-2], choices), device=device),
        "block_counts": torch.randint(choices + 1, (*q_rows, 1), device=device),
    }
    if is_packed:
        options["cu_seqlens"] = torch.randint(keys + 1, (count + 1,), device=device).sort().values
    return (q, k, v, d_out), options | {"block_size": 16, "causal": True, "scale": 0.1 + draw.random() / 10}


@without_a_gpu
@pytest.mark.parametrize("is_packed", [False, True])
def test_the_first_forward_asks_for_the_kernels_of_all_sizes(is_packed, launches, monkeypatch):
    monkeypatch.delenv("JAXFLASH_COMPILE_AHEAD")
    draw = random.Random(0)
    (q, k, v, _), options = draw_call(draw, is_packed, "cpu")
    selection_attention(q.requires_grad_(), k, v, **options)
    first = set(kernel_cache._jobs)
    for _ in range(20):
        tensors, options = draw_call(draw, is_packed, "cpu")
        differentiate(selection_attention, *tensors, **options)
    assert len(first) == 4 and {kernel for kernel, _, _ in launches} == first


@without_a_gpu
def test_slices_of_a_fused_qkv_are_read_where_they_lie(launches):
    q, k, v = torch.zeros(2, 8, 40, 64, dtype=torch.bfloat16).transpose(1, 2).split([4, 2, 2], 2)
    indices = torch.zeros(2, 40, 2, 1, dtype=torch.int32)
    differentiate(selection_attention, q, k, v, q, block_indices=indices, block_counts=1)
    reading = [set(words) for kernel, _, words in launches if "selection" in kernel.launch.name]
    assert len(reading) == 3 and all(words > {x.data_ptr() for x in (q, k, v)} for words in reading)


def test_queries_beyond_the_reach_of_the_dkv_kernel_are_copied_or_refused():
    q = torch.empty(2**20, 256, 128, dtype=torch.bfloat16, device="meta")
    near, far = q[: 2**18, :16], q[:, :16]
    assert selection._within_reach(near, near) is near and selection._within_reach(far, far).is_contiguous()
    with pytest.raises(NotImplementedError, match="up to 32 GiB"):
        selection._within_reach(q, q)


@without_a_gpu
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_axes_launch_nothing(batch, queries, keys, launches):
    q, k = (torch.ones(batch, n, 2, 8, dtype=torch.bfloat16, requires_grad=True) for n in (queries, keys))
    scale, indices = torch.ones((), requires_grad=True), torch.zeros(batch, queries, 2, 1, dtype=torch.int32)
    out, m, total = selection_attention(q, k, k, indices, None, scale=scale, return_stats=True)
    for x, like in zip((out, *torch.autograd.grad(out.sum(), (q, k, scale))), (q, q, k, scale), strict=True):
        assert torch.equal(x, torch.zeros_like(like))
    assert (m == -torch.inf).all() and not total.any() and not launches


@pytest.mark.slow
@without_a_gpu
def test_kernels_compile_cleanly(launches, clean_kernels):
    q, k = (torch.zeros(64, heads, 128, dtype=torch.bfloat16) for heads in (32, 2))
    choices = {"block_indices": torch.zeros(64, 2, 16, dtype=torch.int32), "block_counts": None}
    differentiate(selection_attention, q, k, k, q, **choices, cu_seqlens=torch.tensor([0, 64]), causal=True)
    for kernel in dict.fromkeys(kernel for kernel, _, _ in launches):
        compile_for_h100(kernel)
    assert sum("wgmma" in x.ptx for x in clean_kernels()) == 3


def run_strided(problem):
    """With heads outermost in memory."""
    tensors, options = on_device(poisoned(problem))
    tensors[:4] = [x.movedim(-2, 0).contiguous().movedim(0, -2) for x in tensors[:4]]
    return differentiate(selection_attention, *tensors, **options)


@pytest.mark.slow
@without_a_gpu
def test_results_in_the_interpreter():
    from tests.support.direct_interpreter import interpreted_gpu

    options = {"scale": np.float32(0.2), "learn": ("scale",), "lse_gradient": True, "causal": True}
    problem = packed([1, 4, 21], tokens=22, heads=(4, 1), dims=(64, 20), choices=2, **options)
    with interpreted_gpu():
        results = run_strided(problem)
    judge(problem, jax.tree.map(to_numpy, results))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "problem",
    [
        packed([5, 5, 300, 701], tokens=720, heads=(32, 2), dims=(128, 128), block_size=64, causal=True),
        dense(130, 333, batch=(2, 3), heads=(12, 2), dims=(192, 128), block_size=32, lse_gradient=True),
        dense(200, 90, batch=(), heads=(96, 1), dims=(20, 256), causal=True, out_dtype=np.float32),
    ],
    ids=["packed", "two-batch-axes", "odd-dim"],
)
def test_results_have_the_same_bits_on_every_run(problem):
    results, again = run_strided(problem), run_strided(problem)
    judge(problem, jax.tree.map(to_numpy, results))
    assert all(torch.equal(x, again[name]) for name, x in results.items())


@pytest.mark.gpu
@pytest.mark.parametrize("is_packed", [False, True])
def test_new_sizes_compile_nothing_and_wait_for_nothing(is_packed):
    draw, first = random.Random(0), None
    for call in range(100):
        tensors, options = draw_call(draw, is_packed, "cuda")
        torch.cuda.set_sync_debug_mode("error" if call else "default")
        try:
            results = differentiate(selection_attention, *tensors, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        first = first or set(kernel_cache._jobs)
        assert set(kernel_cache._jobs) == first
        if call % 20 == 19:
            arrays, options = jax.tree.map(to_numpy, (tensors, options))
            judge(Problem(*arrays, None, options), jax.tree.map(to_numpy, results))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "draw", [lambda **x: packed([0, 50, 200], **x), lambda **x: dense(70, 200, **x)], ids=["packed", "dense"]
)
def test_a_cuda_graph_follows_its_tensors(draw):
    problem = draw(heads=(4, 2), causal=True, lse_gradient=True, scale=np.float32(0.2), learn=("scale",))
    tensors, options = on_device(problem)
    differentiate(selection_attention, *tensors, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = differentiate(selection_attention, *tensors, **options)
    tensors[0].neg_()
    options["block_indices"].random_(-1, 14)
    options["scale"].fill_(0.1)
    if "cu_seqlens" in options:
        options["cu_seqlens"][1] = 120
    graph.replay()
    expected = differentiate(selection_attention, *tensors, **options)
    assert all(torch.equal(x, expected[name]) for name, x in results.items())
