"""The backward of selection attention, with the formulas of `backward_pass`.

The kernel for dQ goes from a token to its blocks, as the forward does. That for dK and dV holds a block,
and gathers the heads of the tokens that chose it. Neither adds atomically.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, ceil_divide, divide
from jaxflash._core import selection_lists, softmax
from jaxflash._core.block_lists import first_tile
from jaxflash._core.spec import Extras, Gradients, Spec
from jaxflash._kernels.portable.dots import pairwise, weighted_sum
from jaxflash._kernels.portable.memory import Block, Scattered, Tensor, launch
from jaxflash._kernels.portable.operands import Operands, RowTerms
from jaxflash._kernels.portable.scheduler import Program, grid_over, this_program
from jaxflash._kernels.portable.selection_forward import Directory, Token, token_grid
from jaxflash._kernels.portable.tuning import Tiles, selection_tiles

type _Pair = tuple[jax.Array, jax.Array]


def _dq_kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    directory: Directory,
    operands: Operands[Tensor],
    out: Tensor,
    lse: Tensor,
    d_lse: Tensor | None,
    terms: RowTerms[Tensor],
    dq: Tensor,
) -> None:
    q, k, v, d_out = operands
    token = Token.running(spec, tiles, extras, directory, q, k)
    scorer, here = token.scorer, token.here
    q_tile, d_out_tile = q.load(*here), d_out.load(*here)

    minus_delta = -(d_out_tile.astype(jnp.float32) * out.load(*here).astype(jnp.float32)).sum(axis=1)
    if d_lse is not None:
        minus_delta += d_lse.load(*here)
    shift, _ = softmax.backward_shift(lse.load(*here), minus_delta)
    terms.shift.store(*here, tile=shift)
    terms.minus_delta.store(*here, tile=minus_delta)

    def visit(keys: Block, acc: jax.Array) -> jax.Array:
        k_tile, v_tile = (x.load(token.batch, keys, token.kv_head) for x in (k, v))
        weights = token.score(keys, pairwise(spec, q_tile, k_tile)).weights(shift[:, None])
        d_scores = scorer.d_scores(weights, pairwise(spec, d_out_tile, v_tile), minus_delta[:, None])
        return acc + weighted_sum(spec, d_scores, k_tile)

    dq_tile = token.walk(visit, jnp.zeros(q_tile.shape, jnp.float32))
    dq.store(*here, tile=dq_tile if spec.raw_dq else dq_tile * scorer.scale)


def _own_list(program: Program, starts: Any) -> tuple[Index, Index]:
    """Where the choosers of the held keys begin, and how many they are. Keys that do not exist have none."""
    size, keys = program.spec.block_size, program.held
    assert size is not None
    number = divide(keys.begin, size)[0]
    if program.extras.packed:
        number += first_tile(keys.rows.first, program.sequence.number, size)
    number = jnp.minimum(number, starts.shape[2] - 2)
    begin, end = (starts[program.batch, program.head, number + side] for side in range(2))
    return begin, jnp.where(keys.begin < keys.rows.stop, end, begin) - begin


def _dkv_kernel(
    spec: Spec,
    tiles: Tiles,
    q_rows: int,
    extras: Extras,
    starts: Any,
    choosers: Tensor,
    operands: Operands[Tensor],
    terms: RowTerms[Tensor],
    dk: Tensor,
    dv: Tensor,
) -> None:
    """q, `d_out` and the terms have one axis for tokens and heads, so that a tile can mix both."""
    q, k, v, d_out = operands
    program = this_program(spec, extras, None, tiles, q_rows, k.shape[1], holds_keys=True)
    batch, keys, kv_head = here = program.batch, program.held, program.head
    heads = q.shape[1] // q_rows
    group, sequence = heads // k.shape[2], program.sequence
    scorer, k_tile, v_tile = program.scorer(kv_head * group), k.load(*here), v.load(*here)
    begin, count = _own_list(program, starts)

    def visit(i: Index, acc: _Pair) -> _Pair:
        rank, member = divide(i * tiles.step + lax.iota(jnp.int32, tiles.step), group)
        exists = rank < count
        queries = choosers.load(batch, kv_head, Scattered(begin + rank, exists))
        rows = Scattered((sequence.q.first + queries) * heads + kv_head * group + member, exists)
        q_tile, d_out_tile = q.load(batch, rows), d_out.load(batch, rows)
        shift, minus_delta = (term.load(batch, rows)[None, :] for term in terms[:2])
        seen = exists[None, :] & (keys.positions[:, None] < sequence.keys_seen(queries[None, :])[1])
        scores = scorer.scores(pairwise(spec, k_tile, q_tile), None, lambda x: jnp.where(seen, x, -jnp.inf))
        weights = scores.weights(shift)
        d_scores = scorer.d_scores(weights, pairwise(spec, v_tile, d_out_tile), minus_delta)
        return acc[0] + weighted_sum(spec, d_scores, q_tile), acc[1] + weighted_sum(spec, weights, d_out_tile)

    zeros = jnp.zeros(k_tile.shape, jnp.float32), jnp.zeros(v_tile.shape, jnp.float32)
    dk_tile, dv_tile = lax.fori_loop(jnp.int32(0), ceil_divide(count * group, tiles.step), visit, zeros)
    dk.store(*here, tile=dk_tile * scorer.scale)
    dv.store(*here, tile=dv_tile)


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
    lse_error: None = None,
    *,
    interpret: bool,
) -> Gradients:
    """With `interpret`, as plain XLA operations, which a CPU can run."""
    d_out, term = d_out.astype(q.dtype), jax.ShapeDtypeStruct(lse.shape, jnp.float32)
    tiles = selection_tiles("dq", spec, q, v, interpret)
    terms, dq = launch(
        functools.partial(_dq_kernel, spec, tiles),
        extras,
        Directory.of(extras),
        (Operands(q, k, v, d_out), out, lse, d_lse),
        (RowTerms(term, term), jax.ShapeDtypeStruct(q.shape, spec.dq_dtype(q))),
        name="portable_selection_dq",
        grid=token_grid(q, k, tiles),
        tiles=tiles,
        interpret=interpret,
    )

    starts, choosers = selection_lists.choosers(spec, extras, k.shape[1])
    flat_q, flat_d_out, terms = jax.tree.map(lambda x: lax.collapse(x, 1, 3), (q, d_out, terms))
    tiles = selection_tiles("dkv", spec, q, v, interpret)
    dk, dv = launch(
        functools.partial(_dkv_kernel, spec, tiles, q.shape[1]),
        extras._replace(selected=None),
        starts,
        (choosers, Operands(flat_q, k, v, flat_d_out), terms),
        tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v)),
        name="portable_selection_dkv",
        grid=grid_over(k, extras, tiles),
        tiles=tiles,
        interpret=interpret,
    )
    return Gradients(dq, dk, dv)
