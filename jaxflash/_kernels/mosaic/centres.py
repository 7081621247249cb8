"""The centre of a sequence's keys, which the backward takes out of dQ.

Each row of dS sums to 0, so `dQ = dS K = dS (K - c)` for any vector c. But `dO·O` comes from the rounded
output, which leaves the row a small sum, and dQ that sum times the keys' mean. Keys often share a mean of
many deviations, and the error then exceeds dQ itself. With c near that mean it cancels.

Any c is right in exact arithmetic, so a few samples serve. It is their mean, shortened until it reaches no
further than any of them. So keys without a common direction get c = 0, and so do keys among which lies
garbage. The first keys are always samples: an attention sink lies there, and need not share the mean.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, divide, unravel
from jaxflash._core.options import traits
from jaxflash._core.seqlens import read_sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.launch import Launch
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile

_FIRST, _SPREAD = 4, 12  # Samples at the start of a sequence, and evenly from there to its last key.
_WARPS = 4  # Of a CTA.
_NO_OPTIONS = Spec(out_dtype=np.dtype(np.float32), scale=None)


def apply_to(spec: Spec, extras: Extras, d_lse: Any) -> bool:
    """Whether each row of dS is known to sum to 0, and the samples stand for the keys that it sees.

    A mask, a bias or a function could leave a row only keys that lack the mean, and so give it the error.
    """
    sums_to_zero = traits(spec, extras).rows_of_ds_sum_to_zero and not spec.partial_keys and d_lse is None
    return sums_to_zero and not (extras.sparse or extras.shifts_scores)


def find(k: jax.Array, extras: Extras) -> jax.Array:
    """`[batch * sequences * kv_heads, dim]` in fp32. A warp takes each."""
    names = "cu_seqlens_q", "cu_seqlens_k", "kv_lengths", "kv_starts"
    extras = Extras(**{name: getattr(extras, name) for name in names})
    count = k.shape[0] * extras.sequences * k.shape[2]
    centres = jax.ShapeDtypeStruct((count, k.shape[3]), jnp.float32)
    grid = count if ptx.is_interpreted() else pl.cdiv(count, _WARPS)
    return Launch("jaxflash_centres", _centre, (k, extras), centres, grid=grid).run()[1]


def row_of(tile: WorkTile, extras: Extras, kv_head: Index, kv_heads: int) -> Index:
    """Where the centre of a tile's keys lies."""
    return (tile.batch * extras.sequences + tile.sequence.number) * kv_heads + kv_head


def _centre(operands: Any, _: Any, centres: Any) -> None:
    """Spare warps repeat the last one's work."""
    (k, extras), (thread, threads) = operands, ptx.threads()
    number = lax.axis_index("cta") * pl.cdiv(threads, 32) + divide(thread, 32)[0]
    number = jnp.minimum(number, centres.shape[0] - 1)
    batch, index, head = unravel(number, (k.shape[0], extras.sequences, k.shape[2]))
    keys = read_sequence(_NO_OPTIONS, extras, batch, index, 0, k.shape[1]).kv
    length = jnp.int32(keys.stop - keys.start)
    spread = _SPREAD if k.shape[3] <= 256 else _SPREAD // 2  # All samples lie in registers.
    step, spare = divide(jnp.maximum(length - _FIRST, spread), spread)
    places = [*range(_FIRST), *(_FIRST - 1 + i * step + jnp.minimum(i, spare) for i in range(1, spread + 1))]

    def load(key: Index) -> list[jax.Array]:
        row = jnp.minimum(keys.first + keys.start + key, k.shape[1] - 1)
        return ptx.load_spread(k.at[batch, row, head], key < length)

    def dot(xs: Any, ys: Any) -> jax.Array:
        return ptx.sum_spread(functools.reduce(jnp.add, map(jnp.multiply, xs, ys)))

    samples, count = list(map(load, places)), jnp.minimum(length, len(places)).astype(jnp.float32)
    total = [functools.reduce(jnp.add, column) for column in zip(*samples, strict=True)]
    # Each sample is held against the mean of the others, since its own part would always favour it.
    reaches = (
        jnp.where(key < length, dot(x, map(jnp.subtract, total, x)), jnp.inf)
        for key, x in zip(places, samples, strict=True)
    )
    share = functools.reduce(jnp.minimum, reaches) * count * count / ((count - 1) * dot(total, total))
    factor, exists = jnp.minimum(share, 1.0) / count, (count > 1) & (share > 0)  # Not if a sample is NaN.
    ptx.store_spread(centres, number, [jnp.where(exists, factor * x, 0.0) for x in total])
