"""Makes the inputs of attention in fp8, and their descales."""

import functools
import math
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jaxflash._api.attention import dense_call, packed_call
from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import FP8, Integers
from jaxflash._base.indices import to_int32
from jaxflash._base.promotion import standard_promotion
from jaxflash._core.spec import DESCALES, Array

LARGEST = float(jnp.finfo(FP8).max)
LEAST_DESCALE = float(jnp.finfo(jnp.float32).tiny)  # A smaller one may be flushed to 0.


class Side(NamedTuple):
    """What tells the sequences of q, or of k and v, from each other and from padding. None means absent."""

    offsets: Array  # [sequences + 1]
    starts: Array  # [*batch] or [sequences]
    lengths: Array  # Likewise.
    segment_ids: Array  # [*batch, rows]


def quantize_fp8(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: Integers | None = None,
    cu_seqlens_k: Integers | None = None,
    *,
    q_lengths: Integers | None = None,
    kv_lengths: Integers | None = None,
    kv_starts: Integers | None = None,
    segment_ids: Integers | tuple[Integers, Integers] | None = None,
    hadamard: bool = False,
) -> tuple[jax.Array, jax.Array, jax.Array, dict[str, jax.Array]]:
    """Rounds q, k and v to float8_e4m3fn, with the largest magnitude of each sequence and KV head at 448.

    Padding becomes 0 and has no part in a descale, so give the lengths that the attention will get. A value
    that is not finite has no part either, and becomes NaN. A head of zeros has a descale of 1.

    Args:
        q, k, v: in bfloat16, float16 or float32, shaped as for `attention` or `varlen_attention`.
        cu_seqlens_q, cu_seqlens_k: for packed sequences, as in `varlen_attention`.
        q_lengths, kv_lengths, kv_starts: as in `attention`. Packed sequences have no `q_lengths`.
        segment_ids: as in `attention`. A negative id is padding, and a row's segments share its descales.
        hadamard: whether to turn q and k by one orthogonal matrix first. That keeps `q·k`, and spreads an
            outlier over the head's columns. The matrix depends only on the head dim.

    Returns:
        q, k and v in float8_e4m3fn, and a dict of `q_descale`, `k_descale` and `v_descale` to pass on
        with `**`. Each is `[*batch, kv_heads]` or `[sequences, kv_heads]`, in float32.
    """
    padding = dict(q_lengths=q_lengths, kv_lengths=kv_lengths, kv_starts=kv_starts, segment_ids=segment_ids)
    tensors, sides = quantize_call(q, k, v, cu_seqlens_q, cu_seqlens_k, **padding)
    return _sharded(*tensors, *sides, arguments.flag("hadamard", hadamard))


def quantize_call(
    q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, **padding: Any
) -> tuple[tuple[Any, Any, Any], tuple[Side, Side]]:
    """Checks the arrays of `quantize_fp8`, as the attention that follows will."""
    padding = {name: x for name, x in padding.items() if x is not None}
    q, k, v = arguments.check_tensors(q, k, v, packed=cu_seqlens_q is not None)
    if cu_seqlens_q is None:
        if cu_seqlens_k is not None:
            raise ValueError("cu_seqlens_k needs cu_seqlens_q. Pass both for packed sequences, or neither.")
        given = dense_call(q, k, v, **padding).extras
    else:
        if dense_only := [name for name in ("q_lengths", "segment_ids") if name in padding]:
            raise ValueError(f"{dense_only[0]} is for a dense batch, and does not go with cu_seqlens_q.")
        given = packed_call(q, k, v, cu_seqlens_q, cu_seqlens_k, **padding).extras
    return (q, k, v), (
        Side(given.cu_seqlens_q, None, given.q_lengths, given.q_segment_ids),
        Side(given.cu_seqlens_k, given.kv_starts, given.kv_lengths, given.kv_segment_ids),
    )


@functools.partial(jax.jit, static_argnums=5)
@standard_promotion()
def _sharded(q: Any, k: Any, v: Any, queries: Side, keys: Side, hadamard: bool) -> Any:
    """Explicit mesh axes have no rule for the maxima, so XLA partitions those. Descales follow k."""
    run: Any = functools.partial(_quantize_all, hadamard=hadamard)
    shardings = [jax.typeof(x).sharding for x in (q, k, v)]
    if (mesh := next((x.mesh for x in shardings if x.mesh.explicit_axes), None)) is None:
        return run(q, k, v, queries, keys)
    *batch, _, kv_heads, _ = shardings[1].spec
    descale = PartitionSpec(*(batch if keys.offsets is None else [None]), kv_heads)
    specs = *(x.spec for x in shardings), dict.fromkeys(DESCALES, descale)
    with jax.sharding.use_abstract_mesh(mesh):
        run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=specs)
        return run(q, k, v, queries, keys)


