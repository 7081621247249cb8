"""Runs a call on DTensors as the same call on each rank's own sequences and heads.

q leads. Each dim of its mesh shards a batch axis, the heads, or nothing. Any other operand is sharded alike
there, or replicated. A rank then holds all that it needs, and takes that as a view:

    heads       0 1 | 2 3 | 4 5 | 6 7       q, over four ranks
    kv_heads     0  |  0  |  1  |  1        k, replicated. Its gradient is `Partial`

Nothing is communicated. Dynamo traces all of this, so the operators see plain tensors and need no sharding
strategy. `torch.distributed.tensor` takes seconds to import, which whoever has a DTensor has done.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from jaxflash._core.options import PER_HEAD
from jaxflash._core.spec import DESCALES
from torch_bridge._runtime.autograd import refuse
from torch_bridge._runtime.distributed import is_dtensor

type Axes = tuple[str, ...]  # A tensor's last axes. "*batch" stands for those of q, and packed q has none.

QUERIES: Axes = "*batch", "sequence", "heads", "head dim"
KEYS: Axes = "*batch", "sequence", "kv_heads", "head dim"
PER_KV_HEAD: Axes = "*batch", "kv_heads"
_SCORES: Axes = "*batch", "heads", "sequence", "sequence"
# Any other argument has neither a batch nor heads.
_AXES: dict[str, Axes] = {
    "q": QUERIES,
    **dict.fromkeys("kv", KEYS),
    **dict.fromkeys(("k_pages", "v_pages"), ("pages", "rows", "kv_heads", "head dim")),
    **dict.fromkeys(("bias", "mask"), _SCORES),
    **dict.fromkeys(("q_lengths", "kv_lengths", "kv_starts", "q_offset", "batch_ids"), ("*batch",)),
    **dict.fromkeys(DESCALES, PER_KV_HEAD),
    **{name: ("*batch", "heads") if "sequences" in x.axes else ("heads",) for name, x in PER_HEAD.items()},
    "head_ids": ("heads",),
    "segment_ids": ("*batch", "sequence"),
    "block_indices": ("*batch", "sequence", "kv_heads", "choices"),
    "block_counts": ("*batch", "sequence", "kv_heads"),
}


class Shards:
    """How one call is sharded, and which part of it is this rank's.

    Attributes:
        sizes: those of the axes that may be sharded, in the whole call.
        sharded: for each dim of the mesh, which of these axes it shards, if any.
    """

    def __init__(self, q: Any, k: Any) -> None:
        if q.ndim < 3 or k.ndim < 3:
            raise ValueError(f"q and k must be [..., seq, heads, dim], but have {q.ndim} and {k.ndim} axes.")
        self.mesh = q.device_mesh
        self.batch = tuple([f"batch axis {n}" for n in range(q.ndim - 3)])
        self.sizes = dict(zip((*self.batch, "heads"), (*q.shape[:-3], q.shape[-2]), strict=True))
        self.sizes["kv_heads"] = k.shape[-2]
        self.sharded = self._sharded_axes("q", q, self._spelled(QUERIES, q.ndim))
        if self.mesh.get_coordinate() is None:
            raise ValueError("q is a DTensor on a mesh that this rank is not part of.")
        self._check_groups()

    def local(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments of this rank's call."""
        for name in ("k", "v", "k_pages", "v_pages"):
            if isinstance(arguments.get(name), Tensor) and not is_dtensor(arguments[name]):
                raise TypeError(f"q is a DTensor, so {name} must be one too. Use DTensor.from_local.")
        return {name: self._argument(name, x) for name, x in arguments.items()}

    def part(self, name: str, x: Any, axes: Axes = ()) -> Any:
        """What this rank needs of an operand. Anything but a DTensor counts as replicated."""
        if is_dtensor(x):
            return self._narrowed(name, x, x.to_local(grad_placements=self._of_gradient(x)), axes)
        if not isinstance(x, Tensor):
            if not isinstance(x, (np.ndarray, list, tuple, range)) or not self._is_split(axes):
                return x
            x = torch.as_tensor(x.copy() if isinstance(x, np.ndarray) else x)
            x = x.float() if x.dtype == torch.float64 else x
        if x.requires_grad and torch.is_grad_enabled():
            raise TypeError(
                f"{name} requires a gradient, of which each rank would get only its own share, since q is a "
                "DTensor. Make it one too, with distribute_tensor or DTensor.from_local."
            )
        return self._narrowed(name, x, x, axes)

    def whole(self, x: Tensor, axes: Axes = QUERIES) -> Tensor:
        """A contiguous result as a DTensor. Here `axes` are its first ones."""
        if x.requires_grad and not torch.compiler.is_compiling():
            x.register_hook(_refuse_recording)
        axes, tensor = self._spelled(axes), distributed.tensor
        place = {_kind(axis): n for n, axis in enumerate(axes)}
        placements = [tensor.Replicate() if y is None else tensor.Shard(place[y]) for y in self.sharded]
        shape = [self.sizes.get(axes[n], size) if n < len(axes) else size for n, size in enumerate(x.shape)]
        return _joined(x, self.mesh, placements, shape)

    def gradient(self, name: str, x: Any, of_part: Tensor) -> Tensor:
        """The gradient of the DTensor `x`, from that of its `part`. It is for callers beneath autograd."""
        held = x.to_local()
        if held.shape != of_part.shape:
            padded = held.new_zeros(held.shape)
            self._narrowed(name, x, padded, _AXES[name]).copy_(of_part)
            of_part = padded
        return _joined(of_part, self.mesh, self._of_gradient(x), x.shape)

    def start(self, axis: str) -> int:
        """The index of this rank's first entry of an axis."""
        return self._span(axis, self._mesh_dims(self.sharded, axis))[0]

    def ranks(self, axis: str) -> int:
        """Into how many shards an axis of q is cut."""
        return math.prod([self.mesh.size(n) for n in self._mesh_dims(self.sharded, axis)])

    def dropout_ids(self, device: torch.device) -> dict[str, Tensor]:
        """The ids that the unsharded call has by default. Like any option, they have yet to be cut."""
        batch = [self.sizes[axis] for axis in self.batch]
        ids = {"head_ids": torch.arange(self.sizes["heads"], dtype=torch.int32, device=device)}
        if self._is_split(("*batch",)):
            ids["batch_ids"] = torch.arange(math.prod(batch), dtype=torch.int32, device=device).view(batch)
        return ids

    def _argument(self, name: str, x: Any) -> Any:
        is_pair = isinstance(x, tuple) and len(x) == 2
        if is_pair and (name == "window" or (name == "segment_ids" and not isinstance(x[0], int))):
            return tuple([self.part(f"{name}[{side}]", x[side], _AXES.get(name, ())) for side in (0, 1)])
        return self.part(name, x, _AXES.get(name, ()))

    def _narrowed(self, name: str, x: Tensor, held: Tensor, axes: Axes) -> Tensor:
        """From what this rank holds of `x` to what it needs."""
        axes = self._spelled(axes, x.ndim)
        own = self._sharded_axes(name, x, axes) if is_dtensor(x) else [None] * len(self.sharded)
        for n, axis in enumerate(axes):
            if axis not in self.sizes:
                continue
            wanted, given = self._mesh_dims(self.sharded, axis), self._mesh_dims(own, axis)
            size, shards = x.shape[n], math.prod([self.mesh.size(dim) for dim in given])
            if size != self.sizes[axis] and size != 1:
                raise ValueError(
                    f"{name} has size {size} for the {axis}, but the call has {self.sizes[axis]}. Beside "
                    "DTensors, every operand has the shape of the whole call, and not that of a shard."
                )
            if given != wanted[: len(given)]:
                raise ValueError(
                    f"{name} is sharded over the {axis} on mesh dims {given}, but q on {wanted}. "
                    "Redistribute it, to be sharded as q is or replicated."
                )
            if given and (size != self.sizes[axis] or (self._is_grouped(axis) and size % shards)):
                raise ValueError(
                    f"{name} has size {size} for the {axis}, which {shards} ranks cannot share as they do "
                    "q's. Replicate it."
                )
            if given != wanted and size == self.sizes[axis]:
                start, count = self._span(axis, wanted)
                held = held.narrow(n, start - self._span(axis, given)[0], count)
        return held

    def _span(self, axis: str, mesh_dims: Sequence[int]) -> tuple[int, int]:
        """This rank's start and count, once these mesh dims have each cut an axis as `torch.chunk` does."""
        if self._is_grouped(axis) and mesh_dims:
            (start, count), group = self._span("heads", mesh_dims), self.sizes["heads"] // self.sizes[axis]
            return start // group, (count + group - 1) // group
        start, count = 0, self.sizes[axis]
        for n in mesh_dims:
            step = (count + self.mesh.size(n) - 1) // self.mesh.size(n)
            first = min(self.mesh.get_coordinate()[n] * step, count)
            start, count = start + first, min(step, count - first)
        return start, count

    def _sharded_axes(self, name: str, x: Any, axes: Axes) -> list[str | None]:
        """For each dim of the mesh, the axis of `x` that it shards."""
        if x.device_mesh != self.mesh:
            raise ValueError(f"{name} and q are DTensors on different meshes. They must be on one.")
        sharded: list[str | None] = []
        for n, placement in enumerate(x.placements):  # A strided shard is none of ours, and may be a `Shard`.
            axis = axes[placement.dim] if type(placement).__name__ == "Shard" else None
            if not (axis in self.sizes or placement.is_replicate() or self.mesh.size(n) == 1):
                state = "neither a Shard nor replicated" if axis is None else f"sharded over its {axis}"
                raise ValueError(
                    f"{name} is {state} on mesh dim {n}, but attention runs only on shards of the batch and "
                    "the heads, and gathers nothing. Redistribute it first. For a sharded sequence, call "
                    "scaled_dot_product_attention inside context_parallel()."
                )
            sharded.append(_kind(axis) if axis is not None and axis in self.sizes else None)
        return sharded

    def _of_gradient(self, x: Any) -> tuple[Any, ...]:
        """The placements of an operand's gradient. Ranks that share an operand each have a term of that."""
        tensor, placements = distributed.tensor, []
        for n, placement in enumerate(x.placements):
            is_shared = placement.is_replicate() and self.sharded[n] is not None and self.mesh.size(n) > 1
            settled = tensor.Replicate() if placement.is_partial() else placement
            placements.append(tensor.Partial() if is_shared else settled)
        return tuple(placements)

    def _check_groups(self) -> None:
        """A rank's heads must be whole GQA groups, or lie within one. All ranks judge alike."""
        heads, kv_heads, ranks = self.sizes["heads"], self.sizes["kv_heads"], self.ranks("heads")
        if ranks == 1 or heads == kv_heads or kv_heads == 1:
            return
        if not kv_heads or heads % kv_heads or heads % ranks or (kv_heads % ranks and ranks % kv_heads):
            raise ValueError(
                f"{ranks} ranks cannot share {heads} heads on {kv_heads} kv_heads. With grouped heads, the "
                "ranks and the kv_heads must both divide the heads, and one of them the other."
            )

    def _is_grouped(self, axis: str) -> bool:
        return axis == "kv_heads" and self.sizes[axis] != self.sizes["heads"]

    def _is_split(self, axes: Axes) -> bool:
        return any([self.ranks(axis) > 1 for axis in self._spelled(axes)])

    def _mesh_dims(self, sharded: Sequence[str | None], axis: str) -> list[int]:
        return [n for n, x in enumerate(sharded) if x == _kind(axis) and self.mesh.size(n) > 1]

    def _spelled(self, axes: Axes, ndim: int | None = None) -> Axes:
        """With a name for each batch axis, and given `ndim` for each axis of a tensor that broadcasts."""
        axes = (*self.batch, *axes[1:]) if axes[:1] == ("*batch",) else axes
        return axes if ndim is None else (*["entries"] * ndim, *axes)[len(axes) :]


def _refuse_recording(_: Tensor | None) -> None:
    """In torch 2.11 the gradient of `to_local` leaves the graph, and second derivatives would be lost."""
    if torch.is_grad_enabled():
        refuse("create_graph=True on DTensors")


def _kind(axis: str) -> str:
    """The axis of q with which it is sharded."""
    return "heads" if axis == "kv_heads" else axis


def _joined(x: Tensor, mesh: Any, placements: Sequence[Any], shape: Sequence[int]) -> Tensor:
    """Shards may differ in size, so the whole shape has to be given."""
    strides = tuple([math.prod(shape[n + 1 :]) for n in range(len(shape))])
    return distributed.tensor.DTensor.from_local(x, mesh, placements, shape=torch.Size(shape), stride=strides)
