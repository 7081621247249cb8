"""Direct launch on a GPU: one wait for all sizes, no copies, graphs and threads."""

import collections
import functools
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import jaxflash
import torch_bridge
from tests.bridge.test_memory import LAYOUTS
from tests.support.accuracy import assert_within_rule
from tests.support.direct_interpreter import forget_plans
from tests.support.tensors import (
    HEADS,
    KV_HEADS,
    assert_same,
    assert_tensors_accurate,
    differentiate,
    inputs,
    to_numpy,
)
from torch_bridge import append_kv, flash_attn, paged_attention, plan_paged, varlen_attention
from torch_bridge._adapters import no_autograd
from torch_bridge._runtime import admission, driver
from torch_bridge._runtime.direct import kernel_cache, steps
from torch_bridge._runtime.xla import dlpack

pytestmark = pytest.mark.gpu
on_each_set = pytest.mark.parametrize("kernels", [None, "ampere"])


def integers(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def plain_attention(q, k, v, return_lse, bias=0, mask=True, segment_ids=None, kv_starts=None):
    """Causal, in the dtype of q."""
    k, v = (x.repeat_interleave(q.shape[-2] // k.shape[-2], -2) for x in (k, v))
    scores = (torch.einsum("...qhd,...khd->...hqk", q * q.shape[-1] ** -0.5, k) + bias).to(q.dtype)
    seen = (
        torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).tril(k.shape[-3] - q.shape[-3])
        & mask
    )
    if segment_ids is not None:
        q_ids, kv_ids = segment_ids[0][..., None, :, None], segment_ids[1][..., None, None, :]
        seen = seen & (q_ids == kv_ids) & (q_ids >= 0)
    if kv_starts is not None:
        seen = seen & (torch.arange(k.shape[-3], device=q.device) >= kv_starts[:, None, None, None])
    scores = scores.masked_fill(~seen, -torch.inf)
    weights = scores.masked_fill(~seen.any(-1, keepdim=True), 0).softmax(-1) * seen
    return torch.einsum("...hqk,...khd->...qhd", weights, v), scores.logsumexp(-1).mT


def assert_causal(results, *tensors, **options):
    """Judges by a reference that, unlike JAX's, does not compile for each shape."""
    wide = {name: options[name].float() for name in options.get("learn", ())}
    exact = differentiate(plain_attention, *(x.float() for x in tensors), **options | wide)
    plain = differentiate(plain_attention, *tensors, **options)
    for name, x in results.items():
        floor = torch.finfo(tensors[0].dtype).eps * max(exact[name].nan_to_num(0, 0, 0).abs().max().item(), 1)
        assert_within_rule(*map(to_numpy, (x, exact[name], plain[name])), floor=floor, name=name)


def random_inputs(q_rows, kv_rows, dim=64):
    tails = (HEADS, dim), (KV_HEADS, dim), (KV_HEADS, dim), (HEADS, dim)
    shapes = zip((q_rows, kv_rows, kv_rows, q_rows), tails, strict=True)
    return [torch.randn(*rows, *tail, dtype=torch.bfloat16, device="cuda") for rows, tail in shapes]


@pytest.fixture
def waits(monkeypatch, caplog, tmp_path):
    """As in a new process with a cold cache. Tells whether a call has waited since it last told."""
    monkeypatch.delenv("JAXFLASH_COMPILE_AHEAD")
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(tmp_path))
    forget_plans(monkeypatch)
    torch.manual_seed(0)

    def has_waited():
        found = any("torch_bridge waits for" in message for message in caplog.messages)
        caplog.clear()
        return found

    return has_waited


def finish_the_background():
    for job in [*kernel_cache._jobs.values()]:
        if job.urgency is not None:
            job.wait()


def log_uniform(draw, most):
    return round(most ** draw.random())


@pytest.mark.parametrize(("dim", "kernels"), [(64, None), (128, None), (128, "ampere")])
def test_200_dense_shapes_wait_only_at_first(waits, dim, kernels):
    draw = random.Random(dim)
    for call in range(200):
        keys = draw.randint(1, 7000) if call % 2 else log_uniform(draw, 7000)
        queries, batch = draw.choice([keys, log_uniform(draw, keys)]), log_uniform(draw, 8000 // keys + 1)
        tensors = random_inputs((batch, queries), (batch, keys), dim)
        results = differentiate(flash_attn, *tensors, causal=True, backend=kernels)
        assert waits() == (call == 0), (batch, queries, keys)
        if call % 5 == 0:
            assert_causal(results, *tensors)
        if call == 100:  # From the general kernels to each shape's own.
            finish_the_background()


@pytest.mark.parametrize(("batch", "length", "dim"), [(7, 1541, 64), (2, 3100, 128)])
def test_head_groups_of_many_waves_prepare_and_round_each_other(batch, length, dim):
    """Each run finds the last one's sums and counters in its scratch memory."""
    for _ in range(3):
        tensors = torch.randn(batch, length, 4, 20, dim, dtype=torch.bfloat16, device="cuda").unbind(2)
        assert_causal(differentiate(flash_attn, *tensors, causal=True), *tensors)


@on_each_set
def test_hard_case_20_new_offsets_wait_for_neither_compiler_nor_device(waits, kernels):
    attend = functools.partial(varlen_attention, causal=True, backend=kernels)
    draw = random.Random(0)
    for call in range(200):
        lengths = [log_uniform(draw, 3000) for _ in range(log_uniform(draw, 40))]
        offsets = integers([0, *lengths], torch.int64).cumsum(0)
        tensors = random_inputs(*[(sum(lengths),)] * 2)
        torch.cuda.set_sync_debug_mode("error" if call else "default")
        try:
            results = differentiate(attend, *tensors, cu_seqlens_q=offsets)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert waits() == (call == 0), lengths
        if call % 10 == 0:
            last = slice(-lengths[-1], None)
            assert_causal({name: x[last] for name, x in results.items()}, *(x[last] for x in tensors))


@pytest.mark.parametrize(("page_size", "kernels"), [(16, None), (None, None), (16, "ampere")])
def test_new_caches_wait_for_nothing(waits, page_size, kernels):
    draw = random.Random(1)
    for call in range(200):
        keys, batch = log_uniform(draw, 9000), log_uniform(draw, 70)
        queries, size = log_uniform(draw, min(keys, 100)), page_size or keys + 3
        q, k, v, d_out = random_inputs((batch, queries), (batch, keys))
        width, lengths = -(-keys // size), integers([keys] * batch)
        table = torch.randperm(batch * width, device="cuda").view(batch, width) if page_size else None
        cache = q.new_full((2, batch * width, size, *k.shape[2:]), torch.nan)
        append_kv(k, v, cache, None, table, lengths)
        out = paged_attention(q, cache, None, table, lengths, causal=True, backend=kernels)
        assert waits() == (call == 0), (batch, queries, keys)
        finish_the_background()  # A paged call has no general kernels.
        if call % 5 == 0:
            assert_causal({"out": out[-1]}, *(x[-1] for x in (q, k, v, d_out)))


def blocky(*shape):
    """A mask in which some blocks are empty, some full and some mixed."""
    *outer, rows, columns = shape
    share = torch.rand(*outer, -(-rows // 150), -(-columns // 150), device="cuda") * 3 - 1
    share = share.repeat_interleave(150, -2).repeat_interleave(150, -1)[..., :rows, :columns]
    return torch.rand(shape, device="cuda") < share


def documents(batch, queries, keys):
    ids = (torch.rand(batch, keys, device="cuda") < 1 / 300).cumsum(-1) - 1
    return ids[:, -queries:], ids


def bias(*shape, dtype=torch.bfloat16):
    return {"bias": torch.randn(shape, dtype=dtype, device="cuda"), "learn": ["bias"]}


def starts(batch, keys):
    return {"kv_starts": torch.randint(keys, (batch,), device="cuda")}


TABLES = {
    "bias of heads": lambda b, q, k: bias(HEADS, q, k),
    "whole bias, kv_starts": lambda b, q, k: bias(b, HEADS, q, k, dtype=torch.float32) | starts(b, k),
    "bias of keys, mask of queries": lambda b, q, k: bias(b, 1, 1, k) | {"mask": blocky(b, 1, q, 1)},
    "shared mask": lambda b, q, k: {"mask": blocky(q, k)},
    "whole mask, kv_starts": lambda b, q, k: {"mask": blocky(b, HEADS, q, k)} | starts(b, k),
    "expanded mask of keys": lambda b, q, k: {"mask": blocky(b, 1, 1, k).expand(b, HEADS, q, k)},
    "segments": lambda b, q, k: {"segment_ids": documents(b, q, k)},
    "segments, mask, kv_starts": lambda b, q, k: (
        {"segment_ids": documents(b, q, k), "mask": blocky(q, k)} | starts(b, k)
    ),
}


@pytest.mark.parametrize("tables", TABLES)
def test_tables_of_new_sizes_wait_for_nothing(waits, tables):
    for call, (batch, queries, keys) in enumerate(
        [(2, 577, 577), (3, 2, 31), (5, 256, 1024), (1, 1001, 9000)]
    ):
        tensors, options = (
            random_inputs((batch, queries), (batch, keys)),
            TABLES[tables](batch, queries, keys),
        )
        results = differentiate(flash_attn, *tensors, causal=True, **options)
        assert waits() == (call == 0), (batch, queries, keys)
        assert_causal(results, *tensors, **options)


def test_padding_and_new_numbers_wait_for_nothing(waits):
    tensors, key = inputs((2, 300)), torch_bridge.draw_dropout_key("cuda")
    for call, (lengths, left, scale, rate) in enumerate([(None, 100, 0.125, 0.1), ([300, 7], 3, 0.4, 0.5)]):
        options = {"window": (left, 0), "scale": scale, "dropout_rate": rate, "dropout_key": key}
        options |= {"kv_lengths": integers(lengths)} if lengths else {}
        results = differentiate(flash_attn, *tensors, **options)
        assert waits() == (call == 0)
        assert_tensors_accurate(results, *tensors, **options)


def test_a_capture_on_a_cold_cache_waits_for_the_calls_own_kernels(waits):
    """In a process of its own, since one in which JAX has opened the GPU survives no long capture."""
    subprocess.run([sys.executable, "-c", COLD_CAPTURE], cwd=Path(__file__).parents[2], check=True)


COLD_CAPTURE = """
import torch, torch_bridge
q, k, v, d_out = (torch.randn(2, 2000, 4, 64, dtype=torch.bfloat16, device="cuda") for _ in range(4))
def step():
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = torch_bridge.flash_attn(*leaves, causal=True)
    return out.detach(), *torch.autograd.grad(out, leaves, d_out)
torch.cuda.synchronize()
with torch.cuda.stream(torch.cuda.Stream()):
    stood_in = step()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    results = step()
graph.replay()
assert torch.equal(results[0], step()[0])
torch.testing.assert_close(results, stood_in, atol=0.03, rtol=0.02)
"""


@pytest.mark.parametrize(("of_bias", "of_mask"), [((2, 1), (3,)), ((2, 3), (2, 1)), ((1, 1), (2, 3))])
def test_tables_with_several_batch_axes_can_be_captured(of_bias, of_mask):
    tensors, options = (
        inputs((2, 3, 150)),
        bias(*of_bias, HEADS, 150, 150) | {"mask": blocky(*of_mask, 1, 150, 150)},
    )
    options["segment_ids"] = documents(3, 150, 150)
    graph, results = captured(lambda: differentiate(flash_attn, *tensors, causal=True, **options))
    graph.replay()
    assert_causal(results, *tensors, **options)


def kernels_run_by(call):
    call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


@pytest.mark.parametrize("layout", ["transposed", "fused"])
@pytest.mark.parametrize("rows", [(200, 200), (2000, 2000), (3, 2000)])
def test_views_are_read_without_a_copy(layout, rows):
    tensors = [LAYOUTS[layout](x) for x in random_inputs(*((2, n) for n in rows))]
    names = [x.name for x in kernels_run_by(lambda: differentiate(flash_attn, *tensors, causal=True))]
    assert names and all(name.startswith("jaxflash") for name in names), names
    assert_causal(differentiate(flash_attn, *tensors, causal=True), *tensors)


@pytest.mark.parametrize("rows", [(200, 200), (2000, 2000), (3, 2000)])
def test_results_go_into_buffers_of_any_strides(rows):
    q, k, v, d_out = tensors = random_inputs(*((2, n) for n in rows))
    out, dq, dk, dv = (
        LAYOUTS[name](x * torch.nan)
        for name, x in zip(("transposed", "fused") * 2, (q, q, k, v), strict=True)
    )
    lse = q.new_empty((2, HEADS, rows[0]), dtype=torch.float32).mT
    no_autograd.forward(q, k, v, into=(out, lse), causal=True)
    no_autograd.backward(q, k, v, out, lse, d_out, into=(dq, dk, dv), causal=True)
    assert_causal({"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}, *tensors)


@pytest.mark.parametrize("order", [(0, 2, 1, 3), (1, 0, 2, 3), "fused by page"])
def test_a_cache_may_have_any_order_of_axes(order):
    q, k, v, d_out = random_inputs((3, 2), (3, 40))
    shape = 9, 16, *k.shape[2:]
    if order == "fused by page":
        cache = q.new_full((9, 2, *shape[1:]), torch.nan).unbind(1)
    else:
        cache = [q.new_full([shape[i] for i in order], torch.nan).permute(order) for _ in "kv"]
    places = integers([[8, 1, 2], [3, 7, 5], [6, 4, 0]]), integers([40] * 3)
    append_kv(k, v, *cache, *places)
    assert_causal({"out": paged_attention(q, *cache, *places, causal=True)}, q, k, v, d_out)


APPENDS = {
    "packed, padded, interleaved": lambda: {
        "page_table": integers([[4, 1], [0, 9], [2, 3]]),
        "kv_lengths": integers([7, 9, 3]),
        "cu_seqlens_q": integers([1, 4, 9, 11]),
        "kv_starts": integers([5, 0, 0]),
        "rotary_interleaved": True,
        "rotary_first_column": 130,
    },
    "slots and positions": lambda: {
        "slots": integers([3, -1, 9, 40, 0, 39, 17, 18, 19, 20, 21, 22], torch.int64),
        "positions": integers([0, 1, 2, 3, 99, 5, -1, 7, 8, 2, 2, 2]),
        "k_descale": torch.tensor([0.5, 2**-9], device="cuda"),
    },
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float8_e4m3fn])
@pytest.mark.parametrize("places", APPENDS)
def test_the_append_kernel_writes_what_jax_writes(places, dtype):
    """Whole numbers leave nothing to rounding."""
    q, k, v, _ = ((4 * x).round() for x in inputs((12,), dim=192, v_dim=48))
    cos, sin = torch.randint(-2, 3, (2, 9, 24), device="cuda").float()
    options = {"k_descale": 1.0, "v_descale": 1.0} | APPENDS[places]()
    options |= {"q": q.repeat(1, 3, 1)[:, :11], "rotary_cos": cos, "rotary_sin": sin}
    cache = [torch.ones(5, 8, *x.shape[1:], device="cuda").to(dtype) for x in (k, v)]
    on_device = functools.partial(
        jax.tree.map, lambda x: jnp.asarray(to_numpy(x)) if torch.is_tensor(x) else x
    )
    expected = jaxflash.append_kv(*on_device((k, v, *cache)), **on_device(options))
    for ours, theirs in zip(append_kv(k, v, *cache, **options), expected, strict=True):
        np.testing.assert_array_equal(to_numpy(ours.float()), np.asarray(theirs, np.float32))


def test_no_keys_with_sinks():
    q, k, v, d_out = random_inputs((2, 5), (2, 0))
    options = {"sinks": torch.randn(HEADS, device="cuda"), "q_lengths": integers([5, 2]), "learn": ("sinks",)}
    d_lse = d_out[..., 0].float()
    results = differentiate(flash_attn, q, k, v, d_out, d_lse, **options)
    assert_tensors_accurate(results, q, k, v, d_out, d_lse, **options)


def test_extra_batch_axes_and_none():
    tensors = inputs((2, 3, 50))
    options = {"kv_lengths": integers([[50], [9]]), "alibi_slopes": torch.rand(3, HEADS, device="cuda")}
    results = differentiate(flash_attn, *tensors, learn=["alibi_slopes"], **options)
    assert_tensors_accurate(results, *tensors, learn=("alibi_slopes",), **options)
    tensors = inputs((50,))
    assert_causal(differentiate(flash_attn, *tensors, causal=True), *tensors)


def captured(step):
    """Warms up on a side stream, and returns the graph and what the step returned in it."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        return graph, step()


@pytest.mark.parametrize(("length", "kernels"), [(300, None), (2000, None), (300, "ampere")])
def test_a_captured_training_step_replays(length, kernels):
    tensors, options = (
        inputs((2, length)),
        {"causal": True, "q_offset": 0, "kv_lengths": integers([length, 77]), "backend": kernels},
    )
    graph, results = captured(lambda: differentiate(flash_attn, *tensors, **options))
    for seed in (1, 2):
        for x, new in zip(tensors, inputs((2, length), seed=seed), strict=True):
            x.copy_(new)
        options["kv_lengths"][1] += 100
        graph.replay()
        assert_same(results, differentiate(flash_attn, *tensors, **options))


def test_hard_case_22_each_replay_drops_other_weights():
    tensors = inputs()

    def step():
        key = torch_bridge.draw_dropout_key("cuda")
        return (
            key,
            differentiate(flash_attn, *tensors, dropout_rate=0.5, dropout_key=key),
            flash_attn(*tensors[:3], dropout_rate=0.5),
        )

    graph, (key, results, drawn_inside) = captured(step)
    outs = []
    for _ in range(2):
        graph.replay()
        outs += results["out"].clone(), drawn_inside.clone()
        assert_tensors_accurate(results, *tensors, dropout_rate=0.5, dropout_key=key)
    assert not torch.equal(outs[0], outs[2]) and not torch.equal(outs[1], outs[3])


@on_each_set
def test_hard_case_23_a_captured_decode_step_replays_with_longer_sequences(kernels):
    q, k, v, d_out = random_inputs((2, 1), (2, 16384))
    cache = torch.stack([k, v]).view(2, 2048, 16, *k.shape[2:]).clone()
    table, lengths = torch.arange(2048, device="cuda").view(2, -1), integers([3, 1])
    new_k, new_v = k[:, :1].clone(), v[:, :1].clone()

    def step():
        plan = plan_paged(lengths, heads=HEADS, kv_heads=KV_HEADS)
        append_kv(new_k, new_v, cache, None, table, lengths)
        return paged_attention(q, cache, None, table, lengths, plan=plan, backend=kernels)

    graph, out = captured(step)
    for now in ([16384, 700], [5, 9000]):
        cache.copy_(torch.stack([k, v]).view(cache.shape))
        lengths.copy_(integers(now))
        graph.replay()
        for i, n in enumerate(now):
            keys, values = (torch.cat([x[i, : n - 1], new[i]]) for x, new in ((k, new_k), (v, new_v)))
            assert_causal({"out": out[i]}, q[i], keys, values, d_out[i])


def test_threads_compile_and_call_at_once():
    problems = [inputs((1 + i % 3, 40 + 90 * i), dim=80, v_dim=80) for i in range(8)]
    torch.cuda.synchronize()

    def work(tensors):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [differentiate(flash_attn, *tensors, causal=True) for _ in range(20)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(8) as threads:
        for tensors, results in zip(problems, threads.map(work, problems), strict=True):
            assert_causal(results[0], *tensors)
            for x in results:
                assert_same(x, results[0])


def test_the_tensors_device_is_honoured():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tensors = inputs(device="cuda:1")
    assert_causal(differentiate(flash_attn, *tensors, causal=True), *tensors)
    assert torch.cuda.current_device() == 0


@pytest.mark.hopper
def test_the_carve_out_of_multiprocessors_shrinks_the_grids(monkeypatch):
    tensors, grids, bind = inputs((16, 1024)), [], steps.bind
    forget_plans(monkeypatch)
    monkeypatch.setattr(steps, "bind", lambda x, chip: grids.append((x.warpgroups, x.grid)) or bind(x, chip))
    torch._C._set_sm_carveout_experimental(32)
    try:
        results = differentiate(flash_attn, *tensors, causal=True)
    finally:
        torch._C._set_sm_carveout_experimental(None)
    num_sms = torch.cuda.get_device_properties().multi_processor_count
    assert {grid for warpgroups, grid in grids if warpgroups} == {num_sms - 32}
    assert_causal(results, *tensors)


def test_a_failed_trial_falls_back_to_dlpack_until_one_succeeds(monkeypatch):
    forget_plans(monkeypatch)
    monkeypatch.setattr(admission, "_decided", {})
    monkeypatch.setattr(admission, "_asked", collections.Counter())
    tensors = inputs()
    with monkeypatch.context() as broken, pytest.warns(jaxflash.FallbackWarning, match="a trial") as seen:
        broken.setattr(kernel_cache, "Function", None)
        results = [differentiate(flash_attn, *tensors, causal=True) for _ in range(2)]
    assert sum(x.category is jaxflash.FallbackWarning for x in seen) == 1 and not kernel_cache._functions
    results += [differentiate(flash_attn, *tensors, causal=True) for _ in range(8)]
    assert len(kernel_cache._functions) > 1
    for x in (results[0], results[-1]):
        assert_causal(x, *tensors)


def test_hard_case_28_a_refused_launch_raises():
    """A wait for the GPU ruins a capture, after which the driver takes no launch on that stream."""
    subprocess.run([sys.executable, "-c", RUINED_CAPTURE], cwd=Path(__file__).parents[2], check=True)


RUINED_CAPTURE = """
import os, pytest, torch, torch_bridge
q = torch.randn(2, 72, 4, 64, dtype=torch.bfloat16, device="cuda")
torch_bridge.flash_attn(q, q, q)
torch.cuda.set_stream(torch.cuda.Stream())
torch.cuda.CUDAGraph.capture_begin(graph := torch.cuda.CUDAGraph())
torch_bridge.flash_attn(q, q, q)  # The allocator keeps its memory for the next call.
with pytest.raises(RuntimeError):
    torch.cuda.synchronize()
with pytest.raises(RuntimeError, match="kernel jaxflash_.*CUDA_ERROR_STREAM_CAPTURE_INVALIDATED"):
    torch_bridge.flash_attn(q, q, q)
os._exit(0)
"""


def current_context():
    return int(driver.call("cuCtxGetCurrent"))


@pytest.mark.usefixtures("transport")
def test_hard_case_36_a_green_context_serves_and_stays():
    tensors, primary = inputs((2, 1000)), current_context()
    torch.cuda.synchronize()
    green = torch.cuda.GreenContext.create(num_sms=16, device_id=0)
    green.set_context()
    try:
        context = current_context()
        with torch.autograd.set_multithreading_enabled(False):  # The backward then runs in this thread too.
            results = differentiate(flash_attn, *tensors, causal=True)
        assert current_context() == context != primary
        torch.cuda.current_stream().synchronize()
    finally:
        green.pop_context()
    assert_causal(results, *tensors)


def test_dlpack_keeps_the_order_of_a_green_contexts_default_stream():
    def slowly_add(count, x):
        return [jax.lax.fori_loop(0, count, lambda _, y: y + 1, x)]

    x, green = torch.zeros(2**26, device="cuda"), torch.cuda.GreenContext.create(num_sms=16, device_id=0)
    torch.cuda.synchronize()
    green.set_context()
    try:
        for start in range(4):
            torch.cuda._sleep(10**8 * (start % 2))  # The operand comes late, or else the result does.
            assert dlpack.run(slowly_add, 200, x.fill_(start))[0][-1].item() == start + 200
    finally:
        green.pop_context()


WITHOUT_JAX = """
import torch, torch_bridge
from jax._src import xla_bridge
q = torch.randn(2, 300, 4, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
torch_bridge.flash_attn(q, q, q, sinks=q[0, 0, :, 0], dropout_rate=0.1).sum().backward()
cache, plan = q.detach().clone(), torch_bridge.plan_paged([7, 300], heads=4, kv_heads=4)
torch_bridge.append_kv(q[:, :1], q[:, :1], cache, cache.clone(), None, [7, 300])
torch_bridge.paged_attention(q[:, :1], cache, cache, None, [7, 300], plan=plan)
torch.cuda.synchronize()
assert not xla_bridge.backends_are_initialized()
"""


def test_jax_never_opens_the_gpu():
    environment = {name: x for name, x in os.environ.items() if not name.startswith(("XLA", "JAX_"))}
    subprocess.run(
        [sys.executable, "-c", WITHOUT_JAX], env=environment, cwd=Path(__file__).parents[2], check=True
    )
