"""From a consumer's `Q K^T` to its scores: where they lie, and what hides some of them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Flag, Index, divide
from jaxflash._core.options import traits
from jaxflash._core.scores import Scorer, Scores, allowed, read_sink
from jaxflash._kernels.mosaic import ptx
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile
from jaxflash._score_ir.on_tiles import Tools

TOOLS = Tools(ptx.read_at, ptx.run_node, lay_out=ptx.laid_out)


class Patch[Stage](NamedTuple):
    """The scores that a consumer has in one step: its 64 rows of a tile against a block of the other side.

    Attributes:
        skip: how far into the tile its rows begin.
        block: the block's first row.
        stage, consumer: the stage that holds the patch's bias or mask, and whose part of it that is.
    """

    tile: WorkTile
    head: Index
    skip: Index
    block: Index
    stage: Stage
    consumer: Index


@dataclasses.dataclass(frozen=True)
class Scoring(abc.ABC):
    """A kernel set says how the bias, the mask and the segment ids reach a consumer."""

    scheduler: TileScheduler

    @abc.abstractmethod
    def read_operand(self, name: str, patch: Patch) -> jax.Array:
        """The patch's part of the bias, the mask or one side's segment ids, as a tile."""

    @property
    def transposed(self) -> bool:
        return self.scheduler.side == "kv"

    def scorer(self, tile: WorkTile, head: Index) -> Scorer:
        spec, extras = self.scheduler.spec, self.scheduler.extras
        return Scorer.read(spec, extras, tile.batch, tile.sequence, head, self.kv_head(tile), tools=TOOLS)

    def kv_head(self, tile: WorkTile) -> Index:
        """The KV head of a tile of queries."""
        return divide(tile.head_group, self.scheduler.groups_per_kv)[0]

    def sink(self, tile: WorkTile, head: Index) -> jax.Array | None:
        return read_sink(self.scheduler.extras, tile.batch, head)

    def held(self, patch: Patch) -> jax.Array:
        """The query, or the key, of each of the patch's rows."""
        return patch.tile.top + patch.skip + ptx.row_index()

    def place(self, scorer: Scorer, patch: Patch) -> Scorer:
        """The scorer at the patch's queries and keys."""
        held, streamed = self.held(patch), patch.block + ptx.column_index(self.scheduler.block_rows)
        return scorer.at(streamed, held, True) if self.transposed else scorer.at(held, streamed)

    def score(
        self, scorer: Scorer, qk: jax.Array, patch: Callable[[], Patch], masked: Flag, late: bool = False
    ) -> tuple[Scorer, Scores]:
        """The patch's scorer, and its scores. `patch` is called where it is needed, to spare registers.

        If `late`, keys are hidden only in `Scores.weights`, after its multiply-add.
        """

        def hide(scores: jax.Array) -> jax.Array:
            scores = self.hide_always(scores, patch())
            if isinstance(masked, bool):
                return self.hide(scores, patch()) if masked else scores
            return lax.cond(masked, lambda x: self.hide(x, patch()), lambda x: x, scores)

        scorer = self.place(scorer, patch())
        bias = None if self.scheduler.extras.bias is None else self.read_operand("bias", patch())
        if late:
            return scorer, scorer.scores(qk, bias, lambda x: x)._replace(hide=hide)
        return scorer, scorer.scores(qk, bias, hide)

    def hide_always(self, scores: jax.Array, patch: Patch) -> jax.Array:
        """Hides what must be hidden in an unmasked block too."""
        return scores

    def hide(self, scores: jax.Array, patch: Patch) -> jax.Array:
        """Puts -inf where a query does not see a key."""
        tile, row = patch.tile, patch.skip + ptx.row_index()
        spec, bounded = self.scheduler.spec, tile.sequence.low is not None
        if self.transposed:
            begin, end = (x - patch.block for x in tile.sequence.queries_seeing(self.held(patch)))
            begin = jnp.where(row < tile.existing, begin, scores.shape[1])
            may_be_nan = traits(spec, self.scheduler.extras).may_make_nan  # Else padding needs no mask.
            scores = ptx.hide_outside(scores, begin, end if bounded or may_be_nan else None)
        else:
            begin, end = (x - patch.block for x in tile.sequence.keys_seen(self.held(patch)))
            scores = ptx.hide_outside(scores, begin if bounded or self.scheduler.meets_padding else None, end)
        if spec.mask_function is not None:
            scorer = self.place(self.scorer(tile, patch.head), patch)
            scores = jnp.where(scorer.shown(self.scheduler.constant_in(patch.block)), scores, -jnp.inf)
        if not self.scheduler.extras.hides_by_tables:
            return scores
        seen = allowed(self.scheduler.extras, lambda name: self.read_operand(name, patch))
        return jnp.where(seen, scores, -jnp.inf)
