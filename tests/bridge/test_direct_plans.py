"""Which launches a call makes, and when it waits. No kernel is compiled or run."""

import contextlib
import gc
import operator
import random
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from jaxflash._aot.workers import Urgency
from jaxflash._base.dynamic_size import Size, is_fixed
from tests.support.direct_interpreter import forget_plans, keep_to_general_kernels, pretended_gpu
from torch_bridge import append_kv, flash_attn, flash_attn_with_kvcache, paged_attention, varlen_attention
from torch_bridge._adapters import no_autograd
from torch_bridge._runtime import autograd, checked_calls, serving, transport
from torch_bridge._runtime.direct import kernel_cache, launch_plan, operands, steps
from torch_bridge._runtime.formulas import Formulas


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def integers(*shape):
    return empty(*shape, dtype=torch.int32)


def train(function, q_rows, kv_rows, *offsets, **options):
    leaves = [
        empty(*rows, heads, 64).requires_grad_() for rows, heads in ((q_rows, 8), (kv_rows, 2), (kv_rows, 2))
    ]
    out = function(*leaves, *offsets, **options)
    return out, *torch.autograd.grad(out, leaves, torch.empty_like(out))


def dense(batch, rows, **options):
    return train(flash_attn, (batch, rows), (batch, rows), causal=True, **options)


def padding(batch):
    return {"kv_starts": integers(batch), "kv_lengths": integers(batch), "q_offset": 0}


@pytest.fixture
def launched(monkeypatch):
    """Each launch so far. On the meta device every tensor is at address 0."""
    monkeypatch.delenv("JAXFLASH_COMPILE_AHEAD")
    launches = []
    with pretended_gpu(lambda *launch: launches.append(launch)):
        monkeypatch.setattr(
            launch_plan, "empty_strided_cuda", lambda shape, _, dtype: empty(*shape, dtype=dtype)
        )
        yield launches
        monkeypatch.undo()


def taken(launched):
    """The kernels since the last call."""
    kernels = [kernel for kernel, *_ in launched]
    launched.clear()
    return kernels


def finish_the_background():
    for job in kernel_cache._jobs.values():
        if job.urgency is not None:
            job.wait()


def waits(caplog):
    messages = caplog.messages
    caplog.clear()
    return messages


@pytest.mark.parametrize("first", [{}, padding(2)], ids=["unpadded", "padded"])
def test_only_the_first_step_waits(first, launched, caplog):
    dense(2, 300, **first)
    general = set(taken(launched))
    assert [("jaxflash_forward" in x, "new to the kernel cache" in x) for x in waits(caplog)] == [
        (1, 1),
        (0, 1),
    ]
    draw = random.Random(0)
    for _ in range(60):
        batch, rows = (round(most ** draw.random()) for most in (64, 50_000))
        dense(batch, rows, **draw.choice([{}, padding(batch), {"q_lengths": integers(batch)}]))
        assert set(taken(launched)) == general
    assert not waits(caplog)


def test_its_own_kernels_take_over_once_they_are_compiled(launched, caplog, monkeypatch):
    dense(2, 4096)
    general = taken(launched)
    finish_the_background()
    waits(caplog)
    dense(2, 4096)
    own = taken(launched)
    assert own != general and not waits(caplog)
    forget_plans(monkeypatch)
    monkeypatch.setenv("JAXFLASH_COMPILE_AHEAD", "0")
    dense(2, 4096)
    assert taken(launched) == own and set(kernel_cache._jobs) == set(own)


def test_the_backward_compiles_beside_a_forward_that_trains(launched):
    q = empty(2, 300, 8, 64)
    flash_attn(q, q, q)
    assert not any("backward" in x.launch.name for x in kernel_cache._jobs)
    out = flash_attn(*[q.transpose(0, 1).requires_grad_()] * 3)
    urgent = {kernel for kernel, job in kernel_cache._jobs.items() if job.urgency is Urgency.NOW}
    out.backward(torch.empty_like(out))
    assert set(taken(launched)) == urgent


DEMANDS = {
    "option": ("deterministic", contextlib.nullcontext),
    "setting": (
        "deterministic",
        lambda: mock.patch("torch.are_deterministic_algorithms_enabled", lambda: True),
    ),
    "capture": ("CUDA graph", lambda: mock.patch("torch.cuda.is_current_stream_capturing", lambda: True)),
}


