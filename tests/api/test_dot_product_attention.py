"""`jaxflash.dot_product_attention` beside the function that it replaces."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.support.problems import dense, normal

pytestmark = pytest.mark.newest
Q, K, V, D_OUT = dense(12, 20, batch=(2,), heads=(4, 2), dims=(8, 8), dtype=np.float32).arrays[:4]
LENGTHS = {"query_seq_lengths": np.int32([12, 7]), "key_value_seq_lengths": np.int32([99, 11])}


def test_the_signature():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]
        for function in (jaxflash.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours == theirs


def assert_same(program, *arguments):
    ours, theirs = (
        jax.jit(functools.partial(program, x))(*arguments)
        for x in (jaxflash.dot_product_attention, jax.nn.dot_product_attention)
    )
    assert jax.tree.map(jax.typeof, ours) == jax.tree.map(jax.typeof, theirs)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), ours, theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "local_window_size": 5, "scale": 0.2, "implementation": "xla", **LENGTHS},
        {"mask": normal(12, 20) < 1, "local_window_size": (-2, 6)},
    ],
    ids=["causal", "window-ahead"],
)
def test_results_and_gradients(options):
    def program(attend, *arrays):
        with jax.default_matmul_precision("highest"):
            out, pullback = jax.vjp(functools.partial(attend, **options), *arrays)
            return out, pullback(D_OUT)

    assert_same(program, Q, K, V, normal(4, 1, 20))


def test_no_batch_axis_and_a_residual_without_a_gradient():
    def program(attend, q, k, v):
        with jax.default_matmul_precision("highest"):
            return jax.jvp(lambda q: attend(q, k, v, is_causal=True, return_residual=True), (q,), (k,))

    assert_same(program, K[1], K[0], V[0])


def test_a_traced_window_and_rows_without_a_key():
    @jax.jit
    def both(window):
        with jax.default_matmul_precision("highest"):
            functions = jaxflash.dot_product_attention, jax.nn.dot_product_attention
            return [attend(Q, K, V, is_causal=True, local_window_size=window) for attend in functions]

    for window, empty_rows in [((3, 9), 0), ((5, -2), 2), ((-1, 4), 12)]:
        ours, theirs = both(window)
        np.testing.assert_array_equal(ours[:, :empty_rows], 0)
        np.testing.assert_allclose(ours[:, empty_rows:], theirs[:, empty_rows:], atol=2e-5)


def test_the_residual_has_the_dtype_of_the_inputs():
    x = jax.ShapeDtypeStruct(K.shape, jnp.bfloat16)
    attend = functools.partial(jaxflash.dot_product_attention, implementation="cudnn", return_residual=True)
    assert [y.dtype for y in jax.eval_shape(attend, x, x, x)] == [jnp.bfloat16] * 2


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"implementation": "hopper"}, ValueError, "implementation must be None, 'xla' or 'cudnn'"),
        ({"local_window_size": (1, 2, 3)}, TypeError, "local_window_size must be an int or a pair"),
        ({"local_window_size": 0.5}, TypeError, "local_window_size must hold integers"),
        ({"query_seq_lengths": [1.0, 2.0]}, TypeError, "query_seq_lengths must hold integers"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jaxflash.dot_product_attention(Q, K, V, **options)
