"""torch_bridge.selection_attention: results, autograd, padding to buckets, and the compiler."""

import dataclasses

import jax
import numpy as np
import pytest
import torch

from tests.support.selections import dense, judge, judge_stats, packed, poisoned
from tests.support.tensors import DEVICE, differentiate, one_worker, to_numpy
from torch_bridge import selection_attention
from torch_bridge._runtime.encoding import encode
from torch_bridge._runtime.xla import dlpack

pytestmark = one_worker
through_dlpack = pytest.mark.parametrize("transport", ["dlpack"], indirect=True)
BACKEND = "inductor" if DEVICE == "cuda" else "aot_eager"  # On a CPU, Inductor needs a C++ compiler.
# These share their programs: each is padded to 128 tokens in 4 sequences.
SHARED = {"heads": (4, 2), "dims": (64, 20), "causal": True, "lse_gradient": True}
PACKED = packed([2, 2, 45, 90], tokens=93, **SHARED)
DENSE = dense(27, batch=(2, 2), **SHARED)


def to_tensor(x):
    """Lists and integers become int64."""
    if not isinstance(x, np.ndarray | np.generic | list):
        return x
    if (x := np.asarray(x)).dtype.kind == "i":
        return torch.tensor(x, dtype=torch.int64, device=DEVICE)
    return torch.tensor(x.astype(np.float32), device=DEVICE).to(getattr(torch, x.dtype.name))


def on_device(problem):
    """The five tensors, and the options."""
    return [*map(to_tensor, problem.arrays)], {name: to_tensor(x) for name, x in problem.options.items()}


def run(problem, function=selection_attention, **changes):
    tensors, options = on_device(problem)
    return jax.tree.map(to_numpy, differentiate(function, *tensors, **options | changes))


@pytest.mark.parametrize(
    "problem",
    [
        PACKED,
        DENSE,
        dense(3, 150, heads=(16, 1), block_size=64, dtype=np.float16, causal=True).with_options(
            block_counts=2
        ),
        dense(70, block_size=32, scale=np.float32(0.2), learn=("scale",)).with_options(block_counts=None),
    ],
    ids=["packed", "dense", "few-queries", "learned-scale"],
)
@pytest.mark.gpu_too
def test_results_and_gradients(problem, transport):
    judge(problem, run(poisoned(problem)))


@through_dlpack
def test_other_lengths_compile_nothing(transport):
    run(PACKED)
    programs = dlpack._write_into._cache_size()
    for problem in (packed([0, 9, 30, 31, 120], **SHARED), dense(19, batch=(3,), **SHARED)):
        judge(problem, run(problem))
    assert dlpack._write_into._cache_size() == programs


def test_integers_on_the_host_and_counts_that_broadcast(transport):
    problem = PACKED.with_options(block_counts=np.int32([1, 3]))
    indices = torch.from_numpy(problem.options["block_indices"]).long()
    indices[indices < 0] = 2**32  # As int32 that would wrap to block 0.
    judge(problem, run(problem, block_indices=indices, block_counts=[1, 3], cu_seqlens=[2, 2, 45, 90]))


def test_integers_that_the_host_cannot_read_are_clamped_to_the_real_sizes(monkeypatch, transport):
    """On a CPU too, they then go the way of those on a GPU."""
    monkeypatch.setattr(
        "torch_bridge._runtime.arguments._UNCHECKED", ("block_indices", "block_counts", "cu_seqlens")
    )
    results = run(PACKED.with_options(cu_seqlens=[-5, 2, 45, 2**32], block_counts=np.array(2**32)))
    judge(PACKED.with_options(cu_seqlens=[0, 2, 45, 93], block_counts=None), results)


def test_any_strides_and_an_output_that_is_edited(transport):
    tensors, options = on_device(DENSE)
    tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    judge(DENSE, jax.tree.map(to_numpy, differentiate(selection_attention, *tensors, **options)))
    out = selection_attention(tensors[0].requires_grad_(), *tensors[1:3], **options)
    assert out.is_contiguous()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.mul_(2).sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
def test_the_maximum_and_the_sum(compiled, transport):
    def attend(*tensors, **options):
        return selection_attention(*tensors, **options, return_stats=True)

    (*inputs, d_out, d_lse), options = on_device(PACKED)
    function = torch.compile(attend, fullgraph=True, backend=BACKEND) if compiled else attend
    out, m, total = function(*(x.requires_grad_() for x in inputs), **options)
    assert not m.requires_grad
    judge_stats(PACKED, to_numpy(m), to_numpy(total))
    lse = (m + total.masked_fill(total == 0, 1).log())[..., 0]
    results = out, lse, *torch.autograd.grad((out, lse), inputs, (d_out, d_lse))
    judge(PACKED, dict(zip(("out", "lse", "dq", "dk", "dv"), map(to_numpy, results), strict=True)))


