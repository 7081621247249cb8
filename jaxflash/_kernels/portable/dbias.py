"""The gradient of a bias. Each program rebuilds the blocks of dS that fall on its cell, and sums them."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._core.dbias_cells import Cells, gradient
from jaxflash._core.seqlens import read_sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.portable.dots import pairwise
from jaxflash._kernels.portable.memory import Block, Tensor, launch
from jaxflash._kernels.portable.operands import Operands, RowTerms
from jaxflash._kernels.portable.scheduler import Program
from jaxflash._kernels.portable.tuning import BIAS_CELLS, choose_tiles


def _kernel(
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
        program = Program(spec, extras, batch, head, queries, sequence, cells.width)
        here = (batch, queries, head)
        there = (batch, keys, lax.div(jnp.int32(head), jnp.int32(q.shape[2] // k.shape[2])))

        def with_block() -> jax.Array:
            shift, minus_delta, origin = terms.load(batch, head, queries)
            qk = pairwise(spec, q.load(*here), k.load(*there))
            tile, scores = program.score(program.scorer(head), head, keys, qk)
            dp = pairwise(spec, d_out.load(*here), v.load(*there))
            weights = program.weights(scores, shift, origin)
            d_scores = scores.through_function(tile.d_scores(weights, dp, minus_delta[:, None]))
            return total + jnp.where(weights == 0, 0.0, d_scores)  # Padding by a table may be NaN.

        seen = sequence.sees_some(top, top + cells.height, left, left + cells.width)
        return lax.cond(seen, with_block, lambda: total)

    total = lax.fori_loop(*cells.members(cell), add, jnp.zeros((cells.height, cells.width), jnp.float32))
    sums.overwrite(*cells.place(cell), tile=total)


def bias_pass(
    spec: Spec, extras: Extras, operands: Operands[jax.Array], terms: RowTerms[jax.Array], interpret: bool
) -> jax.Array:
    q, _, v, _ = operands
    tiles = choose_tiles("dq", q, v, extras, interpret)
    cells = Cells(
        extras.bias,
        q.shape[0],
        q.shape[2],
        q.shape[1],
        v.shape[1],
        tiles.held,
        tiles.step,
        1 if interpret else BIAS_CELLS,
    )
    (sums,) = launch(
        functools.partial(_kernel, spec, cells),
        extras,
        None,
        (operands, terms),
        (cells.partial_sums,),
        name="portable_d_bias",
        grid=(cells.count,),
        tiles=tiles._replace(stages=1),
        interpret=interpret,
    )
    return gradient(sums, extras.bias.data.shape, v.shape[1]).astype(extras.bias.data.dtype)
