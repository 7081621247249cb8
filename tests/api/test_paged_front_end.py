"""What lies between `paged_attention` and the kernels: its checks, its transformations and its program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash._api.paged import paged_call
from tests.support.accuracy import assert_accurate
from tests.support.caches import FP8, descales, paged, planned
from tests.support.problems import normal
from tests.support.selections import choosing

pytestmark = pytest.mark.newest


def zeros(*shape, dtype=jnp.bfloat16):
    return np.zeros(shape, dtype)


GOOD = {
    "q": zeros(2, 1, 4, 8),
    "k_pages": zeros(5, 4, 2, 8),
    "v_pages": zeros(5, 4, 2, 8),
    "page_table": [[0, 1, 2], [3, -1, 99]],
    "kv_lengths": [9, 4],
}
CHOOSING = {"block_indices": np.zeros((2, 1, 2, 3), int)}
BAD = [
    ({"q": zeros(2, 4, 8)}, ValueError, "q must be .* without it"),
    ({"cu_seqlens_q": [0, 1, 2]}, ValueError, "q must be .* with it"),
    ({"q": zeros(2, 4, 8), "cu_seqlens_q": [0, 1, 3]}, ValueError, "cu_seqlens_q holds 3"),
    ({"q": zeros(2, 1, 3, 8)}, ValueError, "3 heads of q .* 2 heads of k_pages"),
    ({"q": zeros(2, 1, 4, 16)}, ValueError, "same head dim"),
    ({"q": zeros(2, 1, 4, 8, dtype=np.float16)}, TypeError, "k_pages has dtype bfloat16"),
    ({"k_pages": zeros(5, 4, 2, 8, dtype=FP8)}, TypeError, "must have one dtype"),
    ({"v_pages": zeros(6, 4, 2, 8)}, ValueError, "differ only in their last axis"),
    ({"v_pages": zeros(5, 4, 2, 520)}, ValueError, "values have head dim 520"),
    ({"v_pages": None}, ValueError, "fused .* or v_dim"),
    ({"v_pages": None, "k_pages": zeros(3, 5, 4, 2, 8)}, ValueError, "two of those stacked"),
    ({"v_pages": None, "v_dim": 9}, ValueError, "v_dim is 9"),
    ({"v_dim": 4}, ValueError, "only in latent attention"),
    ({"k_pages": zeros(5, 0, 2, 8), "v_pages": zeros(5, 0, 2, 8)}, ValueError, "a page must hold a key"),
    ({"page_table": [[0, 1, 2]]}, ValueError, "page_table must be .* 2 sequences"),
    ({"page_table": [0.0, 1.0]}, TypeError, "page_table must hold integers"),
    ({"page_table": None, "q": zeros(6, 1, 4, 8)}, ValueError, "6 sequences and 5 pages"),
    ({"kv_lengths": [9, 5]}, ValueError, "page_table holds -1 for page 1 of sequence 1"),
    ({"page_table": [0, 5], "kv_lengths": 1}, ValueError, "page_table holds 5"),
    ({"kv_lengths": [13, 4]}, ValueError, "kv_lengths holds 13, but must lie from 0 to 12"),
    ({"kv_lengths": None}, TypeError, "kv_lengths must be an array"),
    ({"kv_starts": [0, 5]}, ValueError, "kv_starts holds 5"),
    ({"k_descale": np.ones(4)}, ValueError, r"k_descale .* \[sequences, kv_heads\]"),
    ({"plan": 4}, TypeError, "plan must come from"),
    ({"plan": jaxflash.PagedPlan(np.ones(3, np.int32))}, ValueError, "the call has 2 sequences"),
    ({"batch_invariant": "yes"}, TypeError, "batch_invariant must be True or False"),
    ({"block_indices": np.zeros((2, 2, 3), int)}, ValueError, r"\[sequences, q_len, kv_heads, choices\]"),
    ({"block_counts": 1}, ValueError, "block_indices, but the call has none"),
    (CHOOSING | {"block_counts": 4}, ValueError, "block_counts holds 4"),
    (CHOOSING | {"block_size": 3}, ValueError, "block_size must be a power of two"),
    (CHOOSING | {"alibi_slopes": np.ones(4)}, ValueError, "cannot be combined with alibi_slopes"),
    (CHOOSING | {"mask": jaxflash.masks.causal}, ValueError, "cannot be combined with mask"),
    (CHOOSING | {"score_mod": lambda x, *_: x}, ValueError, "cannot be combined with score_mod"),
]


@pytest.mark.parametrize(("changes", "error", "message"), BAD, ids=[case[2] for case in BAD])
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        jaxflash.paged_attention(**GOOD | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_splits": 0}, "num_splits must lie from 1 to 128"),
        ({"num_splits": 2.0}, "num_splits must be an int"),
        ({"sm_margin": -1}, "sm_margin must lie from 0"),
        ({"heads": 3}, "3 heads .* 2 kv_heads"),
        ({"kv_lengths": 9}, r"kv_lengths must be \[sequences\]"),
        ({"kv_lengths": [9, -1]}, "kv_lengths holds -1"),
        ({"cu_seqlens_q": [0, 1]}, r"cu_seqlens_q must be \[sequences \+ 1\]"),
    ],
)
def test_bad_arguments_of_a_plan(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxflash.plan_paged(**{"kv_lengths": [9, 4], "heads": 4, "kv_heads": 2} | changes)


@pytest.mark.parametrize(
    "reason",
    [{"kv_starts": [4, 0]}, {"window": (4, 0)}, {"q": zeros(1, 4, 8), "cu_seqlens_q": [0, 0, 1]}],
    ids=["padding", "window", "no-query"],
)
def test_an_entry_that_no_query_sees_may_be_wild(reason):
    freed = GOOD | {"page_table": [[2**40, 1, 2], [3, -1, 99]]}
    paged_call(**freed | reason)
    with pytest.raises(ValueError, match="page 0 of sequence 0"):
        paged_call(**freed)


def test_debug_checks_find_a_bad_page_on_the_device():
    bad = GOOD | {"page_table": np.where(np.equal(GOOD["page_table"], 99), -1, GOOD["page_table"])}
    bad["kv_lengths"] = jnp.array([9, 5])
    paged_call(**bad)
    with jaxflash.debug_checks():
        with pytest.raises(ValueError, match="page_table holds -1"):
            paged_call(**bad)
        traced = jax.jit(lambda lengths: paged_call(**bad | {"kv_lengths": lengths}).extras)
        with pytest.raises(jax.errors.JaxRuntimeError, match="page_table holds -1"):
            jax.block_until_ready(traced(bad["kv_lengths"]))
        jax.block_until_ready(traced(jnp.array([9, 4])))


@pytest.mark.parametrize("name", ["q", "v_pages", "sinks"])
@pytest.mark.leaks
def test_every_derivative_is_refused(name):
    arguments = GOOD | {"sinks": normal(4)}

    def loss(x):
        return jaxflash.paged_attention(**arguments | {name: x}).sum()

    for derivative in (jax.grad(loss), lambda x: jax.jvp(loss, (x,), (x,))):
        with pytest.raises(NotImplementedError, match="paged_attention has no derivative"):
            jax.eval_shape(derivative, arguments[name])


@pytest.mark.parametrize(
    "changes",
    [
        {"q": zeros(0, 1, 4, 8), "page_table": None, "kv_lengths": []},
        {"page_table": [[], []], "kv_lengths": 0},
        {"block_indices": np.zeros((2, 1, 2, 0), int)},
    ],
    ids=["no-sequence", "no-page", "no-choice"],
)
def test_empty_calls(changes):
    arguments = GOOD | changes
    out, lse = jaxflash.paged_attention(**arguments, return_lse=True)
    assert out.shape == arguments["q"].shape
    assert (np.asarray(out) == 0).all()
    assert (np.asarray(lse) == -np.inf).all()


def test_backend_for_answers_for_a_paged_call():
    q, k = zeros(2, 1, 4, 576, dtype=np.float32), zeros(5, 4, 1, 576, dtype=np.float32)
    ask = functools.partial(jaxflash.backend_for, q, k, None, page_table=None, kv_lengths=3, v_dim=512)
    expected = "portable" if jax.default_backend() == "cpu" else "ampere"
    assert ask() == ask(block_indices=np.zeros((2, 1, 1, 3), int)) == expected
    with pytest.raises(ValueError, match="float32"):
        ask(backend="hopper")


def test_vmap_shares_an_unmapped_cache(backend):
    problem = paged([40, 33], pages=1024)
    qs, table = np.stack([problem.q, -problem.q]), problem.options["page_table"]
    lengths = np.array([[40, 33], [7, 20]], np.int32)
    attend = functools.partial(jaxflash.paged_attention, backend=backend)
    arguments = qs, problem.k, problem.v, table, lengths
    lowered = jax.jit(jax.vmap(attend, (0, None, None, None, 0))).lower(*arguments)
    program = lowered.compile()
    assert program.memory_analysis().temp_size_in_bytes < problem.k.nbytes // 4
    for out, q, own in zip(program(*arguments), qs, lengths, strict=True):
        assert_accurate({"out": out}, q, problem.k, problem.v, page_table=table, kv_lengths=own)


def test_vmap_over_the_choices_alone_with_a_plan():
    problem = planned(choosing(paged([40, 33], dims=(8, 8), batch_invariant=True), 40, 5, 2), num_splits=2)
    options = dict(problem.options)
    indices = options.pop("block_indices")
    both = np.stack([indices, indices + 3])
    outs = jax.vmap(lambda x: jaxflash.paged_attention(*problem.arrays[:3], block_indices=x, **options))(both)
    for out, own in zip(outs, both, strict=True):
        assert_accurate({"out": out}, *problem.arrays[:3], block_indices=own, **options)


@pytest.mark.slow
def test_xla_runs_nothing_but_the_hopper_kernels():
    pytest.importorskip("jax_plugins.xla_cuda13", reason="compiling needs JAX's CUDA plugin")
    from tests.support import offline

    problem = paged([9, 4], room=1024, heads=(8, 2), fp8=True, layout="fused", **descales(2))

    def attend(q, cache, options):
        return jaxflash.paged_attention(q, cache, None, **options, backend="hopper")

    program = offline.compile_for_h100(attend, problem.q, problem.k, problem.options)
    assert offline.operations_in(program) - offline.NO_WORK - {"constant"} == {"custom-call"}


def test_the_reference_agrees_with_the_dense_one():
    """On a cache whose pages are the dense keys, cut up and reversed."""
    q, k, v = normal(2, 3, 4, 8), normal(2, 12, 2, 8), normal(2, 12, 2, 6)
    k_pages, v_pages = (x.reshape(6, 4, 2, -1)[::-1] for x in (k / 2, v * 4))
    lengths, table = np.array([12, 7], np.int32), np.arange(6)[::-1].reshape(2, 3)
    options = {"causal": True, "kv_starts": np.array([2, 0], np.int32), "kv_lengths": lengths}
    reference = functools.partial(jaxflash.paged_reference, **options, k_descale=2.0, v_descale=0.25)
    out = jax.jit(reference)(q.reshape(6, 4, 8), k_pages, v_pages, table, cu_seqlens_q=np.array([0, 3, 6]))
    assert_accurate({"out": out.reshape(2, 3, 4, 6)}, q, k, v, q_offset=lengths - 3, **options)
