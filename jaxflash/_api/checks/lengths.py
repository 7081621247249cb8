"""Checks of lengths and offsets: always where the host knows them, and on request on the device."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxflash._base.indices import INT32, to_int32
from jaxflash._core.seqlens import FAR
from jaxflash._core.spec import CLOSED_OVER, DESCALES, REAL, Extras, Spec

debugging = jax.make_user_context(os.environ.get("JAXFLASH_DEBUG_CHECKS", "0") not in ("", "0"))


def debug_checks(enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
    """A context in which bad lengths and offsets on the device raise, where otherwise they are clamped.

    Each call then waits for a copy to the host. Under `jit` the error comes from the running
    program, as a `jax.errors.JaxRuntimeError`. `JAXFLASH_DEBUG_CHECKS=1` in the environment turns
    this on for a whole process.
    """
    return debugging(enabled)


def check_values(extras: Extras, q_rows: int, kv_rows: int, paged: Spec | None = None) -> Extras:
    """Checks the integers of a call, and returns `extras` with those on the host as int32."""
    unchecked = (*REAL, *DESCALES, *CLOSED_OVER, "mask", "block_kinds", "dropout_key")
    members = {name: x for name, x in extras._asdict().items() if x is not None and name not in unchecked}
    on_host = {name: x for name, x in members.items() if isinstance(x, np.ndarray)}
    given = frozenset(members)

    def check(known: dict[str, Any]) -> None:
        _check(q_rows, kv_rows, known)
        if paged is None or paged.paging is None or "page_table" not in known:
            return
        if given - known.keys() <= {"splits", "window_right"}:
            _check_pages(paged, Extras(**{name: to_int32(x) for name, x in known.items()}))
        else:
            check_any_in_use("page_table", known["page_table"], paged.paging.pages, "page of the cache")

    when_known(check, members)
    return extras._replace(**{name: to_int32(x) for name, x in on_host.items()})


def check_any_in_use(name: str, x: np.ndarray, limit: int, meaning: str) -> None:
    """Checks that each index is -1 or below `limit`, where only the device knows which are in use."""
    if (bad := (x < -1) | (x >= limit)).any():
        raise ValueError(
            f"{name} holds {x[bad][0]}, but must lie from 0 to {limit - 1}, the last {meaning}. Only the "
            "device knows which of its entries are in use, so mark the others with -1."
        )


def check_choices(q_rows: int, kv_rows: int, choices: int, **members: Any) -> None:
    """Checks the `block_counts` and the offsets of selection attention, any of which may be None."""
    given = {name: x for name, x in members.items() if x is not None}
    when_known(lambda known: _check(q_rows, kv_rows, known, choices), given)


def when_known(check: Any, members: dict[str, Any]) -> None:
    """Gives `check` the members that the host knows, and under `debug_checks` all of them."""
    if on_host := {name: x for name, x in members.items() if isinstance(x, np.ndarray | np.generic)}:
        check(on_host)
    if debugging.value and len(on_host) < len(members):
        check_on_host(check, members)


def check_on_host(check: Callable[[Any], None], arrays: Any) -> None:
    """Gives `check` the pytree in NumPy: now, or if any of it is traced, when the program runs."""

    def run(arrays: Any) -> None:
        check(jax.tree.map(np.asarray, arrays))

    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays)):
        jax.debug.callback(run, arrays)
    else:
        run(arrays)


def _check(q_rows: int, kv_rows: int, known: dict[str, np.ndarray], choices: int = 0) -> None:
    def within(name: str, low: int, high: Any, meaning: str) -> None:
        if name not in known:
            return
        x, high = np.broadcast_arrays(known[name], high)
        if (bad := (x < low) | (x > high)).any():
            raise ValueError(
                f"{name} holds {x[bad][0]}, but must lie from {low} to {high[bad][0]}, {meaning}."
            )

    within("block_counts", 0, choices, "the number of choices in block_indices")
    for suffix, rows, tensor in (("", q_rows, "q"), ("_q", q_rows, "q"), ("_k", kv_rows, "k")):
        name = f"cu_seqlens{suffix}"
        within(name, 0, rows, f"the number of tokens in {tensor}")
        if name in known and (falls := np.flatnonzero(known[name][1:] < known[name][:-1])).size:
            before, after = known[name][falls[0] : falls[0] + 2]
            raise ValueError(
                f"{name} falls from {before} to {after}. It must be the running sum of the lengths: "
                "[0, 3, 8] for lengths 3 and 5."
            )
    keys = np.diff(known["cu_seqlens_k"]) if "cu_seqlens_k" in known else kv_rows
    within("q_lengths", 0, q_rows, "the number of queries")
    within("kv_lengths", 0, keys, "the number of keys")
    within("kv_starts", 0, known.get("kv_lengths", keys), "where that sequence's keys end")
    within("q_offset", -FAR, FAR, "the largest offset supported")
    for name in ("q_segment_ids", "kv_segment_ids", "batch_ids", "head_ids"):
        within(name, INT32.min, INT32.max, "the range of int32")
    for side, name in enumerate(("window_left", "window_right")):
        if name in known and known[name] < 0:
            raise ValueError(f"window[{side}] is {known[name]}, but a distance cannot be negative.")


def _check_pages(spec: Spec, extras: Extras) -> None:
    """Checks those entries of the page table that hold a key which some query sees."""
    assert spec.paging is not None
    size, pages = spec.paging.page_size, spec.paging.pages
    table = extras.page_table[:, None] if extras.page_table.ndim == 1 else extras.page_table
    queries: Any = np.diff(extras.cu_seqlens_q) if extras.packed else spec.paging.q_len
    end = np.broadcast_to(np.where(queries, extras.kv_lengths, 0), len(table)).astype(np.int64)
    left = spec.window_left if extras.window_left is None else extras.window_left
    begin = np.maximum(end - queries - (FAR if left is None else min(left, FAR)), 0)
    if extras.kv_starts is not None:
        begin = np.maximum(begin, extras.kv_starts)
    first = np.arange(table.shape[1]) * size
    used = np.maximum(first, begin[:, None]) < np.minimum(first + size, end[:, None])
    if (bad := np.argwhere(used & ((table < 0) | (table >= pages)))).size:
        sequence, column = bad[0]
        raise ValueError(
            f"page_table holds {table[sequence, column]} for page {column} of sequence {sequence}, but an "
            f"entry in use must lie from 0 to {pages - 1}, the last page of the cache."
        )
