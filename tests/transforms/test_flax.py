"""jaxflash.flax against Flax's own modules, with the same parameters."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxflash.flax
from tests.support.accuracy import assert_within_rule, largest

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
@pytest.mark.promotes
def test_nnx_module(inputs, options, call):
    assert_both_follow_stock(
        lambda dtype: run_nnx(jaxflash.flax.MultiHeadAttention, dtype, inputs, options, call),
        lambda dtype: run_nnx(nnx.MultiHeadAttention, dtype, inputs, options, call),
    )


@pytest.mark.promotes
def test_nnx_cached_decoding():
    tokens = normal(2, 5, WIDTH)

    def decode(dtype, **options):
        module = nnx.MultiHeadAttention(HEADS, WIDTH, decode=True, dtype=dtype, rngs=nnx.Rngs(0), **options)
        module.init_cache((2, ROWS, WIDTH), dtype)
        step = nnx.jit(lambda module, token: module(token))
        return [step(module, tokens[:, [i]]) for i in range(5)]

    attention_fn = functools.partial(jaxflash.flax.dot_product_attention, backend="portable")
    assert_follows_stock(functools.partial(decode, attention_fn=attention_fn), decode)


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


def oracle(q, k, v, *, mask=None, is_causal=False, dropout_rng=None, dropout_rate=0.0, options, **_):
    """An `attention_fn` on the reference."""
    mask = None if mask is None else mask != 0
    return jaxflash.reference(
        q, k, v, mask=mask, causal=is_causal, dropout_key=dropout_rng, dropout_rate=dropout_rate, **options
    )


SLOPES, SINKS = np.float32([0.5, 0.1]), np.float32([1, -1])
STATIC = {"window": (6, 0), "scale": 0.2, "softcap": 3.0}


def fixed():
    """Parameters that compile at once, and dropout keys that one more parameter does not change."""
    seeds = itertools.count(3)
    return {
        "kernel_init": lambda _, shape, dtype: jnp.asarray(
            normal(*shape, seed=next(seeds)) / WIDTH**0.5, dtype
        ),
        "rngs": nnx.Rngs(params=0, dropout=1),
    }


def test_the_module_reaches_every_option():
    x, bias, ids = normal(2, ROWS, WIDTH), normal(HEADS, ROWS, ROWS), np.arange(2 * ROWS).reshape(2, -1) // 10
    common = {"decode": False, "deterministic": False, "dropout_rate": 0.2, "broadcast_dropout": False}
    arrays = {"bias": bias, "sinks": SINKS, "alibi_slopes": SLOPES, "segment_ids": ids}

    def ours(dtype):
        module = jaxflash.flax.MultiHeadAttention(
            HEADS,
            WIDTH,
            dtype=dtype,
            alibi_slopes=nnx.Param(jnp.asarray(SLOPES)),
            use_sinks=True,
            sinks_init=lambda *_: jnp.asarray(SINKS),
            **common | STATIC | fixed(),
        )
        assert {"sinks", "alibi_slopes"} < set(nnx.state(module, nnx.Param))
        return module(x, bias=bias, segment_ids=ids)

    def stock(dtype):
        attention_fn = functools.partial(oracle, options=STATIC | arrays)
        return nnx.MultiHeadAttention(
            HEADS, WIDTH, dtype=dtype, attention_fn=attention_fn, **common | fixed()
        )(x)

    assert_follows_stock(jax.jit(ours, static_argnums=0), jax.jit(stock, static_argnums=0))


def test_decoding_with_a_window_and_alibi_gives_the_rows_of_the_whole_sequence():
    tokens = normal(2, 9, WIDTH)

    def decode(dtype):
        module = jaxflash.flax.MultiHeadAttention(
            HEADS, WIDTH, decode=True, dtype=dtype, alibi_slopes=SLOPES, **STATIC | fixed()
        )
        module.init_cache((2, ROWS, WIDTH), dtype)
        step = nnx.jit(lambda module, token: module(token))
        return np.concatenate([step(module, tokens[:, [i]]) for i in range(9)], axis=1)

    def whole(dtype):
        attention_fn = functools.partial(oracle, options=STATIC | {"alibi_slopes": SLOPES})
        module = nnx.MultiHeadAttention(
            HEADS, WIDTH, decode=False, dtype=dtype, attention_fn=attention_fn, **fixed()
        )
        return nnx.jit(lambda module: module(tokens))(module)

    assert_follows_stock(decode, whole)


def lookahead(b, h, q, kv):
    return (kv <= q + 2) & (q - kv < 4 + h + b)


def sloped(table):
    return lambda score, b, h, q, kv: score - table[h] * (q - kv)


@pytest.mark.parametrize("prepared", [False, True], ids=["function", "block_mask"])
@pytest.mark.promotes
def test_the_module_takes_functions_and_learns_what_they_read(prepared):
    x = normal(2, ROWS, WIDTH)
    mask = jaxflash.block_mask(lookahead, ROWS, ROWS, batch=2, heads=HEADS) if prepared else lookahead

    def ours(dtype):
        def layer(table):
            module = jaxflash.flax.MultiHeadAttention(HEADS, WIDTH, decode=False, dtype=dtype, **fixed())
            return module(x, mask=mask, score_mod=sloped(table))

        return with_gradients(layer, SLOPES)

    def stock(dtype):
        def layer(table):
            def attention_fn(q, k, v, **_):
                return jaxflash.reference(q, k, v, mask=lookahead, score_mod=sloped(table))

            return nnx.MultiHeadAttention(
                HEADS, WIDTH, decode=False, dtype=dtype, attention_fn=attention_fn, **fixed()
            )(x)

        return with_gradients(layer, SLOPES)

    assert_both_follow_stock(ours, stock)


@pytest.mark.promotes
def test_decoding_with_functions_gives_the_rows_of_the_whole_sequence():
    tokens, functions = normal(2, 7, WIDTH), {"mask": lookahead, "score_mod": sloped(jnp.asarray(SLOPES))}
    module = jaxflash.flax.MultiHeadAttention(HEADS, WIDTH, **fixed())
    whole = nnx.jit(lambda module: module(tokens, decode=False, is_causal=True, **functions))(module)
    module.init_cache((2, ROWS, WIDTH))
    step = nnx.jit(lambda module, token: module(token, decode=True, **functions))
    rows = np.concatenate([step(module, tokens[:, [i]]) for i in range(7)], axis=1)
    np.testing.assert_allclose(rows, whole, atol=1e-4)


def test_functions_need_to_know_where_the_queries_stand():
    q, k = normal(5, HEADS, 8), normal(ROWS, HEADS, 8)
    for options in ({"mask": lookahead}, {"score_mod": sloped(jnp.asarray(SLOPES))}):
        with pytest.raises(ValueError, match="functions need a q_offset"):
            jaxflash.flax.dot_product_attention(q, k, k, **options)
    mask = jaxflash.block_mask(jaxflash.masks.sliding_window(2), 5, ROWS, q_offset=7)
    np.testing.assert_allclose(
        jaxflash.flax.dot_product_attention(q, k, k, mask=mask, is_causal=True),
        jaxflash.reference(q, k, k, window=(2, 0), q_offset=7),
        atol=1e-4,
    )


@pytest.mark.parametrize("broadcast", [True, False])
@pytest.mark.leaks
def test_linen_dropout_drops_what_dropout_mask_says(broadcast):
    """Each key's value is a unit vector, so the output of the attention is its weights."""
    key, rate, weights = jax.random.key(1), 0.3, []

    @functools.wraps(jaxflash.flax.dot_product_attention)
    def attention_fn(q, k, v, **options):
        v = jnp.broadcast_to(jnp.eye(ROWS, v.shape[-1])[:, None], v.shape)
        weights.append(jaxflash.flax.dot_product_attention(q, k, v, **options))
        return weights[-1]

    @jax.jit
    def kept(x):
        module = linen.MultiHeadDotProductAttention(
            HEADS,
            dtype=DTYPE,
            dropout_rate=rate,
            broadcast_dropout=broadcast,
            attention_fn=attention_fn,
            kernel_init=linen.initializers.zeros,
        )
        module.init(key, x, deterministic=False, dropout_rng=key)
        return weights[-1][..., :ROWS].swapaxes(1, 2) != 0

    shape = (2, HEADS, ROWS, ROWS)
    expected = jaxflash.dropout_mask(key, rate, (1, 1, ROWS, ROWS) if broadcast else shape)
    np.testing.assert_array_equal(kept(normal(2, ROWS, WIDTH)), np.broadcast_to(expected, shape))


