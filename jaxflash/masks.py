"""Common masks, as functions `(b, h, q, kv) -> bool` to pass as `mask=` or to `block_mask`.

    mask = or_masks(and_masks(causal, sliding_window(1023)), bidirectional_ranges(images))

An array is shared by the batch, or has a leading axis with a row for each sequence. It may be traced, and
new contents compile nothing. Values that the host knows are checked, and those on the device are clamped.
A call checks that the arrays cover its sequences and its positions.

No lookup here depends on both `q` and `kv`. So whole blocks are found to be empty or full, and the others
read one value for each row or column, not for each score.
"""

import functools
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import Integers
from jaxflash._api.checks.functions import check_callable
from jaxflash._base.indices import INT32, Index, to_int32
from jaxflash._base.promotion import standard_promotion
from jaxflash._core.seqlens import FAR
from jaxflash._score_ir.from_jaxpr import Extent, within
from jaxflash._transforms.jit import ids_to_int32
from jaxflash._transforms.sharding import replicated

__all__ = [
    "Mask",
    "and_masks",
    "bidirectional_ranges",
    "causal",
    "chunks",
    "documents",
    "or_masks",
    "prefix_lm",
    "sliding_window",
    "tree",
]

type Mask = Callable[[Index, Index, Index, Index], Any]

_RANGES_AT_ONCE = 64  # A kernel unrolls a reduction, and refuses a very long one.


def and_masks(*masks: Mask) -> Mask:
    """A key is visible if every one of the masks shows it."""
    return _combine("and_masks", masks, operator.and_, if_none=True)


def or_masks(*masks: Mask) -> Mask:
    """A key is visible if any of the masks shows it."""
    return _combine("or_masks", masks, operator.or_, if_none=False)


def causal(b: Index, h: Index, q: Index, kv: Index) -> Any:
    """A query sees the keys up to its own position. This is a mask already: pass it without calling it."""
    return kv <= q


def sliding_window(left: Integers | None, right: Integers | None = 0) -> Mask:
    """A query sees the keys from `q - left` to `q + right`, inclusive. By default that is causal.

    Args:
        left: a scalar or `[sequences]`. None leaves the side open. An int is compiled in.
        right: the same.
    """
    sides: list[Mask] = []
    if left is not None:
        behind = _size("sliding_window", "left", left, least=0)
        sides.append(lambda b, h, q, kv: kv >= q - behind(b))
    if right is not None:
        ahead = _size("sliding_window", "right", right, least=0)
        sides.append(lambda b, h, q, kv: kv <= q + ahead(b))
    return and_masks(*sides)


def prefix_lm(length: Integers) -> Mask:
    """Every query sees the first `length` keys, and the rest is causal.

    Args:
        length: a scalar or `[sequences]`.
    """
    lengths = _clamped("length", _rows("length", length), least=0)
    return lambda b, h, q, kv: (kv <= q) | (kv < _lookup("length of masks.prefix_lm", lengths, b))


def documents(ids: Integers) -> Mask:
    """A query sees the keys of its own document, on both sides. Join it with `causal` for a decoder.

    Args:
        ids: `[tokens]` or `[sequences, tokens]`, the document at each position. A negative id is padding,
            which sees nothing and is not seen. A call with more tokens than ids raises, if the host knows
            its lengths.
    """
    table = _rows("ids", ids, "tokens")
    _require("ids", table, lambda x: (x >= INT32.min) & (x <= INT32.max), "an id must fit an int32")
    table = jnp.asarray(ids_to_int32(table))
    extent = Extent("ids of masks.documents", table.shape[1])

    def same_document(b: Index, h: Index, q: Index, kv: Index) -> Any:
        own, other = (_lookup(extent.name, table, b, within(x, extent)) for x in (q, kv))
        return (own == other) & ((own >= 0) & (q >= 0))

    return same_document


def chunks(size: Integers) -> Mask:
    """A query sees the keys of its own chunk, on both sides. Join it with `causal` for a decoder.

    Args:
        size: a scalar or `[sequences]`. A chunk starts at each multiple of it. An int is compiled in.
    """
    width = _size("chunks", "size", size, least=1)

    def same_chunk(b: Index, h: Index, q: Index, kv: Index) -> Any:
        first = q - q % width(b)
        return (first <= kv) & (kv < first + width(b))

    return same_chunk


def bidirectional_ranges(ranges: Integers) -> Mask:
    """A query sees the keys of each range that it lies in, on both sides, and no others.

    `or_masks(causal, bidirectional_ranges(images))` gives images inside causal text.

    Args:
        ranges: `[ranges, 2]` or `[sequences, ranges, 2]`. Each is `(start, end)`, without the end itself.
            They may overlap, and come in any order. Pad with empty ones, such as `(0, 0)`.
    """
    table = _integers("ranges", ranges)
    if table.shape[-1:] == (0,) and not table.size:  # An empty list, or one for each sequence.
        return or_masks()
    if table.ndim not in (2, 3) or table.shape[-1] != 2:
        raise ValueError(
            f"ranges must be [ranges, 2] or [sequences, ranges, 2], such as [(4, 20)], but has shape "
            f"{table.shape}."
        )
    if not table.size:
        return or_masks()
    _require("ranges", table, lambda x: x[..., 0] <= x[..., 1], "a range cannot end before it starts")
    table = jnp.asarray(to_int32(table.reshape(-1, *table.shape[-2:])))
    groups = [table[:, i : i + _RANGES_AT_ONCE] for i in range(0, table.shape[1], _RANGES_AT_ONCE)]
    return or_masks(*(_same_range(group[..., 0], group[..., 1]) for group in groups))


