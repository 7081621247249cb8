"""jaxflash.flax against Flax's own modules, with the same parameters."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxflash.flax
from tests.accuracy import assert_within_rule, largest

HEADS, WIDTH, ROWS = 2, 128, 24
DTYPE = jnp.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_follows_stock(ours, stock):
    """Takes functions from the dtype of the computation to a pytree. Flax's own, in fp32, is the truth."""
    with jax.default_device(jax.devices("cpu")[0]):
        exact, plain = jax.tree.leaves(stock(jnp.float32)), jax.tree.leaves(stock(DTYPE))
    # Some gradients, such as that of the keys' bias, cancel to 0, and show only the rounding of their terms.
    floor = float(jnp.finfo(DTYPE).eps) * max(map(largest, exact))
    for (path, actual), *wanted in zip(jax.tree.leaves_with_path(ours(DTYPE)), exact, plain, strict=True):
        assert actual.dtype == wanted[1].dtype
        assert_within_rule(actual, *wanted, floor=floor, name=jax.tree_util.keystr(path))


def with_gradients(function, *arguments):
    """A function's output, and apart from it, its gradients."""

    @jax.jit
    def run(*arguments):
        out, pullback = jax.vjp(function, *arguments)
        return out, pullback(normal(*out.shape, seed=2).astype(out.dtype))

    return run(*arguments)


def assert_both_follow_stock(ours, stock):
    ours, stock = functools.cache(ours), functools.cache(stock)
    assert_follows_stock(lambda dtype: ours(dtype)[0], lambda dtype: stock(dtype)[0])
    assert_follows_stock(lambda dtype: ours(dtype)[1], lambda dtype: stock(dtype)[1])


def parameters(**options):
    stock = nnx.MultiHeadAttention(HEADS, WIDTH, rngs=nnx.Rngs(0), **options)
    return jax.device_get(nnx.state(stock, nnx.Param))


def run_nnx(cls, dtype, inputs, options, call):
    graph = nnx.graphdef(cls(HEADS, WIDTH, decode=False, dtype=dtype, rngs=nnx.Rngs(1), **options))
    return with_gradients(lambda p, xs: nnx.merge(graph, p)(*xs, **call), parameters(**options), inputs)


PADDING = (np.arange(ROWS) < np.array([[ROWS], [9]])).astype(np.float32)[:, None, None]


@pytest.mark.filterwarnings("ignore::jaxflash.FallbackWarning")
@pytest.mark.parametrize(
    ("inputs", "options", "call"),
    [
        pytest.param([normal(2, ROWS, WIDTH)], {}, {"is_causal": True}, id="causal"),
        pytest.param(
            [normal(2, 1, 10, WIDTH), normal(2, 1, ROWS, WIDTH, seed=1)],
            {"num_kv_heads": 1, "normalize_qk": True},
            {"is_causal": True, "mask": PADDING[:, None].repeat(10, axis=-2)},
            id="cross-grouped-masked-two-batch-axes",
        ),
    ],
)
def test_nnx_module(inputs, options, call):
    assert_both_follow_stock(
        lambda dtype: run_nnx(jaxflash.flax.MultiHeadAttention, dtype, inputs, options, call),
        lambda dtype: run_nnx(nnx.MultiHeadAttention, dtype, inputs, options, call),
    )


def test_nnx_cached_decoding():
    tokens = normal(2, 5, WIDTH)

    def decode(dtype, **options):
        module = nnx.MultiHeadAttention(HEADS, WIDTH, decode=True, dtype=dtype, rngs=nnx.Rngs(0), **options)
        module.init_cache((2, ROWS, WIDTH), dtype)
        step = nnx.jit(lambda module, token: module(token))
        return [step(module, tokens[:, [i]]) for i in range(5)]

    attention_fn = functools.partial(jaxflash.flax.dot_product_attention, backend="portable")
    assert_follows_stock(functools.partial(decode, attention_fn=attention_fn), decode)


@pytest.mark.filterwarnings("ignore::jaxflash.FallbackWarning")
@pytest.mark.parametrize("causal_by", ["mask", "partial"])
def test_linen(causal_by):
    x = normal(2, ROWS, WIDTH)
    causal = np.tril(np.ones((ROWS, ROWS), np.float32))
    variables = jax.device_get(linen.MultiHeadDotProductAttention(HEADS).init(jax.random.key(0), x))

    def run(dtype, mask=causal, **options):
        module = linen.MultiHeadDotProductAttention(HEADS, dtype=dtype, **options)
        return with_gradients(lambda variables, x: module.apply(variables, x, mask=mask), variables, x)

    attention_fn = jaxflash.flax.dot_product_attention
    if causal_by == "partial":
        options = {"attention_fn": functools.partial(attention_fn, is_causal=True), "mask": None}
    else:
        options = {"attention_fn": attention_fn}
    assert_both_follow_stock(functools.partial(run, **options), run)


def test_the_same_seed_gives_the_stock_parameters_and_equal_modules_share_a_compilation():
    first, second = (
        jaxflash.flax.MultiHeadAttention(HEADS, WIDTH, backend="portable", rngs=nnx.Rngs(0)) for _ in range(2)
    )
    jax.tree.map(np.testing.assert_array_equal, nnx.state(first), parameters())
    assert nnx.graphdef(first) == nnx.graphdef(second)


def trace_nnx(options, call):
    def run(x):
        module = jaxflash.flax.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=nnx.Rngs(0), **options)
        return module(x, **call)

    return jax.eval_shape(run, normal(ROWS, WIDTH))


def trace_linen(options, call):
    attention_fn = jaxflash.flax.dot_product_attention
    module = linen.MultiHeadDotProductAttention(HEADS, attention_fn=attention_fn, **options)
    return jax.eval_shape(
        lambda x: module.init_with_output(jax.random.key(0), x, **call)[0], normal(ROWS, WIDTH)
    )


@pytest.mark.parametrize("trace", [trace_nnx, trace_linen])
class TestOptionsOfBoth:
    @pytest.mark.parametrize(
        ("options", "call", "message"),
        [
            ({"dropout_rate": 0.1}, {"deterministic": False}, "dropout_rate is 0.1"),
            ({}, {"sow_weights": True}, "sow_weights"),
            ({"precision": jax.lax.DotAlgorithmPreset.BF16_BF16_F32}, {}, "precision must be"),
        ],
    )
    def test_unsupported_ones_raise(self, trace, options, call, message):
        with pytest.raises(NotImplementedError, match=message):
            trace(options, call)

    def test_those_that_the_kernels_satisfy_pass(self, trace):
        out = trace({"dropout_rate": 0.1, "precision": "highest"}, {"deterministic": True})
        assert (out.shape, out.dtype) == ((ROWS, WIDTH), jnp.float32)


def test_other_unsupported_options_raise():
    einsums = dict.fromkeys(
        ("qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"), lambda: jnp.einsum
    )
    with pytest.raises(NotImplementedError, match="qk_attn_weights_einsum"):
        trace_linen(einsums, {})
    with pytest.raises(NotImplementedError, match="input_positions"):
        trace_nnx({}, {"input_positions": np.arange(ROWS)})
    with pytest.raises(TypeError, match="attention_fn"):
        trace_nnx({"attention_fn": nnx.dot_product_attention}, {})
    with pytest.raises(ValueError, match="backend must be"):
        trace_nnx({"backend": "cudnn"}, {})
    q = normal(ROWS, HEADS, 8)
    with pytest.raises(NotImplementedError, match="bias"):
        jaxflash.flax.dot_product_attention(q, q, q, bias=np.zeros((ROWS, ROWS)))
