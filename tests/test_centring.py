"""dQ when keys share a large mean, and the centre that the backward takes out of them."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxflash import centring
from jaxflash.call import arrange
from jaxflash.dispatch import flatten_batch
from jaxflash.kernels.hopper import centres
from jaxflash.ops.attention import dense_call
from tests.accuracy import assert_strictly_accurate
from tests.problems import dense, documents, dropout, normal, packed, poisoned, run, slopes

interpret = pytest.mark.interpret


def with_means(problem):
    """Each head's keys get a mean of 30 deviations, and its values one of 4."""
    problem.k[:] += (30 * normal(*problem.k.shape[-2:])).astype(problem.k.dtype)
    problem.v[:] += (4 * normal(1, *problem.v.shape[-2:])[0]).astype(problem.v.dtype)
    return problem


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(dense(256, heads=(8, 8), causal=True), id="case"),
        pytest.param(dense(40, 70, dims=(72, 72)), id="two-passes", marks=interpret),
        pytest.param(dense(20, 768), id="single-pass", marks=[interpret, pytest.mark.slow]),
        pytest.param(
            dense(3072, heads=(4, 2), dims=(104, 104), causal=True), id="long", marks=pytest.mark.gpu
        ),
        pytest.param(dense(1600, dtype=jnp.float16, kv_starts=[70], kv_lengths=[1500]), id="fp16-lengths"),
        pytest.param(packed([0, 9, 9, 200, 330], heads=(4, 2), dims=(256, 256), causal=True), id="packed"),
        pytest.param(
            dense(200, segment_ids=documents([(0, 90), (-1, 30), (1, 60), (-1, 20)])), id="segments"
        ),
        pytest.param(dense(200, bias=normal(200, 200), alibi_slopes=slopes(1), **dropout(0.1)), id="options"),
    ],
)
def test_hard_case_49_keys_with_a_common_mean(backend, problem):
    problem = with_means(copy.deepcopy(problem))
    results = run(poisoned(problem), backend)
    options = {name: np.asarray(x) if isinstance(x, list) else x for name, x in problem.options.items()}
    assert_strictly_accurate({"dq": results["dq"]}, *problem.arrays, **options)


@pytest.mark.parametrize("garbage", [1e4, 65504, -65504])
def test_keys_that_a_row_does_not_see_do_not_spoil_its_gradient(backend, garbage):
    """Only a bias hides them, so the backward cannot tell them from real keys."""
    problem = dense(
        20, 800, dtype=jnp.float16, bias=np.where(np.arange(800) < 9, 0, -np.inf).astype(np.float32)
    )
    clean = run(problem, backend)["dq"]
    problem.k[:, 9:] = garbage
    np.testing.assert_allclose(run(problem, backend)["dq"], clean, atol=2e-3 * np.abs(clean).max())


@interpret
def test_the_centre_is_near_the_mean_or_zero(backend):
    """By head: a mean, none, one that the first key lacks, NaN in a sample, and NaN in padding."""
    k, mean = normal(2, 100, 5, 72), 10 * normal(72)
    k[:, :, [0, 2, 3, 4]] += mean
    k[:, 0, 2], k[:, 7, 3], k[:, 90:, 4] = -mean, np.nan, np.nan
    k = k.astype(jnp.bfloat16)
    spec, *operands = dense_call(k, k, k, mask=np.arange(100) < 90, kv_lengths=[100, 1])

    @jax.jit
    def find(*operands):
        _, k, _, extras = flatten_batch(arrange(spec, *operands))
        found = (
            centres.key_centres(k, extras, 1)
            if backend == "hopper"
            else centring.key_centres(spec, k, extras, 1)
        )
        return found.reshape(2, 5, 72)

    found, of_one_key = np.asarray(find(*operands))
    np.testing.assert_allclose(found[[0, 4]], np.tile(mean, (2, 1)), rtol=0.05, atol=1)
    assert not found[[1, 2, 3]].any() and not of_one_key.any()
