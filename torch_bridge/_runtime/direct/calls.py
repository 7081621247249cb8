"""The entry points of direct launch. Each brings its tensors into a form that kernels take, and runs a step.

q, k and v are `[*batch, rows, heads, dim]`. The extras are in the caller's shapes and dtypes.
"""

import gc
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jaxflash._aot import trial, workers
from jaxflash._core import dbias_cells, kv_append
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.mosaic.bwd.gradients import delta_from
from jaxflash._transforms.around_kernels import all_gradients, lse_without_keys, without_sinks_in_padding
from jaxflash._transforms.jit import missing_columns
from jaxflash._transforms.primitive import is_empty
from torch_bridge._runtime.arguments import Buffers
from torch_bridge._runtime.direct import broadcast_operands, host_code, operands, selection_lists
from torch_bridge._runtime.direct.appending import AppendingPaged
from torch_bridge._runtime.direct.launch_plan import LaunchPlan, plan_for, run, tensors_of
from torch_bridge._runtime.direct.layouts import keys_of, obstacle
from torch_bridge._runtime.driver import Gpu

_TOKEN_DTYPES = [None] * 5 + [torch.float32] * 2 + [torch.int32] * len(kv_append.Places._fields)


def tried(device: torch.device) -> Gpu:
    """Opens a GPU. Raises if this installation cannot launch kernels on it directly."""
    gpu = Gpu.open(device)
    with torch.cuda.stream(torch.cuda.Stream(device)):
        whole = torch.arange(3 * 2 * trial.WIDTH, dtype=torch.float32, device=device)
        rows = whole.view(3, 2, trial.WIDTH)[:, 1:]
        launch = plan_for(gpu, host_code.Trial, None, [rows])
        if launch.invites_more:  # The call's kernels will follow, and workers take seconds to start.
            workers.start()
        # The imports so far have made a full collection due. Here it delays the start, and no later step.
        if gc.isenabled():
            gc.collect()
        (result,) = launch([rows])
        if result.tolist() != [x + 3 + trial.ADDEND for x in (*rows[:, 0, 0].tolist(), 0)]:
            raise RuntimeError(f"a trial kernel gave {result.tolist()}")
    return gpu


def serves(spec: Spec, q: Tensor, k: Tensor, v: Tensor | None, extras: Extras) -> bool:
    """Whether the call is for a Mosaic kernel set, and if paged, moves its rows in whole pieces."""
    if spec.paging is None:
        return spec.backend != "portable"
    return (
        spec.backend != "portable"
        and not spec.paging.v_dim % 8
        and serves_cache(k)
        and (v is None or serves_cache(v))
    )


def serves_cache(cache: Tensor) -> bool:
    return cache.ndim > 3 and not missing_columns(cache)


def cache_obstacle(cache: Tensor) -> str | None:
    return obstacle(cache) if cache.numel() else None


def forward(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor | None, extras: Extras, into: Buffers
) -> Sequence[Tensor]:
    """The output and the `Spec.row_results`. Each is written into its buffer, if that has fit strides."""
    if is_empty(q, k, extras):
        out = q.new_zeros((*q.shape[:-1], spec.v_dim(v)), dtype=getattr(torch, spec.out_dtype.name))
        lse = without_sinks_in_padding(torch, lse_without_keys(torch, q, extras), extras)
        more = [0.0] * spec.gives_lse_error(extras) + [-torch.inf] * spec.with_max
        return out, lse, *(torch.full_like(lse, x) for x in more)
    if spec.paging is not None:
        q, k, v = operands.readable(q), operands.readable(k), v if v is None else operands.readable(v)
        if extras.selected is not None:
            extras = extras._replace(selected=selection_lists.over_cache(spec, *extras.selected))
        takes_q, takes_cache = host_code.Paged.takes(keys_of((q, k, v)))
        k, v = (k, v) if takes_cache else (x if x is None else x.contiguous() for x in (k, v))
        given = q if takes_q else q.contiguous(), k, v, *operands.members(extras)
        return run(gpu, host_code.Paged, spec, given, operands.writable(into, q.ndim))
    assert v is not None
    given = *(operands.readable(operands.plain(x)) for x in (q, k, v)), *operands.arranged(spec, q, extras)
    into = operands.writable(into, q.ndim) if (is_plain := operands.is_plain(q, v)) else ()
    launch = plan_for(gpu, host_code.Forward, spec, given, into, operands.is_training(q, k, v))
    out, *rows = launch(tensors_of(*given, *into))
    if not is_plain:
        out = operands.restored(out, (*q.shape[:-1], v.shape[-1]))
        rows = [x.view(q.shape[:-1]).detach() for x in rows]
    return out, without_sinks_in_padding(torch, rows[0], extras), *rows[1:]


