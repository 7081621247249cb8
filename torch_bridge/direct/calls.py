"""The transport's four calls. Each brings its tensors into a form that the kernels take, and runs a step."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import torch

from jaxflash.call import DIM_MULTIPLE
from jaxflash.kernels import hopper
from jaxflash.ops import appending
from jaxflash.spec import AXES, DESCALES, REAL, Extras, Spec
from torch_bridge.arguments import jax_dtype, narrowed
from torch_bridge.direct import small_sums, steps
from torch_bridge.direct.devices import Gpu
from torch_bridge.direct.layouts import Layout, key_of, obstacle
from torch_bridge.direct.programs import run

_DTYPES = [torch.float32 if name in REAL + DESCALES else torch.int32 for name in Extras._fields]


def serves(spec: Spec, q: torch.Tensor, k: torch.Tensor, v: Any, extras: Extras) -> bool:
    """Not the calls that take the portable kernels, nor those with a value for each score."""
    v_dim = (k if v is None else v).shape[-1]
    tables = extras.bias is not None or extras.sparse
    return not tables and _has_kernels(spec, q.dtype, k.dtype, k.shape[-1], v_dim)


@functools.lru_cache(maxsize=1024)
def _has_kernels(spec: Spec, dtype: torch.dtype, kv_dtype: torch.dtype, dim: int, v_dim: int) -> bool:
    kinds = (dtype, dim), (kv_dtype, dim), (kv_dtype, v_dim)
    q, k, v = (jax.ShapeDtypeStruct((n,), jax_dtype(x)) for x, n in kinds)
    return spec.backend != "portable" and hopper.unsupported(spec, q, k, v, Extras()) is None


def forward(
    gpu: Gpu, spec: Spec, q: torch.Tensor, k: torch.Tensor, v: Any, extras: Extras, into: Sequence[Any]
) -> Sequence[torch.Tensor]:
    """`(out, lse)`. Each is written into its buffer, if it has one that will do."""
    if _is_empty(q, k, extras):
        out = q.new_zeros((*q.shape[:-1], spec.v_dim(v)), dtype=getattr(torch, spec.out_dtype.name))
        return out, small_sums.lse_without_keys(q, extras)
    if spec.paging is not None:
        k, v = _halves(spec, k, v)
        tensors = _readable(q.flatten(0, -3)), *_with_one_table(_readable(k), _readable(v))
        return run(gpu, steps.Paged, spec, (*tensors, *_members(extras)))
    if _is_plain(q, v):
        tensors = _readable(q), _readable(k), _readable(v)
        return run(gpu, steps.Forward, spec, (*tensors, *_members(extras)), _writable(into, q.ndim))
    out, lse = forward(gpu, spec, *map(_plain, (q, k, v)), _with_flat_batch(extras, q), ())  # type: ignore[call-arg]
    return _like(out, (*q.shape[:-1], v.shape[-1])), lse.view(q.shape[:-1]).detach()


def backward(
    gpu: Gpu,
    spec: Spec,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    extras: Extras,
    saved: Any,
    into: Sequence[Any],
) -> Sequence[torch.Tensor]:
    """From `(out, lse, d_out, d_lse)` to `(dq, dk, dv)` and the gradients of `spec.learned`."""
    out, lse, d_out, d_lse = saved
    if _is_empty(q, k, extras):
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        terms, d_slopes = None, torch.zeros_like(lse)
    else:
        plain = _is_plain(q, v)
        tensors = q, k, v, out, torch.zeros_like(out) if d_out is None else d_out
        tensors = [_readable(x if plain else _plain(x)) for x in tensors]
        rows = [x if x is None else x.resolve_neg().reshape(tensors[0].shape[:-1]) for x in (lse, d_lse)]
        members = _members(extras if plain else _with_flat_batch(extras, q))
        given = *tensors[:3], *members, tensors[3], rows[0], tensors[4], rows[1]
        into = _writable(into, q.ndim) if plain and not spec.raw_dq else ()
        dq, dk, dv, terms, d_slopes, _ = run(gpu, steps.Backward, spec, given, into)
        if not plain:
            dq, dk, dv = _like(dq, q.shape), _like(dk, k.shape), _like(dv, v.shape)
    if not spec.learned:
        return dq, dk, dv
    dq, learned = small_sums.of_options(spec, q, extras, lse, d_lse, dq, terms, d_slopes)
    return dq, dk, dv, *learned


def plan(gpu: Gpu, spec: Spec, heads: int, kv_heads: int, extras: Extras) -> torch.Tensor:
    if not len(extras.kv_lengths):
        return torch.zeros(0, dtype=torch.int32, device=gpu.device)
    (table,) = run(gpu, steps.Plan, (spec, heads, kv_heads), _members(extras))
    return table[1:-2, -1].clone(memory_format=torch.contiguous_format)  # Without the spare rows' entries.


def append(
    gpu: Gpu, layout: appending.Layout, k_pages: torch.Tensor, v_pages: Any, tokens: appending.Tokens
) -> torch.Tensor | None:
    """Returns the rotated queries, if any."""
    k, q, places = tokens.k, tokens.q, tokens.places
    if not k.numel() or (places.cu_seqlens_q is not None and len(places.cu_seqlens_q) == 1):
        return None if q is None else q.clone(memory_format=torch.contiguous_format)
    caches = k_pages.unbind() if layout.paging.fused else (k_pages, v_pages)
    if places.page_table is not None and not places.page_table.numel():
        places = places._replace(page_table=places.page_table.new_full((len(places.page_table),), -1))
    if isinstance(places.slots, torch.Tensor):
        places = places._replace(slots=places.slots.reshape(k.shape[:-2]))
    arrays = [x if x is None else x.resolve_neg() for x in tokens[:-3]]
    descales = [_as(torch.float32, x) for x in tokens[-3:-1]]
    given = *caches, *arrays, *descales, *(_as(torch.int32, x) for x in places)
    return run(gpu, steps.Append, layout.rotary, given)[0]


def _is_empty(q: torch.Tensor, k: torch.Tensor, extras: Extras) -> bool:
    no_sequences = extras.cu_seqlens_q is not None and extras.cu_seqlens_q.numel() == 1
    no_pages = extras.page_table is not None and not extras.page_table.numel()
    return 0 in q.shape[:-1] or 0 in k.shape[:-1] or no_sequences or no_pages


def _is_plain(q: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether there is at most one batch axis, and no head dim to pad."""
    dim, v_dim = q.shape[-1], v.shape[-1]
    return q.ndim < 5 and dim > 0 and v_dim > 0 and not (dim | v_dim) % DIM_MULTIPLE


