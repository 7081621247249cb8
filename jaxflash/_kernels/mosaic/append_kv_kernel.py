"""`append_kv` as one kernel, for launchers that have no XLA to fuse it. It follows `_core/kv_append.py`.

a CTA takes one token, with one head of K and V and a few of Q;  a thread takes one column:
    find the token's page and row;  rotate K and Q;  quantise K and V;  store
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import Shifted
from jaxflash._base.indices import Index, ceil_divide, divide
from jaxflash._core.seqlens import FAR, entry
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.launch import Launch

_QUERY_HEADS = 4  # Of a CTA.


def append(rotary: Any, caches: tuple[Any, Any], tokens: Any) -> tuple[tuple[Any, Any], Any]:
    """Returns the two caches, each `[pages, page_size, kv_heads, dim]` or None, and the rotated queries.

    Args:
        tokens: `Tokens` whose k, v, q, slots and positions begin with two axes, the first being 1 if they are
            packed. The other integers and the descales have an axis of sequences.
    """
    batch, rows, head_groups, _ = tokens.k.shape
    rotated = None
    if tokens.q is not None:
        head_groups = max(head_groups, pl.cdiv(tokens.q.shape[2], _QUERY_HEADS))
        rotated = jax.ShapeDtypeStruct(tokens.q.shape, tokens.q.dtype)
    operands, grid = (rotary, tokens, head_groups), batch * rows * head_groups
    return Launch("jaxflash_append", _append, operands, rotated, caches, grid=grid, overlaps=True).run()


def new_lengths(lengths: Shifted) -> Any:
    """Writes out `[1, sequences]` lengths with their new tokens."""
    return Launch("jaxflash_lengths", _copy, lengths, jax.ShapeDtypeStruct(lengths.shape, jnp.int32)).run()[1]


def _copy(source: Shifted, _: Any, target: Any) -> None:
    (thread, threads), count = ptx.threads(), target.shape[1]

    @pl.loop(0, ceil_divide(count, threads))
    def _one(run: Index) -> None:
        i = run * threads + thread
        ptx.store_value(target, (0, i), entry(source, 0, jnp.minimum(i, count - 1)), i < count)


class _Target(NamedTuple):
    """Where a token goes if it is `live`, and its row of the rotary tables."""

    sequence: Index
    page: Index
    row: Index
    position: Index
    live: Any


def _locate(places: Any, token: tuple[Index, Index], rows: Index, pages: Index, page_size: Index) -> _Target:
    (sequence, row), end, live = token, rows, jnp.bool_(True)
    if (offsets := places.cu_seqlens_q) is not None:
        sequence = jnp.minimum(ptx.last_at_most(offsets, row), offsets.shape[0] - 2)
        end = jnp.clip(offsets[sequence + 1], 0, rows)
        live = (offsets[sequence] <= row) & (row < end)
    if places.slots is None:
        index = jnp.maximum(entry(places.kv_lengths, sequence), 0) - jnp.maximum(end - row, 1)
    else:
        index = entry(places.slots, *token)
    start = 0 if places.kv_starts is None else jnp.maximum(entry(places.kv_starts, sequence), 0)
    live &= index >= start
    position = jnp.where(live, index - start, -1)
    page, row = divide(jnp.maximum(index, 0), page_size)
    if (table := places.page_table) is not None:
        live &= (page < table.shape[1]) & (index < FAR)
        page = entry(table, sequence, jnp.minimum(page, table.shape[1] - 1))
    position = position if places.positions is None else entry(places.positions, *token)
    return _Target(sequence, page, row, position, live & (page >= 0) & (page < pages))


def _append(operands: Any, caches: tuple[Any, Any], rotated: Any) -> None:
    rotary, tokens, head_groups = operands
    (rows, kv_heads), (thread, threads) = tokens.k.shape[1:3], ptx.threads()
    number, head_group = divide(lax.axis_index("cta"), head_groups)
    token, kv_head = divide(number, rows), jnp.minimum(head_group, kv_heads - 1)
    target = _locate(tokens.places, token, rows, *caches[0].shape[:2])
    has_angle = (
        True if tokens.cos is None else (target.position >= 0) & (target.position < tokens.cos.shape[0])
    )

    def read(x: Any, head: Index, column: Index, turns: bool) -> jax.Array:
        head, column = jnp.minimum(head, x.shape[2] - 1), jnp.minimum(column, x.shape[3] - 1)
        value = x[*token, head, column].astype(jnp.float32)
        if not turns or tokens.cos is None:
            return value
        pairs, place = tokens.cos.shape[1], column - rotary.first
        inside = has_angle & (place >= 0) & (place < 2 * pairs)
        pair, second = divide(place, 2) if rotary.interleaved else divide(place, pairs)[::-1]
        sign = jnp.where(inside, 2 * second - 1, 0)
        partner = x[*token, head, column - sign * (1 if rotary.interleaved else pairs)].astype(jnp.float32)
        angle = jnp.where(inside, target.position, 0), jnp.where(inside, pair, 0)
        cos, sin = (table[angle].astype(jnp.float32) for table in (tokens.cos, tokens.sin))
        return jnp.where(inside, value * cos + sign.astype(jnp.float32) * partner * sin, value)

    def quantised(x: Any, column: Index, turns: bool, descale: Any, dtype: Any) -> jax.Array:
        value, largest = read(x, kv_head, column, turns), float(jnp.finfo(dtype).max)
        finite = jnp.abs(value) < jnp.inf
        if descale is not None:
            value = jnp.where(value == 0, value, value / entry(descale, target.sequence, kv_head))
        exact = x.dtype == dtype and descale is None and not (turns and tokens.cos is not None)
        if exact or dtype == jnp.float32:
            return value
        saturated = jnp.where(jnp.abs(value) > largest, jnp.where(value > 0, largest, -largest), value)
        # e4m3 has no infinity, and the conversion would make one 448.
        return jnp.where(finite, saturated, jnp.nan if dtype == jnp.float8_e4m3fn else value)

    @pl.loop(0, pl.cdiv(max(x.shape[3] for x in caches if x is not None), threads))
    def _(run: Index) -> None:
        """All loads come before the first store, so that they wait for memory together."""
        column, stores = run * threads + thread, []
        streams = zip(
            caches, (tokens.k, tokens.v), (True, False), (tokens.k_descale, tokens.v_descale), strict=True
        )
        for cache, x, turns, descale in streams:
            if cache is not None:
                value = quantised(x, column, turns, descale, cache.dtype)
                wanted = target.live & has_angle & (head_group < kv_heads)
                stores.append((cache, (target.page, target.row, kv_head), value, wanted))
        for head in () if rotated is None else (head_group * _QUERY_HEADS + i for i in range(_QUERY_HEADS)):
            stores.append(
                (rotated, (*token, head), read(tokens.q, head, column, True), head < rotated.shape[2])
            )
        for ref, index, value, wanted in stores:
            ptx.store_value(ref, (*index, column), value, wanted & (column < ref.shape[3]))
