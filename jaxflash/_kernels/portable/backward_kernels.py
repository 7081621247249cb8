"""The backward pass, as one kernel for dQ and one for dK and dV.

With the weights `P = exp(S - lse)` and `delta = rowsum(dO * O) - d_lse`:

    dS = P * (dO V^T - delta)      dQ = scale dS K      dK = scale dS^T Q      dV = P^T dO

Both kernels rebuild P and dS. That costs seven products where five would do, but each gradient is
summed in one program's registers: no atomics, no fp32 copy of dQ, and the same bits on every run. Only
the gradients of a score function's arrays are added atomically.

In 16 bits, delta comes from a rounded O. Its error reaches dQ times `P K`, which is large when the keys share
a mean. So the dQ kernel also makes `P K`, finds that error from each row's sum of dS, and takes it out.

The interpreter runs one program at a time, so there the dQ kernel adds up dK and dV as it goes.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index
from jaxflash._core import softmax
from jaxflash._core.block_lists import BlockLists
from jaxflash._core.scores import read_sink
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.portable.dbias import bias_pass
from jaxflash._kernels.portable.dots import pairwise, weighted_sum
from jaxflash._kernels.portable.memory import Block, Tensor, launch
from jaxflash._kernels.portable.operands import Operands, RowTerms
from jaxflash._kernels.portable.scheduler import grid_over, in_order, lists_for, this_program
from jaxflash._kernels.portable.tuning import Tiles, choose_tiles

type _Pair = tuple[jax.Array, jax.Array]


class _Sums(NamedTuple):
    """For each query. `row_sum` is that of dS, and `mean_key` is `P K`."""

    dq: jax.Array
    d_slope: jax.Array
    stats: Any = None
    mean_key: Any = None


class _KeyGradients[T](NamedTuple):
    dk: T
    dv: T


def _dq_kernel(
    spec: Spec,
    tiles: Tiles,
    corrects: bool,
    extras: Extras,
    lists: BlockLists | None,
    operands: Operands[Tensor],
    saved: Saved,
    sums: _KeyGradients[Tensor] | None,
    terms: RowTerms[Tensor],
    dq: Tensor,
    d_slopes: Tensor | None,
    d_arrays: dict[int, Tensor],
) -> None:
    q, k, v, d_out = operands
    program = this_program(spec, extras, lists, tiles, q.shape[1], k.shape[1])
    batch, queries, head = here = program.batch, program.held, program.head
    group = q.shape[2] // k.shape[2]
    scorer, kv_head = program.scorer(head), lax.div(head, jnp.int32(group))
    lse = jnp.where(queries.exists, saved.lse.load(*here), -jnp.inf)
    # A row without keys may hold NaN, as may its gradients, and a weight of 0 would not stop that.
    live = batch, queries.only(lse != -jnp.inf), head
    q_tile, d_out_tile = q.load(*live), d_out.load(*live)

    minus_delta = -(d_out_tile.astype(jnp.float32) * saved.out.load(*live).astype(jnp.float32)).sum(axis=1)
    d_lse = 0.0 if saved.d_lse is None else saved.d_lse.load(*live)
    minus_delta += d_lse
    shift, origin = softmax.backward_shift(lse, minus_delta, saved.lse_error and saved.lse_error.load(*live))
    jax.tree.map(
        lambda x, y: x.store(batch, head, queries, tile=y), terms, RowTerms(shift, minus_delta, origin)
    )

    def visit(keys: Block, acc: _Sums) -> _Sums:
        k_tile, v_tile = (
            x.load(batch, program.without_padding(keys, kv_head, group), kv_head) for x in (k, v)
        )
        tile, scores = program.score(scorer, head, keys, pairwise(spec, q_tile, k_tile))
        weights = program.weights(scores, shift, origin)
        d_scores = tile.d_scores(weights, pairwise(spec, d_out_tile, v_tile), minus_delta[:, None])
        for array, index, values in scores.to_arrays(d_scores, spec.learned_arrays) if d_arrays else ():
            values = values.sum(tuple(axis for axis in (0, 1) if axis not in index.axes))
            d_arrays[array].add_at(extras.score_arrays[array].entry(batch), index.array, values)
        unchanged = scores.tanh is None and scores.is_unmodified
        if corrects:  # Where dS goes into the product as it is, its rounding is taken out too.
            summed = d_scores.astype(k_tile.dtype) if unchanged else d_scores
            acc = acc._replace(
                stats=acc.stats + summed.sum(1, jnp.float32),
                mean_key=acc.mean_key + weighted_sum(spec, scores.to_qk(weights), k_tile),
            )
        d_scores = scores.through_function(d_scores)
        d_products = scores.through_transforms(d_scores)
        if sums is not None:
            sums.dk.add(batch, keys, kv_head, tile=weighted_sum(spec, d_products.T, q_tile) * scorer.scale)
            sums.dv.add(
                batch, keys, kv_head, tile=tile.gain(weighted_sum(spec, tile.dropped(weights).T, d_out_tile))
            )
        d_slope = acc.d_slope if d_slopes is None else acc.d_slope + tile.d_slope(d_scores)
        return acc._replace(dq=acc.dq + weighted_sum(spec, d_products, k_tile), d_slope=d_slope)

    zeros, column = jnp.zeros(q_tile.shape, jnp.float32), jnp.zeros_like(shift)
    start = _Sums(zeros, column, column, zeros) if corrects else _Sums(zeros, column)
    dq_tile, d_slope, stats, mean_key = program.walk(visit, start)
    if corrects:
        exact_sum = d_lse
        if (sink := read_sink(extras, batch, head)) is not None:
            log_weight = sink - lse - (0.0 if saved.lse_error is None else saved.lse_error.load(*live))
            exact_sum -= jnp.where(lse == -jnp.inf, 0.0, jnp.exp(log_weight)) * minus_delta
        dq_tile -= (stats - exact_sum)[:, None] * mean_key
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
    program = this_program(spec, extras, lists, tiles, q.shape[1], k.shape[1], holds_keys=True)
    batch, keys, kv_head = here = program.batch, program.held, program.head
    group = q.shape[2] // k.shape[2]
    k_tile, v_tile = (x.load(batch, program.without_padding(keys, kv_head, group), kv_head) for x in (k, v))

    def add_head(head: Index, acc: _Pair) -> _Pair:
        scorer = program.scorer(head)

        def visit(queries: Block, acc: _Pair) -> _Pair:
            own = terms.load(batch, head, queries)
            live = queries.only(own.shift != -jnp.inf) if extras.hides_by_tables else queries
            q_tile, d_out_tile = q.load(batch, live, head), d_out.load(batch, live, head)
            shift, minus_delta, origin = jax.tree.map(lambda x: x[None, :], own)
            tile, scores = program.score(scorer, head, queries, pairwise(spec, k_tile, q_tile))
            weights = scores.from_origin(origin).weights(shift)
            d_scores = tile.d_scores(weights, pairwise(spec, v_tile, d_out_tile), minus_delta)
            return (
                acc[0] + weighted_sum(spec, scores.to_qk(d_scores), q_tile),
                acc[1] + weighted_sum(spec, tile.dropped(weights), d_out_tile),
            )

        return program.walk(visit, acc)

    zeros = jnp.zeros(k_tile.shape, jnp.float32), jnp.zeros(v_tile.shape, jnp.float32)
    dk_tile, dv_tile = lax.fori_loop(
        jnp.int32(0), jnp.int32(group), lambda member, acc: add_head(kv_head * group + member, acc), zeros
    )
    scorer = program.scorer(kv_head * group)
    dk.store(*here, tile=dk_tile * scorer.scale)
    dv.store(*here, tile=scorer.gain(dv_tile))


def backward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
    d_lse: jax.Array | None,
    lse_error: jax.Array | None = None,
    *,
    interpret: bool,
) -> Gradients:
    """With `interpret`, as plain XLA operations, which a CPU can run."""
    extras = in_order(extras)
    operands = Operands(q, k, v, d_out.astype(q.dtype))
    batch, rows, heads, _ = q.shape
    term = jax.ShapeDtypeStruct((batch, heads, rows), jnp.float32)
    of_keys = _KeyGradients(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)))
    dq = jax.ShapeDtypeStruct(q.shape, spec.dq_dtype(q))
    d_slopes = jax.ShapeDtypeStruct(lse.shape, jnp.float32) if "alibi_slopes" in spec.learned else None

    learned = {number: extras.score_arrays[number].data for number in spec.learned_arrays}
    d_arrays = {number: jnp.zeros(x.shape, jnp.float32) for number, x in learned.items()}

    tiles = choose_tiles("dq", q, v, extras, interpret)
    sums, terms, dq, d_slopes, d_arrays = launch(
        functools.partial(_dq_kernel, spec, tiles, q.dtype.itemsize < 4 and not spec.partial_keys),
        extras,
        lists_for(spec, extras, q, k, tiles),
        (operands, Saved(out, lse, None, d_lse, lse_error)),
        (
            jax.tree.map(jnp.zeros_like, of_keys) if interpret else None,
            RowTerms(term, term, None if lse_error is None else term),
            dq,
            d_slopes,
            d_arrays,
        ),
        name="portable_dq",
        grid=grid_over(q, extras, tiles),
        tiles=tiles,
        interpret=interpret,
    )
    tiles = choose_tiles("dkv", q, v, extras, interpret)
    dk, dv = sums or launch(
        functools.partial(_dkv_kernel, spec, tiles),
        extras,
        lists_for(spec, extras, q, k, tiles, holds_keys=True),
        (operands, terms),
        tuple(of_keys),
        name="portable_dkv",
        grid=grid_over(k, extras, tiles),
        tiles=tiles,
        interpret=interpret,
    )
    delta = -terms.minus_delta.swapaxes(1, 2) if "sinks" in spec.learned else None
    d_bias = bias_pass(spec, extras, operands, terms, interpret) if "bias" in spec.learned else None
    in_own_dtypes = tuple(d_arrays[number].astype(x.dtype) for number, x in learned.items())
    return Gradients(dq, dk, dv, delta, d_slopes, d_bias, in_own_dtypes or None)
