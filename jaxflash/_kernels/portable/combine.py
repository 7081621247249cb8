"""Merges the partial results of the sequences whose keys were split, one row at a time."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, ceil_divide
from jaxflash._core.softmax import Base, SoftmaxStats, base_for
from jaxflash._core.spec import Extras
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.portable.memory import Scattered, launch
from jaxflash._kernels.portable.running import store_statistics
from jaxflash._kernels.portable.split_scheduler import Crew, Tickets
from jaxflash._kernels.portable.tuning import MERGE

type _State = tuple[jax.Array, jax.Array, jax.Array]


class Results(NamedTuple):
    """The output `[batch, rows, v_dim]`, where a row is a query's head, and arrays `[batch, rows]`.

    Those are its `statistics`, or for partial results a `SoftmaxStats`: a large lse would lose how many keys tie.
    """

    out: Any
    rows: Any

    @staticmethod
    def shaped(batch: int, rows: int, v_dim: int, dtype: Any, columns: int) -> "Results":
        column = jax.ShapeDtypeStruct((batch, rows), jnp.float32)
        return Results(jax.ShapeDtypeStruct((batch, rows, v_dim), dtype), (column,) * columns)

    def store(self, batch: Index, rows: Scattered, out: jax.Array, base: Base, stats: SoftmaxStats) -> None:
        self.out.store(batch, rows, tile=out)
        store_statistics(self.rows, (batch, rows), base, stats)

    def store_partial(self, rows: Scattered, out: jax.Array, stats: SoftmaxStats) -> None:
        self.out.store(0, rows, tile=out)
        for target, column, padding in zip(self.rows, stats, (-jnp.inf, 0.0), strict=True):
            target.store(0, rows, tile=column, padding=padding)


def _kernel(
    splitting: Splitting, crew: Crew, extras: Extras, tickets: Tickets, partials: Results, results: Results
) -> None:
    splitting, base = dataclasses.replace(splitting, extras=extras), base_for(extras)

    def task(number: Index, row: Index) -> None:
        (batch, sequence), splits = splitting.sequence(number), tickets.splits[number]
        first, stride = tickets.partial[number] + row, sequence.q.count * splitting.heads

        def add(i: Index, state: _State) -> _State:
            out, row_max, row_sum = state
            part = i * MERGE.step + lax.iota(jnp.int32, MERGE.step)
            parts = Scattered(first + part * stride, part < splits)
            maxima, row_sums = (x.load(0, parts)[None, :] for x in partials.rows)
            weights, row_max, rescale = base.advance(
                jnp.where(parts.exists[None, :], maxima, -jnp.inf), row_max
            )
            weights *= row_sums
            out = out * rescale[:, None] + (weights.T * partials.out.load(0, parts)).sum(axis=0)[None, :]
            return out, row_max, row_sum * rescale + weights.sum(axis=1)

        out, row_sum = jnp.zeros((1, results.out.width), jnp.float32), jnp.zeros(1, jnp.float32)
        steps = ceil_divide(splits, MERGE.step)
        out, row_max, row_sum = lax.fori_loop(jnp.int32(0), steps, add, (out, row_sum - jnp.inf, row_sum))
        norm, stats = base.conclude(row_max, row_sum)
        place = jnp.full(1, sequence.q.first * splitting.heads + row)
        results.store(batch, Scattered(place, place >= 0, place >= 0), out * norm[:, None], base, stats)

    crew.serve(tickets.merged, task)


def merge(
    splitting: Splitting, tickets: Tickets, partials: Results, results: Results, interpret: bool
) -> Results:
    """Fills in the rows of `results` that the forward has left to it."""
    crew = Crew.of(splitting, min(results.rows[0].size, partials.rows[0].size), interpret)
    (results,) = launch(
        functools.partial(_kernel, splitting, crew),
        splitting.extras,
        tickets,
        (partials,),
        (results,),
        name="portable_merge",
        grid=(crew.size,),
        tiles=MERGE,
        interpret=interpret,
    )
    return results
