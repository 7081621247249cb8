"""Sends the two steps through DLPack, padded to their bucket.

The kernels take lengths only as offsets. So a dense call with as many queries as keys goes as a packed one,
and any other keeps its shapes.
"""

import math
from typing import Any

import torch

from jaxflash._api.selection import Choices
from jaxflash._core.spec import Extras, Spec
from torch_bridge._api.selection import steps
from torch_bridge._runtime.transport import leaving_room
from torch_bridge._runtime.xla import dlpack
from torch_bridge._runtime.xla.buckets import Bucket, Sizes, even_offsets, trim


def forward(spec: Spec, q: Any, k: Any, v: Any, extras: Extras, choices: Choices) -> list[torch.Tensor]:
    """`(out, lse)`, and with `Spec.with_max` each row's largest score."""
    return _run(steps.forward, spec, (q, k, v), extras, choices)


def backward(spec: Spec, *operands: Any, saved: tuple[Any, ...]) -> list[torch.Tensor]:
    """From the operands of `forward` and `(out, lse, d_out, d_lse)` to `(dq, dk, dv)` and any `d_scale`."""
    q, k, v, extras, choices = operands
    return _run(steps.backward, spec, (q, k, v, *saved), extras, choices)


def _run(
    step: dlpack.Step, spec: Spec, tensors: tuple[Any, ...], extras: Extras, choices: Choices
) -> list[torch.Tensor]:
    """`tensors` begin with q and k. Each of them has the tokens first, as does each result but a scalar."""
    (q, k, *_), (indices, counts, offsets) = tensors, choices
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("selection_attention goes through DLPack, and cannot be captured in a CUDA graph.")
    spec, rows = leaving_room(spec, q), q.shape[:-2]
    if isinstance(counts, int):
        counts = indices.new_full((), counts, dtype=torch.int32)
    if offsets is None and rows[-1] == k.shape[-3] > 0:
        offsets = even_offsets(math.prod(rows[:-1]), rows[-1], q.device)
    if offsets is None:
        return dlpack.run(step, spec, tensors, extras, Choices(indices, counts, None), None)

    counts = None if counts is None else counts.expand(indices.shape[:-1])
    packed = [x if x is None else x.flatten(0, len(rows) - 1) for x in (*tensors, indices, counts)]
    named = [(x, () if x is None else ("q", *[None] * (x.ndim - 1))) for x in packed]
    tokens = math.prod(rows)
    bucket = Bucket.of(Sizes(len(offsets) - 1, tokens, tokens), named[:3])  # The same in both steps.
    *padded, indices, counts = (bucket.pad(*x) for x in named)
    choices = Choices(indices, counts, bucket.pad(offsets, ("offsets",)))
    results = dlpack.run(step, spec, tuple(padded), extras, choices, bucket.sizes_on(q.device))
    # Autograd would refuse to let a view be edited.
    return [trim(x, [tokens]).resize_(*rows, *x.shape[1:]) if x.ndim else x for x in results]
