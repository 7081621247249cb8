"""`benchmarks.fp8_error`, at tiny sizes and with stand-ins for its peer."""

import pytest
import torch

from benchmarks import fp8, fp8_error
from benchmarks.fp8_error import INPUTS, Shape
from tests.support.tensors import DEVICE

SHAPES = [Shape(24, 100, 4, 2, causal=True)]


def compare(peer, capsys):
    """The exit status, and the last four cells of each row."""
    status = fp8_error.compare(SHAPES, [64], DEVICE, peer)
    rows = [
        line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if "causal" in line
    ]
    assert [row[4] for row in rows] == list(INPUTS)
    return status, [row[5:] for row in rows]


def plain(rounded, noise=0.0):
    def attend(q, k, v, causal, **descales):
        return fp8.plain_attention(*fp8.dequantize((q, k, v), descales), causal, rounded) + noise

    return attend


def test_without_a_peer_it_prints_our_errors(capsys):
    status, rows = compare(None, capsys)
    assert status == 0
    for rounding, ours, *peer in rows:
        assert 0 < float(ours) < 2 * float(rounding) and peer == ["-", "-"]


@pytest.mark.parametrize(
    ("peer", "expected"), [(plain(True, 0.1), 0), (plain(False, 1e-5), 1), (plain(True, torch.nan), 1)]
)
def test_the_ratio_decides_the_status(peer, expected, capsys):
    status, rows = compare(peer, capsys)
    assert status == expected
    for _, ours, theirs, ratio in rows:
        assert float(ratio) == pytest.approx(float(ours) / float(theirs), rel=2e-3, abs=1e-3, nan_ok=True)
