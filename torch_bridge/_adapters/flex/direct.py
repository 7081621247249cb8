"""`flex_attention` by direct launch: its entry points, as in `_runtime/direct/calls.py`, and its steps."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxflash._aot.recording import Buffer
from jaxflash._base.broadcast import Broadcast
from jaxflash._base.dynamic_size import Ramp, Size
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._kernels.mosaic.block_lists_kernel import kinds_from_lists
from jaxflash._kernels.mosaic.bwd.dcaptures import copies_of_sums
from jaxflash._transforms.jit import missing_columns
from jaxflash._transforms.primitive import is_empty
from torch_bridge._adapters.flex.closures import ALIGNMENT
from torch_bridge._adapters.flex.jitted import FlexSpec
from torch_bridge._adapters.flex.lowering import lowered
from torch_bridge._runtime.arguments import Buffers, jax_dtype
from torch_bridge._runtime.direct import calls, host_code, operands
from torch_bridge._runtime.direct.launch_plan import LaunchPlan, plan_for, run, tensors_of
from torch_bridge._runtime.direct.layouts import Layout, obstacle, spread
from torch_bridge._runtime.direct.steps import Step
from torch_bridge._runtime.driver import Gpu

_EXTRAS = Extras()
FIRST_OWN = 3 + len(_EXTRAS)
_INTEGERS = torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
_READABLE = frozenset((*_INTEGERS, torch.bfloat16, torch.float16, torch.float32))


class Functions(NamedTuple):
    """A step's `static`: a spec with the kernels' graphs, and how many tensors each of those reads."""

    spec: Spec
    of_mask: int
    of_score: int

    @property
    def deterministic(self) -> bool:
        return self.spec.deterministic


class Forward(host_code.Forward):
    """After the operands of a dense forward come the functions' tensors, which are contiguous.

    Its general kernels take the tiles that serve any lengths, and need no limits.
    """

    def operands(self, sizes: Sequence[int]) -> tuple[Any, ...]:
        (spec, of_mask, of_score), own = self.static, self.given[FIRST_OWN:]
        spec, q, k, v, extras = host_code.Forward(spec, self.given[:FIRST_OWN]).operands(sizes)
        extras = extras._replace(
            mask_arrays=spec.mask_function and arrays_of(own[:of_mask]),
            score_arrays=spec.score_function and arrays_of(own[of_mask : of_mask + of_score]),
            q_offset=Ramp((1,), 0, 0),  # Queries and keys both count from 0.
            batch_numbers=Ramp((q.shape[0], 1), 0, 1),
            head_numbers=Ramp((1, q.shape[2]), 0, 1),
        )
        return spec, q, k, v, extras

    @staticmethod
    def likely_backward(gpu: Gpu, static: Any, given: Sequence[Any]) -> tuple[type[Step], Any, Sequence[Any]]:
        spec, learned = static.spec, _learned(static, given)
        saved = operands.likely_saved(spec, given[0], given[2], spec.score_function is not None)
        sums = (_sums(x, saved.out.device) for x in learned.values())
        static = static._replace(spec=dataclasses.replace(spec, learned=frozenset(learned), with_max=False))
        return Backward, static, (*given, *saved, *sums)


class Backward(Forward):
    """Then come `Saved`, and each learned tensor's sums, `[copies, entries]`. It gives dq, dk and dv."""

    is_backward = True

    def launch(self, *sizes: int) -> Sequence[Any]:
        spec, q, k, v, extras = self.operands(sizes)
        out, lse, d_out, d_lse, lse_error, *sums = self.given[FIRST_OWN + sum(self.static[1:]) :]
        out, d_out = (x.rows(*q.shape[:2]) for x in (out, d_out))
        lse, d_lse, lse_error = (spread(x, q.shape[:3]) for x in (lse, d_lse, lse_error))
        for x in sums:
            (copies, entries), fp32 = x.shape, np.dtype(np.float32)
            added = Buffer(x.memory, (int(copies), 1, Size(entries)), (Size(entries), 0, 1), fp32)
            extras = extras._replace(score_arrays=(*extras.score_arrays, added))
        return host_code.backward((spec, q, k, v, extras), Saved(out, lse, d_out, d_lse, lse_error))[:3]

    other_sizes = host_code.Backward.other_sizes


class BlockKinds(Step):
    """Its operands are the number of columns, and the `Blocks.lists`."""

    def launch(self, *sizes: int) -> Sequence[Any]:
        columns, *lists = self.given
        rows = tuple(map(Size, (1, 1, *lists[0].shape)[-3:]))
        partial, *full = (
            (spread(counts, rows), spread(indices, (*rows, Size(indices.shape[-1]))))
            for counts, indices in zip(lists[::2], lists[1::2], strict=True)
        )
        return [kinds_from_lists(partial, full[0] if full else None, Size(columns))]


