"""The wide split-KV forward: latent decode, and any call with pages or few queries at head dims above 256.

plan:     cut the keys into equal shares, or else into splits              (`split_kv/`)
forward:  for each (sequence, KV head, 64 rows, split):  gather Q and pages;  run the wide main loop
combine:  as for narrow heads
"""

import dataclasses
import math
from typing import Any, ClassVar

import jax

from jaxflash._base.indices import Index
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.hopper import tuning
from jaxflash._kernels.hopper.fwd.results import result_types
from jaxflash._kernels.hopper.split_kv import pages
from jaxflash._kernels.hopper.split_kv.combine import combine
from jaxflash._kernels.hopper.split_kv.packed_gqa import GroupResults, partial_types
from jaxflash._kernels.hopper.split_kv.scheduler import SplitScheduler
from jaxflash._kernels.hopper.split_kv.shares import ShareScheduler
from jaxflash._kernels.hopper.wide.forward import WideForward
from jaxflash._kernels.hopper.wide.gather import WIDENING_REGISTERS, Finder, Gathering, widened
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


def split_forward(splitting: Splitting, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
    spec, extras, v_dim = splitting.spec, splitting.extras, splitting.spec.v_dim(v)
    kernel = _Decode if k.dtype.itemsize == 2 else _WideningDecode
    factors = widened(q, k, jax.ShapeDtypeStruct((v_dim,), v.dtype))
    sizes = kernel.choose(tuning.WIDE_DECODE, spec, *factors, extras)
    scheduler = (ShareScheduler if ShareScheduler.serves(splitting) else SplitScheduler).of(
        splitting, 64, sizes.keys, v_dim
    )
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": k if spec.latent else v}
    reads["table_gmem"], counter = scheduler.tabulate(after=reads)
    writes = result_types(spec, extras, (math.prod(q.shape[:3]),), v_dim)
    written = kernel.launch(
        *(scheduler, sizes, reads, writes | partial_types(scheduler.partial_rows, v_dim)),
        pipelines=kernel.pipelines(sizes, *factors),
        counter=counter if scheduler.uneven else None,
    )
    results, partials = written[: len(writes)], written[len(writes) :]
    if scheduler.most_splits > 1:
        results = combine(scheduler, reads["table_gmem"], partials, results)
    return tuple(x.reshape(*q.shape[:3], *x.shape[1:]) for x in results)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Decode(GroupResults, Gathering, WideForward):
    name = "jaxflash_wide_split_forward"

    def finder(self, tile: WorkTile) -> tuple[Finder, Any]:
        scheduler = self.scheduler

        def page_of(visit: Index) -> Index:
            key = pages.key_of(scheduler, tile, visit)
            return pages.page_of(scheduler, tile, key, key < tile.sequence.kv.stop)

        def find(visit: Index, page: Index) -> tuple[Index, Index]:
            following = page_of(visit + 1)
            return pages.row_of(scheduler, pages.key_of(scheduler, tile, visit), page), following

        return find, page_of(0)


class _WideningDecode(_Decode):
    wide_registers: ClassVar = WIDENING_REGISTERS
