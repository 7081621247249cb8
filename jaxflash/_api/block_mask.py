"""A mask function, with its blocks classified beforehand, as in FlexAttention."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import Integers
from jaxflash._api.checks.functions import trace_mask
from jaxflash._api.checks.lengths import check_values
from jaxflash._base.broadcast import Broadcast
from jaxflash._base.indices import to_int32
from jaxflash._base.promotion import standard_promotion
from jaxflash._core.block_lists import CELL
from jaxflash._core.seqlens import FAR
from jaxflash._core.spec import Extras
from jaxflash._score_ir.graph import INDICES, Node
from jaxflash._score_ir.intervals import EMPTY, FULL, Blocks, PositionRange, classify, everywhere
from jaxflash._transforms.jit import flat
from jaxflash._transforms.sharding import replicated

_PICTURE = 32  # Blocks a side, at most.
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BlockMask:
    """What `block_mask` returns. It is a pytree, can be called as its function is, and prints as a picture.

    Attributes:
        kinds: `[*batch, heads, queries / 64, keys / 64]`, rounded up, in int8: 0 for an empty block, 1 for a
            partial one and 2 for a full one. An axis that makes no difference has size 1, or is left out.
        q_offset: as given to `block_mask`.
        queries, keys: likewise.
    """

    kinds: jax.Array
    q_offset: Any
    _arrays: tuple[jax.Array, ...]
    queries: int = dataclasses.field(metadata=_STATIC)
    keys: int = dataclasses.field(metadata=_STATIC)
    _function: Node = dataclasses.field(metadata=_STATIC)

    def __call__(self, batch: Any, head: Any, q: Any, kv: Any) -> jax.Array:
        known = {
            node: jnp.asarray(x, node.dtype) for node, x in zip(INDICES, (batch, head, q, kv), strict=True)
        }
        return everywhere(self._function, _tables(self._arrays), 0, known)

    def __repr__(self) -> str:
        title = f"BlockMask({self.queries} queries, {self.keys} keys"
        if not isinstance(self.kinds, jax.Array | np.ndarray) or isinstance(self.kinds, jax.core.Tracer):
            return title + ")"
        kinds = np.asarray(self.kinds)
        shares = (
            f"{np.mean(kinds == i) if kinds.size else 0:.0%} {x}"
            for i, x in enumerate(("empty", "partial", "full"))
        )
        planes = math.prod(kinds.shape[:-2])
        title += f": {', '.join(shares)}" + (f"; the first of {planes} planes)" if planes > 1 else ")")
        return "\n".join([title, *(_picture(kinds[(0,) * (kinds.ndim - 2)]) if kinds.size else ())])


def _picture(kinds: np.ndarray) -> list[str]:
    step = -(-max(kinds.shape) // _PICTURE)

    def pixel(top: int, left: int) -> str:
        blocks = kinds[top : top + step, left : left + step]
        return "· " if (blocks == EMPTY).all() else "██" if (blocks == FULL).all() else "░░"

    tops, lefts = (range(0, size, step) for size in kinds.shape)
    return ["".join(pixel(top, left) for left in lefts).rstrip() for top in tops]


def block_mask(
    mask: Callable[..., Any],
    queries: int,
    keys: int,
    *,
    batch: int | tuple[int, ...] | None = None,
    heads: int | None = None,
    q_offset: Integers | None = None,
) -> BlockMask:
    """Sorts the blocks of a mask function into empty, partial and full, for several calls to share.

    It runs on the device, also under `jit`, and makes no array of `queries` times `keys` values.

    Args:
        mask: from `(batch, head, q, kv)` to whether the key is seen.
        queries, keys: the lengths of the calls that it is for.
        batch: their batch's size or shape. It is needed if the function uses its first argument.
        heads: how many heads their queries have. It is needed if the function uses its second.
        q_offset: as in `attention`, which takes it from here.
    """
    function, arrays = trace_mask(mask)
    rows = arguments.count("queries", queries, 0), arguments.count("keys", keys, 0)
    for name, argument, size in (("batch", "batch", batch), ("heads", "head", heads)):
        if size is None and argument in function.arguments:
            raise ValueError(f"The mask depends on its {argument} argument, so block_mask needs {name}.")
    if batch is None:
        batch = np.shape(cast(Any, q_offset))
    sizes = batch if isinstance(batch, tuple | list) else (batch,)
    shape = (
        *(arguments.count("batch", n, 0) for n in sizes),
        arguments.count("heads", 1 if heads is None else heads, 0),
    )
    offset = check_values(
        Extras(**arguments.per_sequence(shape[:-1], "[*batch]", q_offset=q_offset)), *rows
    ).q_offset
    return BlockMask(_kinds(function, shape, rows, arrays, offset), offset, arrays, *rows, function)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
@standard_promotion()
def _kinds(
    function: Node, shape: tuple[int, ...], rows: tuple[int, int], arrays: Any, offset: Any
) -> jax.Array:
    cells, rank = tuple(-(-n // CELL) for n in rows), len(shape) + 2
    if not math.prod(shape + cells):
        return jnp.zeros(shape + cells, jnp.int8)

    def padded(x: Any, behind: int) -> jax.Array:
        return jnp.reshape(x, (1,) * (rank - behind - np.ndim(x)) + np.shape(x) + (1,) * behind)

    def run(size: int, behind: int, offset: Any) -> PositionRange:
        first = padded(np.arange(0, size, CELL, dtype=np.int32), behind)
        return PositionRange(first + offset, jnp.minimum(first + CELL, size) - 1 + offset, CELL)

    batch, head = (np.arange(math.prod(n), dtype=np.int32).reshape(n) for n in (shape[:-1], shape[-1:]))
    offset = rows[1] - rows[0] if offset is None else padded(to_int32(replicated(offset)).clip(-FAR, FAR), 3)
    sides = run(rows[0], 1, offset), run(rows[1], 0, 0)
    blocks = Blocks(padded(np.int32(0), 0), padded(batch, 3), padded(head, 2), *sides)
    kinds = classify(function, _tables(arrays), blocks, wanted=np.ones((1,) * rank, bool), exact=True)
    kinds = jnp.broadcast_to(kinds, kinds.shape[:-2] + cells)
    return kinds[(0,) * next((axis for axis, n in enumerate(kinds.shape[:-2]) if n > 1), rank - 2)]


def _tables(arrays: Any) -> list[Broadcast]:
    return [Broadcast(flat(x)[None], (), ()) for x in arrays]


def unpack(mask: Any) -> tuple[Node, tuple[Any, ...]]:
    """The graph and the arrays of a `BlockMask` or a plain function."""
    return (mask._function, mask._arrays) if isinstance(mask, BlockMask) else trace_mask(mask)


def fit(mask: BlockMask, scores: tuple[int, ...], q_offset: Any) -> dict[str, Any]:
    """The `q_offset` and the `block_kinds` of a dense call, whose scores are `[*batch, heads, q, kv]`."""
    if (mask.queries, mask.keys) != scores[-2:]:
        raise ValueError(
            f"mask was made for {mask.queries} queries and {mask.keys} keys, but the call has {scores[-2]} "
            f"and {scores[-1]}."
        )
    made, needed = (1,) * (len(scores) - mask.kinds.ndim) + mask.kinds.shape[:-2], scores[:-2]
    uses = ["batch" in mask._function.arguments] * (len(needed) - 1) + ["head" in mask._function.arguments]
    if len(made) > len(needed) or any(
        n != m and (n != 1 or used) for n, m, used in zip(made, needed, uses, strict=True)
    ):
        raise ValueError(f"mask was made for [*batch, heads] = {made}, but the call has {needed}.")
    if q_offset is None or q_offset is mask.q_offset:
        return {"q_offset": mask.q_offset, "block_kinds": mask.kinds}
    own = mask.keys - mask.queries if mask.q_offset is None else mask.q_offset
    if any(isinstance(x, jax.Array | jax.ShapeDtypeStruct) for x in (own, q_offset)):
        return {}  # Only the device could tell whether the two agree, so the call sorts the blocks itself.
    if np.any(own != np.asarray(q_offset)):
        raise ValueError(
            f"mask was made for a q_offset of {own}, but the call has {q_offset}. Give it to block_mask."
        )
    return {"block_kinds": mask.kinds}
