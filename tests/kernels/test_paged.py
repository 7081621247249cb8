"""`paged_attention` against its reference. A case costs a compilation, so each mixes several features."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tests.kernels.test_properties import few_examples
from tests.support.caches import FP8, INT_MAX, INT_MIN, check, descales, judge, paged, planned
from tests.support.problems import normal, run, slopes
from tests.support.selections import choosing

interpret = pytest.mark.interpret
CASES = {
    "page1-group8-d128": paged([200, 1, 129], page_size=1, heads=(16, 2), dims=(128, 128)),
    "page256-group1-d256": paged([257, 600], 4, page_size=256, heads=(2, 2), dims=(256, 256), causal=True),
    "group72-d72-fp16-window": paged(
        [150, 70],
        3,
        heads=(72, 1),
        dims=(72, 72),
        dtype=jnp.float16,
        window=(np.int32(40), 1),
        sinks=normal(72),
    ),
    "shared-d192+128-fp32-out": paged(
        [200, 64, 131], 2, shared=4, dims=(192, 128), out_dtype=jnp.float32, scale=np.float32(-0.1)
    ),
    "prefill-and-decode-d128": paged(
        [150, 333, 0, 290, 17], [150, 1, 0, 70, 1], spare=(0, 9), heads=(4, 1), dims=(128, 128), causal=True
    ),
    "fp8-prefill-fp16-d128": paged(
        [90, 260],
        [70, 1],
        heads=(4, 2),
        dims=(128, 128),
        dtype=jnp.float16,
        fp8=True,
        causal=True,
        **descales(2),
    ),
    "latent-d192+128": paged([100, 259], page_size=64, heads=(16, 1), dims=(192, 128), layout="latent"),
}


# These differ from other cases only in the tiles that a GPU takes.
GPU_ONLY = ("page256-group1-d256", "fp8-prefill-fp16-d128", "latent-d192+128")


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.gpu] * (case in GPU_ONLY)) for case in CASES]
)
def test_layouts_and_options(backend, case):
    check(CASES[case], backend)


@interpret
def test_ragged_batch_with_empty_sequences_and_spare_rows(backend):
    options = {"causal": True, "sinks": normal(6), "alibi_slopes": slopes(4, 6)}
    problem = paged([140, 9, 0, 23], [1, 0, 2, 23], spare=(1, 2), page_size=3, heads=(6, 2), **options)
    check(planned(problem, num_splits=2), backend)


@interpret
def test_fused_fp8_cache(backend):
    options = {"window": (130, 0), "softcap": 3.0, **descales(2, 2)}
    check(paged([170, 5], 2, heads=(8, 2), fp8=True, layout="fused", **options), backend)


@interpret
def test_contiguous_cache_with_a_batch_index_and_left_padding(backend):
    problem = paged([150, 40, 7], page_size=150, kv_starts=[13, 0, 7], alibi_slopes=slopes(4))
    check(problem.with_options(page_table=problem.options["page_table"][:, 0]), backend)


@interpret
def test_keys_in_pages_out_of_range_are_hidden(backend):
    problem = paged([300, 40, 20], 2, causal=True)
    table = problem.options["page_table"]
    table[0, [0, 5, 18]], table[1, 1], table[2] = (-1, len(problem.k), INT_MAX), INT_MIN, 2**28
    assert (check(problem, backend)["lse"][2] == -np.inf).all()


LATENT = {"heads": (16, 1), "dims": (576, 512), "layout": "latent", "causal": True, "assume_unique": True}
GROUPED = {
    "heads": (6, 2),
    "layout": "fused",
    "fp8": True,
    "softcap": 3.0,
    "window": (90, 1),
    **descales(4, 2),
}
SELECTING = {
    "tokens-latent": choosing(paged([150, 1, 70], 2, sinks=normal(16), **LATENT), 150, 70, 1),
    "block8-page3-fused-fp8": choosing(
        paged([140, 9, 0, 23], [1, 0, 2, 9], spare=(1, 2), page_size=3, kv_starts=[61, 0, 0, 5], **GROUPED),
        140,
        9,
        8,
    ),
}


@pytest.mark.parametrize("case", SELECTING)
def test_selection_over_a_cache(backend, case):
    problem = SELECTING[case]
    check(problem, backend)
    table = problem.options["page_table"].copy()
    table[0, 1::3], table[0, 2::6] = -1, INT_MAX
    check(problem.with_options(page_table=table), backend)


@pytest.mark.gpu_too
def test_selection_reads_no_key_that_was_not_chosen(backend):
    problem = SELECTING["tokens-latent"]
    indices = np.where(problem.options["block_indices"] % 2, -1, problem.options["block_indices"])
    problem = problem.with_options(block_indices=indices)
    k = problem.k.copy()
    k[:, 1::2] = np.nan
    judge(problem, run(dataclasses.replace(problem, k=k), backend))


def test_hard_case_3_more_queries_than_keys(backend):
    results = check(paged([1], 34, causal=True), backend)
    assert (results["lse"][0, :33] == -np.inf).all()
    assert np.isfinite(results["lse"][0, 33]).all()


def test_hard_case_4_unused_slots_and_entries_change_no_bit(backend):
    dirty = paged([32, 64, 96, 48], room=128)
    k, v = (np.where(np.isnan(x), np.zeros_like(x), x) for x in (dirty.k, dirty.v))
    clean = dataclasses.replace(dirty, k=k, v=v)
    clean = clean.with_options(page_table=dirty.options["page_table"].clip(0, len(k) - 1))
    np.testing.assert_equal(check(dirty, backend), run(clean, backend))


def test_wild_lengths_and_offsets_are_clamped(backend):
    problem = paged([48] * 4, [3, 1, 20, 2], causal=True, kv_starts=[0] * 4)
    wild = {"kv_lengths": [INT_MAX, INT_MIN, 49, 30], "kv_starts": [-5, 3, INT_MIN, INT_MAX]}
    check(problem.with_options(cu_seqlens_q=[-7, 3, 4, 24, INT_MAX], **wild), backend)
    run(
        problem.with_options(cu_seqlens_q=[20, 5, INT_MAX, INT_MIN, 9], **wild), backend
    )  # It only has to end.


@pytest.mark.parametrize(
    "dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=pytest.mark.gpu)], ids=["bf16", "fp16"]
)
def test_every_finite_fp8_code_converts_exactly(backend, dtype):
    """Sequence `s` has page `s` with one key, so its output is that key's value."""
    codes = np.arange(256, dtype=np.uint8)
    v = np.where(codes & 0x7F == 0x7F, np.uint8(0), codes).view(FP8).reshape(4, 1, 1, 64)
    problem = paged([1] * 4, page_size=1, heads=(1, 1), dtype=dtype)
    problem = dataclasses.replace(problem, k=np.zeros_like(v), v=v).with_options(page_table=None)
    problem = problem.with_options(k_descale=1.0, v_descale=1.0)
    np.testing.assert_array_equal(run(problem, backend)["out"].astype(np.float32), v.astype(np.float32))


