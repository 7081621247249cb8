"""`append_kv` in plain JAX: each new token's slot, its rotary embedding and quantisation, and the write."""

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._base.indices import INT32, Shaped, to_int32
from jaxflash._base.promotion import standard_promotion
from jaxflash._core.paging import Paging
from jaxflash._core.seqlens import FAR


class Rotary(NamedTuple):
    """Which columns rotary embedding turns together.

    Attributes:
        interleaved: whether pairs are neighbours. If not, one half of the columns pairs with the other.
        first: the first column that turns.
    """

    interleaved: bool
    first: int

    def turn(self, x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        """Rotates `[tokens, heads, dim]` by angles of `[tokens, pairs]`, in float32."""
        pairs = cos.shape[-1]
        x, cos, sin = (each.astype(jnp.float32) for each in (x, cos[:, None], sin[:, None]))
        before, turning, after = jnp.split(x, (self.first, self.first + 2 * pairs), axis=-1)
        axis, split = (3, (pairs, 2)) if self.interleaved else (2, (2, pairs))
        a, b = jnp.unstack(turning.reshape(*x.shape[:2], *split), axis=axis)
        turned = jnp.stack([a * cos - b * sin, b * cos + a * sin], axis=axis)
        return jnp.concatenate([before, turned.reshape(turning.shape), after], axis=-1)


class AppendSpec(NamedTuple):
    """What is static about an append. `dtype` is the cache's."""

    paging: Paging
    dtype: np.dtype
    rotary: Rotary


class Places[T](NamedTuple):
    """The integers that say where each new token goes, as `append_kv` takes them. None means absent."""

    page_table: T | None = None  # [sequences, pages]
    kv_lengths: T | None = None  # [sequences], with the new tokens.
    cu_seqlens_q: T | None = None  # [sequences + 1]
    kv_starts: T | None = None  # [sequences]
    slots: T | None = None  # [*tokens], each `page * page_size + row`.
    positions: T | None = None  # [*tokens], the rows of `cos` and `sin`.


class Tokens[T](NamedTuple):
    """The new tokens, and all that changes them on their way into the cache.

    `*tokens` is `[sequences, q_len]`, or one axis if they are packed. `T` is JAX's array or PyTorch's tensor,
    and in a kernel a ref.
    """

    k: T  # [*tokens, kv_heads, dim]
    v: T | None  # [*tokens, kv_heads, v_dim]
    q: T | None  # [*tokens, heads, dim], to be rotated.
    cos: T | None  # [positions, rotary_dim / 2]
    sin: T | None
    k_descale: T | None  # Broadcasts to [sequences, kv_heads].
    v_descale: T | None
    places: Places[T]


def capacity(page_table: Shaped | None, paging: Paging) -> int:
    """How many keys a sequence can have. Without a page table, it has one page."""
    return min(paging.page_size * (1 if page_table is None else math.prod(page_table.shape[1:])), FAR)


def nothing_to_write(places: Places, shape: tuple[int, ...]) -> bool:
    return 0 in shape or (places.cu_seqlens_q is not None and len(places.cu_seqlens_q) == 1)


def locate(xp: ModuleType, places: Places, shape: tuple[int, ...]) -> tuple[Any, Any, Any, Any]:
    """For each token: its sequence, its index there or its slot, whether it is live, and its position.

    `xp` is NumPy on the host, and `jax.numpy` on the device.
    """
    token = xp.arange(math.prod(shape), dtype=np.int32)
    if places.cu_seqlens_q is None:
        sequence = token // shape[-1]
        end, live = (sequence + 1) * shape[-1], True
    else:
        offsets = to_int32(places.cu_seqlens_q).clip(0, len(token))
        sequence = (offsets[1:-1] <= token[:, None]).sum(1, dtype=np.int32)
        end = offsets[sequence + 1]
        live = (offsets[sequence] <= token) & (token < end)

    def of_sequence(x: Any) -> Any:
        x = to_int32(x).clip(0, INT32.max)
        return x.reshape(()) if x.size == 1 else x[sequence]

    if places.slots is None:
        index = of_sequence(places.kv_lengths) - xp.maximum(end - token, 1)
    else:
        index = to_int32(places.slots).ravel()
    start = 0 if places.kv_starts is None else of_sequence(places.kv_starts)
    live &= index >= start
    if places.positions is None:
        return sequence, index, live, xp.where(live, index - start, -1)
    return sequence, index, live, xp.broadcast_to(to_int32(places.positions), shape).ravel()


def prepare(layout: AppendSpec, tokens: Tokens[jax.Array]) -> tuple[jax.Array, jax.Array, Any, Any]:
    """Each token's slot, or -1 to skip it, its key and value as the cache will hold them, and the queries."""
    paging, places, shape = layout.paging, tokens.places, tokens.k.shape[:-2]
    k, v, q = jax.tree.map(lambda x: jax.lax.collapse(x, 0, x.ndim - 2), tokens[:3])
    if nothing_to_write(places, shape):
        k, v = jax.tree.map(lambda x: x.astype(layout.dtype), (k, v))
        return jnp.full(len(k), -1), k, v, tokens.q
    sequence, index, live, position = locate(jnp, places, shape)
    slot = index
    if places.slots is None:
        table, room = places.page_table, capacity(places.page_table, paging)
        page = sequence
        if table is not None and room:
            page = to_int32(table.reshape(len(table), -1)[sequence, paging.column(index.clip(0, room - 1))])
        slot, live = paging.row(page, index), live & (index < room)
    live &= (slot >= 0) & (slot < paging.pages * paging.page_size)

    if tokens.cos is not None and tokens.sin is not None:
        has_angle = (position >= 0) & (position < len(tokens.cos))
        cos, sin = (x[jnp.where(has_angle, position, 0)] for x in (tokens.cos, tokens.sin))
        k, live = layout.rotary.turn(k, cos, sin), live & has_angle
        if tokens.q is not None:
            turned = layout.rotary.turn(q, cos, sin).astype(q.dtype)
            q = jnp.where(has_angle[:, None, None], turned, q).reshape(tokens.q.shape)
    k = _quantise(k, tokens.k_descale, sequence, layout.dtype)
    v = None if v is None else _quantise(v, tokens.v_descale, sequence, layout.dtype)
    return jnp.where(live, slot, -1), k, v, q


def _quantise(x: jax.Array, descale: jax.Array | None, sequence: jax.Array, dtype: np.dtype) -> jax.Array:
    finite = jnp.isfinite(x)
    if descale is not None:
        descale = jnp.atleast_2d(descale).astype(jnp.float32)
        descale = descale if len(descale) == 1 else descale[sequence]
        x = x.astype(jnp.float32)
        x = jnp.where(x == 0, x, x / descale[..., None])  # A head of zeros may have a descale of 0.
    if x.dtype == dtype:
        return x
    x, largest = x.astype(jnp.float32), float(jnp.finfo(dtype).max)
    not_finite = jnp.nan if dtype == jnp.float8_e4m3fn else x  # e4m3 has no infinity.
    return jnp.where(finite, x.clip(-largest, largest), not_finite).astype(dtype)


@functools.partial(jax.jit, static_argnums=0)
@standard_promotion()
def append(
    layout: AppendSpec, k_pages: jax.Array, v_pages: Any, tokens: Tokens[jax.Array]
) -> tuple[Any, Any, Any]:
    slot, k, v, q = prepare(layout, tokens)
    if layout.paging.fused:
        return _write(_write(k_pages, (0,), slot, k), (1,), slot, v), None, q
    return _write(k_pages, (), slot, k), None if v is None else _write(v_pages, (), slot, v), q


def _write(cache: jax.Array, half: tuple[int, ...], slot: jax.Array, rows: jax.Array) -> jax.Array:
    """Sets `cache[*half, page, row]` for each slot that is not -1. No index counts elements."""
    if not (cache.size and rows.size):
        return cache
    page, row = jnp.divmod(slot, cache.shape[-3])

    def scatter(cache: jax.Array) -> jax.Array:
        beyond = cache.shape[-4] + jnp.arange(len(slot))
        at = cache.at[*half, jnp.where(slot < 0, beyond, page), row]
        return at.set(rows, mode="drop", unique_indices=True)

    def one_by_one(cache: jax.Array) -> jax.Array:
        live_first = jnp.argsort(slot < 0)

        def write(i: jax.Array, cache: jax.Array) -> jax.Array:
            token = live_first[i]
            corner = [jnp.asarray(x, jnp.int32) for x in (*half, page[token], row[token], 0, 0)]
            return jax.lax.dynamic_update_slice(cache, jnp.array(rows[token], ndmin=cache.ndim), corner)

        return jax.lax.fori_loop(0, (slot >= 0).sum(), write, cache)

    # To scatter fp8 on a CPU, XLA would convert the whole cache and back.
    if cache.dtype == jnp.float8_e4m3fn:
        return jax.lax.platform_dependent(cache, cpu=one_by_one, default=scatter)
    return scatter(cache)
