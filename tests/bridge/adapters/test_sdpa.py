"""PyTorch's flash attention operators on these kernels.

PyTorch has them only for CUDA. Without a GPU the same functions are registered for the CPU, where the
operators, their autograd formulas and `varlen_attn` reach them, but `scaled_dot_product_attention` does not.
"""

import functools
import inspect
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint

from tests.support.accuracy import assert_within_rule
from tests.support.tensors import (
    BATCH,
    DEVICE,
    HEADS,
    KV_HEADS,
    ROWS,
    assert_same,
    assert_tensors_accurate,
    inputs,
    normal,
    one_worker,
    to_numpy,
)
from torch_bridge import draw_dropout_key, dropout_mask
from torch_bridge._adapters import no_autograd
from torch_bridge._adapters.sdpa import provider
from torch_bridge._runtime import serving
from torch_bridge._runtime.xla import calls

pytestmark = [
    one_worker,
    pytest.mark.gpu_too,
    pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel"),
]
aten = torch.ops.aten
RATE, TOKENS = 0.25, BATCH * ROWS
OPERATORS = [
    "aten::_flash_attention_forward",
    "aten::_flash_attention_backward",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_backward",
]
VARLEN_TAKES = inspect.signature(varlen_attn).parameters
GROUPED = {"enable_gqa": True} if "enable_gqa" in VARLEN_TAKES else {}


@pytest.fixture
def active():
    provider.register_sdpa()
    attention.activate_flash_attention_impl("pallas")
    on_cpu = provider.override("CPU") if DEVICE == "cpu" else None
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        yield
    if on_cpu is not None:
        on_cpu.remove()
    attention.restore_flash_attention_impl(_raise_warn=False)


@pytest.fixture
def ran(active, monkeypatch):
    """The names of the passes that have run on these kernels."""
    names = []

    def spy(run, name, *tensors, **options):
        names.append(name)
        return run(*tensors, **options)

    for name in ("forward", "backward"):
        monkeypatch.setattr(no_autograd, name, functools.partial(spy, getattr(no_autograd, name), name))
    monkeypatch.setattr(serving, "attend", functools.partial(spy, serving.attend, "paged"))
    return names


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def heads_first(function):
    """From a function of `[batch, heads, seq, dim]` to one of `[batch, seq, heads, dim]`."""
    return lambda *tensors: function(*(x.transpose(1, 2) for x in tensors)).transpose(1, 2)


def operator(**options):
    return heads_first(lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, **options)[0])


def functional(**options):
    return heads_first(functools.partial(F.scaled_dot_product_attention, enable_gqa=True, **options))


def differentiate(function, q, k, v, d_out):
    q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
    out = function(q, k, v)
    gradients = torch.autograd.grad(out, (q, k, v), d_out)
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *gradients), strict=True))


def unequal(queries, keys):
    (q, _, _, d_out), (_, k, v, _) = inputs((BATCH, queries)), inputs((BATCH, keys), seed=1)
    return q, k, v, d_out


def next_key(seed):
    """Seeds PyTorch, and returns the key that the next call with dropout will draw."""
    torch.manual_seed(seed)
    key = draw_dropout_key(DEVICE)
    torch.manual_seed(seed)
    return key


def test_registering_activates_nothing_and_restoring_undoes_activating():
    def kernels():
        names = *OPERATORS, *(f"{name}.quantized" for name in OPERATORS[::2])
        tables = (torch._C._dispatch_dump_table(name).splitlines() for name in names)
        return [[line for line in table if line.startswith("CUDA:")] for table in tables]

    stock = kernels()
    provider.register_sdpa()
    assert "pallas" in attention.list_flash_attention_impls()
    assert attention.current_flash_attention_impl() is None
    assert kernels() == stock
    try:
        for _ in range(2):
            attention.activate_flash_attention_impl("pallas")
            assert [x != y for x, y in zip(kernels(), stock, strict=True)] == [True] * 6
    finally:
        attention.restore_flash_attention_impl()
    assert kernels() == stock


