"""Arguments in the forms that users bring, and the errors for those that cannot work."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash._transforms.jit import flash_attention
from tests.support.accuracy import assert_accurate
from tests.support.problems import dense, dropout, normal, packed, slopes

pytestmark = pytest.mark.newest
Q, K, V = dense(6, 10, batch=(2,), heads=(4, 2), dims=(8, 8)).arrays[:3]
PACKED = packed([0, 10], heads=(4, 2), dims=(8, 8)).arrays[:3]
DROPOUT = dropout(0.25)


def zeros(*shape, dtype=jnp.bfloat16):
    return np.zeros(shape, dtype)


def test_import_loads_neither_torch_nor_flax():
    code = "import sys, jaxflash; assert not {'torch', 'flax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_lengths_in_any_form():
    def attend(lengths):
        return jaxflash.attention(Q, K, V, kv_lengths=lengths, backend="portable")

    expected = attend(np.array([7, 7], np.int32))
    assert_accurate({"out": expected}, Q, K, V, kv_lengths=7)
    seven = jnp.int32(7)
    for lengths in (
        [7, 7],
        (7, 7),
        np.array([7, 7]),
        np.uint8([7, 7]),
        7,
        [seven, 7],
        seven.astype(jnp.uint32),
    ):
        np.testing.assert_array_equal(attend(lengths), expected)


def test_tensors_in_any_form():
    q, k, v = (x.astype(np.float32) for x in (Q, K, V))
    expected = jaxflash.attention(*map(jnp.asarray, (q, k, v)), backend="portable")
    actual = jaxflash.attention(q.tolist(), k.astype(np.float64), np.asfortranarray(v), backend="portable")
    np.testing.assert_array_equal(actual, expected)


def test_options_in_any_form():
    def attend(real, integer, number):
        return jaxflash.attention(
            Q,
            K,
            V,
            bias=real(normal(6, 10)),
            alibi_slopes=real(slopes(4)),
            sinks=real(normal(4)),
            segment_ids=(integer(np.arange(6) // 3), integer(np.arange(10) // 5)),
            batch_ids=integer([3, 8]),
            softcap=number(2),
            dropout_rate=number(0.25),
            dropout_key=DROPOUT["dropout_key"],
            backend="portable",
        )

    expected = attend(jnp.asarray, jnp.asarray, float)
    np.testing.assert_array_equal(attend(np.float64, np.int64, np.float32), expected)
    np.testing.assert_array_equal(
        attend(np.ndarray.tolist, lambda x: list(map(int, x)), jnp.asarray), expected
    )


def test_new_lengths_and_offsets_compile_nothing(backend):
    def call(n):
        jaxflash.attention(Q, K, V, causal=True, q_offset=n, kv_lengths=[n, 10], backend=backend)
        jaxflash.varlen_attention(*PACKED, np.array([0, n, 10]), backend=backend)

    call(3)
    compiled = flash_attention._cache_size()
    call(4)
    assert flash_attention._cache_size() == compiled


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": zeros(6, 8)}, ValueError, r"q must be \[\*batch, seq, heads, dim\].*\(6, 8\)"),
        ({"q": None}, TypeError, "q must be an array.*NoneType"),
        ({"q": zeros(3, 6, 4, 8)}, ValueError, "same batch axes"),
        ({"q": zeros(2, 6, 4, 16)}, ValueError, "same head dim"),
        ({"v": zeros(2, 9, 2, 8)}, ValueError, "k and v may differ only"),
        ({"v": zeros(2, 10, 2, 520)}, ValueError, "v has head dim 520.*512"),
        ({"q": zeros(2, 6, 4, 576)}, ValueError, "q has head dim 576.*512.*v=None"),
        ({"q": zeros(2, 6, 4, 584), "v": None, "v_dim": 8}, ValueError, "q has head dim 584.*576"),
        ({"v": None}, TypeError, "v must be an array, or v_dim must say"),
        ({"v": None, "v_dim": 9}, ValueError, "v_dim is 9, but the keys have only 8"),
        ({"v": None, "v_dim": 0}, ValueError, "v_dim must lie from 1 to 512"),
        ({"v": None, "v_dim": 4.0}, TypeError, "v_dim must be an int"),
        ({"v_dim": 4}, ValueError, "v_dim is 4, but v has shape.*v=None"),
        ({"q": np.broadcast_to(Q[:, :1], (2, 2**30, 4, 8))}, ValueError, "q has 1073741824 tokens"),
        ({"k": K.astype(np.float16)}, TypeError, "one dtype.*float16"),
        ({"q": zeros(2, 6, 4, 8, dtype=np.int32)}, TypeError, "q has dtype int32.*bfloat16"),
        ({"q_lengths": [6, 7]}, ValueError, "q_lengths holds 7.*0 to 6"),
        ({"kv_lengths": [-1, 3]}, ValueError, "kv_lengths holds -1"),
        ({"kv_lengths": np.array([2**32 + 1, 3])}, ValueError, "kv_lengths holds 4294967297"),
        ({"kv_lengths": [1, 2, 3]}, ValueError, r"kv_lengths has shape \(3,\).*\(2,\)"),
        ({"kv_lengths": [1.0, 2.0]}, TypeError, "kv_lengths must hold integers"),
        ({"kv_lengths": [[1], [2, 3]]}, TypeError, "kv_lengths must be an array"),
        ({"kv_starts": [5, 0], "kv_lengths": [4, 4]}, ValueError, "kv_starts holds 5.*0 to 4"),
        ({"q_offset": 2**40}, ValueError, "q_offset holds"),
        ({"kv_lengths": [4, 4], "causal": True}, ValueError, "need a q_offset"),
        ({"kv_lengths": [4, 4], "window": (None, 2)}, ValueError, "need a q_offset"),
        ({"window": (-1, 0)}, ValueError, r"window\[0\] is -1.*None"),
        ({"window": 8}, TypeError, "window must be a pair"),
        ({"window": (1.5, 0)}, TypeError, r"window\[0\] must hold integers"),
        ({"window": (0, [1, 2])}, ValueError, r"window\[1\] must be a scalar"),
        ({"scale": np.ones(4)}, ValueError, "scale must be a scalar"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": 1e39}, ValueError, "scale must be finite in float32"),
        ({"scale": 1j}, TypeError, "scale must be a real number"),
        ({"causal": "yes"}, TypeError, "causal must be True or False"),
        ({"mask": np.zeros((6, 10), np.float32)}, TypeError, "mask must be boolean"),
        ({"mask": np.ones((2, 6, 10), bool)}, ValueError, r"mask has shape.*\(2, 4, 6, 10\)"),
        ({"mask": "causal"}, TypeError, "mask must be an array"),
        ({"kv_lengths": [4, 4], "alibi_slopes": np.ones(4)}, ValueError, "need a q_offset"),
        ({"alibi_slopes": np.ones((3, 4))}, ValueError, r"alibi_slopes has shape \(3, 4\).*\(2, 4\)"),
        ({"bias": np.ones((6, 10), bool)}, TypeError, "bias .* Pass it as mask"),
        ({"bias": np.ones((6, 10), complex)}, TypeError, "bias must hold real numbers"),
        ({"bias": np.ones((2, 6, 10))}, ValueError, r"bias has shape.*\(2, 4, 6, 10\)"),
        ({"segment_ids": np.zeros((2, 6), int)}, ValueError, r"must be a tuple \(query ids, key ids\)"),
        ({"segment_ids": (np.zeros(6), [0] * 10)}, TypeError, r"segment_ids\[0\] must hold integers"),
        ({"segment_ids": ([0] * 6, None)}, TypeError, r"segment_ids\[1\] must be an array"),
        ({"segment_ids": ([0] * 6, [0])}, ValueError, r"segment_ids\[1\] .* each of the 10 keys"),
        ({"segment_ids": ([[0] * 6] * 3, [0] * 10)}, ValueError, r"segment_ids\[0\] has shape \(3, 6\)"),
        ({"segment_ids": ([2**31] * 6, [0] * 10)}, ValueError, "segment_ids holds 2147483648"),
        ({"out_dtype": np.float16}, TypeError, "out_dtype must be float32 or"),
        ({"backend": "triton"}, ValueError, "backend must be None or one of .*'ampere'"),
    ],
)
def test_bad_dense_argument(change, error, message):
    with pytest.raises(error, match=message):
        jaxflash.attention(**{"q": Q, "k": K, "v": V} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": Q}, ValueError, r"q must be \[tokens, heads, dim\]"),
        ({"q": zeros(9, 4, 8)}, ValueError, "cu_seqlens_k is needed"),
        ({"cu_seqlens_q": [0, 4, 11]}, ValueError, "cu_seqlens_q holds 11.*0 to 10"),
        ({"cu_seqlens_q": [6, 4]}, ValueError, "cu_seqlens_q falls from 6 to 4"),
        ({"cu_seqlens_k": np.uint32([0, 9, 8])}, ValueError, "cu_seqlens_k falls from 9 to 8"),
        ({"cu_seqlens_q": []}, ValueError, r"cu_seqlens_q must be \[sequences \+ 1\]"),
        ({"cu_seqlens_q": [0.0, 10.0]}, TypeError, "cu_seqlens_q must hold integers"),
        ({"cu_seqlens_k": [0, 10]}, ValueError, "same number of sequences"),
        ({"kv_lengths": [5, 5]}, ValueError, "kv_lengths holds 5.*0 to 4"),
        ({"alibi_slopes": np.ones((3, 4))}, ValueError, r"alibi_slopes .* \[sequences, heads\] = \(2, 4\)"),
        ({"kv_starts": [0, 0, 0]}, ValueError, r"kv_starts has shape \(3,\)"),
    ],
)
def test_bad_packed_argument(change, error, message):
    with pytest.raises(error, match=message):
        jaxflash.varlen_attention(**dict(zip("qkv", PACKED, strict=True), cu_seqlens_q=[0, 4, 10]) | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *(
            ({"softcap": x}, ValueError, "softcap must lie.*None")
            for x in (0, -1, 1e-9, 1e39, np.inf, np.nan)
        ),
        *(
            ({"softcap": x}, TypeError, "softcap must be a real number")
            for x in ("30", np.str_("30"), True, np.True_, np.complex64(1), np.ones(4))
        ),
        ({"alibi_slopes": np.ones(2)}, ValueError, r"alibi_slopes has shape \(2,\).*heads\] = \(2, 4\)"),
        ({"alibi_slopes": True}, TypeError, "alibi_slopes must hold real numbers"),
        ({"sinks": np.ones((2, 4))}, ValueError, r"sinks has shape \(2, 4\).*\[heads\] = \(4,\)"),
        ({"sinks": "learned"}, TypeError, "sinks must be an array"),
        *(({"dropout_rate": x}, ValueError, "dropout_rate must lie from 0 to 1") for x in (-0.1, 10, np.nan)),
        ({"dropout_rate": None}, TypeError, "dropout_rate must be a real number"),
        ({"dropout_rate": 0.1}, ValueError, r"needs a dropout_key.*jax.random.key\(0\)"),
        *(
            (DROPOUT | {"dropout_key": x}, TypeError, "dropout_key must be one key")
            for x in (0, np.zeros(2), np.zeros((3, 2), np.uint32))
        ),
        (DROPOUT | {"batch_ids": [0, 1, 2]}, ValueError, r"batch_ids has shape \(3,\)"),
        (DROPOUT | {"batch_ids": [0, 2**32]}, ValueError, "batch_ids holds 4294967296"),
        (DROPOUT | {"head_ids": np.ones(4)}, TypeError, "head_ids must hold integers"),
        ({"deterministic": "yes"}, TypeError, "deterministic must be True or False"),
        *(
            ({"precision": x}, ValueError, "precision must be None, a level")
            for x in ("exact", ("high", "exact"), jax.lax.DotAlgorithmPreset.F64_F64_F64, np.float32)
        ),
    ],
)
def test_bad_option_of_both(change, error, message):
    with pytest.raises(error, match=message):
        jaxflash.attention(Q, K, V, **change)
    with pytest.raises(error, match=message):
        jaxflash.varlen_attention(*PACKED, [0, 4, 10], **change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *(({"shape": x}, ValueError, r"shape must be \[\*batch") for x in (5, (6, 10), (4, -1, 10))),
        ({"shape": (4, 6.5, 10)}, TypeError, "shape must hold integers"),
        ({"dropout_key": None}, ValueError, "needs a dropout_key"),
        ({"dropout_rate": 2}, ValueError, "dropout_rate must lie"),
        ({"head_ids": [0, 1]}, ValueError, r"head_ids has shape \(2,\)"),
        ({"batch_ids": [0, 2**32]}, ValueError, "batch_ids holds 4294967296"),
    ],
)
def test_bad_argument_of_dropout_mask(change, error, message):
    with pytest.raises(error, match=message):
        jaxflash.dropout_mask(**DROPOUT | {"shape": (2, 4, 6, 10)} | change)


def test_several_keys_are_an_error():
    with pytest.raises(TypeError, match=r"dropout_key must be one key.*shape \(2,\)"):
        jaxflash.attention(Q, K, V, dropout_rate=0.1, dropout_key=jax.random.split(jax.random.key(0)))


@pytest.mark.parametrize(
    "option", [{"causal": True}, {"deterministic": True}, {"softcap": 5.0}, {"dropout_rate": 0.1}], ids=str
)
def test_a_traced_static_option_is_an_error(option):
    with pytest.raises(TypeError, match=f"{next(iter(option))} .* static argument"):
        jax.jit(jaxflash.attention)(Q, K, V, **option)


def test_float64_is_an_error_under_x64():
    with jax.enable_x64(True), pytest.raises(TypeError, match=r"float64.*float32"):
        jaxflash.attention(*(x.astype(np.float64) for x in (Q, K, V)))


def test_host_values_are_checked_under_jit():
    with pytest.raises(ValueError, match="kv_lengths holds 11"):
        jax.jit(lambda q: jaxflash.attention(q, K, V, kv_lengths=[11, 0]))(Q)


@pytest.mark.gpu
def test_device_values_stay_on_the_device():
    """On a CPU the guard is silent."""
    lengths = jnp.array([11, 0])
    with jax.transfer_guard_device_to_host("disallow_explicit"):
        jaxflash.attention(Q, K, V, kv_lengths=lengths, backend="portable")


def test_debug_checks_raise_for_device_values():
    with jaxflash.debug_checks():
        with pytest.raises(ValueError, match="kv_lengths holds 11"):
            jaxflash.attention(Q, K, V, kv_lengths=jnp.array([11, 0]))
        with pytest.raises(ValueError, match=r"window\[1\] is -2"):
            jaxflash.attention(Q, K, V, window=jnp.array([3, -2]))


def test_debug_checks_raise_under_jit():
    attend = jax.jit(lambda offsets: jaxflash.varlen_attention(*PACKED, offsets, backend="portable"))
    good, bad = np.array([0, 4, 10]), np.array([0, 10, 4])
    attend(bad).block_until_ready()
    with jaxflash.debug_checks():
        with pytest.raises(jax.errors.JaxRuntimeError, match="cu_seqlens_q falls from 10 to 4"):
            attend(bad).block_until_ready()
        attend(good).block_until_ready()


def test_a_list_of_two_arrays_of_segment_ids_is_ambiguous():
    q = np.zeros((2, 4, 1, 8), np.float32)
    with pytest.raises(TypeError, match="tuple"):
        jaxflash.attention(q, q, q, segment_ids=[np.zeros(4, int)] * 2)
