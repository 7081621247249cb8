"""Rounds a call's lengths up to a few sizes, since XLA compiles a program for each shape.

PyTorch pads the operands, and trims the results. In between the program gets the real sizes as data, and
`confine` turns them into lengths and offsets that keep the kernels out of the padding.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from jaxflash._base.indices import to_int32
from jaxflash._core.kv_append import Places
from jaxflash._core.seqlens import FAR
from jaxflash._core.spec import AXES, Extras, Saved, Spec
from jaxflash._transforms.jit import Call
from torch_bridge._runtime.arguments import counted

# Names a tensor's last axes, as far as they are padded: "offsets", or a member of `Sizes`.
type Axes = tuple[str | None, ...]

SMALL = 32 << 20  # Operands that then take no more bytes than this are rounded coarsely.
FEW = 8  # Up to so many new tokens a sequence stay a static count, for which decode is tuned.


class Sizes(NamedTuple):
    """What may differ between the calls that share a program.

    Attributes:
        batch: the first batch axis of a dense call, or else the number of sequences.
        q: the rows of the queries, or of the new tokens.
        kv: the rows of the keys, or the columns of a page table.
    """

    batch: Any  # An int on the host, and a traced scalar within a program.
    q: Any
    kv: Any


def round_up(size: int, steps: int = 1) -> int:
    """To the next of so many evenly spaced sizes between one power of two and the next."""
    spacing = max((1 << (size - 1).bit_length()) // (2 * steps), 1)
    return -(-size // spacing) * spacing


def _coarse(real: Sizes, paged: bool) -> Sizes:
    def rows(size: int, *first: int) -> int:
        return next((x for x in first if size <= x), round_up(size))

    return Sizes(round_up(real.batch), rows(real.q, 0, 1, 16, 128), rows(real.kv, 0, 16 if paged else 128))


class Bucket(NamedTuple):
    """The sizes of a call, and those of the program that serves it."""

    real: Sizes
    padded: Sizes

    @staticmethod
    def of(
        real: Sizes, operands: Iterable[tuple[Any, Axes]], *, dense: bool = False, paged: bool = False
    ) -> "Bucket":
        """No large operand grows by much more than half. For that, a large dense batch keeps its size."""
        tensors = [(x, axes) for x, axes in operands if axes and isinstance(x, torch.Tensor)]
        coarse = Bucket(real, _coarse(real, paged))
        if sum(math.prod(coarse.shape(x, axes)) * x.itemsize for x, axes in tensors) <= SMALL:
            return coarse
        quadratic = any(axes[-2:] == ("q", "kv") and min(x.shape[-2:], default=1) > 1 for x, axes in tensors)
        batch, q, kv = (round_up(size, 4 if quadratic else 2) for size in real)
        return Bucket(real, Sizes(real.batch if dense else batch, q, kv))

    def shape(self, x: torch.Tensor, axes: Axes) -> list[int]:
        """The shape of `x` once it is padded. An axis that broadcasts stays as it is."""
        shape = list(x.shape)
        for at, name in zip(reversed(range(x.ndim)), reversed(axes), strict=False):
            if name == "offsets":
                shape[at] = self.padded.batch + 1
            elif name is not None and shape[at] == getattr(self.real, name):
                shape[at] = getattr(self.padded, name)
        return shape

    def pad(self, x: Any, axes: Axes, fill: float = 0) -> Any:
        """A copy with the program's sizes, or `x` itself if it has them or is no tensor."""
        if not isinstance(x, torch.Tensor) or (shape := self.shape(x, axes)) == list(x.shape):
            return x
        padded = x.new_full(shape, fill)
        _corner(padded, x.shape).copy_(x.detach())
        return padded

    def pad_each(self, members: Mapping[str, Any], axes: Mapping[str, Axes]) -> dict[str, Any]:
        """Pads the members that `axes` names. One may be a tuple of tensors with the same axes."""
        named = members.keys() & axes.keys()
        return {**members, **{n: jax.tree.map(partial(self.pad, axes=axes[n]), members[n]) for n in named}}

    def pad_saved(self, saved: Saved, rows: Axes) -> Saved:
        """Pads the forward's results and their gradients. `rows` are their axes before the heads."""
        out, d_out = (self.pad(x, (*rows, None, None)) for x in (saved.out, saved.d_out))
        d_lse, lse_error = (self.pad(x, (*rows, None)) for x in (saved.d_lse, saved.lse_error))
        return Saved(out, self.pad(saved.lse, (*rows, None), -math.inf), d_out, d_lse, lse_error)

    def sizes_on(self, device: torch.device) -> torch.Tensor:
        """The real sizes, as the program takes them."""
        return torch.tensor(self.real, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def trim(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A result without its padding, in memory of its own size. `shape` may leave out the last axes."""
    corner = _corner(x, shape)
    return x if corner.shape == x.shape else corner.clone(memory_format=torch.contiguous_format)


def _corner(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return x[tuple(map(slice, shape))]


class PaddedAxes(NamedTuple):
    """Which axes of a call's tensors are padded.

    Attributes:
        call: the call itself, or the same with its sequences packed into one axis of tokens.
        rows: the axes of q before its heads, which the results and their gradients share.
        kv_rows: those of k and v. A cache has none, since it is never padded.
        members: the axes of the extras, by name.
    """

    call: Call
    real: Sizes
    rows: Axes
    kv_rows: Axes
    members: Mapping[str, Axes]


def padded_axes(call: Call) -> PaddedAxes:
    """For a dense, packed or paged call. A paged one with more than a `FEW` queries a sequence is packed."""
    spec, q, k, v, extras = call
    if extras.selected is not None:  # The counts may broadcast, so they could not be padded alike.
        extras = extras._replace(selected=(counted(*extras.selected), None))
        call = call._replace(extras=extras)
    if spec.paging is not None and not extras.packed and q.shape[1] > FEW:
        spec = dataclasses.replace(spec, paging=spec.paging._replace(q_len=None))
        selected = jax.tree.map(lambda x: x.flatten(0, 1), extras.selected)
        extras = extras._replace(cu_seqlens_q=even_offsets(len(q), q.shape[1], q.device), selected=selected)
        return padded_axes(Call(spec, q.flatten(0, 1), k, v, extras))
    keys = k.shape[-3] if spec.paging is None else columns(extras.page_table)
    real = Sizes(extras.sequences if extras.packed else len(q) if q.ndim > 3 else 1, q.shape[-3], keys)
    if spec.paging is None and not extras.packed:
        batch = ("batch", *[None] * q.ndim)[: q.ndim - 3]
        return PaddedAxes(call, real, (*batch, "q"), (*batch, "kv"), axes_of(batch))
    rows, kv_rows = ("q",) if extras.packed else ("batch", None), ("kv",) if spec.paging is None else ()
    members = axes_of(("batch",), extras.page_table) | {"selected": (*rows, None, None)}
    return PaddedAxes(call, real, rows, kv_rows, members)


def axes_of(batch: Axes, page_table: Any = None, tokens: Axes = ()) -> dict[str, Axes]:
    """The padded axes of each member of `Extras` and `Places`. `batch` are those of one value a sequence."""
    return {
        **{name: (*batch, *[None] * len(axes[1:])) for name, axes in AXES.items() if "sequences" in axes},
        **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), ("offsets",)),
        "q_offset": batch,
        **dict.fromkeys(("bias", "mask"), (*batch, None, "q", "kv")),
        **dict.fromkeys(("slots", "positions"), tokens),
        "q_segment_ids": (*batch, "q"),
        "kv_segment_ids": (*batch, "kv"),
        "page_table": ("batch", "kv") if _has_columns(page_table) else ("batch",),
    }


def columns(page_table: Any) -> int:
    return page_table.shape[1] if _has_columns(page_table) else 1


def _has_columns(page_table: Any) -> bool:
    return page_table is not None and page_table.ndim == 2


def even_offsets(sequences: int, length: int, device: torch.device) -> torch.Tensor:
    """The `cu_seqlens` that turn a static count of new tokens into data."""
    return torch.arange(0, (sequences + 1) * length, length, device=device)


# The rest runs within the program, where `sizes` is an array.


def confine(spec: Spec, q: jax.Array, extras: Extras, sizes: jax.Array) -> Extras:
    """Extras under which a padded call is the real one. Wild values are clamped to the real sizes."""
    real = Sizes(*sizes)
    if extras.packed:
        extras = extras._replace(cu_seqlens_q=_level(extras.cu_seqlens_q, real.batch, real.q))
    if spec.paging is not None:
        room = jnp.minimum(real.kv, FAR // spec.paging.page_size + 1) * spec.paging.page_size
        sequences, lengths = extras.sequences if extras.packed else len(q), _at_most(extras.kv_lengths, room)
        return extras._replace(kv_lengths=_or_empty(lengths, sequences, real.batch))
    if extras.packed:
        return extras._replace(cu_seqlens_k=_level(extras.cu_seqlens_k, real.batch, real.kv))

    live = jnp.arange(len(q)).reshape(len(q), *[1] * (q.ndim - 4)) < real.batch if q.ndim > 3 else True
    return extras._replace(
        q_lengths=jnp.where(live, _at_most(extras.q_lengths, real.q), 0),
        kv_lengths=jnp.where(live, _at_most(extras.kv_lengths, real.kv), 0),
        q_offset=real.kv - real.q if extras.q_offset is None else extras.q_offset,
        q_segment_ids=_ending(extras.q_segment_ids, real.q),
        kv_segment_ids=_ending(extras.kv_segment_ids, real.kv),
    )


def confine_places(places: Places, sequences: int, sizes: jax.Array) -> Places:
    """Places that skip the tokens which are padding, and those beyond the real page table."""
    real = Sizes(*sizes)
    if _has_columns(places.page_table):
        places = places._replace(page_table=_ending(places.page_table, real.kv))
    if places.cu_seqlens_q is not None:
        return places._replace(cu_seqlens_q=_level(places.cu_seqlens_q, real.batch, real.q))
    if places.slots is not None:
        return places._replace(slots=_ending(places.slots.ravel(), real.q))
    assert places.kv_lengths is not None
    return places._replace(kv_lengths=_or_empty(places.kv_lengths, sequences, real.batch))


def confine_plan(extras: Extras, sizes: jax.Array) -> Extras:
    """A plan's extras, in which the sequences that are padding are empty."""
    sequences = Sizes(*sizes).batch
    if extras.kv_starts is not None:
        extras = extras._replace(kv_starts=_or_empty(extras.kv_starts, len(extras.kv_lengths), sequences))
    return (
        extras._replace(cu_seqlens_q=_level(extras.cu_seqlens_q, sequences, FAR)) if extras.packed else extras
    )


def _level(offsets: jax.Array, sequences: jax.Array, tokens: Any) -> jax.Array:
    """Offsets that stay level behind the real sequences, so that the others are empty."""
    return _at_most(offsets[jnp.minimum(jnp.arange(len(offsets)), sequences)], tokens)


def _or_empty(x: jax.Array, padded: int, real: jax.Array) -> jax.Array:
    """`x` for each real sequence, and 0 for the others."""
    return jnp.where(jnp.arange(padded) < real, to_int32(x), 0)


def _at_most(x: jax.Array | None, limit: jax.Array) -> jax.Array:
    return limit if x is None else jnp.minimum(to_int32(x), limit)


def _ending(ids: jax.Array | None, size: jax.Array) -> jax.Array | None:
    """With -1, which names nothing, from `size` on."""
    return None if ids is None else jnp.where(jnp.arange(ids.shape[-1]) < size, to_int32(ids), -1)