@pytest.mark.parametrize("demand", DEMANDS)
def test_no_kernel_stands_in_where_that_would_last_or_show(demand, launched, caplog):
    dense(2, 4096)
    taken(launched), waits(caplog)
    (reason, context), options = DEMANDS[demand], {"deterministic": demand == "option"}
    with context():
        dense(2, 4096, **options)
        first = taken(launched)
        assert reason in waits(caplog)[0]
        finish_the_background()
        dense(2, 4096, **options)
    assert taken(launched) == first


def test_checkpointing_repeats_a_forward_with_the_same_kernels(launched, caplog):
    q = empty(2, 4096, 8, 64).requires_grad_()
    out = checkpoint(lambda q: flash_attn(q, q, q).sin(), q, use_reentrant=False)
    first = taken(launched)
    finish_the_background()
    out.backward(torch.empty_like(out))
    assert taken(launched)[: len(first)] == first and "checkpointing" in waits(caplog)[0]


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_saved_tensors_that_come_back_as_copies_are_read_with_their_own_strides(order, launched):
    qkv = empty(2, 64, 3, 4, 64).requires_grad_()
    for offloads in order:
        with torch.autograd.graph.saved_tensors_hooks(
            torch.Tensor.contiguous if offloads else lambda x: x, lambda x: x
        ):
            out = flash_attn(*qkv.unbind(2))
        launched.clear()
        out.backward(torch.empty_like(out))
        assert any(qkv.stride(1) in words for *_, words in launched) != offloads


def test_the_backward_of_an_adapter_compiles_early_and_has_a_short_path(launched, monkeypatch):
    q, lse = empty(2, 4096, 8, 64).requires_grad_(), empty(2, 8, 4096, dtype=torch.float32).mT
    no_autograd.forward(q, q, q, into=(out := torch.empty_like(q), lse))
    requested, into = set(kernel_cache._jobs), [torch.empty_like(q) for _ in "qkv"]
    monkeypatch.setattr(transport, "backward", None)
    results = no_autograd.backward(q, q, q, out, lse, out, into=into)
    assert set(kernel_cache._jobs) == requested and all(map(operator.is_, results, into))


@pytest.mark.parametrize("is_row_major", [True, False])
def test_a_paged_call_writes_straight_into_a_row_major_buffer_alone(is_row_major):
    q, cache, words = torch.zeros(2, 1, 8, 64).bfloat16(), torch.zeros(2, 64, 2, 64).bfloat16(), []
    out = torch.empty(2, 1, 8 if is_row_major else 9, 64, dtype=q.dtype)[:, :, :8]
    arguments = dict(q=q, k_pages=cache, v_pages=cache, page_table=None, kv_lengths=torch.ones(2).int())
    with pretended_gpu(lambda kernel, ctas, given: words.extend(given)):
        results = [serving.attend(arguments, (out, None))[0] for _ in range(2)]
    assert all(x is out for x in results) and words.count(out.data_ptr()) == 2 * is_row_major


def test_kernels_of_other_lengths_are_requested_even_if_the_calls_own_are_on_disk(launched, monkeypatch):
    def decode():
        paged_attention(empty(2, 1, 8, 64), *cache(), integers(2, 9), integers(2))

    decode()
    on_disk, wanted = set(taken(launched)), set(kernel_cache._jobs)
    forget_plans(monkeypatch)
    for kernel in on_disk:
        kernel_cache.job_of(kernel).wait()
    decode()
    assert (
        {x for x, job in kernel_cache._jobs.items() if job.urgency is Urgency.AHEAD}
        >= wanted - on_disk
        != set()
    )


def test_a_deterministic_call_has_the_kernels_of_other_lengths_compiled_ahead(launched, caplog):
    dense(1, 100, deterministic=True)
    finish_the_background()
    waits(caplog)
    for batch, rows in ((1, 9000), (64, 2000), (3, 1)):
        dense(batch, rows, deterministic=True)
    assert not waits(caplog)


def test_a_failure_in_the_background_is_reported_once_and_stops_nothing(launched, caplog):
    q = empty(2, 4096, 8, 64)
    flash_attn(q, q, q)
    general = taken(launched)
    next(job for job in kernel_cache._jobs.values() if not job.binary).failure = "out of memory"
    waits(caplog)
    for _ in range(2):
        flash_attn(q, q, q)
    (message,) = waits(caplog)
    assert "out of memory" in message and taken(launched) == general * 2


def test_the_general_kernels_can_be_kept_for_tests_on_a_gpu(launched, monkeypatch):
    dense(2, 4096)
    general = taken(launched)
    keep_to_general_kernels(monkeypatch)
    for _ in range(2):
        dense(2, 4096)
        finish_the_background()
        assert taken(launched) == general


