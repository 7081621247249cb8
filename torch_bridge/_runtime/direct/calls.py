"""The entry points of direct launch. Each brings its tensors into a form that kernels take, and runs a step.

q, k and v are `[*batch, rows, heads, dim]`. The extras are in the caller's shapes and dtypes.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from jaxflash._aot import trial, workers
from jaxflash._core import dbias_cells, kv_append
from jaxflash._core.paging import Paging
from jaxflash._core.spec import AXES, DESCALES, REAL, TABLES, Extras, Gradients, Saved, Spec
from jaxflash._kernels import hopper
from jaxflash._kernels.hopper.bwd import delta_from
from jaxflash._transforms.around_kernels import all_gradients, lse_without_keys, without_sinks_in_padding
from jaxflash._transforms.jit import missing_columns
from jaxflash._transforms.primitive import is_empty
from torch_bridge._runtime.arguments import Buffers, jax_dtype, narrowed
from torch_bridge._runtime.direct import broadcast_operands, host_code
from torch_bridge._runtime.direct.launch_plan import LaunchPlan, plan_for, run, tensors_of
from torch_bridge._runtime.direct.layouts import is_far_apart, keys_of, obstacle
from torch_bridge._runtime.driver import Gpu

_DTYPES = [
    None if name in TABLES else torch.float32 if name in REAL + DESCALES else torch.int32
    for name in Extras._fields
]
_TOKEN_DTYPES = [None] * 5 + [torch.float32] * 2 + [torch.int32] * len(kv_append.Places._fields)


def tried(device: torch.device) -> Gpu:
    """Opens a GPU. Raises if this installation cannot launch kernels on it directly."""
    gpu = Gpu.open(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        whole = torch.arange(3 * 2 * trial.WIDTH, dtype=torch.float32, device=device)
        rows = whole.view(3, 2, trial.WIDTH)[:, 1:]
        launch = plan_for(gpu, host_code.Trial, None, [rows])
        if not launch.kernels.are_compiled:  # Then neither are the call's, and workers take seconds to start.
            workers.start()
        (result,) = launch([rows])
        if result.tolist() != [x + 3 + trial.ADDEND for x in (*rows[:, 0, 0].tolist(), 0)]:
            raise RuntimeError(f"a trial kernel gave {result.tolist()}")
    return gpu


def serves(spec: Spec, q: Tensor, k: Tensor, v: Tensor | None, extras: Extras) -> bool:
    """Whether the Hopper kernels take the call."""
    return _has_kernels(spec, q.dtype, k.dtype, k.shape[-1], (k if v is None else v).shape[-1])


@functools.lru_cache(maxsize=1024)
def _has_kernels(spec: Spec, dtype: torch.dtype, kv_dtype: torch.dtype, dim: int, v_dim: int) -> bool:
    kinds = (dtype, dim), (kv_dtype, dim), (kv_dtype, v_dim)
    q, k, v = (jax.ShapeDtypeStruct((n,), jax_dtype(x)) for x, n in kinds)
    return spec.backend != "portable" and hopper.unsupported(spec, q, k, v, Extras()) is None


def serves_cache(cache: Tensor) -> bool:
    """Whether the Hopper kernels read a cache of this dtype and head dim."""
    return cache.ndim > 3 and _reads_pages(cache.dtype, cache.shape[-1])


@functools.cache
def _reads_pages(dtype: torch.dtype, dim: int) -> bool:
    paging = Paging(page_size=1, pages=1, fused=False, v_dim=dim, q_len=1)
    return _has_kernels(Spec(out_dtype=jax_dtype(dtype), scale=1.0, paging=paging), dtype, dtype, dim, dim)


def cache_obstacle(cache: Tensor) -> str | None:
    return obstacle(cache) if cache.numel() else None


def forward(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor | None, extras: Extras, into: Buffers
) -> Sequence[Tensor]:
    """`(out, lse)`, and perhaps the lse's error. Each is written into its buffer, if that has fit strides."""
    if is_empty(q, k, extras):
        out = q.new_zeros((*q.shape[:-1], spec.v_dim(v)), dtype=getattr(torch, spec.out_dtype.name))
        lse = without_sinks_in_padding(torch, lse_without_keys(torch, q, extras), extras)
        return (out, lse, torch.zeros_like(lse)) if spec.gives_lse_error(extras) else (out, lse)
    if spec.paging is not None:
        q, k, v = _readable(q), _readable(k), v if v is None else _readable(v)
        takes_q, takes_cache = host_code.Paged.takes(keys_of((q, k, v)))
        k, v = (k, v) if takes_cache else (x if x is None else x.contiguous() for x in (k, v))
        return run(gpu, host_code.Paged, spec, (q if takes_q else q.contiguous(), k, v, *_members(extras)))
    assert v is not None
    plain = _is_plain(q, v)
    given = *(_readable(x if plain else _plain(x)) for x in (q, k, v)), *_arranged(spec, q, extras)
    into = _writable(into, q.ndim) if plain else ()
    out, *rows = _forward_plan(gpu, spec, given, into, _is_training(q, k, v))(tensors_of(*given, *into))
    if not plain:
        out, rows = _like(out, (*q.shape[:-1], v.shape[-1])), [x.view(q.shape[:-1]).detach() for x in rows]
    return out, without_sinks_in_padding(torch, rows[0], extras), *rows[1:]


