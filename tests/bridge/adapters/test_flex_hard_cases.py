"""Functions that PyTorch's FlexAttention runs, or refuses, and `torch_bridge.flex_attention` must too."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask, create_mask

import jaxflash
from tests.support.tensors import DEVICE, integers, normal, one_worker
from torch_bridge import flex_attention

pytestmark = [one_worker, pytest.mark.gpu_too]
BATCH, HEADS, ROWS = 2, 2, 250

torch.library.define("jaxflash_tests::rough_tanh", "(Tensor x) -> Tensor")
torch.library.impl("jaxflash_tests::rough_tanh", "CompositeExplicitAutograd", lambda x: x.tanh())


class RoughTanh(torch.autograd.Function):
    """A custom operator behind a Function, which is how attention-gym builds its approximate tanh."""

    forward = staticmethod(lambda x: torch.ops.jaxflash_tests.rough_tanh(x))
    setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(output))
    backward = staticmethod(lambda ctx, dy: dy - dy * ctx.saved_tensors[0].square())


def assert_as_plain(options, change=lambda scores: scores, seen=True, learned=()):
    """`change` and `seen` are the functions of `options`, on whole matrices."""
    q, k, v, d_out = normal(4, BATCH, HEADS, ROWS, 16)
    leaves = [*(x.requires_grad_() for x in (q, k, v)), *learned]
    scores = torch.where(torch.as_tensor(seen, device=DEVICE), change(q @ k.mT / 4), -torch.inf)
    results = flex_attention(q, k, v, **options), scores.softmax(-1) @ v
    ours, plain = ([out, *torch.autograd.grad(out, leaves, d_out)] for out in results)
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)


def test_hard_case_55_an_approximate_tanh():
    cap = torch.tensor(2.0, device=DEVICE, requires_grad=True)
    options = {"score_mod": lambda s, b, h, q, kv: cap * RoughTanh.apply(s / cap)}
    assert_as_plain(options, lambda s: cap * (s / cap).tanh(), learned=[cap])
    q = normal(BATCH, HEADS, ROWS, 16)
    with torch.inference_mode():
        out = flex_attention(q, q, q, **options)
    torch.testing.assert_close(out, flex_attention(q, q, q, **options))


def test_hard_case_55_a_score_function_of_200_operations():
    def chain(s, *_):
        for _ in range(100):
            s = s * 0.999 + 0.001
        return s

    assert_as_plain({"score_mod": chain}, chain)


def top(count, tile):
    """Each tile of queries sees `count` tiles of keys. Those that do not exist are never met."""
    tiles = -(-ROWS // tile)
    ranks = normal(BATCH, HEADS, tiles, max(tiles, 2 * count))
    ranks[..., 0] = 99
    chosen = ranks.topk(count).indices.int()
    return lambda b, h, q, kv: (chosen[b, h, q // tile] == kv // tile).any()


def untranslated():
    return lambda b, h, q, kv: (torch.lgamma((q - kv).abs() + 1.0) < 40 * (h + 1)) | (kv == b)


@pytest.mark.parametrize(
    ("make", "block_size"),
    [
        pytest.param(lambda: top(100, 1), 128, id="top 100 keys"),
        pytest.param(lambda: top(300, 25), 25, id="top 300 whole blocks"),
        pytest.param(untranslated, (40, 24), id="no translation"),
    ],
)
def test_hard_case_55_any_finished_block_mask_runs(make, block_size):
    sizes = make(), BATCH, HEADS, ROWS, ROWS, DEVICE
    block_mask = create_block_mask(*sizes, BLOCK_SIZE=block_size)
    assert_as_plain({"block_mask": block_mask}, seen=create_mask(*sizes))


def test_hard_case_55_shared_lists_leave_each_head_its_own_function():
    def mask_mod(b, h, q, kv):
        return (torch.lgamma(kv % 7 + 1.0) < h + 1) & (kv % 5 != b + 1)

    block_mask = create_block_mask(mask_mod, None, None, ROWS, ROWS, DEVICE)
    options = {"block_mask": block_mask, "mask_mod": lambda b, h, q, kv: kv <= q}
    assert_as_plain(options, seen=create_mask(mask_mod, BATCH, HEADS, ROWS, ROWS, DEVICE).tril())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda x: {"mask_mod": lambda b, h, q, kv: x[0, 0, q] > 0},
            "mask_mod .* by q, .* up to 7, .* size 7",
        ),
        (lambda x: {"mask_mod": lambda b, h, q, kv: x[0][0][kv] > 0}, "by kv"),
        (lambda x: {"score_mod": lambda s, b, h, q, kv: s + x[b, 0, 0]}, "score_mod .* by batch"),
        (lambda x: {"score_mod": lambda s, b, h, q, kv: s + x[:, h].sum()}, "by head"),
    ],
)
def test_hard_case_51_a_tensor_that_is_too_short_for_its_index(options, message):
    q = normal(3, 3, 8, 16)
    with pytest.raises(IndexError, match=message):
        flex_attention(q, q, q, **options(normal(2, 2, 7)))


def test_hard_case_51_ids_beyond_32_bits_do_not_pass_for_one_document():
    q, ids = normal(1, 1, 2, 16), integers([2**40, 2**41])
    with jaxflash.debug_checks(not ids.is_cpu), pytest.raises(ValueError, match=f"32 bits.* reads {2**40}"):
        flex_attention(q, q, q, mask_mod=lambda b, h, i, j: ids[i] == ids[j])
    no_end = integers(2**63 - 1)
    out = flex_attention(q, q, q, mask_mod=lambda b, h, i, j: j < no_end)
    torch.testing.assert_close(out, (q @ q.mT / 4).softmax(-1) @ q)
