"""The combine step of split-KV (Flash-Decoding, Dao et al. 2023).

for each row (a head of a query) whose keys were split, on a persistent grid:
    w_s = row_sum_s * exp(row_max_s - max_s row_max_s);  O = sum_s w_s O_s / sum_s w_s
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxflash._base.indices import Index, ceil_divide
from jaxflash._core.softmax import Base, SoftmaxStats, base_for
from jaxflash._core.spec import Extras
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.portable.memory import Grid, Scattered, Tensor
from jaxflash._kernels.portable.scheduler import SplitSchedule, for_each_work_tile, persistent_grid
from jaxflash._kernels.portable.tile_ops import Accumulator, store_statistics
from jaxflash._kernels.portable.tuning import COMBINE


class Results[T](NamedTuple):
    """`out` is `[batch, rows, v_dim]`, where a row is a head of a query. Each of `rows` is `[batch, rows]`.

    Final results have their `statistics` there. Partial ones have `row_max` and `row_sum`, since a large lse
    would round away how many keys tie.
    """

    out: T
    rows: tuple[T, ...]

    @staticmethod
    def shaped(
        batch: int, rows: int, v_dim: int, dtype: DTypeLike, columns: int
    ) -> "Results[jax.ShapeDtypeStruct]":
        column = jax.ShapeDtypeStruct((batch, rows), jnp.float32)
        return Results(jax.ShapeDtypeStruct((batch, rows, v_dim), dtype), (column,) * columns)

    def store(
        self: "Results[Any]", batch: Index, rows: Scattered, out: jax.Array, base: Base, stats: SoftmaxStats
    ) -> None:
        self.out.store(batch, rows, tile=out)
        store_statistics(self.rows, (batch, rows), base, stats)

    def store_partial(self: "Results[Any]", rows: Scattered, out: jax.Array, stats: SoftmaxStats) -> None:
        self.out.store(0, rows, tile=out)
        for target, column, padding in zip(self.rows, stats[:2], (-jnp.inf, 0.0), strict=True):
            target.store(0, rows, tile=column, padding=padding)


def _kernel(
    splitting: Splitting,
    ctas: int,
    extras: Extras,
    schedule: SplitSchedule,
    partials: Results[Tensor],
    results: Results[Tensor],
) -> None:
    splitting, base = dataclasses.replace(splitting, extras=extras), base_for(extras)

    def task(number: Index, row: Index) -> None:
        (batch, sequence), splits = splitting.sequence(number), schedule.splits[number]
        first, stride = schedule.first_partial[number] + row, sequence.q.count * splitting.heads

        def add(i: Index, state: Accumulator) -> Accumulator:
            out, row_max, row_sum = state
            split = i * COMBINE.step + lax.iota(jnp.int32, COMBINE.step)
            rows = Scattered(first + split * stride, split < splits)
            maxima, row_sums = (x.load(0, rows)[None, :] for x in partials.rows)
            weights, row_max, rescale = base.advance(
                jnp.where(rows.exists[None, :], maxima, -jnp.inf), row_max
            )
            weights *= row_sums
            out = out * rescale[:, None] + (weights.T * partials.out.load(0, rows)).sum(axis=0)[None, :]
            return Accumulator(out, row_max, row_sum * rescale + weights.sum(axis=1))

        out, row_sum = jnp.zeros((1, results.out.width), jnp.float32), jnp.zeros(1, jnp.float32)
        steps = ceil_divide(splits, COMBINE.step)
        empty = Accumulator(out, row_sum - jnp.inf, row_sum)
        out, row_max, row_sum = lax.fori_loop(jnp.int32(0), steps, add, empty)
        norm, stats = base.conclude(row_max, row_sum)
        place = jnp.full(1, sequence.q.first * splitting.heads + row)
        results.store(batch, Scattered(place, place >= 0, place >= 0), out * norm[:, None], base, stats)

    for_each_work_tile(schedule.first_combined, ctas, task)


def combine(
    splitting: Splitting,
    schedule: SplitSchedule,
    partials: Results[jax.Array],
    results: Results[jax.Array],
    interpret: bool,
) -> Results[jax.Array]:
    """Fills in the rows of `results` whose sequences have more than one split."""
    ctas = persistent_grid(splitting, min(results.rows[0].size, partials.rows[0].size), interpret)
    grid = Grid("portable_merge", (ctas,), COMBINE, interpret)
    kernel = functools.partial(_kernel, splitting, ctas)
    return grid.launch(kernel, splitting.extras, schedule, (partials,), (results,))[0]