def forward_plan(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor | None, extras: Extras, *into: Tensor | None
) -> LaunchPlan | None:
    """The launches that are all of `forward`, or None if that would copy a tensor or skip a buffer."""
    if extras.selected is not None:
        if not selection_lists.is_ready(spec, *extras.selected):
            return None
        extras = extras._replace(selected=extras.selected[0])
    given = q, k, v, *extras
    if not operands.are_writable(into, q.ndim):
        return None
    if spec.paging is not None:
        takes_all = _takes_paged(spec, q, k, v, extras)
        return plan_for(gpu, host_code.Paged, spec, given, into) if takes_all else None
    if not (takes_as_they_are(spec, q, k, v, extras) and operands.is_plain(q, v)):
        return None
    return plan_for(gpu, host_code.Forward, spec, given, into, operands.is_training(q, k, v))


def backward(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, saved: Saved, into: Buffers
) -> Sequence[Tensor]:
    """`(dq, dk, dv)`, and the gradients of `spec.learned`."""
    if not spec.learned:
        return _launch_backward(gpu, spec, q, k, v, extras, saved, into)[:3]

    def kernels(spec: Spec) -> Gradients:
        """As `gradients.backward`. A call without scores launches nothing, and so lacks the last three."""
        dq, dk, dv, *parts = _launch_backward(gpu, spec, q, k, v, extras, saved, into)
        lse, bias = saved.lse, extras.bias
        if not parts:
            d_slopes = torch.zeros_like(lse)
            delta = d_slopes if saved.d_lse is None else -saved.d_lse
            d_bias = None if bias is None else bias.new_zeros(bias.shape)
            return Gradients(dq, dk, dv, delta, d_slopes, d_bias)
        terms, d_slopes, d_bias = parts
        if d_bias is not None:
            shape = math.prod(bias.shape[:-3]), *(1, 1, 1, *bias.shape)[-3:]
            d_bias = dbias_cells.gradient(d_bias, shape, k.shape[-3])
            d_bias = d_bias.reshape(bias.shape).contiguous().to(bias.dtype)
        d_slopes = None if d_slopes is None else d_slopes.view(lse.shape)
        return Gradients(dq, dk, dv, delta_from(terms, lse.shape), d_slopes, d_bias)

    gradients, d_options = all_gradients(torch, spec, q, extras, saved, kernels)
    return *gradients[:3], *d_options.values()


def backward_plan(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, *more: Tensor | None
) -> LaunchPlan | None:
    """The launches that are all of `backward`, or None if that would copy a tensor or skip a buffer.

    `more` are the members of `Saved`, and then any buffers. Nothing is learned.
    """
    saved, into = Saved._make(more[: len(Saved._fields)]), more[len(Saved._fields) :]
    takes_inputs = q.itemsize > 1 and operands.is_plain(q, v) and takes_as_they_are(spec, q, k, v, extras)
    if not (takes_inputs and operands.is_saved_in_form(q, saved) and operands.are_writable(into, q.ndim)):
        return None
    return plan_for(gpu, host_code.Backward, spec, (q, k, v, *extras, *saved), into)


