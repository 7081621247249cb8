"""`flex_attention` by direct launch: its graphs and block lists on a CPU, and all of it on a Hopper GPU."""

import functools
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax import lax
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from jaxflash._aot import workers
from jaxflash._base.broadcast import Broadcast
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.mask_bounds import HIDDEN, SEEN, MaskBounds
from jaxflash._score_ir import graph
from jaxflash._score_ir.graph import BATCH, HEAD, INDICES, SCORE
from jaxflash._score_ir.intervals import PositionRange
from jaxflash._score_ir.on_tiles import OnTile, Part, Tools
from tests.bridge.adapters.test_flex import (
    PATTERNS,
    ROWS,
    assert_as_in_pytorch,
    causal,
    differentiate,
    documents,
    ours,
    problem,
)
from tests.bridge.adapters.test_flex_tracing import CPU, EXPRESSIONS, LEFT, RIGHT, SCORES, as_score, in_jax
from tests.support.accuracy import on_cpu
from tests.support.direct_interpreter import forget_plans, interpreted_gpu, pretended_gpu
from tests.support.direct_offline import compile_for_h100
from tests.support.tensors import assert_same, one_worker, to_numpy
from torch_bridge._adapters.flex import blocks
from torch_bridge._adapters.flex.lowering import lowered
from torch_bridge._adapters.flex.tracing import trace_mask, trace_score
from torch_bridge._runtime import transport

pytestmark = one_worker
without_a_gpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU runs these kernels instead")


def as_a_kernel_reads(node, tensors, known):
    """A lowered function, for these values of its arguments."""
    flat = (x.float() if x.dtype == torch.float64 else x for x in map(torch.ravel, tensors))
    flat = (to_numpy(x.view(torch.int32) if x.dtype == torch.int64 else x) for x in flat)
    arrays = *(Broadcast(jnp.asarray(x)[None], (), ()) for x in flat), *(n for x in tensors for n in x.shape)
    return OnTile(node, Tools(), arrays, 0, {x: Part(value) for x, value in known.items()})


@pytest.mark.parametrize("name", ["lookups", "chained lookups", "nested lookups", "vectors"])
def test_tables_of_any_size_give_what_arrays_do(name):
    def score_mod(s, b, h, i, j):
        return sum(n * x.float().sum() for n, x in enumerate(EXPRESSIONS[name](s, 2 * i, j), 1))

    traced = trace_score(score_mod, CPU)
    node = lowered(traced.graph, True, [x.float() if x.dtype == torch.float64 else x for x in traced.tensors])

    def at(*point):
        return as_a_kernel_reads(node, traced.tensors, dict(zip((SCORE, *INDICES), point, strict=True))).part(
            node
        )[0]

    with on_cpu():
        actual = jax.jit(jax.vmap(at))(*map(to_numpy, (SCORES, *[LEFT.int()] * 3, RIGHT.int())))
        np.testing.assert_allclose(
            actual, jax.jit(lambda: as_score(in_jax(*traced))[0])(), rtol=1e-5, atol=1e-4
        )


def test_only_an_axis_that_is_reduced_is_compiled_in():
    def node(*shape):
        points = torch.zeros(shape)
        mask, tensors = trace_mask(lambda b, h, q, kv: (points[b][q] == points[b, kv]).all(), CPU)
        return lowered(mask, False, tensors)

    assert node(2, 9, 3) is node(1, 70, 3) is not node(2, 9, 4)


def test_integers_of_64_bits_saturate():
    wide = torch.tensor([0, -1, 2**31 - 1, -(2**31), 2**31, -(2**31) - 1, 2**63 - 1, -(2**63), 2**32 + 5])
    node = lowered(trace_score(lambda s, b, h, q, kv: wide[q], CPU).graph, True, [wide]).inputs[0]
    found = jax.vmap(lambda q: as_a_kernel_reads(node, [wide], {graph.Q: q}).part(node).array)(np.arange(9))
    assert found.tolist() == wide.clamp(-(2**31), 2**31 - 1).tolist()


def test_a_deep_graph_is_pickled_as_itself():
    node = SCORE
    for _ in range(3000):
        node = graph.make("alias", (graph.apply("add", node, SCORE),), graph.FLOAT, node)
    assert pickle.loads(pickle.dumps(node)) is node


def listed(size):
    mask = blocks.read(create_block_mask(causal, 2, None, ROWS, ROWS, "cpu", size), (2, 4, ROWS, ROWS))
    return {"mask_mod": blocks.as_function(mask, blocks.kinds_of(mask, ROWS))}


