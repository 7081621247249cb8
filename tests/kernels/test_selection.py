"""Selection attention, forward and backward, on every backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.kernels.sets.test_portable import as_on_a_gpu, needs_triton, smallest_gpu, tiny_tiles, without_gpu  # noqa: F401
from tests.support import problems
from tests.support.accuracy import differentiate
from tests.support.problems import forward_and_backward, latent, normal, run, split_arguments
from tests.support.selections import check, dense, judge, judge_stats, packed, poisoned

interpret = pytest.mark.interpret
INT_MIN, INT_MAX = -(2**31), 2**31 - 1

CASES = {
    "dense-group16": dense(
        330, batch=(2,), heads=(32, 2), dims=(128, 128), block_size=64, choices=4, causal=True
    ),
    "dense-group3-float16": dense(150, heads=(6, 2), dims=(192, 128), block_size=32, dtype=jnp.float16),
    "dense-group1-two-batch-axes": dense(50, batch=(2, 2), heads=(3, 3), dims=(20, 44), lse_gradient=True),
    "dense-group72": dense(70, heads=(72, 1), block_size=32, causal=True, scale=-0.3),
    "dense-few-queries": dense(5, 300, batch=(2,), heads=(8, 1), dims=(256, 256), choices=40, causal=True),
    "dense-few-keys": dense(90, 41, batch=(), heads=(2, 1), causal=True, out_dtype=jnp.float32),
    "packed-group4": packed(
        [0, 1, 1, 130, 137, 393, 393, 520], heads=(8, 2), dims=(128, 64), block_size=64, lse_gradient=True
    ),
    "packed-group16-float16": packed(
        [7, 7, 71, 200, 217], tokens=230, heads=(16, 1), block_size=32, dtype=jnp.float16, causal=True
    ),
    "packed-many-sequences": packed(
        [0, *np.random.default_rng(0).integers(0, 20, 60).cumsum().tolist()], heads=(2, 2), causal=True
    ),
}
SINKS = {"learn": ("sinks",), "lse_gradient": True, "causal": True}
CASES |= {
    "packed-block128-sinks-few-queries": packed(
        [2, 40, 40, 45, 70],
        [1, 301, 330, 330, 350],
        tokens=72,
        heads=(4, 2),
        block_size=128,
        sinks=normal(4),
        **SINKS,
    ),
    "tokens-latent-unique-sinks": latent(
        packed(
            [1, 12, 12, 15, 24],
            [2, 150, 160, 160, 166],
            tokens=26,
            heads=(16, 1),
            dims=(576, 512),
            block_size=1,
            choices=70,
            assume_unique=True,
            sinks=normal(16),
            **SINKS,
        )
    ),
    "block4-group3-float16": dense(
        21, 101, batch=(2,), heads=(6, 2), dims=(128, 64), block_size=4, choices=19, dtype=jnp.float16
    ),
}
# The interpreter takes long over each token.
TINY = packed([1, 4, 4, 23], tokens=25, heads=(4, 1), choices=2, lse_gradient=True)


@pytest.mark.parametrize("case", CASES)
def test_chosen_blocks(backend, case):
    check(CASES[case], backend)


@pytest.mark.gpu_too
def test_spare_tokens_and_an_empty_sequence(backend):
    check(TINY, backend)


@pytest.mark.gpu_too
def test_causal_within_a_block(backend):
    check(dense(4, 130, heads=(6, 2), dims=(64, 128), block_size=64, causal=True), backend)


def test_float32_and_the_gradient_of_the_scale():
    options = {"scale": np.float32(0.2), "learn": ("scale",), "lse_gradient": True}
    check(packed([0, 37, 90], heads=(3, 1), dims=(24, 8), dtype=np.float32, **options), "portable")


@interpret
def test_a_learned_scale(backend):
    check(TINY.with_options(scale=np.float32(0.2), learn=("scale",), causal=True), backend)


def test_every_block_gives_ordinary_attention(backend):
    """Each block then has hundreds of choosers, and the counts are left out."""
    problem = problems.dense(400, heads=(4, 1), causal=True)
    indices = np.broadcast_to(np.arange(7, dtype=np.int32)[::-1], (1, 400, 1, 7))
    problems.judge(problem, run(problem.with_options(block_indices=indices, block_counts=None), backend))


@pytest.mark.gpu_too
def test_a_count_of_zero_gives_zero(backend):
    results = check(TINY.with_options(block_counts=np.zeros((25, 1), np.int32)), backend)
    assert (results.pop("lse") == -np.inf).all()
    assert not any(x.any() for x in results.values())


def test_skipped_repeated_and_unsorted_indices_change_no_bit(backend):
    problem = dense(100, heads=(4, 1), choices=8)

    def choosing(*blocks, count=8):
        indices = np.broadcast_to(np.int32(blocks), (1, 100, 1, 8))
        return problem.with_options(block_indices=indices, block_counts=np.full((1, 100, 1), count, np.int32))

    expected = check(choosing(1, 4, 6, 0, 2, 3, 5, 5, count=3), backend)  # Block 6 reaches past the end.
    for same in (
        choosing(6, 1, 6, 4, 4, 1, 6, 1),
        choosing(-1, 4, 7, INT_MAX, 6, INT_MIN, 1, 2**28),
        choosing(-1, -1, -1, -1, -1, 1, 4, 6, count=INT_MAX),
    ):
        jax.tree.map(np.testing.assert_array_equal, run(same, backend), expected)


@pytest.mark.gpu_too
def test_nan_in_a_neighbouring_sequence_stays_there(backend):
    """The first sequence's only block would reach into the last one."""
    others = np.arange(25) >= 4
    problem = TINY.with_options(block_indices=np.zeros((25, 1, 2), np.int32))
    results = run(problems.poisoned(problem, (others, others)), backend)
    results = {name: x.copy() for name, x in results.items()}
    for name, x in results.items():
        x[others] = -np.inf if name == "lse" else 0
    judge(problem.with_options(cu_seqlens=[1, 4]), results)


