"""The gradient of a bias, from dS as in FlashAttention-2's backward (Dao 2023, arXiv:2307.08691).

for each cell (a block of the bias, see `_core/dbias_cells.py`), in a CTA of its own:
    for each block of scores to which it is broadcast:  d_bias += P * (dO V^T - delta)
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index
from jaxflash._core.dbias_cells import Cells, gradient
from jaxflash._core.seqlens import read_sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.portable.memory import Block, Grid, Tensor
from jaxflash._kernels.portable.scheduler import WorkTile
from jaxflash._kernels.portable.tile_ops import Operands, RowTerms, dot_transposed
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


def bias_gradient(
    spec: Spec, extras: Extras, operands: Operands[jax.Array], terms: RowTerms[jax.Array], interpret: bool
) -> jax.Array:
    q, _, v, _ = operands
    tiles = choose_tiles("dq", q, v, extras, interpret)
    (batch, q_rows, heads, _), enough = q.shape, 1 if interpret else BIAS_CELLS
    cells = Cells(extras.bias, batch, heads, q_rows, v.shape[1], tiles.held, tiles.step, enough)
    grid = Grid("portable_d_bias", (cells.count,), tiles._replace(stages=1), interpret)
    kernel = functools.partial(_kernel, spec, cells)
    (sums,) = grid.launch(kernel, extras, None, (operands, terms), (cells.partial_sums,))
    return gradient(sums, extras.bias.data.shape, v.shape[1]).astype(extras.bias.data.dtype)
