"""What segment ids or a mask keep apart. `check` fills their padding with NaN."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.support.problems import (
    check,
    dense,
    documents,
    dropout,
    in_fp8,
    judge,
    normal,
    poisoned,
    run,
    slopes,
)

interpret = pytest.mark.interpret
# Padding at both ends, in a run of 16 rows and more, and in single rows.
SCATTERED = documents([(-1, 3), (0, 70), (-5, 40), (1, 30), (-1, 1), (1, 100), (-1, 56)])


@interpret
def test_hard_case_40_nan_in_the_padding_of_segments(backend):
    problem = dense(40, causal=True, lse_gradient=True, segment_ids=documents([(0, 20), (1, 13), (-1, 7)]))
    results, clean = check(problem, backend), run(problem, backend)
    for name in results:
        np.testing.assert_array_equal(results[name], clean[name], name)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"heads": (2, 1)}, marks=pytest.mark.gpu_too),
        {"dims": (256, 256), "kv_starts": [9], "kv_lengths": [230], "q_lengths": [250]},
        {"sinks": normal(1), "alibi_slopes": slopes(1), "scale": np.float32(0.1), "lse_gradient": True}
        | {"bias": normal(300, 300), "learn": ("sinks", "alibi_slopes", "scale", "bias")},
        {"dims": (128, 128), "softcap": 5.0, "dtype": jnp.float16, **dropout(0.2)},
        {
            "functions": lambda t: {"score_mod": lambda s, b, h, q, kv: s * t[h]},
            "table": normal(1),
            "learn": ("table",),
        },
    ],
    ids=["group", "wide-lengths", "learned", "softcap-dropout", "function"],
)
def test_hard_case_40_padding_anywhere_with_any_option(backend, options):
    check(dense(300, segment_ids=SCATTERED, **options), backend)


def test_hard_case_40_in_fp8(backend):
    check(in_fp8(dense(300, segment_ids=SCATTERED)), backend)


@pytest.mark.parametrize("heads", [1, pytest.param(4, marks=interpret)])
def test_hard_case_40_keys_that_a_mask_without_queries_hides(backend, heads):
    """The second sequence has no key at all."""
    mask = (normal(2, heads, 1, 150) > 0) & (SCATTERED[0, :150] >= 0)
    mask[1] = False
    check(dense(20, 150, batch=(2,), heads=(4, 2), mask=mask), backend)


def test_hard_case_40_a_key_that_one_kv_head_hides(backend):
    mask = np.ones((4, 1, 150), bool)
    mask[:2, :, 7], mask[2, :, 8] = False, False
    problem = dense(20, 150, heads=(4, 2), mask=mask)
    dirty = poisoned(problem)
    dirty.k[0, 7, 0] = dirty.v[0, 7, 0] = np.nan
    judge(problem, run(dirty, backend))


def test_hard_case_40_queries_that_a_mask_leaves_no_key(backend):
    exists = SCATTERED[0] >= 0
    problem = dense(300, lse_gradient=True, mask=exists[:, None] & np.tri(300, dtype=bool))
    judge(problem, run(poisoned(problem, (~exists[None], np.zeros((1, 300), bool))), backend))


@pytest.mark.parametrize("dtype", [np.int64, np.uint32])
def test_ids_too_large_for_an_int32_stay_apart(dtype):
    ids = documents([(0, 5), (1, 5), (2, 5), (3, 5)])
    wide = np.array([1, 2**31, 2**31 + 1, 2**40 + 1 if dtype is np.int64 else 2**32 - 1], dtype)[ids]
    q, k, v = dense(20).arrays[:3]
    with jax.enable_x64():
        out = jaxflash.attention(q, k, v, segment_ids=jnp.asarray(wide))
    np.testing.assert_array_equal(out, jaxflash.attention(q, k, v, segment_ids=ids))
