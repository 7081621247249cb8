"""The work tile of selection attention's forward and dQ: one token, and the keys that it has chosen.

A step gathers its keys one by one, so it may span several blocks. With blocks of 2 and steps of 4:

    list   3     -1    | 0     NONE
    keys   6 7   . .   | 0 1   . .         a dot is neither read nor seen
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Readable, ceil_divide, divide
from jaxflash._core import selection_lists
from jaxflash._core.scores import Scorer, Scores, read_sink
from jaxflash._core.seqlens import FAR, Rows, Sequence, entry, read_sequence
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.portable.cache import look_up
from jaxflash._kernels.portable.memory import Block, Scattered, Tensor
from jaxflash._kernels.portable.tuning import Tiles


class TokenInfo(NamedTuple):
    """What a CTA looks up about its token.

    Attributes:
        counts: `[batch, rows, kv_heads]`, how far its list reaches. No later entry names a block.
        numbers: `[batch or 1, rows]`, its sequence in a packed call, or -1 if it has none.
    """

    counts: Readable
    numbers: Readable | None

    @staticmethod
    def of(extras: Extras) -> "TokenInfo":
        blocks = extras.selected
        ends = lax.broadcasted_iota(jnp.int32, blocks.shape, 3) + 1
        counts = jnp.where((blocks >= 0) & (blocks < selection_lists.NONE), ends, 0).max(axis=-1)
        if not extras.packed:
            return TokenInfo(counts, None)
        rows = counts.shape[1]
        owners = selection_lists.owners(selection_lists.tidy(extras.cu_seqlens_q, rows), rows)
        return TokenInfo(counts, jnp.where(owners.length > 0, owners.number, -1))


def token_grid(q: jax.Array, k: jax.Array, tiles: Tiles) -> tuple[int, int, int]:
    """Tokens, tiles of heads and batch entries. CTAs that run together read the same KV head."""
    batch, rows, heads, _ = q.shape
    return rows, k.shape[2] * pl.cdiv(heads // k.shape[2], tiles.held), batch


@dataclasses.dataclass(frozen=True)
class Token:
    """One token's GQA group, or as many of its heads as fit a tile. `choices` is its `TokenInfo.counts`."""

    scorer: Scorer
    extras: Extras
    batch: Index
    row: Index
    heads: Block
    kv_head: Index
    sequence: Sequence
    selected: Tensor
    choices: Index
    step: int

    @staticmethod
    def of_this_cta(
        spec: Spec, tiles: Tiles, extras: Extras, info: TokenInfo, selected: Tensor, q: Tensor, k: Tensor
    ) -> "Token":
        """In a `token_grid`."""
        row, tile, batch = (pl.program_id(axis) for axis in range(3))
        group = q.shape[2] // selected.shape[2]
        kv_head, part = divide(tile, pl.cdiv(group, tiles.held))
        heads = Block(Rows(kv_head * group, group, 0, group), part * tiles.held, tiles.held)
        number = entry(info.numbers, batch, row) if info.numbers is not None else 0
        kv_rows = k.shape[1] if spec.paging is None else extras.page_table.shape[-1] * spec.paging.page_size
        sequence = read_sequence(spec, extras, batch, number, q.shape[1], min(kv_rows, FAR))
        scorer = Scorer.read(spec, extras, batch, sequence, _numbers(heads), kv_head)
        choices = jnp.where(number < 0, 0, info.counts[batch, row, kv_head])
        return Token(scorer, extras, batch, row, heads, kv_head, sequence, selected, choices, tiles.step)

    @property
    def here(self) -> tuple[Index, Index, Block]:
        return self.batch, self.row, self.heads

    @property
    def sinks(self) -> jax.Array | None:
        """Those of its heads. A token of no sequence has none."""
        sinks = read_sink(self.extras, self.batch, _numbers(self.heads))
        return None if sinks is None else jnp.where(self.sequence.q.stop > 0, sinks, -jnp.inf)

    def walk[T](self, visit: Callable[[Scattered, Scattered, T], T], state: T) -> T:
        """Folds `visit` over the rows of the chosen keys that the token sees, and of their values."""
        sequence, size, paging = self.sequence, self.scorer.spec.block_size, self.scorer.spec.paging
        assert size is not None
        begin, end = sequence.keys_seen(self.row - sequence.q.first)

        def step(i: Index, state: T) -> T:
            choice, within = divide(i * self.step + lax.iota(jnp.int32, self.step), size)
            listed = Scattered(choice, choice < self.choices)
            block = self.selected.load(self.batch, self.row, self.kv_head, listed)
            keys = jnp.clip(block, 0, FAR // size) * size + within  # No index can wrap.
            seen = listed.exists & (block >= 0) & (keys >= begin) & (keys < end)
            keys = jnp.where(seen, keys, 0)
            if paging is not None:
                return visit(*look_up(paging, self.extras, self.batch, sequence.number, keys, seen), state)
            rows = Scattered(sequence.kv.first + keys, seen)
            return visit(rows, rows, state)

        return lax.fori_loop(jnp.int32(0), ceil_divide(self.choices * size, self.step), step, state)

    def score(self, keys: Scattered, qk: jax.Array) -> Scores:
        # Only the tile's shape is taken from these: no option here uses positions.
        scorer = self.scorer.at(self.heads.positions, keys.places)
        return scorer.scores(qk, None, lambda x: jnp.where(keys.exists[None, :], x, -jnp.inf))


def _numbers(heads: Block) -> jax.Array:
    """The head of each row of the tile. Rows behind the group repeat its last."""
    return heads.rows.first + jnp.minimum(heads.positions, heads.rows.count - 1)
