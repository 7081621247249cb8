"""Meta tensors, and what `FlopCounterMode` counts. Nothing here runs a kernel."""

import contextlib
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import torch_bridge
from tests.support.processes import ROOT
from torch_bridge import flash_attn, flex_attention, paged_attention, selection_attention, varlen_attention

BATCH, QUERIES, KEYS, HEADS, KV_HEADS, DIM, V_DIM = 2, 24, 40, 4, 2, 32, 16


def meta(*shape, dtype=torch.bfloat16, learned=False):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=learned)


def qkv(queries=(BATCH, QUERIES), keys=(BATCH, KEYS)):
    shapes = (*queries, HEADS, DIM), (*keys, KV_HEADS, DIM), (*keys, KV_HEADS, V_DIM)
    return [meta(*shape, learned=True) for shape in shapes]


def packed():
    return qkv([QUERIES], [KEYS])


def of_sdpa(sequences, v_dim=V_DIM):
    """PyTorch's own counts, forward and backward, for sequences with these queries and keys."""
    shapes = [[(1, HEADS, *x) for x in ((q, v_dim), (q, DIM), (k, DIM), (k, v_dim))] for q, k in sequences]
    return sum(sdpa_flop_count(*x[1:]) for x in shapes), sum(sdpa_backward_flop_count(*x) for x in shapes)


def flex(q, k, v, table):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    functions = {"score_mod": lambda s, b, h, i, j: s * table[h], "mask_mod": lambda b, h, i, j: i >= j}
    return flex_attention(q, k, v, enable_gqa=True, **functions).transpose(1, 2)


def choices(*rows):
    return meta(*rows, KV_HEADS, 3, dtype=torch.int32)


DENSE = [(QUERIES, KEYS)] * BATCH
CALLS = {  # A function, the operands that it learns, and the queries and keys that count.
    "dense": (
        lambda q, k, v, bias: flash_attn(q, k, v, causal=True, bias=bias, dropout_rate=0.1),
        lambda: [*qkv(), meta(HEADS, QUERIES, KEYS, learned=True)],
        DENSE,
    ),
    "latent": (lambda q, k: flash_attn(q, k, None, v_dim=V_DIM), lambda: qkv()[:2], DENSE),
    "flash_attn_func": (torch_bridge.flash_attn_func, qkv, DENSE),
    "packed": (
        lambda *qkv: varlen_attention(*qkv, [0, 4, 20], torch.tensor([0, 30, 40])),
        packed,
        [(4, 30), (16, 10)],
    ),
    "packed, with meta offsets": (
        lambda *qkv: varlen_attention(*qkv, *[meta(3, dtype=torch.int32)] * 2),
        packed,
        [(QUERIES, KEYS)],
    ),
    "selection": (
        lambda *qkv: selection_attention(
            *qkv, choices(BATCH, QUERIES), None, block_size=4, return_stats=True
        )[0],
        qkv,
        [(QUERIES, 12)] * BATCH,
    ),
    "packed selection": (
        lambda *qkv: selection_attention(
            *qkv, choices(QUERIES), None, [0, 4, 20], cu_seqlens_k=[0, 30, 40], block_size=4
        ),
        packed,
        [(4, 12), (16, 10)],
    ),
    "flex": (flex, lambda: [*qkv(), meta(HEADS, dtype=torch.float32, learned=True)], DENSE),
}


@pytest.mark.parametrize(("function", "operands", "sequences"), CALLS.values(), ids=CALLS)
def test_meta_tensors_give_results_and_gradients(function, operands, sequences):
    out = function(*(tensors := operands()))
    assert (out.shape, out.dtype, out.is_meta) == ((*tensors[0].shape[:-1], V_DIM), torch.bfloat16, True)
    for x, dx in zip(tensors, torch.autograd.grad(out.sum(), tensors), strict=True):
        assert (dx.shape, dx.dtype, dx.is_meta) == (x.shape, x.dtype, True)


