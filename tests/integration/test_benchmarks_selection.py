"""The selection rows of the benchmark harness, in all that needs no GPU."""

import dataclasses

import pytest
import torch

from benchmarks import rows, runner, selection, table
from benchmarks.accuracy import Reference, plain_attention
from benchmarks.calls import make_inputs
from benchmarks.compiling import Compiler
from benchmarks.contenders import BACKENDS, PEERS
from benchmarks.results import Results
from benchmarks.row import DIRECTIONS
from tests.integration.test_benchmarks import DEVICE, one_second_each

SMALL = dataclasses.replace(
    rows.select(["nsa-16k-group4"])[0],
    lengths=(96,),
    heads=4,
    kv_heads=2,
    d=16,
    dv=32,
    blocks=3,
    block_size=16,
)


def chosen_keys(row, indices):
    """True for each key of a chosen block, as `[batch, kv_heads, queries, keys]`."""
    block = torch.arange(row.lengths[0]) // row.block_size
    return (indices[..., None] == block).any(-2).transpose(1, 2)


def test_each_token_has_the_first_block_its_own_and_random_earlier_ones():
    extras = make_inputs(SMALL, "cpu").extras
    indices, counts = extras["block_indices"][0], extras["block_counts"][0]
    for token in range(96):
        own = token // 16
        for blocks, count in zip(indices[token].tolist(), counts[token].tolist(), strict=True):
            assert count == min(own + 1, 3)
            assert blocks == sorted(set(blocks[:count])) + [-1] * (3 - count)
            assert (blocks[0], blocks[count - 1]) == (0, own)
    assert indices[80:, :, 1].unique().tolist() == [1, 2, 3, 4]
    assert not torch.equal(indices[:, 0], indices[:, 1])
    assert SMALL.flops("forward") == 2 * (16 + 32) * 2 * chosen_keys(SMALL, indices[None]).sum()


@pytest.mark.parametrize("causal", [False, True])
def test_the_check_agrees_with_masked_attention(causal, monkeypatch):
    monkeypatch.setattr(selection, "_GATHERED_AT_ONCE", 50 * 48 * 16)  # Several parts, and a short last one.
    row = dataclasses.replace(SMALL, lengths=(96, 96), causal=causal)
    inputs = make_inputs(row, "cpu")
    visible = chosen_keys(row, inputs.extras["block_indices"]).repeat_interleave(2, dim=1)
    leaves = [x.float().requires_grad_() for x in inputs[:3]]
    out = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in leaves), visible.tril() if causal else visible, enable_gqa=True
    ).transpose(1, 2)
    expected = [x.flatten(0, 1) for x in (out, *torch.autograd.grad(out, leaves, inputs.d_out.float()))]
    torch.testing.assert_close(list(plain_attention(row, inputs, torch.float32).values()), expected)


def test_one_token_with_a_wrong_block_fails_the_check():
    inputs = make_inputs(SMALL, "cpu")
    reference = Reference(SMALL, inputs)
    inputs.extras["block_indices"][0, 90, 1, 0] = -1
    out, *gradients = plain_attention(SMALL, inputs, torch.float32).values()
    assert min((reference.errors("forward", [out]) | reference.errors("backward", gradients)).values()) > 1


def test_jaxflash_passes_the_check_and_fla_is_never_called_on_a_small_group():
    calls = []
    fla = dataclasses.replace(PEERS["fla"], module="torch", attend=lambda *operands: calls.append(operands))
    races = runner.run(
        [SMALL], DIRECTIONS, [BACKENDS["portable"], fla], Compiler([], 0), one_second_each, DEVICE
    )
    results = Results("H100", {}, "", ["portable"], ["fla"], list(races))
    assert not results.failures()
    assert not calls
    assert [race.board for race in results.races] == ["selection forward", "selection backward"]
    text = table.markdown(results)
    assert "| Selection backward | portable | portable µs | best peer | portable ratio |" in text
    assert text.count("| nsa-16k-group4 | 0 | 1000000 | - | - |") == 2
    assert "- fla, on nsa-16k-group4: needs a GQA group" in text
