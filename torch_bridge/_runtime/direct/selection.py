"""Direct launch of selection attention: PyTorch makes the lists, and a step runs the kernels on them.

The extras come as `_api/selection.py` has checked them. No length chooses among these kernels, so the first
forward and the first backward compile all that there are.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import torch
from torch import Tensor

from jaxflash._base.dynamic_size import Size
from jaxflash._core.selection_lists import Choosers
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels import backends
from jaxflash._kernels.mosaic.bwd.gradients import delta_from
from jaxflash._transforms.around_kernels import all_gradients, lse_without_keys
from jaxflash._transforms.primitive import is_empty
from torch_bridge._runtime.arguments import Buffers, jax_dtype, narrowed
from torch_bridge._runtime.direct import host_code, selection_lists
from torch_bridge._runtime.direct.calls import serves, takes_as_they_are
from torch_bridge._runtime.direct.launch_plan import LaunchPlan, plan_for, run, tensors_of
from torch_bridge._runtime.direct.layouts import PIECE
from torch_bridge._runtime.direct.operands import (
    is_plain,
    is_training,
    likely_saved,
    members,
    plain,
    readable,
    restored,
)
from torch_bridge._runtime.direct.steps import Step
from torch_bridge._runtime.driver import Gpu

__all__ = ["backward", "backward_plan", "forward", "forward_plan", "serves"]

_REACH = PIECE * 2**31  # Bytes. The dKV kernel finds a sequence's queries by an int32 count of pieces.


class Forward(host_code.Forward):
    """Its operands are those of a dense or packed forward, with a row-major `Extras.selected`."""

    has_general_kernels = False

    def other_sizes(self) -> Iterator[tuple[int, ...]]:
        yield from ()

    @staticmethod
    def likely_backward(gpu: Gpu, static: Any, given: Sequence[Any]) -> tuple[type[Step], Any, Sequence[Any]]:
        q, k, v, *extras = given
        if torch.are_deterministic_algorithms_enabled():
            static = dataclasses.replace(static, deterministic=True)
        out, lse, *_ = likely_saved(static, q, v, has_lse_error=False)
        lists = lse.new_empty(1, dtype=torch.int32) if _needs_choosers(gpu, static, q, k, v) else None
        named = zip(Extras._fields, extras, strict=True)
        learned = frozenset([name for name, x in named if getattr(x, "requires_grad", False)])
        spec = dataclasses.replace(static, learned=learned, with_max=False)
        return Backward, spec, (*given, out, lse, out, lse if static.with_max else None, lists, lists)


class Backward(Forward):
    """Then come out, lse, d_out, d_lse and, if the kernels need them, the `Choosers`, all row-major.

    It gives dq, dk, dv and the terms of delta. The last two may be None.
    """

    def launch(self, *sizes: int) -> Sequence[Any]:
        spec, q, k, v, extras = self.operands(sizes)
        out, lse, d_out, d_lse, *lists = self.given[-6:]
        rows, v_dim = q.shape[:3], v.shape[3]
        saved = Saved(
            out.as_row_major(*rows, v_dim),
            lse.as_row_major(*rows),
            d_out.as_row_major(*rows, v_dim),
            d_lse and d_lse.as_row_major(*rows),
        )
        choosers = lists[0] and Choosers._make(
            x.as_row_major(q.shape[0], k.shape[2], Size(x.shape[-1])) for x in lists
        )
        return host_code.backward((spec, q, k, v, extras), saved, choosers)[:4]

    def shown(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return super().shown(shape) if len(shape) == 4 else shape


def forward(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, into: Buffers
) -> Sequence[Tensor]:
    """`(out, lse)`, and with `Spec.with_max` each row's largest score. All are new tensors."""
    rows = q.shape[:-1]
    if is_empty(q, k, extras):
        out = q.new_zeros((*rows, v.shape[-1]), dtype=getattr(torch, spec.out_dtype.name))
        lse = lse_without_keys(torch, q, extras)
        return (out, lse, lse.clone()) if spec.with_max else (out, lse)
    qkv, listed = _operands(spec, q, k, v, extras)
    given = *qkv, *members(listed)
    out, lse, *row_max = plan_for(gpu, Forward, spec, given, (), is_training(q, k, v))(tensors_of(*given))
    if row_max and extras.sinks is not None:  # A token of no sequence has no sink.
        row_max = [row_max[0].where(lse == -torch.inf, row_max[0].maximum(extras.sinks.float()))]
    if is_plain(q, v):
        return out, lse, *row_max
    return restored(out, (*rows, v.shape[-1])), *(x.view(rows).detach() for x in (lse, *row_max))


