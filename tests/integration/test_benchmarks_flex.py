"""The flex rows of the benchmark harness, in all that needs no GPU."""

import dataclasses
from functools import partial

import jax
import pytest
import torch

import jaxflash
from benchmarks import block_mask, flex, rows, runner, table
from benchmarks.accuracy import Reference, plain_attention
from benchmarks.calls import bind, hidden_keys, make_inputs, tensors_from
from benchmarks.compiling import Compiler
from benchmarks.contenders import BACKENDS, PEERS, Contender, Job
from benchmarks.results import Outcome, Race, Results
from benchmarks.row import DIRECTIONS
from tests.integration.test_benchmarks import DEVICE, one_second_each

LENGTH = 160  # Beyond the table's reach.


def small(name):
    row = rows.select([name])[-1]
    mask = {"prefix": row.prefix and 70, "documents": row.documents and (20, 135, 5)}
    return dataclasses.replace(row, lengths=(LENGTH,), heads=4, kv_heads=4, d=16, dv=16, **mask)


def assert_passes(contender, row, directions, compiler=None):
    inputs = make_inputs(row, DEVICE)
    reference = Reference(row, inputs)
    for direction in directions:
        call = bind(Job(contender, row, direction), inputs, compiler or Compiler([], 0))
        errors = reference.errors(direction, tensors_from(call))
        assert max(errors.values()) < 1, errors
    return errors


@pytest.mark.parametrize("name", ["flex-causal", "flex-prefix-lm", "flex-documents"])
def test_the_function_the_check_and_the_flops_have_one_mask(name):
    row, key = small(name), torch.arange(LENGTH)
    visible = flex.mask_function(row, make_inputs(row, "cpu").extras)(0, 0, key[:, None], key)
    assert torch.equal(visible, ~hidden_keys(row, LENGTH, "cpu"))
    assert row.flops("forward") == 2 * 32 * 4 * visible.sum()


def test_the_rows_are_the_scoreboards():
    causal, prefix, documents, relative = rows.select(["flex-*"])
    assert (
        causal.flops("forward")
        == relative.flops("forward")
        == rows.select(["d128-s16k-causal"])[0].flops("forward")
    )
    assert (prefix.prefix, sum(documents.documents)) == (2048, 16384)
    slopes = make_inputs(small(relative.name), "cpu").extras["slopes"]
    assert slopes.tolist() == pytest.approx([2 ** (-(h + 1) / 2) for h in range(4)])
    assert block_mask.long_row().lengths == (sum(block_mask.long_row().documents),) == (131072,)


@pytest.mark.parametrize(
    "name", ["flex-prefix-lm", "flex-documents", "learned-slopes-4k", "learned-table-4k"]
)
def test_a_merely_causal_result_fails_the_check(name):
    plain, row = small("flex-causal"), small(name)
    out = plain_attention(plain, make_inputs(plain, "cpu"), torch.float32)["out"]
    assert Reference(row, make_inputs(row, "cpu")).errors("forward", [out])["out"] > 1


def oracle(row, q, k, v, extras):
    functions = {"mask": flex.mask_function(row, extras), "score_mod": flex.score_function(row, extras)}
    return jaxflash.reference(*(x.astype("float32") for x in (q, k, v)), **functions).astype(q.dtype)


@pytest.mark.parametrize("score", ["slopes", "table"])
def test_the_check_agrees_with_the_oracle_on_a_learned_arrays_gradient(score):
    errors = assert_passes(
        Contender("oracle", "jax", "jax", oracle), small(f"learned-{score}-4k"), ["backward"]
    )
    assert list(errors) == ["dq", "dk", "dv", f"d{score}"]


@pytest.mark.parametrize(
    ("name", "direction"),
    [("flex-documents", "forward"), ("built-in-the-call", "forward"), ("learned-table-4k", "backward")],
)
def test_jaxflash_passes_the_check(name, direction):
    assert_passes(BACKENDS["portable"], small(name), [direction])


@pytest.mark.filterwarnings("error:Compiling in the main process")
def test_a_block_mask_passes_between_programs_from_another_process():
    row, ours = small("flex-documents"), BACKENDS["portable"]
    compiler = Compiler(runner.jobs_for([ours], row, DIRECTIONS), processes=1)
    assert_passes(ours, row, DIRECTIONS, compiler)
    compiler.wait()


@pytest.mark.parametrize("name", ["flex-documents", "learned-table-4k"])
def test_compiled_flex_attention_passes_the_check(name):
    assert_passes(PEERS["flex"], small(name), DIRECTIONS if DEVICE == "cuda" else ["forward"])


def test_the_block_masks_benchmark_checks_and_reports(monkeypatch, capsys):
    monkeypatch.setattr(flex, "_compiled", lambda function: function)
    job, compiler = Job(BACKENDS["portable"], small("flex-documents"), "forward"), Compiler([], 0)
    compare = partial(block_mask.compare, job, compiler, one_second_each, DEVICE)
    assert compare() == 0
    assert capsys.readouterr().out.count("| 1000000 | 1.000 |") == 3

    build, forward = compiler.programs(job)
    one_document = lambda q, extras: build(q, jax.tree.map(lambda x: x * 0, extras))  # noqa: E731
    monkeypatch.setattr(compiler, "programs", lambda job: [one_document, forward])
    assert compare() == 1
    assert "FAILED" in capsys.readouterr().err


def test_flex_rows_have_tables_and_means_of_their_own():
    def race(name, seconds, **fields):
        outcomes = {"hopper": Outcome("ok", seconds=1.0), "flex": Outcome("ok", seconds=seconds)}
        return Race(name, "forward", 10**14, outcomes, **fields)

    results = Results("H100", {}, "", ["hopper"], ["flex"], [race("a", 1.0), race("b", 2.0, apart="flex")])
    assert (results.ratios("forward", "hopper"), results.ratios("flex forward", "hopper")) == ([1.0], [2.0])
    assert "| b | 100 | 50 | flex | 2.00 |" in table.markdown(results).split("| Flex forward |")[1]