def test_the_operator_agrees_with_the_math_backend(ran):
    tensors = inputs()
    ours = differentiate(operator(is_causal=True), *tensors)
    assert ran == ["forward", "backward"]
    with sdpa_kernel(SDPBackend.MATH):
        exact = differentiate(functional(is_causal=True), *(x.float() for x in tensors))
        plain = differentiate(functional(is_causal=True), *tensors)
    for name, x in ours.items():
        assert_within_rule(*map(to_numpy, (x, exact[name], plain[name])), name=name)


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize(("queries", "keys"), [(ROWS, 20), pytest.param(20, ROWS, marks=pytest.mark.slow)])
def test_causal_aligns_the_last_query_with_the_last_key(queries, keys):
    tensors = unequal(queries, keys)
    results = differentiate(operator(is_causal=True), *tensors)
    lse = aten._flash_attention_forward(*tensors[:3], None, None, queries, keys, 0.0, True, False)[1]
    assert lse.eq(-torch.inf).sum() == BATCH * HEADS * max(queries - keys, 0)
    assert_tensors_accurate(results | {"lse": lse.mT}, *tensors, causal=True)


@pytest.mark.usefixtures("active")
def test_the_backward_takes_pytorchs_own_lse_of_an_empty_row():
    q, k, v, d_out = unequal(ROWS, 20)
    arguments = None, None, ROWS, 20, 0.0, True
    out, lse, *state, _ = aten._flash_attention_forward(q, k, v, *arguments, False)
    results = (
        aten._flash_attention_backward(d_out, q, k, v, out, x, *arguments, *state)
        for x in (lse, lse.masked_fill(lse.isinf(), torch.inf))
    )
    assert_same(*(dict(zip(("dq", "dk", "dv"), x, strict=True)) for x in results))


LAYOUTS = {
    "heads_first": lambda x: x.transpose(1, 2).contiguous(),
    "seq_first": lambda x: x.transpose(1, 2),
    "batch_inside": lambda x: x.transpose(0, 1).contiguous().permute(1, 2, 0, 3),
    "fused": lambda x: torch.stack([x, x, x], dim=2)[:, :, 1].transpose(1, 2),
    "expanded": lambda x: x[:1].expand(x.shape).transpose(1, 2),
}


def like_meta(op, *arguments, **options):
    """Runs an operator, and checks that its results are laid out as `torch.compile` expects."""

    def on_meta(x):
        if not torch.is_tensor(x):
            return x
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    def layouts(results):
        return [
            (x.shape, x.stride(), x.dtype, x.storage_offset()) if torch.is_tensor(x) else x for x in results
        ]

    results = op(*arguments, **options)
    assert layouts(results) == layouts(op(*map(on_meta, arguments), **options))
    return results


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize(("layout", "rate"), [*zip(LAYOUTS, itertools.cycle([0.0, RATE]))])
def test_dense_results_match_the_meta_kernels(layout, rate):
    q, k, v, d_out = map(LAYOUTS[layout], inputs())
    *saved, seed, offset, _ = like_meta(aten._scaled_dot_product_flash_attention, q, k, v, rate, True)
    like_meta(
        aten._scaled_dot_product_flash_attention_backward, d_out, q, k, v, *saved, rate, True, seed, offset
    )


@pytest.mark.usefixtures("active")
def test_packed_results_match_the_meta_kernels():
    q, k, v, d_out = (x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs((TOKENS,)))
    arguments = *[offsets(0, 5, 5, TOKENS)] * 2, TOKENS, TOKENS, 0.0, False
    options = {"window_size_left": 9, "window_size_right": 4, "scale": 0.2}
    out, lse, *state, _ = like_meta(aten._flash_attention_forward, q, k, v, *arguments, False, **options)
    like_meta(aten._flash_attention_backward, d_out, q, k, v, out, lse, *arguments, *state, **options)


