"""`quantize_fp8`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxflash
from jaxflash import quantize_fp8
from jaxflash._api.quantize import hadamard_matrix
from jaxflash._core.spec import DESCALES
from tests.support import problems
from tests.support.accuracy import FP8
from tests.support.meshes import cpu_mesh
from tests.support.problems import Problem, dense, documents, packed

SIZES = {"heads": (4, 2), "dims": (24, 16)}
LAYOUTS = {
    "dense": dense(9, 12, batch=(3,), **SIZES),
    "no-batch": dense(9, batch=(), dtype=np.float32, kv_lengths=5, **SIZES),
    "two-batch-axes": dense(9, batch=(2, 3), dtype=np.float16, q_lengths=[9, 0, 4], **SIZES),
    "lengths": dense(9, 12, batch=(3,), q_lengths=[9, 0, 4], kv_lengths=[12, 7, 3], kv_starts=2, **SIZES),
    "packed": packed([2, 5, 5, 11], tokens=(14, 14), **SIZES),
    "packed-lengths": packed([0, 3, 9], [1, 8, 20], kv_lengths=[5, 12], kv_starts=[0, 4], **SIZES),
}
EMPTY = {
    "queries": dense(0, 5),
    "batch": dense(3, batch=(0,)),
    "heads": dense(3, heads=(0, 0)),
    "tokens": packed([0]),
    "sequences": packed([2], tokens=(4, 4)),
}


def uneven(problem):
    """With a magnitude of its own for each token and head."""
    random = np.random.default_rng(2)
    arrays = [
        (x * 2 ** random.uniform(-6, 6, (*x.shape[:-1], 1))).astype(x.dtype) for x in problem.arrays[:3]
    ]
    return Problem(*arrays, None, None, problem.options)


def quantized(problem, **options):
    return jax.device_get(quantize_fp8(*problem.arrays[:3], **problem.options, **options))


def assert_identical(actual, expected):
    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(np.asarray(x, np.float32), np.asarray(y, np.float32), strict=True)


def assert_quantizes(problem, results, matrix=None):
    """One sequence and KV head at a time: the descale fits, and each value is within half a step of e4m3."""
    *rounded, descales = results
    options, kv_heads = problem.options, problem.k.shape[-2]
    cu_q, (q_padding, kv_padding) = options.get("cu_seqlens_q"), problems.padding(problem)
    sides = (cu_q, q_padding), *[(options.get("cu_seqlens_k", cu_q), kv_padding)] * 2
    for name, x, x8, (offsets, padding) in zip(DESCALES, problem.arrays[:3], rounded, sides, strict=True):
        assert (x8.dtype, x8.shape, descales[name].dtype) == (FP8, x.shape, np.float32)
        x, x8 = np.where(padding[..., None, None], 0, x.astype(np.float64)), x8.astype(np.float64)
        assert (x8[padding] == 0).all()
        x = x if matrix is None or name == "v_descale" else x @ matrix
        batch = x.shape[:-3] if offsets is None else (len(offsets) - 1,)
        assert descales[name].shape == (*batch, kv_heads)
        for at, head in itertools.product(np.ndindex(batch), range(kv_heads)):
            rows = at if offsets is None else slice(offsets[at[0]], offsets[at[0] + 1])
            exact, actual = (np.split(y[rows], kv_heads, axis=1)[head] for y in (x, x8))
            descale = float(descales[name][*at, head])
            assert descale == pytest.approx(abs(exact).max(initial=0) / 448 or 1, rel=1e-5, abs=0)
            np.testing.assert_allclose(actual, exact / descale, rtol=2**-4, atol=2**-10)


@pytest.mark.parametrize("hadamard", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_sequence_and_kv_head_fills_the_range_whatever_the_padding_holds(layout, hadamard):
    problem = uneven(LAYOUTS[layout])
    spoilt = problems.poisoned(problem)
    results = quantized(spoilt, hadamard=hadamard)
    assert_quantizes(problem, results, hadamard_matrix(24) if hadamard else None)
    for x in spoilt.arrays[:3]:
        x[np.isnan(x)] = 60_000
    assert_identical(quantized(spoilt, hadamard=hadamard), results)


def test_a_negative_segment_id_is_padding():
    problem, ids = uneven(dense(9, batch=(2,), **SIZES)), documents([(0, 4), (1, 5)], [(7, 3), (-1, 6)])
    by_lengths = quantized(problem, q_lengths=[9, 3], kv_lengths=[9, 3])
    assert_identical(quantized(problem, segment_ids=ids), by_lengths)


def test_offsets_and_lengths_on_the_device_are_clamped():
    arrays = uneven(packed([0, 3, 9], **SIZES)).arrays[:3]
    wild = quantize_fp8(*arrays, jnp.array([-(2**31), 3, 99]), kv_lengths=jnp.array([2, 2**31 - 1]))
    assert_identical(wild, quantize_fp8(*arrays, [0, 3, 9], kv_lengths=[2, 6]))


@pytest.mark.parametrize("layout", ["lengths", "packed-lengths"])
def test_attention_takes_the_results(layout):
    problem = LAYOUTS[layout]
    *arrays, descales = quantized(problems.poisoned(problem), hadamard=True)
    problems.check(Problem(*arrays, None, None, problem.options | descales), "portable")


def test_zeros_and_extreme_magnitudes():
    x = np.float32([0, 1e-37, 1e-30, 3e38])[:, None] * np.linspace(-1, 1, 16, dtype=np.float32)
    x8, _, _, descales = jax.device_get(quantize_fp8(*[x[None]] * 3))
    assert descales["q_descale"][0] == 1
    np.testing.assert_allclose(x8[0].astype(float) * descales["q_descale"][:, None], x, 2**-4, 2e-38)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_becomes_nan_and_spoils_no_other(bad):
    problem = uneven(LAYOUTS["dense"])
    problem.k[1, 2, 1, 3] = 0
    expected = jax.tree.map(np.array, quantized(problem))
    problem.k[1, 2, 1, 3], expected[1][1, 2, 1, 3] = bad, np.nan
    assert_identical(quantized(problem), expected)


@pytest.mark.parametrize("name", EMPTY)
def test_empty_axes(name):
    problem = EMPTY[name]
    assert_quantizes(problem, quantized(problem, hadamard=True), hadamard_matrix(64))


@pytest.mark.parametrize("dim", [1, 2, 21, 64, 80, 96, 128, 192, 511, 512])
def test_the_rotation_is_orthogonal_and_flat(dim):
    matrix = hadamard_matrix(dim).astype(np.float64)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(dim), atol=1e-6)
    assert (matrix**2).max() * dim <= (2 if dim & (dim - 1) else 1) + 1e-6
    assert abs(np.ones(dim) @ matrix).max() < 5  # Without the signs it would be sqrt(dim).


def test_the_rotation_needs_only_32_bit_integers():
    """Inductor computes in those on a GPU."""
    np.testing.assert_array_equal(hadamard_matrix(512, dtype=np.int32), hadamard_matrix(512))


@pytest.mark.parametrize("dim", [96, 128])
def test_the_rotation_helps_against_outliers(dim):
    q, k, v = dense(256, dims=(dim, dim), dtype=np.float32).arrays[:3]
    for x in (q, k):
        x[..., 5] *= 10
    reference = jax.jit(jaxflash.reference)

    def error(hadamard):
        *arrays, descales = quantize_fp8(q, k, v, hadamard=hadamard)
        out = reference(*(x.astype(np.float32) for x in arrays), **descales)
        return np.linalg.norm(out - reference(q, k, v))

    assert error(True) < error(False) / 2


def test_vmap():
    problem = uneven(LAYOUTS["lengths"])
    lengths = jnp.array(problem.options["kv_lengths"])
    mapped = jax.vmap(quantize_fp8)(*problem.arrays[:3], kv_lengths=lengths)
    assert_identical(mapped, quantize_fp8(*problem.arrays[:3], kv_lengths=lengths))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("layout", ["dense", "packed"])
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_shards_stay_where_they_are(layout, axis_type, kv_heads):
    mesh = cpu_mesh({"batch": 2, "heads": 4}, (axis_type,) * 2)
    sizes = {"heads": (8, kv_heads), "dims": (16, 16)}
    problem = (
        dense(6, batch=(2,), kv_lengths=[6, 2], **sizes) if layout == "dense" else packed([0, 2, 6], **sizes)
    )

    def place(x):
        spec = ("batch", None, None if x.shape[-2] % 4 else "heads")[4 - x.ndim :]
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec(*spec)))

    arrays = [place(x) for x in problem.arrays[:3]]
    results = quantize_fp8(*arrays, **problem.options, hadamard=True)
    assert all(x.sharding.is_equivalent_to(y.sharding, x.ndim) for x, y in zip(results, arrays, strict=False))
    assert_quantizes(problem, jax.device_get(results), hadamard_matrix(16))


@pytest.mark.leaks
def test_a_gradient_through_it_is_refused():
    def loss(x):
        *arrays, descales = quantize_fp8(x, x, x)
        return jaxflash.attention(*arrays, **descales).sum()

    with pytest.raises(NotImplementedError, match="fp8 has no derivative"):
        jax.eval_shape(jax.grad(loss), jnp.ones((4, 2, 16)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": np.zeros((4, 2, 16), FP8)}, TypeError, "q has dtype float8_e4m3fn. Cast it to"),
        ({"q": np.zeros((4, 3, 16), np.float32)}, ValueError, "3 heads of q must be a multiple"),
        ({"cu_seqlens_k": [0, 4]}, ValueError, "cu_seqlens_k needs cu_seqlens_q"),
        ({"cu_seqlens_q": [0, 4], "q_lengths": 2}, ValueError, "q_lengths is for a dense batch"),
        ({"cu_seqlens_q": [0, 5]}, ValueError, "cu_seqlens_q holds 5"),
        ({"kv_lengths": 5}, ValueError, "kv_lengths holds 5"),
        ({"hadamard": "yes"}, TypeError, "hadamard must be True or False"),
    ],
)
def test_bad_arguments(changes, error, message):
    call = functools.partial(quantize_fp8, **dict.fromkeys("qkv", np.zeros((4, 2, 16), np.float32)))
    with pytest.raises(error, match=message):
        call(**changes)