def test_new_windows_scales_and_rates_are_arguments(launched):
    key, words = integers(2), set()
    for window, scale, rate in (((100, 0), 0.125, 0.1), ((7, 0), 3.0, 0.5), ((0, 0), 1e-3, 1.0)):
        dense(2, 300, window=window, scale=scale, dropout_rate=rate, dropout_key=key)
        words.add(tuple(launched[1][2]))
        assert {window[0], np.float32(scale).view(np.int32)} <= set(launched[1][2])
        taken(launched)
        if len(words) == 1:
            kernels = set(kernel_cache._jobs)
    assert set(kernel_cache._jobs) == kernels and len(words) == 3


def test_the_backward_of_a_known_call_goes_straight_to_its_plan(launched, monkeypatch):
    dense(2, 300)
    expected = [*launched]
    monkeypatch.setattr(transport, "backward", None)
    monkeypatch.setattr(checked_calls.CheckedCall, "call", None)
    launched.clear()
    dense(2, 300)
    assert launched == expected


@pytest.mark.parametrize("has_hooks", [False, True])
def test_so_does_that_of_a_call_with_the_maxima_and_it_has_the_same_kernels(has_hooks, launched, monkeypatch):
    def backward(**options):
        train(lambda *qkv: flash_attn(*qkv, return_lse=True, **options)[0], (2, 300), (2, 300))
        return [x for x in taken(launched) if "forward" not in x.launch.name]

    monkeypatch.setenv("JAXFLASH_COMPILE_AHEAD", "0")
    monkeypatch.setattr(transport, "backward", None)
    with (
        torch.autograd.graph.saved_tensors_hooks(*[torch.detach] * 2)
        if has_hooks
        else contextlib.nullcontext()
    ):
        assert backward(return_max=True) == backward() != []


def test_a_saved_tensor_whose_data_was_replaced_is_read_with_its_new_strides(launched):
    for replaces in (False, True):
        q = torch.empty(2, 64, 3, 4, 64, dtype=torch.bfloat16)[:, :, 0].requires_grad_()
        out, stride = flash_attn(q, q, q), q.stride(1)
        if replaces:
            q.data = q.detach().contiguous()
        launched.clear()
        with mock.patch.object(autograd, "_of_qkv", lambda *_: [None] * 3):  # The results have no memory.
            out.backward(torch.empty_like(out))
        assert any(stride in words for *_, words in launched) != replaces


def test_new_lengths_stop_growing_the_heap_and_spare_a_call_in_use(launched, monkeypatch):
    def tracked_after(lengths):
        for rows in lengths:
            dense(2, rows)
            flash_attn(q, q, q)
        launched.clear()
        gc.collect()
        return len(gc.get_objects())

    monkeypatch.setenv("JAXFLASH_COMPILE_AHEAD", "0")
    q = empty(2, 64, 8, 64)
    start = tracked_after(range(1100, 1110))
    in_use = checked_calls.check_attention({"q": q, "k": q, "v": q, "mask": None})[0]
    full = tracked_after(range(1110, 1400))
    assert full - start < 30_000 and tracked_after(range(1400, 1600)) - full < 2000
    assert in_use in checked_calls.remembered.values()


def cache():
    return empty(99, 16, 2, 64), empty(99, 16, 2, 64)


def decode_step(batch, width):
    options = {"cache_seqlens": integers(batch), "block_table": integers(batch, width)}
    options |= dict.fromkeys(("rotary_cos", "rotary_sin"), empty(16 * width, 32))
    return flash_attn_with_kvcache(empty(batch, 1, 8, 64), *cache(), *[empty(batch, 1, 2, 64)] * 2, **options)


