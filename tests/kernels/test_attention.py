"""Dense attention, forward and backward, on every backend."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxflash._api.attention import dense_call
from tests.support.accuracy import assert_within_rule
from tests.support.problems import check, dense, in_fp8, judge, latent, packed, poisoned, run

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


@pytest.mark.parametrize(
    "dims",
    [
        *((dim, dim) for dim in (8, 20, 40, 64, 96, 128, 160, 192, 256)),
        pytest.param((192, 128), marks=pytest.mark.gpu_too),
        (64, 256),
    ],
    ids=lambda dims: "{}-{}".format(*dims),
)
@pytest.mark.exhaustive
@pytest.mark.slow
def test_head_dims(backend, dims):
    """72 and 104 are among the hard cases."""
    check(dense(140, 200, heads=(2, 1), dims=dims, causal=True), backend)


@pytest.mark.parametrize("heads", [(3, 3), (3, 1), (10, 2)], ids=str)
def test_head_groups(backend, heads):
    check(dense(70, 90, batch=(2,), heads=heads), backend)


def test_packed_latent_attention(backend):
    check(latent(packed([0, 70, 71, 100], heads=(2, 1), dims=(576, 512), causal=True)), backend)


def test_latent_values_in_fp8_take_the_descale_of_the_keys():
    problem = in_fp8(dense(20, 30, heads=(2, 1), dims=(40, 24)))
    del problem.options["v_descale"]
    results = run(latent(problem), "portable")
    problem.v = problem.k[..., :24]
    judge(problem.with_options(v_descale=problem.options["k_descale"]), results)


@pytest.mark.parametrize(("dim", "v_dim", "promised"), [(24, 16, True), (20, 20, True), (24, 12, False)])
def test_kernels_may_leave_v_unread_only_if_padding_keeps_it_in_k(dim, v_dim, promised):
    assert dense_call(*dense(4, dims=(dim, v_dim)).arrays[:3], latent=True).spec.latent == promised


def test_float16(backend):
    check(dense(100, 150, dtype=jnp.float16, causal=True), backend)


def test_float16_with_wide_heads(backend):
    check(dense(300, 400, heads=(4, 2), dims=(128, 128), dtype=jnp.float16), backend)


@pytest.mark.parametrize("dims", [(40, 24), (256, 256)], ids=str)
def test_float32_is_multiplied_in_float32(dims):
    check(dense(150, 200, heads=(4, 2), dims=dims, dtype=np.float32, causal=True), "portable")


@pytest.mark.gpu_too
def test_float32_output_is_not_rounded_on_the_way(backend):
    out = check(dense(100, 150, out_dtype=jnp.float32), backend)["out"]
    assert (out != out.astype(jnp.bfloat16).astype(np.float32)).mean() > 0.9


@pytest.mark.gpu_too
def test_padding_full_of_nan_and_the_gradient_of_lse(backend):
    lengths = {"q_lengths": [130, 0, 37], "kv_starts": [0, 3, 129], "kv_lengths": [77, 140, 135]}
    check(dense(140, batch=(3,), lse_gradient=True, **lengths), backend)


@pytest.mark.gpu_too
def test_the_gradient_of_an_empty_rows_lse_may_be_nan(backend):
    """A masked z-loss, `where(valid, lse**2, 0)`, has that gradient."""
    problem = dense(100, window=(5, 0), kv_lengths=[50], lse_gradient=True)
    given = poisoned(problem)
    given.d_lse[:, 55:] = np.nan
    judge(problem, run(given, backend))


def test_causal_with_padding_on_both_sides(backend):
    lengths = {
        "q_lengths": [600, 1, 257, 600],
        "kv_starts": [0, 0, 131, 300],
        "kv_lengths": [600, 1, 257, 300],
    }
    check(dense(600, batch=(4,), heads=(2, 1), dims=(128, 128), causal=True, **lengths), backend)


def test_lengths_and_offsets_on_the_device_are_clamped(backend):
    problem = dense(100, 140, batch=(4,), causal=True)
    wild = problem.with_options(
        q_lengths=[INT_MAX, -1, 101, 100],
        kv_lengths=[141, 140, INT_MAX, INT_MIN],
        kv_starts=[INT_MIN, 0, -1, INT_MAX],
        q_offset=[INT_MAX, 0, INT_MIN, 0],
    )
    tame = problem.with_options(
        q_lengths=[100, 0, 100, 100],
        kv_lengths=[140, 140, 140, 0],
        kv_starts=[0] * 4,
        q_offset=[140, 0, -100, 0],
    )
    judge(tame, run(poisoned(tame).with_options(**wild.options), backend))


def test_q_offset_for_each_sequence(backend):
    offsets = [0, -70, 129, 500]
    check(dense(200, 330, batch=(4,), causal=True, q_offset=offsets, kv_lengths=[330, 9, 329, 200]), backend)


@pytest.mark.parametrize(
    ("window", "causal"),
    [((0, 0), False), ((150, 20), False), ((None, 5), False), ((130, None), False), ((200, 50), True)],
    ids=str,
)
@pytest.mark.exhaustive
def test_window(backend, window, causal):
    check(dense(530, 600, window=window, causal=causal), backend)


@pytest.mark.gpu_too
def test_traced_window_and_scale(backend):
    window = (np.int32(20), np.int32(7))
    check(dense(60, 300, window=window, scale=np.float32(0.2), q_offset=150), backend)


def test_traced_window_of_any_size(backend):
    for left, right in [(0, 0), (127, 129), (INT_MAX, 0), (3, INT_MAX), (INT_MAX, INT_MAX)]:
        check(dense(300, 520, window=(np.int32(left), np.int32(right))), backend)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_scale_that_is_not_positive(backend, scale):
    """Hidden keys must stay hidden, which they do not if the scale is applied after the mask."""
    check(dense(50, 200, scale=scale, causal=True), backend)


def test_traced_scale_that_is_not_positive(backend):
    for scale in (0.0, -0.3):
        check(dense(150, 300, scale=np.float32(scale), causal=True), backend)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_peaked_rows(backend, dtype):
    for sharpness in (4, 16, 100):
        problem = dense(130, 400, dtype=dtype)
        problem.q[:] = problem.q * sharpness
        check(problem, backend)


def test_one_hot_rows_copy_a_value(backend):
    problem = dense(40, 300)
    chosen = np.random.default_rng(1).permutation(300)[:40]
    problem.q[:] = problem.k[:, chosen] * 32
    values = problem.v[:, chosen]
    assert_within_rule(check(problem, backend)["out"], values, values)


@pytest.mark.parametrize("batch", [(), (2, 1, 3)], ids=str)
def test_any_number_of_batch_axes(backend, batch):
    lengths = np.array([33, 7, 20]) if batch else 20
    check(dense(33, batch=batch, heads=(2, 1), kv_lengths=lengths, q_lengths=30), backend)


@pytest.mark.parametrize("shape", [(2, 3, 4, 70, 90), (70, 90), (2, 1, 1, 1, 90), (4, 70, 1)], ids=str)
def test_mask(shape):
    mask = np.random.default_rng(1).random(shape) < 0.6
    check(dense(70, 90, batch=(2, 3), heads=(4, 2), mask=mask, causal=True), "portable")
