"""Calls on DTensors, as the last of four ranks. The others do not exist, so nothing can be communicated.

Each is held against the unsharded call whose cotangent is 0 outside this rank's shard. Its gradients are this
rank's own, and where ranks share an operand, this rank's term. `integration/test_ddp.py` has real processes.
"""

import contextlib
import functools

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing._internal.distributed.fake_pg import FakeStore

import torch_bridge
from tests.support.tensors import DEVICE, one_worker
from torch_bridge import flash_attn
from torch_bridge._adapters.sdpa import provider

pytestmark = [
    one_worker,
    pytest.mark.gpu_too,
    pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel"),
]
BATCH, ROWS, HEADS, KV_HEADS, DIM = 4, 16, 4, 2, 16
DTYPE, TOLERANCE = (torch.bfloat16, 2**-6) if DEVICE == "cuda" else (torch.float32, 2**-16)
R, BY_BATCH, BY_HEADS = Replicate(), Shard(0), Shard(2)
BOTH = BY_BATCH, BY_HEADS


@pytest.fixture(scope="module")
def mesh():
    dist.init_process_group("fake", rank=3, world_size=4, store=FakeStore())
    yield init_device_mesh(DEVICE, (2, 2))
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.compiler.reset()


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def integers(values):
    return torch.tensor(values, device=DEVICE)


def qkv(q=BOTH, kv=None, rows=(BATCH, ROWS), heads=HEADS, kv_heads=KV_HEADS):
    """Operands, each with its placements."""
    shapes = {"q": (heads, q), "k": (kv_heads, kv or q), "v": (kv_heads, kv or q)}
    return {name: (normal(*rows, n, DIM, dtype=DTYPE), where) for name, (n, where) in shapes.items()}


def spread(mesh, x, placements):
    return distribute_tensor(x.detach(), mesh, placements, src_data_rank=None)


def distributed(mesh, operands):
    return {name: spread(mesh, *x) for name, x in operands.items()}


def own(x, like):
    """This rank's part of a whole tensor, were it placed as `like`."""
    return spread(like.device_mesh, x, [R if y.is_partial() else y for y in like.placements]).to_local()


def assert_close(actual, expected, name=""):
    assert actual.shape == expected.shape, name
    actual, expected = actual.detach().to_local(), own(expected, actual)
    bound = TOLERANCE * max([1, *expected.abs().flatten().tolist()])
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound, msg=lambda x: f"{name}: {x}")


def assert_as_unsharded(mesh, function, operands, sharded_function=None, watch=False):
    """Returns the results and the gradients by name. Every operand of floats gets one."""

    def run(function, tensors):
        torch.manual_seed(1)
        leaves = {name: x.requires_grad_() for name, x in tensors.items() if x.is_floating_point()}
        results = function(**tensors)
        return [x for x in results if x.requires_grad] if isinstance(results, tuple) else [results], leaves

    expected, whole = run(function, {name: x.clone() for name, (x, _) in operands.items()})
    tensors, cotangents = distributed(mesh, operands), [torch.randn_like(x) for x in expected]
    with CommDebugMode() if watch else contextlib.nullcontext() as mode:
        actual, leaves = run(sharded_function or function, tensors)
        given = [spread(mesh, dx, x.placements) for x, dx in zip(actual, cotangents, strict=True)]
        gradients = dict(zip(leaves, torch.autograd.grad(actual, [*leaves.values()], given), strict=True))
    assert not (watch and mode.get_total_counts())
    for x, y, dx in zip(actual, expected, cotangents, strict=True):
        assert_close(x, y, "a result")
        places = torch.arange(x.numel(), device=DEVICE).view(x.shape)
        dx *= torch.isin(places, own(places, x))
    for name, dx in zip(whole, torch.autograd.grad(expected, [*whole.values()], cotangents), strict=True):
        assert_close(gradients[name], dx, name)
    return actual, gradients


def with_every_axis(q, k, v, **options):
    """Beside its DTensors it has a list, an array, plain tensors and a draw of the generator."""
    ids = torch.arange(ROWS, device=DEVICE) // integers([[16], [9], [7], [11]])
    others = dict(kv_starts=[0, 1, 2, 3], q_lengths=np.array([13, 14, 15, 16])[::-1], segment_ids=(ids, ids))
    return flash_attn(q, k, v, dropout_rate=0.25, return_lse=True, **others, **options)