@pytest.mark.parametrize(
    ("window_size", "options"),
    [
        ((9, 4), {"window": (9, 4), "scale": 0.2}),
        pytest.param((-1, 0), {"causal": True}, marks=pytest.mark.slow),
        pytest.param((9, 0), {"window": (9, 0)}, marks=pytest.mark.slow),
        pytest.param((-1, -1), {}, marks=pytest.mark.slow),
    ],
)
def test_varlen_attn(window_size, options, ran):
    tensors, cu_q, cu_k = inputs((TOKENS,)), offsets(0, 30, 30, TOKENS), offsets(0, 50, 60, TOKENS)
    attend = functools.partial(
        varlen_attn,
        **{"cu_seq_q": cu_q, "cu_seq_k": cu_k, "max_q": TOKENS - 30, "max_k": TOKENS - 60},
        window_size=window_size,
        scale=options.get("scale"),
        **GROUPED,
    )
    results = differentiate(attend, *tensors)
    assert ran == ["forward", "backward"]
    results["lse"] = attend(*tensors[:3], return_aux=AuxRequest(lse=True))[1].T
    assert_tensors_accurate(results, *tensors, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, **options)


def in_pages(packed, cu_k, page_size=16):
    """Each sequence's keys in pages of its own, in reverse order, with NaN in the unused rows."""
    width = -(-int(cu_k.diff().max()) // page_size)
    slots = packed.new_full((len(cu_k) - 1, width * page_size, *packed.shape[1:]), torch.nan)
    for slot, (start, stop) in zip(slots, itertools.pairwise(cu_k.tolist()), strict=True):
        slot[: stop - start] = packed[start:stop]
    table = torch.arange(len(slots) * width, dtype=torch.int32, device=DEVICE).flip(0).view(-1, width)
    return slots.view(-1, page_size, *packed.shape[1:]).flip(0), table


def causal_varlen_attn(buffer, *arguments, **options):
    """The output and the lse. PyTorch has these options from 2.12 on. Before, this calls what it would."""
    if "block_table" in VARLEN_TAKES:
        attend = varlen_attn if buffer is None else functools.partial(varlen.varlen_attn_out, buffer)
        return attend(*arguments, **options, **GROUPED, window_size=(-1, 0), return_aux=AuxRequest(lse=True))
    if buffer is None:
        return provider.flash_forward(*arguments, 0.0, True, False, **options)[:2]
    return buffer, provider.flash_forward_into(buffer, *arguments, 0.0, True, False, **options)


@pytest.mark.parametrize("into", [False, True], ids=["varlen_attn", "varlen_attn_out"])
@pytest.mark.parametrize(("paged", "num_splits"), [(True, None), (True, 1), (False, 1), (False, 4)])
def test_hard_case_31_varlen_attn_with_pages_splits_and_a_buffer(paged, num_splits, into, ran):
    (q, k, v, _), cu_q, cu_k = inputs((TOKENS,)), offsets(0, 30, 30, TOKENS), offsets(0, 50, 60, TOKENS)
    arguments, options = (q, k, v, cu_q, cu_k, TOKENS, TOKENS), {"num_splits": num_splits}
    if paged:
        (k_pages, table), (v_pages, _) = in_pages(k, cu_k), in_pages(v, cu_k)
        arguments = q, k_pages, v_pages, cu_q, None, TOKENS, TOKENS
        options |= {"block_table": table, "seqused_k": cu_k.diff()}
    buffer = torch.stack([q * torch.nan] * 2, 1)[:, 0] if into else None
    out, lse = causal_varlen_attn(buffer, *arguments, **options)
    assert ran == ["paged" if paged or num_splits == 1 else "forward"] and (out is buffer) == into
    results = {"out": out, "lse": lse.T}
    assert_tensors_accurate(results, q, k, v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, causal=True)


@pytest.mark.usefixtures("active")
def test_one_split_gives_a_sequence_the_same_bits_in_any_batch_and_trains():
    """It calls the operators' functions itself, so that it also runs on a PyTorch without `num_splits`."""
    q, k, v, d_out = inputs((TOKENS,))

    def attend(cu, *tensors):
        return provider.flash_forward(*tensors, cu, cu, TOKENS, TOKENS, 0.0, True, False, num_splits=1)[:2]

    out, lse = attend(cu := offsets(0, 5, 75, TOKENS), q, k, v)
    alone = attend(offsets(0, 70), *(x[5:75] for x in (q, k, v)))
    assert torch.equal(alone[0], out[5:75]) and torch.equal(alone[1], lse[:, 5:75])
    d_lse, rest = normal(HEADS, TOKENS), (cu, cu, TOKENS, TOKENS, 0.0, True, None, None)
    gradients = provider.flash_backward(d_out, q, k, v, out, lse, *rest, grad_logsumexp=d_lse)
    results = dict(zip(("out", "dq", "dk", "dv"), (out, *gradients), strict=True))
    assert_tensors_accurate(results, q, k, v, d_out, d_lse.T, cu_seqlens_q=cu, causal=True)


@pytest.mark.usefixtures("active")
def test_values_of_another_head_dim_run_if_the_meta_kernel_knows_them():
    q, k, v, _ = inputs(v_dim=32)
    arguments = None, None, ROWS, ROWS, 0.0, True, False
    if aten._flash_attention_forward(*(x.to("meta") for x in (q, k, v)), *arguments)[0].shape == q.shape:
        with pytest.raises(ValueError, match="same head dim"):
            aten._flash_attention_forward(q, k, v, *arguments)
    else:
        out = like_meta(aten._flash_attention_forward, q, k, v, *arguments)[0]
        assert_tensors_accurate({"out": out}, q, k, v, causal=True)


@pytest.mark.usefixtures("active")
def test_dropout_has_one_key_in_both_passes_and_under_checkpointing():
    tensors, attend, key = inputs(), operator(dropout_p=RATE, is_causal=True), next_key(1)
    results = differentiate(attend, *tensors)
    assert_tensors_accurate(results, *tensors, causal=True, dropout_rate=RATE, dropout_key=key)
    assert not torch.equal(attend(*tensors[:3]), results["out"])
    torch.manual_seed(1)
    assert_same(differentiate(functools.partial(checkpoint, attend, use_reentrant=False), *tensors), results)


@pytest.mark.slow
@pytest.mark.usefixtures("active")
def test_the_debug_mask_holds_the_weights_and_what_was_dropped():
    (q, k, v, _), key = inputs(), next_key(2)
    *_, debug_mask = aten._flash_attention_forward(q, k, v, None, None, ROWS, ROWS, RATE, True, True)
    assert debug_mask.shape == (BATCH, HEADS, 128, 128)
    weights = debug_mask[..., :ROWS, :ROWS].float()
    assert torch.equal(weights > 0, dropout_mask(key, RATE, (BATCH, HEADS, ROWS, ROWS)).tril())
    out = torch.einsum("bhqk,bkhd->bqhd", weights.abs(), v.float().repeat_interleave(HEADS // KV_HEADS, 2))
    assert_tensors_accurate({"out": out.to(q.dtype)}, q, k, v, causal=True)


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.slow
def test_seqused_k_and_alibi_serve_inference_and_refuse_training(packed):
    q, k, v, _ = inputs((TOKENS,) if packed else (BATCH, ROWS))
    cu, used = offsets(0, ROWS, TOKENS) if packed else None, offsets(ROWS - 1, 40)
    slopes = torch.linspace(0.02, 0.3, HEADS, device=DEVICE)

    def attend():
        options = {"seqused_k": used, "alibi_slopes": slopes}
        return aten._flash_attention_forward(q, k, v, cu, cu, ROWS, ROWS, 0.0, True, False, **options)[0]

    q.requires_grad_()
    with pytest.raises(NotImplementedError, match="gradients would be wrong"):
        attend()
    with torch.no_grad():
        out = attend()
    where = {"cu_seqlens_q": cu} if packed else {"q_offset": used - ROWS}
    assert_tensors_accurate({"out": out}, q, k, v, causal=True, kv_lengths=used, alibi_slopes=slopes, **where)


@pytest.mark.usefixtures("active")
@pytest.mark.parametrize("name", ["seqused_k", "alibi_slopes"])
def test_a_compiled_call_refuses_training_with_what_the_backward_is_not_given(name):
    q, k, v, _ = inputs()
    option = offsets(ROWS - 1, 40) if name == "seqused_k" else torch.ones(HEADS, device=DEVICE)

    def attend(q):
        arguments = None, None, ROWS, ROWS, 0.0, True, False
        return aten._flash_attention_forward(q, k, v, *arguments, **{name: option})[0]

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(q), attend(q))
    with pytest.raises(RuntimeError, match="gradients would be wrong"):
        compiled(q.requires_grad_())


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_restoring_stops_the_backward_of_a_forward_with_dropout(compiled):
    q, k, v, d_out = inputs()
    torch.compiler.reset()
    attend = operator(dropout_p=RATE, is_causal=True)
    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    override = provider.override(DEVICE.upper())
    finished, waiting = (attend(q.requires_grad_(), k, v) for _ in range(2))
    finished.backward(d_out)
    with pytest.warns(UserWarning, match="1 forward.* with dropout"):
        override.remove()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        waiting.backward(d_out)


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion on the device ends the CUDA context")
@pytest.mark.usefixtures("active")
def test_the_backward_takes_a_copy_of_its_dropout_state_but_not_pytorchs():
    q, k, v, d_out = inputs()
    arguments = None, None, ROWS, ROWS, RATE, True
    out, lse, state, unused, _ = aten._flash_attention_forward(q, k, v, *arguments, False)

    def backward(state):
        return aten._flash_attention_backward(d_out, q, k, v, out, lse, *arguments, state, unused)

    assert all(map(torch.equal, backward(state), backward(state.clone())))
    for seed_and_offset in ([0, 0], [7, 128]):
        with pytest.raises(RuntimeError, match="was activated between"):
            backward(torch.tensor(seed_and_offset, dtype=torch.uint64))


@pytest.mark.usefixtures("active")
def test_what_the_operators_cannot_express_raises():
    q, k, v, _ = inputs()
    with pytest.raises(ValueError, match="block_table needs seqused_k"):
        provider.flash_forward(
            q, k, v, None, None, ROWS, ROWS, 0.0, True, False, block_table=offsets(0, 1)[:, None]
        )
    with pytest.raises(ValueError, match="given together"):
        aten._flash_attention_forward(q[0], k[0], v[0], offsets(0, ROWS), None, ROWS, ROWS, 0.0, True, False)
    with pytest.raises(ValueError, match="must have 4 axes"):
        aten._flash_attention_forward(q[0], k[0], v[0], None, None, ROWS, ROWS, 0.0, True, False)


def test_deterministic_algorithms_reach_the_kernels(monkeypatch):
    asked = []

    def backward(spec, q, k, v, *_, **__):
        asked.append(spec.deterministic)
        return [q, k, v]

    q, k, v, d_out = inputs(device="cpu")  # There they go through `xla` on every machine.
    monkeypatch.setattr(calls, "backward", backward)
    torch.use_deterministic_algorithms(True)
    try:
        lse = q.new_zeros(BATCH, HEADS, ROWS, dtype=torch.float32)
        provider.flash_backward(d_out, q, k, v, q, lse, None, None, ROWS, ROWS, 0.0, True, None, None)
    finally:
        torch.use_deterministic_algorithms(False)
    assert asked == [True]


def test_an_undefined_gradient_runs_no_backward(ran):
    class Ignore(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dx: None)

    q, k, v, d_out = inputs()
    Ignore.apply(operator(is_causal=True)(q.requires_grad_(), k, v)).backward(d_out)
    assert (ran, q.grad) == (["forward"], None)


@pytest.mark.slow
def test_a_compiled_graph_runs_on_these_kernels(ran):
    tensors, attend = inputs(), operator(is_causal=True)
    results = differentiate(torch.compile(attend, backend="aot_eager", fullgraph=True), *tensors)
    assert ran == ["forward", "backward"]
    assert_same(results, differentiate(attend, *tensors))


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.bfloat16), (44, torch.float16)])
def test_sdpa_runs_on_these_kernels_until_restored(dim, dtype, ran):
    tensors = inputs(dim=dim, v_dim=dim, dtype=dtype)
    ours = differentiate(functional(is_causal=True), *tensors)
    assert ran == ["forward", "backward"]
    assert_tensors_accurate(ours, *tensors, causal=True)
    attention.restore_flash_attention_impl()
    stock = differentiate(functional(is_causal=True), *tensors)
    assert ran == ["forward", "backward"]
    assert_tensors_accurate({"out": stock["out"]}, *tensors[:3], causal=True)


