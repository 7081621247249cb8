"""Builds attention problems, runs them forward and backward on a backend, and judges the results."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxflash
from tests.support.accuracy import FP8, STATIC, assert_accurate, differentiate


@dataclasses.dataclass
class Problem:
    """Inputs and cotangents as NumPy arrays, which a test may edit, and the call's options.

    Python numbers in `scale` and `window` reach the call as they are. Every other number is traced, but
    for the `STATIC` options.
    """

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    d_out: np.ndarray
    d_lse: np.ndarray | None
    options: dict

    @property
    def arrays(self):
        return self.q, self.k, self.v, self.d_out, self.d_lse

    def with_options(self, **options):
        return dataclasses.replace(self, options=self.options | options)


def dense(queries, keys=None, *, batch=(1,), **rest):
    return _draw((*batch, queries), (*batch, queries if keys is None else keys), **rest)


def normal(*shape, dtype=np.float32):
    """For a bias or for sinks."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32).astype(dtype)


def slopes(*shape):
    """ALiBi slopes from 1/2 down to 1/256."""
    return (2 ** -np.random.default_rng(shape).uniform(1, 8, shape)).astype(np.float32)


def patchy_mask(*shape):
    """A mask of patches, 150 on a side, which are in turn empty, full and random."""
    random = np.random.default_rng(shape)
    patches = random.integers(0, 3, (*shape[:-2], *(-(-n // 150) for n in shape[-2:])))
    patches = patches.repeat(150, -2).repeat(150, -1)[..., : shape[-2], : shape[-1]]
    return np.where(patches == 2, random.random(shape) < 0.5, patches == 1)


def documents(*rows):
    """Segment ids `[len(rows), tokens]`, from a list of (id, length) for each row."""
    return np.stack([np.repeat(*zip(*row, strict=True)) for row in rows]).astype(np.int32)


def dropout(rate, seed=0):
    return {"dropout_rate": rate, "dropout_key": np.array([0, seed], np.uint32)}


def packed(cu_seqlens_q, cu_seqlens_k=None, *, tokens=None, **rest):
    """`tokens` gives the rows of q and of k, where the last sequence does not end them."""
    q_tokens, kv_tokens = tokens or (cu_seqlens_q[-1], (cu_seqlens_k or cu_seqlens_q)[-1])
    return _draw((q_tokens,), (kv_tokens,), cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, **rest)


def _draw(q_rows, kv_rows, *, heads=(1, 1), dims=(64, 64), dtype=jnp.bfloat16, lse_gradient=False, **options):
    """Standard normal arrays. `heads` is for q and for k, and `dims` for q and for v."""
    random = np.random.default_rng(0)

    def normal(*shape):
        return random.standard_normal(shape, np.float32)

    q, k = normal(*q_rows, heads[0], dims[0]), normal(*kv_rows, heads[1], dims[0])
    d_out, v = normal(*q_rows, heads[0], dims[1]), normal(*kv_rows, heads[1], dims[1])
    d_lse = normal(*q_rows, heads[0]) if lse_gradient else None
    options = {name: x for name, x in options.items() if x is not None}
    return Problem(*(x.astype(dtype) for x in (q, k, v, d_out)), d_lse, options)


def latent(problem):
    """The same problem, but that its values are the keys' first columns."""
    return dataclasses.replace(problem, v=None).with_options(v_dim=problem.v.shape[-1])


def in_fp8(problem):
    """The forward alone, on inputs in e4m3 that use much of its range, with descales that differ by head."""
    q, options = problem.q, problem.options
    sequences = (len(options["cu_seqlens_q"]) - 1,) if "cu_seqlens_q" in options else q.shape[:-3]
    descales = np.random.default_rng(1).uniform(0.5, 1.5, (3, *sequences, problem.k.shape[-2])) / 64
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), descales.astype(np.float32), strict=True))
    arrays = jax.tree.map(lambda x: (np.float32(64) * x).clip(-448, 448).astype(FP8), problem.arrays[:3])
    return Problem(*arrays, None, None, descales | options)


def check(problem, backend):
    """Runs a problem with NaN in all its padding, judges the results, and returns them."""
    results = run(poisoned(problem), backend)
    judge(problem, results)
    return results


def judge(problem, results):
    """Asserts that results are accurate and of the right dtypes, and exactly 0 where they must be."""
    assert results["out"].dtype == out_dtype(problem)
    assert results["lse"].dtype == np.float32
    gradients = () if problem.d_out is None else ("dq", "dk") if problem.v is None else ("dq", "dk", "dv")
    assert all(results[name].dtype == problem.q.dtype for name in gradients)
    assert_accurate(results, *problem.arrays, **_as_arrays(problem.options))
    for name in problem.options.get("learn", ()):
        assert results[f"d_{name}"].dtype == problem.options[name].dtype
    no_key, (_, kv_padding) = results["lse"] == -np.inf, padding(problem)
    for name, rows in (("out", no_key), ("dq", no_key), ("dk", kv_padding), ("dv", kv_padding)):
        if name in ("out", *gradients):
            assert (results[name][rows] == 0).all(), f"{name} is not exactly 0 in a row that takes no part"


def out_dtype(problem):
    return problem.options.get("out_dtype", jnp.bfloat16 if problem.q.dtype == FP8 else problem.q.dtype)


def run(problem, backend):
    """The results "out", "lse", "dq", "dk" and "dv", as NumPy arrays."""
    program, arguments = compile_problem(problem, backend)
    arguments = jax.block_until_ready(jax.device_put(arguments))
    _dirty_free_memory(program)
    return jax.device_get(program(*arguments))


def compile_problem(problem, backend):
    """The compiled forward and backward, and its arguments."""
    static, arguments = split_arguments(problem, backend)
    return forward_and_backward.lower(static, *arguments).compile(), arguments


def split_arguments(problem, backend):
    """The static argument of `forward_and_backward`, and the others."""

    def is_static(name, x):
        plain = all(type(leaf) in (int, float) for leaf in jax.tree.leaves(x))
        return name in STATIC or (name in ("scale", "window") and plain)

    static = tuple((name, x) for name, x in problem.options.items() if is_static(name, x))
    traced = _as_arrays({name: x for name, x in problem.options.items() if not is_static(name, x)})
    return (*static, ("backend", backend)), (problem.arrays, traced)


@functools.partial(jax.jit, static_argnums=0)
def forward_and_backward(static, arrays, traced):
    return differentiate(function_for(traced), *arrays, **dict(static), **traced)


def function_for(options):
    """The public function that takes such options."""
    if "page_table" in options:
        return jaxflash.paged_attention
    if "block_indices" in options:
        return jaxflash.selection_attention
    return jaxflash.varlen_attention if "cu_seqlens_q" in options else jaxflash.attention


def _as_arrays(options):
    return {name: np.asarray(x, np.int32) if isinstance(x, list) else x for name, x in options.items()}


def _dirty_free_memory(program):
    """Fills with NaN, and frees, the blocks that the allocator is likely to hand to the program next."""
    sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(program.out_info)]
    sizes.append(program.memory_analysis().temp_size_in_bytes)
    for block in jax.block_until_ready([jax.device_put(np.full(size, 0xFF, np.uint8)) for size in sizes]):
        block.delete()


