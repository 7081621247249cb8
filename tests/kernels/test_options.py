"""Each option by itself and in mixes, forward and backward, on both kernel sets."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.accuracy import assert_within_rule
from tests.support.problems import (
    Problem,
    check,
    dense,
    documents,
    dropout,
    normal,
    packed,
    patchy_mask,
    run,
    slopes,
)

interpret = pytest.mark.interpret
OFFSETS = [0, 5, 140, 140, 333], [0, 70, 205, 230, 500]


def case(name, problem, *marks):
    return pytest.param(problem, id=name, marks=marks)


def learning(**options):
    return options | {"learn": tuple(options)}


SCORES = [
    case("softcap", lambda: dense(300, 400, causal=True, softcap=2.0, dims=(128, 128))),
    case("softcap-fp16", lambda: dense(200, softcap=30.0, scale=1.0, dtype=jnp.float16)),
    case("softcap-scale", lambda: dense(200, softcap=1.5, **learning(scale=np.float32(-0.2)))),
    case("alibi", lambda: dense(333, 500, heads=(4, 2), causal=True, alibi_slopes=slopes(4))),
    case("alibi-both-ways", lambda: dense(500, batch=(2,), heads=(3, 3), alibi_slopes=slopes(2, 3))),
    case("alibi-negative", lambda: dense(100, 600, q_lengths=[3], q_offset=0, alibi_slopes=-slopes(1))),
    case(
        "alibi-learned",
        lambda: dense(200, heads=(2, 1), dtype=jnp.float16, **learning(alibi_slopes=slopes(2))),
    ),
    case(
        "sinks", lambda: dense(300, heads=(4, 2), causal=True, lse_gradient=True, **learning(sinks=normal(4)))
    ),
    case(
        "sinks-extreme", lambda: dense(70, heads=(3, 1), **learning(sinks=np.float32([-np.inf, 200, -200])))
    ),
    case("dropout", lambda: dense(300, 400, batch=(2,), heads=(4, 2), causal=True, **dropout(0.3))),
    case("dropout-of-all", lambda: dense(70, lse_gradient=True, **dropout(1.0))),
    case("deterministic", lambda: dense(1600, heads=(2, 1), deterministic=True)),
    case(
        "packed-mix",
        lambda: packed(
            *OFFSETS,
            tokens=(340, 505),
            heads=(2, 1),
            window=(100, 20),
            kv_starts=[3, 0, 0, 70],
            softcap=3.0,
            lse_gradient=True,
            **dropout(0.2),
            **learning(sinks=normal(2), alibi_slopes=slopes(4, 2)),
        ),
        interpret,
    ),
]


@pytest.mark.slow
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


SPARSE = [
    case("mask", lambda: dense(700, 1100, heads=(4, 2), mask=patchy_mask(4, 700, 1100))),
    case("mask-causal", lambda: dense(1700, causal=True, mask=patchy_mask(1700, 1700))),
    case("mask-of-keys", lambda: dense(200, 601, batch=(2, 2), mask=patchy_mask(2, 1, 1, 1, 601))),
    case("mask-of-queries", lambda: dense(601, 200, dims=(256, 256), mask=patchy_mask(601, 1))),
    case("mask-of-nothing", lambda: dense(200, mask=np.array(False))),
    case(
        "mask-left-padded",
        lambda: dense(600, batch=(2,), kv_starts=[77, 300], mask=patchy_mask(600, 600)),
    ),
    case(
        "segments",
        lambda: dense(
            1700,
            batch=(2,),
            heads=(4, 1),
            causal=True,
            segment_ids=documents([(1, 900), (2, 1), (3, 599), (0, 200)], [(64, 600), (32, 600), (-1, 500)]),
        ),
    ),
    case(
        "segments-that-recur",
        lambda: dense(
            300,
            700,
            segment_ids=(
                documents([(5, 140), (-3, 20), (2, 140)]),
                documents([(2, 300), (-3, 99), (5, 1), (2, 300)]),
            ),
            lse_gradient=True,
            **learning(sinks=normal(1)),
        ),
    ),
    case(
        "everything",
        lambda: dense(
            150,
            333,
            heads=(2, 1),
            q_lengths=[140],
            kv_starts=[5],
            kv_lengths=[330],
            q_offset=[170],
            window=(260, 30),
            segment_ids=(documents([(0, 100), (1, 50)]), documents([(0, 280), (1, 53)])),
            mask=normal(150, 333) < 1,
            softcap=4.0,
            alibi_slopes=slopes(2),
            **dropout(0.1),
            **learning(bias=normal(150, 333), sinks=normal(2), scale=np.float32(0.2)),
        ),
        interpret,
    ),
]


@pytest.mark.parametrize("problem", SPARSE)
def test_masks_and_segments(backend, problem):
    check(problem(), backend)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
@pytest.mark.parametrize("dims", [(512, 512), (320, 64)], ids=str)
def test_heads_wider_than_256(dims, dtype):
    check(dense(70, 130, heads=(2, 1), dims=dims, dtype=dtype, causal=True), "portable")


@pytest.mark.gpu
def test_float32_is_multiplied_in_tf32_only_if_allowed():
    problem = dense(256, dtype=np.float32)
    exact, fast = check(problem, "portable"), run(problem.with_options(precision="default"), "portable")
    as_float16 = run(Problem(*(x.astype(np.float16) for x in problem.arrays[:4]), None, {}), "portable")
    for name in ("out", "dq", "dk", "dv"):
        assert (fast[name] != exact[name]).any()
        # TF32 has the digits of float16, but cuts where that rounds.
        assert_within_rule(fast[name], exact[name], 4 * as_float16[name].astype(np.float32) - 3 * exact[name])
