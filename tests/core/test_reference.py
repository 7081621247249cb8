"""The oracle against other implementations, and the accuracy rule against wrong results."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from tests.support.accuracy import assert_accurate, differentiate, on_cpu
from tests.support.problems import dense, documents, dropout, normal, packed, poisoned, slopes

SMALL = {"heads": (4, 2), "dims": (16, 16), "dtype": np.float32}


@pytest.fixture(autouse=True)
def _on_cpu():
    with on_cpu(), jax.default_matmul_precision("highest"):
        yield


def evaluate(function, problem):
    return jax.device_get(
        jax.jit(functools.partial(differentiate, function, **problem.options))(*problem.arrays)
    )


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"scale": 0.4}, {"scale": 0.4}),
        ({"causal": True, "q_offset": 0}, {"is_causal": True}),
        ({"window": (3, 2), "q_offset": 0}, {"local_window_size": (3, 2)}),
        ({"kv_lengths": np.int32([5, 17])}, {"key_value_seq_lengths": np.int32([5, 17])}),
    ],
    ids=["scale", "causal", "window", "lengths"],
)
def test_agrees_with_jax_nn(ours, theirs):
    def stock(q, k, v, return_lse):
        return jax.nn.dot_product_attention(q, k, v, return_residual=return_lse, **theirs)

    problem = dense(12, 17, batch=(2,), **SMALL)
    assert_accurate(evaluate(stock, problem), *problem.arrays, **ours)


@pytest.mark.parametrize("variant", ["bottom-right", "mask"])
def test_agrees_with_pytorch(variant):
    torch = pytest.importorskip("torch")
    problem = dense(12, 17, batch=(2,), **SMALL | {"dims": (16, 24)})
    if variant == "mask":
        mask = np.random.default_rng(0).random((2, 4, 12, 17)) < 0.5
        options = {"mask": mask}
    else:
        mask, options = np.tri(12, 17, 5, bool), {"causal": True}

    q, k, v, d_out = (torch.tensor(x).double().transpose(1, 2).requires_grad_() for x in problem.arrays[:4])
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, torch.tensor(mask), enable_gqa=True)
    results = zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, (q, k, v), d_out)), strict=True)
    assert_accurate(
        {name: x.detach().transpose(1, 2).numpy() for name, x in results}, *problem.arrays, **options
    )


def test_every_option_agrees_with_its_definition_in_pytorch():
    """All at once, which also checks their order. Row by row, sharing no step with the reference."""
    torch = pytest.importorskip("torch")
    queries, keys, cap, rate = 6, 9, 1.5, 0.25
    learned = {"bias": normal(4, queries, keys), "alibi_slopes": slopes(2, 4), "sinks": normal(4)}
    q_ids = documents([(0, 2), (1, 4)], [(3, 4), (8, 1), (-1, 1)])  # No key has the id 8.
    kv_ids = documents([(0, 4), (1, 5)], [(3, 7), (-1, 2)])
    options = {"softcap": cap, "segment_ids": (q_ids, kv_ids), "learn": tuple(learned), **dropout(rate)}
    problem = dense(queries, keys, batch=(2,), lse_gradient=True, **SMALL, **options, **learned)
    kept = np.array(jaxflash.dropout_mask(options["dropout_key"], rate, (2, 4, queries, keys)))

    leaves = [torch.tensor(x).double().requires_grad_() for x in (*problem.arrays[:3], *learned.values())]
    q, k, v, bias, alibi, sinks = leaves
    out, lse = torch.zeros_like(q), torch.full_like(q[..., 0], -torch.inf)
    for b, i, h in np.ndindex(lse.shape):
        if q_ids[b, i] < 0:
            continue
        j = torch.tensor(np.flatnonzero(kv_ids[b] == q_ids[b, i]))
        scores = cap * torch.tanh(k[b, j, h // 2] @ q[b, i, h] / 16**0.5 / cap)
        scores = scores + bias[h, i, j] - alibi[b, h] * (i + keys - queries - j).abs()
        logits = torch.cat([scores, sinks[h, None]])
        out[b, i, h] = logits.softmax(0)[:-1] * torch.tensor(kept[b, h, i])[j] / (1 - rate) @ v[b, j, h // 2]
        lse[b, i, h] = logits.logsumexp(0)

    gradients = torch.autograd.grad((out, lse), leaves, [torch.tensor(x) for x in problem.arrays[3:]])
    names = "out", "lse", "dq", "dk", "dv", *(f"d_{name}" for name in learned)
    results = {name: x.detach().numpy() for name, x in zip(names, (out, lse, *gradients), strict=True)}
    assert_accurate(results, *problem.arrays, **problem.options)


def test_packed_form_agrees_with_each_sequence_alone():
    cu_q, cu_k, starts, lengths = [1, 6, 15], [0, 12, 19], [2, 0], [10, 7]
    options = {"window": (4, 1), "softcap": 2.0, "sinks": normal(4), **dropout(0.25)}
    problem = packed(cu_q, cu_k, tokens=(17, 20), kv_starts=starts, kv_lengths=lengths, **SMALL, **options)
    results = evaluate(jaxflash.varlen_reference, poisoned(problem.with_options(alibi_slopes=slopes(2, 4))))
    spans = [[slice(*pair) for pair in itertools.pairwise(offsets)] for offsets in (cu_q, cu_k)]
    for number, (queries, keys, start, length) in enumerate(zip(*spans, starts, lengths, strict=True)):
        options |= {"alibi_slopes": slopes(2, 4)[number], "batch_ids": number}
        own = {name: x[keys if name in ("dk", "dv") else queries] for name, x in results.items()}
        q, k, v, d_out = problem.q[queries], problem.k[keys], problem.v[keys], problem.d_out[queries]
        assert_accurate(
            own, q, k, v, d_out, kv_starts=start, kv_lengths=length, q_offset=length - len(q), **options
        )
    assert (results["out"][[0, 15, 16]] == 0).all() and (results["lse"][[0, 15, 16]] == -np.inf).all()


def test_functions_agree_with_a_mask_array_and_a_bias():
    """The batch is flattened, and the ids of dropout reach neither function."""
    seen, table = np.random.default_rng(0).random((6, 4, 14, 9)) < 0.6, normal(6, 4, 14, 9)
    shared = {"softcap": 2.0, "batch_ids": 7, "head_ids": np.arange(4)[::-1], **dropout(0.25)}
    problem = dense(5, 9, batch=(2, 3), **SMALL, **shared)

    def mask(*indices):
        assert {(x.dtype.name, x.shape) for x in indices} == {("int32", ())}
        return jnp.asarray(seen)[indices]

    mask.q_offset = 8
    functions = {"mask": mask, "score_mod": lambda score, *indices: score + jnp.asarray(table)[indices]}
    results = evaluate(jaxflash.reference, problem.with_options(**functions))
    seen_here, bias = (x[:, :, 8:13].reshape(2, 3, 4, 5, 9) for x in (seen, table))
    assert_accurate(results, *problem.arrays, mask=seen_here, bias=bias, q_offset=8, **shared)


def test_functions_see_each_packed_or_paged_sequence_alone():
    cu_q, cu_k, pages = np.int32([0, 1, 6]), np.int32([0, 8, 16]), np.int32([[2, 0], [3, 1]])
    lengths = {"kv_starts": np.int32([2, 0]), "kv_lengths": np.int32([7, 6])}
    q, (k, v) = normal(6, 4, 16), normal(2, 4, 4, 2, 16)
    functions = {
        "mask": lambda batch, head, q, kv: (batch + head + q + 2 * kv) % 3 > 0,
        "score_mod": lambda score, batch, head, q, kv: score * jnp.cos(batch + 2 * head + 3 * q + 5 * kv),
    }
    keys, values = (x[pages].reshape(16, 2, 16) for x in (k, v))
    packed_out = jax.jit(functools.partial(jaxflash.varlen_reference, **lengths, **functions))(
        q, keys, values, cu_q, cu_k
    )
    paged_out = jax.jit(functools.partial(jaxflash.paged_reference, **lengths, **functions))(
        q, k, v, pages, cu_seqlens_q=cu_q
    )
    for batch, (start, length) in enumerate(zip(*lengths.values(), strict=True)):
        rows, own = slice(*cu_q[batch : batch + 2]), slice(cu_k[batch] + start, cu_k[batch] + length)
        head, position, kv = np.ogrid[:4, length - len(q[rows]) : length, start:length]
        factor = np.cos(batch + 2 * head + 3 * position + 5 * kv)
        scores = np.einsum("qhd,khd->hqk", q[rows], keys[own].repeat(2, 1)) / 4 * factor
        weights = np.exp(scores) * functions["mask"](batch, head, position, kv)
        exact = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), values[own].repeat(2, 1))
        np.testing.assert_allclose([packed_out[rows], paged_out[rows]], [exact, exact], atol=1e-5)


@pytest.mark.parametrize("kv_lengths", [0, 7])
def test_a_score_function_may_misbehave_at_hidden_scores(kv_lengths):
    """The wild one gives NaN above the diagonal, and on it -inf with infinite derivatives."""

    def wild(gain, score, batch, head, q, kv):
        return jnp.log(gain[head] * jnp.exp(score) * (q - kv))

    def tame(gain, score, batch, head, q, kv):
        return jnp.log(gain[head] * jnp.maximum(q - kv, 1)) + score

    def results(function, **options):
        def attend(q, k, v, gain, **options):
            return jaxflash.reference(q, k, v, score_mod=functools.partial(function, gain), **options)

        options |= {"gain": np.float32([1, 2, 3, 4]), "learn": ("gain",), "kv_lengths": kv_lengths}
        return evaluate(attend, dense(9, lse_gradient=True, **SMALL).with_options(**options))

    expected = results(tame, mask=np.tri(9, k=-1, dtype=bool))
    for name, x in results(wild, causal=True).items():
        np.testing.assert_allclose(x, expected[name], atol=1e-5, equal_nan=False, err_msg=name)


def test_padding_full_of_nan_is_as_if_cut_off():
    problem = dense(12, 17, q_lengths=9, kv_starts=2, kv_lengths=13, lse_gradient=True, **SMALL)
    results = evaluate(jaxflash.reference, poisoned(problem))
    assert not any(np.isnan(x).any() for x in results.values())
    q, k, v, d_out, d_lse = problem.arrays
    cut = {name: x[:, 2:13] if name in ("dk", "dv") else x[:, :9] for name, x in results.items()}
    assert_accurate(cut, q[:, :9], k[:, 2:13], v[:, 2:13], d_out[:, :9], d_lse[:, :9])


@pytest.mark.parametrize("name", ["out", "lse", "dq", "dk", "dv"])
def test_the_rule_catches_one_missing_key(name):
    problem = dense(200)
    wrong = missing_one_key()
    with pytest.raises(AssertionError, match=name):
        assert_accurate({name: wrong[name]}, *problem.arrays)


@functools.cache
def missing_one_key():
    return evaluate(jaxflash.reference, dense(200, kv_lengths=199))


def test_the_rule_catches_float32_that_went_through_float16():
    problem = dense(200, dtype=np.float32)
    rounded = [x.astype(jnp.float16).astype(np.float32) for x in problem.arrays[:3]]
    with pytest.raises(AssertionError, match="exceeds twice"):
        assert_accurate({"out": jax.jit(jaxflash.reference)(*rounded)}, *problem.arrays[:3])
