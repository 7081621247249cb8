"""The Hopper kernels of `wide/`, at sizes that give a CTA several tiles and blocks.

`test_hopper_interpreted.py` has their smallest cases, which need no GPU.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.kernels.test_centring import assert_dq_accurate, with_means
from tests.kernels.test_large_scores import assert_like_reference, row_bias
from tests.support import caches, problems, selections
from tests.support.caches import descales, paged
from tests.support.cases import OFFSETS, learning
from tests.support.problems import dense, documents, dropout, latent, normal, packed, patchy_mask, run, slopes

pytestmark = pytest.mark.hopper
LATENT = {"dims": (576, 512), "layout": "latent", "causal": True}


def relative(table):
    return {
        "score_mod": lambda score, b, h, q, kv: score + table[jnp.clip(q - kv, 0, 49)],
        "mask": lambda b, h, q, kv: (q >= kv) | (kv < 70),
    }


DENSE = {
    "causal": lambda: dense(1100, batch=(2,), heads=(8, 4), dims=(512, 512), causal=True),
    "packed-mix": lambda: packed(
        *OFFSETS,
        tokens=(340, 505),
        heads=(2, 1),
        dims=(328, 72),
        dtype=jnp.float16,
        window=(100, 20),
        kv_starts=[3, 0, 0, 70],
        softcap=3.0,
        lse_gradient=True,
        **dropout(0.2),
        **learning(sinks=normal(2), alibi_slopes=slopes(4, 2)),
    ),
    "latent-tables": lambda: latent(
        dense(
            150,
            333,
            heads=(2, 1),
            dims=(576, 512),
            q_lengths=[140],
            kv_lengths=[330],
            segment_ids=(documents([(0, 100), (1, 50)]), documents([(0, 280), (-1, 3), (1, 50)])),
            mask=patchy_mask(150, 333) | (normal(150, 333) < 0),
            **learning(bias=normal(150, 333), scale=np.float32(0.05)),
        )
    ),
    "functions": lambda: dense(300, dims=(64, 512), functions=relative, table=normal(50), learn=("table",)),
}


@pytest.mark.parametrize("case", DENSE)
def test_dense_and_packed(case):
    problems.check(DENSE[case](), "hopper")


def test_hard_case_49_keys_with_a_common_mean():
    assert_dq_accurate(with_means(DENSE["causal"]()), "hopper")


def test_scores_that_keep_rising():
    """The maximum moves by less than its slack in some blocks, and by more in others."""
    problem = DENSE["causal"]()
    problem.q[..., 0], problem.k[..., 0] = 16, np.linspace(0, 80, 1100)[:, None]
    problems.check(problem, "hopper")


def test_hard_case_38_a_bias_that_drowns_whole_rows():
    problem = dense(200, dims=(512, 256), bias=row_bias(-1e9))
    assert_like_reference(problem, run(problem, "hopper"))


SKEWED = [1, 0, 2500, 63, 64, 65, 700, 129]
PAGED = {
    "128-heads-2-tokens": lambda: paged(SKEWED, 2, heads=(128, 1), page_size=64, sinks=normal(128), **LATENT),
    "16-heads-2-tokens": lambda: paged(SKEWED, 2, heads=(16, 1), page_size=3, softcap=4.0, **LATENT),
    "fp8-cache": lambda: paged(SKEWED, heads=(40, 1), page_size=7, fp8=True, **descales(8, 1), **LATENT),
    "512-window-fp16": lambda: paged(
        [900] * 3, 3, heads=(5, 1), dims=(512, 512), layout="latent", window=(500, 0), dtype=jnp.float16
    ),
    "mixed-fused-alibi": lambda: paged(
        [1500, 9, 0, 300],
        [1, 9, 2, 70],
        spare=(1, 2),
        heads=(6, 2),
        dims=(320, 320),
        layout="fused",
        causal=True,
        alibi_slopes=slopes(6),
    ),
}


@pytest.mark.parametrize("case", PAGED)
def test_paged(case):
    caches.check(PAGED[case](), "hopper")


@pytest.mark.parametrize("sequences", [33, 200])
def test_shares_cover_even_and_uneven_lengths(sequences):
    shapes = {"heads": (8, 1), "room": 1024, "pages": 16 * sequences, "page_size": 64}
    random = np.random.default_rng(0)
    for lengths in (random.integers(1000, 1025, sequences), random.integers(0, 1025, sequences)):
        caches.check(paged(lengths // (1 + sequences // 100), **shapes, **LATENT), "hopper")


def test_a_mapped_latent_decode():
    problem = paged([150, 700], heads=(8, 1), **LATENT)
    attend = functools.partial(jaxflash.paged_attention, **problem.options, return_lse=True, backend="hopper")
    queries = np.stack([problem.q, -problem.q])
    for q, out, lse in zip(queries, *jax.vmap(lambda q: attend(q, problem.k, None))(queries), strict=True):
        caches.judge(dataclasses.replace(problem, q=q), {"out": np.asarray(out), "lse": np.asarray(lse)})


def test_narrow_values_of_a_latent_leave_no_room_to_lag():
    problem = latent(dense(70, 200, dims=(576, 128), bias=normal(70, 200)))
    problems.check(dataclasses.replace(problem, d_out=None), "hopper")


def test_queries_in_fp8_over_a_latent_cache():
    problem = PAGED["fp8-cache"]()
    problem = dataclasses.replace(problem, q=problem.q.astype(caches.FP8))
    caches.check(problem.with_options(q_descale=np.float32(0.5)), "hopper")


def test_a_sequence_gets_the_same_bits_in_any_batch():
    problem = paged([3000, 40, 2100], heads=(16, 1), batch_invariant=True, **LATENT)
    together = caches.check(problem, "hopper")["out"]
    alone = run(problem.with_options(kv_lengths=np.int32([3000, 0, 0])), "hopper")["out"]
    np.testing.assert_array_equal(alone[0], together[0])


def test_tokens_with_several_tiles_and_blocks():
    """Early tokens' lists are mostly filling, and each CTA takes several tokens."""
    options = {"heads": (72, 1), "dims": (576, 512), "block_size": 1, "choices": 200, "assume_unique": True}
    selections.check(latent(selections.dense(150, 260, causal=True, **options)), "hopper")


def test_selection_of_blocks_at_wide_heads():
    problem = selections.packed([0, 3, 90], heads=(4, 2), dims=(328, 512), block_size=64, causal=True)
    selections.check(problem, "hopper")


def test_sparse_decode_in_splits():
    problem = paged([3000, 1, 700], heads=(128, 1), assume_unique=True, sinks=normal(128), **LATENT)
    caches.check(selections.choosing(problem, 3000, 600, 1), "hopper")
