"""Brings tensors into the forms that the kernels take, and tells whether they have those already."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jaxflash._core.spec import AXES, DESCALES, REAL, TABLES, Extras, Saved, Spec
from jaxflash._transforms.jit import missing_columns
from torch_bridge._runtime.arguments import Buffers, narrowed
from torch_bridge._runtime.direct import broadcast_operands
from torch_bridge._runtime.direct.layouts import is_far_apart, obstacle

DTYPES = [
    None if name in TABLES else torch.float32 if name in REAL + DESCALES else torch.int32
    for name in Extras._fields
]


def is_plain(q: Tensor, v: Tensor | None) -> bool:
    """Whether there is at most one batch axis, and no head dim to pad."""
    return q.ndim < 5 and not (missing_columns(q) or missing_columns(v))


def plain(x: Tensor) -> Tensor:
    """Pads the head dim, and joins the batch axes into one."""
    missing = missing_columns(x)
    x = torch.nn.functional.pad(x, (0, missing)) if missing else x
    return x.flatten(0, -4) if x.ndim > 4 else x


def restored(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes `plain`. Autograd must not take the result for a view."""
    return x[..., : shape[-1]].contiguous().view(shape).detach()


def arranged(spec: Spec, q: Tensor, extras: Extras) -> list[Any]:
    """The members of a dense or packed call's extras, for q, k and v that are `plain`."""
    batch = q.shape[:-3]

    def flat(name: str, x: Any) -> Any:
        own = sum(axis != "sequences" for axis in AXES[name])
        if name in TABLES or not isinstance(x, Tensor) or x.ndim <= own:
            return x
        rest = x.shape[x.ndim - own :]
        return x.expand(*batch, *rest).reshape(math.prod(batch), *rest)

    extras = broadcast_operands.arranged(spec, extras, batch)
    return members(Extras(*map(flat, Extras._fields, extras)) if len(batch) > 1 else extras)


def readable(x: Tensor) -> Tensor:
    return x if obstacle(x) is None else torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


def writable(into: Buffers, ndim: int) -> Sequence[Any]:
    """With None for each buffer that no kernel can write. One with fewer axes than `ndim` is an lse."""
    return [None if x is None or (obstacle if x.ndim == ndim else is_far_apart)(x) else x for x in into]


def are_writable(into: Buffers, ndim: int) -> bool:
    return all(map(operator.is_, into, writable(into, ndim)))


def members(extras: Extras) -> list[Any]:
    return [x if x is None else converted(dtype, x) for dtype, x in zip(DTYPES, extras, strict=True)]


def converted(dtype: torch.dtype | None, x: Any) -> Any:
    """An extra as kernels take it: in `dtype`, or if that is None in its own."""
    if x is None or type(x) is int:
        return x
    x = x.contiguous() if dtype and is_far_apart(x) else x
    return narrowed(x.resolve_neg()) if dtype is torch.int32 else x.resolve_neg().to(dtype or x.dtype)


def are_converted(dtypes: Sequence[torch.dtype | None], members: Sequence[Any]) -> bool:
    """Whether `converted` would change none of them."""
    pairs = [
        (dtype, x) for dtype, x in zip(dtypes, members, strict=True) if x is not None and type(x) is not int
    ]
    return all(
        (dtype is None or (dtype == x.dtype and not is_far_apart(x))) and not x.is_neg() for dtype, x in pairs
    )


def is_training(q: Tensor, k: Tensor, v: Any) -> bool:
    return q.itemsize > 1 and (q.requires_grad or k.requires_grad or v.requires_grad)


def likely_saved(spec: Spec, q: Tensor, v: Tensor, has_lse_error: bool) -> Saved:
    """What the backward will probably get, without memory. It serves to have its kernels compiled early."""
    out = torch.empty((*q.shape[:-1], v.shape[-1]), dtype=getattr(torch, spec.out_dtype.name), device="meta")
    lse = out.new_empty(q.shape[:-1], dtype=torch.float32)
    return Saved(out, lse, out, None, lse if has_lse_error else None)


def is_saved_in_form(q: Tensor, saved: Saved) -> bool:
    """Whether a backward can read all of it where it lies."""
    rows = [x for x in (saved.lse, saved.d_lse, saved.lse_error) if x is not None]
    if any(x is None or obstacle(x) for x in (saved.out, saved.d_out)):
        return False
    return all(x.shape == q.shape[:-1] for x in rows) and are_converted([torch.float32] * len(rows), rows)


def saved_in_form(rows: Sequence[int], saved: Saved) -> Saved:
    """For a `plain` q, whose shape without its last axis is `rows`."""
    out, lse, d_out, *more = saved
    out, d_out = (readable(plain(x)) for x in (out, torch.zeros_like(out) if d_out is None else d_out))
    lse, *more = (x if x is None else converted(torch.float32, x).reshape(rows) for x in (lse, *more))
    return Saved(out, lse, d_out, *more)
