"""Under `torch.compile`, the kernels get the functions and the tensors that an eager call gives them."""

import jax.numpy as jnp
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

from tests.bridge.adapters.test_flex import PATTERNS, causal
from tests.bridge.adapters.test_flex_hard_cases import RoughTanh, untranslated
from tests.support.tensors import one_worker, to_numpy
from torch_bridge import flex_attention
from torch_bridge._adapters.flex.evaluation import evaluate
from torch_bridge._adapters.flex.lowering import lowered
from torch_bridge._runtime import transport

pytestmark = one_worker


@pytest.fixture(autouse=True)
def received(monkeypatch):
    """Each forward's graphs and tensors. No kernel runs, and each gradient is 1."""
    calls = []

    def forward(checked, tensors, *_):
        spec, q, _, _, extras = checked.call(tensors)
        mask = spec.mask_graph and lowered(spec.mask_graph, False, extras.mask_arrays)
        score = spec.score_graph and lowered(spec.score_graph, True, extras.score_arrays)
        calls.append((mask, score, [x.tolist() for x in tensors[3:]]))
        return [q.new_zeros(q.shape), *(torch.zeros(q.shape[:-1]) for _ in range(2 if score else 1))]

    def backward(spec, q, k, v, extras, *_):
        return [
            x.new_ones(x.shape) for x in (q, k, v, *(extras.score_arrays[n] for n in spec.learned_arrays))
        ]

    monkeypatch.setattr(transport, "checked_forward", forward)
    monkeypatch.setattr(transport, "checked_backward", lambda *_: None)
    monkeypatch.setattr(transport, "backward", backward)
    torch.compiler.reset()
    return calls


def queries(rows=130):
    return torch.zeros(2, 4, rows, 16, requires_grad=True)


def assert_as_eager(received, function, *tensors, fullgraph=True):
    leaves = [x for x in tensors if x.requires_grad]
    compiled = torch.compile(function, fullgraph=fullgraph, backend="aot_eager")
    torch.testing.assert_close(
        *(torch.autograd.grad(f(*tensors).sum(), leaves) for f in (function, compiled))
    )
    assert len(received) > 1 and received[0] == received[-1]


@pytest.mark.parametrize(
    "name", ["gates", *(pytest.param(x, marks=pytest.mark.slow) for x in ("t5", "points"))]
)
def test_functions_that_are_made_within_a_checkpoint(name, received):
    make, *tensors = PATTERNS[name]

    def attend(q, *tensors):
        return flex_attention(q, q, q, **make(*tensors))

    tensors = (x.double().requires_grad_() if x.is_floating_point() else x for x in tensors)
    assert_as_eager(received, lambda *xs: checkpoint(attend, *xs, use_reentrant=False), queries(), *tensors)


@pytest.mark.slow
def test_a_block_mask_whose_function_has_no_translation(received):
    mask = create_block_mask(untranslated(), 2, 4, 130, 130, "cpu", 64)
    assert_as_eager(received, lambda q: flex_attention(q, q, q, block_mask=mask), queries())


def test_new_lengths_numbers_and_sizes_of_tensors_reach_one_graph(received):
    def attend(q, ids, mask, window):
        return flex_attention(
            q, q, q, block_mask=mask, mask_mod=lambda b, h, i, j: (ids[i] == ids[j]) & (i - j < window)
        )

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend=counter)
    for rows in (300, 700):
        given = queries(rows).detach(), torch.arange(rows), create_block_mask(causal, 1, 1, rows, rows, "cpu")
        compiled(*given, rows // 10)
        attend(*given, rows // 10)
        assert received[-1] == received[-2]
    assert counter.frame_count == 1


TABLE, VECTOR = torch.arange(2.0 * 130 * 3).view(2, 130, 3), torch.tensor([2, 0])
AWKWARD = {
    "new_tensor": lambda t: lambda s, b, h, i, j: s * t[h] + (t * s.new_tensor(0.1))[h],
    "a scalar and a vector as indices": lambda t: (
        lambda s, b, h, i, j: s * t[h] + TABLE[VECTOR[1], :, VECTOR][i, 1]
    ),
    "autocast": lambda t: lambda s, b, h, i, j: s * t[h] + TABLE[0, i] @ TABLE.bfloat16()[1, j],
}


@pytest.mark.parametrize("name", AWKWARD)
def test_functions_that_dynamo_sees_otherwise_than_eager_mode(name, monkeypatch):
    scores, forward = [], transport.checked_forward

    def probed(checked, tensors, *rest):
        arrays = [jnp.asarray(to_numpy(x)) for x in tensors[3:]]
        scores.append(
            float(evaluate(checked.spec.score_graph, arrays, jnp.float32(0.5), *jnp.array([0, 1, 7, 2])))
        )
        return forward(checked, tensors, *rest)

    def attend(q, t):
        return flex_attention(q, q, q, AWKWARD[name](t)).float()

    monkeypatch.setattr(transport, "checked_forward", probed)
    with torch.autocast("cpu", enabled=name == "autocast"):
        assert_as_eager(scores, attend, queries(), torch.rand(4, requires_grad=True))


def test_a_comparison_of_a_number_that_changes(received):
    def attend(q, left):
        return flex_attention(q, q, q, mask_mod=lambda b, h, i, j: (left < 0) | (i - j < left))

    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    for left in (4, 8, -1):
        compiled(queries(), left), attend(queries(), left)
        assert received[-1] == received[-2]


def test_without_fullgraph_the_call_stays_outside_the_graph(received):
    graphs = []
    torch.compile(
        lambda q: flex_attention(q, q, q, mask_mod=causal) + 1,
        backend=lambda g, _: graphs.append(g.code) or g,
    )(queries())
    assert received and graphs and not any("flex_attention" in code for code in graphs)


def without_gradient(s, *_):
    with torch.no_grad():
        factor = s * 2
    return s * factor


@pytest.mark.parametrize(
    "score_mod", [without_gradient, pytest.param(lambda s, *_: RoughTanh.apply(s), marks=pytest.mark.slow)]
)
def test_what_a_program_would_lose_needs_a_graph_break(score_mod, received):
    def attend(q):
        return flex_attention(q, q, q, score_mod)

    with pytest.raises(torch._dynamo.exc.Unsupported, match="cannot be captured"):
        torch.compile(attend, fullgraph=True, backend="aot_eager")(queries())
    torch.compiler.reset()
    assert_as_eager(received, attend, queries(), fullgraph=False)
