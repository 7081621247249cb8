"""Sizes that need a GPU: many waves of tiles, large grids, 64-bit addresses and long sequences."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.accuracy import assert_accurate
from tests.support.problems import Problem, compile_problem, dense, judge, normal, packed, poisoned, slopes

pytestmark = pytest.mark.gpu


def check_repeated(problem, times, backend):
    """Runs many copies of a small problem as one call, and judges every element of the results.

    The copies stay on the device. Only their elementwise extremes are compared with the reference.
    Returns the bytes of scratch that the call took.
    """

    def repeat_option(name, x):
        if name.startswith("cu_seqlens"):
            return [0, *np.cumsum(np.tile(np.diff(x), times)).tolist()]
        return x * times if isinstance(x, list) else x

    options = {name: repeat_option(name, x) for name, x in problem.options.items()}
    # One array may serve twice, which saves gigabytes.
    source = poisoned(problem)
    q, k = _repeat(source.q, times), _repeat(source.k, times)
    v = k if problem.v is problem.k else _repeat(source.v, times)
    d_out = q if problem.d_out is problem.q else _repeat(source.d_out, times)
    d_lse = None if problem.d_lse is None else _repeat(source.d_lse, times)
    program, arguments = compile_problem(Problem(q, k, v, d_out, d_lse, options), backend)
    for extreme in jax.device_get(_extremes(program(*arguments), times)):
        judge(problem, extreme)
    return program.memory_analysis().temp_size_in_bytes


@functools.partial(jax.jit, static_argnums=1)
def _repeat(x, times):
    return jnp.broadcast_to(x, (times, *x.shape)).reshape(-1, *x.shape[1:])


@functools.partial(jax.jit, static_argnums=1)
def _extremes(results, times):
    """The least and the greatest of each element over the copies. Both are NaN if any copy is."""
    copies = {name: x.reshape(times, -1, *x.shape[1:]) for name, x in results.items()}
    return [
        {name: jnp.where(jnp.isnan(x).any(axis=0), jnp.nan, pick(x, axis=0)) for name, x in copies.items()}
        for pick in (jnp.min, jnp.max)
    ]


@pytest.mark.parametrize(
    ("dims", "heads", "options"),
    [
        ((64, 64), (2, 2), {}),
        ((128, 128), (2, 2), {}),
        ((128, 128), (4, 1), {"causal": True, "lse_gradient": True}),
        ((128, 128), (2, 1), {"window": (300, 0), "q_lengths": [1100, 0, 513], "kv_lengths": [1000, 7, 513]}),
        ((256, 256), (2, 1), {"causal": True}),
    ],
    ids=["d64", "d128", "d128-causal-gqa", "d128-window-padded", "d256-causal"],
)
def test_many_waves_of_dense_tiles(backend, dims, heads, options):
    check_repeated(dense(1100, batch=(3,), dims=dims, heads=heads, **options), 17, backend)


@pytest.mark.parametrize(("dim", "causal"), [(64, False), (128, True)])
def test_many_waves_of_packed_tiles(backend, dim, causal):
    cu_q, cu_k = [0, 1, 700, 700, 829, 900, 1501], [0, 300, 999, 1010, 1139, 1139, 1603]
    check_repeated(packed(cu_q, cu_k, heads=(4, 2), dims=(dim, dim), causal=causal), 41, backend)


def test_hard_case_14_80000_packed_sequences(backend):
    check_repeated(packed(list(range(0, 5 * 16 + 1, 16)), causal=True), 16_000, backend)


def test_hard_case_14_dense_batch_past_65536(backend):
    check_repeated(dense(16, batch=(7,)), 9_363, backend)


def test_hard_case_15_scratch_is_in_proportion_to_the_tokens(backend):
    problem = dense(1, batch=(83,), heads=(16, 16), dims=(128, 128))
    float32_dq = 100 * problem.q.size * 4
    assert check_repeated(problem, 100, backend) <= 4 * float32_dq


@pytest.mark.gigabytes
@pytest.mark.parametrize("large", ["queries", "keys"])
def test_hard_case_15_tensor_past_2_to_the_31(backend, large):
    if large == "queries":
        problem = dense(512, 64, batch=(3,), heads=(8, 1), dims=(128, 128))
    else:
        problem = dense(8, 512, batch=(3,), heads=(8, 8), dims=(128, 128))
    times = 1367
    assert times * max(problem.q.size, problem.k.size) > 2**31
    check_repeated(dataclasses.replace(problem, v=problem.k, d_out=problem.q), times, backend)


@pytest.mark.gigabytes
def test_memory_is_linear_at_131072_tokens(backend):
    tokens, tail = 131_072, 128
    shape = (1, tokens, 8, 128)
    draw = jax.jit(lambda seed: jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16))
    q, k, v, d_out = map(draw, range(4))
    program, arguments = compile_problem(Problem(q, k, v, d_out, None, {"causal": True}), backend)

    inputs, results, float32_dq = 4 * q.nbytes, 4 * q.nbytes + 4 * tokens * 8, 4 * q.size
    used = program.memory_analysis()
    total = used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes
    assert total <= 1.05 * (inputs + results + float32_dq)

    # The last queries of one head make a problem that is small enough for the reference.
    ends = {name: x[:, -tail:, -1:] for name, x in program(*arguments).items()}
    q, k, v, d_out = q[:, -tail:, -1:], k[:, :, -1:], v[:, :, -1:], d_out[:, -tail:, -1:]
    assert_accurate({name: ends[name] for name in ("out", "lse", "dq")}, q, k, v, d_out, causal=True)


@pytest.mark.parametrize("heads", [(8, 8), (8, 1)], ids=str)
def test_deterministic_gradients_have_the_same_bits_on_every_run(backend, heads):
    learned = {"bias": normal(4096, 4096), "sinks": normal(8), "alibi_slopes": slopes(8)}
    for options in ({}, {**learned, "learn": tuple(learned)}):
        problem = dense(4096, batch=(2,), heads=heads, dims=(128, 128), deterministic=True, **options)
        program, arguments = compile_problem(problem, backend)
        first, *others = (program(*arguments) for _ in range(5))
        assert all(jnp.array_equal(other[name], first[name]) for other in others for name in first)
