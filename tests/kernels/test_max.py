"""`return_max`: each row's largest visible score, on every kernel set."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.support.accuracy import assert_accurate, differentiate, on_cpu
from tests.support.cases import OFFSETS
from tests.support.problems import dense, dropout, in_fp8, latent, normal, packed, slopes

interpret = pytest.mark.interpret


def rising(problem):
    """Each block's maximum passes the last one's, by too little for a lazy softmax to follow."""
    problem.q[..., 0], problem.k[..., 0] = 8, np.linspace(0, 6, problem.k.shape[-3])[:, None]
    return problem


CASES = [
    pytest.param(lambda: rising(dense(20, 300, sinks=np.float32([50]))), id="under-a-sink", marks=interpret),
    pytest.param(
        lambda: dense(
            70, 90, batch=(2,), q_lengths=[70, 9], bias=normal(70, 90), causal=True, q_offset=-5, scale=-0.3
        ),
        id="bias-and-empty-rows",
        marks=interpret,
    ),
    pytest.param(
        lambda: packed(*OFFSETS, heads=(4, 2), softcap=2.0, alibi_slopes=slopes(4), **dropout(0.5)),
        id="packed",
    ),
    pytest.param(lambda: rising(dense(1, 2100, heads=(4, 1), dims=(128, 128))), id="few-queries"),
    pytest.param(lambda: rising(latent(dense(70, 200, dims=(576, 512)))), id="latent"),
    pytest.param(lambda: dense(5, 0, sinks=normal(1)), id="no-keys"),
]


def expected_maxima(problem):
    reference = jaxflash.varlen_reference if "cu_seqlens_q" in problem.options else jaxflash.reference
    wide = [x if x is None or x.itemsize == 1 else x.astype(np.float32) for x in problem.arrays[:3]]
    with on_cpu():
        return jax.jit(lambda *x: reference(*x, **problem.options, return_max=True)[1])(*wide)


@pytest.mark.parametrize("case", CASES)
def test_the_maxima_and_all_other_results(case, backend):
    problem = case()
    attend = jaxflash.varlen_attention if "cu_seqlens_q" in problem.options else jaxflash.attention
    attend = functools.partial(attend, backend=backend, **problem.options, return_max=True)

    @jax.jit
    def run(*arrays):
        return attend(*arrays[:3])[1], differentiate(lambda *x, **y: attend(*x, **y)[:2], *arrays)

    row_max, results = run(*problem.arrays)
    assert row_max.dtype == np.float32 and row_max.shape == results["lse"].shape
    np.testing.assert_allclose(row_max, expected_maxima(problem), rtol=1e-5, atol=1e-4)
    assert_accurate(results, *problem.arrays, **problem.options)


def test_the_reference_by_hand():
    q, k = np.float32([[[1]], [[-1]], [[2]]]), np.float32([[[3]], [[5]]])
    _, row_max = jaxflash.reference(q, k, k, causal=True, sinks=[99.0], return_max=True)
    np.testing.assert_array_equal(row_max[:, 0], [-np.inf, -3, 10])


@pytest.mark.gpu_too
@pytest.mark.filterwarnings("ignore::jaxflash.FallbackWarning")
def test_in_fp8_the_maxima_count_the_descales():
    problem = in_fp8(rising(dense(20, 300)))
    _, row_max = jaxflash.attention(*problem.arrays[:3], **problem.options, return_max=True)
    np.testing.assert_allclose(row_max, expected_maxima(problem), rtol=1e-5, atol=1e-4)


def test_the_maxima_have_no_derivative():
    q = jnp.asarray(normal(9, 1, 8))

    def total(q):
        return jaxflash.attention(q, q, q, return_max=True)[1].sum()

    assert not jax.grad(total)(q).any() and jax.jvp(total, (q,), (q,))[1] == 0
