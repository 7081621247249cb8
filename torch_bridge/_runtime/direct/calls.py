"""The transport's four calls. Each brings its tensors into a form that the kernels take, and runs a step."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import torch

from jaxflash._core import kv_append
from jaxflash._core.spec import AXES, DESCALES, REAL, TABLES, Extras, Saved, Spec
from jaxflash._kernels import hopper
from jaxflash._transforms.jit import missing_columns
from jaxflash._transforms.primitive import is_empty
from torch_bridge._runtime.arguments import jax_dtype, narrowed
from torch_bridge._runtime.direct import broadcast_operands, host_code, small_sums
from torch_bridge._runtime.direct.devices import Gpu
from torch_bridge._runtime.direct.launch_plan import LaunchPlan, plan_for, run
from torch_bridge._runtime.direct.layouts import is_far_apart, keys_of, obstacle

_DTYPES = [
    None if name in TABLES else torch.float32 if name in REAL + DESCALES else torch.int32
    for name in Extras._fields
]
_TOKEN_DTYPES = [None] * 5 + [torch.float32] * 2 + [torch.int32] * len(kv_append.Places._fields)


def serves(spec: Spec, q: torch.Tensor, k: torch.Tensor, v: Any, extras: Extras) -> bool:
    """Not the calls that take the portable kernels, nor a table that would be broadcast over batch axes."""
    if q.ndim > 4 and (extras.bias is not None or extras.sparse):
        return False
    return _has_kernels(spec, q.dtype, k.dtype, k.shape[-1], (k if v is None else v).shape[-1])


@functools.lru_cache(maxsize=1024)
def _has_kernels(spec: Spec, dtype: torch.dtype, kv_dtype: torch.dtype, dim: int, v_dim: int) -> bool:
    kinds = (dtype, dim), (kv_dtype, dim), (kv_dtype, v_dim)
    q, k, v = (jax.ShapeDtypeStruct((n,), jax_dtype(x)) for x, n in kinds)
    return spec.backend != "portable" and hopper.unsupported(spec, q, k, v, Extras()) is None


def forward(
    gpu: Gpu, spec: Spec, q: torch.Tensor, k: torch.Tensor, v: Any, extras: Extras, into: Sequence[Any]
) -> Sequence[torch.Tensor]:
    """As `transport.forward`. Each result is written into its buffer, if it has one that will do."""
    if is_empty(q, k, extras):
        out = q.new_zeros((*q.shape[:-1], spec.v_dim(v)), dtype=getattr(torch, spec.out_dtype.name))
        lse = small_sums.without_sinks_in_padding(small_sums.lse_without_keys(q, extras), extras)
        return (out, lse, torch.zeros_like(lse)) if spec.gives_lse_error(extras) else (out, lse)
    if spec.paging is not None:
        q, k, v = _readable(q), _readable(k), v if v is None else _readable(v)
        takes_q, takes_cache = host_code.Paged.takes(keys_of((q, k, v)))
        k, v = (k, v) if takes_cache else (x if x is None else x.contiguous() for x in (k, v))
        return run(gpu, host_code.Paged, spec, (q if takes_q else q.contiguous(), k, v, *_members(extras)))
    if _is_plain(q, v):
        tensors = _readable(q), _readable(k), _readable(v)
        members = _members(broadcast_operands.arranged(spec, extras))
        out, lse, *more = run(gpu, host_code.Forward, spec, (*tensors, *members), _writable(into, q.ndim))
        return out, small_sums.without_sinks_in_padding(lse, extras), *more
    out, *rows = forward(gpu, spec, _plain(q), _plain(k), _plain(v), _with_flat_batch(extras, q), ())
    return _like(out, (*q.shape[:-1], v.shape[-1])), *(x.view(q.shape[:-1]).detach() for x in rows)


def forward_plan(
    gpu: Gpu, spec: Spec, q: torch.Tensor, k: torch.Tensor, v: Any, extras: Extras, *into: Any
) -> LaunchPlan | None:
    """All that `forward` does, if it takes the tensors and the buffers as they are."""
    given = q, k, v, *extras
    if not serves(spec, q, k, v, extras) or is_empty(q, k, extras) or not _are(_DTYPES, extras):
        return None
    if any(x is not None and obstacle(x) for x in (q, k, v)) or not broadcast_operands.are_arranged(extras):
        return None
    if spec.paging is not None:  # Its kernels write only new results.
        takes_all = not into and all(host_code.Paged.takes(keys_of(given[:3])))
        return plan_for(gpu, host_code.Paged, spec, given) if takes_all else None
    writable = all(map(operator.is_, into, _writable(into, q.ndim)))
    return plan_for(gpu, host_code.Forward, spec, given, into) if _is_plain(q, v) and writable else None


def backward(
    gpu: Gpu,
    spec: Spec,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    extras: Extras,
    saved: Saved,
    into: Sequence[Any],
) -> Sequence[torch.Tensor]:
    """`(dq, dk, dv)`, and the gradients of `spec.learned`."""
    out, lse, d_out, d_lse, lse_error = saved
    if is_empty(q, k, extras):
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        parts = [None, torch.zeros_like(lse), None]
    else:
        plain = _is_plain(q, v)
        tensors = q, k, v, out, torch.zeros_like(out) if d_out is None else d_out
        tensors = [_readable(x if plain else _plain(x)) for x in tensors]
        rows = [
            x if x is None else _as(torch.float32, x).reshape(tensors[0].shape[:-1])
            for x in (lse, d_lse, lse_error)
        ]
        members = _members(
            broadcast_operands.arranged(spec, extras if plain else _with_flat_batch(extras, q))
        )
        given = *tensors[:3], *members, tensors[3], rows[0], tensors[4], *rows[1:]
        into = _writable(into, q.ndim) if plain and not spec.raw_dq else ()
        dq, dk, dv, *parts = run(gpu, host_code.Backward, spec, given, into)
        if not plain:
            dq, dk, dv = _like(dq, q.shape), _like(dk, k.shape), _like(dv, v.shape)
    if not spec.learned:
        return dq, dk, dv
    dq, learned = small_sums.of_options(spec, q, k, extras, saved, dq, *parts)
    return dq, dk, dv, *learned


def plan(gpu: Gpu, spec: Spec, heads: int, kv_heads: int, extras: Extras) -> torch.Tensor:
    if not len(extras.kv_lengths):
        return torch.zeros(0, dtype=torch.int32, device=gpu.device)
    (table,) = run(gpu, host_code.Plan, (spec, heads, kv_heads), _members(extras))
    return table[1:-2, -1].clone(memory_format=torch.contiguous_format)  # Without the spare rows' entries.


def append(
    gpu: Gpu, layout: kv_append.AppendSpec, k_pages: torch.Tensor, v_pages: Any, tokens: kv_append.Tokens
) -> torch.Tensor | None:
    """Returns the rotated queries, if any."""
    k, q, places = tokens.k, tokens.q, tokens.places
    if _has_no_tokens(tokens):
        return None if q is None else q.clone(memory_format=torch.contiguous_format)
    if places.page_table is not None and not places.page_table.numel():
        places = places._replace(page_table=places.page_table.new_full((len(places.page_table),), -1))
    if isinstance(places.slots, torch.Tensor):
        places = places._replace(slots=places.slots.reshape(k.shape[:-2]))
    arrays = [*map(_as, _TOKEN_DTYPES, (*tokens[:-1], *places))]
    return run(gpu, host_code.Append, layout.rotary, (k_pages, v_pages, *arrays))[0]


def append_plan(
    gpu: Gpu, layout: kv_append.AppendSpec, k_pages: torch.Tensor, v_pages: Any, tokens: kv_append.Tokens
) -> LaunchPlan | None:
    """All that `append` does, if it takes the tensors as they are."""
    arrays, (table, *_, slots, _) = (*tokens[:-1], *tokens.places), tokens.places
    if _has_no_tokens(tokens) or not _are(_TOKEN_DTYPES, arrays) or (table is not None and not table.numel()):
        return None
    if isinstance(slots, torch.Tensor) and slots.shape != tokens.k.shape[:-2]:
        return None
    return plan_for(gpu, host_code.Append, layout.rotary, (k_pages, v_pages, *arrays))


def _has_no_tokens(tokens: kv_append.Tokens) -> bool:
    return kv_append.nothing_to_write(tokens.places, tokens.k.shape)


def _is_plain(q: torch.Tensor, v: torch.Tensor) -> bool:
    """Whether there is at most one batch axis, and no head dim to pad."""
    return q.ndim < 5 and not (missing_columns(q) or missing_columns(v))


def _plain(x: torch.Tensor) -> torch.Tensor:
    missing = missing_columns(x)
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


def _readable(x: torch.Tensor) -> torch.Tensor:
    return x if obstacle(x) is None else torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


def _writable(into: Sequence[Any], ndim: int) -> Sequence[Any]:
    """An lse may have nearly any strides."""
    return [None if x is None or (obstacle if x.ndim == ndim else is_far_apart)(x) else x for x in into]


def _members(extras: Extras) -> list[Any]:
    return [x if x is None else _as(dtype, x) for dtype, x in zip(_DTYPES, extras, strict=True)]


def _as(dtype: torch.dtype | None, x: Any) -> Any:
    """None takes any dtype."""
    if x is None or type(x) is int:
        return x
    x = x.contiguous() if dtype and is_far_apart(x) else x
    return narrowed(x.resolve_neg()) if dtype is torch.int32 else x.resolve_neg().to(dtype or x.dtype)


def _are(dtypes: Sequence[torch.dtype | None], members: Sequence[Any]) -> bool:
    """Whether `_as` would change none of them."""
    pairs = [(dtype, x) for dtype, x in zip(dtypes, members, strict=True) if isinstance(x, torch.Tensor)]
    return all(
        (dtype is None or (dtype == x.dtype and not is_far_apart(x))) and not x.is_neg() for dtype, x in pairs
    )
