"""Builds problems for `paged_attention`, whose unused slots hold NaN and unused table entries wild ids."""

import jax.numpy as jnp
import numpy as np

import jaxflash
from tests.support.accuracy import FP8, assert_accurate
from tests.support.problems import Problem, out_dtype, run

INT_MIN, INT_MAX = -(2**31), 2**31 - 1


def paged(
    lengths,
    queries=1,
    *,
    spare=(0, 0),
    page_size=16,
    room=None,
    pages=None,
    heads=(4, 1),
    dims=(64, 64),
    dtype=jnp.bfloat16,
    fp8=False,
    layout="apart",
    shared=0,
    **options,
):
    """Standard normal queries, and a cache whose pages are shuffled.

    Args:
        queries: how many each sequence has. A list makes q packed, with `spare` rows before and behind.
        room: for each sequence's keys in the page table. With `pages`, it fixes the shapes.
        layout: of keys and values, "apart", "fused" or "latent".
        shared: how many of its first pages every sequence has in common.
    """
    random, lengths = np.random.default_rng(0), np.asarray(lengths, np.int32)
    columns = -(-(room or lengths.max()) // page_size)
    key = np.arange(columns * page_size).reshape(columns, page_size)
    live = (np.reshape(options.get("kv_starts", 0), (-1, 1, 1)) <= key) & (key < lengths[:, None, None])
    used = live.any(axis=-1)
    pages = pages or int(used.sum()) + 2
    table = random.choice(np.array([-1, pages, INT_MIN, INT_MAX], np.int32), used.shape)
    table[used] = random.permutation(pages)[: used.sum()]
    table[:, :shared] = table[0, :shared]
    filled = np.zeros((pages, page_size), bool)
    np.logical_or.at(filled, table[used], live[used])

    def cache(dim):
        x = random.standard_normal((pages, page_size, heads[1], dim), np.float32)
        return np.where(filled[..., None, None], x, np.nan).astype(FP8 if fp8 else dtype)

    k, v = cache(dims[0]), cache(dims[1])
    if fp8 and "k_descale" not in options:
        options |= {"k_descale": np.float32(1), "v_descale": np.float32(1)}
    if layout == "fused":
        k, v = np.stack([k, v]), None
    elif layout == "latent":
        v, options["v_dim"] = None, dims[1]
    if isinstance(queries, int):
        q = random.standard_normal((len(lengths), queries, heads[0], dims[0]), np.float32)
    else:
        q = random.standard_normal((sum(queries), heads[0], dims[0]), np.float32)
        q = np.pad(q, [spare, (0, 0), (0, 0)], constant_values=np.nan)
        options["cu_seqlens_q"] = np.cumsum([spare[0], *queries], dtype=np.int32)
    return Problem(q.astype(dtype), k, v, None, None, {"page_table": table, "kv_lengths": lengths, **options})


def descales(*shape):
    """Different factors for the keys and for the values."""
    k, v = np.random.default_rng(shape).uniform(0.3, 2, (2, *shape)).astype(np.float32)
    return {"k_descale": k, "v_descale": v}


def planned(problem, **choices):
    """With a plan that is made from the problem's own arguments, unless `choices` has others."""
    names = "kv_lengths", "cu_seqlens_q", "kv_starts", "causal", "window"
    own = {name: problem.options[name] for name in names if name in problem.options}
    sizes = {"heads": problem.q.shape[-2], "kv_heads": problem.k.shape[-2], "q_len": problem.q.shape[1]}
    return problem.with_options(plan=jaxflash.plan_paged(**own | sizes | choices))


def check(problem, backend):
    """Runs a problem, judges the results, and returns them."""
    results = run(problem, backend)
    judge(problem, results)
    return results


def judge(problem, results):
    assert results["out"].dtype == out_dtype(problem)
    assert results["lse"].dtype == np.float32
    options = {name: np.asarray(x) if isinstance(x, list) else x for name, x in problem.options.items()}
    assert_accurate(results, problem.q, problem.k, problem.v, **options)
    assert (results["out"][results["lse"] == -np.inf] == 0).all(), "a row with no key is not exactly 0"