MASKS = {name: PATTERNS[name] for name in ("documents", "capped_window", "neighbourhood", "points", "tree")}
MASKS |= {"a block mask": (functools.partial(listed, (16, 24)),)}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow if n % 5 else ()) for n, x in enumerate(MASKS)]
)
def test_a_warp_finds_each_blocks_kind(name, monkeypatch):
    def over_lanes(operation, x):
        combine = {"min": jnp.minimum, "max": jnp.maximum, "or": jnp.bitwise_or}[operation]
        return combine.reduce(lax.all_gather(x, "lanes"))

    def outcomes(top, left, lane):
        queries, keys = (
            PositionRange(x, jnp.minimum(x + n, ROWS) - 1, n) for x, n in ((top, 40), (left, 10))
        )
        scalars = as_a_kernel_reads(node, traced.tensors, {BATCH: jnp.int32(1), HEAD: jnp.int32(3)})
        return MaskBounds(scalars, queries, keys, lane, 32).outcomes()

    monkeypatch.setattr(ptx, "over_lanes", over_lanes)
    make, *tensors = MASKS[name]
    traced = trace_mask(mask_mod := make(*tensors)["mask_mod"], CPU)
    node, seen = (
        lowered(traced.graph, False, traced.tensors),
        create_mask(mask_mod, 2, 4, ROWS, ROWS, "cpu")[1, 3],
    )
    corners = [(top, left) for top in range(0, ROWS, 40) for left in range(0, ROWS, 10)]
    exact = np.array(
        [SEEN * x.any() + HIDDEN * ~x.all() for x in (seen[i : i + 40, j : j + 10] for i, j in corners)]
    )
    warp = jax.vmap(outcomes, (None, None, 0), axis_name="lanes")
    with on_cpu():
        found = np.array(lax.map(lambda x: warp(*x, jnp.arange(32)), np.array(corners, np.int32)))
    assert (found == found[:, :1]).all() and not (exact & ~found[:, 0]).any()
    assert (found[:, 0] == HIDDEN).sum() >= 0.8 * (exact == HIDDEN).sum() > 0