def every_axis(sharded):
    def placed(*placements):
        return placements if sharded else (R, R)

    return {
        "bias": (normal(1, HEADS, ROWS, ROWS), placed(R, Shard(1))),
        "mask": (normal(BATCH, 1, ROWS, ROWS) < 1, placed(Shard(0), R)),
        "alibi_slopes": (normal(BATCH, HEADS) / 8, placed(Shard(0), Shard(1))),
        "sinks": (normal(HEADS), placed(R, Shard(0))),
        "kv_lengths": (integers([16, 9, 12, 14]), placed(Shard(0), R)),
        "scale": (torch.tensor(0.3, device=DEVICE), (R, R)),
    }


@pytest.mark.usefixtures("transport")
@pytest.mark.parametrize("sharded", [True, False], ids=["sharded", "replicated"])
def test_options_follow_q_and_nothing_is_communicated(mesh, sharded):
    operands = qkv() | every_axis(sharded)
    (out, lse), gradients = assert_as_unsharded(mesh, with_every_axis, operands, watch=sharded)
    assert out.placements == lse.placements == gradients["q"].placements == gradients["k"].placements == BOTH
    assert gradients["sinks"].placements == (Partial(), Shard(0) if sharded else Partial())


LAYOUTS = {
    "batch": lambda: qkv((BY_BATCH, BY_BATCH)),
    "heads, with replicas": lambda: qkv((R, BY_HEADS)),
    "heads before the batch": lambda: qkv((BY_HEADS, BY_BATCH)),
    "replicated keys": lambda: qkv(BOTH, (R, R)),
    "more ranks than KV heads": lambda: qkv((BY_HEADS, BY_HEADS), (BY_HEADS, R)),
    "MQA": lambda: qkv(BOTH, (BY_BATCH, R), kv_heads=1),
    "uneven": lambda: qkv(rows=(3, ROWS), heads=3, kv_heads=3),
    "an empty shard": lambda: qkv((BY_BATCH, BY_BATCH), rows=(3, ROWS)),
    "two batch axes": lambda: qkv((Shard(1), Shard(0)), rows=(2, 2, ROWS)),
    "no batch axis": lambda: qkv((R, Shard(1)), rows=(ROWS,)),
}
dropping = functools.partial(flash_attn, causal=True, dropout_rate=0.25)


@pytest.mark.parametrize("operands", LAYOUTS.values(), ids=LAYOUTS)
def test_dropout_drops_what_the_unsharded_call_does(mesh, operands):
    assert_as_unsharded(mesh, dropping, operands(), watch=True)


def test_a_callers_own_ids_and_key(mesh):
    key = torch_bridge.draw_dropout_key(DEVICE)
    operands = qkv() | {"dropout_key": (key, (R, R)), "head_ids": (integers([7, 7, 5, 1]), (R, Shard(0)))}
    assert_as_unsharded(mesh, functools.partial(dropping, batch_ids=[9, 8, 3, 3]), operands)
    masks = (torch_bridge.dropout_mask(x, 0.25, (1, ROWS, ROWS)) for x in (key, spread(mesh, key, (R, R))))
    assert torch.equal(*masks)


def test_a_mesh_dim_of_one_rank_may_shard_anything(mesh):
    assert_as_unsharded(init_device_mesh(DEVICE, (4, 1)), dropping, qkv((BY_BATCH, Shard(1))))


def packed():
    return qkv((R, Shard(1)), rows=(BATCH * ROWS,))


def chosen():
    return {"block_indices": (torch.randint(4, (BATCH, ROWS, KV_HEADS, 2), device=DEVICE), BOTH)}


def stacked(*parts):
    return torch.stack([x for x, _ in parts], 2), (BY_BATCH, Shard(3))


def flex(q, k, v, **options):
    """With copies, since PyTorch cannot compile a graph that returns a view of a DTensor among its inputs."""
    q, k, v = (x.transpose(1, 2).clone() for x in (q, k, v))
    return torch_bridge.flex_attention(q, k, v, enable_gqa=True, **options).transpose(1, 2).clone()


