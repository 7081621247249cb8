"""`merge_attention` against attention over all the keys at once."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash import merge_attention
from tests.support.accuracy import AS_WRITTEN, assert_accurate, differentiate


def normal(*shapes, dtype="float32"):
    generator = np.random.default_rng(0)
    return [generator.standard_normal(shape).astype(dtype) for shape in shapes]


def in_parts(function, cuts):
    """Causal attention that takes the keys between each two cuts apart, with NaN in every empty row."""

    def attend(q, k, v, *, return_lse, sinks=None):
        parts = []
        for start, end in itertools.pairwise(cuts):
            out, lse = function(
                *(q, k[start:end], v[start:end]),
                causal=True,
                q_offset=len(k) - len(q) - start,
                sinks=None if start else sinks,
                out_dtype=jnp.float32,
                return_lse=True,
            )
            parts.append((jnp.where(lse[..., None] == -jnp.inf, jnp.nan, out), lse))
        return merge_attention(*parts, out_dtype=q.dtype)

    return jax.jit(
        lambda *arrays, **options: differentiate(attend, *arrays, **options), compiler_options=AS_WRITTEN
    )


@pytest.mark.parametrize(("cuts", "dtype"), [((0, 2, 7, 9), "float32"), ((0, 6, 9), "bfloat16")])
def test_parts_merge_into_the_whole(cuts, dtype):
    q, k, v, d_out = normal((12, 2, 8), (9, 1, 8), (9, 1, 8), (12, 2, 8), dtype=dtype)
    d_lse, sinks = normal((12, 2), (2,))
    options = {"sinks": sinks} if dtype == "bfloat16" else {}
    results = in_parts(jaxflash.reference, cuts)(q, k, v, d_out, d_lse, **options)
    assert (results["out"].dtype, results["lse"].dtype) == (dtype, jnp.float32)
    assert_accurate(results, q, k, v, d_out, d_lse, causal=True, **options)


def test_hard_case_3_empty_rows_have_no_weight():
    q, k, v = normal((34, 2, 16), (1, 2, 16), (1, 2, 16))
    empty = jaxflash.attention(q, k, v, causal=True, return_lse=True)
    other = tuple(normal((34, 2, 16), (34, 2)))
    for merged, expected in zip(merge_attention(empty, other), other, strict=True):
        np.testing.assert_array_equal(merged[:33], expected[:33])
        assert (merged[33] != expected[33]).all()


def test_all_parts_empty_with_nan_everywhere():
    nan, empty = jnp.full((3, 4), jnp.nan), jnp.full(3, -jnp.inf)
    (out, lse), pullback = jax.vjp(merge_attention, (nan, empty), (nan, empty))
    assert not out.any()
    assert (lse == -jnp.inf).all()
    assert not any(x.any() for x in jax.tree.leaves(pullback((nan, nan[:, 0]))))


def test_far_apart_lses_do_not_overflow():
    a, b = normal((2, 4), (2, 4))
    out, lse = merge_attention((a, np.array([3e38, -3e38])), (b, np.array([-3e38, -1e4])))
    np.testing.assert_array_equal(out, [a[0], b[1]])
    np.testing.assert_array_equal(lse, np.float32([3e38, -1e4]))


def test_outputs_keep_their_common_dtype():
    half, lse = np.ones((2, 4), "float16"), np.zeros(2, "float32")
    assert merge_attention((half, lse))[0].dtype == jnp.float16
    assert merge_attention((half, lse), (half.astype("float32"), lse))[0].dtype == jnp.float32


PART = np.zeros((2, 3, 4), "float32"), np.zeros((2, 3), "float32")


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((), "at least one part"),
        (PART, r"parts\[0\] must be a pair"),
        (([PART, PART],), r"merge_attention\(\*parts\)"),
        ((PART, (PART[0], PART[1].T)), r"parts\[1\] .* without its last axis"),
        ((PART, (PART[0][:1], PART[1][:1])), "must have one shape"),
        (((PART[0], PART[1].astype(int)),), "must hold floats"),
    ],
)
def test_bad_parts_are_named(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        merge_attention(*parts)