def documents_of(rows, device="cpu"):
    ids = (torch.arange(rows) // 50).repeat(2, 1).to(device)
    return documents, ids, torch.linspace(-1, 1, rows, device=device)


def by_block_mask(q, k, v, mask_mod, **options):
    mask = create_block_mask(mask_mod, len(q), None, q.shape[2], k.shape[2], q.device)
    return ours(q, k, v, block_mask=mask, **options)


each_way = pytest.mark.parametrize("attend", [ours, by_block_mask], ids=["mask_mod", "block_mask"])


def kernels_for(attend, pattern, *tensors):
    kernels = []
    with pretended_gpu(lambda kernel, *_: kernels.append(kernel)):
        differentiate(attend, pattern, *tensors)
    return kernels


@without_a_gpu
@each_way
@pytest.mark.parametrize(("ahead", "longest"), [("0", 500), ("1", 1600)], ids=["their own", "general ones"])
def test_new_lengths_and_sizes_of_tensors_take_the_same_kernels(attend, ahead, longest, monkeypatch):
    monkeypatch.setenv("JAXFLASH_COMPILE_AHEAD", ahead)
    first, *others = (kernels_for(attend, documents_of(n), *problem(n, n)) for n in (130, 77, longest))
    assert others == [first] * 2 and "jaxflash_kinds" in {x.launch.name for x in first}


@without_a_gpu
def test_float32_takes_the_ampere_kernels():
    kernels = kernels_for(ours, documents_of(130), *(x.float() for x in problem(130, 130)))
    assert {"jaxflash_mma_forward", "jaxflash_mma_dq"} <= {x.launch.name for x in kernels}


IN_A_NEW_PROCESS = """
import sys, torch, torch_bridge
from jax._src import xla_bridge
from jaxflash._aot import keys
from tests.support.direct_interpreter import pretended_gpu

q, ids, table = torch.zeros(1, 2, 9, 64).half(), torch.arange(9), torch.zeros(9, 3, requires_grad=True)
functions = {
    "mask_mod": lambda b, h, i, j: ids[i] // 2 == ids[j],
    "score_mod": lambda s, b, h, i, j: s.tanh() * table[i - j][[0, 2]].sum(),
}
with pretended_gpu(lambda kernel, *_: print(keys.fingerprint(kernel).hex())):
    torch_bridge.flex_attention(q, q, q, **functions).sum().backward()
assert "torch._dynamo" not in sys.modules and not xla_bridge.backends_are_initialized()
"""


@pytest.mark.slow
@pytest.mark.newest
def test_a_call_needs_neither_dynamo_nor_a_backend_and_its_keys_last():
    first, second = (subprocess.check_output([sys.executable, "-c", IN_A_NEW_PROCESS]) for _ in range(2))
    assert first == second and len(first.split()) > 10


@pytest.mark.slow
@without_a_gpu
def test_results_in_the_interpreter():
    pattern, tensors = documents_of(70), [x[:, :2] for x in problem(70, 70)]

    def attend(q, k, v, mask_mod, score_mod):
        mask = create_block_mask(causal, None, None, 70, 70, "cpu", 64)
        return ours(q, k, v, block_mask=mask, mask_mod=mask_mod, score_mod=score_mod)

    with interpreted_gpu():
        results = differentiate(attend, pattern, *tensors)
    assert_as_in_pytorch(results, pattern, *tensors)


@pytest.mark.slow
@without_a_gpu
def test_kernels_compile_cleanly(clean_kernels):
    kernels = kernels_for(by_block_mask, PATTERNS["points"], *problem())
    kernels = [x for x in kernels[:3] if x.launch.name != "jaxflash_counter"]
    kernels += [x for x in kernels_for(ours, documents_of(ROWS), *problem()) if x.launch.name.endswith("dq")]
    for kernel in kernels:
        compile_for_h100(pickle.loads(pickle.dumps(kernel)))
    assert len(clean_kernels()) == 4


@pytest.fixture
def only_direct_launch(monkeypatch):
    for name in ("forward", "backward"):
        monkeypatch.setattr(transport.calls, name, lambda *_: pytest.fail("a call went through DLPack"))


@pytest.mark.gpu
@pytest.mark.usefixtures("only_direct_launch")
@each_way
def test_new_lengths_wait_for_no_kernel(attend, caplog, monkeypatch, tmp_path):
    monkeypatch.delenv("JAXFLASH_COMPILE_AHEAD")
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(workers, "_MOST_WORKERS", 3)  # Other tests need cores too.
    forget_plans(monkeypatch)
    for call, rows in enumerate((130, 77, 1000, 2100)):
        pattern, tensors = documents_of(rows), problem(rows, rows)
        caplog.clear()
        assert_as_in_pytorch(differentiate(attend, pattern, *tensors), pattern, *tensors)
        assert not call or "torch_bridge waits for" not in caplog.text


@pytest.mark.gpu
@pytest.mark.usefixtures("only_direct_launch")
@each_way
@pytest.mark.parametrize("rows", [1, 40])
def test_few_queries_and_many_keys(attend, rows):
    def pattern():
        return {"mask_mod": lambda b, h, q, kv: (kv + q < 700) | ((kv - q > 3000) & (kv % 3 > 0))}

    tensors = problem(rows, 4000)
    assert_as_in_pytorch(differentiate(attend, (pattern,), *tensors), (pattern,), *tensors)


@pytest.mark.gpu
@pytest.mark.usefixtures("only_direct_launch")
@pytest.mark.parametrize("has_blocks", [False, True])
def test_a_cuda_graph_reads_the_tensors_and_the_lists_anew(has_blocks):
    (q, k, v, d_out, d_lse), (_, ids, table) = problem(300, 300), documents_of(300, "cuda")
    leaves, functions = [x.requires_grad_() for x in (q, k, v, table)], documents(ids, table)
    make = functools.partial(create_block_mask, functions["mask_mod"], 2, None, 300, 300, "cuda")
    mask = make()
    options = {"score_mod": functions["score_mod"], "block_mask": mask} if has_blocks else functions

    def step():
        out, lse = ours(q, k, v, **options)
        gradients = torch.autograd.grad((out, lse), leaves, (d_out, d_lse))
        results = out.detach(), *gradients[:3], gradients[3].bfloat16()
        return dict(zip(("out", "dq", "dk", "dv", "d_table"), results, strict=True))

    step()
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        results = step()
    ids.zero_()
    table.detach().neg_()
    for old, new in zip(*(blocks.read(x, (2, 4, 300, 300)).lists for x in (mask, make())), strict=True):
        old.copy_(new)
    captured.replay()
    assert_same(results, step())


@pytest.mark.gpu
@pytest.mark.usefixtures("only_direct_launch")
def test_a_full_graph_with_reduced_overhead():
    pattern, tensors = documents_of(ROWS), problem()
    torch.compiler.reset()
    attend = torch.compile(ours, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        assert_as_in_pytorch(differentiate(attend, pattern, *tensors), pattern, *tensors)
