"""The split-KV forward, after Flash-Decoding (Dao et al. 2023) and PagedAttention (arXiv:2309.06180).

    plan:     cut each sequence's keys into splits, and number the work tiles       (mosaic/split_kv)
    forward:  for each (sequence, KV head, split):  gather Q and pages of K and V;  run the ordinary mainloop
    combine:  O = sum over splits of O_s * exp(lse_s - lse)                         (mosaic/split_kv)

A tile holds a whole GQA group. The producer is a warpgroup that gathers row by row with
`cp.async`, so that a page may have any size. An fp8 cache lands in pipelines of its own, from which further
warpgroups widen it, or transpose V if Q is fp8 too.
"""

import dataclasses
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed
from jaxflash._core.seqlens import broadcast_index
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.fwd.mainloop import ForwardKernel, consume
from jaxflash._kernels.hopper.fwd.mainloop_fp8 import Fp8Mainloop, convert
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Pipeline, Stages
from jaxflash._kernels.hopper.split_kv.gathered_rows import GatheredRows
from jaxflash._kernels.hopper.warp_specialized import Role
from jaxflash._kernels.mosaic.forward_results import result_types
from jaxflash._kernels.mosaic.split_kv import pages
from jaxflash._kernels.mosaic.split_kv.combine import combine
from jaxflash._kernels.mosaic.split_kv.packed_gqa import GroupResults, partial_types
from jaxflash._kernels.mosaic.split_kv.scheduler import SplitScheduler
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, WorkTile
from jaxflash._kernels.mosaic.tile_scores import Patch


