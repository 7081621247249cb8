"""Writes new keys and values into the cache of `paged_attention`."""

import functools
import math
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash._api.checks import arguments, pages
from jaxflash._api.checks.arguments import Integers, as_array, count, dtype_of, flag, take
from jaxflash._api.checks.lengths import check_any_in_use, check_on_host, check_values, debugging
from jaxflash._base.indices import to_int32
from jaxflash._core import kv_append
from jaxflash._core.keywords import AppendOptions, with_keywords
from jaxflash._core.kv_append import AppendSpec, Places, Rotary, Tokens
from jaxflash._core.paging import Paging
from jaxflash._core.spec import Extras


@with_keywords
def append_kv(
    k: ArrayLike,
    v: ArrayLike | None,
    k_pages: ArrayLike,
    v_pages: ArrayLike | None,
    page_table: Integers | None = None,
    kv_lengths: Integers | None = None,
    **options: Unpack[AppendOptions[ArrayLike]],
) -> Any:
    """Returns the cache with new tokens in it. Under a `jit` that donates the cache, nothing is copied.

    The new tokens are each sequence's last, so this and `paged_attention` take the same `page_table`,
    `kv_lengths`, `cu_seqlens_q`, `kv_starts` and descales. A page, slot or position out of range raises
    if the host knows it, and else drops its token. New lengths, tables and slots compile nothing.

    Args:
        k: `[sequences, new, kv_heads, dim]`, or packed as `[tokens, kv_heads, dim]`, in bfloat16, float16
            or float32.
        v: the same with `v_dim`. None for a latent cache, whose keys hold the values.
        k_pages: `[pages, page_size, kv_heads, dim]`, in one of those dtypes or float8_e4m3fn.
        v_pages, page_table: as in `paged_attention`.
        kv_lengths: `[sequences]`. How many keys each has, the new ones included. 0 skips a sequence.
        cu_seqlens_q: `[sequences + 1]`. Sequence `s` has the packed tokens from `cu_seqlens_q[s]` up to
            `cu_seqlens_q[s + 1]`. Tokens of no sequence are skipped.
        kv_starts: `[sequences]`. Tokens before this index are padding and are skipped, and positions
            count from it.
        slots: in place of the table and the lengths, each token's `page * page_size + row`. A negative one
            skips the token.
        q: queries to rotate as the keys are, shaped as k but for their heads.
        rotary_cos: `[positions, rotary_dim / 2]`. With `rotary_sin`, it turns on rotary embedding.
        rotary_sin: the same shape.
        rotary_interleaved: whether neighbouring columns pair up, as in GPT-J. If not, the first half of
            `rotary_dim` pairs with the second, as in Llama.
        rotary_first_column: the first of the `rotary_dim` columns that turn.
        positions: each token's row of the rotary tables. By default, its index in its sequence less
            `kv_starts`.
        k_descale: broadcasts to `[sequences, kv_heads]`. The cache gets `k / k_descale`, which saturates
            at the limits of its dtype if k is finite. An fp8 cache needs it, if only as 1.0.
        v_descale: the same for the values.

    Returns:
        `(k_pages, v_pages)`, the second being None if it was given so. With `q`, the rotated queries
        follow as a third.
    """
    call = append_call(k, v, k_pages, v_pages, page_table=page_table, kv_lengths=kv_lengths, **options)
    return kv_append.append(*call)[: 2 if options.get("q") is None else 3]


def append_call(
    k: Any, v: Any, k_pages: Any, v_pages: Any, **options: Any
) -> tuple[AppendSpec, Any, Any, Tokens]:
    """Checks the arguments of `append_kv`."""
    places, descales = take(options, *Places._fields), take(options, "k_descale", "v_descale")
    k, k_pages = as_array("k", k), as_array("k_pages", k_pages)
    optional = {"v": v, "v_pages": v_pages, "q": options.get("q")}
    v, v_pages, q = (None if x is None else as_array(name, x) for name, x in optional.items())
    paging = pages.check_layout(k_pages, v_pages)
    _check_tokens(k, v, q, k_pages, v_pages, paging)
    cos, sin, rotary = _check_rotary(options, k.shape[-1])
    if cos is None and (q is not None or places["positions"] is not None):
        raise ValueError(
            "q and positions serve only rotary embedding, which needs rotary_cos and rotary_sin."
        )
    if cos is not None and places["slots"] is not None and places["positions"] is None:
        raise ValueError("Rotary embedding with slots needs positions, since no lengths tell them.")
    if v is None and descales.pop("v_descale") is not None:
        raise ValueError("A latent cache has no values of its own to scale. Pass k_descale alone.")
    checked, sequences = _check_places(Places(**places), k.shape[:-2], paging)
    checked = _check_values(checked, k.shape[:-2], paging, None if cos is None else cos.shape[0])
    descales = arguments.check_cache_descales(k_pages, descales, (sequences, k.shape[-2]))
    tokens = Tokens(k, v, q, cos, sin, descales.get("k_descale"), descales.get("v_descale"), checked)
    return AppendSpec(paging, dtype_of(k_pages), rotary), k_pages, v_pages, tokens


