"""The benchmark of a ring's step, and the arithmetic of its projection."""

import subprocess
import sys

import jax
import numpy as np
import pytest

from benchmarks import ring
from tests.support.processes import ROOT


def test_the_steps_add_up_to_a_causal_pass():
    case = ring.Case(1 << 20, 16)
    pairs = case.tokens**2 / 2
    assert case.gpus**2 * case.step_flops("forward") == 4 * ring.DIM * ring.HEADS * pairs


def test_a_pass_takes_the_longer_of_step_and_transfer_or_their_sum():
    case = ring.Case(1 << 20, 8)
    rate = case.transfer_bytes(keys=True, sums=False)  # K and V take a second, and their sums two.
    assert rate == 131072 * ring.KV_HEADS * ring.DIM * 2 * 2
    assert case.total("forward", 5.0, rate, overlapped=True) == 8 * 5
    assert case.total("forward", 0.5, rate, overlapped=True) == 7 + 0.5
    assert case.total("forward", 5.0, rate, overlapped=False) == 8 * 5 + 7
    assert case.total("backward", 5.0, rate, overlapped=True) == 8 * 5 + 2
    assert case.total("backward", 5.0, rate, overlapped=False) == 8 * 5 + 7 + 7 * 2


def test_the_report_keeps_the_projection_apart():
    case = ring.Case(1 << 20, 8)
    text = "\n".join(ring.report([case], {(case, "forward"): 0.05, (case, "backward"): 0.15}))
    measured, projected = text.split("PROJECTION, not measured")
    assert "| 8 | 131,072 | 50.00 | 704 | 150.00 | 586 |" in measured
    assert "| 8 | InfiniBand | 50.00 / 150.00 | 2.68 / 8.05 | 400 / 1205 | 704 / 584 |" in projected


def test_each_call_adds_to_the_sums_of_the_last():
    case = ring.Case(8 * 32, 8)
    calls = ring.steps_of([case])
    for direction in ring.PASSES:
        once, twice = (np.array(jax.tree.leaves(calls[case, direction]())[0]) for _ in range(2))
        assert np.isfinite(twice).all()
        assert (once != twice).any(-1)[:, case.shard // 2 :].all()


def test_the_command_prints_both_tables():
    command = sys.executable, "-m", "benchmarks.ring", "--tokens", "1024", "--gpus", "8"
    printed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    measured, projected = printed.split("PROJECTION, not measured: 1,024 tokens")
    assert "| 8 | 128 | " in measured and "| 8 | NVLink | " in projected


@pytest.mark.parametrize(
    ("argv", "message"),
    [(["--gpus", "2"], "must be 5 or more"), (["--tokens", "1000"], "multiple of 16"), ([], "finds no GPU")],
)
def test_bad_arguments(monkeypatch, capsys, argv, message):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    with pytest.raises(SystemExit):
        ring.main(argv)
    assert message in capsys.readouterr().err
