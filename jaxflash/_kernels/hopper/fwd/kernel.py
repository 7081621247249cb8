"""The dense and packed forward, after FlashAttention-3 (Shah et al. 2024, arXiv:2407.08608).

    for each work tile:
        load Q by TMA, a stage for each consumer
        for j in its blocks, masked ones first:  load K_j, with its bias or mask;  load V_(j-1)

V runs a block behind K, as the consumers in `mainloop.py` use them.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._core.padding import tables_pad_keys
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.fwd.mainloop import ForwardKernel, consume
from jaxflash._kernels.hopper.fwd.mainloop_fp8 import Fp8Mainloop, convert
from jaxflash._kernels.hopper.warp_specialized import Role, with_idle_warps
from jaxflash._kernels.mosaic.forward_results import result_types
from jaxflash._kernels.mosaic.launch import tunes, usable_sms
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, WorkTile


def dense_forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras
) -> tuple[jax.Array, ...]:
    """The output `[batch, q_rows, heads, v_dim]`, the lse `[batch, q_rows, heads]`, and perhaps its error."""
    call, writes = (spec, q, k, v, extras), result_types(spec, extras, q.shape[:3], v.shape[-1])
    if q.dtype.itemsize == 1:
        return _Fp8Forward.run(*call, tuning.FP8_FORWARD, writes)
    return _Forward.run(*call, _rows_for(*call), writes, {"is_general": not tunes()})


def _rows_for(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> list[tuning.Row[Any]]:
    """`FORWARD`, or in front of it the tile that suits the call's GQA group or its number of waves."""
    if not tunes() or spec.learned_arrays:
        return tuning.FORWARD
    group = q.shape[2] // k.shape[2]
    table = [x for x in tuning.STACKED_FORWARD if group % x.tiles.consumers == 0] + tuning.FORWARD
    if not _has_equal_tiles(spec, q, k, extras):
        return table
    best, least_time = None, 0
    for consumers, time in tuning.FORWARD_TILE_TIMES.items():
        rows = [x for x in table if x.tiles.consumers == consumers and x.dim <= pl.cdiv(k.shape[3], 64) * 64]
        if sizes := next(_Forward.fitting(rows, spec, k, v, extras), None):
            tiles = _Forward.scheduler_for(spec, q, k, extras, 64 * consumers, sizes.keys).count
            time *= pl.cdiv(tiles, usable_sms(spec))
            if best is None or time < least_time:
                best, least_time = sizes, time
    return table if best is None else [tuning.Row(k.shape[3], v.shape[3], 0, best)]


def _has_equal_tiles(spec: Spec, q: jax.Array, k: jax.Array, extras: Extras) -> bool:
    """Whether all see about as many keys, as do those of a causal chunk at the end of many more."""
    cut = spec.window_left, spec.window_right, extras.window_left, extras.window_right, extras.kv_starts
    if (
        extras.packed
        or extras.sparse
        or any(x is not None for x in (*cut, extras.q_lengths, extras.kv_lengths))
    ):
        return False
    return not spec.causal or 4 * q.shape[1] <= k.shape[1]


@dataclasses.dataclass(frozen=True)
class _Forward(ForwardKernel):
    name = "jaxflash_forward"

    def produce(self, producer: Index) -> None:
        sizes = self.sizes

        def fetch_values(step: Index, rows: tuple[ptx.Place, ptx.Extent]) -> None:
            (self.raw_values or self.values)[step].acquire().fetch(self.v_gmem, *rows)

        def fetch(number: Index, tile: WorkTile, next_work: NextWork, state: Any) -> Any:
            step, v_rows = state
            fetch_queries = functools.partial(
                self.fetch_queries, number - 1, tile, (self.queries, self.q_gmem)
            )
            # With one stage, Q must wait for the tile before to end, and must not hold up its last V.
            fetch_queries() if sizes.stages[0] > 1 else self.prefetch(tile, self.q_gmem)

            def block(visit: Index, v_rows: Any) -> Any:
                key = self.scheduler.block_row(tile, tile.range.masked_first(visit))
                masked = visit < tile.range.masked_blocks
                self.fetch_keys(step + visit, tile, key, masked, None)
                if not self.is_fp8:
                    fetch_values(step + visit, v_rows)
                rows = self.keys_from(tile, key)[0], self.extent_of_keys(tile, key, masked)
                if self.is_fp8:
                    fetch_values(step + visit, rows)
                if sizes.stages[0] == 1:
                    pl.when(visit == 0)(fetch_queries)
                return rows

            work_index, v_rows = next_work.during(tile.range.blocks, block, v_rows)
            return work_index, (step + tile.range.blocks, v_rows)

        self.tiles[0].send(self.scheduler.blank)
        zero = jnp.int32(0)
        everything: ptx.Extent = zero + sizes.keys if self.scheduler.ragged("kv") else None
        everything = ptx.Present.all() if tables_pad_keys(self.extras) else everything
        last = self.schedule_tiles(fetch, (zero, ((zero, zero, zero), everything)), first=1)
        if not self.is_fp8:
            fetch_values(*last)

    def consume(self, consumer: Index) -> None:
        consume(self, consumer)


@dataclasses.dataclass(frozen=True)
class _Fp8Forward(_Forward):
    """The three warps that the producer leaves idle transpose V."""

    name = "jaxflash_fp8_forward"
    converting_warps = 3

    @classmethod
    def roles(cls, sizes: tuning.QueryTiles) -> list[Role]:
        return with_idle_warps(super().roles(sizes), cls.transpose)

    def consume(self, consumer: Index) -> None:
        Fp8Mainloop(self, consumer).run()

    def transpose(self, _: Index) -> None:
        convert(self, (self.raw_values, self.values))
