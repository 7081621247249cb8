"""`centring.key_centres` as a kernel, with a warp for each centre."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from jaxflash import centring
from jaxflash.indices import Index, divide, unravel
from jaxflash.kernels.hopper import ptx
from jaxflash.kernels.hopper.launching import Launch
from jaxflash.kernels.hopper.rings import WARPGROUP
from jaxflash.kernels.hopper.schedule import Tile
from jaxflash.padding import keys_exist, mask_of_keys
from jaxflash.sequences import broadcast_index, read_sequence
from jaxflash.spec import Extras, Spec

_NO_OPTIONS = Spec(out_dtype=np.dtype(np.float32), scale=None)


def key_centres(k: jax.Array, extras: Extras, group: int) -> jax.Array:
    """`[batch * sequences * kv_heads, dim]` in fp32."""
    names = "cu_seqlens_q", "cu_seqlens_k", "kv_lengths", "kv_starts", "kv_segment_ids"
    extras = Extras(**{name: getattr(extras, name) for name in names}, mask=mask_of_keys(extras))
    count = k.shape[0] * extras.sequences * k.shape[2]
    centres = jax.ShapeDtypeStruct((count, k.shape[3]), jnp.float32)
    grid = count if ptx.is_interpreted() else pl.cdiv(count, WARPGROUP)
    return Launch("jaxflash_centres", _centre, (k, extras, group), centres, grid=grid).run()[1]


def _centre(operands: Any, _: Any, centres: Any) -> None:
    """Spare warps repeat the last one's work."""
    (k, extras, group), (thread, threads) = operands, ptx.threads()
    number = lax.axis_index("block") * pl.cdiv(threads, 32) + divide(thread, 32)[0]
    number = jnp.minimum(number, centres.shape[0] - 1)
    batch, index, head = unravel(number, (k.shape[0], extras.sequences, k.shape[2]))
    keys = read_sequence(_NO_OPTIONS, extras, batch, index, 0, k.shape[1]).kv

    def load(sample: int) -> tuple[jax.Array, list[jax.Array]]:
        key, exists = centring.sampled(keys, sample)
        row = jnp.minimum(keys.first + key, k.shape[1] - 1)
        exists &= keys_exist(
            extras, batch, head, group, lambda x, *plane: ptx.bits_at(x, *broadcast_index(x, *plane, 0, row))
        )
        return exists, ptx.load_spread(k.at[batch, row, head], exists)

    def dot(xs: Any, ys: Any) -> jax.Array:
        return ptx.sum_spread(functools.reduce(jnp.add, map(jnp.multiply, xs, ys)))

    flags, samples = zip(*map(load, range(centring.SAMPLES)), strict=True)
    total = [functools.reduce(jnp.add, column) for column in zip(*samples, strict=True)]
    products = (
        jnp.where(exists, dot(x, map(jnp.subtract, total, x)), centring.product_of_absent(sample))
        for sample, (exists, x) in enumerate(zip(flags, samples, strict=True))
    )
    count = functools.reduce(jnp.add, (jnp.where(exists, 1.0, 0.0) for exists in flags))
    factor = centring.factor_on_sum(count, functools.reduce(jnp.minimum, products), dot(total, total))
    ptx.store_spread(centres, number, [jnp.where(factor > 0, factor * x, 0.0) for x in total])


def row_of(tile: Tile, extras: Extras, kv_head: Index, kv_heads: int) -> Index:
    """Where the centre of a tile's keys lies."""
    return (tile.batch * extras.sequences + tile.sequence.number) * kv_heads + kv_head
