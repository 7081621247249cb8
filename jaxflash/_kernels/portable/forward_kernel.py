"""The forward of FlashAttention-2 (Dao 2023, arXiv:2307.08691).

for each work tile (a block of queries of one head), in a CTA of its own:
    for j in unmasked blocks of keys, then in masked ones:
        S = Q K_j^T;  row_max, P, rescale = online_softmax(S)
        O = O * rescale + dropout(P) V_j;  row_sum = row_sum * rescale + rowsum(P)
    epilogue: store O / row_sum and the lse
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._core.block_lists import BlockLists
from jaxflash._core.scores import read_sink
from jaxflash._core.spec import Extras, Spec
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.devices import num_sms
from jaxflash._kernels.portable.memory import Block, Grid, Tensor, fp8_as_bfloat16
from jaxflash._kernels.portable.scheduler import grid_over, in_order, lists_for, this_work_tile
from jaxflash._kernels.portable.split_kv_kernel import split_forward
from jaxflash._kernels.portable.tile_ops import Accumulator, dot, dot_transposed, store_statistics
from jaxflash._kernels.portable.tuning import Tiles, choose_tiles


def _kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    lists: BlockLists | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    *statistics: Tensor,
) -> None:
    work = this_work_tile(spec, extras, lists, tiles, q.shape[1], k.shape[1])
    batch, queries, head = work.batch, work.held, work.head
    group = q.shape[2] // k.shape[2]
    kv_head = lax.div(head, jnp.int32(group))
    scorer, q_tile = work.scorer(head, kv_head), q.load(batch, queries, head)

    def visit(keys: Block, state: Accumulator) -> Accumulator:
        tile, scores = work.score(
            scorer, head, keys, dot_transposed(spec, q_tile, k.load(batch, keys, kv_head))
        )
        there = batch, work.without_padding(keys, kv_head, group), kv_head
        return state.add(scores, lambda p: dot(spec, tile.dropped(p), v.load(*there)))

    acc, row_max, row_sum = work.walk(visit, Accumulator.empty(queries.size, v.width))
    norm, stats = scorer.base.conclude(row_max, row_sum, read_sink(extras, batch, head))
    out.store(batch, queries, head, tile=acc * scorer.gain(norm)[:, None])
    store_statistics(statistics, (batch, queries, head), scorer.base, stats, spec.with_max)


def forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, interpret: bool
) -> tuple[jax.Array, ...]:
    """The output and its `statistics`. Paged calls, and few queries on a GPU, take the split-KV kernel."""
    q, extras = fp8_as_bfloat16(q), in_order(extras)
    splitting = Splitting.of(spec, q, k, extras, spec.usable(num_sms("cpu" if interpret else "cuda")))
    if spec.paging is not None or (splitting.applies and not interpret):
        return split_forward(splitting, q, k, v, interpret)
    k, v = fp8_as_bfloat16(k), fp8_as_bfloat16(v)  # Once, since every block of queries reads them.
    tiles = choose_tiles("forward", q, v, extras, interpret)
    grid = Grid("portable_forward", grid_over(q, extras, tiles), tiles, interpret)
    kernel = functools.partial(_kernel, spec, tiles)
    out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), spec.out_dtype)
    statistics = (jax.ShapeDtypeStruct(q.shape[:3], jnp.float32),) * spec.row_results(extras)
    return grid.launch(kernel, extras, lists_for(spec, extras, q, k, tiles), (q, k, v), (out, *statistics))