@pytest.mark.gpu_too
def test_values_on_the_device_are_clamped(backend):
    counts = TINY.options["block_counts"]
    wild = np.choose(counts, [INT_MIN, 1, INT_MAX]).astype(np.int32)
    results = run(TINY.with_options(cu_seqlens=[-9, 4, INT_MIN, INT_MAX], block_counts=wild), backend)
    judge(TINY.with_options(cu_seqlens=[0, 4, 4, 25]), results)


def test_gradients_have_the_same_bits_on_every_run(backend):
    problem = CASES["packed-group4"]
    jax.tree.map(np.testing.assert_array_equal, run(problem, backend), run(problem, backend))


@pytest.mark.gpu_too
def test_a_wild_index_of_a_single_token_reaches_no_other_sequence(backend):
    """The first sequence names every key of the array, and all that are not its own hold NaN."""
    problem = CASES["tokens-latent-unique-sinks"]
    indices = np.broadcast_to(np.arange(169, 99, -1, dtype=np.int32), (26, 1, 70))
    check(problem.with_options(block_indices=indices), backend)


@pytest.mark.gpu_too
def test_deterministic_gradients_of_single_tokens():
    problem = CASES["block4-group3-float16"].with_options(deterministic=True)
    jax.tree.map(
        np.testing.assert_array_equal, check(problem, "portable"), run(poisoned(problem), "portable")
    )


def with_stats(problem, backend):
    """The results of `run`, by way of `m + log(l)`, and then m and l."""

    def attend(q, k, v):
        out, m, total = jaxflash.selection_attention(
            q, k, v, **problem.options, return_stats=True, backend=backend
        )
        lse = (m + jnp.log(jnp.where(total == 0, 1, total)))[..., 0]
        return (out, lse), (m, total)

    @jax.jit
    def both_passes(q, k, v, d_out, d_lse):
        (out, lse), pullback, stats = jax.vjp(attend, q, k, v, has_aux=True)
        dq, dk, dv = pullback((d_out.astype(out.dtype), d_lse))
        return {"out": out, "lse": lse, "dq": dq, "dk": dk, "dv": dv}, stats

    return jax.device_get(both_passes(*poisoned(problem).arrays))


