"""However keys are split, the result is right, and with `batch_invariant` it has the same bits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash._core.spec import Extras, Spec
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels import devices
from tests.support import problems
from tests.support.caches import INT_MAX, check, judge, paged, planned
from tests.support.problems import normal, slopes


def test_a_sink_counts_once_among_many_parts(backend):
    """Some parts are empty, and the second sequence has nothing but its sink."""
    problem = paged([2500, 0, 3], 2, heads=(2, 2), causal=True, sinks=normal(2) + 6)
    check(planned(problem, num_splits=37), backend)


@pytest.mark.gpu
def test_one_long_sequence_among_short_ones(backend):
    check(paged([30, 40000, 200, 1], page_size=64), backend)


def test_plans_fresh_stale_and_wild(backend):
    problem = paged([3000, 20, 900], [1, 20, 2], causal=True)
    fresh = planned(problem, sm_margin=8)
    stale = planned(problem, sm_margin=8, kv_lengths=[1, 60000, 0])
    wild = dataclasses.replace(fresh.options["plan"], splits=jnp.array([INT_MAX, 7, -3]))
    for case in (fresh, stale, problem.with_options(plan=wild)):
        check(case, backend)


def test_a_plan_cuts_only_what_would_leave_processors_idle(monkeypatch):
    monkeypatch.setattr(devices, "num_sms", lambda: 132)

    def splits(lengths, **options):
        return jaxflash.plan_paged(lengths, heads=32, kv_heads=8, **options).splits.tolist()

    long, *short = splits([65536, *[200] * 7])
    assert long * 8 > 132 // 2, "its 8 KV heads leave half the GPU idle"
    assert short == [1] * 7
    assert splits([65536, *[200] * 7], window=(200, 0)) == [1] * 8


def test_batch_invariance(backend):
    """A sequence has the same bits alone with a dense q, and anywhere in a ragged batch."""
    options = {"causal": True, "batch_invariant": True, "sinks": normal(4), "out_dtype": jnp.float32}
    batch = paged([90, 3500, 300, 5000], [70, 2, 2, 1], spare=(3, 0), heads=(4, 2), **options)
    together = problems.run(batch, backend)
    for sequence, rows in ((1, slice(73, 75)), (2, slice(75, 77))):
        own = {name: batch.options[name][[sequence]] for name in ("page_table", "kv_lengths")}
        own["page_table"] = own["page_table"][:, :220]
        alone = dataclasses.replace(batch, q=batch.q[None, rows], options=options | own)
        judge(alone, results := problems.run(alone, backend))
        for name, x in results.items():
            np.testing.assert_array_equal(x[0], together[name][rows])


def test_new_lengths_compile_nothing(backend):
    """A step that plans for itself, first with short sequences and then with long ones."""
    traces = []

    @jax.jit
    def step(q, k, v, page_table, kv_lengths):
        traces.append(None)
        plan = jaxflash.plan_paged(kv_lengths, heads=1, kv_heads=1)
        return jaxflash.paged_attention(
            q, k, v, page_table, kv_lengths, plan=plan, return_lse=True, backend=backend
        )

    for lengths in ([1, 5], [2048, 700], [0, 1025]):
        problem = paged(lengths, room=2048, pages=200, heads=(1, 1))
        out, lse = jax.device_get(step(*problem.arrays[:3], **problem.options))
        judge(problem, {"out": out, "lse": lse})
    assert len(traces) == 1


FEW_QUERIES = {
    "dense": problems.dense(
        3,
        1500,
        batch=(2,),
        heads=(6, 2),
        causal=True,
        q_lengths=[3, 2],
        kv_lengths=[1500, 1100],
        kv_starts=[0, 77],
        q_offset=[1497, 900],
        sinks=normal(6),
        alibi_slopes=slopes(2, 6),
        lse_gradient=True,
    ),
    "packed": problems.packed(
        [1, 2, 2, 7], [0, 2600, 2610, 3100], tokens=(9, 3105), heads=(4, 1), dims=(128, 128), softcap=4.0
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("case", FEW_QUERIES)
def test_few_queries_and_many_keys_forward_and_backward(backend, case):
    """On a CPU such calls are not split. There `test_portable.py` runs them as a GPU would."""
    problems.check(FEW_QUERIES[case], backend)


@pytest.mark.parametrize(("heads", "sequences"), [(8, 1024), (64, 256), (128, 256)])
def test_scratch_stays_small_for_a_large_batch(heads, sequences):
    extras = Extras(cu_seqlens_q=np.zeros((1, sequences + 1)))
    for invariant, most in ((False, 8 * 132 * 128), (True, 1024 * sequences)):
        spec = Spec(out_dtype=jnp.bfloat16, scale=1.0, batch_invariant=invariant)
        assert 0 < Splitting(spec, extras, 1, 8192, heads, 2**17, 8, 132).with_room().partial_rows <= most