def test_the_same_seed_gives_the_stock_parameters_and_equal_modules_share_a_compilation():
    first, second = (
        jaxflash.flax.MultiHeadAttention(HEADS, WIDTH, backend="portable", rngs=nnx.Rngs(0), **STATIC)
        for _ in range(2)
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


@pytest.fixture
def calls(monkeypatch):
    """The spec of each call that is traced."""
    specs = []

    def spy(spec, q, k, v, extras, return_lse):
        specs.append(spec)
        return q

    monkeypatch.setattr("jaxflash._api.attention.flash_attention", spy)
    return specs


@pytest.mark.parametrize("trace", [trace_nnx, trace_linen])
class TestOptionsOfBoth:
    def test_sowing_the_weights_raises(self, trace):
        with pytest.raises(NotImplementedError, match="sow_weights"):
            trace({}, {"sow_weights": True})

    def test_a_mask_function_reaches_the_kernels(self, trace, calls):
        trace({}, {"mask": jaxflash.masks.causal})
        assert calls[-1].mask_function is not None

    def test_deterministic_only_turns_dropout_off(self, trace, calls):
        out = trace({"dropout_rate": 0.1}, {"deterministic": True})
        assert (out.shape, out.dtype) == ((ROWS, WIDTH), jnp.float32)
        assert (calls[-1].dropout_rate, calls[-1].deterministic) == (0, False)

    @pytest.mark.parametrize(
        ("precision", "default", "tf32"),
        [
            (None, None, False),
            (None, "tensorfloat32", True),
            ("highest", "bfloat16", False),
            (jax.lax.Precision.DEFAULT, None, True),
            (jax.lax.DotAlgorithmPreset.BF16_BF16_F32, None, True),
            (None, "BF16_BF16_F32_X6", False),
        ],
    )
    def test_precision(self, trace, calls, precision, default, tf32):
        with jax.default_matmul_precision(default):
            trace({"precision": precision}, {})
        assert calls[-1].tf32 == tf32


def test_deterministic_gradients_reach_the_kernels(calls):
    trace_nnx({"deterministic_gradients": True, "dropout_rate": 0.1}, {"deterministic": False})
    assert (calls[-1].dropout_rate, calls[-1].deterministic) == (0.1, True)


def test_other_unsupported_options_raise():
    einsums = dict.fromkeys(
        ("qk_attn_weights_einsum_cls", "attn_weights_value_einsum_cls"), lambda: jnp.einsum
    )
    with pytest.raises(NotImplementedError, match="qk_attn_weights_einsum"):
        trace_linen(einsums, {})
    with pytest.raises(TypeError, match="input_positions are for RoPE"):
        trace_nnx({}, {"input_positions": np.arange(ROWS)})
    with pytest.raises(TypeError, match="attention_fn"):
        trace_nnx({"attention_fn": nnx.dot_product_attention}, {})
    with pytest.raises(ValueError, match="backend must be"):
        trace_nnx({"backend": "cudnn"}, {})
    q = normal(ROWS, HEADS, 8)
    with pytest.raises(ValueError, match="needs a dropout_rng"):
        jaxflash.flax.dot_product_attention(q, q, q, dropout_rate=0.1)
    with pytest.raises(ValueError, match="need a q_offset"):
        jaxflash.flax.dot_product_attention(q[:5], q, q, window=(3, 3))
    with pytest.raises(ValueError, match="precision must be"):
        jaxflash.flax.dot_product_attention(q, q, q, precision="F64_F64_F64")
    with pytest.raises(TypeError, match="scale is fixed in the module"):
        trace_nnx({"scale": np.ones(())}, {})


def decode_by(kind, tokens, **options):
    """The whole causal forward of a module, and the same rows decoded one by one."""
    attention_fn = functools.partial(jaxflash.flax.dot_product_attention, **options)
    steps = np.split(tokens, tokens.shape[-2], -2)
    if kind == "linen":
        module = linen.MultiHeadDotProductAttention(
            HEADS, attention_fn=functools.partial(attention_fn, is_causal=True)
        )
        decoder = module.clone(decode=True)
        variables = jax.jit(decoder.init)(jax.random.key(0), normal(*tokens.shape[:-2], ROWS, WIDTH))
        step, rows = jax.jit(functools.partial(decoder.apply, mutable="cache")), []
        for token in steps:
            row, cache = step(variables, token)
            variables, rows = variables | cache, [*rows, row]
        return jax.jit(module.apply)(variables, tokens), np.concatenate(rows, -2)
    if kind == "nnx":
        module = nnx.MultiHeadAttention(HEADS, WIDTH, attention_fn=attention_fn, **fixed())
    else:
        module = jaxflash.flax.MultiHeadAttention(HEADS, WIDTH, **options | fixed())
    module.init_cache((*tokens.shape[:-2], ROWS, WIDTH))
    run = nnx.jit(lambda module, x, decode: module(x, decode=decode, is_causal=True), static_argnums=2)
    return run(module, tokens, False), np.concatenate([run(module, token, True) for token in steps], -2)


@pytest.mark.parametrize(
    ("batch", "options"),
    [((2,), {}), ((), {"window": (2, 0), "alibi_slopes": SLOPES})],
    ids=["plain", "window and alibi"],
)
@pytest.mark.parametrize("kind", ["linen", "nnx", "jaxflash"])
def test_hard_case_43_causal_decoding_gives_the_rows_of_the_whole_sequence(kind, batch, options):
    whole, rows = decode_by(kind, normal(*batch, 5, WIDTH), **options)
    np.testing.assert_allclose(rows, whole, atol=1e-4)


def test_hard_case_43_the_module_keeps_its_place_when_a_mask_hides_the_newest_keys():
    tokens, shown = normal(2, 6, WIDTH), (np.arange(ROWS) % 4 < np.array([[2], [1]]))[:, None, None]
    module = jaxflash.flax.MultiHeadAttention(HEADS, WIDTH, window=(2, 0), **fixed())
    whole = nnx.jit(lambda module: module(tokens, decode=False, mask=shown[..., :6]))(module)
    module.init_cache((2, ROWS, WIDTH))
    step = nnx.jit(lambda module, token: module(token, decode=True, mask=shown))
    rows = np.concatenate([step(module, tokens[:, [i]]) for i in range(6)], axis=1)
    np.testing.assert_allclose(rows, whole, atol=1e-4)


def test_hard_case_43_one_causal_query_without_a_mask_needs_its_place():
    q, k = normal(1, HEADS, 8), normal(ROWS, HEADS, 8)
    with pytest.raises(ValueError, match=r"is_causal.* need a q_offset"):
        jaxflash.flax.dot_product_attention(q, k, k, is_causal=True)
    first = jaxflash.flax.dot_product_attention(q, k, k, is_causal=True, q_offset=0)
    np.testing.assert_allclose(first, k[:1], atol=1e-6)


def with_rope(**options):
    rope = nnx.RoPE(embedding_size=WIDTH // HEADS, max_seq_len=ROWS)
    return jaxflash.flax.MultiHeadAttention(HEADS, WIDTH, rope=rope, rngs=nnx.Rngs(0), **options)


def test_rope_follows_flax_and_the_positions():
    """Only distances count, so a document that starts at 0 anywhere in a row gives what it gives alone."""
    stock_fn = functools.partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE())
    stock = nnx.MultiHeadAttention(HEADS, WIDTH, attention_fn=stock_fn, decode=False, rngs=nnx.Rngs(0))
    x, kept = normal(2, ROWS, WIDTH), np.array([np.arange(0, ROWS, 2), np.arange(ROWS // 2) + 5])
    shown = (np.arange(ROWS) == kept[..., None]).any(1)[:, None, None]
    with jax.default_matmul_precision("highest"):
        expected = np.take_along_axis(stock(x, mask=shown), kept[..., None], 1)
        actual = with_rope(decode=False)(np.take_along_axis(x, kept[..., None], 1), input_positions=kept)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_rope_while_decoding_follows_tables_from_a_checkpoint():
    x, module = normal(2, 5, WIDTH), with_rope(decode=True)
    nnx.update(module.rope, nnx.state(nnx.RoPE(7.0, WIDTH // HEADS, ROWS)))
    stock_fn = functools.partial(nnx.dot_product_attention_with_rope, rope=nnx.RoPE(7.0))
    stock = nnx.MultiHeadAttention(HEADS, WIDTH, attention_fn=stock_fn, decode=False, rngs=nnx.Rngs(0))
    module.init_cache(x.shape)
    with jax.default_matmul_precision("highest"):
        step = nnx.jit(lambda module, x: module(x))
        decoded = jnp.concatenate([step(module, x[:, i : i + 1]) for i in range(5)], axis=1)
        np.testing.assert_allclose(decoded, stock(x, is_causal=True), atol=1e-4)
    with pytest.raises(ValueError, match="Leave it out while decoding"):
        module(x[:, :1], input_positions=np.array([[4], [4]]))


def test_the_module_returns_each_rows_largest_score():
    layer = jaxflash.flax.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (2, 9, WIDTH))
    y, row_max = nnx.jit(lambda layer: layer(x, return_max=True))(layer)
    q, k = layer.query(x), layer.key(x)
    scores = jnp.einsum("bqhd,bkhd->bqhk", q, k, precision="highest") * q.shape[-1] ** -0.5
    np.testing.assert_allclose(row_max, scores.max(-1), rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(y, layer(x), rtol=1e-5, atol=1e-5)
