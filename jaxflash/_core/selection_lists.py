"""The blocks of keys that each query has chosen, in the two forms that kernels read.

Both are made in plain JAX, for every kernel set. `selected` goes from a query to its blocks, and
`Choosers` from a block to its queries. Offsets must be `tidy`, so that every row has one owner.
For direct launch, `torch_bridge` makes the same lists in a module of this name.

    selected   query 0: 0    query 1: 0 1    query 2: 1
    Choosers   queries = 0 1 | 1 2    starts = 0 2 4
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._core.block_lists import first_tile
from jaxflash._core.seqlens import FAR
from jaxflash._core.spec import Extras, Spec

NONE = FAR  # Fills a query's list behind its last block.
FEW = 32  # Up to so many choices, comparing each with each is cheaper than sorting.


class Choosers(NamedTuple):
    """The queries that chose each block, in int32.

    Block `b` of the sequence with `number`, whose keys begin at row `first`, has the list
    `n = first_tile(first, number, block_size) + b`, or `n = b` in a dense call.

    Attributes:
        starts: `[batch, kv_heads, lists + 1]`. List `n` reaches from `starts[n]` up to `starts[n + 1]`.
        queries: `[batch, kv_heads, q_rows * choices]`. Each list ascends, and counts from its sequence's
            first query. What follows the last list means nothing.
    """

    starts: jax.Array
    queries: jax.Array


class Owners(NamedTuple):
    """For each row, its sequence's number, first row and length. A spare row has length 0."""

    number: jax.Array
    first: jax.Array
    length: jax.Array


def is_gathered(spec: Spec, dim: int, v_dim: int) -> bool:
    """Whether each token gathers its own keys. If not, tokens share a tile, and their lists must ascend.

    A gathered list may come in any order, with entries anywhere that name no block that the token sees.
    """
    return spec.paging is not None or spec.block_size not in (16, 32, 64) or max(dim, v_dim) > 256


def tidy(offsets: jax.Array, rows: int) -> jax.Array:
    """Offsets that lie within the array and never fall."""
    return lax.cummax(jnp.clip(offsets, 0, rows), axis=offsets.ndim - 1)


def owners(offsets: jax.Array, rows: int) -> Owners:
    """From offsets `[..., sequences + 1]` to arrays `[..., rows]`."""
    passed = _count_below(offsets, lax.iota(jnp.int32, rows) + 1)
    number = jnp.maximum(passed - 1, 0)
    first, end = _take(offsets, number), _take(offsets, passed)
    return Owners(number, first, end - first)


