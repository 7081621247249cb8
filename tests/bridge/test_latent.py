"""Latent values, single chosen tokens, and selection over a cache, through torch_bridge."""

import numpy as np
import pytest
import torch

from tests.bridge.test_direct_plans import empty, integers
from tests.bridge.test_direct_selection import launches, without_a_gpu  # noqa: F401
from tests.bridge.test_selection import BACKEND, on_device, run
from tests.support import selections
from tests.support.direct_offline import compile_for_h100
from tests.support.tensors import DEVICE, assert_tensors_accurate, one_worker, to_numpy
from torch_bridge import flash_attn, paged_attention, selection_attention, varlen_attention
from torch_bridge._runtime.checked_calls import CheckedCall
from torch_bridge._runtime.direct import kernel_cache, launch_plan

pytestmark = one_worker
DIM, V_DIM = (576, 512) if DEVICE == "cuda" else (48, 32)
HEADS, PAGE, LENGTHS = 16, 16, [77, 30, 128]
TOKENS = {"block_size": 1, "assume_unique": True, "causal": True}


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, torch.bfloat16)


def top_k(*rows, keys, choices=24, seed=0):
    """Distinct indices in no order, of which some name no key."""
    ranks = torch.rand(*rows, 1, keys + 2, generator=torch.Generator().manual_seed(seed))
    return (ranks.topk(choices).indices - 1).to(DEVICE, torch.int32)


def plain(q, k, visible, sinks=None):
    """Latent attention in float32, for one sequence and one KV head."""
    scores = (q.float() @ k[:, 0].float().T * q.shape[-1] ** -0.5).masked_fill(~visible[:, None], -torch.inf)
    last = scores.new_full((), -1e30) if sinks is None else sinks[:, None]
    weights = torch.cat([scores, last.expand(*scores.shape[:2], 1)], -1).softmax(-1)
    return weights[..., :-1] @ k[:, 0, :V_DIM].float()


def causal(queries, keys, indices=None):
    key = torch.arange(keys, device=DEVICE)
    visible = key <= key[-queries:, None]
    return visible if indices is None else visible & (indices[:, 0, :, None] == key).any(1)


def assert_close(actual, expected):
    """Within a few roundings to bfloat16. The kernels' own tests judge them more finely."""
    for x, y in zip(actual, expected, strict=True):
        assert x.shape == y.shape and (x.float() - y.float()).norm() <= 0.015 * y.float().norm()


def with_gradients(function, d_out, *leaves):
    out = function(*(leaves := [x.detach().requires_grad_() for x in leaves]))
    return out.detach(), *torch.autograd.grad(out, leaves, d_out.to(out.dtype))


@pytest.mark.parametrize("form", ["dense", "packed and compiled"])
def test_the_gradient_of_latent_values_reaches_the_keys(form, transport):
    def attend(q, k):
        if form == "dense":
            return flash_attn(q, k, None, v_dim=V_DIM, causal=True)
        return varlen_attention(q, k, None, offsets, v_dim=V_DIM, causal=True)

    q, k, d_out = normal(70, 2, DIM), normal(70, 1, DIM, seed=1), normal(70, 2, V_DIM, seed=2)
    offsets = torch.tensor([0, 70], dtype=torch.int32, device=DEVICE)
    function = (
        attend if form == "dense" else torch.compile(attend, fullgraph=True, dynamic=True, backend=BACKEND)
    )
    expected = with_gradients(lambda q, k: plain(q, k, causal(70, 70)), d_out, q, k)
    assert_close(with_gradients(function, d_out, q, k), expected)


def token_problem(seed=0):
    """The function, the plain one, and `(d_out, q, k, sinks)`. Both read the `indices`."""
    indices = top_k(20, keys=90, seed=seed)

    def attend(q, k, sinks, **options):
        return selection_attention(q, k, None, indices, None, v_dim=V_DIM, sinks=sinks, **TOKENS, **options)

    tensors = normal(20, HEADS, V_DIM), normal(20, HEADS, DIM, seed=1), normal(90, 1, DIM, seed=2)
    tensors += (normal(HEADS, seed=3).float() + 2,)
    return attend, lambda q, k, sinks: plain(q, k, causal(20, 90, indices), sinks), tensors, indices


