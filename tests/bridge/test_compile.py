"""torch_bridge's operators under torch.compile, torch.export, autocast and selective checkpointing."""

import functools
import gc
import weakref

import numpy as np
import pytest
import torch
from torch.utils import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from tests.support.tensors import DEVICE, DIM, HEADS, KV_HEADS, assert_same, differentiate, inputs, one_worker
from torch_bridge import append_kv, flash_attn, merge_attention, paged_attention, plan_paged, varlen_attention
from torch_bridge._runtime import custom_ops
from torch_bridge._runtime.encoding import encode

pytestmark = [one_worker, pytest.mark.usefixtures("transport")]
BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"  # On a CPU, Inductor needs a C++ compiler.
compiled = functools.partial(torch.compile, fullgraph=True, backend=BACKEND)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def test_one_graph_serves_all_lengths_and_batch_sizes():
    def attend(q, k, v, return_lse):
        return flash_attn(q, k, v, causal=True, q_offset=k.shape[1] - q.shape[1], return_lse=return_lse)

    function = compiled(attend, dynamic=True)
    for rows, stance in (((3, 70), "default"), ((5, 71), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            assert_same(differentiate(function, *inputs(rows)), differentiate(attend, *inputs(rows)))


def test_one_tensor_as_q_k_and_v():
    def attend(x):
        return flash_attn(x, x, x, causal=True, deterministic=True)

    x, _, _, d_out = inputs()
    apart = differentiate(flash_attn, x, x, x, d_out, causal=True, deterministic=True)
    (dx,) = torch.autograd.grad(compiled(attend)(x.requires_grad_()), x, d_out)
    parts = torch.stack([apart[name].float() for name in ("dq", "dk", "dv")])
    assert ((dx - parts.sum(0)).abs() <= torch.finfo(dx.dtype).eps * parts.abs().sum(0)).all()


def test_options_and_their_gradients():
    tensors = inputs((144,))
    options = {
        "cu_seqlens_q": torch.tensor([0, 5, 144], device=DEVICE),
        "window": (30, None),
        "softcap": 20.0,
        "sinks": torch.linspace(-1, 1, HEADS, device=DEVICE),
        "scale": torch.tensor(0.2, device=DEVICE),
        "out_dtype": torch.float32,
        "learn": ("sinks", "scale"),
    }
    results, expected = (
        differentiate(f, *tensors, **options) for f in (compiled(varlen_attention), varlen_attention)
    )
    assert_same(results, expected)


def test_dropout_draws_a_key_in_each_call_and_keeps_it_for_the_backward():
    q, k, v, _ = inputs()
    attend = compiled(lambda v: flash_attn(q, k, v, dropout_rate=0.5))
    ones = torch.ones_like(v).requires_grad_()
    first, second = attend(ones), attend(ones)
    assert not torch.equal(first, second)
    # With values of 1, both of these add up the weights that were kept.
    (dv,) = torch.autograd.grad(first, ones, torch.ones_like(first))
    torch.testing.assert_close(
        *(x.float().unflatten(2, (KV_HEADS, -1)).sum((1, 3)).to(v.dtype) for x in (first, dv))
    )


def dropping(q, v):
    return flash_attn(q, q, v, dropout_rate=0.5) * 2


def within_no_memory(layer):
    if not hasattr(torch.autograd.graph, "region_activation_memory_budget"):
        pytest.skip("this version of PyTorch has no budgets for regions")

    def run(*tensors):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return layer(*tensors)

    return run


@pytest.mark.gpu_too
@pytest.mark.parametrize(
    "backend_name", ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_a_seed_gives_a_compiled_call_the_eager_mask_each_time(backend_name):
    q = inputs()[0]
    v, layer = torch.ones_like(q).requires_grad_(), torch.compile(dropping, backend=backend_name)
    results = []
    for attend in (layer, layer, dropping):
        torch.manual_seed(5)
        results.append(attend(q, v))
    assert torch.equal(results[0], results[2]) and torch.equal(results[1], results[2])


@pytest.mark.parametrize(
    ("budget", "wrap"),
    [
        (0.5, lambda f: f),
        (0.0, lambda f: f),
        (0.0, lambda f: functools.partial(checkpoint.checkpoint, f, use_reentrant=False)),
        (1.0, lambda f: functools.partial(checkpoint.checkpoint, f, use_reentrant=False)),
        (1.0, within_no_memory),
    ],
    ids=["half", "none", "checkpoint-none", "checkpoint", "region"],
)
@pytest.mark.parametrize(
    "backend_name", ["aot_eager_decomp_partition", pytest.param("inductor", marks=pytest.mark.slow)]
)
@pytest.mark.gpu_too
def test_hard_case_41_a_memory_budget_leaves_the_backward_its_dropout(budget, wrap, backend_name):
    """With equal scores and V the identity, the output is the mask, and dV its transpose."""
    q = torch.zeros(1, 16, 1, 16, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    v = torch.eye(16, dtype=q.dtype, device=DEVICE)[None, :, None].clone().requires_grad_()
    layers = wrap(lambda q, v: torch.cat([dropping(q, v), dropping(q, v)]))
    torch.compiler.reset()
    with torch._functorch.config.patch(activation_memory_budget=budget):
        twice = torch.compile(lambda: layers(q, v), backend=backend_name, fullgraph=True)
        first, second = twice()[:, :, 0]
    (dv,) = torch.autograd.grad(second, v, v.detach()[0, :, 0])
    assert torch.equal(second > 0, dv[0, :, 0].T > 0) and not torch.equal(first, second)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_call_draws_a_key_each_time(strict):
    q = inputs()[0]
    v, layer = (
        torch.ones_like(q),
        type("Layer", (torch.nn.Module,), {"forward": lambda _, q, v: dropping(q, v)})(),
    )
    exported = torch.export.export(layer, (q, v), strict=strict).module()
    assert not torch.equal(exported(q, v), exported(q, v))


def decode_step(q, k, v, cache, table, lengths):
    plan = plan_paged(lengths, heads=HEADS, kv_heads=KV_HEADS)
    append_kv(k, v, cache, None, table, lengths)
    return merge_attention(paged_attention(q, cache, None, table, lengths, plan=plan, return_lse=True))[0]


def decode_inputs():
    cache = inputs((2, 7, 4))[1]
    return (
        *inputs((2, 1))[:3],
        cache,
        *(torch.tensor(x, device=DEVICE) for x in ([[4, 1, 6], [0, 5, 2]], [9, 5])),
    )


def test_a_decode_step_updates_the_cache():
    ours, theirs = decode_inputs(), decode_inputs()
    torch.testing.assert_close(compiled(decode_step)(*ours), decode_step(*theirs))
    assert torch.equal(ours[3], theirs[3]) and not torch.equal(ours[3], decode_inputs()[3])


@pytest.mark.slow
@pytest.mark.newest
def test_opcheck():
    q, k, v, d_out = inputs()
    encoded = encode({"q": q, "k": k, "v": v, "causal": True, "deterministic": True})
    out, lse = custom_ops.attention(*encoded)
    torch.library.opcheck(custom_ops.attention_backward, (out, lse, d_out, None, None, [True] * 3, *encoded))
    for x in (q, k, v):
        x.requires_grad_()
    torch.library.opcheck(custom_ops.attention, encoded)
    bias = q.new_zeros(q.shape[1], k.shape[1])
    torch.library.opcheck(
        custom_ops.attention, encode({"q": q, "k": k, "v": v, "bias": bias, "deterministic": True})
    )


@pytest.mark.parametrize("name", ["plan_paged", "append_kv", "paged_attention"])
def test_opcheck_of_serving(name):
    operator, seen = getattr(torch.ops.torch_bridge, name).default, []

    class Watching(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.extend([arguments] if function is operator else [])
            return function(*arguments, **keywords or {})

    with Watching():
        decode_step(*decode_inputs())
    (arguments,) = seen
    torch.library.opcheck(operator, arguments)


def test_export():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return flash_attn(q, k, v, causal=True)

    rows = {1: torch.export.Dim("rows")}
    program = torch.export.export(Layer(), tuple(inputs((2, 9))[:3]), dynamic_shapes=(rows,) * 3)
    assert torch.equal(program.module()(*inputs()[:3]), Layer()(*inputs()[:3]))


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_autocast_casts_the_inputs(wrap):
    q, k, v, d_out = inputs()

    def attend(*tensors, **options):
        with torch.autocast(DEVICE, torch.bfloat16):
            return flash_attn(*tensors, **options)

    results = differentiate(wrap(attend), q.float(), k.float(), v, d_out, causal=True)
    assert [results[name].dtype for name in ("out", "dq", "dv")] == [q.dtype, torch.float32, q.dtype]
    assert_same(results, differentiate(flash_attn, q, k, v, d_out, causal=True))


def test_selective_checkpointing_can_keep_the_results(monkeypatch):
    tensors, forwards, forward = inputs(), [], custom_ops.transport.checked_forward
    expected = differentiate(flash_attn, *tensors, causal=True)
    monkeypatch.setattr(custom_ops.transport, "checked_forward", lambda *x: forwards.append(x) or forward(*x))
    keep = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.torch_bridge.attention.default]
    )
    attend = functools.partial(checkpoint.checkpoint, flash_attn, use_reentrant=False, context_fn=keep)
    assert_same(differentiate(attend, *tensors, causal=True), expected)
    assert len(forwards) == 1


def test_operators_take_values_from_the_host_and_keep_no_tensor_alive():
    q, k, v, _ = inputs()
    options = {
        "alibi_slopes": np.linspace(0, 1, HEADS)[::-1],
        "kv_lengths": range(3, 5),
        "out_dtype": np.float32,
    }
    expected, alive = flash_attn(q, k, v, **options), weakref.ref(q)
    gc.disable()
    try:
        with FlopCounterMode(display=False):
            assert torch.equal(flash_attn(q, k, v, **options), expected)
        del q
        assert alive() is None
    finally:
        gc.enable()


def test_bad_arguments_are_named_when_the_graph_runs():
    q, k, v, _ = inputs()
    with pytest.raises(ValueError, match="must be a multiple of the 2 heads"):
        compiled(flash_attn)(q.new_zeros(2, 5, 3, DIM), k, v)


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["direct"], indirect=True)
def test_inductor_captures_cuda_graphs():
    attend = torch.compile(flash_attn, fullgraph=True, mode="reduce-overhead")
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        results = differentiate(attend, *inputs(seed=seed), causal=True)
        assert_same(results, differentiate(flash_attn, *inputs(seed=seed), causal=True))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["direct"], indirect=True)
@pytest.mark.parametrize("budget", [1.0, 0.5])
def test_each_replay_of_a_cuda_graph_drops_other_weights(budget, monkeypatch):
    """With q and k at 0 and V the identity, the output shows the mask, and so does dV."""
    monkeypatch.setattr("torch._functorch.config.activation_memory_budget", budget)
    torch.compiler.reset()
    attend = torch.compile(flash_attn, fullgraph=True, mode="reduce-overhead")
    zeros = torch.zeros(1, 64, 1, 64, dtype=torch.bfloat16, device="cuda")
    eye = torch.eye(64, dtype=torch.bfloat16, device="cuda").view(zeros.shape)
    masks = set()
    for _ in range(5):
        torch.compiler.cudagraph_mark_step_begin()
        v = eye.clone().requires_grad_()
        out = attend(zeros, zeros, v, dropout_rate=0.5)
        (dv,) = torch.autograd.grad(out, v, eye)
        assert torch.equal(out[0, :, 0] != 0, dv[0, :, 0].T != 0)
        masks.add(tuple(out.flatten().tolist()))
    assert len(masks) == 5
