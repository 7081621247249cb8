"""Scores so far from 0 that fp32 cannot hold a row's maximum and the log of its sum in one number."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.support.accuracy import FP8, assert_strictly_accurate, assert_within_rule
from tests.support.problems import dense, in_fp8, normal, run

interpret = pytest.mark.interpret
LOWEST = float(np.finfo(np.float32).min)
DROWNED = [3, 70, 199]


def assert_like_reference(problem, results):
    assert_strictly_accurate(results, *problem.arrays, **problem.options)


def row_bias(value, queries=200, keys=200):
    bias = np.zeros((queries, keys), np.float32)
    bias[[row for row in DROWNED if row < queries]] = value
    return bias


def added_by_a_function(table):
    return {"score_mod": lambda score, b, h, q, kv: score + table[q]}


@pytest.mark.parametrize(
    ("value", "options"),
    [
        pytest.param(-1e9, {"learn": ("bias",)}, marks=interpret),
        (LOWEST, {"causal": True, "lse_gradient": True}),
        (1e9, {"deterministic": True, "heads": (4, 2)}),
        (-1e9, {"sinks": np.float32([-1e9]), "learn": ("sinks",), "dims": (256, 256)}),
    ],
    ids=["learned", "lowest", "high", "sinks"],
)
def test_hard_case_38_a_bias_that_drowns_whole_rows(backend, value, options):
    problem = dense(200, bias=row_bias(value), **options)
    assert_like_reference(problem, run(problem, backend))


@pytest.mark.gpu_too
def test_hard_case_38_in_a_single_pass(backend):
    problem = dense(72, 768, bias=row_bias(-1e9, 72, 768))
    assert_like_reference(problem, run(problem, backend))


@pytest.mark.parametrize("lengths", [(200, 200), pytest.param((4, 2300), marks=pytest.mark.gpu_too)])
def test_hard_case_38_through_a_score_function(backend, lengths):
    """With few queries, the keys are split, into parts of different sizes."""
    problem = dense(*lengths, functions=added_by_a_function, table=row_bias(-1e9, lengths[0])[:, 0])
    assert_like_reference(problem, run(problem, backend))


@pytest.mark.gpu_too
def test_hard_case_38_has_the_gradients_of_jax_nn_under_remat_and_vmap():
    q, k, v, d_out, _ = dense(200, batch=(2, 1), dtype=np.float32).arrays
    policy = jax.checkpoint_policies.save_only_these_names(*jaxflash.RESIDUAL_NAMES)

    def gradients(attend):
        layer = jax.checkpoint(lambda *x: attend(*x, bias=row_bias(-1e9)[None, None]), policy=policy)
        return jax.jit(lambda *x: jax.vjp(jax.vmap(layer), *x)[1](d_out))(q, k, v)

    with jax.default_matmul_precision("highest"):
        expected = gradients(jax.nn.dot_product_attention)
    for ours, theirs in zip(gradients(jaxflash.attention), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def forward_only(problem):
    return dataclasses.replace(problem, d_out=None)


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=interpret),
        {"dtype": jnp.float16},
        {"scale": np.float32(0.3)},
        {"scale": -0.3},
        {"sinks": normal(1)},
        {"functions": lambda _: {"score_mod": lambda score, *_: score * 1.7}},
    ],
    ids=["plain", "fp16", "traced", "negative", "sinks", "function"],
)
def test_hard_case_39_one_key_gives_its_value_for_any_finite_score(backend, options):
    problem = forward_only(dense(1, batch=(6,), **options))
    sizes = np.array([30, 700, 5_000, 30_000, 47_000, 60_000 if "dtype" in options else 3e17])
    problem.q[:] = problem.k[:] = sizes.reshape(-1, 1, 1, 1)
    np.testing.assert_array_equal(run(problem, backend)["out"], problem.v)


@pytest.mark.parametrize(
    "lengths",
    [pytest.param((3, 300), marks=interpret), (200, 1100), pytest.param((2, 2300), marks=interpret)],
)
def test_hard_case_39_keys_that_tie_share_the_weight(backend, lengths):
    """Ordinary rows lie beside them. With few queries the keys are split, into parts with unequal ties."""
    problem = forward_only(dense(*lengths))
    ties = [1, 2, 3, 140, lengths[1] - 1]
    problem.q[..., 0], problem.k[..., 0] = 0, 0
    problem.q[0, 1, 0], problem.k[0, ties, 0, 0] = np.eye(64)[0] * 3e5, 3e5
    results = run(problem, backend)
    mean = problem.v[0, ties].astype(np.float32).mean(0)
    assert_within_rule(results["out"][0, 1], mean, mean)
    assert_like_reference(problem, results)


@interpret
def test_hard_case_39_in_fp8(backend):
    problem = in_fp8(dense(1, batch=(4,)))
    problem.q[:] = problem.k[:] = 448
    problem.options |= {"q_descale": np.float32([[1e-3], [0.3], [7e3], [3e15]]), "v_descale": np.float32(1)}
    np.testing.assert_array_equal(run(problem, backend)["out"], problem.v.astype(jnp.bfloat16))


@interpret
def test_hard_case_39_gradients_are_right_or_visibly_void(backend):
    """Only a call with a bias or a score function keeps enough to rebuild such a row's weights."""
    problem = dense(2, 4)
    problem.q[0, 0], problem.k[:] = 30_000, 30_000
    problem.q[0, 1] = 0
    dv = np.broadcast_to(problem.d_out.astype(np.float32).sum(1, keepdims=True) / 4, problem.v.shape)
    assert_within_rule(run(problem.with_options(bias=np.zeros((1, 1), np.float32)), backend)["dv"], dv, dv)
    assert not np.isfinite(run(problem, backend)["dv"].astype(np.float32)).any()


