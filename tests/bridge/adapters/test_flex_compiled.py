"""Under `torch.compile`, the kernels get the functions and the tensors that an eager call gives them."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils.checkpoint import checkpoint

from tests.bridge.adapters.test_flex import PATTERNS, causal
from tests.bridge.adapters.test_flex_hard_cases import RoughTanh, untranslated
from tests.support.tensors import one_worker
from torch_bridge import flex_attention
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


def without_gradient(s, *_):
    with torch.no_grad():
        factor = s * 2
    return s * factor


@pytest.mark.parametrize(
    "score_mod", [without_gradient, pytest.param(lambda s, *_: RoughTanh.apply(s), marks=pytest.mark.slow)]
)
def test_what_a_program_would_lose_breaks_the_graph(score_mod, received):
    def attend(q):
        return flex_attention(q, q, q, score_mod)

    with pytest.raises(torch._dynamo.exc.Unsupported, match="cannot be captured"):
        torch.compile(attend, fullgraph=True, backend="aot_eager")(queries())
    torch.compiler.reset()
    assert_as_eager(received, attend, queries(), fullgraph=False)
