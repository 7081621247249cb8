"""Which variant of the dense forward suits a call's shape. The figures are in `tuning.py`."""

import dataclasses
from typing import Any

from jax.experimental import pallas as pl

from jaxflash._base.indices import Typed
from jaxflash._core.options import traits
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import tuning
from jaxflash._kernels.hopper.q_stationary import QueryKernel
from jaxflash._kernels.mosaic.launch import tunes, usable_sms
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler


def forward_rows(
    kernel: type[QueryKernel], spec: Spec, q: Typed, k: Typed, v: Typed, extras: Extras
) -> list[tuning.Row[Any]]:
    """`FORWARD`, or in front of it the tile that suits the call's GQA group or its number of waves."""
    if not tunes() or spec.learned_arrays:
        return tuning.FORWARD
    group = q.shape[2] // k.shape[2]
    table = [x for x in tuning.STACKED_FORWARD if group % x.tiles.consumers == 0] + tuning.FORWARD
    if traits(spec, extras).takes_registers or not _has_equal_tiles(spec, q, k, extras):
        return table
    best, least_time = None, 0
    for consumers, time in tuning.FORWARD_TILE_TIMES.items():
        rows = [x for x in table if x.tiles.consumers == consumers and x.dim <= pl.cdiv(k.shape[3], 64) * 64]
        if sizes := next(kernel.fitting(rows, spec, k, v, extras), None):
            tiles = kernel.scheduler_for(spec, q, k, extras, 64 * consumers, sizes.keys).count
            time *= pl.cdiv(tiles, usable_sms(spec))
            if best is None or time < least_time:
                best, least_time = sizes, time
    return table if best is None else [tuning.Row(k.shape[3], v.shape[3], 0, best)]


def _has_equal_tiles(spec: Spec, q: Typed, k: Typed, extras: Extras) -> bool:
    """Whether all see about as many keys, as do those of a causal chunk at the end of many more."""
    uneven = _any_schedule(dataclasses.replace(spec, causal=False), q, k, extras).uneven
    return not uneven and (not spec.causal or 4 * q.shape[1] <= k.shape[1])


def transposes_once(spec: Spec, q: Typed, k: Typed, extras: Extras) -> bool:
    """Whether many queries see each fp8 value, in blocks that are aligned and hold no padding."""
    scheduler = _any_schedule(spec, q, k, extras)
    if not tunes() or extras.sparse or scheduler.ragged("kv") or not scheduler.keys_aligned:
        return False
    queries = q.shape[1] * (q.shape[2] // k.shape[2])
    return queries >= tuning.TRANSPOSED_ONCE_QUERIES * (1 + spec.causal)


def _any_schedule(spec: Spec, q: Typed, k: Typed, extras: Extras) -> TileScheduler:
    """For the questions that no tile size changes."""
    return QueryKernel.scheduler_for(spec, q, k, extras, 64, 64)
