"""Shapes, lengths and mixes of options, drawn by Hypothesis from a fixed seed.

Each example costs a compilation, so there are few, each runs several sets of lengths, and a failure
is reported as found instead of being shrunk. test_fuzz.py runs many more seeds on fewer programs.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from tests.support.problems import check, dense, dropout, normal, packed, patchy_mask, slopes

pytestmark = pytest.mark.slow
ON_CPU = jax.default_backend() == "cpu"
few_examples = settings(
    max_examples=4 if ON_CPU else 6,
    phases=[Phase.generate],
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
LENGTH_SETS = 4
MIXES = 2 if ON_CPU else 8


def up_to(most):
    """Integers from 0, with extra weight on the edges of tiles and of the range."""
    edges = [n for n in (most, most - 1, 129, 128, 127, 65, 64, 63, 1, 0) if 0 <= n <= most]
    return st.sampled_from(edges) | st.integers(0, most)


rows = st.sampled_from([200, 1, 64, 129, 384]) | st.integers(1, 600)
dims = st.integers(1, 32).map(lambda n: 8 * n)
bounds = st.none() | up_to(300) | up_to(300).map(np.int32)
shared_options = st.fixed_dictionaries(
    {
        "heads": st.tuples(st.integers(1, 3), st.integers(1, 2)).map(lambda h: (h[0] * h[1], h[1])),
        "dims": dims.map(lambda dim: (dim, dim)) | st.tuples(dims, dims),
        "dtype": st.sampled_from([jnp.bfloat16, jnp.float16]),
        "causal": st.booleans(),
        "window": st.none() | st.tuples(bounds, bounds),
        "scale": st.sampled_from([None, 0.05, np.float32(0.2)]),
        "out_dtype": st.sampled_from([None, jnp.float32]),
        "lse_gradient": st.booleans(),
    }
)


def lists(element, size):
    return st.lists(element, min_size=size, max_size=size)


def score_options(random, sequences, heads):
    """Each with an even chance. Hypothesis would spend its few examples on leaving them out."""
    choices = [
        {"softcap": float(random.choice([1.5, 30]))},
        {"alibi_slopes": slopes(*(sequences, heads)[random.integers(2) :])},
        {"sinks": normal(heads)},
        dropout(float(random.choice([0.1, 0.6])), random.integers(99)),
        {"deterministic": True},
    ]
    return {name: x for choice in choices if random.random() < 0.5 for name, x in choice.items()}


def table_options(random, batch, heads, queries, keys):
    def shape():
        return [size if random.random() < 0.7 else 1 for size in (batch, heads, queries, keys)]

    def ids(rows):
        return np.sort(random.integers(-1, 3, (batch, rows)))

    choices = {
        "bias": normal(*shape(), dtype=random.choice([jnp.bfloat16, jnp.float16, jnp.float32])),
        "mask": patchy_mask(*shape()),
        "segment_ids": (ids(queries), ids(keys)),
    }
    return {name: x for name, x in choices.items() if random.random() < 0.5}


def mixed(problem, random, **options):
    learn = tuple(x for x in ("alibi_slopes", "sinks", "bias") if x in options and random.random() < 0.7)
    return problem.with_options(**options, learn=learn)


def check_dense(backend, problem, data):
    (batch, queries), keys = problem.q.shape[:2], problem.k.shape[1]
    choices = {"q_lengths": up_to(queries), "kv_lengths": up_to(keys), "kv_starts": up_to(keys // 2)}
    lengths = {name: lists(x, batch) for name, x in choices.items() if not data.draw(st.booleans())}
    if "kv_lengths" in lengths or data.draw(st.booleans()):
        lengths["q_offset"] = lists(st.integers(-queries, keys), batch)
    for _ in range(LENGTH_SETS):
        check(problem.with_options(**data.draw(st.fixed_dictionaries(lengths))), backend)


def check_packed(backend, problem, sequences, data):
    tokens = len(problem.q), len(problem.k)
    names = [name for name in ("kv_lengths", "kv_starts") if data.draw(st.booleans())]
    for _ in range(LENGTH_SETS):
        cu_q, cu_k = (sorted(data.draw(lists(up_to(n), sequences + 1))) for n in tokens)
        counts = [end - begin for begin, end in itertools.pairwise(cu_k)]
        lengths = {name: [data.draw(up_to(count)) for count in counts] for name in names}
        check(problem.with_options(cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, **lengths), backend)


@few_examples
@seed(1)
@given(queries=rows, keys=rows, batch=st.integers(1, 3), options=shared_options, data=st.data())
@pytest.mark.exhaustive
def test_dense(backend, queries, keys, batch, options, data):
    check_dense(backend, dense(queries, keys, batch=(batch,), **options), data)


@few_examples
@seed(2)
@given(tokens=st.tuples(rows, rows), sequences=st.integers(2, 6), options=shared_options, data=st.data())
@pytest.mark.exhaustive
def test_packed(backend, tokens, sequences, options, data):
    check_packed(backend, packed([0], tokens=tokens, **options), sequences, data)


@pytest.mark.parametrize("mix", range(MIXES))
@pytest.mark.exhaustive
def test_dense_with_a_mix_of_options(backend, mix):
    @settings(few_examples, max_examples=2)
    @seed(mix)
    @given(queries=rows, keys=rows, batch=st.integers(1, 3), options=shared_options, data=st.data())
    def run(queries, keys, batch, options, data):
        problem, heads = dense(queries, keys, batch=(batch,), **options), options["heads"][0]
        more = score_options(random, batch, heads) | table_options(random, batch, heads, queries, keys)
        check_dense(backend, mixed(problem, random, **more), data)

    random = np.random.default_rng(mix)
    run()


@pytest.mark.parametrize("mix", range(MIXES // 2))
@pytest.mark.exhaustive
def test_packed_with_a_mix_of_options(backend, mix):
    @settings(few_examples, max_examples=2)
    @seed(mix)
    @given(tokens=st.tuples(rows, rows), sequences=st.integers(2, 6), options=shared_options, data=st.data())
    def run(tokens, sequences, options, data):
        more = score_options(random, sequences, options["heads"][0])
        check_packed(backend, mixed(packed([0], tokens=tokens, **options), random, **more), sequences, data)

    random = np.random.default_rng(mix)
    run()