def _check_tokens(k: Any, v: Any, q: Any, k_pages: Any, v_pages: Any, paging: Paging) -> None:
    if (v is None) != (v_pages is None and not paging.fused):
        raise ValueError(
            "v must be None for a latent cache, which has 4 axes and v_pages=None, and only for that."
        )
    if k.ndim not in (3, 4):
        raise ValueError(
            f"k must be [sequences, new, kv_heads, dim] or [tokens, kv_heads, dim], but has shape {k.shape}."
        )
    kv_heads, dim = k_pages.shape[-2:]
    heads = q.shape[-2] if q is not None and q.ndim == k.ndim else kv_heads
    tails = (kv_heads, dim), (kv_heads, paging.v_dim), (heads, dim)
    for name, x, tail in zip("kvq", (k, v, q), tails, strict=True):
        if x is not None:
            arguments.check_dtype(name, x, fp8=False)
        if x is not None and x.shape != (shape := (*k.shape[:-2], *tail)):
            raise ValueError(f"{name} has shape {x.shape}, but k's tokens and the cache call for {shape}.")


def _check_places(places: Places, shape: tuple[int, ...], paging: Paging) -> tuple[Places, int]:
    """Checks what places new tokens of this `shape` in the cache, and counts the sequences."""
    table, lengths, offsets, starts, slots, positions = places
    if slots is None and lengths is None:
        raise ValueError("append_kv needs kv_lengths or slots to tell where the new tokens go.")
    if slots is not None and any(x is not None for x in (table, lengths, starts)):
        raise ValueError("slots takes the place of page_table, kv_lengths and kv_starts. Leave those out.")
    if offsets is not None and len(shape) == 2:
        raise ValueError(f"With cu_seqlens_q, k must be [tokens, kv_heads, dim], but starts with {shape}.")
    if offsets is None and slots is None and len(shape) == 1:
        raise ValueError("k is [tokens, kv_heads, dim], which needs cu_seqlens_q or slots.")
    if offsets is None:
        sequences = shape[0] if len(shape) == 2 else 1
    else:
        offsets = arguments.offsets("cu_seqlens_q", offsets)
        sequences = offsets.shape[0] - 1
    members = arguments.per_sequence((sequences,), "[sequences]", kv_lengths=lengths, kv_starts=starts)
    members |= arguments.per_sequence(shape, "the tokens of k", slots=slots, positions=positions)
    if slots is not None and members["slots"].size != math.prod(shape):
        raise ValueError(f"slots has shape {members['slots'].shape}, but k has tokens of shape {shape}.")
    table = pages.check_table(table, sequences, paging) if slots is None else None
    return Places(page_table=table, cu_seqlens_q=offsets, **members), sequences


def _check_values(places: Places, shape: tuple[int, ...], paging: Paging, angles: int | None) -> Places:
    """Checks what the host knows, and under `debug_checks` the rest. Narrows the former to int32."""
    lengths = {name: getattr(places, name) for name in ("cu_seqlens_q", "kv_lengths", "kv_starts")}
    check_values(Extras(**lengths), math.prod(shape), kv_append.capacity(places.page_table, paging))
    check = functools.partial(_check_targets, shape, paging, angles)
    check(places)
    if debugging.value and any(isinstance(x, jax.Array) for x in places):
        check_on_host(check, places)
    return Places(*(to_int32(x) if isinstance(x, np.ndarray) else x for x in places))