def _plain(x: torch.Tensor) -> torch.Tensor:
    missing = -x.shape[-1] % DIM_MULTIPLE if x.shape[-1] else DIM_MULTIPLE
    x = torch.nn.functional.pad(x, (0, missing)) if missing else x
    return x.flatten(0, -4) if x.ndim > 4 else x


def _like(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Undoes `_plain`. Autograd must not take the result for a view."""
    return x[..., : shape[-1]].contiguous().view(shape).detach()


def _with_flat_batch(extras: Extras, q: torch.Tensor) -> Extras:
    batch = q.shape[:-3]

    def flat(name: str, x: Any) -> Any:
        own = sum(axis != "sequences" for axis in AXES[name])
        if len(batch) < 2 or not isinstance(x, torch.Tensor) or x.ndim <= own:
            return x
        rest = x.shape[x.ndim - own :]
        return x.expand(*batch, *rest).reshape(math.prod(batch), *rest)

    return Extras(*map(flat, Extras._fields, extras))


def _halves(spec: Spec, k: torch.Tensor, v: Any) -> Sequence[torch.Tensor]:
    return (k, v) if v is not None else k.unbind() if spec.paging and spec.paging.fused else (k, k)


def _with_one_table(k: torch.Tensor, v: torch.Tensor) -> Sequence[torch.Tensor]:
    """Keys and values must have the same `Paging.strides`, and rows that an int32 can count."""
    return (k, v) if _share_rows(key_of(k), key_of(v)) else (k.contiguous(), v.contiguous())


@functools.lru_cache(maxsize=1024)
def _share_rows(*keys: Any) -> bool:
    k, v = (Layout.of(0, key) for key in keys)
    (page, key), (pages, page_size) = k.pages()[1], k.shape[:2]
    return (page, key) == v.pages()[1] and pages * page + page_size * key < 2**31


def _readable(x: torch.Tensor) -> torch.Tensor:
    return x if obstacle(x) is None else torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


def _writable(into: Sequence[Any], ndim: int) -> Sequence[Any]:
    """An lse may have any strides."""
    return [None if x is None or (x.ndim == ndim and obstacle(x)) else x for x in into]


def _members(extras: Extras) -> list[Any]:
    return [x if x is None else _as(dtype, x) for dtype, x in zip(_DTYPES, extras, strict=True)]


def _as(dtype: torch.dtype, x: Any) -> Any:
    if x is None or type(x) is int:
        return x
    return narrowed(x.resolve_neg()) if dtype is torch.int32 else x.resolve_neg().float()
