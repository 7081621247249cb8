"""Inputs that broke other attention libraries. `pytest -k hard_case` runs them all.

Those that need a GPU are in test_large.py, those about transformations in test_transforms.py, and those
about PyTorch in bridge/test_memory.py.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.support.accuracy import assert_accurate, assert_within_rule
from tests.support.problems import Problem, check, dense, documents, dropout, judge, packed, run

interpret = pytest.mark.interpret


@interpret
@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(dense(5, batch=(0,), kv_lengths=[]), id="batch"),
        pytest.param(dense(0, 5, causal=True), id="queries"),
        pytest.param(dense(5, 0, lse_gradient=True), id="keys"),
        pytest.param(dense(5, heads=(0, 1)), id="heads"),
        pytest.param(packed([0, 0], [0, 5]), id="packed-queries"),
        pytest.param(packed([0, 5], [0, 0]), id="packed-keys"),
        pytest.param(packed([0], tokens=(5, 5)), id="sequences"),
    ],
)
def test_hard_case_01_empty_axis(backend, problem):
    results = check(problem, backend)
    assert (results.pop("lse") == -np.inf).all()
    assert all((x == 0).all() for x in results.values())


@interpret
def test_hard_case_02_sequences_with_keys_and_no_queries(backend):
    results = check(packed([0, 0, 12, 20, 20], [0, 25, 42, 51, 80], heads=(4, 1), dims=(256, 256)), backend)
    for name in ("dk", "dv"):
        assert (results[name][:25] == 0).all() and (results[name][51:] == 0).all()


@interpret
def test_hard_case_03_causal_with_one_key(backend):
    problem = dense(34, 1, causal=True)
    results = check(problem, backend)
    assert (results["out"][0, :33] == 0).all()
    assert (np.exp(results["lse"][0, :33]) == 0).all()  # Their weight in a merge.
    np.testing.assert_array_equal(results["out"][0, 33], problem.v[0, 0])


def test_hard_case_05_spare_rows_behind_the_last_sequence(backend):
    results = check(packed([0, 144, 432, 944], tokens=(946, 946), heads=(16, 16)), backend)
    assert all((results[name][944:] == 0).all() for name in ("out", "dq", "dk", "dv"))


@interpret
def test_hard_case_06_hugely_negative_scores(backend):
    problem = dense(4, dims=(128, 128), scale=1.0)
    problem.q[:], problem.k[:] = 32, -64
    mean = np.broadcast_to(problem.v.astype(np.float32).mean(axis=1, keepdims=True), problem.v.shape)
    assert_within_rule(check(problem, backend)["out"], mean, mean)


@pytest.mark.parametrize("length", [64, 192])
def test_hard_case_07_lse_far_below_zero(backend, length):
    problem = dense(length)
    problem.q[..., 0], problem.k[..., 0] = 0, 8
    problem.q[0, 5, 0, 0] = -120
    assert check(problem, backend)["lse"][0, 5, 0] < -89


def keys_seen(problem, backend):
    """With equal scores and one-hot values, each output row shows which keys its query sees."""
    keys = problem.k.shape[1]
    problem.q[:] = 0
    problem.v[0, :, 0] = np.eye(keys, problem.v.shape[-1])
    return check(problem, backend)["out"][0, :, 0, :keys] > 0


def test_hard_case_08_causal_aligns_the_last_query_with_the_last_key(backend):
    i, j = np.ogrid[:4, :8]
    check(dense(4, 8, causal=True), backend)
    np.testing.assert_array_equal(keys_seen(dense(4, 8, causal=True), backend), j <= i + 4)


def test_hard_case_09_window_without_causal(backend):
    i, j = np.ogrid[:128, :128]
    problem = dense(128, dims=(128, 128), window=(8, 0))
    check(problem, backend)
    np.testing.assert_array_equal(keys_seen(problem, backend), (i - 8 <= j) & (j <= i))


@pytest.mark.parametrize("causal", [False, True])
def test_hard_case_10_two_documents_in_one_row(backend, causal):
    together = dense(333, causal=causal, segment_ids=documents([(7, 200), (3, 133)]))
    results = check(together, backend)
    for rows in (slice(200), slice(200, None)):
        alone = Problem(*(x[:, rows] for x in together.arrays[:4]), None, {"causal": causal})
        judge(alone, {name: x[:, rows] for name, x in results.items()})


@pytest.mark.parametrize("length", [1, 191, 192, 257, 4092])
@pytest.mark.exhaustive
def test_hard_case_11_awkward_lengths(backend, length):
    problem = dense(length, dims=(128, 128), causal=True)
    first, again = check(problem, backend), run(problem, backend)
    for name in ("out", "lse"):
        np.testing.assert_array_equal(first[name], again[name])
    # A backward may add its parts in any order, and so differ by a rounding from call to call.
    for name in ("dq", "dk", "dv"):
        assert_within_rule(again[name], first[name], first[name], name=name)


@pytest.mark.parametrize("dim", [72, 104])
def test_hard_case_12_head_dims_that_fill_no_tile(backend, dim):
    check(dense(140, 100, heads=(2, 2), dims=(dim, dim)), backend)


@pytest.mark.parametrize("heads", [(28, 4), (64, 4)], ids=str)
def test_hard_case_13_large_groups(backend, heads):
    check(dense(140, heads=heads, causal=True), backend)


def test_hard_case_13_heads_that_do_not_divide():
    with pytest.raises(ValueError, match=r"33 heads .* 2 heads"):
        jaxflash.attention(*dense(8, heads=(33, 2)).arrays[:3])


@pytest.mark.slow
def test_hard_case_21_no_counter_of_dropout_wraps(backend):
    """Heads 0 and 4 lie 2^32 scores apart. A CPU has time for a window of them only."""
    window = (300, 0) if jax.default_backend() == "cpu" else None
    q, k, v = (x.repeat(5, axis=2) for x in dense(32_768, dims=(16, 16)).arrays[:3])
    options = {"window": window, **dropout(0.5)}
    out = np.asarray(jaxflash.attention(q, k, v, backend=backend, **options))
    assert (out[0, 64:, 0] != out[0, 64:, 4]).any(axis=-1).all()
    assert_accurate({"out": out[:, -32:]}, q[:, -32:], k, v, **options)


@pytest.mark.parametrize(
    ("dtype", "causal"),
    [pytest.param(jnp.bfloat16, False, marks=interpret), (jnp.bfloat16, True), (jnp.float16, False)],
)
def test_hard_case_25_scores_that_climb_or_fall(backend, dtype, causal):
    """Rows that climb, fall and stay level lie side by side in one tile."""
    keys = 640
    problem = dense(48, keys, dtype=dtype, causal=causal)
    problem.k[0, :, 0, 0] = np.linspace(0, 64, keys)
    problem.q[0, :, 0, 0] = np.resize([80, -80, 0, 12, -12, 40], 48)  # Scores end 8 times this from 0.
    check(problem, backend)


def test_hard_case_25_one_late_score_far_above_the_rest(backend):
    for key in (130, 511, 1099):
        problem = dense(200, 1100)
        problem.q[..., 0], problem.k[..., 0] = 0, 0
        problem.q[0, 77, 0, 0], problem.k[0, key, 0, 0] = 64, 64
        assert_within_rule(check(problem, backend)["out"][0, 77], problem.v[0, key], problem.v[0, key])
