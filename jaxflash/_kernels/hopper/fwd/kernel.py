"""The forward, and its kernel for whole tiles of queries, which fetches by TMA."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._core.padding import tables_pad_keys
from jaxflash._core.softmax import SoftmaxStats
from jaxflash._core.spec import Extras, Spec
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.fwd.mainloop import ForwardKernel
from jaxflash._kernels.hopper.split_kv.kernel import split_forward
from jaxflash._kernels.hopper.warp_specialized import Role, with_idle_warps
from jaxflash._kernels.mosaic.launch import usable_sms
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, WorkTile


def forward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> tuple[jax.Array, ...]:
    if (splitting := Splitting.of(spec, q, k, extras, usable_sms(spec))).applies:
        return split_forward(splitting, q, k, v)
    writes = {
        "out_gmem": jax.ShapeDtypeStruct((*q.shape[:3], v.shape[-1]), spec.out_dtype),
        "lse_gmem": jax.ShapeDtypeStruct(q.shape[:3], jnp.float32),
    }
    if spec.gives_lse_error(extras):
        writes["lse_error_gmem"] = writes["lse_gmem"]
    kernel, table = (_Fp8Forward, tuning.FP8_FORWARD) if q.dtype.itemsize == 1 else (_Forward, tuning.FORWARD)
    return kernel.run(spec, q, k, v, extras, table, writes)


@dataclasses.dataclass(frozen=True)
class _Forward(ForwardKernel):
    name = "jaxflash_forward"

    def produce(self, producer: Index) -> None:
        sizes = self.sizes

        def fetch_values(step: Index, rows: tuple[ptx.Place, ptx.Extent]) -> None:
            (self.raw_values or self.values)[step].acquire().fetch(self.v_gmem, *rows)

        def fetch(number: Index, tile: WorkTile, next_work: NextWork, state: Any) -> Any:
            step, owed = state
            fetch_queries = functools.partial(
                self.fetch_queries, number - 1, tile, (self.queries, self.q_gmem)
            )
            # With one stage, Q must wait for the tile before to end, and must not hold up its last V.
            fetch_queries() if sizes.stages[0] > 1 else self.prefetch(tile, self.q_gmem)

            def block(visit: Index, owed: Any) -> Any:
                key = self.scheduler.block_row(tile, tile.block_range.masked_first(visit))
                masked = visit < tile.block_range.masked_blocks
                self.fetch_keys(step + visit, tile, key, masked, None)
                if not self.is_fp8:
                    fetch_values(step + visit, owed)
                rows = self.keys_from(tile, key)[0], self.extent_of_keys(tile, key, masked)
                if self.is_fp8:
                    fetch_values(step + visit, rows)
                if sizes.stages[0] == 1:
                    pl.when(visit == 0)(fetch_queries)
                return rows

            work_index, owed = next_work.during(tile.block_range.blocks, block, owed)
            return work_index, (step + tile.block_range.blocks, owed)

        self.tiles[0].send(self.scheduler.blank)
        zero = jnp.int32(0)
        everything: ptx.Extent = zero + sizes.keys if self.scheduler.ragged("kv") else None
        everything = ptx.Present.all() if tables_pad_keys(self.scheduler.extras) else everything
        last = self.schedule_tiles(fetch, (zero, ((zero, zero, zero), everything)), first=1)
        if not self.is_fp8:
            fetch_values(*last)

    def store(self, tile: WorkTile, consumer: Index, out: jax.Array, stats: SoftmaxStats) -> None:
        place, count = self.results_of(tile, consumer)
        ptx.store_rows(*ptx.from_place(self.out_gmem, place), count, out.astype(self.out_gmem.dtype))
        for target, column in self.statistics(stats):
            ptx.store_column(*ptx.from_place(target, place), count, column)


@dataclasses.dataclass(frozen=True)
class _Fp8Forward(_Forward):
    """The three warps that the producer leaves idle transpose V."""

    name = "jaxflash_fp8_forward"
    converting_warps = 3

    @classmethod
    def roles(cls, sizes: Any) -> list[Role]:
        return with_idle_warps(super().roles(sizes), "transpose")

    def transpose(self, _: Index) -> None:
        self.convert((self.raw_values, self.values))
