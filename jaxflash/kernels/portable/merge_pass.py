"""Merges the partial results of the sequences whose keys were split, one row at a time."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash import softmax
from jaxflash.indices import Index, ceil_divide
from jaxflash.kernels.portable.target import Scattered, launch
from jaxflash.kernels.portable.tickets import Crew, Tickets
from jaxflash.kernels.portable.tiles import MERGE
from jaxflash.spec import Extras
from jaxflash.splitting import Splitting

type _State = tuple[jax.Array, jax.Array, jax.Array]


class Results(NamedTuple):
    """The output `[batch, rows, v_dim]` and its lse, where a row is a query's head. Or a tile of each."""

    out: Any
    lse: Any

    @staticmethod
    def shaped(batch: int, rows: int, v_dim: int, dtype: Any) -> "Results":
        lse = jax.ShapeDtypeStruct((batch, rows), jnp.float32)
        return Results(jax.ShapeDtypeStruct((batch, rows, v_dim), dtype), lse)

    def store(self, batch: Index, rows: Scattered, tiles: "Results") -> None:
        self.out.store(batch, rows, tile=tiles.out)
        self.lse.store(batch, rows, tile=tiles.lse, padding=-jnp.inf)


def _kernel(
    splitting: Splitting, crew: Crew, extras: Extras, tickets: Tickets, partials: Results, results: Results
) -> None:
    splitting = dataclasses.replace(splitting, extras=extras)

    def task(number: Index, row: Index) -> None:
        (batch, sequence), splits = splitting.sequence(number), tickets.splits[number]
        first, stride = tickets.partial[number] + row, sequence.q.count * splitting.heads

        def add(i: Index, state: _State) -> _State:
            out, peak, total = state
            part = i * MERGE.step + lax.iota(jnp.int32, MERGE.step)
            parts = Scattered(first + part * stride, part < splits)
            lses = jnp.where(parts.exists, partials.lse.load(0, parts), -jnp.inf)
            weights, peak, shrink = softmax.NATURAL.advance(lses[None, :], peak)
            out = out * shrink[:, None] + (weights.T * partials.out.load(0, parts)).sum(axis=0)[None, :]
            return out, peak, total * shrink + weights.sum(axis=1)

        out, total = jnp.zeros((1, results.out.width), jnp.float32), jnp.zeros(1, jnp.float32)
        steps = ceil_divide(splits, MERGE.step)
        out, peak, total = lax.fori_loop(jnp.int32(0), steps, add, (out, total - jnp.inf, total))
        norm, lse = softmax.NATURAL.conclude(peak, total)
        place = jnp.full(1, sequence.q.first * splitting.heads + row)
        results.store(batch, Scattered(place, place >= 0, place >= 0), Results(out * norm[:, None], lse))

    crew.serve(tickets.merged, task)


def merge(
    splitting: Splitting, tickets: Tickets, partials: Results, results: Results, interpret: bool
) -> Results:
    """Fills in the rows of `results` that the forward has left to it."""
    crew = Crew.of(splitting, min(results.lse.size, partials.lse.size), interpret)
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
