"""Direct launch of selection attention: PyTorch makes the lists, and a step runs the kernels on them.

The extras come as `_api/selection.py` has checked them. No length chooses among these kernels, so the first
forward and the first backward compile all that there are.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from jaxflash._aot.recording import Buffer, row_major
from jaxflash._base.dynamic_size import Size
from jaxflash._core.selection_lists import Choosers
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.hopper import selection
from jaxflash._transforms.around_kernels import all_gradients
from jaxflash._transforms.primitive import is_empty
from torch_bridge._runtime.arguments import Buffers, jax_dtype, narrowed
from torch_bridge._runtime.direct import host_code, selection_lists
from torch_bridge._runtime.direct.calls import serves
from torch_bridge._runtime.direct.launch_plan import plan_for, run, tensors_of
from torch_bridge._runtime.direct.layouts import PIECE, Layout
from torch_bridge._runtime.direct.operands import (
    is_plain,
    is_training,
    likely_saved,
    members,
    plain,
    readable,
    restored,
)
from torch_bridge._runtime.driver import Gpu

__all__ = ["backward", "backward_plan", "forward", "forward_plan", "serves"]

_REACH = PIECE * 2**31  # Bytes. The dKV kernel finds a sequence's queries by an int32 count of pieces.


class Forward(host_code.Forward):
    """Its operands are those of a dense or packed forward, and last the row-major `Extras.selected`."""

    has_general_kernels = False

    def launch(self, *sizes: int) -> Sequence[Any]:
        return selection.forward(*self.operands(sizes))

    def operands(self, sizes: Sequence[int]) -> tuple[Any, ...]:
        spec, q, k, v, extras = super().operands(sizes)
        selected = _row_major(self.given[-1], *q.shape[:2], k.shape[2], Size(self.given[-1].shape[-1]))
        return spec, q, k, v, extras._replace(selected=selected)

    def other_sizes(self) -> Iterator[tuple[int, ...]]:
        yield from ()


class Backward(Forward):
    """Before `selected` it also takes out, lse, d_out, d_lse and the `Choosers`, all row-major."""

    def launch(self, *sizes: int) -> Sequence[Any]:
        spec, q, k, v, extras = self.operands(sizes)
        out, lse, d_out, d_lse, *lists, _ = self.given[-7:]
        rows, v_dim = q.shape[:3], v.shape[3]
        saved = Saved(
            _row_major(out, *rows, v_dim),
            _row_major(lse, *rows),
            _row_major(d_out, *rows, v_dim),
            d_lse and _row_major(d_lse, *rows),
        )
        choosers = Choosers._make(_row_major(x, q.shape[0], k.shape[2], Size(x.shape[-1])) for x in lists)
        return selection.launch_backward(spec, q, k, v, extras, saved, choosers)[:3]


def _row_major(x: Layout, *shape: int) -> Buffer:
    return Buffer(x.memory, shape, row_major(shape), jax_dtype(x.dtype))


def forward(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, into: Buffers
) -> Sequence[Tensor]:
    """`(out, lse)`, and with `Spec.with_max` each row's largest score. All are new tensors."""
    rows = q.shape[:-1]
    if is_empty(q, k, extras):
        out = q.new_zeros((*rows, v.shape[-1]), dtype=getattr(torch, spec.out_dtype.name))
        return out, *(q.new_full(rows, -torch.inf, dtype=torch.float32) for _ in range(1 + spec.with_max))
    operands, listed = _operands(spec, q, k, v, extras)
    launch = plan_for(gpu, Forward, spec, (*operands, listed.selected))
    if launch.invites_more and is_training(q, k, v):
        _request_backward(gpu, spec, operands, listed)
    out, *per_row = launch(tensors_of(*operands, listed.selected))
    if is_plain(q, v):
        return out, *per_row
    return restored(out, (*rows, v.shape[-1])), *(x.view(rows).detach() for x in per_row)


def backward(
    gpu: Gpu, spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, saved: Saved, into: Buffers
) -> Sequence[Tensor]:
    """`(dq, dk, dv)`, and the gradient of a learned scale. All are new tensors."""

    def kernels(spec: Spec) -> Gradients:
        if is_empty(q, k, extras):
            return Gradients(*(x.new_zeros(x.shape) for x in (q, k, v)))
        (plain_q, *rest), listed = _operands(spec, q, k, v, extras)
        d_out = torch.zeros_like(saved.out) if saved.d_out is None else saved.d_out
        out, d_out = (readable(plain(x).contiguous()) for x in (saved.out, d_out))
        lse, d_lse = (
            x if x is None else x.resolve_neg().float().contiguous() for x in (saved.lse, saved.d_lse)
        )
        choosers = selection_lists.choosers(spec, listed, k.shape[-3])
        given = _within_reach(plain_q, d_out), *rest, out, lse, d_out, d_lse, *choosers, listed.selected
        results = run(gpu, Backward, spec, given)
        return Gradients(
            *(results if is_plain(q, v) else map(restored, results, (q.shape, k.shape, v.shape)))
        )

    gradients, d_options = all_gradients(torch, spec, q, extras, saved, kernels)
    return *gradients[:3], *d_options.values()


def forward_plan(*_: Any) -> None:
    """Launches are never all of a call, since PyTorch makes the lists before them."""


backward_plan = forward_plan


def _operands(spec: Spec, q: Tensor, k: Tensor, v: Tensor, extras: Extras) -> tuple[list[Any], Extras]:
    """Those of `host_code.Forward`, and the extras with tidy offsets and the real `selected`."""
    (indices, counts), offsets = extras.selected, extras.cu_seqlens_q
    if offsets is not None:
        offsets = selection_lists.tidy(narrowed(offsets), len(q))
    counts = narrowed(counts) if isinstance(counts, Tensor) else counts
    blocks = selection_lists.selected(spec, narrowed(indices), counts, offsets, k.shape[-3])
    extras = extras._replace(cu_seqlens_q=offsets, cu_seqlens_k=offsets, selected=None)
    operands = [*(readable(plain(x)) for x in (q, k, v)), *members(extras)]
    return operands, extras._replace(selected=blocks.flatten(0, -4) if blocks.ndim > 4 else blocks)


def _within_reach(q: Tensor, d_out: Tensor) -> Tensor:
    """q, or a copy if its rows lie too far apart for the dKV kernel."""
    rows, heads, dim = q.shape[-3:]
    if rows * heads * max(dim, d_out.shape[-1]) * q.itemsize > _REACH:
        raise NotImplementedError(
            f"The backward of selection_attention takes up to {_REACH >> 30} GiB of q, and of the output, in "
            f"one batch entry or packed call, but they are {tuple(q.shape)} and {tuple(d_out.shape)}."
        )
    return q if (rows * q.stride(-3) + heads * q.stride(-2)) * q.itemsize <= _REACH else q.contiguous()


def _request_backward(gpu: Gpu, spec: Spec, operands: Sequence[Any], listed: Extras) -> None:
    """Has the backward that is likely to follow compile beside the forward."""
    out, lse, *_ = likely_saved(spec, operands[0], operands[2], has_lse_error=False)
    lists = lse.new_empty(1, dtype=torch.int32)
    learned = frozenset(["scale"] if getattr(listed.scale, "requires_grad", False) else [])
    d_lse = lse if spec.with_max else None
    spec = dataclasses.replace(spec, learned=learned, with_max=False)
    plan_for(gpu, Backward, spec, (*operands, out, lse, out, d_lse, lists, lists, listed.selected))