def forward_plan(gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras) -> LaunchPlan | None:
    """The launches that are all of `forward`, or None if PyTorch has anything to do around them."""
    needs_more = extras.packed or (spec.with_max and extras.sinks is not None) or not is_plain(q, v)
    if needs_more or not selection_lists.is_ready(spec, *extras.selected):
        return None
    extras = extras._replace(selected=extras.selected[0])
    if not takes_as_they_are(spec, q, k, v, extras):
        return None
    return plan_for(gpu, Forward, spec, (q, k, v, *extras), (), is_training(q, k, v))


def backward(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, saved: Saved, into: Buffers
) -> Sequence[Tensor | None]:
    """`(dq, dk, dv)`, and the gradients of `spec.learned`. dv is None where dk holds that of a latent."""

    def kernels(spec: Spec) -> Gradients:
        if is_empty(q, k, extras):
            delta = torch.zeros_like(saved.lse) if saved.d_lse is None else -saved.d_lse
            return Gradients(q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape), delta)
        (plain_q, *kv), listed = _operands(spec, q, k, v, extras)
        d_out = torch.zeros_like(saved.out) if saved.d_out is None else saved.d_out
        out, d_out = (readable(plain(x).contiguous()) for x in (saved.out, d_out))
        lse, d_lse = (
            x if x is None else x.resolve_neg().float().contiguous() for x in (saved.lse, saved.d_lse)
        )
        choosers: Sequence[Any] = None, None
        if _needs_choosers(gpu, spec, plain_q, *kv):
            plain_q, choosers = (
                _within_reach(plain_q, d_out),
                selection_lists.choosers(spec, listed, k.shape[-3]),
            )
        given = plain_q, *kv, *members(listed), out, lse, d_out, d_lse, *choosers
        dq, dk, dv, terms = run(gpu, Backward, spec, given)
        if not is_plain(q, v):
            dq, dk, dv = (x if x is None else restored(x, y.shape) for x, y in ((dq, q), (dk, k), (dv, v)))
        return Gradients(dq, dk, dv, None if terms is None else delta_from(terms, saved.lse.shape))

    gradients, d_options = all_gradients(torch, spec, q, extras, saved, kernels)
    return *gradients[:3], *d_options.values()


def backward_plan(*_: Any) -> None:
    """A backward is long enough not to need one."""


def _needs_choosers(gpu: Gpu, spec: Spec, *qkv: Tensor) -> bool:
    q, k, v = (jax.ShapeDtypeStruct(x.shape[-1:], jax_dtype(x.dtype)) for x in qkv)
    backend = backends.choose(gpu.target, spec, q, k, v, Extras()).backend
    return backends.kernel_set(backend).needs_choosers(spec, k.shape[0], v.shape[0])


def _operands(spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras) -> tuple[list[Tensor], Extras]:
    """q, k and v as the kernels take them, and the extras with tidy offsets and the real `selected`."""
    if extras.packed:
        q_offsets = k_offsets = selection_lists.tidy(narrowed(extras.cu_seqlens_q), len(q))
        if extras.cu_seqlens_k is not None:
            k_offsets = selection_lists.tidy(narrowed(extras.cu_seqlens_k), len(k))
        extras = extras._replace(cu_seqlens_q=q_offsets, cu_seqlens_k=k_offsets)
    indices, counts = extras.selected
    blocks = selection_lists.selected(spec, indices, counts, extras, k.shape[-3])
    extras = extras._replace(selected=blocks.flatten(0, -4) if blocks.ndim > 4 else blocks)
    return [readable(plain(x)) for x in (q, k, v)], extras


def _within_reach(q: Tensor, d_out: Tensor) -> Tensor:
    """q, or a copy if its rows lie too far apart for the dKV kernel."""
    rows, heads, dim = q.shape[-3:]
    if rows * heads * max(dim, d_out.shape[-1]) * q.itemsize > _REACH:
        raise NotImplementedError(
            f"The backward of selection_attention takes up to {_REACH >> 30} GiB of q, and of the output, in "
            f"one batch entry or packed call, but they are {tuple(q.shape)} and {tuple(d_out.shape)}."
        )
    return q if (rows * q.stride(-3) + heads * q.stride(-2)) * q.itemsize <= _REACH else q.contiguous()