@pytest.mark.parametrize(
    "problem",
    [
        paged(
            [70, 33], 2, room=512, heads=(16, 1), dims=(576, 512), layout="latent", causal=True, scale=0.07
        ),
        paged([200, 33], [1, 9], page_size=5, heads=(4, 2), dims=(7, 3), dtype=np.float32, causal=True),
    ],
    ids=["deepseek", "float32-odd-dims"],
)
def test_latents_and_odd_dims_on_the_portable_kernels(problem):
    check(problem, "portable")


@settings(few_examples, max_examples=1 if jax.default_backend() == "cpu" else 4)
@seed(5)
@given(
    page_size=st.sampled_from([7, 1, 16, 48]),
    heads=st.sampled_from([(10, 2), (1, 1), (6, 3), (8, 1)]),
    dim=st.sampled_from([96, 16, 128]),
    mix=st.integers(3, 2**16),
)
@pytest.mark.exhaustive
@pytest.mark.slow
def test_drawn_shapes_lengths_and_options(backend, page_size, heads, dim, mix):
    random = np.random.default_rng(mix)
    choices = {
        "causal": True,
        "window": (np.int32(random.integers(300)), None),
        "softcap": 5.0,
        "sinks": normal(heads[0]),
        "alibi_slopes": slopes(4, heads[0]),
        "fp8": True,
        "layout": "fused",
        "batch_invariant": True,
    }
    options = {name: x for name, x in choices.items() if random.random() < 0.5}
    sizes = {"page_size": page_size, "room": 600, "pages": 4 * -(-600 // page_size), "heads": heads}
    for _ in range(4):
        lengths = random.choice([0, 1, 127, 128, 600, *random.integers(600, size=5)], 4)
        queries = random.choice([0, 1, 1, 2, random.integers(16)], 4).tolist()
        starts = (lengths * random.choice([0, random.random()], 4)).astype(np.int32)
        spare = 1, 63 - sum(queries)
        check(
            paged(lengths, queries, spare=spare, dims=(dim, dim), kv_starts=starts, **sizes, **options),
            backend,
        )
