"""Shows XLA, which takes only row-major arrays, a fused cache whose first three axes lie in any order.

XLA gets all the memory from the cache's first key to its last value, as `[rows, kv_heads, dim]`, and `Paging`
says which of those rows are the cache's. With K and V page by page, and pages of two keys:

    row   0  1  2  3  4  5  6  7
          K  K  V  V  K  K  V  V       strides = (4, 1), half_stride = 2
          - page 0 -  - page 1 -
"""

import dataclasses

import torch

from jaxflash._core.seqlens import FAR
from jaxflash._transforms.jit import Call


def row_strides(cache: torch.Tensor) -> tuple[int, ...] | None:
    """How many rows apart its halves, pages and keys lie. None if it is contiguous or has no such rows."""
    if cache.ndim != 5 or cache.is_contiguous() or not cache[0, 0, 0].is_contiguous():
        return None
    width = cache.shape[3] * cache.shape[4]
    strides = [n if size > 1 else width for size, n in zip(cache.shape[:3], cache.stride(), strict=False)]
    if any(n % width or not n for n in strides) or _span(cache) > 2 * FAR * width:
        return None
    return tuple(n // width for n in strides)


def rows(cache: torch.Tensor) -> torch.Tensor:
    """The contiguous `[rows, kv_heads, dim]` in which a cache with `row_strides` lies."""
    return cache.as_strided([_span(cache)], [1]).view(-1, *cache.shape[3:])


def in_place(call: Call) -> Call:
    """The call on the `rows` of its cache, if it is paged and needs that."""
    if (paging := call.spec.paging) is None or (strides := row_strides(call.k)) is None:
        return call
    half, page, key = strides
    spec = dataclasses.replace(call.spec, paging=paging._replace(strides=(page, key), half_stride=half))
    return call._replace(spec=spec, k=rows(call.k))


def _span(x: torch.Tensor) -> int:
    """How many elements lie from its first to its last."""
    return 1 + sum((size - 1) * n for size, n in zip(x.shape, x.stride(), strict=True))
