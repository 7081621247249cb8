"""Problems for selection attention, and their oracle: dense attention under a mask that Python loops make."""

import dataclasses
import itertools

import numpy as np

from tests.support import problems
from tests.support.accuracy import EPS32, assert_within_rule, largest

OWN = ("block_indices", "block_counts", "cu_seqlens", "block_size", "causal")


def dense(queries, keys=None, *, choices=3, block_size=16, **rest):
    problem = problems.dense(queries, keys, **rest)
    return _choosing(problem, problem.k.shape[-3], choices, block_size)


def packed(cu_seqlens, *, tokens=None, choices=3, block_size=16, **rest):
    """`tokens` gives the rows, where the last sequence does not end them."""
    problem = problems.dense(tokens or cu_seqlens[-1], batch=(), cu_seqlens=cu_seqlens, **rest)
    return _choosing(problem, max(np.diff(cu_seqlens)), choices, block_size)


def _choosing(problem, longest, choices, block_size):
    """Random indices, so unsorted and repeated, from -1 to just past the end. Counts go from 0 to all."""
    random, rows = np.random.default_rng(1), (*problem.q.shape[:-2], problem.k.shape[-2])
    indices = random.integers(-1, -(-longest // block_size) + 1, (*rows, choices), np.int32)
    counts = random.integers(0, 2 * choices, rows, np.int32, endpoint=True).clip(max=choices)
    return problem.with_options(block_indices=indices, block_counts=counts, block_size=block_size)


def visible(problem):
    """Which keys the heads of each KV head see: `[*batch, kv_heads, queries, keys]`."""
    options, (*batch, queries, _, _), (keys, kv_heads, _) = (
        problem.options,
        problem.q.shape,
        problem.k.shape[-3:],
    )
    indices, size = np.asarray(options["block_indices"]), options["block_size"]
    counts = indices.shape[-1] if options["block_counts"] is None else options["block_counts"]
    counts = np.broadcast_to(counts, indices.shape[:-1])
    seen = np.zeros((*batch, kv_heads, queries, keys), bool)
    for first, end in itertools.pairwise(options.get("cu_seqlens", [0, keys])):
        own = range(first, end) if "cu_seqlens" in options else range(queries)
        for entry, token, head in itertools.product(np.ndindex(*batch), own, range(kv_heads)):
            stop = max(token + keys - queries + 1, 0) if options.get("causal") else end
            for block in indices[*entry, token, head, : counts[*entry, token, head]].tolist():
                if block >= 0:
                    seen[*entry, head, token, first:stop][block * size :][:size] = True
    return seen


def masked(problem):
    """The same problem for `attention`."""
    mask = visible(problem).repeat(problem.q.shape[-2] // problem.k.shape[-2], axis=-3)
    options = {name: x for name, x in problem.options.items() if name not in OWN}
    return dataclasses.replace(problem, options=options | {"mask": mask})


def poisoned(problem):
    """A copy with NaN in the tokens of no sequence, and in the blocks that no token has chosen."""
    spare = np.zeros(problem.q.shape[:-2], bool)
    if (offsets := problem.options.get("cu_seqlens")) is not None:
        spare[: offsets[0]] = spare[offsets[-1] :] = True
    return problems.poisoned(problem, (spare, _unseen(problem.with_options(causal=False))))


def _unseen(problem):
    """`[*batch, keys, kv_heads]`."""
    return ~visible(problem).any(axis=-2).swapaxes(-1, -2)


def judge(problem, results):
    problems.judge(masked(problem), results)
    for name in results.keys() & {"dk", "dv"}:
        assert (results[name][_unseen(problem)] == 0).all(), f"{name} is not exactly 0 for an unseen key"


def check(problem, backend):
    """Runs a problem with NaN in all that it must not read, judges the results, and returns them."""
    results = problems.run(poisoned(problem), backend)
    judge(problem, results)
    return results


def judge_stats(problem, m, total):
    """Each must be as good as the same sums in float32, whatever the inputs' dtype."""
    q, mask = problem.q, masked(problem).options["mask"].swapaxes(-2, -3)
    k = problem.k.repeat(q.shape[-2] // problem.k.shape[-2], axis=-2)

    def stats(dtype):
        scale = dtype(problem.options.get("scale", q.shape[-1] ** -0.5))
        scores = scale * np.einsum("...qhd,...khd->...qhk", q.astype(dtype), k.astype(dtype))
        peak = scores.max(axis=-1, keepdims=True, where=mask, initial=-np.inf)
        return peak, np.exp(np.where(mask, scores - peak, -np.inf)).sum(axis=-1, keepdims=True)

    assert m.dtype == total.dtype == np.float32
    exact, plain = stats(np.float64), stats(np.float32)
    rounding = EPS32 * (1 + q.shape[-1] ** 0.5) * max(1, largest(exact[0]))  # As for the lse.
    assert_within_rule(m, exact[0], plain[0], floor=rounding, name="m")
    assert_within_rule(total, exact[1], plain[1], floor=rounding * largest(exact[1]), name="l")
    assert (total[exact[1] == 0] == 0).all(), "l is not exactly 0 in a row without keys"
