"""The latent rows of the benchmark harness, in all that needs no GPU."""

import dataclasses
import types

import pytest
import torch

from benchmarks import latent, rows, runner, table, vllm_peers
from benchmarks.accuracy import Reference, plain_attention
from benchmarks.calls import make_inputs
from benchmarks.compiling import Compiler
from benchmarks.contenders import BACKENDS, PEERS
from benchmarks.results import Results
from benchmarks.row import DIRECTIONS
from tests.integration.test_benchmarks import DEVICE, one_second_each


def small(name, **changes):
    (row,) = rows.select([name])
    sizes = (
        {"lengths": (40, 23), "page_size": 8, "q_len": 2} if row.page_size else {"lengths": (40,), "q_len": 8}
    )
    sizes |= {"heads": 4, "d": 48, "dv": 32, "blocks": row.blocks and 16}
    return dataclasses.replace(row, **sizes | changes)


def test_only_chosen_tokens_count_and_a_latent_key_counts_once():
    dense, tokens, sparse = rows.select(["mla-h16-q1-even", "top2k-h128", "top2k-decode-fp8"])
    assert (dense.kv_bytes(), sparse.kv_bytes()) == (64 * 4096 * 576 * 2, 64 * 2048 * 576)
    assert tokens.flops("forward") == 2 * (576 + 512) * 128 * 4096 * 2048


def test_the_check_agrees_with_masked_attention_on_distinct_visible_tokens(monkeypatch):
    monkeypatch.setattr(latent, "_AT_ONCE", 3 * 16 * 48)
    inputs = make_inputs(row := small("top2k-h128"), "cpu")
    visible = (inputs.extras["block_indices"][0, :, 0, :, None] == torch.arange(40)).any(1)
    assert (visible.tril(32).sum(1) == 16).all()
    q, k = leaves = [x.float().requires_grad_() for x in inputs[:2]]
    out = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, k[..., :32])), visible, enable_gqa=True
    ).transpose(1, 2)
    expected = [x[0] for x in (out, *torch.autograd.grad(out, leaves, inputs.d_out.float()))]
    torch.testing.assert_close([*plain_attention(row, inputs, torch.float32).values()], expected)


def test_flashmla_gets_the_chosen_values_in_its_own_format(monkeypatch):
    def sparse_decode_fwd(q, cache, indices, *rest):
        quantised, descales, rotary = cache.flatten(0, 2)[indices.long()].split([512, 16, 128], -1)
        values = quantised.view(torch.float8_e4m3fn).float()
        values = values * descales.view(torch.float32).repeat_interleave(128, -1)
        keys = torch.cat([values, rotary.view(torch.bfloat16)], -1)
        return (q.float() @ keys.mT * rest[-1]).softmax(-1) @ values, None, "tiles", "splits"

    monkeypatch.setattr(
        vllm_peers, "_operators", lambda _: types.SimpleNamespace(sparse_decode_fwd=sparse_decode_fwd)
    )
    inputs = make_inputs(row := small("top2k-decode-fp8", d=576, dv=512), "cpu")
    extras = inputs.extras | vllm_peers.flashmla_prepare(row, *inputs[:2], inputs.extras)
    out = vllm_peers.flashmla(row, *inputs[:3], extras)
    assert extras["schedule"] == ("tiles", "splits")
    assert Reference(row, inputs).errors("forward", [out])["out"] < 0.01


@pytest.mark.parametrize("name", ["mla-h128-q1-fp8", "top2k-h128", "top2k-decode"])
def test_jaxflash_passes_the_check_in_a_table_of_its_own(name):
    row, entrants = small(name), [BACKENDS["portable"], PEERS["fa2"]]
    races = runner.run([row], DIRECTIONS, entrants, Compiler([], 0), one_second_each, DEVICE)
    results = Results("H100", {}, "", ["portable"], ["fa2"], list(races))
    assert not results.failures()
    assert [race.board for race in results.races] == [f"{row.group} {way}" for way in row.directions]
    assert f"| {row.group.capitalize()} forward | portable | portable µs |" in table.markdown(results)