def test_sinks_that_take_no_weight_or_all_leave_the_gradients_right(backend):
    problem = dense(9, 5, heads=(2, 1), causal=True, sinks=np.float32([-1e9, 1e9]))
    assert_like_reference(problem, run(problem, backend))


@pytest.mark.parametrize(
    ("queries", "keys"),
    [pytest.param(4, 8192, marks=pytest.mark.gpu_too), (256, 8192), (256, 32_768)],
)
@pytest.mark.parametrize("sink", [0, -1], ids=["first", "last"])
def test_hard_case_48_fp8_keeps_the_keys_far_below_a_sink(backend, queries, keys, sink):
    """Each query has a gap of its own. The others' values share a mean, so their weight shows."""
    problem = dense(queries, keys, dims=(128, 128), scale=1.0)
    q, k, v = (x.astype(np.float32) for x in problem.arrays[:3])
    q *= 0.09
    q[0, :, 0, 0], k[..., 0], k[0, sink, 0] = (
        np.resize([13, 14, 15, 11, 20, 60, 3], queries),
        0,
        np.eye(128)[0],
    )
    v += 4
    v[0, sink] = 1
    q, k, v = (x.astype(FP8) for x in (q, k, v))
    descales = dict.fromkeys(("q_descale", "k_descale", "v_descale"), np.float32(1))
    problem = dataclasses.replace(problem, q=q, k=k, v=v, d_out=None).with_options(**descales)
    exact = jaxflash.reference(*(x.astype(np.float32) for x in (q, k, v)), scale=1.0)
    np.testing.assert_allclose(run(problem, backend)["out"].astype(np.float32), exact, rtol=0.01)


@pytest.mark.parametrize("queries", [pytest.param(3, marks=interpret), 200])
@pytest.mark.parametrize("descale", [1, 3e5, 1e12])
def test_fp8_follows_blocks_that_fall_and_rise_without_bound(backend, queries, descale):
    """A row's scores fall by 60 from each run of 256 keys to the next, or rise so, or are all 0."""
    problem = dense(queries, 1024, dims=(128, 128), scale=1.0)
    q, k = np.zeros(problem.q.shape), np.zeros(problem.k.shape)
    q[0, :, 0, 0], k[0, :, 0, 0] = np.resize([-60, 60, 0], queries), np.arange(1024) // 256
    q, k, v = (x.astype(FP8) for x in (q, k, problem.v + 4))
    descales = {"q_descale": np.float32(descale), "k_descale": np.float32(1), "v_descale": np.float32(1)}
    problem = dataclasses.replace(problem, q=q, k=k, v=v, d_out=None).with_options(**descales)
    v = v[0, :, 0].astype(np.float32)
    exact = np.resize([v[:256].mean(0), v[-256:].mean(0), v.mean(0)], (queries, 128))
    np.testing.assert_allclose(run(problem, backend)["out"][0, :, 0].astype(np.float32), exact, rtol=0.01)