def _check_targets(shape: tuple[int, ...], paging: Paging, angles: int | None, places: Places) -> None:
    """Checks the slot and the RoPE position of each token that is not known to be skipped."""

    def known(*members: Any) -> bool:
        return all(x is None or isinstance(x, np.ndarray) for x in members)

    def below(limit: int, x: np.ndarray, what: str, meaning: str) -> None:
        if (bad := np.flatnonzero((x < 0) | (x >= limit))).size:
            raise ValueError(f"{what} {x[bad[0]]}, but must lie from 0 to {limit - 1}, the last {meaning}.")

    table, lengths, offsets, starts, slots, positions = places
    if kv_append.nothing_to_write(places, shape):
        return
    if lengths is not None and known(lengths, offsets):
        _check_counted(lengths, shape[-1] if offsets is None else np.diff(offsets))
    if not known(lengths, offsets, starts, slots):
        _check_any_target(paging, angles, places)
        return
    sequence, index, live, position = kv_append.locate(np, places._replace(positions=None), shape)
    if slots is not None:
        below(paging.pages * paging.page_size, slots.ravel()[live], "slots holds", "slot of the cache")
        _check_distinct("slots", index[live], paging)
    elif table is not None and known(table) and live.any():
        column, row = np.divmod(index[live], paging.page_size)
        used = table.reshape(len(table), -1)[sequence[live], column]
        below(paging.pages, used, "page_table sends a new token to page", "page of the cache")
        _check_distinct("page_table", used.astype(np.int64) * paging.page_size + row, paging)
    if angles is not None and known(positions):
        position = position if positions is None else np.broadcast_to(positions, shape).ravel()
        below(angles, position[live], "A new token has position", "row of rotary_cos")


def _check_counted(lengths: np.ndarray, new: Any) -> None:
    lengths, new = np.broadcast_arrays(np.atleast_1d(lengths), new)
    if (bad := (lengths > 0) & (lengths < new)).any():
        raise ValueError(
            f"kv_lengths holds {lengths[bad][0]} for a sequence with {new[bad][0]} new tokens, but must "
            "count those too. Only an idle sequence, which writes nothing, may have 0."
        )


def _check_distinct(name: str, slots: np.ndarray, paging: Paging) -> None:
    slots = np.sort(slots)
    if (shared := slots[1:][slots[1:] == slots[:-1]]).size:
        page, row = divmod(int(shared[0]), paging.page_size)
        raise ValueError(
            f"{name} sends two new tokens to slot {shared[0]}, which is row {row} of page {page}. Each "
            "needs a slot of its own."
        )


def _check_any_target(paging: Paging, angles: int | None, places: Places) -> None:
    """Checks the range of pages, slots and positions, if only the device knows which tokens are skipped."""
    if isinstance(places.page_table, np.ndarray):
        check_any_in_use("page_table", places.page_table, paging.pages, "page of the cache")
    if isinstance(places.slots, np.ndarray):
        slots = places.slots[places.slots >= 0]
        check_any_in_use("slots", slots, paging.pages * paging.page_size, "slot of the cache")
        _check_distinct("slots", slots, paging)
    if angles is not None and isinstance(places.positions, np.ndarray):
        check_any_in_use("positions", places.positions, angles, "row of rotary_cos")


def _check_rotary(options: dict[str, Any], dim: int) -> tuple[Any, Any, Rotary]:
    """RoPE's cos and sin, which may both be None, and how they apply to a head of `dim` columns."""
    cos, sin, first = (
        options.get("rotary_cos"),
        options.get("rotary_sin"),
        options.get("rotary_first_column", 0),
    )
    interleaved = flag("rotary_interleaved", options.get("rotary_interleaved", False))
    rotary = Rotary(interleaved, count("rotary_first_column", first, 0))
    if cos is None and sin is None:
        return None, None, rotary
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin must come together, but one is None.")
    cos, sin = as_array("rotary_cos", cos), as_array("rotary_sin", sin)
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (cos, sin)):
        raise TypeError(f"rotary_cos and rotary_sin must hold floats, but have {cos.dtype} and {sin.dtype}.")
    if cos.ndim != 2 or cos.shape != sin.shape or not cos.shape[0]:
        raise ValueError(
            "rotary_cos and rotary_sin must both be [positions, rotary_dim / 2], with a position at least, "
            f"but have shapes {cos.shape} and {sin.shape}."
        )
    if rotary.first > dim - 2 * cos.shape[1]:
        raise ValueError(
            f"rotary_cos has {cos.shape[1]} columns, which turn {2 * cos.shape[1]} from rotary_first_column="
            f"{first} on, but the head dim is {dim}. A table has one column for each pair."
        )
    return cos, sin, rotary
