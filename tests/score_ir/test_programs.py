"""Functions as graphs, against JAX's own evaluation of them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxflash import masks
from jaxflash._api.checks.functions import trace_mask, trace_score
from jaxflash._base.broadcast import Broadcast
from jaxflash._score_ir.derivatives import derivative
from jaxflash._score_ir.graph import INDICES, SCORE
from jaxflash._score_ir.intervals import everywhere
from tests.support.problems import normal

pytestmark = pytest.mark.newest  # Each release of JAX has primitives of its own.
TABLE, POINTS = jnp.asarray(normal(3, 9)), jnp.asarray(normal(7, 2))
BYTES = jnp.arange(250, 257).astype(jnp.uint8)


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, dx: (dx / 2,))

FUNCTIONS = {
    "index": lambda s, b, h, q, kv: s * TABLE[h, q - kv] + TABLE[b][kv] - TABLE[-1, 2],
    "clamped": lambda s, b, h, q, kv: s + TABLE[h, 5 * q] + TABLE[:, ::-2][h][kv] + TABLE.T[q, h],
    "filled": lambda s, b, h, q, kv: (
        s + TABLE.at[h, 2 * q].get(mode="fill", fill_value=7) + jnp.take(TABLE, q * 3)
    ),
    "rows": lambda s, b, h, q, kv: s * (POINTS[q] @ POINTS[kv]) + ((POINTS[q] - POINTS[kv]) ** 2).sum(),
    "reshaped": lambda s, b, h, q, kv: s + (TABLE[h] * s).reshape(3, 3).T.ravel()[kv],
    "taken": lambda s, b, h, q, kv: s + jnp.take_along_axis(POINTS * s, jnp.full((7, 1), q % 2), 1)[kv, 0],
    "joined": lambda s, b, h, q, kv: (
        jnp.concatenate([TABLE[h], POINTS[q] * s])[q + kv] + jnp.stack([s, 1.0])[b]
    ),
    "unpacked": lambda s, b, h, q, kv: (lambda x, y: x * s + y)(*POINTS[q]) + jnp.split(TABLE[h], 3)[1][b],
    "outside": lambda s, b, h, q, kv: s + jnp.cumsum(jnp.sort(TABLE[0]))[q] + jnp.linspace(0, 1, 100)[kv],
    "choices": lambda s, b, h, q, kv: jnp.select([q < kv, q == kv], [s, 2 * s], 3.0) + TABLE[h].argmax(),
    "branches": lambda s, b, h, q, kv: lax.switch(
        q - kv, [jnp.sin, jnp.square, lambda x: x * TABLE[0, h]], s
    ),
    "custom": lambda s, b, h, q, kv: jax.nn.softplus(s) + jax.nn.relu(s * TABLE[h]).max() + halve_gradient(s),
    "stopped": lambda s, b, h, q, kv: s * lax.stop_gradient(s) + jnp.where(q > kv, s * jnp.sqrt(abs(s)), s),
    "rewritten": lambda s, b, h, q, kv: lax.erf(s) + s**3 + (s + 9) ** -2 + jnp.sign(s) + jnp.ceil(s),
    "gelu": lambda s, b, h, q, kv: jax.nn.gelu(s, approximate=False),
    "inverse": lambda s, b, h, q, kv: lax.erf_inv(jnp.sin(s) * 0.9),
    "rounded": lambda s, b, h, q, kv: jnp.round((q - kv) / 2) + lax.round((kv - q) / 2) + jnp.isfinite(1 / q),
    "integers": lambda s, b, h, q, kv: (q - kv) // 2 + (q - kv) % 3 + (BYTES[q] + BYTES[kv]) + (q << kv ^ 5),
    "unsigned": lambda s, b, h, q, kv: (q.astype(jnp.uint32) * jnp.uint32(0x9E3779B9)) >> 28,
    "booleans": lambda s, b, h, q, kv: (
        ((q > 2) == (kv > 2)) * s + (POINTS[q] > 0).all() + jnp.any(TABLE[h] > 1)
    ),
    "constant": lambda s, b, h, q, kv: 1,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
@pytest.mark.promotes
def test_a_graph_has_the_values_and_the_derivative_of_its_function(function):
    arguments = normal(2, 3, 7, 7), *np.indices((2, 3, 7, 7), np.int32)

    @jax.jit
    def ours_and_jaxs(*arguments):
        graph, arrays = trace_score(function)
        tables = [Broadcast(jnp.ravel(x)[None], (), ()) for x in arrays]
        known = dict(zip((SCORE, *INDICES), arguments, strict=True))
        ours = [everywhere(node, tables, 0, known) for node in (graph, derivative(graph, SCORE))]
        return ours, jnp.vectorize(jax.value_and_grad(lambda *x: jnp.float32(function(*x))))(*arguments)

    for ours, expected in zip(*ours_and_jaxs(*arguments), strict=True):
        np.testing.assert_allclose(np.broadcast_to(ours, expected.shape), expected, rtol=2e-5, atol=2e-5)


def test_equal_functions_have_one_graph_whatever_their_arrays_hold():
    def documents(ids):
        return lambda b, h, q, kv: ids[q] == ids[kv]

    (first, (ids,)), (second, _) = (trace_mask(documents(jnp.arange(9) // n)) for n in (2, 3))
    assert first is second
    assert ids.shape == (9,)


def test_a_function_is_traced_anew_when_what_it_closes_over_changes():
    def window(b, h, q, kv):
        return q - kv < width

    width = 3
    before = trace_mask(window)[0]
    width = 4
    assert trace_mask(window)[0] is not before


def test_static_indices_cost_nothing():
    graph, _ = trace_score(lambda s, b, h, q, kv: s + POINTS[q][-1] * jnp.array([2.0, 3.0])[1])
    assert [
        x.op for x in graph.nodes() if "q" not in x.arguments and x.op not in ("constant", "argument")
    ] in ([], ["read"])


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda s, b, h, q, kv: lax.lgamma(s), NotImplementedError, "score_mod uses lgamma"),
        (lambda s, b, h, q, kv: jnp.sort(TABLE[h])[q], NotImplementedError, "uses sort"),
        (
            lambda s, b, h, q, kv: jnp.searchsorted(TABLE[0], s),
            NotImplementedError,
            "uses (scan|SearchSorted)",
        ),
        (lambda s, b, h, q, kv: (jnp.arange(129) < q).sum(), NotImplementedError, "sum over 129 values"),
        (lambda s, b, h, q, kv: jnp.abs(s * 1j), NotImplementedError, "complex"),
        (lambda s, b, h, q, kv: s if q > kv else 0.0, TypeError, "use jnp.where"),
        (lambda s, b, h, q, kv: np.arange(9)[q], TypeError, "through jnp.asarray"),
        (lambda s, b, h, q, kv: [1, 2][h], TypeError, "through jnp.asarray"),
        (lambda s, b, h, q, kv: TABLE[h], TypeError, r"one scalar, but returned shape \(9,\)"),
        (lambda s, b, h, q, kv: None, TypeError, "returned None"),
        (lambda s, b, h, q, kv: q > kv, TypeError, "To hide keys, use mask"),
        (lambda b, h, q, kv: 1.0, TypeError, r"of \(score, batch, head, q, kv\), but takes \(b, h, q, kv\)"),
        (masks.chunks, TypeError, r"takes \(size\). If it makes such a function, call it first"),
        (lambda s, b, h, q, kv: math.tanh(s), TypeError, "int, float and math cannot take its arguments"),
        (np.ones(3), TypeError, "must be a function"),
    ],
)
@pytest.mark.promotes
def test_what_cannot_be_lowered_is_named(function, error, message):
    with pytest.raises(error, match=message):
        trace_score(function)


def test_a_mask_must_return_a_boolean():
    with pytest.raises(TypeError, match="use score_mod"):
        trace_mask(lambda b, h, q, kv: q - kv)
