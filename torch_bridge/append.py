"""`append_kv` on tensors. JAX works out what goes where, and PyTorch writes it."""

import functools
from typing import Any

import torch

from jaxflash.ops.append import append_call
from torch_bridge import dlpack, steps
from torch_bridge.arguments import Integers, Reals, StandIns
from torch_bridge.autograd import untraced, without_derivative
from torch_bridge.paged import check_cache

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


@untraced
def append_kv(
    k: torch.Tensor,
    v: torch.Tensor | None,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor | None,
    page_table: Integers | None = None,
    kv_lengths: Integers | None = None,
    *,
    cu_seqlens_q: Integers | None = None,
    kv_starts: Integers | None = None,
    slots: Integers | None = None,
    q: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    rotary_interleaved: bool = False,
    rotary_first_column: int = 0,
    positions: Integers | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
) -> Any:
    """`jaxflash.append_kv` on tensors, which describes the options. It updates the cache in place.

    The call is ordered on the current stream, and has no derivative.

    Args:
        k: `[sequences, new, kv_heads, dim]`, or packed as `[tokens, kv_heads, dim]`.
        v: the same with `v_dim`. None for a latent cache.
        k_pages: `[pages, page_size, kv_heads, dim]`, contiguous.
        v_pages: the same with `v_dim`. None if `k_pages` is the fused `[2, pages, ...]`, or latent.
        page_table: `[sequences, pages]`, or for a contiguous cache `[sequences]` or None.
        kv_lengths: `[sequences]`. How many keys each has, the new ones included.
        slots: in place of those two, each token's `page * page_size + row`. A negative one skips it.

    Returns:
        `(k_pages, v_pages)`, the very tensors that were given. With `q`, the rotated queries follow as a
        third, in a new tensor.
    """
    others = {name: x for name, x in (("v", v), ("q", q)) if x is not None}
    device, stand_ins = check_cache(k_pages, v_pages, k=k, **others), StandIns()
    known = stand_ins.replace(
        k=k,
        v=v,
        k_pages=k_pages,
        v_pages=v_pages,
        page_table=page_table,
        kv_lengths=kv_lengths,
        cu_seqlens_q=cu_seqlens_q,
        kv_starts=kv_starts,
        slots=slots,
        q=q,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved,
        rotary_first_column=rotary_first_column,
        positions=positions,
        k_descale=k_descale,
        v_descale=v_descale,
    )
    layout, _, _, tokens = append_call(**known)
    tokens = stand_ins.restore(tokens, device)
    run = functools.partial(dlpack.run, steps.writes, layout, tokens)
    page, row, any_live, *results = without_derivative("append_kv", run, tokens)
    caches = [*k_pages.detach()] if layout.paging.fused else [x for x in (k_pages, v_pages) if x is not None]
    places, any_live = (page.long(), row.long()), any_live.bool()
    for cache, rows in zip(caches, results, strict=False):
        _write(cache, places, any_live, rows)
    return (k_pages, v_pages) if q is None else (k_pages, v_pages, results[-1])


def _write(
    cache: torch.Tensor, places: tuple[torch.Tensor, ...], any_live: torch.Tensor, rows: torch.Tensor
) -> None:
    """If no token is live, all point to the first slot, which gets its own bits back."""
    if cache.numel():
        cache, rows = (x.detach().view(_BITS[x.itemsize]) for x in (cache, rows))
        cache.index_put_(places, torch.where(any_live, rows, cache[0, 0]))
