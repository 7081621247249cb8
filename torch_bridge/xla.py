"""The transport for any device: each step is an XLA program, which gets its tensors through DLPack."""

from typing import Any

import jax
import torch

from jaxflash.ops.appending import Layout, Tokens
from jaxflash.spec import Extras, Spec
from torch_bridge import dlpack, steps

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def forward(spec: Spec, q: torch.Tensor, k: torch.Tensor, v: Any, extras: Extras) -> list[torch.Tensor]:
    """`(out, lse)`."""
    return dlpack.run(steps.forward, spec, q, k, v, _as_tensors(extras, q.device))


def backward(
    spec: Spec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, extras: Extras, *saved: torch.Tensor | None
) -> list[torch.Tensor]:
    """From `(out, lse, d_out, d_lse)` to `(dq, dk, dv)` and the gradients of `spec.learned`."""
    return dlpack.run(steps.backward, spec, q, k, v, _as_tensors(extras, q.device), *saved)


def plan(static: tuple[tuple[str, Any], ...], arrays: dict[str, Any], device: torch.device) -> torch.Tensor:
    """A plan's splits, for the arguments of `plan_paged`."""
    return dlpack.run(steps.plan, static, _as_tensors(arrays, device))[0]


def append(layout: Layout, k_pages: torch.Tensor, v_pages: Any, tokens: Tokens) -> torch.Tensor | None:
    """JAX works out what goes where, and PyTorch writes it. Returns the rotated queries, if any."""
    page, row, any_live, *results = dlpack.run(steps.writes, layout, _as_tensors(tokens, k_pages.device))
    caches = [*k_pages.detach()] if layout.paging.fused else [x for x in (k_pages, v_pages) if x is not None]
    places, any_live = (page.long(), row.long()), any_live.bool()
    for cache, rows in zip(caches, results, strict=False):
        _write(cache, places, any_live, rows)
    return None if tokens.q is None else results[-1]


def _write(
    cache: torch.Tensor, places: tuple[torch.Tensor, ...], any_live: torch.Tensor, rows: torch.Tensor
) -> None:
    """If no token is live, all point to the first slot, which gets its own bits back."""
    if cache.numel():
        cache, rows = (x.detach().view(_BITS[x.itemsize]) for x in (cache, rows))
        cache.index_put_(places, torch.where(any_live, rows, cache[0, 0]))


def _as_tensors[T](operands: T, device: torch.device) -> T:
    """An integer that the host knows comes as an int."""
    return jax.tree.map(
        lambda x: torch.full((), x, dtype=torch.int32, device=device) if isinstance(x, int) else x, operands
    )
