"""Selection attention: the selected branch of Native Sparse Attention (Yuan et al. 2025, arXiv:2502.11089).

With blocks of one key it is DeepSeek Sparse Attention. The forward also serves a paged cache.

    forward and dQ, for each token and GQA group (its heads are the tile's rows):
        for each step of the keys that the token chose:  as in `forward_kernel.py` and `backward_kernels.py`
    dKV, for each block of keys:
        for the tokens that chose it, with their heads gathered into tiles:  dK += scale dS^T Q;  dV += P^T dO

No kernel adds atomically.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, Readable, ceil_divide, divide
from jaxflash._core import selection_lists, softmax
from jaxflash._core.block_lists import first_tile
from jaxflash._core.options import traits
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.portable.cache import as_read, load_cached
from jaxflash._kernels.portable.memory import Block, Grid, Scattered, Tensor, fp8_as_bfloat16
from jaxflash._kernels.portable.pieces import Tile, zeros_like
from jaxflash._kernels.portable.scheduler import WorkTile, grid_over, in_order, this_work_tile
from jaxflash._kernels.portable.tile_ops import (
    Accumulator,
    KeyGradients,
    Operands,
    RowTerms,
    dot,
    dot_transposed,
)
from jaxflash._kernels.portable.token_tiles import Token, TokenInfo, token_grid
from jaxflash._kernels.portable.tuning import SMALLEST, Tiles, selection_tiles


def _forward_kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    info: TokenInfo,
    selected: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    maxima: Tensor | None = None,
) -> None:
    token = Token.of_this_cta(spec, tiles, extras, info, selected, q, k)
    scorer, q_tile = token.scorer, q.load(*token.here)

    def load(x: Tensor, rows: Scattered, dim: int) -> Tile:
        return load_cached(x, range(dim), token.batch, rows, token.kv_head).astype(q.ref.dtype)

    def visit(keys: Scattered, values: Scattered, state: Accumulator) -> Accumulator:
        scores = token.score(keys, dot_transposed(spec, q_tile, load(k, keys, q.shape[-1])))
        return state.add(scores, lambda p: dot(spec, p, load(v, values, out.shape[-1])))

    acc, row_max, row_sum = token.walk(visit, Accumulator.empty(tiles.held, out.width))
    norm, stats = scorer.base.conclude(row_max, row_sum, token.sinks)
    out.store(*token.here, tile=acc * scorer.gain(norm)[:, None])
    lse.store(*token.here, tile=scorer.base.lse(stats))
    if maxima is not None:
        maxima.store(*token.here, tile=row_max * (1 / scorer.base.unit))


def forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, interpret: bool
) -> tuple[jax.Array, ...]:
    """The output, its lse, and with `Spec.with_max` each row's largest score."""
    q, extras = fp8_as_bfloat16(q), in_order(extras)
    tiles = selection_tiles("forward", spec, q, v, interpret)
    out = jax.ShapeDtypeStruct((*q.shape[:3], spec.v_dim(v)), spec.out_dtype)
    rows = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    grid = Grid("portable_selection_forward", token_grid(q, k, tiles), tiles, interpret)
    kernel = functools.partial(_forward_kernel, spec, tiles)
    outputs = (out, rows, rows) if spec.with_max else (out, rows)
    inputs, cache = (extras.selected, q), (as_read(k, interpret), as_read(v, interpret))
    return grid.launch(kernel, extras._replace(selected=None), TokenInfo.of(extras), inputs, outputs, cache)


def _dq_kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    info: TokenInfo,
    selected: Tensor,
    operands: Operands[Tensor],
    saved: Saved,
    terms: RowTerms[Tensor],
    dq: Tensor,
) -> None:
    q, k, v, d_out = operands
    token = Token.of_this_cta(spec, tiles, extras, info, selected, q, k)
    scorer, here = token.scorer, token.here
    q_tile, d_out_tile = q.load(*here), d_out.load(*here)

    minus_delta = -(d_out_tile.astype(jnp.float32) * saved.out.load(*here).astype(jnp.float32)).sum(axis=1)
    if saved.d_lse is not None:
        minus_delta += saved.d_lse.load(*here)
    shift, _ = softmax.backward_shift(saved.lse.load(*here), minus_delta)
    terms.shift.store(*here, tile=shift)
    terms.minus_delta.store(*here, tile=minus_delta)

    def visit(keys: Scattered, _: Scattered, acc: Tile) -> Tile:
        k_tile, v_tile = (x.load(token.batch, keys, token.kv_head) for x in (k, v))
        p = token.score(keys, dot_transposed(spec, q_tile, k_tile)).weights(shift[:, None])
        ds = scorer.d_scores(p, dot_transposed(spec, d_out_tile, v_tile), minus_delta[:, None])
        return acc + dot(spec, jnp.where(keys.exists[None, :], ds, 0.0), k_tile)

    dq_tile = token.walk(visit, zeros_like(q_tile))
    dq.store(*here, tile=dq_tile if spec.raw_dq else dq_tile * scorer.scale)