def by_place(b, h, i, j):
    return (i - j).abs() <= b + 2 * h


def flex_with_table(q, k, v, table):
    blocks = create_block_mask(by_place, BATCH, HEADS, ROWS, ROWS, device=DEVICE, BLOCK_SIZE=4)
    return flex(q, k, v, score_mod=lambda score, b, h, i, j: score * table[b, h], block_mask=blocks)


def merged(q, k, v):
    halves = [flash_attn(q, k[:, n : n + 8], v[:, n : n + 8], return_lse=True) for n in (0, 8)]
    return torch_bridge.merge_attention(*halves)


OFFSETS = [0, 10, 30, 40, 64]
FUNCTIONS = {
    "varlen": (
        functools.partial(torch_bridge.varlen_attention, cu_seqlens_q=OFFSETS, dropout_rate=0.25),
        lambda: packed() | {"alibi_slopes": (normal(4, HEADS) / 8, (R, R))},
    ),
    "latent": (
        lambda q, k: flash_attn(q, k, None, v_dim=8),
        lambda: {name: x for name, x in qkv(BOTH, (BY_BATCH, R), kv_heads=1).items() if name != "v"},
    ),
    "selection": (
        functools.partial(torch_bridge.selection_attention, block_size=4, return_stats=True),
        lambda: qkv() | chosen() | {"block_counts": (integers([[[1, 2]]]), (R, R))},
    ),
    "flex": (flex_with_table, lambda: qkv() | {"table": (normal(BATCH, HEADS), (R, R))}),
    "merge": (merged, qkv),
    "flash_attn_func": (functools.partial(torch_bridge.flash_attn_func, dropout_p=0.25, causal=True), qkv),
    "flash_attn_func with its lse": (
        lambda **qkv: torch_bridge.flash_attn_func(**qkv, return_attn_probs=True)[:2],
        qkv,
    ),
    "flash_attn_kvpacked_func": (
        functools.partial(torch_bridge.flash_attn_kvpacked_func, dropout_p=0.25, causal=True),
        lambda: {"q": (x := qkv())["q"], "kv": stacked(x["k"], x["v"])},
    ),
    "flash_attn_varlen_func": (
        lambda **qkv: torch_bridge.flash_attn_varlen_func(*qkv.values(), *[integers(OFFSETS)] * 2, 24, 24),
        packed,
    ),
}


