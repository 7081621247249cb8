"""flash-attn 2's dense and varlen functions, the four ops beneath them, and the padding helpers."""

import functools
import inspect
import math

import jax
import numpy as np
import pytest
import torch

import torch_bridge
from tests.bridge.adapters import test_fa2_oracle as oracle
from tests.bridge.adapters.test_fa2_oracle import assert_follows, int32, randn
from tests.support.accuracy import assert_within_rule
from tests.support.tensors import DEVICE, assert_same, one_worker, to_numpy
from torch_bridge import ops
from torch_bridge._adapters import flash_attn

pytestmark = one_worker

SLOPES = torch.linspace(0.05, 0.6, 12, device=DEVICE).view(3, 4)
# Tests share these, and their shapes, since each new combination is compiled.
CAUSAL = {"dropout_p": 0.25, "softmax_scale": 0.2, "causal": True, "window_size": (9, -1), "softcap": 3.0}
CAUSAL["alibi_slopes"] = SLOPES
CAUSAL_OP = {"p_dropout": 0.25, "softmax_scale": 0.2, "is_causal": True, "window_left": 9, "softcap": 3.0}
CAUSAL_OP["alibi_slopes"] = SLOPES
LOCAL = {"softmax_scale": 0.3, "window_size": (-1, 2), "softcap": 5.0, "alibi_slopes": SLOPES[1]}
CU_Q, CU_K = int32([0, 7, 7, 24]), int32([0, 4, 10, 32])  # The first three queries see no key.
OFFSETS = {"cu_seqlens_q": CU_Q, "cu_seqlens_k": CU_K}
LONGEST = {"max_seqlen_q": 17, "max_seqlen_k": 22}


def inputs(layout):
    """q, kv and a gradient for the output."""
    q_rows, kv_rows = ((3, 24), (3, 17)) if layout == "dense" else ((24,), (32,))
    return randn(*q_rows, 4, 64), randn(*kv_rows, 2, 2, 64), randn(*q_rows, 4, 64, seed=1)


def expectation(layout):
    return oracle.dense if layout == "dense" else functools.partial(oracle.packed, **OFFSETS)


def nan_buffer(like):
    """With strides that no new tensor has."""
    return torch.full((*like.shape[:-2], 2, *like.shape[-2:]), math.nan).to(like)[..., 1, :, :]


OPTIONS = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
DESCALES = "q_descale=None k_descale=None v_descale=None"  # From FlashAttention-3.
SIGNATURES = {
    "flash_attn_func": f"q k v {OPTIONS} {DESCALES}",
    "flash_attn_qkvpacked_func": f"qkv {OPTIONS}",
    "flash_attn_kvpacked_func": f"q kv {OPTIONS}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {OPTIONS} block_table=None {DESCALES}",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {OPTIONS}",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {OPTIONS}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None "
    "cache_seqlens=None cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None "
    "causal=False window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
    f"return_softmax_lse=False scheduler_metadata=None {DESCALES}",
    "get_scheduler_metadata": "batch_size max_seqlen_q max_seqlen_k num_heads_q num_heads_kv headdim "
    "cache_seqlens qkv_dtype=torch.bfloat16 headdim_v=None cu_seqlens_q=None cu_seqlens_k_new=None "
    "cache_leftpad=None page_size=None max_seqlen_k_new=0 causal=False window_size=(-1,-1) attention_chunk=0 "
    "has_softcap=False num_splits=0 pack_gqa=None sm_margin=0",
    "unpad_input": "hidden_states attention_mask unused_mask=None",
    "pad_input": "hidden_states indices batch seqlen",
}
MASKING = "is_causal window_left window_right softcap"
OP_ARGUMENTS = {
    "mha_fwd": f"q k v out alibi_slopes p_dropout softmax_scale {MASKING} return_softmax gen",
    "mha_varlen_fwd": "q k v out cu_seqlens_q cu_seqlens_k seqused_k leftpad_k block_table alibi_slopes "
    f"max_seqlen_q max_seqlen_k p_dropout softmax_scale zero_tensors {MASKING} return_softmax gen "
    "num_splits",
    "mha_bwd": f"dout q k v out lse dq dk dv alibi_slopes p_dropout softmax_scale {MASKING} deterministic "
    "gen rng_state",
    "mha_varlen_bwd": "dout q k v out lse dq dk dv cu_seqlens_q cu_seqlens_k alibi_slopes max_seqlen_q "
    f"max_seqlen_k p_dropout softmax_scale zero_tensors {MASKING} deterministic gen rng_state",
    "mha_fwd_kvcache": "q kcache vcache k v seqlens_k rotary_cos rotary_sin cache_batch_idx leftpad_k "
    f"block_table alibi_slopes out softmax_scale {MASKING} is_rotary_interleaved num_splits",
}