def _own_list(work: WorkTile, starts: Readable) -> tuple[Index, Index]:
    """Where the held keys' list begins in `Choosers.queries`, and its length, which is 0 for padding."""
    size, keys = work.spec.block_size, work.held
    assert size is not None
    number = divide(keys.begin, size)[0]
    if work.extras.packed:
        number += first_tile(keys.rows.first, work.sequence.number, size)
    number = jnp.minimum(number, starts.shape[2] - 2)
    begin, end = (starts[work.batch, work.head, number + side] for side in range(2))
    return begin, jnp.where(keys.begin < keys.rows.stop, end, begin) - begin


def _widened(keys: Block) -> Block:
    """The same keys in a tile that Triton can multiply. Its other rows are neither read nor written."""
    if keys.size >= SMALLEST:
        return keys
    count, stop = (jnp.minimum(x, keys.begin + keys.size) for x in (keys.rows.count, keys.rows.stop))
    return Block(keys.rows._replace(count=count, stop=stop), keys.begin, SMALLEST)


def _dkv_kernel(
    spec: Spec,
    tiles: Tiles,
    q_rows: int,
    extras: Extras,
    starts: Readable,
    choosers: Tensor,
    operands: Operands[Tensor],
    terms: RowTerms[Tensor],
    dk: Tensor,
    dv: Tensor,
) -> None:
    """q, `d_out` and the terms are `[batch, tokens * heads, ...]`, so that a tile can mix both."""
    q, k, v, d_out = operands
    work = this_work_tile(spec, extras, None, tiles, q_rows, k.shape[1], holds_keys=True)
    batch, keys, kv_head = here = work.batch, work.held if k.interpret else _widened(work.held), work.head
    heads = q.shape[1] // q_rows
    group, sequence = heads // k.shape[2], work.sequence
    scorer, k_tile, v_tile = work.scorer(kv_head * group), k.load(*here), v.load(*here)
    begin, count = _own_list(work, starts)

    def visit(i: Index, acc: KeyGradients) -> KeyGradients:
        rank, member = divide(i * tiles.step + lax.iota(jnp.int32, tiles.step), group)
        exists = rank < count
        queries = choosers.load(batch, kv_head, Scattered(begin + rank, exists))
        rows = Scattered((sequence.q.first + queries) * heads + kv_head * group + member, exists)
        q_tile, d_out_tile = q.load(batch, rows), d_out.load(batch, rows)
        shift, minus_delta = (term.load(batch, rows)[None, :] for term in terms[:2])
        seen = exists[None, :] & (keys.positions[:, None] < sequence.keys_seen(queries[None, :])[1])
        scores = scorer.scores(
            dot_transposed(spec, k_tile, q_tile), None, lambda x: jnp.where(seen, x, -jnp.inf)
        )
        p = scores.weights(shift)
        ds = scorer.d_scores(p, dot_transposed(spec, v_tile, d_out_tile), minus_delta)
        ds = jnp.where(seen, ds, 0.0)  # A key that no query sees may be NaN.
        return acc[0] + dot(spec, ds, q_tile), acc[1] + dot(spec, p, d_out_tile)

    zeros = zeros_like((k_tile, v_tile))
    dk_tile, dv_tile = lax.fori_loop(jnp.int32(0), ceil_divide(count * group, tiles.step), visit, zeros)
    dk.store(*here, tile=dk_tile * scorer.scale)
    dv.store(*here, tile=dv_tile)


def backward(
    spec: Spec, operands: Operands[jax.Array], extras: Extras, saved: Saved, interpret: bool
) -> Gradients:
    q, k, v, d_out = operands
    term = jax.ShapeDtypeStruct(saved.lse.shape, jnp.float32)
    tiles = selection_tiles("dq", spec, q, v, interpret)
    grid = Grid("portable_selection_dq", token_grid(q, k, tiles), tiles, interpret)
    kernel = functools.partial(_dq_kernel, spec, tiles)
    outputs = RowTerms(term, term), jax.ShapeDtypeStruct(q.shape, spec.dq_dtype(q))
    unlisted, inputs = extras._replace(selected=None), (extras.selected, operands, saved)
    terms, dq = grid.launch(kernel, unlisted, TokenInfo.of(extras), inputs, outputs)
    delta = -terms.minus_delta if traits(spec, extras).wants_delta else None

    starts, choosers = selection_lists.choosers(spec, extras, k.shape[1])
    flat_q, flat_d_out, terms = jax.tree.map(lambda x: lax.collapse(x, 1, 3), (q, d_out, terms))
    tiles = selection_tiles("dkv", spec, q, v, interpret)
    grid = Grid("portable_selection_dkv", grid_over(k, extras, tiles), tiles, interpret)
    kernel = functools.partial(_dkv_kernel, spec, tiles, q.shape[1])
    of_keys = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v))
    dk, dv = grid.launch(
        kernel, unlisted, starts, (choosers, Operands(flat_q, k, v, flat_d_out), terms), of_keys
    )
    return Gradients(dq, dk, dv, delta)