@pytest.mark.gpu
def test_sdpa_with_a_lower_right_bias(ran):
    tensors = unequal(20, ROWS)
    results = differentiate(functional(attn_mask=causal_lower_right(20, ROWS)), *tensors)
    assert ran == ["forward", "backward"]
    assert_tensors_accurate(results, *tensors, causal=True)


@pytest.mark.gpu
@pytest.mark.parametrize("rate", [0.0, RATE])
def test_sdpa_under_inductor(rate, ran):
    """Inductor asserts the strides of every result."""
    torch.compiler.reset()
    attend = torch.compile(functional(is_causal=True, dropout_p=rate), fullgraph=True, dynamic=rate == 0)
    for rows in (ROWS, 200):
        tensors = inputs((BATCH, rows))
        differentiate(attend, *tensors)  # Compiling may draw random numbers.
        key = next_key(3)
        ran.clear()
        results = differentiate(attend, *tensors)
        assert ran == ["forward", "backward"]
        assert_tensors_accurate(results, *tensors, causal=True, dropout_rate=rate, dropout_key=key)


@pytest.mark.gpu
def test_sdpa_on_jagged_tensors(ran):
    (q, _, _, d_out), cu = inputs((TOKENS,)), offsets(0, 50, 60, TOKENS)
    k, _, _, v = inputs((TOKENS,), seed=1)  # Jagged tensors have no grouped heads.
    positions = cu.long()

    def attend(*qkv):
        jagged = (torch.nested.nested_tensor_from_jagged(x, positions, None, None, 10, 84) for x in qkv)
        return heads_first(F.scaled_dot_product_attention)(*jagged).values()

    results = differentiate(attend, q, k, v, d_out)
    assert ran == ["forward", "backward"]
    assert_tensors_accurate(results, q, k, v, d_out, cu_seqlens_q=cu)