def _quantize_all(q: Any, k: Any, v: Any, queries: Side, keys: Side, hadamard: bool) -> Any:
    q, k, v = (x.astype(jnp.float32) for x in (q, k, v))
    queries, keys = jax.tree.map(to_int32, (queries, keys))
    if hadamard:
        q, k = (jnp.matmul(x, hadamard_matrix(x.shape[-1]), precision="highest") for x in (q, k))
    results = [_quantize(x, side, k.shape[-2]) for x, side in ((q, queries), (k, keys), (v, keys))]
    tensors, descales = zip(*results, strict=True)
    return *tensors, dict(zip(DESCALES, descales, strict=True))


def _quantize(x: jax.Array, side: Side, kv_heads: int) -> tuple[jax.Array, jax.Array]:
    """`x` in fp8, and its descale."""
    shape, (sequence, live) = x.shape, _locate(side, x.shape[-3])
    groups = (*shape[:-2], kv_heads, shape[-2] // max(kv_heads, 1), shape[-1])
    x = jnp.where(live[..., None, None], x, 0).reshape(groups)
    finite = jnp.isfinite(x)
    maxima = jnp.where(finite, abs(x), 0).max((-2, -1), initial=0)
    if sequence is None:
        amax = maxima.max(-2, initial=0)
    else:
        amax = jax.ops.segment_max(maxima, sequence, len(side.offsets))
    descale = jnp.where(amax > 0, jnp.maximum(amax / LARGEST, LEAST_DESCALE), 1)
    by_row = descale[..., None, :] if sequence is None else descale[sequence]
    scaled = (x / by_row[..., None, None]).clip(-LARGEST, LARGEST)
    rounded = jnp.where(finite, scaled, jnp.nan).astype(FP8).reshape(shape)
    return rounded, descale if sequence is None else descale[:-1]


def _locate(side: Side, rows: int) -> tuple[jax.Array | None, jax.Array]:
    """Each packed row's sequence, where one past the last stands for none, and which rows are no padding."""
    index, sequence = jnp.arange(rows), None
    bounds = [jnp.asarray(end if x is None else x) for x, end in ((side.starts, 0), (side.lengths, rows))]
    if side.offsets is None:
        start, stop = (x[..., None] for x in bounds)
    else:
        offsets, count = side.offsets.clip(0, rows), len(side.offsets) - 1
        sequence = (jnp.searchsorted(offsets, index, side="right") - 1) % (count + 1)
        index -= offsets[sequence]
        start, stop = (jnp.pad(jnp.broadcast_to(x, count), (0, 1))[sequence] for x in bounds)
    live = (start <= index) & (index < stop)
    return sequence, live if side.segment_ids is None else live & (side.segment_ids >= 0)


def hadamard_matrix(dim: int, xp: ModuleType = np, **where: Any) -> Any:
    """An orthogonal fp32 `[dim, dim]` with no entry above `sqrt(2 / dim)`, for FA3's incoherent processing.

    No Hadamard matrix has an odd size, so the odd factor of `dim` takes Hartley's. Pseudo-random signs on
    the rows keep a constant vector from collecting in one column. `xp` is NumPy, or PyTorch with a `device`.
    """
    odd = dim // (dim & -dim) if dim else 1
    column = xp.arange(dim, **where)
    row = column[:, None]
    flips = (row // odd) & (column // odd)
    for shift in (8, 4, 2, 1):  # Leaves the parity in the last bit.
        flips = flips ^ (flips >> shift)
    flips = flips ^ (row * row * 1597 % 4093 // 2047)  # Small, since Inductor computes it in 32 bits.
    angles = xp.asarray(row * column % odd, dtype=xp.float32) * (2 * math.pi / odd)
    hartley = (xp.cos(angles) + xp.sin(angles)) / math.sqrt(max(dim, 1))
    return xp.where(flips % 2 == 0, hartley, -hartley)