def padding(problem):
    """Which rows of q, and which of k, take no part."""

    def outside(rows, offsets, starts, lengths):
        starts, lengths = problem.options.get(starts, 0), problem.options.get(lengths, rows[-1])
        index = np.arange(rows[-1])
        if offsets is None:
            exists = (np.expand_dims(starts, -1) <= index) & (index < np.expand_dims(lengths, -1))
            return np.broadcast_to(~exists, rows)
        within = index[:, None] - np.asarray(offsets[:-1], int)
        return ~((np.maximum(starts, 0) <= within) & (within < np.minimum(lengths, np.diff(offsets)))).any(1)

    cu_q = problem.options.get("cu_seqlens_q")
    cu_k = problem.options.get("cu_seqlens_k", cu_q)
    q_padding = outside(problem.q.shape[:-2], cu_q, None, "q_lengths")
    kv_padding = outside(problem.k.shape[:-2], cu_k, "kv_starts", "kv_lengths")
    if (ids := problem.options.get("segment_ids")) is not None:
        q_ids, kv_ids = map(np.asarray, ids if isinstance(ids, tuple) else (ids, ids))
        q_padding, kv_padding = q_padding | (q_ids < 0), kv_padding | (kv_ids < 0)
    if isinstance(mask := problem.options.get("mask"), np.ndarray) and mask.shape[-2:-1] in ((), (1,)):
        kv_padding = kv_padding | ~np.array(mask, ndmin=3).any((-3, -2))
    return q_padding, kv_padding


def poisoned(problem, rows=None):
    """A copy with NaN in the given rows of the query side and of the key side, by default the padding."""
    q_rows, kv_rows = rows or padding(problem)
    arrays = [None if x is None else x.copy() for x in problem.arrays]
    for x, side in zip(arrays, (q_rows, kv_rows, kv_rows, q_rows, q_rows), strict=True):
        if x is not None:
            x[side] = np.nan
    options = dict(problem.options)
    if "bias" in options:
        hidden = q_rows[..., None, :, None] | kv_rows[..., None, None, :]
        shape = (1,) * (hidden.ndim - options["bias"].ndim) + options["bias"].shape
        unused = hidden.all(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)
        options["bias"] = options["bias"].copy()
        options["bias"].reshape(shape)[np.broadcast_to(unused, shape)] = np.nan
    return Problem(*arrays, options)
