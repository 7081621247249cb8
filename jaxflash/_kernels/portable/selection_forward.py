"""The forward of selection attention: the heads of one token walk over the blocks that it has chosen."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, divide
from jaxflash._core import selection_lists
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.seqlens import Rows, entry, read_sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.portable.dots import pairwise, weighted_sum
from jaxflash._kernels.portable.memory import Block, Tensor, launch
from jaxflash._kernels.portable.running import Running
from jaxflash._kernels.portable.tuning import Tiles, selection_tiles


class Directory(NamedTuple):
    """What a program looks up about its token.

    Attributes:
        counts: `[batch, rows, kv_heads]`, how many blocks it has.
        numbers: `[batch or 1, rows]`, its sequence in a packed call.
    """

    counts: Any
    numbers: Any

    @staticmethod
    def of(extras: Extras) -> "Directory":
        counts = (extras.selected != selection_lists.NONE).sum(axis=-1, dtype=jnp.int32)
        numbers = (
            selection_lists.owners(extras.cu_seqlens_q, counts.shape[1]).number if extras.packed else None
        )
        return Directory(counts, numbers)


def token_grid(q: jax.Array, k: jax.Array, tiles: Tiles) -> tuple[int, int, int]:
    """Tokens, tiles of heads and batch entries. Programs that run together read the same KV head."""
    batch, rows, heads, _ = q.shape
    return rows, k.shape[2] * pl.cdiv(heads // k.shape[2], tiles.held), batch


@dataclasses.dataclass(frozen=True)
class Token:
    """One program's share of the work: the heads of a token that share a KV head, or a tile of them."""

    scorer: Scorer
    batch: Index
    row: Index
    heads: Block
    kv_head: Index
    keys: Rows  # Those of its sequence, up to the last that it may see.
    selected: Any
    blocks: Index
    step: int

    @staticmethod
    def running(
        spec: Spec, tiles: Tiles, extras: Extras, directory: Directory, q: Tensor, k: Tensor
    ) -> "Token":
        """The running program of a `token_grid`."""
        row, tile, batch = (pl.program_id(axis) for axis in range(3))
        group = q.shape[2] // k.shape[2]
        kv_head, part = divide(tile, pl.cdiv(group, tiles.held))
        heads = Block(Rows(kv_head * group, group, 0, group), part * tiles.held, tiles.held)
        number = entry(directory.numbers, batch, row) if extras.packed else 0
        sequence = read_sequence(spec, extras, batch, number, q.shape[1], k.shape[1])
        keys = sequence.kv._replace(stop=sequence.keys_seen(row - sequence.q.first)[1])
        scorer = Scorer.read(spec, extras, batch, sequence, heads.rows.first)
        blocks = directory.counts[batch, row, kv_head]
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


def _kernel(
    spec: Spec,
    tiles: Tiles,
    extras: Extras,
    directory: Directory,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    maxima: Tensor | None = None,
) -> None:
    token = Token.running(spec, tiles, extras, directory, q, k)
    base, q_tile = token.scorer.base, q.load(*token.here)

    def visit(keys: Block, state: Running) -> Running:
        there = token.batch, keys, token.kv_head
        scores = token.score(keys, pairwise(spec, q_tile, k.load(*there)))
        return state.add(scores, lambda p: weighted_sum(spec, p, v.load(*there)))

    acc, row_max, row_sum = token.walk(visit, Running.empty(tiles.held, v.width))
    norm, stats = base.conclude(row_max, row_sum)
    out.store(*token.here, tile=acc * norm[:, None])
    lse.store(*token.here, tile=base.lse(stats))
    if maxima is not None:
        maxima.store(*token.here, tile=row_max * (1 / base.unit))


def forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, *, interpret: bool
) -> tuple[jax.Array, ...]:
    """The output, its lse, and with `Spec.with_max` each row's largest score."""
    tiles = selection_tiles("forward", spec, q, v, interpret)
    out = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), spec.out_dtype)
    rows = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    return launch(
        functools.partial(_kernel, spec, tiles),
        extras,
        Directory.of(extras),
        (q, k, v),
        (out, rows, rows) if spec.with_max else (out, rows),
        name="portable_selection_forward",
        grid=token_grid(q, k, tiles),
        tiles=tiles,
        interpret=interpret,
    )