def test_signatures_are_those_of_flash_attn():
    for name, expected in SIGNATURES.items():
        parameters = inspect.signature(getattr(torch_bridge, name)).parameters.values()
        assert all(x.kind is x.POSITIONAL_OR_KEYWORD for x in parameters)
        assert [str(x.replace(annotation=x.empty)).replace(" ", "") for x in parameters] == expected.split()
    for name, expected in OP_ARGUMENTS.items():
        assert list(inspect.signature(getattr(ops, name)).parameters) == expected.split()


@pytest.mark.parametrize("layout", ["dense", "varlen"])
@pytest.mark.gpu_too
def test_results_probabilities_and_gradients(layout):
    q, kv, dout = inputs(layout)
    function, lengths = torch_bridge.flash_attn_kvpacked_func, {}
    if layout == "varlen":
        function, lengths = torch_bridge.flash_attn_varlen_kvpacked_func, OFFSETS | LONGEST
    slopes = SLOPES.clone().requires_grad_()
    options = CAUSAL | lengths | {"alibi_slopes": slopes, "deterministic": True}
    torch.manual_seed(0)
    out, lse, probs = function(q.requires_grad_(), kv.requires_grad_(), **options, return_attn_probs=True)
    out.backward(dout)

    results = {"out": out, "lse": lse, "probs": probs, "dq": q.grad}
    results["dk"], results["dv"] = kv.grad.unbind(-3)
    assert_follows(expectation(layout), results, q, *kv.unbind(-3), dout, probs=probs, **CAUSAL)
    assert probs.shape == (3, 4, 128, 128)
    assert lse.is_contiguous() and lse.isinf().any()
    assert slopes.grad is None
    torch.manual_seed(0)
    assert torch.equal(function(q, kv, **options), out)
    assert not torch.equal(function(q, kv, **options), out)


@pytest.mark.parametrize("layout", ["dense", "varlen"])
def test_a_packed_qkv_is_passed_on_as_views_with_every_option(layout, monkeypatch):
    module, name = (
        getattr(flash_attn, layout),
        "flash_attn_func" if layout == "dense" else "flash_attn_varlen_func",
    )
    signature = inspect.signature(getattr(module, name))
    monkeypatch.setattr(module, name, lambda *given: signature.bind(*given).arguments)
    options = CAUSAL | {"deterministic": "first flag", "return_attn_probs": "second flag"}
    qkv = randn(2, 12, 3, 4, 64).requires_grad_()
    if layout == "dense":
        passed = torch_bridge.flash_attn_qkvpacked_func(qkv, **options)
    else:
        passed = torch_bridge.flash_attn_varlen_qkvpacked_func(qkv[0], CU_Q, 17, **options)
        options |= dict.fromkeys(OFFSETS, CU_Q) | dict.fromkeys(LONGEST, 17)
    assert all(passed[name] is x for name, x in options.items())
    assert [passed[x].data_ptr() for x in "qkv"] == [x.data_ptr() for x in qkv.unbind(2)]
    assert passed["q"].grad_fn is passed["v"].grad_fn  # One node joins the gradients.


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["dense", "varlen"])
def test_a_packed_qkv(layout):
    if layout == "dense":
        qkv = randn(2, 12, 3, 4, 64).requires_grad_()
        out, lse, probs = torch_bridge.flash_attn_qkvpacked_func(qkv, **LOCAL, return_attn_probs=True)
        expected = oracle.dense
    else:
        qkv, function = randn(24, 3, 4, 64).requires_grad_(), torch_bridge.flash_attn_varlen_qkvpacked_func
        unread = torch.empty((), dtype=torch.int32, device="meta")
        out, lse, probs = function(qkv, CU_Q.long(), unread, **LOCAL, return_attn_probs=True)
        expected = functools.partial(oracle.packed, cu_seqlens_q=CU_Q, cu_seqlens_k=CU_Q)
    out.backward(dout := randn(*out.shape))
    results = {"out": out, "lse": lse} | dict(zip(("dq", "dk", "dv"), qkv.grad.unbind(-3), strict=True))
    assert_follows(expected, results, *qkv.unbind(-3), dout, **LOCAL)
    assert probs.shape == (0,)


