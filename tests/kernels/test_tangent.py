"""The tangent kernels of forward mode, on every kernel set."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support import tangents
from tests.support.cases import OFFSETS, SCORES, SPARSE, case, interpret
from tests.support.problems import dense, normal, packed


def functions(table):
    def score_mod(score, b, h, q, kv):  # It has no value, and no slope, where the mask hides a key.
        return jnp.tanh(score) * jnp.asarray(table)[h, q - kv] * jnp.log(jnp.float32(q - kv + 2))

    return {"score_mod": score_mod, "mask": lambda b, h, q, kv: (kv <= q) & ((q + kv + h) % 5 > 0)}


SHAPES = [
    case("causal", lambda: dense(700, batch=(2,), heads=(4, 2), dims=(128, 128), causal=True)),
    case("more-queries", lambda: dense(200, 70, heads=(3, 1), dims=(20, 44), causal=True), interpret),
    case("192-128", lambda: packed(*OFFSETS, tokens=(340, 505), dims=(192, 128), dtype=jnp.float16)),
    case("256", lambda: dense(70, 100, dims=(256, 256), kv_starts=[9], q_lengths=[66]), interpret),
    case("256-bias", lambda: dense(150, dims=(256, 256), bias=normal(150, 150), mask=normal(150, 150) < 1)),
    case("float32", lambda: dense(150, 333, heads=(2, 1), dims=(128, 128), dtype=np.float32, window=(90, 5))),
    case(
        "float32-tables",
        lambda: dense(70, dims=(128, 128), dtype=np.float32, bias=normal(70, 70), mask=normal(70, 70) < 1),
    ),
    case("float32-out", lambda: dense(70, out_dtype=np.float32), interpret),
    case("functions", lambda: dense(150, heads=(2, 1), functions=functions, table=normal(2, 150)), interpret),
    case("row-at-minus-1e9", lambda: dense(70, dtype=np.float32, bias=np.float32([[0]] * 69 + [[-1e9]]))),
    case("huge-scores", lambda: dense(70, scale=1e5)),
    case("all-weight-on-a-sink", lambda: dense(70, heads=(2, 1), sinks=np.float32([1e9, 0]))),
]


@pytest.mark.parametrize("problem", SHAPES)
def test_shapes(problem, backend):
    problem = problem()
    if backend == "hopper" and problem.q.dtype == np.float32:
        pytest.skip("float32 runs on the Ampere kernels")
    tangents.check(problem, backend)


@pytest.mark.exhaustive
@pytest.mark.parametrize("problem", SCORES + SPARSE)
def test_options(problem, backend):
    tangents.check(problem(), backend)


def test_a_row_with_one_key_has_the_tangent_of_its_value(backend):
    problem = dense(70, causal=True)
    dots = tangents.draw(problem)
    dots[0] *= 100
    np.testing.assert_allclose(
        *(np.float32(x[0, 0]) for x in (tangents.run(problem, backend, dots)[0], dots[2])), atol=0.02
    )


def test_nan_in_one_sequences_tangents_reaches_no_other(backend):
    problem = packed([0, 30, 75, 100])
    dots = tangents.draw(problem)
    clean = tangents.run(problem, backend, dots)
    for x in dots:
        x[30:75] = np.nan
    for x, y in zip(clean, tangents.run(problem, backend, dots), strict=True):
        np.testing.assert_array_equal(*(np.delete(np.float32(z), np.s_[30:75], 0) for z in (x, y)))


@pytest.mark.parametrize("mean", [2, pytest.param(8, marks=interpret)])
def test_tokens_that_share_a_mean(mean, backend):
    """As when a diffusion model's time moves all of its tokens alike."""
    problem = dense(64, 1024, heads=(2, 2))
    dots = tangents.draw(problem)
    for i, x in enumerate((problem.k, problem.v, *dots)):
        x += (mean * normal(i + 1, 2, 64)[0]).astype(x.dtype)
    tangents.check(problem, backend, dots)
