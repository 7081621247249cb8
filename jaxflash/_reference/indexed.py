"""The oracles of paged and selection attention, which reduce their calls to `reference`."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxflash._base.indices import to_int32
from jaxflash._base.promotion import standard_promotion
from jaxflash._core.keywords import SelectionOptions, with_keywords
from jaxflash._reference.dense import as_arrays, reference, wide_dtype


@standard_promotion()
def paged_reference(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike | None,
    page_table: Any,
    kv_lengths: Any,
    *,
    cu_seqlens_q: Any = None,
    kv_starts: Any = None,
    plan: Any = None,
    batch_invariant: bool = False,
    v_dim: int | None = None,
    block_indices: Any = None,
    block_counts: Any = None,
    block_size: int = 64,
    assume_unique: bool = False,
    k_descale: ArrayLike | None = None,
    v_descale: ArrayLike | None = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """What `paged_attention` computes, in plain `jax.numpy`. It takes the same options.

    Unless q is fp8, the cache is descaled and rounded to its dtype. Pass q in float32 or float64 to get a
    ground truth. `plan`, `batch_invariant` and `assume_unique` have no effect. With `cu_seqlens_q` it takes
    memory for every sequence to have all the queries.
    """
    q, k_pages = jnp.asarray(q), jnp.asarray(k_pages)
    if v_pages is None and k_pages.ndim == 5:
        k_pages, v_pages = k_pages
    elif v_pages is None:
        v_pages, v_descale = k_pages[..., :v_dim], k_descale if v_descale is None else v_descale
    if q.dtype == jnp.float8_e4m3fn:
        options |= {"k_descale": k_descale, "v_descale": v_descale}
        k_descale = v_descale = None
    sequences = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    table = jnp.arange(sequences) if page_table is None else jnp.asarray(page_table)
    table = table[:, None] if table.ndim == 1 else table
    pages, page_size, kv_heads, _ = k_pages.shape
    found = ((table >= 0) & (table < pages)).repeat(page_size, axis=1)  # [sequences, keys]

    def gathered(x: Any, descale: Any) -> jax.Array:
        x = jnp.asarray(x).astype(wide_dtype(q))
        x = jnp.pad(x, [(0, 1), (0, 0), (0, 0), (0, 0)])[table.clip(0, pages)]
        x = jnp.where(found[..., None, None], x.reshape(*found.shape, *x.shape[-2:]), 0)
        if descale is not None:
            x *= jnp.broadcast_to(jnp.asarray(descale, x.dtype), (sequences, kv_heads))[:, None, :, None]
        return x.astype(q.dtype)

    if cu_seqlens_q is None:
        queries, q_lengths = q, jnp.full(sequences, q.shape[1])
    else:
        offsets, token = jnp.asarray(cu_seqlens_q).clip(0, len(q)), jnp.arange(len(q))
        rows, q_lengths = offsets[:-1, None] + token, jnp.diff(offsets)
        queries = q.at[rows].get(mode="fill", fill_value=0)
    if block_indices is not None:
        indices, blocks = _counted(block_indices, block_counts), jnp.arange(found.shape[1]) // block_size
        indices = indices if cu_seqlens_q is None else indices.at[rows].get(mode="fill", fill_value=-1)
        options["mask"] = _chosen(indices, None, blocks, q.shape[-2] // max(kv_heads, 1))
    kv_lengths = jnp.asarray(kv_lengths).clip(0, found.shape[1])
    out, lse = reference(
        queries,
        gathered(k_pages, k_descale),
        gathered(v_pages, v_descale),
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        kv_starts=kv_starts,
        q_offset=kv_lengths - q_lengths,
        segment_ids=(jnp.ones(queries.shape[:2], int), found.astype(int)),  # Hides the missing pages.
        return_lse=True,
        **options,
    )
    if cu_seqlens_q is not None:
        rows = jnp.where(token < q_lengths[:, None], rows, len(q))
        out, lse = (
            jnp.full(x.shape[1:], spare, x.dtype).at[rows].set(x, mode="drop")
            for x, spare in ((out, 0), (lse, -jnp.inf))
        )
    return (out, lse) if return_lse else out


@with_keywords
@standard_promotion()
def selection_reference(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    block_indices: Any,
    block_counts: Any,
    cu_seqlens: Any = None,
    *,
    block_size: int = 64,
    v_dim: int | None = None,
    scale: ArrayLike | None = None,
    return_lse: bool = False,
    return_stats: bool = False,
    **options: Unpack[SelectionOptions[ArrayLike, DTypeLike]],
) -> Any:
    """What `selection_attention` computes, in plain `jax.numpy` and quadratic memory.

    Spare tokens may hold NaN, but unlike in the kernels a NaN within one sequence spreads to the others.
    """
    q, k, v = as_arrays(q, k, v, v_dim, {})
    queries, keys, group = q.shape[-3], k.shape[-3], q.shape[-2] // max(k.shape[-2], 1)
    i, j = jnp.arange(queries), jnp.arange(keys)
    position, visible, q_exists = (
        i + (keys - queries),
        jnp.ones((queries, keys), bool),
        jnp.ones(queries, bool),
    )
    if cu_seqlens is not None:
        cu_q = jnp.asarray(cu_seqlens)
        cu_k = cu_q if (given := options.get("cu_seqlens_k")) is None else jnp.asarray(given)
        q_member = (cu_q[:-1] <= i[:, None]) & (i[:, None] < cu_q[1:])  # [q_tokens, sequences]
        kv_member = (cu_k[:-1] <= j[:, None]) & (j[:, None] < cu_k[1:])  # [kv_tokens, sequences]
        visible, q_exists = (q_member[:, None] & kv_member).any(axis=-1), q_member.any(axis=1)
        q = jnp.where(q_exists[:, None, None], q, 0)
        k, v = (jnp.where(kv_member.any(axis=1)[:, None, None], x, 0) for x in (k, v))
        position = i + jnp.where(q_member, jnp.diff(cu_k) - cu_q[1:], 0).sum(axis=1)
        j -= jnp.where(kv_member, cu_k[:-1], 0).sum(axis=1)
    if options.get("causal"):
        visible &= j <= position[:, None]
    visible &= _chosen(block_indices, block_counts, j // block_size, group)

    sinks = options.get("sinks")
    rest: dict[str, Any] = dict(scale=scale, sinks=sinks, out_dtype=options.get("out_dtype"))
    out, lse = reference(q, k, v, mask=visible, return_lse=True, **rest)
    lse = jnp.where(q_exists[:, None], lse, -jnp.inf)
    if not return_stats:
        return (out, lse) if return_lse else out
    qk = jnp.einsum("...qhd,...khd->...hqk", q, k.repeat(group, axis=-2), precision="highest")
    scores = qk.astype(lse.dtype) * (max(q.shape[-1], 1) ** -0.5 if scale is None else scale)
    scores = jnp.where(visible, scores, -jnp.inf).swapaxes(-2, -3)
    if sinks is not None:
        sink = jnp.where(q_exists[:, None], jnp.asarray(sinks, lse.dtype), -jnp.inf)
        scores = jnp.concatenate([scores, jnp.broadcast_to(sink, lse.shape)[..., None]], axis=-1)
    row_max = jax.lax.stop_gradient(scores.max(axis=-1, keepdims=True, initial=-jnp.inf))
    row_sum = jnp.exp(scores - jnp.where(row_max == -jnp.inf, 0, row_max)).sum(axis=-1, keepdims=True)
    return out, row_max, row_sum


def _chosen(indices: Any, counts: Any, blocks: jax.Array, group: int) -> jax.Array:
    """Whether each query has chosen each key, `[*batch, heads, queries, keys]`. `blocks` is `[keys]`."""
    indices = _counted(indices, counts)
    places = *jnp.indices(indices.shape, sparse=True)[:-1], jnp.where(indices < 0, len(blocks), indices)
    chosen = jnp.zeros((*indices.shape[:-1], len(blocks)), bool).at[places].set(True, mode="drop")
    return chosen[..., blocks].repeat(group, axis=-2).swapaxes(-2, -3)


def _counted(indices: Any, counts: Any) -> jax.Array:
    """The indices in int32, with -1 behind the counts. Those that are too wide do not wrap."""
    indices = jnp.asarray(to_int32(indices if isinstance(indices, jax.Array) else np.asarray(indices)))
    if counts is None:
        return indices
    return jnp.where(jnp.arange(indices.shape[-1]) < jnp.asarray(counts)[..., None], indices, -1)
