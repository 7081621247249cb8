"""Mask and score functions of more operations than Python's stack has frames for."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash._api.checks.functions import trace_score
from jaxflash._base.broadcast import Broadcast
from jaxflash._score_ir.derivatives import derivative
from jaxflash._score_ir.graph import INDICES, SCORE
from jaxflash._score_ir.intervals import everywhere
from tests.support.problems import check, dense, normal

TABLE = jnp.asarray(normal(4, 3))


def repeated(step, x, times=600):
    for _ in range(times):
        x = step(x)
    return x


def drift(x):
    return x * 0.999 + 0.001


CHAINS = {
    "scalar": lambda s, b, h, q, kv: repeated(drift, s),
    "vector": lambda s, b, h, q, kv: repeated(lambda x: drift(x)[::-1], TABLE[h] * s, 150).sum(),
    "outside": lambda s, b, h, q, kv: s * repeated(drift, TABLE)[h, 0],
    "index": lambda s, b, h, q, kv: s * TABLE[repeated(lambda i: 3 - i, h), 1],
    "calls": lambda s, b, h, q, kv: repeated(lambda x: jax.nn.relu(x) ** 1, s, 100),
}


@pytest.mark.parametrize("function", CHAINS.values(), ids=CHAINS)
def test_hard_case_55_a_long_chain_has_its_values_and_its_derivative(function):
    arguments = normal(4), *[np.arange(4, dtype=np.int32)] * 4
    graph, arrays = trace_score(function)
    tables = [Broadcast(jnp.ravel(x)[None], (), ()) for x in arrays]
    known = dict(zip((SCORE, *INDICES), arguments, strict=True))
    expected = jax.vmap(jax.value_and_grad(function))(*arguments)
    for node, wanted in zip((graph, derivative(graph, SCORE)), expected, strict=True):
        np.testing.assert_allclose(everywhere(node, tables, 0, known), wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.interpret
def test_hard_case_55_a_score_function_of_200_operations(backend):
    check(dense(40, score_mod=jax.tree_util.Partial(lambda s, b, h, q, kv: repeated(drift, s, 100))), backend)


def test_hard_case_55_the_blocks_of_a_long_mask_are_sorted():
    def mask(b, h, q, kv):
        return repeated(jnp.logical_not, kv <= q)

    np.testing.assert_array_equal(jaxflash.block_mask(mask, 128, 128).kinds, [[1, 0], [2, 1]])


@pytest.mark.slow
def test_hard_case_55_a_mask_of_the_top_100():
    top = np.argsort(normal(128, 128))[:, :100]
    mask = jaxflash.block_mask(lambda b, h, q, kv: (jnp.asarray(top)[q] == kv).any(), 128, 128)
    q, v = jnp.zeros((128, 1, 8)), jnp.eye(128)[:, None]
    seen = jaxflash.attention(q, q, v, mask=mask)[:, 0] > 0
    np.testing.assert_array_equal(seen, (top[..., None] == np.arange(128)).any(1))