@pytest.mark.gpu
@pytest.mark.usefixtures("active")
def test_sdpa_never_waits_for_the_gpu():
    tensors, attend = inputs(), functional(is_causal=True, dropout_p=RATE)
    key = next_key(4)
    differentiate(attend, *tensors)
    torch.manual_seed(4)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = differentiate(attend, *tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_tensors_accurate(results, *tensors, causal=True, dropout_rate=RATE, dropout_key=key)


@pytest.mark.gpu
@pytest.mark.usefixtures("active")
def test_each_replay_of_a_cuda_graph_draws_a_new_key():
    q, k, v, d_out = tensors = inputs()
    arguments = None, None, ROWS, ROWS, RATE, True

    def step():
        out, lse, *state, _ = aten._flash_attention_forward(q, k, v, *arguments, False)
        gradients = aten._flash_attention_backward(d_out, q, k, v, out, lse, *arguments, *state)
        return dict(zip(("out", "dq", "dk", "dv"), (out, *gradients), strict=True)), state[0]

    step()
    graph, keys = torch.cuda.CUDAGraph(), set()
    with torch.cuda.graph(graph):
        results, rng_state = step()
    for _ in range(2):
        graph.replay()
        key = rng_state.view(torch.int32)[:2]
        keys.add(tuple(key.tolist()))
        assert_tensors_accurate(results, *tensors, causal=True, dropout_rate=RATE, dropout_key=key)
    assert len(keys) == 2
