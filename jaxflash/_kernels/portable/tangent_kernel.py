"""The tangent kernel of forward mode. A CTA holds a block of queries of one head. See `_core/tangent.py`."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._core import tangent
from jaxflash._core.block_lists import BlockLists
from jaxflash._core.scores import read_sink
from jaxflash._core.spec import Extras, Spec, Tangents
from jaxflash._kernels.portable.memory import Block, Grid, Tensor
from jaxflash._kernels.portable.scheduler import grid_over, in_order, lists_for, this_work_tile
from jaxflash._kernels.portable.tile_ops import dot, dot_transposed
from jaxflash._kernels.portable.tuning import Tiles, choose_tiles

type _Sums = tuple[jax.Array, jax.Array, jax.Array, jax.Array]  # O, O', and the row sums of P and of W.


def _kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    lists: BlockLists | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    given: Tangents,
    *results: Tensor,
) -> None:
    work = this_work_tile(spec, extras, lists, tiles, q.shape[1], k.shape[1])
    batch, queries, head = here = work.batch, work.held, work.head
    group = q.shape[2] // k.shape[2]
    scorer, kv_head = work.scorer(head), lax.div(head, jnp.int32(group))
    shift, origin = given.shift.load(*here), given.origin and given.origin.load(*here)
    q_tile, q_dot = q.load(*here), given.q_dot.load(*here)

    def visit(keys: Block, sums: _Sums) -> _Sums:
        there = batch, work.without_padding(keys, kv_head, group), kv_head
        k_tile, k_dot, v_tile, v_dot = (x.load(*there) for x in (k, given.k_dot, v, given.v_dot))
        tile, scores = work.score(scorer, head, keys, dot_transposed(spec, q_tile, k_tile))
        p = work.weights(scores, shift, origin).astype(v_tile.dtype).astype(jnp.float32)
        qk_dot = dot_transposed(spec, q_dot, k_tile) + dot_transposed(spec, q_tile, k_dot)
        w = tangent.weighted(tile, scores, p, qk_dot).astype(v_tile.dtype).astype(jnp.float32)
        out = dot(spec, kept := tile.dropped(p), v_tile)
        out_dot = dot(spec, tile.dropped(w), v_tile) + dot(spec, kept, v_dot)
        return jax.tree.map(jnp.add, sums, (out, out_dot, p.sum(axis=1), w.sum(axis=1)))

    zeros, column = jnp.zeros((queries.size, v.width), jnp.float32), jnp.zeros_like(shift)
    out, out_dot, row_sum, lse_dot = work.walk(visit, (zeros, zeros, column, column))
    row_sum = tangent.with_sink(row_sum, read_sink(extras, batch, head), shift, origin)
    for target, x in zip(results, tangent.conclude(scorer, out, out_dot, row_sum, lse_dot), strict=True):
        target.store(batch, queries.only(shift != -jnp.inf), head, tile=x)


def push_forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, given: Tangents, *, interpret: bool
) -> tuple[jax.Array, ...]:
    extras, tiles = in_order(extras), choose_tiles("tangent", q, v, extras, interpret)
    grid = Grid("portable_tangent", grid_over(q, extras, tiles), tiles, interpret)
    out_dot = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), spec.out_dtype)
    results = out_dot, jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    kernel, lists = functools.partial(_kernel, spec, tiles), lists_for(spec, extras, q, k, tiles)
    return grid.launch(kernel, extras, lists, (q, k, v, given), results)
