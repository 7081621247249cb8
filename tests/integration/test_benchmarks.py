"""The benchmark harness, in all that needs no GPU."""

import dataclasses
import math
import sys
import types
from functools import partial

import jax
import jax.numpy as jnp
import pytest
import torch

from benchmarks import accuracy, contenders, decode_step, derivatives, rows, runner, table, timing
from benchmarks.__main__ import main
from benchmarks.accuracy import Reference, plain_attention
from benchmarks.calls import bind, make_inputs, tensors_from
from benchmarks.compiling import Compiler
from benchmarks.contenders import BACKENDS, PEERS, Contender, Job
from benchmarks.results import Outcome, Race, Results
from benchmarks.row import DIRECTIONS, Row
from torch_bridge import fa3

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"
SMALL = Row("small", "dense", (96,), heads=4, kv_heads=2, d=32, dv=32, causal=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window_left", [None, 0, 3, 8, 100])
def test_flops_count_the_visible_pairs(causal, window_left):
    row = Row("row", "varlen", (1, 9, 20), 6, 2, 24, 16, causal, window_left)
    pairs = sum(
        not (causal and key > query) and (window_left is None or query - key <= window_left)
        for length in row.lengths
        for query in range(length)
        for key in range(length)
    )
    assert row.flops("forward") == 2 * (24 + 16) * 6 * pairs
    assert row.flops("backward") == 2.5 * row.flops("forward")


def test_a_chunk_is_the_last_queries_of_each_sequence():
    row = dataclasses.replace(SMALL, lengths=(96, 96), chunk=20)
    assert row.flops("forward") == 2 * 64 * 4 * 2 * sum(range(77, 97))
    races = runner.run([row], DIRECTIONS, [BACKENDS["portable"]], Compiler([], 0), one_second_each, DEVICE)
    assert [race.outcomes["portable"].status for race in races] == ["ok", "ok"]


def test_the_derivatives_that_are_timed_run():
    out, with_max, pushed = (call() for call in derivatives.calls(SMALL, None).values())
    assert (with_max[0] == out).all() and (pushed[0] == out).all() and pushed[1].any()
    assert derivatives.hessian_vector_product(64, 2, 8)[1] > 0


@pytest.mark.gpu_too
@pytest.mark.parametrize("name", ["jaxflash", "jaxflash, `append_kv` apart", "fa3-split2-planned"])
def test_the_decode_steps_that_are_timed_pass_their_check(name):
    """The bridge stands in for FlashAttention-3, whose signatures it has."""
    step, (layers, held) = decode_step.contenders(fa3)[name], decode_step.draw(2, 2, 40, DEVICE)
    decode_step.check(name, lambda: step(layers, held), layers)
    with pytest.raises(RuntimeError, match="did not write"):
        decode_step.check(name, lambda: step(layers, held - 1), layers)
    with pytest.raises(RuntimeError, match="wrong output"):
        decode_step.check(name, lambda: step(layers, held)[::-1], layers)
    if DEVICE == "cuda":
        assert decode_step.microseconds({name: decode_step.captured(name, step, layers, held)})[name] > 0


def test_rows_are_chosen_by_name_pattern_or_group():
    def names(*patterns):
        return [row.name for row in rows.select(patterns)]

    assert len(names()) == 33
    assert names("varlen") == ["packed-long", "packed-short"]
    assert names("vit-577", "d64-s1k-*", "vit*") == ["d64-s1k-full", "d64-s1k-causal", "vit-577"]
    assert names("flex", "options", "serving")[4:] == [row.name for row in rows.variants()]
    assert names("flex")[:4] == names("flex-*") == [row.name for row in rows.offered()[33:37]]
    assert not set(names("flex")) & set(names("options"))
    assert names("serving") == ["plain-decode", "fp8-cache", "plain-prefill", "paged-prefill"]
    assert len(names("decode")) == 7
    assert not set(names("options")) & set(names())
    assert names("segment-ids", "sinks") == ["plain", "sinks", "plain-varlen", "segment-ids"]


def test_no_peer_runs_a_row_without_its_option():
    def entrants(name):
        row = rows.select([name])[-1]
        peers = (dataclasses.replace(peer, module="math") for peer in PEERS.values())
        return [peer.name for peer in peers if not peer.refusal(row, "forward")]

    assert entrants("d128-s4k-causal") == ["fa3", "fa3-jax", "fa4", "cudnn", "fa2"]
    assert entrants("llama-8b-chunk-of-32k") == ["fa3", "fa3-jax", "fa4", "fa2"]
    assert entrants("softcap-4k") == ["fa3", "fa4"]
    assert entrants("dropout") == ["cudnn", "fa2", "efficient"]
    assert entrants("learned-bias") == ["cudnn", "efficient", "cudnn-folded", "efficient-folded"]
    assert entrants("alibi") == entrants("plain") == entrants("fp8-cache") == []
    assert entrants("flex-documents") == entrants("learned-table-4k") == ["flex"]
    assert entrants("built-in-causal") == entrants("built-in-the-call") == []
    assert entrants("fp8-d256-16k-causal") == ["fa3"]
    assert (entrants("nsa-64k-group16"), entrants("nsa-16k-group4")) == (["fla"], [])
    assert entrants("d512-s4k-causal")[-1] == "efficient"
    assert entrants("b8-2k-page16") == [f"fa3-split{2**i}" for i in range(7)]


@pytest.mark.parametrize("arguments", [["softcap-8k"], ["fp4"], ["--peers", "fa9"], ["--report", "absent"]])
def test_bad_arguments_are_named(arguments, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert arguments[-1] in capsys.readouterr().err


def test_rounds_rotate_and_the_median_round_counts():
    schedule = timing.rotate({"a": 2, "b": 1}, rounds=3)
    assert "".join(turn.name for turn in schedule) == "abbaab"
    marker = (f"at::cuda::{timing.MARKER}(long)", 5)
    launches = [("set-up", 999), marker]
    for (_, calls), duration in zip(schedule, [10, 70, 90, 40, 20, 80], strict=True):
        launches += [("memset", 1), ("main", duration)] * calls + [marker]
    events = [timing.Event(1000 * i, duration, name) for i, (name, duration) in enumerate(launches)]
    timings = timing.summarise(schedule, timing.split_at_markers(reversed(events)))
    assert timings["a"].kernels == pytest.approx({"memset": 1e-9, "main": 20e-9})
    assert timings["a"].seconds == pytest.approx(21e-9)
    assert timings["b"].rounds == pytest.approx([71e-9, 91e-9, 81e-9])


def test_time_that_kernels_share_counts_once():
    burst = [timing.Event(0, 10, "first"), timing.Event(4, 20, "waiting"), timing.Event(30, 5, "apart")]
    kernels = timing.summarise([timing.Round("a", 1)], [burst])["a"].kernels
    assert kernels == pytest.approx({"first": 10e-9, "waiting": 14e-9, "apart": 5e-9})


@pytest.mark.parametrize("spoil", [0.0, math.nan])
def test_one_bad_token_of_one_head_fails_the_check(spoil):
    inputs = make_inputs(SMALL, "cpu")
    reference = Reference(SMALL, inputs)
    out = plain_attention(SMALL, inputs, torch.float32)["out"].bfloat16()
    assert reference.errors("forward", [out])["out"] < 1
    out[90, 3] = spoil
    assert reference.errors("forward", [out])["out"] > 1


def plain_jax(row, q, k, v, extras):
    return jax.nn.dot_product_attention(q, k, v, is_causal=row.causal)


def unmasked(row, *operands):
    return PEERS["fa2"].attend(dataclasses.replace(row, causal=False), *operands)


def broken(*operands):
    raise RuntimeError("no kernel")


def declines(*operands):
    raise RuntimeError("No available kernel. Aborting execution.")


def one_second_each(calls):
    for call in calls.values():
        jax.block_until_ready(call())
    return {name: timing.Timing(1.0, {"kernel": 1.0}, [1.0]) for name in calls}


def test_every_contender_gets_an_outcome():
    entrants = [
        Contender("broken", "torch", "torch", broken),
        Contender("absent", "torch", "no_such_peer", broken),
        Contender("unmasked", "torch", "torch", unmasked),
        Contender("plain", "jax", "jax", plain_jax),
        PEERS["fa2"],
        Contender("declines", "torch", "torch", declines),
    ]

    races = list(runner.run([SMALL], DIRECTIONS, entrants, Compiler([], 0), one_second_each, DEVICE))
    assert [race.direction for race in races] == list(DIRECTIONS)
    for race in races:
        statuses = [each.status for each in race.outcomes.values()]
        assert statuses == ["error", "skipped", "wrong", "ok", "ok", "skipped"]
        assert "no kernel" in race.outcomes["broken"].reason
        assert "no_such_peer" in race.outcomes["absent"].reason
        assert race.outcomes["plain"].seconds == 1.0


@pytest.mark.filterwarnings("error:Compiling in the main process")
def test_jaxflash_compiled_in_another_process_passes_the_check():
    row = dataclasses.replace(SMALL, group="varlen", lengths=(70, 26), window_left=40, sinks=True)
    jobs = [Job(BACKENDS["portable"], row, direction) for direction in DIRECTIONS]
    compiler = Compiler(jobs, processes=1)
    compiler.wait()
    inputs = make_inputs(row, DEVICE)
    reference = Reference(row, inputs)
    for job in jobs:
        assert max(reference.errors(job.direction, tensors_from(bind(job, inputs, compiler))).values()) < 1


def shrunk(row):
    """With a cap that standard normal scores can feel."""
    lengths = (40, 40) if row.group == "dense" else (50, 30)
    return dataclasses.replace(
        row, lengths=lengths, heads=4, kv_heads=4, d=16, dv=16, softcap=row.softcap and 1.0
    )


def test_every_variant_runs_and_is_checked(monkeypatch):
    monkeypatch.setattr(accuracy, "_SCORES_AT_ONCE", 2 * 40 * 40)
    math_sdpa = partial(contenders._sdpa, "MATH")  # It runs without a GPU, and refuses is_causal with a bias.
    peers = [dataclasses.replace(PEERS[name], attend=math_sdpa) for name in ("efficient", "efficient-folded")]
    variants, entrants = list(map(shrunk, rows.select(["options"]))), [BACKENDS["portable"], *peers]
    races = list(runner.run(variants, DIRECTIONS, entrants, Compiler([], 0), one_second_each, DEVICE))
    for race in races:
        statuses = [race.outcomes[each.name].status for each in entrants]
        expected = {"dropout": ["unchecked", "skipped"], "bias": ["error", "ok"]}
        assert statuses == ["ok", *expected.get(race.row.removeprefix("learned-"), ["skipped"] * 2)], race
        assert ("portable-plain" in race.outcomes) == (race.row != race.baseline)
    checked = {race.row: list(race.outcomes["portable"].errors) for race in races}
    assert checked["bias"] == ["dq", "dk", "dv"]
    assert (checked["sinks"][3:], checked["learned-bias"][3:]) == (["dsinks"], ["dbias"])


@pytest.mark.parametrize("name", ["softcap", "alibi", "sinks", "dropout", "bias"])
def test_a_result_without_the_option_fails_the_check(name):
    plain, row = map(shrunk, rows.select([name]))
    out = plain_attention(plain, make_inputs(plain, "cpu"), torch.float32)["out"]
    assert Reference(row, make_inputs(row, "cpu")).errors("forward", [out])["out"] > 1


PAGED = Row("paged", "decode", (37, 5, 16), 4, 2, 16, 16, causal=True, page_size=8, q_len=2)


def gathered(row, q, k, v, extras):
    """Paged attention by `jax.nn`."""
    k, v = (jax.lax.collapse(x[extras["page_table"]], 1, 3).astype(jnp.float32) for x in (k, v))
    positions = extras["kv_lengths"][:, None] - row.q_len + jnp.arange(row.q_len)
    mask = jnp.arange(k.shape[1]) <= positions[:, None, :, None]
    return jax.nn.dot_product_attention(q.astype(jnp.float32), k, v, mask=mask).astype(q.dtype)


def test_decode_is_scored_in_bytes_against_the_best_split_count(monkeypatch, tmp_path):
    def flash_mha_with_kvcache(q, k, v, *, cache_seqlens, page_table, is_causal, window_size, num_splits):
        assert (page_table.dtype, is_causal, window_size) == (jnp.int32, True, (-1, -1))
        counts.append(num_splits)
        return gathered(PAGED, q, k, v, {"page_table": page_table, "kv_lengths": cache_seqlens})

    def measure(calls):
        seconds = {name: {"ours": 1e-9, "fa3-split4": 2e-9}.get(name, 4e-9) for name in calls}
        return {name: timing.Timing(x, {}, [x]) for name, x in seconds.items()}

    counts, names = [], ["fa2", "fa3-split1", "fa3-split4"]
    module = types.SimpleNamespace(flash_mha_with_kvcache=flash_mha_with_kvcache)
    monkeypatch.setitem(sys.modules, "flash_attn3_jax", module)
    peers = [dataclasses.replace(peer, limits=None) for peer in map(PEERS.get, names)]
    entrants = [Contender("ours", "jax", "jaxflash", gathered), *peers]
    (race,) = runner.run([PAGED], DIRECTIONS, entrants, Compiler([], 0), measure, DEVICE)
    assert counts == [1, 4]
    assert [each.status for each in race.outcomes.values() if each.status != "skipped"] == ["ok"] * 3
    assert race.kv_bytes == 58 * 2 * 32 * 2
    assert race.flops == 2 * 32 * 4 * (2 * 58 - 3)

    Results("H100", {}, "", ["ours"], names, [race]).save(tmp_path / "results.json")
    assert main(["--report", str(tmp_path / "results.json")]) == 0
    text = (tmp_path / "table.md").read_text()
    assert "| paged | 7424 | 3712 | fa3-split4 | 2.00 |" in text
    assert "| **lowest** |  |  |  | 2.00 |" in text
    assert "TFLOP" not in text
    assert "Peers without" not in text
    assert not list(tmp_path.glob("*.svg"))


def test_pages_are_shuffled_and_each_sequence_is_judged_alone():
    row = dataclasses.replace(PAGED, lengths=(2000, 2, 2), fp8=True)
    inputs = make_inputs(row, DEVICE)
    page_table = inputs.extras["page_table"]
    pages = [*page_table[0].tolist(), *page_table[1:, 0].tolist()]
    assert pages != sorted(pages) == list(range(252))
    job = Job(BACKENDS["portable"], row, "forward")
    (out,) = tensors_from(bind(job, inputs, Compiler([], 0)))
    reference = Reference(row, inputs)
    assert reference.errors("forward", [out])["out"] < 1
    out = out.clone()
    out[0] *= 1.05
    assert reference.errors("forward", [out])["out"] > 1


@pytest.fixture
def results():
    def ok(seconds):
        return Outcome("ok", seconds=seconds)

    wrong = Outcome("wrong", "out has 9 times the allowed error", seconds=1.0)
    skipped = Outcome("skipped", "built without windows")
    races = [
        Race("wins", "forward", 10**14, {"hopper": ok(0.25), "fa3": ok(2.0), "fa2": ok(4.0)}),
        Race("loses", "forward", 10**14, {"hopper": ok(2.0), "fa3": wrong, "fa2": ok(4.0)}),
        Race("wins", "backward", 10**14, {"hopper": ok(1.0), "fa3": skipped, "fa2": ok(1.25)}),
        Race("loses", "backward", 10**14, {"hopper": wrong, "fa3": skipped, "fa2": ok(1.0)}),
    ]
    return Results("H100", {"jax": "0.11.2"}, "python -m benchmarks", ["hopper"], ["fa3", "fa2"], races)


def test_ratios_are_to_the_fastest_peer_even_if_it_is_wrong(results):
    assert results.ratios("forward", "hopper") == [8.0, 0.5]
    assert results.geometric_mean("forward", "hopper") == pytest.approx(2.0)
    text = table.markdown(results)
    assert "| wins | 400 | 50 | 25 | fa3 | 8.00 |" in text
    assert "| loses | 50 | 100 (wrong) | 25 | fa3 | 0.50 |" in text
    assert "**1.25** (1 of 2 rows)" in text
    assert "built without windows" in text


def test_variants_have_their_own_table_and_stay_off_the_scoreboard(results, tmp_path):
    def race(direction, *micros):
        outcomes = [Outcome("ok", seconds=x * 1e-6) if x else Outcome("error", "no kernel") for x in micros]
        names = ("hopper", "hopper-plain", "fa3", "fa2")
        return Race("learned-bias", direction, 1, dict(zip(names, outcomes, strict=True)), baseline="plain")

    forward, backward = race("forward", 100, 90, 50, 200), race("backward", 300, 150, None, 600)
    results.races += [forward, backward]
    assert results.ratios("forward", "hopper") == [8.0, 0.5]
    text = table.markdown(results)
    assert "| learned-bias | hopper | 100 | 300 | 400 | 0.90 / 0.50 / 0.60 | 0.50 / 2.00 / 2.00 |" in text
    assert "| learned-bias | fa3 | 50 | ERROR | ERROR |" in text
    results.save(tmp_path / "results.json")
    main(["--report", str(tmp_path / "results.json")])
    assert "learned-bias" not in (tmp_path / "hopper.svg").read_text()

    results.races = [forward]
    results.save(tmp_path / "results.json")
    assert main(["--report", str(tmp_path / "results.json"), "--out", str(tmp_path / "alone")]) == 0
    (report,) = (tmp_path / "alone").iterdir()
    assert "| 100 | - | - | 0.90 / - / - | 0.50 / - / - |" in report.read_text()


def test_the_report_is_rebuilt_from_json_and_our_failure_is_loud(results, tmp_path):
    results.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == results
    assert main(["--report", str(tmp_path / "results.json")]) == 1
    assert "**FAILED**: hopper on loses, backward" in (tmp_path / "table.md").read_text()
    chart = (tmp_path / "hopper.svg").read_text()
    assert all(text in chart for text in ("loses", ">0.50<", "geometric mean 2.00", ">failed<"))