def arrays_of(tensors: Sequence[Layout]) -> tuple[Any, ...]:
    """As `lowered` numbers them, and as a `Table` reads them."""

    def flat(x: Layout) -> Broadcast:
        dtype = {torch.bool: torch.int8, torch.int64: torch.int32}.get(x.dtype, x.dtype)
        entries = Size(math.prod(x.shape) * (x.dtype.itemsize // dtype.itemsize))
        return Broadcast(Buffer(x.memory, (1, entries), (0, 1), jax_dtype(dtype)), (), ())

    return *map(flat, tensors), *(Size(n) for x in tensors for n in x.shape)


def block_kinds(gpu: Gpu, lists: Sequence[Tensor], columns: int) -> Tensor | None:
    """`blocks.kinds_of` in one launch, or None unless the lists are as `create_block_mask` makes them."""
    rows, device = lists[0].shape, lists[0].device
    for at, x in enumerate(lists):
        is_plain = type(x) is Tensor and x.dtype is torch.int32 and x.device == device and not x.is_neg()
        if not is_plain or (x.shape[:-1] if at % 2 else x.shape) != rows:
            return None
    return run(gpu, BlockKinds, None, (columns, *lists))[0] if columns and rows.numel() else None


def serves(spec: FlexSpec, q: Tensor, k: Tensor, v: Tensor, extras: Extras) -> bool:
    """Whether the kernels take the call, with its functions and their tensors."""
    tensors = _closed_over(extras)
    if not all(x.dtype in _READABLE and x.numel() << (x.itemsize == 8) < 2**31 for x in tensors):
        return False
    try:
        return calls.serves(functions_of(spec, extras).spec, q, k, v, Extras())
    except NotImplementedError:  # DLPack leaves a part of the function to XLA, or says what is wrong.
        return False


def forward(
    gpu: Gpu, spec: FlexSpec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, into: Buffers
) -> Sequence[Tensor]:
    """The output and the `Spec.row_results`."""
    if is_empty(q, k, extras):
        return calls.forward(gpu, spec, q, k, v, extras, ())
    given = *map(_readable, (q, k, v)), *_EXTRAS, *map(flattened, _closed_over(extras))
    out, *rows = _forward_plan(gpu, functions_of(spec, extras), given)(tensors_of(*given))
    return _trimmed(out, v), *rows


def forward_plan(
    gpu: Gpu, spec: FlexSpec, q: Tensor, k: Tensor, v: Tensor, extras: Extras
) -> LaunchPlan | None:
    """The launches that are all of `forward`, or None if that would copy a tensor."""
    if not _takes_as_they_are(spec, q, k, v, extras):
        return None
    return _forward_plan(gpu, functions_of(spec, extras), (q, k, v, *_EXTRAS, *_closed_over(extras)))


def _forward_plan(gpu: Gpu, functions: Functions, given: Sequence[Any]) -> LaunchPlan:
    trains = bool(_learned(functions, given)) or operands.is_training(*given[:3])
    return plan_for(gpu, Forward, functions, given, (), trains)


def _learned(functions: Functions, given: Sequence[Any]) -> dict[int, Tensor]:
    """The score function's tensors that want a gradient, by their numbers."""
    return {n: x for n, x in enumerate(given[FIRST_OWN + functions.of_mask :]) if x.requires_grad}


def backward(
    gpu: Gpu, spec: FlexSpec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, saved: Saved, into: Buffers
) -> Sequence[Tensor]:
    """`(dq, dk, dv)`, and the gradients of `spec.learned_arrays`."""
    learned = [extras.score_arrays[number] for number in spec.learned_arrays]
    if is_empty(q, k, extras):
        return [x.new_zeros(x.shape) for x in (q, k, v, *learned)]
    saved = operands.saved_in_form(q.shape[:-1], saved)
    sums = [_sums(x, q.device) for x in learned]
    given = *map(_readable, (q, k, v)), *_EXTRAS, *map(flattened, _closed_over(extras))
    results = run(gpu, Backward, functions_of(spec, extras), (*given, *saved, *sums))
    totals = (x.sum(0) if len(x) > 1 else x for x in sums)
    d_learned = (dx.view(x.shape).to(x.dtype) for dx, x in zip(totals, learned, strict=True))
    return *map(_trimmed, results, (q, k, v)), *d_learned


def backward_plan(
    gpu: Gpu, spec: FlexSpec, q: Tensor, k: Tensor, v: Tensor, extras: Extras, *saved: Tensor | None
) -> LaunchPlan | None:
    """The launches that are all of `backward`, or None if that would copy a tensor. Nothing is learned."""
    if not (_takes_as_they_are(spec, q, k, v, extras) and operands.is_saved_in_form(q, Saved._make(saved))):
        return None
    return plan_for(
        gpu, Backward, functions_of(spec, extras), (q, k, v, *_EXTRAS, *_closed_over(extras), *saved)
    )


def functions_of(spec: FlexSpec, extras: Extras) -> Functions:
    members, of_mask, of_score = {**vars(spec)}, extras.mask_arrays or (), extras.score_arrays or ()
    mask, score = members.pop("mask_graph"), members.pop("score_graph")
    members["mask_function"] = mask and lowered(mask, False, of_mask)
    members["score_function"] = score and lowered(score, True, of_score)
    return Functions(Spec(**members), len(of_mask), len(of_score))


def _closed_over(extras: Extras) -> tuple[Tensor, ...]:
    return *(extras.mask_arrays or ()), *(extras.score_arrays or ())


def _takes_as_they_are(spec: FlexSpec, q: Tensor, k: Tensor, v: Tensor, extras: Extras) -> bool:
    if is_empty(q, k, extras) or any(missing_columns(x) or obstacle(x) for x in (q, k, v)):
        return False
    return all(map(_is_flat, _closed_over(extras))) and serves(spec, q, k, v, extras)


def _readable(x: Tensor) -> Tensor:
    return operands.readable(operands.plain(x))


def _trimmed(x: Tensor, like: Tensor) -> Tensor:
    return (
        x[..., : like.shape[-1]].clone(memory_format=torch.contiguous_format) if missing_columns(like) else x
    )


def _is_flat(x: Tensor) -> bool:
    return x.is_contiguous() and not (x.is_neg() or x.data_ptr() % ALIGNMENT)


def flattened(x: Tensor) -> Tensor:
    return x if _is_flat(x) else x.new_empty(x.shape).copy_(x)


def _sums(x: Tensor, device: torch.device) -> Tensor:
    return torch.zeros((copies_of_sums(), x.numel()), dtype=torch.float32, device=device)