def split_forward(splitting: Splitting, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
    spec, extras = splitting.spec, splitting.extras
    v_dim = spec.v_dim(v)
    widened = [jax.ShapeDtypeStruct((*k.shape[:-1], dim), q.dtype) for dim in (k.shape[-1], v_dim)]
    table = tuning.split_forward(few_rows=splitting.most_rows <= 64, q=q, k=k)
    sizes = _SplitForward.choose(table, spec, widened[0], widened[1], extras)
    scheduler = SplitScheduler.of(splitting, 64 * sizes.consumers, sizes.keys, v_dim)
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v}
    reads["table_gmem"], counter = scheduler.tabulate(after=reads)
    writes = result_types(spec, extras, (math.prod(q.shape[:3]),), v_dim)
    final = len(writes)
    writes |= partial_types(splitting.partial_rows, v_dim)
    pipelines = _SplitForward.pipelines(sizes, *widened)
    written = _SplitForward.launch(scheduler, sizes, reads, writes, pipelines=pipelines, counter=counter)
    results, partials = written[:final], written[final:]
    if splitting.most_splits > 1:
        results = combine(scheduler, reads["table_gmem"], partials, results)
    return tuple(x.reshape(*q.shape[:3], *x.shape[1:]) for x in results)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SplitForward(GatheredRows, GroupResults, ForwardKernel):
    name = "jaxflash_split_forward"
    # For the producer, a consumer and a converter, by the number of consumers and of converters.
    split_registers: ClassVar = {
        (1, 0): (None, None, None),
        (2, 0): (56, 224, None),
        (1, 1): (96, 240, 160),
        (1, 2): (64, 240, 96),
        (2, 1): (40, 208, 56),
    }
    converting_warps = WARPGROUP
    sizes: tuning.SplitTiles
    scheduler: SplitScheduler
    table_gmem: ptx.Ref
    present: Pipeline  # Travels with `keys`. Its stages are so many that none is overwritten early.
    raw_keys: Pipeline | None = None

    @classmethod
    def pipelines(cls, sizes: Any, k: Typed, v: Typed) -> dict[str, Stages]:
        pipelines = super().pipelines(sizes, k, v)
        pipelines = {name: dataclasses.replace(x, writers=WARPGROUP) for name, x in pipelines.items()}
        converted = () if not sizes.raw else ("keys", "values") if k.dtype.itemsize > 1 else ("values",)
        pipelines |= {x: pipelines[x].gathered() for x in ("queries", "keys", "values") if x not in converted}
        pipelines["present"] = Stages(sizes.raw + sizes.stages[1] + 1, (sizes.keys,), jnp.int8, WARPGROUP)
        for name, x in (("raw_keys", k), ("raw_values", v)) if sizes.raw and k.dtype.itemsize > 1 else ():
            pipelines[name] = Stages.of_matrices(
                sizes.raw, sizes.keys, x.shape[-1], jnp.float8_e4m3fn, WARPGROUP, WARPGROUP
            )
        return pipelines

    @classmethod
    def roles(cls, sizes: Any) -> list[Role]:
        producer, consumer, converter = cls.split_registers[sizes.consumers, sizes.converters]
        return [
            Role(cls.consume, sizes.consumers, consumer),
            Role(cls.produce, 1, producer),
            *([Role(cls.convert_cache, sizes.converters, converter)] if sizes.raw else []),
        ]

    def patch(self, tile: WorkTile, consumer: Index, step: Index, key: Index) -> Patch:
        return Patch(tile, *self.share(tile, consumer), key, self.present[step], consumer)

    def produce(self, producer: Index) -> None:
        """The first warp schedules each tile, and then all four fetch it."""
        leads = ptx.first_warp()

        def schedule(number: Index, work_index: Index) -> None:
            @pl.when(leads)
            def _() -> None:
                self.tiles[number].send(self.scheduler.tile(self.table_gmem, ptx.uniform(work_index)))

        def one(number: Index, step: Index) -> Index:
            work_index, step = self.fetch(number, NextWork(self.counter, jnp.int32(0), leads), step)
            self.tiles[number].release()
            schedule(number + 1, work_index)
            return step

        pl.when(leads)(lambda: self.tiles[0].send(self.scheduler.blank))
        schedule(1, self.scheduler.first_work(self.table_gmem))
        self.tiles[0].wait().release()
        if not self.is_fp8:
            nowhere = ptx.own_row(self.sizes.keys) | -1
            (self.raw_values or self.values)[0].acquire().gather(self.v_gmem.at[0, :, 0], 0, nowhere)
        self.consume_tiles(one, jnp.int32(0), first=1)

    def consume(self, consumer: Index) -> None:
        Fp8Mainloop(self, consumer).run() if self.is_fp8 else consume(self, consumer)

    def fetch(self, number: Index, next_work: NextWork, first: Index) -> tuple[Index, Index]:
        """Fetches a tile from step `first`. Returns the next work index and the next step."""
        tile, scheduler, sizes = self.tile(number), self.scheduler, self.sizes
        blocks, (first_key, first_value) = ptx.uniform(tile.range.blocks), pages.first_rows(scheduler, tile)
        (batch,) = broadcast_index(self.k_gmem, tile.batch)

        def page_of(visit: Index) -> Index:
            key = self.own_key(tile, visit)
            return pages.page_of(scheduler, tile, key, key < tile.sequence.kv.stop)

        def block(visit: Index, page: Index) -> Index:
            step, following = first + visit, page_of(visit + 1)
            keys = (self.raw_keys or self.keys)[step].acquire()
            row = pages.row_of(scheduler, self.own_key(tile, visit), page)
            if scheduler.looks_keys_up:
                ptx.note_present(self.present[step].ref, row)
            keys.gather(self.k_gmem.at[batch, :, tile.head_group], first_key, row)
            values = (self.raw_values or self.values)[step if self.is_fp8 else step + 1].acquire()
            values.gather(self.v_gmem.at[batch, :, tile.head_group], first_value, row)
            if sizes.stages[0] == 1:  # Q must wait for the tile before to end, and must not hold up the rest.
                pl.when(visit == 0)(lambda: self.gather_queries(number))
            return following

        page = page_of(0)
        if sizes.stages[0] > 1:
            self.gather_queries(number)
        return next_work.during(blocks, block, page)[0], first + blocks

    def gather_queries(self, number: Index) -> None:
        @pl.loop(0, self.sizes.consumers)
        def _(consumer: Index) -> None:
            tile = self.tile(number)
            names = self.named_queries(tile, consumer)
            self.q_stage(number, consumer).acquire().gather(self.q_gmem.at[tile.batch], *names)

    def convert_cache(self, converter: Index) -> None:
        keys, values = (self.raw_keys, self.keys), (self.raw_values, self.values)
        if self.is_fp8:
            convert(self, values)
        elif self.sizes.converters == 1:
            convert(self, keys, values)
        else:
            lax.cond(converter == 0, lambda: convert(self, keys), lambda: convert(self, values))