def selected(
    spec: Spec, indices: jax.Array, counts: jax.Array | None, extras: Extras, kv_rows: int
) -> jax.Array:
    """`Extras.selected`: each query's distinct blocks in ascending order, and then `NONE`.

    A block stays only if the query sees one of its keys. But with `Spec.assume_unique`, which only a call
    that `is_gathered` has, the indices stay as they are, and those behind the count become `NONE`.

    Args:
        indices: int32 `[..., q_rows, kv_heads, choices]`.
        counts: int32, which broadcasts to `[..., q_rows, kv_heads]`, or None for all the choices.
        extras: has both offsets, `[sequences + 1]`, in a packed call.
    """
    assert spec.block_size is not None
    if spec.assume_unique:
        return _listed(spec, indices, counts, NONE)
    seen = _keys_seen(spec, extras, indices.shape[-3], kv_rows)[:, None, None]
    reach = lax.optimization_barrier(-(-seen // (spec.block_size * spec.block_parts)))
    blocks = _listed(spec, indices, counts, reach)
    if spec.block_parts == 1:
        return blocks
    # Only the last block of a list can have parts that are out of sight, so `NONE` still comes last.
    parts = jnp.stack([blocks * spec.block_parts + part for part in range(spec.block_parts)], axis=-1)
    parts = parts.reshape(*blocks.shape[:-1], blocks.shape[-1] * spec.block_parts)
    return jnp.where(parts < -(-seen // spec.block_size), parts, NONE)


def over_cache(spec: Spec, indices: jax.Array, counts: jax.Array | None) -> jax.Array:
    """`selected` for a paged call. Which of the blocks a query sees is left to the kernels."""
    return _listed(spec, indices, counts, NONE)


def _listed(spec: Spec, indices: jax.Array, counts: jax.Array | None, reach: jax.Array | int) -> jax.Array:
    """The distinct indices from 0 up to `reach`, sorted. With `Spec.assume_unique`, it only counts."""
    if (choices := indices.shape[-1]) == 0:
        return jnp.pad(indices, [(0, 0)] * (indices.ndim - 1) + [(0, 1)], constant_values=NONE)
    if counts is not None:
        counted = lax.iota(jnp.int32, choices).reshape((1,) * counts.ndim + (-1,)) < counts[..., None]
        indices = jnp.where(counted, indices, NONE)
    if spec.assume_unique:
        return indices
    return (_by_comparing if choices <= FEW else _by_sorting)(indices, (indices >= 0) & (indices < reach))


def _keys_seen(spec: Spec, extras: Extras, q_rows: int, kv_rows: int) -> jax.Array:
    """How many of its sequence's keys each query sees, `[..., q_rows]`. For none it may be negative."""
    keys, end = jnp.full(q_rows, kv_rows, jnp.int32), jnp.int32(q_rows)
    if extras.packed:
        number, first, length = owners(extras.cu_seqlens_q, q_rows)
        keys, end = length, first + length
        if extras.cu_seqlens_k is not extras.cu_seqlens_q:
            before, behind = (_take(extras.cu_seqlens_k, number + side) for side in range(2))
            keys = jnp.where(length > 0, behind - before, 0)
    row = lax.broadcasted_iota(jnp.int32, keys.shape, keys.ndim - 1)
    return keys - jnp.maximum(end - 1 - row, 0) if spec.causal else keys


def _by_comparing(indices: jax.Array, wanted: jax.Array) -> jax.Array:
    """Three fused kernels. Reducing the last axis but one gives each result a short loop in one thread."""
    pairs = (1,) * (indices.ndim - 1) + indices.shape[-1:] * 2
    other, slot = (lax.broadcasted_iota(jnp.int32, pairs, len(pairs) - back) for back in (2, 1))
    repeated = ((indices[..., None] == indices[..., None, :]) & (other < slot)).any(axis=-2)
    blocks = jnp.where(wanted & ~repeated, indices, NONE)
    ranks = (blocks[..., None] < blocks[..., None, :]).sum(axis=-2, dtype=jnp.int32)
    return jnp.where(ranks[..., None] == slot, blocks[..., None], NONE).min(axis=-2)


def _by_sorting(indices: jax.Array, wanted: jax.Array) -> jax.Array:
    blocks = jnp.sort(jnp.where(wanted, indices, NONE), stable=False)
    before = jnp.pad(blocks[..., :-1], [(0, 0)] * (blocks.ndim - 1) + [(1, 0)], constant_values=-1)
    return jnp.sort(jnp.where(blocks == before, NONE, blocks), stable=False)


def list_count(spec: Spec, extras: Extras, kv_rows: int) -> int:
    """How many lists `Choosers` has for a batch entry and a KV head."""
    assert spec.block_size is not None
    return kv_rows // spec.block_size + extras.sequences if extras.packed else -(-kv_rows // spec.block_size)


def choosers(spec: Spec, extras: Extras, kv_rows: int) -> Choosers:
    """Inverts `extras.selected`, for the kernel that makes dK and dV."""
    assert spec.block_size is not None
    blocks, lists = extras.selected, list_count(spec, extras, kv_rows)
    batch, q_rows, kv_heads, choices = blocks.shape
    if spec.assume_unique:  # The lists are the caller's own.
        reach = -(-_keys_seen(spec, extras, q_rows, kv_rows) // spec.block_size)
        blocks = jnp.where((blocks >= 0) & (blocks < jnp.atleast_2d(reach)[..., None, None]), blocks, NONE)
    query, own_list = lax.iota(jnp.int32, q_rows)[None], blocks
    if extras.packed:
        number, first, _ = owners(extras.cu_seqlens_q, q_rows)
        first_list = first_tile(_take(extras.cu_seqlens_k, number), number, spec.block_size)
        query, first_list = lax.optimization_barrier((query - first, first_list))
        own_list += first_list[..., None, None]

    # One flat sort, since a batched one would give each head a single SM. Unused choices get
    # a last list in each head, so every head keeps its share of the result. Narrow keys halve the passes.
    shape = batch, kv_heads, lists + 1
    key_type = jnp.uint16 if math.prod(shape) <= 1 << 16 else jnp.uint32
    names = lax.iota(jnp.int32, math.prod(shape)).reshape(shape)
    keys = (names[:, None, :, :1] + jnp.minimum(own_list, lists)).astype(key_type)
    values = jnp.broadcast_to(query[..., None, None], blocks.shape)
    keys, queries = (
        x.reshape(batch, kv_heads, q_rows * choices)
        for x in lax.sort_key_val(keys.ravel(), values.ravel(), is_stable=True)
    )
    return Choosers(_count_below(keys, names.astype(key_type)), queries)


def _take(x: jax.Array, index: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, index, axis=-1, mode="clip")


def _count_below(rising: jax.Array, values: jax.Array) -> jax.Array:
    """How many entries along the last axis are less than each value, by an unrolled binary search."""
    size = rising.shape[-1]
    count = jnp.zeros((*rising.shape[:-1], values.shape[-1]), jnp.int32)
    for bit in reversed(range(size.bit_length())):
        count += (_take(rising, count + ((1 << bit) - 1)) < values).astype(jnp.int32) << bit
    return jnp.minimum(count, size)