def test_the_defaults():
    q, kv, _ = inputs("dense")
    out = torch_bridge.flash_attn_func(q, *kv.unbind(2))
    assert_follows(oracle.dense, {"out": out}, q, *kv.unbind(2))
    out, _, probs, _ = ops.mha_fwd(q, *kv.unbind(2), return_softmax=True)
    assert_follows(oracle.dense, {"out": out, "probs": probs}, q, *kv.unbind(2), probs=probs.abs())


@pytest.mark.parametrize("holder", [torch.tensor, int32, np.array])
@pytest.mark.gpu_too
def test_hard_case_34_numbers_may_come_in_tensors_and_arrays(holder):
    q, kv, _ = inputs("dense")
    k, v = kv.unbind(2)
    expected = torch_bridge.flash_attn_func(q, k, v, window_size=(5, 0), softcap=3.0)
    window, softcap, no = holder([5, 0]), holder(3), holder(0)
    for out in (
        torch_bridge.flash_attn_func(q, k, v, no, causal=no, window_size=window, softcap=softcap),
        torch_bridge.flash_attn_func(q, k, v, window_size=tuple(window), softcap=3.0, deterministic=no),
        torch_bridge.flash_attn(q, k, v, window=(5, 0), softcap=softcap, dropout_rate=no, causal=no),
        ops.mha_fwd(q, k, v, None, None, no, None, no, *window, softcap)[0],
    ):
        assert torch.equal(out, expected)
    other = torch_bridge.flash_attn(q, k, v, window=(5, 0), softcap=holder(0) + 1)
    assert not torch.equal(other, expected)
    open_sides = torch_bridge.flash_attn_func(q, k, v, window_size=holder([-1, -1]), softcap=no)
    assert torch.equal(open_sides, torch_bridge.flash_attn_func(q, k, v))


def test_a_dropout_rate_in_a_tensor_reaches_the_weights_and_the_backward():
    q, kv, dout = inputs("dense")
    results = []
    for rate in (0.25, torch.tensor([0.25])):
        torch.manual_seed(0)
        options = CAUSAL_OP | {"p_dropout": rate}
        out, lse, probs, state = ops.mha_fwd(q, *kv.unbind(2), **options, return_softmax=True)
        softmax_d = ops.mha_bwd(dout, q, *kv.unbind(2), out, lse, **options, rng_state=state)[3]
        results.append((out, probs, softmax_d))
    assert all(map(torch.equal, *results))


def test_numpy_scalars_under_torch_compile():
    q, kv, _ = inputs("dense")
    attend, softcap = functools.partial(torch_bridge.flash_attn_func, q, *kv.unbind(2)), np.sqrt(9.0)
    expected = attend(window_size=(5, 0), softcap=3.0)
    whole = torch.compile(
        lambda: attend(window_size=(5, 0), softcap=softcap), backend="eager", fullgraph=True
    )
    broken = torch.compile(lambda size: attend(window_size=size, softcap=3.0), backend="eager")
    assert torch.equal(whole(), expected) and torch.equal(broken((np.int64(5), 0)), expected)