def rising():
    """Each block's scores lie far above the last one's, so a stale maximum would show."""
    problem = dense(9, 256, heads=(16, 1), dims=(128, 128), block_size=64, choices=6, lse_gradient=True)
    problem.k *= (1 + np.arange(256) // 64 * 3).astype(problem.k.dtype)[:, None, None]
    return problem.with_options(scale=-0.1)


@pytest.mark.parametrize(
    "problem",
    [pytest.param(TINY.with_options(causal=True), marks=pytest.mark.gpu_too), rising()],
    ids=["tiny", "rising"],
)
def test_the_maximum_and_the_sum(backend, problem):
    results, stats = with_stats(problem, backend)
    judge_stats(problem, *stats)
    judge(problem, results)


def test_a_sink_counts_in_the_maximum_and_the_sum():
    problem = packed([1, 4, 23], tokens=25, heads=(4, 1), dims=(8, 8), dtype=np.float32, sinks=2 * normal(4))
    for function in (jaxflash.selection_attention, jaxflash.selection_reference):
        attend = functools.partial(function, **problem.options, return_stats=True)
        judge_stats(problem, *jax.device_get(jax.jit(attend)(*problem.arrays[:3]))[1:])


def test_the_public_reference_agrees_with_the_oracle():
    for problem in (TINY, CASES["dense-few-keys"], CASES["tokens-latent-unique-sinks"]):
        both = functools.partial(differentiate, jaxflash.selection_reference, **problem.options)
        judge(problem, jax.device_get(jax.jit(both)(*problem.arrays)))
    wide = dense(40, heads=(4, 2), dtype=np.float32, causal=True)
    reference = functools.partial(jaxflash.selection_reference, **wide.options, return_stats=True)
    judge_stats(wide, *jax.device_get(jax.jit(reference)(*wide.arrays[:3]))[1:])


@pytest.mark.usefixtures("tiny_tiles")
def test_portable_tiles_smaller_than_a_block_and_a_group():
    options = {"heads": (40, 1), "dims": (24, 8), "block_size": 64, "lse_gradient": True, "causal": True}
    check(packed([2, 2, 5, 75], tokens=78, **options), "portable")


@as_on_a_gpu
@pytest.mark.usefixtures("tiny_tiles")
def test_portable_tiles_larger_than_a_block_and_narrower_than_a_head():
    options = {"heads": (3, 1), "dims": (520, 12), "block_size": 2, "choices": 19, "assume_unique": True}
    check(latent(packed([1, 4, 9], [2, 47, 50], tokens=10, sinks=normal(3), **SINKS, **options)), "portable")


@needs_triton
@without_gpu
@pytest.mark.usefixtures("smallest_gpu")
def test_triton_compiles_single_tokens_of_a_latent_for_ampere():
    from tests.support.offline import compile_for_h100

    static, arguments = split_arguments(CASES["tokens-latent-unique-sinks"], "portable")
    program = compile_for_h100(functools.partial(forward_and_backward, static), *arguments)
    assert program.as_text().count("__gpu$xla.gpu.triton") == 3


@needs_triton
@without_gpu
@pytest.mark.slow
@pytest.mark.parametrize("case", ["dense-group1-two-batch-axes", "dense-group72", "packed-group4"])
def test_triton_compiles_the_kernels(case):
    pytest.importorskip("jax_plugins.xla_cuda13", reason="compiling needs JAX's CUDA plugin")
    from tests.support.offline import compile_for_h100

    static, arguments = split_arguments(CASES[case], "portable")
    program = compile_for_h100(functools.partial(forward_and_backward, static), *arguments)
    assert program.as_text().count("__gpu$xla.gpu.triton") == 3


@needs_triton
@without_gpu
def test_triton_compiles_the_maximum_in_float32():
    pytest.importorskip("jax_plugins.xla_cuda13", reason="compiling needs JAX's CUDA plugin")
    from tests.support.offline import compile_for_h100

    problem = dense(70, heads=(3, 1), dtype=np.float32, causal=True, return_stats=True, backend="portable")
    attend = functools.partial(jaxflash.selection_attention, **problem.options)
    assert "portable_selection_forward" in compile_for_h100(attend, *problem.arrays[:3]).as_text()
