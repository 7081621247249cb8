"""The demo, cut short."""

import sys

import numpy as np

from examples import demo


def test_the_demo_names_its_kernels_and_follows_the_stock_attention(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", "--steps", "3"])
    assert demo.main() == 0
    printed = capsys.readouterr().out
    assert "Kernels: hopper" in printed or "Kernels: portable" in printed
    assert printed.count("The loss follows") == 2


def test_the_demo_notices_a_loss_that_departs():
    for bad in (1.1, np.nan):
        assert not demo.compare("", lambda _, flash, bad=bad: iter([1, bad if flash else 1]), np.zeros(2))