@pytest.mark.parametrize(("function", "operands", "sequences"), CALLS.values(), ids=CALLS)
def test_flops_are_counted_as_for_sdpa(function, operands, sequences):
    with FlopCounterMode(display=False) as counter:
        out = function(*operands())
        forward = counter.get_total_flops()
        out.sum().backward()
    assert (forward, counter.get_total_flops() - forward) == of_sdpa(sequences)


def test_the_operators_of_a_compiled_flex_attention_are_counted():
    graphs = []
    torch.compile(flex, fullgraph=True, backend=lambda *x: graphs.append(x) or x[0])(*CALLS["flex"][1]())
    ((graph, inputs),) = graphs
    with FlopCounterMode(display=False) as counter:
        graph(*inputs)[0].sum().backward()
    assert tuple(counter.get_flop_counts()["Global"].values()) == of_sdpa(DENSE)


PAGED = {
    "lengths on the host": ({"kv_lengths": [7, 30]}, [(3, 7), (3, 30)]),
    "meta lengths": ({"kv_lengths": meta(BATCH, dtype=torch.int32)}, [(3, 32)] * BATCH),
    "selection": (
        {"kv_lengths": [7, 30], "block_indices": choices(BATCH, 3), "block_size": 4},
        [(3, 7), (3, 12)],
    ),
}


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize(("options", "sequences"), PAGED.values(), ids=PAGED)
def test_a_decode_step_on_meta_tensors(options, sequences, is_counted):
    q, k, v = (x.detach() for x in qkv((BATCH, 3), (BATCH, 3)))
    cache = meta(8, 16, KV_HEADS, DIM), meta(8, 16, KV_HEADS, V_DIM), meta(BATCH, 2, dtype=torch.int32)
    rotary = dict.fromkeys(("rotary_cos", "rotary_sin"), meta(32, DIM // 2))
    with FlopCounterMode(display=False) if is_counted else contextlib.nullcontext() as counter:
        plan = torch_bridge.plan_paged(meta(BATCH, dtype=torch.int32), heads=HEADS, kv_heads=KV_HEADS)
        q = torch_bridge.append_kv(k, v, *cache, options["kv_lengths"], q=q, **rotary)[2]
        out, lse = paged_attention(q, *cache, plan=plan, return_lse=True, **options)
    assert (out.shape, lse.shape, lse.dtype) == ((BATCH, 3, HEADS, V_DIM), (BATCH, 3, HEADS), torch.float32)
    assert out.is_meta and plan.splits.is_meta
    assert not is_counted or counter.get_total_flops() == of_sdpa(sequences)[0]


def test_fp8_and_merging_on_meta_tensors():
    q, k, v, descales = torch_bridge.quantize_fp8(*(x.detach() for x in qkv()))
    out, lse = torch_bridge.merge_attention(*[flash_attn(q, k, v, return_lse=True, **descales)] * 2)
    assert (out.shape, out.dtype, lse.is_meta) == ((BATCH, QUERIES, HEADS, V_DIM), torch.bfloat16, True)


COUNTER_COMES_LATER = """
import sys, torch, torch_bridge

assert not {"torch._dynamo", "torch.distributed.tensor", "torch.utils.flop_counter"} & sys.modules.keys()
from torch.utils.flop_counter import FlopCounterMode

x = torch.empty(3, 1, 8, device="meta")
with FlopCounterMode(display=False) as counter:
    torch_bridge.flash_attn(x, x, x)
print(counter.get_total_flops())
"""


@pytest.mark.slow
@pytest.mark.newest
def test_importing_the_bridge_loads_no_counter_and_a_later_one_counts():
    command = [sys.executable, "-c", COUNTER_COMES_LATER]
    assert subprocess.check_output(command, cwd=ROOT, text=True) == f"{2 * 3 * 3 * 16}\n"
