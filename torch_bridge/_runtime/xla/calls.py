"""The transport for any device: each step is an XLA program, which gets its tensors through DLPack.

The tensors are padded to their bucket on the way in, and the results trimmed on the way out.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import torch

from jaxflash._core.kv_append import Layout, Places, Tokens
from jaxflash._core.spec import Extras, Saved, Spec
from torch_bridge._runtime.xla import buckets, dlpack, jitted
from torch_bridge._runtime.xla.buckets import FEW, Axes, Bucket, Sizes, trim

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_HEAD = (None, None)  # The axes behind a tensor's rows.


def forward(spec: Spec, q: torch.Tensor, k: torch.Tensor, v: Any, extras: Extras) -> list[torch.Tensor]:
    """`(out, lse)`, and the lse's error if `Spec.gives_lse_error`."""
    if spec.paging is not None and not extras.packed and q.shape[1] > FEW:
        spec = dataclasses.replace(spec, paging=spec.paging._replace(q_len=None))
        extras = extras._replace(cu_seqlens_q=buckets.even_offsets(len(q), q.shape[1], q.device))
        return [_unpacked(x, q) for x in forward(spec, q.flatten(0, 1), k, v, extras)]
    call = _padded(spec, q, k, v, extras)
    results = dlpack.run(jitted.forward, spec, *call.operands, call.bucket.sizes_on(q.device))
    return [trim(x, q.shape[:-2]) for x in results]


def backward(
    spec: Spec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, extras: Extras, saved: Saved
) -> list[torch.Tensor]:
    """`(dq, dk, dv)`, and the gradients of `spec.learned`."""
    bucket, rows, operands = _padded(spec, q, k, v, extras)
    results = dlpack.run(
        jitted.backward, spec, *operands, *bucket.pad_saved(saved, rows), bucket.sizes_on(q.device)
    )
    inputs = q, k, v, *(x for name, x in extras._asdict().items() if name in spec.learned)
    return [trim(dx, x.shape) for dx, x in zip(results, inputs, strict=True)]


def plan(device: torch.device, spec: Spec, heads: int, kv_heads: int, extras: Extras) -> torch.Tensor:
    """A plan's splits."""
    members, sequences = _as_tensors(extras._asdict(), device), len(extras.kv_lengths)
    if spec.paging is not None and (q_len := spec.paging.q_len or 0) > FEW:
        spec = dataclasses.replace(spec, paging=spec.paging._replace(q_len=None))
        members["cu_seqlens_q"] = buckets.even_offsets(sequences, q_len, device)
    bucket = Bucket.of(Sizes(sequences, 0, 0), ())
    extras = Extras(**bucket.pad_each(members, buckets.axes_of(("batch",))))
    (splits,) = dlpack.run(jitted.plan, (spec, heads, kv_heads), extras, bucket.sizes_on(device))
    return trim(splits, [sequences])


def append(layout: Layout, k_pages: torch.Tensor, v_pages: Any, tokens: Tokens) -> torch.Tensor | None:
    """JAX works out what goes where, and PyTorch writes it. Returns the rotated queries, if any."""
    tokens = _as_tensors(tokens, k_pages.device)
    if tokens.k.ndim == 4 and tokens.k.shape[1] > FEW:
        q = append(layout, k_pages, v_pages, _packed(tokens))
        return None if q is None else _unpacked(q, tokens.k)
    bucket, padded = _padded_tokens(tokens)
    page, row, any_live, *results = dlpack.run(jitted.writes, layout, padded, bucket.sizes_on(k_pages.device))
    caches = [*k_pages.detach()] if layout.paging.fused else [x for x in (k_pages, v_pages) if x is not None]
    real = slice(bucket.real.q)
    places, any_live = (page[real].long(), row[real].long()), any_live.bool()
    for cache, rows in zip(caches, results, strict=False):
        _write(cache, places, any_live, rows[real])
    return None if tokens.q is None else trim(results[-1], tokens.q.shape)


class _Padded(NamedTuple):
    bucket: Bucket
    rows: Axes  # Those of q before its heads.
    operands: tuple[Any, Any, Any, Extras]


def _padded(spec: Spec, q: torch.Tensor, k: torch.Tensor, v: Any, extras: Extras) -> _Padded:
    paged, batch = spec.paging is not None, ("batch",)
    dense = not (paged or extras.packed)
    keys = buckets.columns(extras.page_table) if paged else k.shape[-3]
    real = Sizes(extras.sequences if extras.packed else len(q) if q.ndim > 3 else 1, q.shape[-3], keys)
    if dense:
        batch = ("batch", *[None] * q.ndim)[: q.ndim - 3]
        rows, kv_rows = (*batch, "q"), (*batch, "kv")
    else:
        rows, kv_rows = ("q",) if extras.packed else ("batch", None), ("kv",)
    kv_axes = () if paged else (*kv_rows, *_HEAD)  # A cache is never padded.
    tensors = [(q, (*rows, *_HEAD)), (k, kv_axes), (v, kv_axes)]
    members = _as_tensors({name: x for name, x in extras._asdict().items() if x is not None}, q.device)
    axes = buckets.axes_of(batch, extras.page_table)
    operands = *tensors, *((x, axes.get(name, ())) for name, x in members.items())
    bucket = Bucket.of(real, operands, dense=dense, paged=paged)
    q, k, v = (bucket.pad(*x) for x in tensors)
    return _Padded(bucket, rows, (q, k, v, Extras(**bucket.pad_each(members, axes))))


def _padded_tokens(tokens: Tokens) -> tuple[Bucket, Tokens]:
    shape, places = tokens.k.shape[:-2], tokens.places
    sequences = shape[0] if len(shape) == 2 else 1 if (x := places.cu_seqlens_q) is None else len(x) - 1
    rows: Axes = ("batch", None) if len(shape) == 2 else ("q",)
    axes = buckets.axes_of(("batch",), places.page_table, rows) | dict.fromkeys("kvq", (*rows, *_HEAD))
    real = Sizes(sequences, math.prod(shape), buckets.columns(places.page_table))
    bucket = Bucket.of(real, ((x, (*rows, *_HEAD)) for x in tokens[:3]), paged=True)
    tokens = tokens._replace(places=Places(**bucket.pad_each(places._asdict(), axes)))
    return bucket, Tokens(**bucket.pad_each(tokens._asdict(), axes))


def _packed(tokens: Tokens) -> Tokens:
    """From `[sequences, new]` tokens to one axis of them."""
    shape, places = tokens.k.shape[:2], tokens.places
    k, v, q = (None if x is None else x.flatten(0, 1) for x in tokens[:3])
    slots, positions = (x if x is None else x.expand(shape).ravel() for x in (places.slots, places.positions))
    offsets = buckets.even_offsets(shape[0], shape[1], tokens.k.device)
    places = places._replace(cu_seqlens_q=offsets, slots=slots, positions=positions)
    return tokens._replace(k=k, v=v, q=q, places=places)


def _unpacked(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Splits a result's tokens into sequences again. Autograd would refuse to let a view be edited."""
    return x.resize_(*like.shape[:2], *x.shape[1:])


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