@pytest.mark.parametrize("compiled", [False, True])
def test_chosen_tokens_of_a_latent_with_learned_sinks(compiled, transport):
    attend, expected, tensors, _ = token_problem()
    attend = torch.compile(attend, fullgraph=True, backend=BACKEND) if compiled else attend
    assert_close(with_gradients(attend, *tensors), with_gradients(expected, *tensors))


@pytest.mark.gpu
def test_deterministic_algorithms_give_a_gathered_backward_the_same_bits():
    attend, expected, tensors, _ = token_problem()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (with_gradients(attend, *tensors) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert_close(first, with_gradients(expected, *tensors))


@pytest.mark.parametrize("block_size", [4, 128])
def test_packed_keys_of_their_own_and_the_sink_in_the_maximum(block_size, transport):
    options = {"heads": (4, 2), "block_size": block_size, "causal": True, "sinks": np.float32([0, 1, 2, 9])}
    problem = selections.packed([1, 9, 30], [0, 200, 230], tokens=33, learn=("sinks",), **options)
    selections.judge(problem, run(selections.poisoned(problem)))
    if block_size == 4:
        tensors, options = on_device(problem)
        del options["learn"]
        _, m, total = selection_attention(*tensors[:3], **options, return_stats=True)
        selections.judge_stats(problem, to_numpy(m), to_numpy(total))


def decode_problem(q_len):
    """q, and the other positional arguments of `paged_attention`."""
    table = torch.randperm(24, generator=torch.Generator().manual_seed(0)).view(3, 8).to(DEVICE, torch.int32)
    lengths = torch.tensor(LENGTHS, dtype=torch.int32, device=DEVICE)
    return normal(3, q_len, HEADS, DIM), normal(24, PAGE, 1, DIM, seed=1), None, table, lengths


def plain_decode(q, cache, _, table, lengths, indices=None):
    keys = [cache[pages.long()].flatten(0, 1)[:n] for pages, n in zip(table, lengths.tolist(), strict=True)]
    chosen = [None] * len(q) if indices is None else indices
    return [plain(x, k, causal(len(x), len(k), own)) for x, k, own in zip(q, keys, chosen, strict=True)]


@pytest.mark.parametrize("q_len", [2, 9])  # Over DLPack, the latter are packed.
def test_selection_over_a_cache_with_counts_and_repeats(q_len, transport):
    operands, indices = decode_problem(q_len), top_k(3, q_len, keys=128)
    indices[..., 1] = indices[..., 0]
    counts = torch.tensor([[[24]], [[20]], [[3]]], device=DEVICE)
    options = {"block_indices": indices.long(), "block_counts": counts, "block_size": 1, "causal": True}
    attend = (
        torch.compile(paged_attention, fullgraph=True, backend=BACKEND) if q_len == 2 else paged_attention
    )
    counted = indices.masked_fill(torch.arange(24, device=DEVICE) >= counts[..., None], -1)
    assert_close(attend(*operands, v_dim=V_DIM, **options), plain_decode(*operands, counted))


@pytest.mark.gpu
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_captured_decode_follows_its_tensors(is_sparse):
    operands, indices = decode_problem(2), top_k(3, 2, keys=128) if is_sparse else None
    options = {"v_dim": V_DIM, **({"block_indices": indices, **TOKENS} if is_sparse else {"causal": True})}
    paged_attention(*operands, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = paged_attention(*operands, **options)
    operands[0].neg_()
    operands[4].copy_(torch.tensor([128, 65, 40]))
    if is_sparse:
        indices.copy_(top_k(3, 2, keys=128, seed=1))
    graph.replay()
    assert_close(out, plain_decode(*operands, indices))


@pytest.mark.gpu
def test_a_captured_training_step_on_chosen_tokens_follows_its_tensors():
    attend, expected, tensors, indices = token_problem()
    with_gradients(attend, *tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = with_gradients(attend, *tensors)
    tensors[1].neg_()
    indices.copy_(top_k(20, keys=90, seed=1))
    graph.replay()
    assert_close(results, with_gradients(expected, *tensors))


@pytest.mark.gpu
def test_head_dim_512_is_launched_directly(monkeypatch):
    monkeypatch.setattr("torch_bridge._runtime.xla.dlpack.run", None)
    q, k, v, d_out = (normal(2, 150, 2, 512, seed=seed) for seed in range(4))
    results = with_gradients(lambda *x: flash_attn(*x, causal=True), d_out, q, k, v)
    assert_tensors_accurate(
        dict(zip(("out", "dq", "dk", "dv"), results, strict=True)), q, k, v, d_out, causal=True
    )


def decode(batch, q_len, width=8, heads=128, **options):
    q, cache = empty(batch, q_len, heads, 576), empty(99, 64, 1, 576)
    return paged_attention(q, cache, None, integers(batch, width), integers(batch), v_dim=512, **options)


def sparse_decode(batch, q_len, choices=2048):
    return decode(batch, q_len, block_indices=integers(batch, q_len, 1, choices), **TOKENS)


def train(function, batch, queries, heads, dim, *rest, **options):
    q, k = (
        empty(batch, queries, heads, dim).requires_grad_(),
        empty(batch, 4 * queries, 1, dim).requires_grad_(),
    )
    out = function(q, k, None, *rest, v_dim=512, **options)
    return torch.autograd.grad(out, (q, k), torch.empty_like(out))


CALLS = {
    "decode": lambda b, n: decode(b, n, width=b + n, causal=True),
    "decode, 16 heads": lambda b, n: decode(b, n, width=b + n, heads=16),
    "sparse decode": lambda b, n: sparse_decode(b, n, choices=3 if n == 3 else 2048 // n + 1),
    "tokens": lambda b, n: train(
        selection_attention, b, n, 128, 576, integers(b, n, 1, n + 1), None, **TOKENS
    ),
    "dense": lambda b, n: train(flash_attn, b, n, 4, 576, causal=True, deterministic=True),
}


@pytest.fixture
def planned(launches, monkeypatch):  # noqa: F811
    """The launches of calls on the meta device."""
    with monkeypatch.context() as patch:
        patch.setattr(launch_plan, "empty_strided_cuda", lambda shape, _, dtype: empty(*shape, dtype=dtype))
        yield launches


@without_a_gpu
@pytest.mark.parametrize("call", CALLS)
def test_the_first_call_asks_for_the_kernels_of_all_sizes(call, planned, monkeypatch):
    monkeypatch.delenv("JAXFLASH_COMPILE_AHEAD")
    CALLS[call](2, 3)
    first = set(kernel_cache._jobs)
    for batch in (1, 5, 64, 300, 3000):
        for queries in (1, 2, 7, 40, 700, 5000):
            CALLS[call](batch, queries)
    assert {kernel for kernel, *_ in planned} <= first and len(first) < 32


@without_a_gpu
def test_unique_indices_go_straight_to_the_kernels(planned, monkeypatch):
    def attend(indices):
        planned.clear()
        decode(4, 2, block_indices=indices, **TOKENS)
        q, k = empty(4, 2, 128, 576), empty(4, 300, 1, 576)
        selection_attention(q, k, None, indices, None, v_dim=512, **TOKENS)
        return [*planned]

    first = attend(integers(4, 2, 1, 64))
    assert attend(integers(4, 2, 1, 128)[..., ::2]) == first  # These are copied.
    monkeypatch.setattr(CheckedCall, "call", None)
    assert attend(integers(4, 2, 1, 64)) == first


@pytest.mark.slow
@without_a_gpu
@pytest.mark.parametrize("call", ["decode", "sparse decode", "tokens"])
def test_kernels_compile_cleanly(call, planned, clean_kernels):
    CALLS[call](64, 1 if "decode" in call else 1024)
    for kernel in dict.fromkeys(kernel for kernel, *_ in planned):
        compile_for_h100(kernel)
    assert any("wgmma" in x.ptx for x in clean_kernels())


@pytest.mark.slow
@without_a_gpu
def test_chosen_tokens_in_the_interpreter():
    from tests.support.direct_interpreter import interpreted_gpu

    _, _, (d_out, q, k, sinks), indices = token_problem()
    indices, tensors = indices[-2:], (d_out[-2:], q[-2:], k, sinks)
    with interpreted_gpu():
        results = with_gradients(
            lambda q, k, sinks: selection_attention(
                q, k, None, indices, None, v_dim=V_DIM, sinks=sinks, **TOKENS
            ),
            *tensors,
        )
    assert_close(results, with_gradients(lambda q, k, x: plain(q, k, causal(2, 90, indices), x), *tensors))
