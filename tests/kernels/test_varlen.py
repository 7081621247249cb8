"""Packed attention, forward and backward, on every backend."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.problems import check, judge, packed, poisoned, run

interpret = pytest.mark.interpret
INT_MIN, INT_MAX = -(2**31), 2**31 - 1


@pytest.mark.newest
@pytest.mark.parametrize("causal", [False, True])
def test_sequences_of_many_lengths(backend, causal):
    offsets = [0, 1, 1, 130, 137, 393, 393, 520, 1043]
    check(packed(offsets, heads=(4, 2), dims=(128, 128), causal=causal), backend)


def test_queries_and_keys_of_different_lengths(backend):
    problem = packed([0, 200, 201, 330, 400], [0, 3, 304, 304, 700], heads=(3, 1), dims=(192, 128))
    check(problem.with_options(causal=True), backend)


def test_window_in_float16(backend):
    check(packed([0, 300, 310, 711], [0, 450, 455, 700], window=(140, 3), dtype=jnp.float16), backend)


@pytest.mark.gpu_too
def test_spare_rows_and_padded_keys(backend):
    keys = {"kv_starts": [0, 9, 4], "kv_lengths": [50, 135, 4]}
    problem = packed([3, 20, 150, 155], [5, 70, 210, 220], tokens=(161, 223), lse_gradient=True, **keys)
    check(problem.with_options(causal=True), backend)


def test_one_kv_length_serves_every_sequence(backend):
    check(packed([0, 30, 70, 100], kv_lengths=25, out_dtype=jnp.float32), backend)


@interpret
def test_nan_in_neighbouring_sequences_stays_there(backend):
    problem = packed([0, 13, 150, 170], [0, 27, 98, 170], lse_gradient=True)
    q_others, kv_others = np.ones(170, bool), np.ones(170, bool)
    q_others[13:150] = kv_others[27:98] = False
    results = run(poisoned(problem, (q_others, kv_others)), backend)

    def blank_neighbours(name, x):
        others = kv_others if name in ("dk", "dv") else q_others
        x = x.copy()
        x[others] = -np.inf if name == "lse" else 0
        return x

    alone = problem.with_options(cu_seqlens_q=[13, 150], cu_seqlens_k=[27, 98])
    judge(alone, {name: blank_neighbours(name, x) for name, x in results.items()})


@interpret
def test_offsets_on_the_device_are_clamped(backend):
    tame = packed([0, 40, 90, 90], [0, 0, 70, 100], kv_lengths=[0, 70, 0], causal=True)
    wild = {"cu_seqlens_q": [INT_MIN, 40, 91, INT_MAX], "cu_seqlens_k": [-9, -1, 70, 1 << 20]}
    judge(tame, run(poisoned(tame).with_options(kv_lengths=[5, INT_MAX, -3], **wild), backend))


def test_scrambled_offsets_neither_hang_nor_harm_the_next_call(backend):
    """Sequences that overlap have no defined result."""
    problem = packed([0, 100, 250, 251, 400, 600], [0, 200, 210, 300, 500, 600], heads=(2, 1), causal=True)
    random = np.random.default_rng(0)
    scrambled = [[600, 400, 300, 200, 100, 0], [0, 600] * 3, [INT_MAX, INT_MIN] * 3]
    scrambled += (
        random.integers(-200, 800, (5, 6)).tolist() + random.integers(INT_MIN, INT_MAX, (2, 6)).tolist()
    )
    for cu_q, cu_k in zip(scrambled * 2, scrambled + scrambled[::-1], strict=True):
        run(problem.with_options(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k), backend)
    check(problem, backend)


def test_hundreds_of_short_sequences(backend):
    lengths = np.random.default_rng(0).integers(0, 7, 300)
    check(packed([0, *np.cumsum(lengths).tolist()], heads=(2, 2), causal=True), backend)


def test_float32():
    check(
        packed([0, 70, 71, 200], [0, 10, 150, 180], heads=(4, 2), dtype=np.float32, causal=True), "portable"
    )
