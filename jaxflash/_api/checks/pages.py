"""Checks of the types and shapes of a paged call's queries, cache and page table."""

import math
from typing import Any

import jax.numpy as jnp

from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import (
    DTYPES,
    FP8,
    MAX_DIM,
    MAX_LATENT_DIM,
    as_array,
    count,
    dtype_of,
    integers,
)
from jaxflash._core.paging import Paging
from jaxflash._core.seqlens import FAR

_PAGES = "[pages, page_size, kv_heads, dim]"


def check_queries(q: Any, *, packed: bool) -> Any:
    q = as_array("q", q)
    if q.ndim != (3 if packed else 4):
        raise ValueError(
            "q must be [sequences, q_len, heads, dim], or [tokens, heads, dim] with cu_seqlens_q, but has "
            f"shape {q.shape} {'with' if packed else 'without'} it."
        )
    arguments.check_dtype("q", q, fp8=True)
    if (tokens := math.prod(q.shape[:-2])) > FAR:
        raise ValueError(f"q has {tokens} tokens, but at most {FAR} are supported.")
    return q


def check_layout(k: Any, v: Any) -> Paging:
    """Checks a cache by itself. `v` is None if `k` holds the values too."""
    fused = v is None and k.ndim == 5 and k.shape[0] == 2
    if k.ndim != 4 + fused:
        raise ValueError(
            f"k_pages must be {_PAGES}, or with v_pages=None two of those stacked, but has shape {k.shape}."
        )
    if v is not None and v.shape[:-1] != k.shape[:-1]:
        raise ValueError(
            f"k_pages and v_pages may differ only in their last axis. As {_PAGES}, they are {k.shape} and "
            f"{v.shape}."
        )
    if v is not None and dtype_of(v) != dtype_of(k):
        raise TypeError(f"k_pages and v_pages must have one dtype, but have {k.dtype} and {v.dtype}.")
    if dtype_of(k) not in (*DTYPES, FP8):
        raise TypeError(f"k_pages has dtype {k.dtype}, but must be bfloat16, float16, float32 or {FP8}.")
    pages, page_size = k.shape[-4:-2]
    if page_size == 0:
        raise ValueError(f"k_pages is {k.shape} as {_PAGES}, but a page must hold a key at least.")
    if (slots := pages * page_size) > FAR:
        raise ValueError(f"k_pages has room for {slots} tokens, but at most {FAR} are supported.")
    return Paging(page_size, pages, fused, (k if v is None else v).shape[-1], None)


def check_cache(q: Any, k: Any, v: Any, v_dim: Any) -> tuple[Any, Any, Paging]:
    """Checks a cache against the queries. Returns its two arrays and its layout."""
    k, v = as_array("k_pages", k), None if v is None else as_array("v_pages", v)
    paging, (kv_heads, dim) = check_layout(k, v), k.shape[-2:]
    if dtype_of(k) != dtype_of(q) and (k.dtype != FP8 or dtype_of(q) == jnp.float32):
        raise TypeError(
            f"k_pages has dtype {k.dtype} and q has {q.dtype}. The cache must have the dtype of q, or be "
            "float8_e4m3fn under bfloat16 or float16."
        )
    heads, latent = q.shape[-2], v is None and not paging.fused
    if q.shape[-1] != dim:
        raise ValueError(f"q and k_pages must have the same head dim, but are {q.shape} and {k.shape}.")
    if heads % kv_heads if kv_heads else heads:
        raise ValueError(f"The {heads} heads of q must be a multiple of the {kv_heads} heads of k_pages.")
    v_dim = _value_dim(v_dim, paging.v_dim, latent)
    for name, size, most in (("key", dim, MAX_LATENT_DIM if latent else MAX_DIM), ("value", v_dim, MAX_DIM)):
        if not 1 <= size <= most:
            raise ValueError(f"The {name}s have head dim {size}, but it must lie from 1 to {most}.")
    return k, v, paging._replace(v_dim=v_dim, q_len=q.shape[1] if q.ndim == 4 else None)


def _value_dim(v_dim: Any, columns: int, latent: bool) -> int:
    if v_dim is None:
        if latent:
            raise ValueError(
                "With v_pages=None, k_pages must be the fused [2, pages, page_size, kv_heads, dim], or v_dim "
                "must say how many of the keys' columns are the values."
            )
        return columns
    if (v_dim := count("v_dim", v_dim, 0)) > columns or (not latent and v_dim != columns):
        raise ValueError(
            f"v_dim is {v_dim}, but the cache's values have {columns} columns. It may be less only in latent "
            "attention, where v_pages is None and k_pages has 4 axes."
        )
    return v_dim


def check_table(table: Any, sequences: int, paging: Paging) -> Any:
    if table is None:
        if paging.pages < sequences:
            raise ValueError(
                f"page_table=None gives each sequence the page of its own number, but there are {sequences} "
                f"sequences and {paging.pages} pages."
            )
        return None
    table = integers("page_table", table)
    if table.ndim not in (1, 2) or table.shape[0] != sequences:
        raise ValueError(
            f"page_table must be [sequences, pages] or [sequences], with {sequences} sequences, but has "
            f"shape {table.shape}."
        )
    return table
