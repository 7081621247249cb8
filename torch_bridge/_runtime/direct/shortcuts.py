"""Goes from a checked call at a new length to its launch plan by one formula.

The functions that find a plan read nothing of a tensor but how it lies. So they can be run on outlines whose
sizes are symbols, and the formula then includes their tests.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from torch_bridge._runtime.direct.launch_plan import LaunchPlan
from torch_bridge._runtime.direct.layouts import PIECE, keys_of, parted, with_numbers
from torch_bridge._runtime.formulas import Formulas

_formulas = Formulas()


@dataclasses.dataclass(frozen=True)
class _Outline:
    """As much of a tensor as those functions read."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int
    is_negated: bool
    requires_grad: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    def __len__(self) -> int:
        return self.shape[0]

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def numel(self) -> int:
        return math.prod(self.shape)

    def data_ptr(self) -> int:
        return self.misalignment

    def is_neg(self) -> bool:
        return self.is_negated

    def to(self, _: torch.device) -> "_Outline":
        return self


def recalled(
    key: Hashable, find: Callable[[Sequence[Any]], Any], tensors: Sequence[Any]
) -> LaunchPlan | None:
    """`find(tensors)`, where `key` stands for all else that it depends on. Some tensors may be None."""
    form, numbers = parted(keys_of(tensors))
    marks: Any = tuple([x if x is None else (x.device, x.data_ptr() % PIECE, x.is_neg()) for x in tensors])
    if members := _formulas.recall((key, form, marks), numbers):
        return LaunchPlan(*members)

    def on_outlines(numbers: Sequence[int]) -> tuple[Any, ...]:
        keys = zip(with_numbers(form, numbers), marks, strict=True)
        return _members(find([x and _Outline(*x, *mark) for x, mark in keys]))

    plan = find(tensors)
    if plan is not None and plan.kernels.functions is not None:  # Then it needs no general kernels.
        _formulas.learn((key, form, marks), on_outlines, numbers, _members(plan))
    return plan


def _members(plan: LaunchPlan) -> tuple[Any, ...]:
    return plan.kernels, plan.launches, plan.new, plan.results
