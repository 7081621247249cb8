"""Each option by itself and in mixes, forward and backward, on both kernel sets."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxflash._core.options import OPTIONS
from tests.support.accuracy import assert_within_rule
from tests.support.cases import SCORES, SPARSE, learning
from tests.support.problems import (
    Problem,
    check,
    dense,
    normal,
    patchy_mask,
    run,
)


def test_each_option_has_a_case():
    """Mask and score functions have theirs in test_functions.py."""
    used = {name for row in (*SCORES, *SPARSE) for name in row.values[0]().options}
    assert OPTIONS.keys() - used == {"mask_function", "score_function"}


@pytest.mark.parametrize("problem", SCORES)
@pytest.mark.exhaustive
def test_score_options(backend, problem):
    check(problem(), backend)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((2, 3, 2, 150, 201), jnp.bfloat16),
        ((2, 150, 201), np.float32),
        ((2, 1, 1, 150, 201), jnp.float16),
        ((3, 2, 1, 201), np.float32),
        ((2, 1, 2, 150, 1), jnp.bfloat16),
        ((), np.float32),
    ],
    ids=str,
)
@pytest.mark.exhaustive
def test_bias_broadcasts_over_any_axis(backend, shape, dtype):
    bias = learning(bias=normal(*shape, dtype=dtype))
    check(dense(150, 201, batch=(2, 3), heads=(2, 1), causal=True, lse_gradient=True, **bias), backend)


def test_bias_beside_tiles_that_meet_no_key(backend):
    """Such a tile visits the end of the keys, where TMA could not start."""
    lengths = {"kv_lengths": [37], "q_offset": [37 - 400], "causal": True}
    problem = dense(400, 512, **lengths, **learning(bias=normal(400, 512, dtype=jnp.bfloat16)))
    check(problem, backend)
    check(problem.with_options(mask=patchy_mask(400, 512)), backend)


def test_bias_of_minus_infinity_hides_keys(backend):
    bias = np.where(patchy_mask(400, 400), normal(400, 400), -np.inf).astype(np.float32)
    bias[7] = -np.inf
    assert check(dense(400, **learning(bias=bias)), backend)["lse"][0, 7, 0] == -np.inf


@pytest.mark.parametrize("low", [-1e9, np.finfo(np.float32).min])
def test_a_very_low_bias_hides_keys_too(backend, low):
    """Padded queries, which such a bias leaves no key, get the mean of V. Their loss is masked."""
    bias = np.zeros((300, 300), np.float32)
    bias[:, :170] = bias[:170] = low
    problem = dense(300, **learning(bias=bias))
    problem.d_out[:, :170] = 0
    results, expected = (
        run(problem, backend),
        check(problem.with_options(bias=np.maximum(bias, -100)), backend),
    )
    mean = problem.v.astype(np.float32).mean(axis=1, keepdims=True)
    np.testing.assert_allclose(
        results["out"][:, :170], mean.repeat(170, axis=1), rtol=jnp.finfo(problem.v.dtype).eps.item()
    )
    for name in ("out", "dq", "dk", "dv"):
        np.testing.assert_array_equal(results[name][:, 170:], expected[name][:, 170:])


@pytest.mark.parametrize("problem", SPARSE)
def test_masks_and_segments(backend, problem):
    check(problem(), backend)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize("dims", [(512, 512), (320, 64)], ids=str)
def test_heads_wider_than_256(dims, dtype):
    check(dense(70, 130, heads=(2, 1), dims=dims, dtype=dtype, causal=True), "portable")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["ampere", "portable"])
def test_float32_is_multiplied_in_tf32_only_if_allowed(backend):
    problem = dense(256, dtype=np.float32)
    exact, fast = check(problem, backend), run(problem.with_options(precision="default"), backend)
    as_float16 = run(Problem(*(x.astype(np.float16) for x in problem.arrays[:4]), None, {}), backend)
    for name in ("out", "dq", "dk", "dv"):
        assert (fast[name] != exact[name]).any()
        # TF32 has the digits of float16, but cuts where that rounds.
        assert_within_rule(fast[name], exact[name], 4 * as_float16[name].astype(np.float32) - 3 * exact[name])