@pytest.mark.parametrize("layout", ["dense", "varlen"])
def test_the_ops_fill_their_buffers_and_share_a_dropout_key(layout):
    q, kv, dout = inputs(layout)
    k, v = kv.requires_grad_().unbind(-3)
    forward, backward, options = ops.mha_fwd, ops.mha_bwd, CAUSAL_OP
    if layout == "varlen":
        forward, backward, options = ops.mha_varlen_fwd, ops.mha_varlen_bwd, CAUSAL_OP | OFFSETS | LONGEST
    buffers = {"out": nan_buffer(q), "dq": nan_buffer(q), "dk": nan_buffer(k), "dv": nan_buffer(v)}
    gen = torch.Generator(DEVICE).manual_seed(5)
    out, lse, probs, rng_state = forward(q, k, v, buffers["out"], **options, return_softmax=True, gen=gen)
    backward = functools.partial(backward, dout, q, k, v, out, lse, **options, deterministic=True)
    dq, dk, dv, softmax_d = backward(*[buffers[x] for x in ("dq", "dk", "dv")], rng_state=rng_state)

    results = {"out": out, "lse": lse, "probs": probs, "dq": dq, "dk": dk, "dv": dv}
    assert_follows(expectation(layout), results, q, k, v, dout, probs=probs, **CAUSAL)
    assert all(results[name] is buffer for name, buffer in buffers.items())
    assert not any(x.requires_grad for x in results.values())
    assert lse.is_contiguous() and (rng_state.dtype, rng_state.shape) == (torch.int64, (2,))
    redrawn = backward(None, None, None, gen=gen.manual_seed(5))
    assert all(map(torch.equal, redrawn, (dq, dk, dv, softmax_d)))

    def laid_out(dtype):
        sums = 0.75 * (dout.to(dtype) * out.to(dtype)).sum(-1).mT
        if layout == "dense":
            return to_numpy(torch.nn.functional.pad(sums, (0, 128 - 24)))
        return to_numpy(
            torch.cat([torch.nn.functional.pad(x, (0, 128)) for x in sums.split([7, 0, 17], 1)], 1)
        )

    assert_within_rule(
        to_numpy(softmax_d), laid_out(torch.float64), laid_out(torch.float32), name="softmax_d"
    )


def test_tokens_of_no_sequence_are_zeroed():
    q, kv, dout = inputs("varlen")
    k, v = kv.unbind(-3)
    q[20:], k[30:], v[30:], dout[20:] = math.nan, math.nan, math.nan, math.nan
    offsets, options = (int32([0, 7, 7, 20]), int32([0, 4, 10, 30])), CAUSAL_OP | {"zero_tensors": True}
    out, lse, _, rng_state = ops.mha_varlen_fwd(q, k, v, nan_buffer(q), *offsets, **options)
    dq, dk, dv, softmax_d = ops.mha_varlen_bwd(
        dout,
        q,
        k,
        v,
        out,
        lse,
        *map(nan_buffer, (q, k, v)),
        *offsets,
        **options,
        deterministic=True,
        rng_state=rng_state,
    )
    assert not any(x.any() for x in (out[20:], dq[20:], dk[30:], dv[30:], softmax_d[:, 20 + 2 * 128 :]))
    assert (lse[:, 20:] == -math.inf).all()
    assert all(x.isfinite().all() for x in (out, dq, dk, dv, softmax_d))


STARTS, STOPS = [1, 0, 5], [3, 6, 19]
TABLE = int32([[6, -1, 99], [2, 7, 7], [5, 0, 3]])


def test_seqused_k_and_leftpad_k():
    q, kv, _ = inputs("varlen")
    spans = {"seqused_k": int32(STOPS), "leftpad_k": int32(STARTS)}
    out, lse, probs, _ = ops.mha_varlen_fwd(
        q, *kv.unbind(1), None, CU_Q, CU_K, **spans, max_seqlen_k=200, **CAUSAL_OP, return_softmax=True
    )

    def expected(q, k, v, **options):
        k, v = ([x[a:b] for x, a, b in zip(oracle.cut(y, CU_K), STARTS, STOPS, strict=True)] for y in (k, v))
        return oracle.batch(oracle.cut(q, CU_Q), k, v, **options)

    assert_follows(
        expected, {"out": out, "lse": lse, "probs": probs}, q, *kv.unbind(1), probs=probs, **CAUSAL
    )
    assert probs.shape == (3, 4, 128, 256)


def paged(q, k, v, starts, stops, **options):
    table = TABLE.cpu().long().clamp(0, len(k) - 1)
    k, v = (
        [x[ids].flatten(0, 1)[a:b] for ids, a, b in zip(table, starts, stops, strict=True)] for x in (k, v)
    )
    return oracle.batch(oracle.cut(q, CU_Q), k, v, **options)


def blocks():
    """q, and keys and values with NaN in a block and in some slots that no sequence uses."""
    k, v = randn(8, 8, 2, 64), randn(8, 8, 2, 64, seed=1)
    k[1], v[1], k[6, 4:], v[6, 4:] = math.nan, math.nan, math.nan, math.nan
    return inputs("varlen")[0], k, v