def forward_plan(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor | None, extras: Extras, *into: Tensor | None
) -> LaunchPlan | None:
    """The launches that are all of `forward`, or None if that would copy a tensor or skip a buffer."""
    given = q, k, v, *extras
    if not _takes_as_they_are(spec, q, k, v, extras):
        return None
    if spec.paging is not None:  # Its kernels write only new results.
        takes_all = not into and all(host_code.Paged.takes(keys_of(given[:3])))
        return plan_for(gpu, host_code.Paged, spec, given) if takes_all else None
    writable = all(map(operator.is_, into, _writable(into, q.ndim)))
    return (
        _forward_plan(gpu, spec, given, into, _is_training(q, k, v)) if _is_plain(q, v) and writable else None
    )


def _forward_plan(gpu: Gpu, spec: Spec, given: Sequence[Any], into: Buffers, is_training: bool) -> LaunchPlan:
    """If the forward has to be compiled, a backward that is likely to follow compiles beside it."""
    launch = plan_for(gpu, host_code.Forward, spec, given, into)
    if is_training and launch.general is not None:
        (q, _, v, *members), empty = given, functools.partial(torch.empty, device="meta")
        out = empty((*q.shape[:-1], v.shape[-1]), dtype=getattr(torch, spec.out_dtype.name))
        lse = empty(q.shape[:-1], dtype=torch.float32)
        saved = Saved(out, lse, out, None, lse if spec.gives_lse_error(Extras(*members)) else None)
        plan_for(gpu, host_code.Backward, spec, (*given, *saved))
    return launch


def _is_training(q: Tensor, k: Tensor, v: Any) -> bool:
    return q.itemsize > 1 and (q.requires_grad or k.requires_grad or v.requires_grad)


def backward(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, saved: Saved, into: Buffers
) -> Sequence[Tensor]:
    """`(dq, dk, dv)`, and the gradients of `spec.learned`."""
    if not spec.learned:
        return _launch_backward(gpu, spec, q, k, v, extras, saved, into)[:3]

    def kernels(spec: Spec) -> Gradients:
        """As `hopper.backward`. A call without scores has launched nothing, and so lacks the last three."""
        dq, dk, dv, *parts = _launch_backward(gpu, spec, q, k, v, extras, saved, into)
        lse, bias = saved.lse, extras.bias
        if not parts:
            d_slopes = torch.zeros_like(lse)
            delta = d_slopes if saved.d_lse is None else -saved.d_lse
            d_bias = None if bias is None else bias.new_zeros(bias.shape)
            return Gradients(dq, dk, dv, delta, d_slopes, d_bias)
        terms, d_slopes, d_bias = parts
        if d_bias is not None:
            d_bias = dbias_cells.gradient(
                d_bias, (math.prod(bias.shape[:-3]), *(1, 1, 1, *bias.shape)[-3:]), k.shape[-3]
            )
            d_bias = d_bias.reshape(bias.shape).contiguous().to(bias.dtype)
        d_slopes = None if d_slopes is None else d_slopes.view(lse.shape)
        return Gradients(dq, dk, dv, delta_from(terms, lse.shape), d_slopes, d_bias)

    gradients, d_options = all_gradients(torch, spec, q, extras, saved, kernels)
    return *gradients[:3], *d_options.values()


