"""Selection attention: the selected branch of Native Sparse Attention (Yuan et al. 2025, arXiv:2502.11089).

    forward and dQ, for each token and GQA group (its heads are the tile's rows):
        for each block of keys that the token chose:  as in `forward_kernel.py` and `backward_kernels.py`
    dKV, for each block of keys:
        for the tokens that chose it, with their heads gathered into tiles:  dK += scale dS^T Q;  dV += P^T dO

No kernel adds atomically.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Readable, ceil_divide, divide
from jaxflash._core import selection_lists, softmax
from jaxflash._core.block_lists import first_tile
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.seqlens import Rows, entry, read_sequence
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.portable.memory import Block, Grid, Scattered, Tensor
from jaxflash._kernels.portable.scheduler import WorkTile, grid_over, this_work_tile
from jaxflash._kernels.portable.tile_ops import (
    Accumulator,
    KeyGradients,
    Operands,
    RowTerms,
    dot,
    dot_transposed,
)
from jaxflash._kernels.portable.tuning import Tiles, selection_tiles


class TokenInfo(NamedTuple):
    """What a CTA looks up about its token.

    Attributes:
        counts: `[batch, rows, kv_heads]`, how many blocks it chose.
        numbers: `[batch or 1, rows]`, its sequence in a packed call.
    """

    counts: Readable
    numbers: Readable | None

    @staticmethod
    def of(extras: Extras) -> "TokenInfo":
        counts = (extras.selected != selection_lists.NONE).sum(axis=-1, dtype=jnp.int32)
        owners = selection_lists.owners(extras.cu_seqlens_q, counts.shape[1]) if extras.packed else None
        return TokenInfo(counts, None if owners is None else owners.number)


def token_grid(q: jax.Array, k: jax.Array, tiles: Tiles) -> tuple[int, int, int]:
    """Tokens, tiles of heads and batch entries. CTAs that run together read the same KV head."""
    batch, rows, heads, _ = q.shape
    return rows, k.shape[2] * pl.cdiv(heads // k.shape[2], tiles.held), batch


@dataclasses.dataclass(frozen=True)
class Token:
    """A work tile of the forward or of dQ: one token's GQA group, or as many of its heads as fit a tile."""

    scorer: Scorer
    batch: Index
    row: Index
    heads: Block
    kv_head: Index
    keys: Rows  # Those of its sequence, up to the last that it may see.
    selected: Readable
    blocks: Index
    step: int

    @staticmethod
    def of_this_cta(
        spec: Spec, tiles: Tiles, extras: Extras, info: TokenInfo, q: Tensor, k: Tensor
    ) -> "Token":
        """In a `token_grid`."""
        row, tile, batch = (pl.program_id(axis) for axis in range(3))
        group = q.shape[2] // k.shape[2]
        kv_head, part = divide(tile, pl.cdiv(group, tiles.held))
        heads = Block(Rows(kv_head * group, group, 0, group), part * tiles.held, tiles.held)
        number = entry(info.numbers, batch, row) if info.numbers is not None else 0
        sequence = read_sequence(spec, extras, batch, number, q.shape[1], k.shape[1])
        keys = sequence.kv._replace(stop=sequence.keys_seen(row - sequence.q.first)[1])
        scorer = Scorer.read(spec, extras, batch, sequence, heads.rows.first)
        blocks = info.counts[batch, row, kv_head]
        return Token(scorer, batch, row, heads, kv_head, keys, extras.selected, blocks, tiles.step)

    @property
    def here(self) -> tuple[Index, Index, Block]:
        return self.batch, self.row, self.heads

    def walk[T](self, visit: Callable[[Block, T], T], state: T) -> T:
        """Folds `visit` over the chosen keys. A block takes one step or several."""
        size = self.scorer.spec.block_size
        assert size is not None

        def step(i: Index, state: T) -> T:
            choice, part = divide(i, size // self.step)
            block = self.selected[self.batch, self.row, self.kv_head, choice]
            return visit(Block(self.keys, block * size + part * self.step, self.step), state)

        return lax.fori_loop(jnp.int32(0), self.blocks * (size // self.step), step, state)

    def score(self, keys: Block, qk: jax.Array) -> Scores:
        return self.scorer.scores(qk, None, lambda x: jnp.where(keys.exists[None, :], x, -jnp.inf))


def _forward_kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    info: TokenInfo,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    maxima: Tensor | None = None,
) -> None:
    token = Token.of_this_cta(spec, tiles, extras, info, q, k)
    base, q_tile = token.scorer.base, q.load(*token.here)

    def visit(keys: Block, state: Accumulator) -> Accumulator:
        there = token.batch, keys, token.kv_head
        scores = token.score(keys, dot_transposed(spec, q_tile, k.load(*there)))
        return state.add(scores, lambda p: dot(spec, p, v.load(*there)))

    acc, row_max, row_sum = token.walk(visit, Accumulator.empty(tiles.held, v.width))
    norm, stats = base.conclude(row_max, row_sum)
    out.store(*token.here, tile=acc * norm[:, None])
    lse.store(*token.here, tile=base.lse(stats))
    if maxima is not None:
        maxima.store(*token.here, tile=row_max * (1 / base.unit))


def forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, interpret: bool
) -> tuple[jax.Array, ...]:
    """The output, its lse, and with `Spec.with_max` each row's largest score."""
    tiles = selection_tiles("forward", spec, q, v, interpret)
    out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), spec.out_dtype)
    rows = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    grid = Grid("portable_selection_forward", token_grid(q, k, tiles), tiles, interpret)
    kernel = functools.partial(_forward_kernel, spec, tiles)
    outputs = (out, rows, rows) if spec.with_max else (out, rows)
    return grid.launch(kernel, extras, TokenInfo.of(extras), (q, k, v), outputs)


