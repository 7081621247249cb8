"""Problems for selection attention, and their oracle: dense attention under a mask that Python loops make."""

import dataclasses
import itertools

import numpy as np

from tests.support import problems
from tests.support.accuracy import EPS32, assert_within_rule, largest

OWN = ("block_indices", "block_counts", "cu_seqlens", "cu_seqlens_k", "block_size", "causal", "assume_unique")
INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def dense(queries, keys=None, *, choices=3, block_size=16, **rest):
    problem = problems.dense(queries, keys, **rest)
    return choosing(problem, problem.k.shape[-3], choices, block_size)


def packed(cu_seqlens, cu_seqlens_k=None, *, tokens=None, choices=3, block_size=16, **rest):
    """`tokens` gives the rows of q, where the last sequence does not end them. k has as many to spare."""
    queries, of_keys = tokens or cu_seqlens[-1], cu_seqlens_k or cu_seqlens
    keys = of_keys[-1] + queries - cu_seqlens[-1]
    problem = problems.dense(
        queries, keys, batch=(), cu_seqlens=cu_seqlens, cu_seqlens_k=cu_seqlens_k, **rest
    )
    return choosing(problem, max(np.diff(of_keys)), choices, block_size)


def choosing(problem, longest, choices, block_size):
    """Random indices, so unsorted and repeated, from -1 to just past the end. Counts go from 0 to all.

    With `assume_unique`, each repeat becomes an index that names no block, and may wrap if multiplied.
    """
    random, rows = np.random.default_rng(1), (*problem.q.shape[:-2], problem.k.shape[-2])
    indices = random.integers(-1, -(-longest // block_size) + 1, (*rows, choices), np.int32)
    counts = random.integers(0, 2 * choices, rows, np.int32, endpoint=True).clip(max=choices)
    if problem.options.get("assume_unique"):
        repeated = np.tril(indices[..., None] == indices[..., None, :], -1).any(axis=-1)
        indices[repeated] = random.choice([-1, INT_MIN, INT_MAX, 2**25, 2**29, 2**30], repeated.sum())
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
    cu_q = options.get("cu_seqlens", [0, queries])
    cu_k = options.get("cu_seqlens_k", options.get("cu_seqlens", [0, keys]))
    for own, (first, end) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        for entry, token, head in itertools.product(np.ndindex(*batch), range(*own), range(kv_heads)):
            stop = max(token + end - own[1] + 1, 0) if options.get("causal") else end
            for block in indices[*entry, token, head, : counts[*entry, token, head]].tolist():
                if block >= 0:
                    seen[*entry, head, token, first:stop][block * size :][:size] = True
    return seen


def masked(problem):
    """The same problem for `attention`."""
    mask = visible(problem).repeat(problem.q.shape[-2] // problem.k.shape[-2], axis=-3)
    options = {name: x for name, x in problem.options.items() if name not in OWN}
    if "sinks" in options:  # Padding has none.
        options["segment_ids"] = -_spare(problem).astype(np.int32), np.zeros(problem.k.shape[:-2], np.int32)
    return dataclasses.replace(problem, options=options | {"mask": mask})


def poisoned(problem):
    """A copy with NaN in the tokens of no sequence, and in the blocks that no token has chosen."""
    return problems.poisoned(problem, (_spare(problem), _unseen(problem.with_options(causal=False))))


def _spare(problem):
    """`[*batch, queries]`."""
    spare = np.zeros(problem.q.shape[:-2], bool)
    if (offsets := problem.options.get("cu_seqlens")) is not None:
        spare[: offsets[0]] = spare[offsets[-1] :] = True
    return spare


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
        sinks = np.where(_spare(problem)[..., None], -np.inf, problem.options.get("sinks", -np.inf))
        sinks = np.broadcast_to(sinks.astype(dtype), scores.shape[:-1])[..., None]
        scores = np.concatenate([np.where(mask, scores, -np.inf), sinks], axis=-1)
        peak = scores.max(axis=-1, keepdims=True)
        return peak, np.exp(scores - np.where(peak == -np.inf, 0, peak)).sum(axis=-1, keepdims=True)

    assert m.dtype == total.dtype == np.float32
    exact, plain = stats(np.float64), stats(np.float32)
    rounding = EPS32 * (1 + q.shape[-1] ** 0.5) * max(1, largest(exact[0]))  # As for the lse.
    assert_within_rule(m, exact[0], plain[0], floor=rounding, name="m")
    assert_within_rule(total, exact[1], plain[1], floor=rounding * largest(exact[1]), name="l")
    assert (total[exact[1] == 0] == 0).all(), "l is not exactly 0 in a row without keys"