def _launch_backward(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, saved: Saved, into: Buffers
) -> list[Any]:
    """The results of `host_code.Backward`. Without scores, only zeros for `(dq, dk, dv)`."""
    if is_empty(q, k, extras):
        return [x.new_zeros(x.shape) for x in (q, k, v)]
    qkv, is_plain = [operands.readable(operands.plain(x)) for x in (q, k, v)], operands.is_plain(q, v)
    given = *qkv, *operands.arranged(spec, q, extras), *operands.saved_in_form(qkv[0].shape[:-1], saved)
    into = operands.writable(into, q.ndim) if is_plain and not spec.raw_dq else ()
    results = run(gpu, host_code.Backward, spec, given, into)
    if not is_plain:
        results[:3] = map(operands.restored, results[:3], (q.shape, k.shape, v.shape))
    return results


def plan(gpu: Gpu, spec: Spec, heads: int, kv_heads: int, extras: Extras) -> Tensor:
    if not len(extras.kv_lengths):
        return torch.zeros(0, dtype=torch.int32, device=gpu.device)
    (table,) = run(gpu, host_code.Plan, (spec, heads, kv_heads), operands.members(extras))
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
    arrays = [*map(operands.converted, _TOKEN_DTYPES, (*tokens[:-1], *places))]
    return run(gpu, host_code.Append, layout.rotary, (k_pages, v_pages, *arrays))[0]


def append_plan(
    gpu: Gpu, layout: kv_append.AppendSpec, k_pages: Tensor, v_pages: Tensor | None, tokens: kv_append.Tokens
) -> LaunchPlan | None:
    """The launches that are all of `append`, or None if that would copy or reshape a tensor."""
    given = k_pages, v_pages, *tokens[:-1], *tokens.places
    return plan_for(gpu, host_code.Append, layout.rotary, given) if _takes_tokens(tokens) else None


def appending_plan(
    gpu: Gpu,
    spec: Spec,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    extras: Extras,
    layout: kv_append.AppendSpec,
    k_pages: Tensor,
    v_pages: Tensor | None,
    tokens: kv_append.Tokens,
) -> LaunchPlan | None:
    """The launches of `append` and then a paged `forward`, or None if either would copy a tensor."""
    if not (_takes_tokens(tokens) and _takes_paged(spec, q, k, v, extras)):
        return None
    given = q, k, v, *extras, k_pages, v_pages, *tokens[:-1], *tokens.places
    return plan_for(gpu, AppendingPaged, (spec, layout.rotary), given)


def _takes_tokens(tokens: kv_append.Tokens) -> bool:
    table, slots = tokens.places.page_table, tokens.places.slots
    return (
        not _has_no_tokens(tokens)
        and operands.are_converted(_TOKEN_DTYPES, (*tokens[:-1], *tokens.places))
        and (table is None or table.numel() > 0)
        and getattr(slots, "shape", None) in (None, tokens.k.shape[:-2])
    )


def _takes_paged(spec: Spec, q: Tensor, k: Tensor, v: Tensor | None, extras: Extras) -> bool:
    return takes_as_they_are(spec, q, k, v, extras) and all(host_code.Paged.takes(keys_of((q, k, v))))


def takes_as_they_are(spec: Spec, q: Tensor, k: Tensor, v: Tensor | None, extras: Extras) -> bool:
    if (
        not serves(spec, q, k, v, extras)
        or is_empty(q, k, extras)
        or not operands.are_converted(operands.DTYPES, extras)
    ):
        return False
    needs_copy = obstacle(q) or obstacle(k) or (v is not None and obstacle(v))
    return not needs_copy and broadcast_operands.are_arranged(extras)


def _has_no_tokens(tokens: kv_append.Tokens) -> bool:
    return kv_append.nothing_to_write(tokens.places, tokens.k.shape)
