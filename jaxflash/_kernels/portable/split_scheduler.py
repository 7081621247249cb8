"""Numbers the tiles of a forward whose keys are split, and the rows that it leaves to be merged."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, ceil_divide
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.portable import tuning
from jaxflash._kernels.portable.scheduler import last_at_most


class Tickets(NamedTuple):
    """For each sequence its splits, and its first tile, row to merge and partial row.

    The last three end with a total.
    """

    splits: Any
    tile: Any
    merged: Any
    partial: Any

    @staticmethod
    def tabulate(splitting: Splitting, tile_rows: int) -> "Tickets":
        """In plain JAX, for all sequences at once."""

        def each(x: Index) -> jax.Array:
            return jnp.broadcast_to(x, (splitting.count,))

        def running(x: Index) -> jax.Array:
            return jnp.cumulative_sum(each(x), include_initial=True)

        batch, sequence = splitting.sequence(jnp.arange(splitting.count))
        remaining = lax.cumsum(each(splitting.work(sequence)), reverse=True)
        splits = each(splitting.splits(batch, sequence, remaining, remaining[0]))
        partial = running(splitting.partials(sequence, splits))
        splits = splitting.granted(sequence, splits, partial[:-1])
        tile = running(
            splits * splitting.kv_heads * ceil_divide(sequence.q.count * splitting.group, tile_rows)
        )
        merged = running(jnp.where(splits > 1, sequence.q.count * splitting.heads, 0))
        return Tickets(splits, tile, merged, partial)


@dataclasses.dataclass(frozen=True)
class Crew:
    """So many programs, which take the tickets in turn. How many tickets there are is data."""

    size: int

    @staticmethod
    def of(splitting: Splitting, most_tickets: int, interpret: bool) -> "Crew":
        return Crew(1 if interpret else min(most_tickets, tuning.PROGRAMS * splitting.num_sms))

    def serve(self, firsts: Any, task: Callable[[Index, Index], None]) -> None:
        """Calls `task` with the sequence of each ticket of this program, and the ticket's rank in it."""
        count, own = firsts.shape[0] - 1, pl.program_id(0)

        @pl.loop(jnp.int32(0), ceil_divide(jnp.maximum(firsts[count] - own, 0), self.size))
        def _(turn: Index) -> None:
            ticket = own + turn * self.size
            number = last_at_most(lambda i: firsts[i], ticket, 0, count - 1)
            task(number, ticket - firsts[number])