def test_one_graph_serves_all_lengths(transport):
    torch.compiler.reset()
    function = torch.compile(selection_attention, fullgraph=True, dynamic=True, backend=BACKEND)
    for problem, stance in (
        (packed([0, 9, 30, 31, 120], **SHARED), "default"),
        (packed([0, 9, 30, 77], **SHARED), "fail_on_recompile"),
    ):
        with torch.compiler.set_stance(stance):
            jax.tree.map(np.testing.assert_array_equal, run(problem, function), run(problem))


def test_opcheck(transport):
    (q, k, v, d_out, d_lse), options = on_device(DENSE)
    encoded = q, k, v, None, *encode(options)
    operators = torch.ops.torch_bridge
    saved = *operators.selection_attention(*encoded)[:2], d_out, d_lse, None
    wanted = [True, True, True, False, *(x.is_floating_point() for x in encoded[5])]
    torch.library.opcheck(operators.selection_attention_backward.default, (*saved, wanted, *encoded))
    q.requires_grad_()
    checks = "test_schema", "test_faketensor", "test_autograd_registration"
    torch.library.opcheck(operators.selection_attention.default, encoded, test_utils=checks)


def test_exported_programs_keep_their_operator():
    inputs = "Tensor q, Tensor k, Tensor v, Tensor? scale, "
    inputs += "str text, Tensor[] tensors, SymInt[] ints, float[] floats"
    schema = str(torch.ops.torch_bridge.selection_attention.default._schema)
    assert schema == f"torch_bridge::selection_attention({inputs}) -> (Tensor, Tensor, Tensor)"


def test_autocast_and_out_dtype():
    tensors, options = on_device(DENSE)
    expected = selection_attention(*tensors[:3], **options)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(selection_attention(*(x.float() for x in tensors[:3]), **options), expected)
    out, lse = selection_attention(*tensors[:3], **options, out_dtype=torch.float32, return_lse=True)
    problem = dataclasses.replace(DENSE, d_out=None, d_lse=None).with_options(out_dtype=np.float32)
    judge(problem, {"out": to_numpy(out), "lse": to_numpy(lse)})


@pytest.mark.parametrize("batch, queries, keys", [(0, 5, 5), (2, 0, 0), (2, 5, 0)])
def test_empty_axes(batch, queries, keys):
    q, k = (torch.ones(batch, rows, 2, 8, device=DEVICE, requires_grad=True) for rows in (queries, keys))
    out = selection_attention(q, k, k, torch.zeros(batch, queries, 2, 1, dtype=torch.int32), None)
    for x, like in zip((out, *torch.autograd.grad(out.sum(), (q, k))), (q, q, k), strict=True):
        assert torch.equal(x, torch.zeros_like(like))


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"q": PACKED.q}, TypeError, "q must be a torch.Tensor"),
        ({"v": torch.empty(93, 2, 20, device="meta")}, ValueError, "must be on one device"),
        ({"block_size": 24}, ValueError, "block_size must be a power of two"),
        ({"block_indices": torch.zeros(93, 4, 3, dtype=torch.int32)}, ValueError, "block_indices has shape"),
        ({"block_indices": torch.zeros(93, 2, 3)}, TypeError, "block_indices must hold integers"),
        ({"v": None}, TypeError, "v_dim must say"),
        ({"v": None, "v_dim": 65}, ValueError, "only 64 columns"),
        ({"block_counts": 4}, ValueError, "block_counts holds 4"),
        ({"cu_seqlens": torch.tensor([0, 94])}, ValueError, "cu_seqlens holds 94"),
        ({"scale": torch.ones(2)}, (TypeError, ValueError), "scale"),
        ({"return_lse": True, "return_stats": True}, ValueError, "both set"),
    ],
    ids=lambda x: "+".join(x) if isinstance(x, dict) else "",
)
def test_bad_arguments(changes, error, message):
    tensors, options = on_device(PACKED)
    with pytest.raises(error, match=message):
        selection_attention(**dict(zip("qkv", tensors, strict=False)) | options | changes)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@through_dlpack
def test_capture_is_refused(transport):
    tensors, options = on_device(PACKED)
    with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        selection_attention(*tensors[:3], **options)