CALLS = {
    "dense": lambda b, n: dense(b, n, kv_lengths=integers(b)),
    "one query": lambda b, n: train(flash_attn, (b, 1), (b, n), causal=True, q_offset=n // 2),
    "packed": lambda b, n: train(varlen_attention, (n,), (n,), integers(b + 1), window=(50, 0)),
    "tables": lambda b, n: dense(b, n, bias=empty(8, n, n), mask=empty(b, 1, 1, n, dtype=torch.bool)),
    "paged": lambda b, n: [paged_attention(empty(b, 1, 8, 64), *cache(), integers(b, n), integers(b))],
    "append": lambda b, n: append_kv(*[empty(b, n, 2, 64)] * 2, *cache(), integers(b, n), integers(b)),
    "both": lambda b, n: [decode_step(b, n)],
}


@pytest.mark.parametrize("call", CALLS)
def test_formulas_give_the_launches_that_host_code_would(call, launched, monkeypatch):
    monkeypatch.setenv("JAXFLASH_COMPILE_AHEAD", "0")
    draw, recordings, record = random.Random(0), [], steps.record
    sizes = [(draw.randint(1, 9), draw.randint(1, 400) * 16) for _ in range(60)] + [(1, 1), (2, 0), (1, 16)]
    sizes = [(b, n) for b, n in sizes if n or call not in ("paged", "append", "both")]

    def outcome():
        launched.clear()
        shapes = [[(x.shape, x.stride()) for x in CALLS[call](*each)] for each in sizes]
        return shapes, [*launched]

    monkeypatch.setattr(steps, "record", lambda *given: recordings.append(1) or record(*given))
    by_formula, with_formulas = outcome(), len(recordings)
    forget_plans(monkeypatch)
    monkeypatch.setattr(Formulas, "recall", lambda *_: None)
    monkeypatch.setattr(Formulas, "learn", lambda *_: None)
    assert by_formula == outcome()
    assert with_formulas < 0.6 * (len(recordings) - with_formulas)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            lambda: flash_attn(empty(2, 9, 8, 64), empty(2, 9, 2, 64), empty(2, 8, 2, 64)),
            "k and v may differ",
        ),
        (lambda: flash_attn(empty(2, 9, 8, 64), empty(3, 9, 2, 64), empty(3, 9, 2, 64)), "same batch axes"),
        (
            lambda: flash_attn(empty(2, 9, 8, 64), empty(2, 9, 3, 64), empty(2, 9, 3, 64)),
            "must be a multiple",
        ),
    ],
)
def test_a_formula_excuses_no_bad_shape(bad, message, launched):
    for rows in range(20, 25):
        flash_attn(empty(2, rows, 8, 64), empty(2, rows, 2, 64), empty(2, rows, 2, 64))
    with pytest.raises(ValueError, match=message):
        bad()


def test_a_formula_excuses_no_layout_that_needs_a_copy(launched, monkeypatch):
    monkeypatch.setenv("JAXFLASH_COMPILE_AHEAD", "0")
    copies, readable = [], operands.readable
    monkeypatch.setattr(operands, "readable", lambda x: copies.append(x) or readable(x))
    for rows in range(20, 26):
        flash_attn(*[empty(2, rows, 8, 72)[..., :64]] * 3)
    assert not copies
    for q in (
        empty(2, 30, 8, 68)[..., :64],
        empty(2, 31, 8, 72)[..., 4:68],
        empty(2, 1, 8, 64).expand(2, 32, 8, 64),
    ):
        flash_attn(q, q, q)
        assert copies.pop() is q


FUNCTIONS = {
    "arithmetic": lambda x, y: (x + 2 * y - 1, [-(-x // 4), 7 % (y + 1), abs(x - y)], x / 2),
    "branches": lambda x, y: (min(x, y), x or 5, "small" if y / 2 < 3 else "large", x in (1, y)),
    "types": lambda x, y: (
        is_fixed(x * y),
        is_fixed(Size(x) * y),
        is_fixed(Size(x) % 3),
        isinstance(x / 2, float),
    ),
    "values that leave Python": lambda x, y: (
        len(range(x)),
        int(np.arange(9)[y]),
        (np.arange(3) < x).tolist(),
    ),
    "rare operators": lambda x, y: (x**2, 1 << y, x & y, divmod(9, y + 1), x.bit_length(), f"{y}"),
    "a number inside an object": lambda x, y: (slice(x, 3), {"y": y}),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_formula_is_right_wherever_it_answers(name):
    def function(numbers):
        return FUNCTIONS[name](*numbers)

    formulas, answers = Formulas(), 0
    for numbers in [(3, 4)] * 3 + [(x, y) for x in range(8) for y in range(8)]:
        if (result := formulas.recall(name, numbers)) is None:
            formulas.learn(name, function, numbers, function(numbers))
        else:
            assert result == function(numbers)
            answers += 1
    assert answers > (40 if name in ("arithmetic", "types") else 0)


@pytest.mark.slow
@pytest.mark.newest
def test_the_import_leaves_dynamo_and_pallas_alone():
    program = (
        "import sys, torch_bridge; assert not {'torch._dynamo', 'jax.experimental.pallas'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