@pytest.mark.parametrize(("function", "operands"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_other_functions(mesh, function, operands):
    assert_as_unsharded(mesh, function, operands(), watch=function is not flex_with_table)


def test_fp8(mesh):
    def attend(q, k, v):
        q, k, v, descales = torch_bridge.quantize_fp8(q, k, v, kv_lengths=[16, 9, 12, 14])
        return flash_attn(q, k, v, **descales, out_dtype=torch.float32), *descales.values()

    operands = qkv(BOTH, (BY_BATCH, R))
    expected, sharded = attend(*(x for x, _ in operands.values())), distributed(mesh, operands)
    with CommDebugMode() as mode:
        actual = attend(**sharded)
    assert not mode.get_total_counts()
    for x, y in zip(actual, expected, strict=True):
        assert_close(x, y)
    with pytest.raises(ValueError, match="share a descale"):
        attend(**distributed(mesh, qkv((BY_HEADS, BY_HEADS), (R, R))))


def decode(q, k, v, k_pages, v_pages, angles):
    places = integers([[0], [3], [1], [2]]), integers([9, 4, 16, 7])
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    q = torch_bridge.append_kv(k, v, k_pages, v_pages, *places, q=q, **rotary)[2]
    return torch_bridge.paged_attention(q, k_pages, v_pages, *places, return_lse=True)


def decode_as_flash_attn(q, k, v, k_pages, v_pages, angles):
    options = {"cache_seqlens": integers([8, 3, 15, 6]), "return_softmax_lse": True}
    return torch_bridge.flash_attn_with_kvcache(
        q, k_pages, v_pages, k, v, angles.cos(), angles.sin(), **options
    )


def step(q=(R, BY_HEADS), cache=(R, BY_HEADS), kv_heads=KV_HEADS):
    pages = {f"{name}_pages": x for name, x in qkv(cache, kv_heads=kv_heads).items() if name != "q"}
    return qkv(q, cache, (BATCH, 1), kv_heads=kv_heads) | pages | {"angles": (normal(ROWS, DIM // 2), (R, R))}


STEPS = {
    "GQA": (decode, step),
    "MQA": (decode, lambda: step(cache=(R, R), kv_heads=1)),
    "flash-attn": (decode_as_flash_attn, step),
    "compiled": (torch.compile(decode, backend="aot_eager", fullgraph=True), step),
}


@pytest.mark.parametrize(("function", "operands"), STEPS.values(), ids=STEPS)
def test_a_decode_step(mesh, function, operands):
    sharded = distributed(mesh, operands := operands())
    whole = {name: x.clone() for name, (x, _) in operands.items()}
    sharded = {name: x.clone() for name, x in sharded.items()}
    for x, y in zip(function(**sharded), function(**whole), strict=True):
        assert_close(x, y)
    for name in ("k_pages", "v_pages"):
        assert not torch.equal(whole[name], operands[name][0])
        assert_close(sharded[name], whole[name], name)


def test_the_replicas_of_a_cache_stay_alike(mesh):
    with pytest.raises(ValueError, match="replicas would differ"):
        decode(**distributed(mesh, step(cache=(R, R))))
    with pytest.raises(ValueError, match="splits over the heads alone"):
        decode(**distributed(mesh, step(q=BOTH)))


def sdpa(q, k, v, **options):
    """The operator behind `scaled_dot_product_attention`, which on a CPU would choose another."""
    operator = torch.ops.aten._scaled_dot_product_flash_attention
    return operator(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True, **options)[0].transpose(1, 2)


sdpa_dropping = functools.partial(sdpa, dropout_p=0.25)


@pytest.fixture
def pallas():
    override = provider.override(DEVICE.upper())
    yield
    override.remove()


@pytest.mark.usefixtures("pallas")
@pytest.mark.parametrize("layout", ["heads before the batch", "more ranks than KV heads", "replicated keys"])
def test_sdpa(mesh, layout):
    assert_as_unsharded(mesh, sdpa_dropping, LAYOUTS[layout](), watch=True)


@pytest.mark.usefixtures("pallas")
def test_sdpa_says_that_it_gathers_a_sequence(mesh):
    with pytest.warns(UserWarning, match="SDPA gathers .* q is sharded over its sequence"):
        assert sdpa(**distributed(mesh, qkv((BY_BATCH, Shard(1))))).placements == (BY_BATCH, R)


def test_restoring_gives_dtensor_its_own_rule_back():
    before = dict(handlers := DTensor._op_dispatcher._custom_op_handlers)
    override = provider.override(DEVICE.upper())
    assert len(handlers) == len(before) + 2
    override.remove()
    assert handlers == before


def with_options(q, k, v, **options):
    return flash_attn(q, k, v, dropout_rate=0.25, return_lse=True, kv_starts=[0, 1, 2, 3], **options)


COMPILED = {
    "options": (with_options, lambda: qkv() | every_axis(sharded=False), {}),
    "dynamic": (lambda q, k, v: dropping(q * 2, k, v), LAYOUTS["uneven"], {"dynamic": True}),
    "selection": (*FUNCTIONS["selection"], {}),
    "flash_attn_func": (*FUNCTIONS["flash_attn_func"], {}),
    "flex": (lambda q, k, v: flex(q, k, v, mask_mod=by_place), qkv, {}),
    "flex, breaking the graph": (
        lambda q, k, v, table: flex(q, k, v, score_mod=lambda score, b, h, i, j: score * table[b, h]),
        FUNCTIONS["flex"][1],
        {"fullgraph": False},
    ),
    "sdpa": (sdpa_dropping, LAYOUTS["replicated keys"], {}),
}


@pytest.mark.slow
@pytest.mark.newest
@pytest.mark.usefixtures("pallas")
@pytest.mark.parametrize(("function", "operands", "settings"), COMPILED.values(), ids=COMPILED)
def test_compiled(mesh, function, operands, settings):
    graphs = []

    def record(graph, _):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    backend = aot_autograd(fw_compiler=record)
    compiled = torch.compile(function, backend=backend, **{"fullgraph": True} | settings)
    assert_as_unsharded(mesh, function, operands(), compiled)
    assert graphs and not any("c10d" in x for x in graphs)


@pytest.mark.usefixtures("pallas")
def test_sdpa_refuses_dropout_that_the_compiler_might_draw_twice(mesh):
    compiled = torch.compile(lambda **qkv: sdpa_dropping(**qkv), backend="aot_eager", fullgraph=True)
    budget = torch._functorch.config.patch(activation_memory_budget=0.5)
    with budget, pytest.raises(RuntimeError, match="another dropout key"):
        compiled(**{name: x.requires_grad_() for name, x in distributed(mesh, qkv()).items()})


def partial(x):
    return DTensor.from_local(x.to_local(), x.device_mesh, [BY_BATCH, Partial()])


REFUSED = {
    "q is sharded over its sequence on mesh dim 1": lambda: qkv((BY_BATCH, Shard(1))),
    "q is sharded over its head dim": lambda: qkv((BY_BATCH, Shard(3))),
    "k is sharded over its sequence": lambda: qkv(BOTH, (BY_BATCH, Shard(1))),
    "bias is sharded over its sequence": lambda: qkv() | {"bias": (normal(ROWS, ROWS), (R, Shard(0)))},
    r"k is sharded over the batch axis 0 on mesh dims \[1\], but q on \[0\]": lambda: qkv(BOTH, BOTH[::-1]),
    r"k is sharded .* \[1\], but q on \[0, 1\]": lambda: qkv((BY_HEADS, BY_HEADS), (R, BY_HEADS)),
    r"k is sharded .* \[0\], but q on \[\]": lambda: qkv((R, R), (BY_BATCH, R)),
    "k has size 2 for the kv_heads, which 4 ranks": lambda: qkv((BY_HEADS, BY_HEADS)),
    "k has size 1 for the kv_heads, which 2 ranks": lambda: qkv(kv_heads=1),
    "2 ranks cannot share 6 heads on 3 kv_heads": lambda: qkv(heads=6, kv_heads=3),
    "sinks has size 2 for the heads, but the call has 4": lambda: qkv() | {"sinks": (normal(2), (R, R))},
}


@pytest.mark.parametrize(("message", "operands"), REFUSED.items(), ids=range(len(REFUSED)))
def test_other_shardings_are_refused(mesh, message, operands):
    with pytest.raises(ValueError, match=message):
        flash_attn(**distributed(mesh, operands()))


def test_what_would_be_misread_is_refused(mesh):
    q, k, v = distributed(mesh, qkv()).values()
    with pytest.raises(ValueError, match="q is neither a Shard nor replicated"):
        flash_attn(partial(q), k, v)
    with pytest.raises(ValueError, match="different meshes"):
        flash_attn(q, k, v, sinks=spread(init_device_mesh(DEVICE, (4,)), normal(HEADS), [R]))
    with pytest.raises(TypeError, match="so k must be one too"):
        flash_attn(q, k.to_local(), v)
    with pytest.raises(TypeError, match="sinks requires a gradient"):
        flash_attn(q, k, v, sinks=normal(HEADS).requires_grad_())


def test_a_function_cannot_read_a_shard_or_learn_a_plain_tensor(mesh):
    def attend(table):
        return flex(**sharded, score_mod=lambda score, b, h, i, j: score * table[b, h])

    sharded, table = distributed(mesh, qkv()), normal(BATCH, HEADS)
    with pytest.raises(ValueError, match="closes over is sharded"):
        attend(spread(mesh, table, (R, Shard(1))))
    with pytest.raises(IndexError, match="goes up to 3, on an axis of size 2"):
        attend(table[:, :2])
    attend(table)  # A call that is remembered must not pass for the next.
    with pytest.raises(TypeError, match="closes over requires a gradient"):
        attend(table.requires_grad_())
    with pytest.raises(torch._dynamo.exc.Unsupported, match="requires a gradient"):
        torch.compile(attend, fullgraph=True, backend="eager")(table)


def test_a_second_derivative_is_refused(mesh):
    q, k, v = distributed(mesh, qkv()).values()
    out = flash_attn(q.requires_grad_(), k, v)
    with pytest.raises(NotImplementedError, match="create_graph=True on DTensors"):
        torch.autograd.grad(out, q, out.detach(), create_graph=True)
