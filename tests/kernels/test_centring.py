"""dQ when keys share a large mean, which the backward takes out."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxflash._core.spec import Extras
from jaxflash._kernels.mosaic import centres
from tests.support.accuracy import assert_strictly_accurate
from tests.support.problems import dense, documents, dropout, normal, packed, poisoned, run, slopes

interpret = pytest.mark.interpret


def with_means(problem):
    """Each head's keys get a mean of 30 deviations, and its values one of 4."""
    problem.k[:] += (30 * normal(*problem.k.shape[-2:])).astype(problem.k.dtype)
    problem.v[:] += (4 * normal(1, *problem.v.shape[-2:])[0]).astype(problem.v.dtype)
    return problem


def assert_dq_accurate(problem, backend, rows=slice(None)):
    """Only these rows get a gradient, so that the others' errors do not set the bound."""
    d_out, problem.d_out = problem.d_out, np.zeros_like(problem.d_out)
    problem.d_out[..., rows, :, :] = d_out[..., rows, :, :]
    options = {name: np.asarray(x) if isinstance(x, list) else x for name, x in problem.options.items()}
    assert_strictly_accurate({"dq": run(poisoned(problem), backend)["dq"]}, *problem.arrays, **options)


@pytest.mark.parametrize(
    "problem",
    [
        pytest.param(dense(256, heads=(8, 8), causal=True), id="case"),
        pytest.param(dense(40, 70, dims=(72, 72)), id="two-passes", marks=interpret),
        pytest.param(dense(20, 768), id="single-pass", marks=pytest.mark.gpu_too),
        pytest.param(
            dense(3072, heads=(4, 2), dims=(104, 104), causal=True), id="long", marks=pytest.mark.gpu
        ),
        pytest.param(dense(1600, dtype=jnp.float16, kv_starts=[70], kv_lengths=[1500]), id="fp16-lengths"),
        pytest.param(packed([0, 9, 9, 200, 330], heads=(4, 2), dims=(256, 256), causal=True), id="packed"),
        pytest.param(dense(200, window=(50, 3), alibi_slopes=slopes(1), **dropout(0.1)), id="options"),
    ],
)
def test_hard_case_49_keys_with_a_common_mean(backend, problem):
    assert_dq_accurate(with_means(copy.deepcopy(problem)), backend)


@pytest.mark.gpu_too
@pytest.mark.parametrize(
    "options",
    [
        {"segment_ids": documents([(-1, 3), (0, 90), (1, 107)]), "bias": normal(200, 200)},
        {"sinks": normal(1), "lse_gradient": True},
        {"softcap": 500.0},
    ],
    ids=["tables", "sinks", "softcap"],
)
def test_hard_case_49_with_any_option_in_the_portable_kernels(options):
    problem = with_means(dense(200, **options))
    problem.k[:, 93:] *= -1  # No one mean serves all rows.
    if problem.d_lse is not None:
        problem.d_lse *= 0.01
    assert_dq_accurate(problem, "portable")


@interpret
def test_a_document_gets_no_error_from_the_mean_of_the_others(backend):
    problem = with_means(dense(256, causal=True, segment_ids=documents([(0, 27), (1, 14), (2, 215)])))
    problem.k[:, 27:41] = normal(14, 1, 64)
    assert_dq_accurate(problem, backend, slice(27, 41))


@pytest.mark.parametrize("garbage", [1e4, 65504, -65504])
def test_keys_that_a_row_does_not_see_do_not_spoil_its_gradient(backend, garbage):
    """Only `causal` hides them, so the backward cannot tell them from real keys."""
    problem = dense(2, 1600, dtype=jnp.float16, causal=True, q_offset=[0])
    clean = run(problem, backend)["dq"]
    problem.k[:, 2:] = garbage
    np.testing.assert_allclose(run(problem, backend)["dq"], clean, atol=2e-3 * np.abs(clean).max())


@interpret
@pytest.mark.parametrize("backend", ["hopper"], indirect=True)
def test_the_centre_is_near_the_mean_or_zero(backend):
    """By head: a mean, none, one that an early key lacks, NaN in a sample, and NaN in padding."""
    k, mean = normal(2, 100, 5, 72), 10 * normal(72)
    k[:, :, [0, 2, 3, 4]] += mean
    k[:, 1, 2], k[:, 89, 3], k[:, 90:, 4] = -mean, np.nan, np.nan
    found = jax.jit(centres.find)(k.astype(jnp.bfloat16), Extras(kv_lengths=np.int32([[90], [1]])))
    found, of_one_key = np.asarray(found).reshape(2, 5, 72)
    np.testing.assert_allclose(found[[0, 4]], np.tile(mean, (2, 1)), rtol=0.05, atol=1)
    assert not found[[1, 2, 3]].any() and not of_one_key.any()