@pytest.mark.parametrize("dropout_p", [0.0, pytest.param(0.25, marks=pytest.mark.slow)])
def test_varlen_with_a_block_table(dropout_p):
    options = CAUSAL | {"dropout_p": dropout_p}
    out, lse, probs = torch_bridge.flash_attn_varlen_func(
        *blocks(), CU_Q, CU_K, 17, 22, **options, return_attn_probs=True, block_table=TABLE
    )
    probs = {"probs": probs} if dropout_p else {}
    expected = functools.partial(paged, starts=[0, 0, 0], stops=[4, 6, 22], **probs, **options)
    assert_follows(expected, {"out": out, "lse": lse} | probs, *blocks())


@pytest.mark.parametrize("dropout_p", [pytest.param(0.0, marks=pytest.mark.slow), 0.25])
def test_the_varlen_op_with_a_block_table(dropout_p):
    buffer, spans = nan_buffer(blocks()[0]), (int32(STOPS), int32(STARTS))
    options = CAUSAL_OP | {"p_dropout": dropout_p, "return_softmax": dropout_p > 0}
    out, lse, probs, _ = ops.mha_varlen_fwd(*blocks(), buffer, CU_Q, CU_K * 0, *spans, TABLE, **options)
    probs = {"probs": probs} if dropout_p else {}
    expected = functools.partial(
        paged, starts=STARTS, stops=STOPS, **probs, **CAUSAL | {"dropout_p": dropout_p}
    )
    assert_follows(expected, {"out": out, "lse": lse} | probs, *blocks())
    assert out is buffer


@pytest.mark.gpu_too
def test_hard_case_34_the_varlen_op_takes_num_splits():
    rest = None, 17, 22, 0.0, None, False, False, -1, -1, 0.0, False, None
    out, *_ = ops.mha_varlen_fwd(*blocks(), None, CU_Q, CU_K, None, None, TABLE, *rest, 2)
    assert_follows(functools.partial(paged, starts=[0, 0, 0], stops=[4, 6, 22]), {"out": out}, *blocks())
    q, kv, _ = inputs("varlen")
    out, *_ = ops.mha_varlen_fwd(q, *kv.unbind(1), None, CU_Q, CU_K, None, None, None, *rest, 0)
    assert_follows(expectation("varlen"), {"out": out}, q, *kv.unbind(1))


def test_padding_there_and_back():
    x = randn(3, 4, 2, 5).requires_grad_()
    mask = int32([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]])
    tokens, indices, cu_seqlens, longest, seqused = torch_bridge.unpad_input(x, mask)
    assert torch.equal(tokens, x[mask.bool()])
    assert indices.tolist() == [0, 1, 9, 10, 11] and indices.dtype == torch.int64
    assert cu_seqlens.tolist() == [0, 2, 2, 5] and cu_seqlens.dtype == seqused.dtype == torch.int32
    assert seqused.tolist() == [2, 0, 3] and type(longest) is int and longest == 3

    padded, dout = torch_bridge.pad_input(tokens, indices, 3, 4), randn(3, 4, 2, 5, seed=1)
    padded.backward(dout)
    assert torch.equal(padded, x * mask[..., None, None]) and torch.equal(
        x.grad, dout * mask[..., None, None]
    )

    unused = int32([[0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]]).bool()
    tokens, _, cu_seqlens, longest, seqused = torch_bridge.unpad_input(x, mask.bool(), unused)
    assert (len(tokens), cu_seqlens.tolist(), longest, seqused.tolist()) == (8, [0, 4, 5, 8], 4, [2, 0, 3])
    assert torch_bridge.unpad_input(x[:0], mask[:0])[3] == 0


