"""The transport for any device: each step is an XLA program, which gets its tensors through DLPack.

The tensors are padded to their bucket on the way in, and the results trimmed on the way out.
"""

import dataclasses
import math

import jax
import torch
from torch import Tensor

from jaxflash._core.kv_append import AppendSpec, Places, Tokens
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._transforms.jit import Call
from torch_bridge._runtime.op import ATTENTION, Op
from torch_bridge._runtime.xla import buckets, dlpack, fused, jitted
from torch_bridge._runtime.xla.buckets import FEW, Axes, Bucket, PaddedAxes, Sizes, trim

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_HEAD = (None, None)  # The axes behind a tensor's rows.


def forward(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor | None, extras: Extras, op: Op = ATTENTION
) -> list[Tensor]:
    """The results of `op.forward`, each with the leading axes of q."""
    axes, bucket, padded = _padded(op, fused.in_place(Call(spec, q, k, v, extras)))
    rows = axes.call.q.shape[:-2]
    results = [trim(x, rows) for x in dlpack.run(op.forward, *padded, bucket.sizes_on(q.device))]
    return [_unpacked(x, *q.shape[:-2], *x.shape[len(rows) :]) for x in results]


def backward(
    spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, saved: Saved, op: Op = ATTENTION
) -> list[Tensor]:
    """`(dq, dk, dv)`, and the gradients of `spec.learned`, each shaped as its input."""
    axes, bucket, padded = _padded(op, Call(spec, q, k, v, extras))
    if axes.call.q.ndim < q.ndim:
        saved = jax.tree.map(lambda x: x.flatten(0, q.ndim - 3), saved)
    results = dlpack.run(op.backward, *padded, bucket.pad_saved(saved, axes.rows), bucket.sizes_on(q.device))
    learned = [x for name, x in jitted.learnable(extras).items() if name in spec.learned]
    inputs = zip(results, (*axes.call[1:4], *learned), (q, k, v, *learned), strict=True)
    return [_unpacked(trim(dx, packed.shape), *x.shape) for dx, packed, x in inputs]


def plan(device: torch.device, spec: Spec, heads: int, kv_heads: int, extras: Extras) -> Tensor:
    """A plan's splits."""
    members, sequences = as_tensors(extras._asdict(), device), len(extras.kv_lengths)
    if spec.paging is not None and (q_len := spec.paging.q_len or 0) > FEW:
        spec = dataclasses.replace(spec, paging=spec.paging._replace(q_len=None))
        members["cu_seqlens_q"] = buckets.even_offsets(sequences, q_len, device)
    bucket = Bucket.of(Sizes(sequences, 0, 0), ())
    extras = Extras(**bucket.pad_each(members, buckets.axes_of(("batch",))))
    (splits,) = dlpack.run(jitted.plan, (spec, heads, kv_heads), extras, bucket.sizes_on(device))
    return trim(splits, [sequences])


def append(layout: AppendSpec, k_pages: Tensor, v_pages: Tensor | None, tokens: Tokens) -> Tensor | None:
    """JAX works out what goes where, and PyTorch writes it. Returns the rotated queries, if any."""
    tokens = as_tensors(tokens, k_pages.device)
    if tokens.k.ndim == 4 and tokens.k.shape[1] > FEW:
        q = append(layout, k_pages, v_pages, _packed(tokens))
        return None if q is None or tokens.q is None else _unpacked(q, *tokens.q.shape)
    bucket, padded = _padded_tokens(tokens)
    page, row, any_live, *results = dlpack.run(jitted.writes, layout, padded, bucket.sizes_on(k_pages.device))
    caches = [*k_pages.detach()] if layout.paging.fused else [x for x in (k_pages, v_pages) if x is not None]
    real = slice(bucket.real.q)
    places, any_live = (page[real].long(), row[real].long()), any_live.bool()
    for cache, rows in zip(caches, results, strict=False):
        _write(cache, places, any_live, rows[real])
    return None if tokens.q is None else trim(results[-1], tokens.q.shape)


def _padded(op: Op, call: Call) -> tuple[PaddedAxes, Bucket, Call]:
    """A call's padded axes, its bucket, and the call with its tensors padded to that."""
    axes = op.padded_axes(call._replace(extras=as_tensors(call.extras, call.q.device)))
    spec, q, k, v, extras = axes.call
    kv_axes = axes.kv_rows and (*axes.kv_rows, *_HEAD)
    tensors = (q, (*axes.rows, *_HEAD)), (k, kv_axes), (v, kv_axes)
    members = {name: x for name, x in extras._asdict().items() if x is not None}
    operands = *tensors, *((x, axes.members.get(name, ())) for name, x in members.items())
    paged = spec.paging is not None
    bucket = Bucket.of(axes.real, operands, dense=not (paged or extras.packed), paged=paged)
    q, k, v = (bucket.pad(*x) for x in tensors)
    return axes, bucket, Call(spec, q, k, v, Extras(**bucket.pad_each(members, axes.members)))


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


def _unpacked(x: Tensor, *shape: int) -> Tensor:
    """Splits a result's tokens into sequences again, in place. Autograd would not let a view be edited."""
    return x if x.shape == shape else x.resize_(shape)


def _write(cache: Tensor, places: tuple[Tensor, ...], any_live: Tensor, rows: Tensor) -> None:
    """If no token is live, all point to the first slot, which gets its own bits back."""
    if cache.numel():
        cache, rows = (x.detach().view(_BITS[x.itemsize]) for x in (cache, rows))
        cache.index_put_(places, torch.where(any_live, rows, cache[0, 0]))


def as_tensors[T](operands: T, device: torch.device) -> T:
    """An integer that the host knows comes as an int."""
    return jax.tree.map(
        lambda x: torch.full((), x, dtype=torch.int32, device=device) if isinstance(x, int) else x, operands
    )