def backward_plan(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, *saved: Tensor | None
) -> LaunchPlan | None:
    """The launches that are all of `backward`, or None if that would copy a tensor. Nothing is learned."""
    out, lse, d_out, *more = saved
    rows = [x for x in (lse, *more) if x is not None]
    if q.itemsize == 1 or not (_takes_as_they_are(spec, q, k, v, extras) and _is_plain(q, v)):
        return None
    if any(x is None or obstacle(x) for x in (out, d_out)) or any(x.shape != q.shape[:-1] for x in rows):
        return None
    if not _are([torch.float32] * len(rows), rows):
        return None
    return plan_for(gpu, host_code.Backward, spec, (q, k, v, *extras, *saved))


def _launch_backward(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, saved: Saved, into: Buffers
) -> list[Any]:
    """The results of `host_code.Backward`. Without scores, only zeros for `(dq, dk, dv)`."""
    if is_empty(q, k, extras):
        return [x.new_zeros(x.shape) for x in (q, k, v)]
    plain, d_out = _is_plain(q, v), torch.zeros_like(saved.out) if saved.d_out is None else saved.d_out
    *qkv, out, d_out = (_readable(x if plain else _plain(x)) for x in (q, k, v, saved.out, d_out))
    lse, d_lse, lse_error = (
        x if x is None else _as(torch.float32, x).reshape(qkv[0].shape[:-1])
        for x in (saved.lse, saved.d_lse, saved.lse_error)
    )
    given = *qkv, *_arranged(spec, q, extras), *Saved(out, lse, d_out, d_lse, lse_error)
    into = _writable(into, q.ndim) if plain and not spec.raw_dq else ()
    results = run(gpu, host_code.Backward, spec, given, into)
    if not plain:
        results[:3] = map(_like, results[:3], (q.shape, k.shape, v.shape))
    return results


def plan(gpu: Gpu, spec: Spec, heads: int, kv_heads: int, extras: Extras) -> Tensor:
    if not len(extras.kv_lengths):
        return torch.zeros(0, dtype=torch.int32, device=gpu.device)
    (table,) = run(gpu, host_code.Plan, (spec, heads, kv_heads), _members(extras))
    return table[1:-2, -1].clone(memory_format=torch.contiguous_format)  # Without the spare rows' entries.


def append(
    gpu: Gpu, layout: kv_append.AppendSpec, k_pages: Tensor, v_pages: Tensor | None, tokens: kv_append.Tokens
) -> Tensor | None:
    """Returns the rotated queries, if any."""
    k, q, places = tokens.k, tokens.q, tokens.places
    if _has_no_tokens(tokens):
        return None if q is None else q.clone(memory_format=torch.contiguous_format)
    if places.page_table is not None and not places.page_table.numel():
        places = places._replace(page_table=places.page_table.new_full((len(places.page_table),), -1))
    if isinstance(places.slots, Tensor):
        places = places._replace(slots=places.slots.reshape(k.shape[:-2]))
    arrays = [*map(_as, _TOKEN_DTYPES, (*tokens[:-1], *places))]
    return run(gpu, host_code.Append, layout.rotary, (k_pages, v_pages, *arrays))[0]


