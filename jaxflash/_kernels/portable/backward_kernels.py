"""The backward of FlashAttention-2 (Dao 2023, arXiv:2307.08691), as kernels for dQ, dKV and a bias.

    dQ, for each block of queries:   delta = rowsum(dO * O) - d_lse
        for each block of keys:      P = exp(S - lse);  dS = P * (dO V^T - delta);  dQ += scale dS K
    dKV, for each block of keys:
        for each head of the GQA group, and each block of queries:
                                     P and dS again;  dK += scale dS^T Q;  dV += P^T dO
    dbias, for each cell (a block of the bias, see `_core/dbias_cells.py`):
        for each block of scores to which it is broadcast:  P and dS again;  d_bias += dS

dQ and dKV take seven matmuls to a fused backward's five, but each gradient is summed in one CTA's registers:
no atomics, no fp32 copy of dQ, and the same bits on every run. Only the gradients of a score function's
arrays are added atomically.

In 16 bits, delta comes from a rounded O. Its error reaches dQ times `P K`, which is large when the keys share
a mean. So the dQ kernel also makes `P K`, finds that error from each row's sum of dS, and takes it out.

The interpreter runs one CTA at a time, so there the dQ kernel adds up dK and dV as it goes.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._core import softmax
from jaxflash._core.block_lists import BlockLists
from jaxflash._core.dbias_cells import Cells, gradient
from jaxflash._core.options import traits
from jaxflash._core.scores import read_sink
from jaxflash._core.seqlens import read_sequence
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.portable.memory import Block, Grid, Tensor
from jaxflash._kernels.portable.pieces import Tile, zeros_like
from jaxflash._kernels.portable.scheduler import WorkTile, grid_over, in_order, lists_for, this_work_tile
from jaxflash._kernels.portable.tile_ops import KeyGradients, Operands, RowTerms, dot, dot_transposed
from jaxflash._kernels.portable.tuning import BIAS_CELLS, Tiles, choose_tiles


class _DqAccumulators(NamedTuple):
    """`dq` and `mean_key = P K` are `[queries, dim]`. `d_slope` and `ds_sum = rowsum(dS)` are `[queries]`."""

    dq: Tile
    d_slope: jax.Array
    ds_sum: Any = None  # These two only where delta's rounding is corrected.
    mean_key: Any = None


def _dq_kernel(
    spec: Spec,
    tiles: Tiles,
    corrects: bool,
    extras: Extras,
    lists: BlockLists | None,
    operands: Operands[Tensor],
    saved: Saved,
    sums: tuple[Tensor, Tensor] | None,
    terms: RowTerms[Tensor],
    dq: Tensor,
    d_slopes: Tensor | None,
    d_arrays: dict[int, Tensor],
) -> None:
    q, k, v, d_out = operands
    work = this_work_tile(spec, extras, lists, tiles, q.shape[1], k.shape[1])
    batch, queries, head = here = work.batch, work.held, work.head
    group = q.shape[2] // k.shape[2]
    scorer, kv_head = work.scorer(head), lax.div(head, jnp.int32(group))
    lse = jnp.where(queries.exists, saved.lse.load(*here), -jnp.inf)
    # A row without keys may hold NaN, as may its gradients, and a weight of 0 would not stop that.
    live = batch, queries.only(lse != -jnp.inf), head
    q_tile, d_out_tile = q.load(*live), d_out.load(*live)

    minus_delta = -(d_out_tile.astype(jnp.float32) * saved.out.load(*live).astype(jnp.float32)).sum(axis=1)
    d_lse = 0.0 if saved.d_lse is None else saved.d_lse.load(*live)
    minus_delta += d_lse
    shift, origin = softmax.backward_shift(lse, minus_delta, saved.lse_error and saved.lse_error.load(*live))
    own = RowTerms(shift, minus_delta, origin)
    jax.tree.map(lambda x, y: x.store(batch, head, queries, tile=y), terms, own)

    def visit(keys: Block, acc: _DqAccumulators) -> _DqAccumulators:
        k_tile, v_tile = (x.load(batch, work.without_padding(keys, kv_head, group), kv_head) for x in (k, v))
        tile, scores = work.score(scorer, head, keys, dot_transposed(spec, q_tile, k_tile))
        p = work.weights(scores, shift, origin)
        ds = tile.d_scores(p, dot_transposed(spec, d_out_tile, v_tile), minus_delta[:, None])
        for array, index, values in scores.to_arrays(ds, spec.learned_arrays) if d_arrays else ():
            values = values.sum(tuple(axis for axis in (0, 1) if axis not in index.axes))
            d_arrays[array].add_at(extras.score_arrays[array].entry(batch), index.array, values)
        unchanged = scores.tanh is None and scores.is_unmodified
        if corrects:  # Where dS goes into the product as it is, its rounding is taken out too.
            summed = ds.astype(k_tile.dtype) if unchanged else ds
            acc = acc._replace(
                ds_sum=acc.ds_sum + summed.sum(1, jnp.float32),
                mean_key=acc.mean_key + dot(spec, scores.to_qk(p), k_tile),
            )
        ds = scores.through_function(ds)
        d_qk = scores.through_transforms(ds)
        if sums is not None:
            dk, dv = sums
            dk.add(batch, keys, kv_head, tile=dot(spec, d_qk.T, q_tile) * scorer.scale)
            dv.add(batch, keys, kv_head, tile=tile.gain(dot(spec, tile.dropped(p).T, d_out_tile)))
        d_slope = acc.d_slope if d_slopes is None else acc.d_slope + tile.d_slope(ds, scores)
        return acc._replace(dq=acc.dq + dot(spec, d_qk, k_tile), d_slope=d_slope)

    zeros, column = zeros_like(q_tile), jnp.zeros_like(shift)
    start = _DqAccumulators(zeros, column, column, zeros) if corrects else _DqAccumulators(zeros, column)
    dq_tile, d_slope, ds_sum, mean_key = work.walk(visit, start)
    if corrects:
        exact_sum = d_lse
        if (sink := read_sink(extras, batch, head)) is not None:
            log_weight = sink - lse - (0.0 if saved.lse_error is None else saved.lse_error.load(*live))
            exact_sum -= jnp.where(lse == -jnp.inf, 0.0, jnp.exp(log_weight)) * minus_delta
        dq_tile -= mean_key * (ds_sum - exact_sum)[:, None]
    dq.store(*here, tile=dq_tile if spec.raw_dq else dq_tile * scorer.scale)
    if d_slopes is not None:
        d_slopes.store(*here, tile=d_slope)


def _dkv_kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    lists: BlockLists | None,
    operands: Operands[Tensor],
    terms: RowTerms[Tensor],
    dk: Tensor,
    dv: Tensor,
) -> None:
    q, k, v, d_out = operands
    work = this_work_tile(spec, extras, lists, tiles, q.shape[1], k.shape[1], holds_keys=True)
    batch, keys, kv_head = here = work.batch, work.held, work.head
    group = q.shape[2] // k.shape[2]
    k_tile, v_tile = (x.load(batch, work.without_padding(keys, kv_head, group), kv_head) for x in (k, v))

    def add_head(head: Index, acc: KeyGradients) -> KeyGradients:
        scorer = work.scorer(head)

        def visit(queries: Block, acc: KeyGradients) -> KeyGradients:
            own = terms.load(batch, head, queries)
            live = queries.only(own.shift != -jnp.inf) if extras.hides_by_tables else queries
            q_tile, d_out_tile = q.load(batch, live, head), d_out.load(batch, live, head)
            shift, minus_delta, origin = jax.tree.map(lambda x: x[None, :], own)
            tile, scores = work.score(scorer, head, queries, dot_transposed(spec, k_tile, q_tile))
            p = scores.from_origin(origin).weights(shift)
            ds = tile.d_scores(p, dot_transposed(spec, v_tile, d_out_tile), minus_delta)
            dk_sum = acc[0] + dot(spec, scores.to_qk(ds), q_tile)
            return dk_sum, acc[1] + dot(spec, tile.dropped(p), d_out_tile)

        return work.walk(visit, acc)

    zeros = zeros_like((k_tile, v_tile))
    dk_tile, dv_tile = lax.fori_loop(
        jnp.int32(0), jnp.int32(group), lambda member, acc: add_head(kv_head * group + member, acc), zeros
    )
    scorer = work.scorer(kv_head * group)
    dk.store(*here, tile=dk_tile * scorer.scale)
    dv.store(*here, tile=scorer.gain(dv_tile))


def _dbias_kernel(
    spec: Spec,
    cells: Cells,
    extras: Extras,
    _: None,
    operands: Operands[Tensor],
    terms: RowTerms[Tensor],
    sums: Tensor,
) -> None:
    q, k, v, d_out = operands
    cell = pl.program_id(0)

    def add(member: Index, total: jax.Array) -> jax.Array:
        batch, head, top, left = cells.block(cell, member)
        sequence = read_sequence(spec, extras, batch, 0, cells.q_rows, cells.kv_rows)
        queries = Block(sequence.q, jnp.int32(top), cells.height)
        keys = Block(sequence.kv, jnp.int32(left), cells.width)
        work = WorkTile(spec, extras, batch, head, queries, sequence, cells.width)
        here = (batch, queries, head)
        there = (batch, keys, lax.div(jnp.int32(head), jnp.int32(q.shape[2] // k.shape[2])))

        def with_block() -> jax.Array:
            shift, minus_delta, origin = terms.load(batch, head, queries)
            qk = dot_transposed(spec, q.load(*here), k.load(*there))
            tile, scores = work.score(work.scorer(head), head, keys, qk)
            dp = dot_transposed(spec, d_out.load(*here), v.load(*there))
            p = work.weights(scores, shift, origin)
            ds = scores.through_function(tile.d_scores(p, dp, minus_delta[:, None]))
            return total + jnp.where(p == 0, 0.0, ds)  # Rows that a mask or segment ids pad may be NaN.

        seen = sequence.sees_some(top, top + cells.height, left, left + cells.width)
        return lax.cond(seen, with_block, lambda: total)

    total = lax.fori_loop(*cells.members(cell), add, jnp.zeros((cells.height, cells.width), jnp.float32))
    sums.overwrite(*cells.place(cell), tile=total)


def _bias_gradient(
    spec: Spec, extras: Extras, operands: Operands[jax.Array], terms: RowTerms[jax.Array], interpret: bool
) -> jax.Array:
    q, _, v, _ = operands
    tiles = choose_tiles("dq", q, v, extras, interpret)
    (batch, q_rows, heads, _), enough = q.shape, 1 if interpret else BIAS_CELLS
    cells = Cells(extras.bias, batch, heads, q_rows, v.shape[1], tiles.held, tiles.step, enough)
    grid = Grid("portable_d_bias", (cells.count,), tiles._replace(stages=1), interpret)
    kernel = functools.partial(_dbias_kernel, spec, cells)
    (sums,) = grid.launch(kernel, extras, None, (operands, terms), (cells.partial_sums,))
    return gradient(sums, extras.bias.data.shape, v.shape[1]).astype(extras.bias.data.dtype)


def backward(
    spec: Spec, operands: Operands[jax.Array], extras: Extras, saved: Saved, interpret: bool
) -> Gradients:
    (q, k, v, _), extras, wanted = operands, in_order(extras), traits(spec, extras)
    batch, rows, heads, _ = q.shape
    term = jax.ShapeDtypeStruct((batch, heads, rows), jnp.float32)
    of_keys = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v))
    dq = jax.ShapeDtypeStruct(q.shape, spec.dq_dtype(q))
    d_slopes = jax.ShapeDtypeStruct(saved.lse.shape, jnp.float32) if wanted.wants_row_gradient else None

    learned = {number: extras.score_arrays[number].data for number in spec.learned_arrays}
    d_arrays = {number: jnp.zeros(x.shape, jnp.float32) for number, x in learned.items()}

    tiles = choose_tiles("dq", q, v, extras, interpret)
    grid = Grid("portable_dq", grid_over(q, extras, tiles), tiles, interpret)
    kernel = functools.partial(_dq_kernel, spec, tiles, q.dtype.itemsize < 4 and not spec.partial_keys)
    lists = lists_for(spec, extras, q, k, tiles)
    sums = jax.tree.map(jnp.zeros_like, of_keys) if interpret else None
    terms = RowTerms(term, term, None if saved.lse_error is None else term)
    outputs = sums, terms, dq, d_slopes, d_arrays
    sums, terms, dq, d_slopes, d_arrays = grid.launch(kernel, extras, lists, (operands, saved), outputs)
    tiles = choose_tiles("dkv", q, v, extras, interpret)
    grid = Grid("portable_dkv", grid_over(k, extras, tiles), tiles, interpret)
    kernel = functools.partial(_dkv_kernel, spec, tiles)
    dk, dv = sums or grid.launch(
        kernel, extras, lists_for(spec, extras, q, k, tiles, holds_keys=True), (operands, terms), of_keys
    )
    delta = -terms.minus_delta.swapaxes(1, 2) if wanted.wants_delta else None
    d_bias = _bias_gradient(spec, extras, operands, terms, interpret) if wanted.wants_d_bias else None
    in_own_dtypes = tuple(d_arrays[number].astype(x.dtype) for number, x in learned.items())
    return Gradients(dq, dk, dv, delta, d_slopes, d_bias, in_own_dtypes or None)