def _dq_kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    info: TokenInfo,
    operands: Operands[Tensor],
    saved: Saved,
    terms: RowTerms[Tensor],
    dq: Tensor,
) -> None:
    q, k, v, d_out = operands
    token = Token.of_this_cta(spec, tiles, extras, info, q, k)
    scorer, here = token.scorer, token.here
    q_tile, d_out_tile = q.load(*here), d_out.load(*here)

    minus_delta = -(d_out_tile.astype(jnp.float32) * saved.out.load(*here).astype(jnp.float32)).sum(axis=1)
    if saved.d_lse is not None:
        minus_delta += saved.d_lse.load(*here)
    shift, _ = softmax.backward_shift(saved.lse.load(*here), minus_delta)
    terms.shift.store(*here, tile=shift)
    terms.minus_delta.store(*here, tile=minus_delta)

    def visit(keys: Block, acc: jax.Array) -> jax.Array:
        k_tile, v_tile = (x.load(token.batch, keys, token.kv_head) for x in (k, v))
        p = token.score(keys, dot_transposed(spec, q_tile, k_tile)).weights(shift[:, None])
        ds = scorer.d_scores(p, dot_transposed(spec, d_out_tile, v_tile), minus_delta[:, None])
        return acc + dot(spec, ds, k_tile)

    dq_tile = token.walk(visit, jnp.zeros(q_tile.shape, jnp.float32))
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
    batch, keys, kv_head = here = work.batch, work.held, work.head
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
        return acc[0] + dot(spec, ds, q_tile), acc[1] + dot(spec, p, d_out_tile)

    zeros = jnp.zeros(k_tile.shape, jnp.float32), jnp.zeros(v_tile.shape, jnp.float32)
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
    terms, dq = grid.launch(kernel, extras, TokenInfo.of(extras), (operands, saved), outputs)

    starts, choosers = selection_lists.choosers(spec, extras, k.shape[1])
    flat_q, flat_d_out, terms = jax.tree.map(lambda x: lax.collapse(x, 1, 3), (q, d_out, terms))
    tiles = selection_tiles("dkv", spec, q, v, interpret)
    grid = Grid("portable_selection_dkv", grid_over(k, extras, tiles), tiles, interpret)
    kernel = functools.partial(_dkv_kernel, spec, tiles, q.shape[1])
    inputs = choosers, Operands(flat_q, k, v, flat_d_out), terms
    outputs = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (k, v))
    return Gradients(dq, *grid.launch(kernel, extras._replace(selected=None), starts, inputs, outputs))