def test_errors_use_the_callers_names():
    (q, kv, _), (tokens, packed_kv, _) = inputs("dense"), inputs("varlen")
    k, v = kv.unbind(2)
    lse, cache = torch.zeros(3, 4, 24, device=DEVICE), randn(8, 8, 2, 64)
    dense = functools.partial(torch_bridge.flash_attn_func, q, k, v)
    varlen = functools.partial(torch_bridge.flash_attn_varlen_func, tokens, max_seqlen_q=1, max_seqlen_k=1)
    varlen_op = functools.partial(ops.mha_varlen_fwd, tokens, *packed_kv.unbind(1), None, CU_Q, CU_K)
    backward = functools.partial(ops.mha_bwd, q, q, k, v, q)
    cases = {
        r"q must be \[batch, seq, heads, dim\]": lambda: torch_bridge.flash_attn_func(q[0], k[0], v[0]),
        r"qkv must be \[batch, seq, 3, heads, dim\]": lambda: torch_bridge.flash_attn_qkvpacked_func(kv),
        "kv's k has dtype int32": lambda: torch_bridge.flash_attn_kvpacked_func(q, kv.int()),
        "dropout_p must lie from 0 to 1": lambda: dense(dropout_p=1.5),
        "softmax_scale must be finite": lambda: dense(softmax_scale=math.inf),
        "window_size must be two ints": lambda: dense(window_size=8),
        "alibi_slopes has shape": lambda: dense(alibi_slopes=SLOPES[:, :3]),
        "cu_seqlens must hold integers": lambda: torch_bridge.flash_attn_varlen_qkvpacked_func(
            randn(24, 3, 4, 64), CU_Q.float(), 17
        ),
        "cu_seqlens_k must be a torch.Tensor": lambda: varlen(*packed_kv.unbind(1), CU_Q, None),
        "but block_table has 2": lambda: varlen(cache, cache, CU_Q, CU_K, block_table=TABLE[:2]),
        "block_table must hold int": lambda: varlen(cache, cache, CU_Q, CU_K, block_table=TABLE.float()),
        "p_dropout must lie from 0 to 1": lambda: ops.mha_fwd(q, k, v, p_dropout=2.0),
        "gen must be a torch.Generator": lambda: ops.mha_fwd(q, k, v, p_dropout=0.5, gen=1),
        "window_left, window_right": lambda: ops.mha_fwd(q, k, v, window_left=None),
        "out must have dtype torch.bfloat16": lambda: ops.mha_fwd(q, k, v, q.float()),
        "out is expanded": lambda: ops.mha_fwd(q, k, v, q[:1].expand_as(q)),
        "seqused_k has shape": lambda: varlen_op(seqused_k=CU_K),
        "leftpad_k has shape": lambda: varlen_op(leftpad_k=CU_K),
        r"lse must be \(3, 4, 24\)": lambda: backward(lse.mT),
        r"dk must be \(3, 17, 2, 64\)": lambda: backward(lse, dk=q),
        "rng_state must be": lambda: backward(lse, p_dropout=0.5, rng_state=lse),
        "attention_mask has shape": lambda: torch_bridge.unpad_input(q, TABLE),
        "indices places 4 tokens": lambda: torch_bridge.pad_input(tokens, CU_Q, 3, 24),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.mark.slow
def test_compiled_whole_with_dynamic_shapes():
    def model(qkv, offsets, longest):
        out = torch_bridge.flash_attn_qkvpacked_func(qkv, **LOCAL)
        return out, torch_bridge.flash_attn_varlen_qkvpacked_func(
            qkv.flatten(0, 1), offsets, longest, **LOCAL
        )

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (12, 40):
        qkv, results = randn(2, rows, 3, 4, 64).requires_grad_(), []
        for function in (model, compiled):
            out, packed = function(qkv, int32([0, 5, 9, 2 * rows]), rows)
            (gradient,) = torch.autograd.grad(packed, qkv, randn(*packed.shape))
            results.append({"out": out, "packed": packed, "dqkv": gradient})
        assert_same(*results)


@pytest.mark.gpu
def test_lengths_on_the_device_are_never_waited_for():
    """Hard case 20."""
    q, kv, dout = inputs("varlen")
    q.requires_grad_()

    def step(cu_q, cu_k):
        longest = cu_q.diff().max(), cu_k.diff().max()
        out = torch_bridge.flash_attn_varlen_kvpacked_func(q, kv, cu_q, cu_k, *longest, **LOCAL)
        return {"out": out, "dq": torch.autograd.grad(out, q, dout)[0]}

    step(CU_Q.long(), CU_K.long())
    for cut in (1, 9, 20):
        cu_q, cu_k = int32([0, cut, 22, 24]).long(), int32([0, cut + 3, 30, 32]).long()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with jax.no_tracing():
                results = step(cu_q, cu_k)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_follows(
            oracle.packed, results, q, *kv.unbind(1), dout, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, **LOCAL
        )
