"""The examples. The demo is cut short."""

import sys

import jax
import numpy as np
from flax import nnx

from examples import demo, generate, nsa, sparse_latent, torch_llama, vllm_flex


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


def test_the_nsa_model_learns(capsys):
    assert nsa.main(steps=6) == 0
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[-6:]]
    assert losses[-1] < losses[0] - 1


def test_the_nsa_layer_is_causal():
    layer = nsa.NativeSparseAttention(nsa.default_dtype(), nnx.Rngs(0))
    x, other = np.random.default_rng(0).standard_normal((2, 1, 128, nsa.WIDTH), np.float32)
    run = nnx.jit(lambda layer, x: layer(x).astype("float32"))
    out = np.asarray(run(layer, x))
    assert np.isfinite(out).all()
    for start in (1, 15, 16, 17, 90, 95, 96, 127):  # At the edges of blocks, and within them.
        changed = np.asarray(run(layer, np.concatenate([x[:, :start], 3 * other[:, start:]], axis=1)))
        np.testing.assert_array_equal(changed[:, :start], out[:, :start])
        assert (changed != out)[:, start:].any(-1).all()


def test_nsa_chooses_the_first_block_its_own_and_the_weightiest():
    q = np.ones((1, 128, nsa.HEADS, nsa.DIM), np.float32)
    summaries = np.ones((1, 8, 1, nsa.DIM), np.float32) * np.float32([0, 1, 4, 2, 3, 0, 0, 9])[:, None, None]
    indices, counts = nsa.choose_blocks(q, summaries, np.full(q.shape[:-1], 40, np.float32))
    chosen = {token: sorted(indices[0, token, 0, : counts[token, 0]].tolist()) for token in (0, 16, 100)}
    assert chosen == {0: [0], 16: [0, 1], 100: [0, 2, 4, 6]}


def test_the_sparse_latent_model_learns_and_decodes(monkeypatch, capsys):
    monkeypatch.setattr("examples.task.BATCH", 1)
    assert sparse_latent.main(steps=4) == 0
    assert "Decoding matches" in capsys.readouterr().out


def test_the_indexer_alone_learns_from_its_own_loss():
    layer = sparse_latent.SparseLatentAttention("float32", nnx.Rngs(0))
    x = np.random.default_rng(0).standard_normal((1, 40, sparse_latent.WIDTH), np.float32)
    gradients = nnx.jit(nnx.grad(lambda layer: layer(x)[1]))(layer)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradients))
    assert {name for name, part in gradients.items() if any(map(np.any, jax.tree.leaves(part)))} == {
        "indexer"
    }
