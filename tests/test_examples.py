"""The examples. The demo is cut short."""

import sys

import numpy as np

from examples import demo, generate, torch_llama, vllm_flex


def test_the_demo_names_its_kernels_and_follows_the_stock_attention(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["demo", "--steps", "3"])
    assert demo.main() == 0
    printed = capsys.readouterr().out
    assert "Kernels: hopper" in printed or "Kernels: portable" in printed
    assert printed.count("The loss follows") == 2


def test_the_demo_notices_a_loss_that_departs():
    for bad in (1.1, np.nan):
        assert not demo.compare("", lambda _, flash, bad=bad: iter([1, bad if flash else 1]), np.zeros(2))


def test_the_llama_has_the_same_loss_on_both_attentions(monkeypatch, capsys):
    monkeypatch.setattr(torch_llama, "LARGE", torch_llama.TINY)
    assert torch_llama.main() == 0
    assert "The losses agree" in capsys.readouterr().out


def test_continuous_batching_matches_uncached_generation(monkeypatch, capsys):
    batches, schedule = [], generate.schedule

    def record(running, free_pages):
        batches.append(schedule(running, free_pages))
        return batches[-1]

    monkeypatch.setattr(generate, "schedule", record)
    assert generate.main() == 0
    printed = capsys.readouterr().out
    assert "[Beautiful is better] than ugly." in printed
    assert "19 of 19 requests match" in printed
    assert generate.step._cache_size() == 1
    counts = np.diff([batch.cu_seqlens_q for batch in batches])
    lengths = np.array([batch.kv_lengths for batch in batches])
    later_chunk = ((counts > 1) & (lengths > counts)).any(1)
    assert (later_chunk & (counts == 1).any(1)).any(), "no step mixed chunked prefill with decode"


def test_the_vllm_backend_matches_the_oracle_and_compiles_once(monkeypatch, capsys):
    assert vllm_flex.main() == 0
    printed = capsys.readouterr().out
    assert "4 of 4 calls match" in printed
    assert "[1, 130, 75, 1]" in printed, "no step mixed prefill with decode"
    assert vllm_flex.decoder._cache_size() == 1

    metadata = vllm_flex.metadata

    def with_the_images_of_other_requests(*arguments):
        batch = metadata(*arguments)
        return batch._replace(image_ranges=batch.image_ranges[::-1])

    monkeypatch.setattr(vllm_flex, "metadata", with_the_images_of_other_requests)
    assert vllm_flex.main() == 1
