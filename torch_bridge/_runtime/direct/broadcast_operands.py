"""Brings a bias, a mask and segment ids into the form in which direct launch takes them.

Their last axis that is not broadcast has stride 1, and all other strides are multiples of 16 bytes. So a
kernel knows how each row lies within its 16-byte pieces, whatever the lengths.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from jaxflash._core.spec import KV_PADDING, Q_PADDING, Extras, Spec
from torch_bridge._runtime import expanded
from torch_bridge._runtime.arguments import narrowed
from torch_bridge._runtime.direct.layouts import FAR_APART, PIECE
from torch_bridge._runtime.formulas import cached

_BIAS_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def arranged(spec: Spec, extras: Extras, batch: Sequence[int] = ()) -> Extras:
    """Returns a bias or a mask itself if it can. One whose gradient is wanted must not repeat its memory.

    `batch` are the call's batch axes, if it has several.
    """
    tables: dict[str, Any] = {}
    if (bias := extras.bias) is not None:
        bias = bias if bias.dtype in _BIAS_DTYPES else bias.float()
        tables["bias"] = _in_pieces(bias, "bias" in spec.learned and bool(expanded.repeated_axes(bias)))
    if extras.mask is not None:
        tables["mask"] = _in_pieces(extras.mask)
    if extras.q_segment_ids is not None:
        q_ids, kv_ids = narrowed(extras.q_segment_ids).clamp(min=Q_PADDING), narrowed(extras.kv_segment_ids)
        kv_ids = torch.where(kv_ids < 0, KV_PADDING, kv_ids)
        # compute-sanitizer takes a `cp.async` of part of a piece for one of all, so the last is made whole.
        tables["q_segment_ids"] = _in_pieces(q_ids[..., None, :, None], copy=q_ids.nbytes % PIECE > 0)
        tables["kv_segment_ids"] = _in_pieces(kv_ids[..., None, None, :], copy=kv_ids.nbytes % PIECE > 0)
    if len(batch) > 1:
        tables = {name: _over(batch, x) for name, x in tables.items()}
    return extras._replace(**tables) if tables else extras


def are_arranged(extras: Extras) -> bool:
    bias, mask = extras.bias, extras.mask
    fit = all(x is None or _lies_in_pieces(x) for x in (bias, mask))
    return fit and extras.q_segment_ids is None and (bias is None or bias.dtype in _BIAS_DTYPES)


def _over(batch: Sequence[int], x: torch.Tensor) -> torch.Tensor:
    """Joins the operand's batch axes. If it has only some of the call's, it is expanded to those again."""
    if x.ndim < 4:
        return x
    joined = _in_pieces(x.flatten(0, -4))
    if len(joined) in (1, math.prod(batch)):
        return joined
    return joined.unflatten(0, x.shape[:-3]).expand(*batch, -1, -1, -1)


def _in_pieces(x: torch.Tensor, copy: bool = False) -> torch.Tensor:
    if _lies_in_pieces(x) and not copy:
        return x
    x = torch.atleast_2d(x)
    return _padded(x.mT).mT if x.shape[-1] == 1 else _padded(x)


def _padded(x: torch.Tensor) -> torch.Tensor:
    padded = x.new_empty((*x.shape[:-1], x.shape[-1] + -x.shape[-1] % PIECE))
    return padded[..., : x.shape[-1]].copy_(x)


def _lies_in_pieces(x: torch.Tensor) -> bool:
    return not (x.data_ptr() % PIECE or x.is_neg()) and _strides_fit(x.shape, x.stride(), x.itemsize)


@cached
def _strides_fit(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    steps = [0, 0, *(n * itemsize * (size > 1) for size, n in zip(shape, strides, strict=True))]
    *outer, inner = steps if steps[-1] else steps[:-1]
    return inner in (0, itemsize) and not any(n % PIECE for n in outer) and steps[-2] < FAR_APART