def tree(parents: Integers, start: Integers) -> Mask:
    """Drafts of speculative decoding: a node sees itself, its ancestors, and all keys before the tree.

    Node `i` stands at position `start + i`. Queries outside the tree are causal.

    Args:
        parents: `[nodes]` or `[sequences, nodes]`. Each node's parent, which must come before it, or -1
            for a root. Pad a smaller tree with roots. On the device, any other value makes a root too.
        start: a scalar or `[sequences]`. Where the drafts are the last keys, it is their count less `nodes`.
    """
    table, starts = _rows("parents", parents, "nodes"), _rows("start", start)
    nodes = table.shape[1]
    rule = "a node's parent must come before it, or be -1 for a root"
    _require("parents", table, lambda x: (x >= -1) & (x < np.arange(nodes)), rule)
    if len(table) != len(starts) and 1 not in (len(table), len(starts)):
        raise ValueError(f"parents has {len(table)} sequences, but start has {len(starts)}.")
    enter, leave = _subtrees(to_int32(table))
    starts = _clamped("start", starts, least=0)

    def ancestor(b: Index, h: Index, q: Index, kv: Index) -> Any:
        first = _lookup("start of masks.tree", starts, b)
        of_node = functools.partial(_lookup, "parents of masks.tree")
        node, other = (jnp.clip(x - first, 0, nodes - 1) for x in (q, kv))
        turn = of_node(enter, b, node)
        descends = (of_node(enter, b, other) <= turn) & (turn < of_node(leave, b, other))
        return (kv <= q) & ((kv < first) | (q >= first + nodes) | descends)

    return ancestor


def _combine(name: str, masks: Sequence[Mask], join: Callable[[Any, Any], Any], if_none: bool) -> Mask:
    for i, mask in enumerate(masks):
        check_callable(f"Argument {i + 1} of {name}", mask, ("b", "h", "q", "kv"), follow_wrapped=False)

    def combined(b: Index, h: Index, q: Index, kv: Index) -> Any:
        shown = [jnp.asarray(mask(b, h, q, kv)) for mask in masks]
        for i, x in enumerate(shown):
            if x.dtype != bool:
                raise TypeError(f"Argument {i + 1} of {name} must return bool, but returned {x.dtype}.")
        return functools.reduce(join, shown) if shown else jnp.asarray(if_none)

    return combined


def _same_range(starts: jax.Array, ends: jax.Array) -> Mask:
    """The ranges that hold a query overlap there, so together they are one interval of keys."""

    def same_range(b: Index, h: Index, q: Index, kv: Index) -> Any:
        start, end = (_lookup("ranges of masks.bidirectional_ranges", x, b) for x in (starts, ends))
        holds = (start <= q) & (q < end)
        return (jnp.where(holds, start, FAR).min() <= kv) & (kv < jnp.where(holds, end, 0).max())

    return same_range


@jax.jit
@standard_promotion()
@jax.vmap
def _subtrees(parents: jax.Array) -> tuple[jax.Array, jax.Array]:
    """When a depth-first walk enters each node and leaves it. A node's descendants are entered in between."""
    node = jnp.arange(len(parents), dtype=jnp.int32)
    parents = jnp.where((parents >= 0) & (parents < node), parents, -1)
    # `above[i, j]`: j is i or an ancestor of it. Each round doubles how far up that is known.
    above, jump = node[:, None] == node, jnp.where(parents < 0, node, parents)
    for _ in range((len(parents) - 1).bit_length()):
        above, jump = above | above[jump], jump[jump]
    sizes = above.sum(0, dtype=jnp.int32)
    elder_siblings = (parents[:, None] == parents) & (node < node[:, None])
    after_parent = 1 + (elder_siblings * sizes).sum(1, dtype=jnp.int32)
    enter = (above * after_parent).sum(1, dtype=jnp.int32)
    return enter, enter + sizes


def _integers(name: str, x: Any) -> Any:
    """Whole on each device, since JAX refuses most lookups along an explicitly sharded axis."""
    x = arguments.integers(name, x)
    return replicated(x) if isinstance(x, jax.Array) else x


def _rows(name: str, x: Any, axis: str | None = None) -> Any:
    """Checks integers that have one axis of their own or none, and gives them one for the sequences."""
    x, rank = _integers(name, x), int(axis is not None)
    if x.ndim not in (rank, rank + 1) or not x.size:
        shapes = f"[{axis}] or [sequences, {axis}]" if axis else "a scalar or [sequences]"
        raise ValueError(f"{name} must be {shapes}, and not empty, but has shape {x.shape}.")
    return x[None] if x.ndim == rank else x


def _lookup(name: str, rows: jax.Array, b: Index, *index: Index) -> jax.Array:
    """With a single row the mask does not depend on `b`, and the batch can share one block mask."""
    return rows[within(b, Extent(name, len(rows))) if len(rows) > 1 else 0, *index]


def _require(name: str, x: Any, holds: Callable[[np.ndarray], np.ndarray], rule: str) -> None:
    if isinstance(x, np.ndarray) and (bad := ~holds(x)).any():
        raise ValueError(f"{name} holds {x[bad][0].tolist()}, but {rule}.")


def _clamped(name: str, x: Any, least: int) -> jax.Array:
    _require(name, x, lambda x: x >= least, f"must be at least {least}")
    return jnp.asarray(to_int32(x).clip(least, FAR))


def _size(mask: str, name: str, x: Any, least: int) -> Callable[[Index], Index]:
    """A sequence's size or distance, as a function of `b`."""
    if isinstance(x, numbers.Integral) and not isinstance(x, bool):
        if int(x) < least:
            raise ValueError(f"{name} is {x}, but must be at least {least}.")
        return lambda b: min(int(x), FAR)
    return functools.partial(_lookup, f"{name} of masks.{mask}", _clamped(name, _rows(name, x), least))