def append_plan(
    gpu: Gpu, layout: kv_append.AppendSpec, k_pages: Tensor, v_pages: Tensor | None, tokens: kv_append.Tokens
) -> LaunchPlan | None:
    """The launches that are all of `append`, or None if that would copy or reshape a tensor."""
    arrays, (table, *_, slots, _) = (*tokens[:-1], *tokens.places), tokens.places
    if _has_no_tokens(tokens) or not _are(_TOKEN_DTYPES, arrays) or (table is not None and not table.numel()):
        return None
    if getattr(slots, "shape", None) not in (None, tokens.k.shape[:-2]):
        return None
    return plan_for(gpu, host_code.Append, layout.rotary, (k_pages, v_pages, *arrays))


def _takes_as_they_are(spec: Spec, q: Tensor, k: Tensor, v: Tensor | None, extras: Extras) -> bool:
    if not serves(spec, q, k, v, extras) or is_empty(q, k, extras) or not _are(_DTYPES, extras):
        return False
    return not (
        obstacle(q) or obstacle(k) or (v is not None and obstacle(v))
    ) and broadcast_operands.are_arranged(extras)


def _has_no_tokens(tokens: kv_append.Tokens) -> bool:
    return kv_append.nothing_to_write(tokens.places, tokens.k.shape)


def _is_plain(q: Tensor, v: Tensor | None) -> bool:
    """Whether there is at most one batch axis, and no head dim to pad."""
    return q.ndim < 5 and not (missing_columns(q) or missing_columns(v))


def _plain(x: Tensor) -> Tensor:
    """Pads the head dim, and joins the batch axes into one."""
    missing = missing_columns(x)
    x = torch.nn.functional.pad(x, (0, missing)) if missing else x
    return x.flatten(0, -4) if x.ndim > 4 else x


def _like(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Undoes `_plain`. Autograd must not take the result for a view."""
    return x[..., : shape[-1]].contiguous().view(shape).detach()


def _arranged(spec: Spec, q: Tensor, extras: Extras) -> list[Any]:
    """The members of a dense or packed call's extras, for q, k and v that are `_plain`."""
    batch = q.shape[:-3]

    def flat(name: str, x: Any) -> Any:
        own = sum(axis != "sequences" for axis in AXES[name])
        if name in TABLES or not isinstance(x, Tensor) or x.ndim <= own:
            return x
        rest = x.shape[x.ndim - own :]
        return x.expand(*batch, *rest).reshape(math.prod(batch), *rest)

    extras = broadcast_operands.arranged(spec, extras, batch)
    return _members(Extras(*map(flat, Extras._fields, extras)) if len(batch) > 1 else extras)


def _readable(x: Tensor) -> Tensor:
    return x if obstacle(x) is None else torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x)


def _writable(into: Buffers, ndim: int) -> Sequence[Any]:
    """With None for each buffer that no kernel can write. One with fewer axes than `ndim` is an lse."""
    return [None if x is None or (obstacle if x.ndim == ndim else is_far_apart)(x) else x for x in into]


def _members(extras: Extras) -> list[Any]:
    return [x if x is None else _as(dtype, x) for dtype, x in zip(_DTYPES, extras, strict=True)]


def _as(dtype: torch.dtype | None, x: Any) -> Any:
    """An extra as kernels take it: in `dtype`, or if that is None in its own."""
    if x is None or type(x) is int:
        return x
    x = x.contiguous() if dtype and is_far_apart(x) else x
    return narrowed(x.resolve_neg()) if dtype is torch.int32 else x.resolve_neg().to(dtype or x.dtype)


def _are(dtypes: Sequence[torch.dtype | None], members: Sequence[Any]) -> bool:
    """Whether `_as` would change none of them."""
    pairs = [
        (dtype, x) for dtype, x in zip(dtypes, members, strict=True) if x is not None and type(x) is not int
    ]
    return all(
        (dtype is None or (dtype == x.dtype and not is_far_apart(x))) and not x.is_neg() for dtype, x in pairs
    )
