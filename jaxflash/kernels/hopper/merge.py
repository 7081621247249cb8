"""Merges the partial results of the sequences whose keys were split."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash import softmax
from jaxflash.indices import Index, ceil_divide, divide
from jaxflash.kernels.hopper import ptx, tuning
from jaxflash.kernels.hopper.launching import Launch
from jaxflash.kernels.hopper.split_schedule import Entry, SplitSchedule
from jaxflash.sizes import capped, least

# The output `[rows, v_dim]`, then its `statistics`, each `[rows]`. Partial ones have a `RowSum` for those.
type Results = tuple[Any, ...]


def merge(schedule: SplitSchedule, table: jax.Array, partials: Results, results: Results) -> Results:
    """Fills in the rows of `results` that the forward has left to it."""
    most = pl.cdiv(results[1].size, 64) + schedule.splitting.count
    grid = least(most * (schedule.v_dim // schedule.patch_width), tuning.MERGE_BLOCKS * schedule.grid)
    operands = schedule, table, partials, grid
    return Launch("jaxflash_merge", _merge, operands, updates=results, grid=grid).run()[0]


def _merge(operands: Any, results: Results, _: Any) -> None:
    schedule, table, partials, grid = operands

    def more(carry: tuple[Index, Index, Entry]) -> jax.Array:
        return carry[1] < schedule.splitting.count

    def one(carry: tuple[Index, Index, Entry]) -> tuple[Index, Index, Entry]:
        patch, number, entry = carry
        _merge_patch(schedule, number, entry, patch - entry.patch, partials, results)
        return patch + grid, *Entry.find(table, "patch", patch + grid)

    first = jnp.int32(lax.axis_index("block"))
    lax.while_loop(more, one, (first, *Entry.find(table, "patch", first)))


def _merge_patch(
    schedule: SplitSchedule, number: Index, entry: Entry, patch: Index, partials: Results, results: Results
) -> None:
    splitting, width, base = schedule.splitting, schedule.patch_width, softmax.base_for(schedule.extras)
    batch, sequence = splitting.sequence(number)
    run, place = divide(patch, schedule.v_dim // width)
    rows, top, columns = sequence.q.count * splitting.heads, 64 * run, pl.ds(place * width, width)
    count = jnp.where((entry.splits > 1) & (top >= 0), rows - top, 0)
    together = capped(splitting.most_splits, tuning.MERGE_SPLITS)

    def load(split: Index) -> tuple[jax.Array, ...]:
        where = entry.partial + split * rows + top, jnp.where(split < entry.splits, count, 0)
        peak, total = (ptx.load_column(x, *where) for x in partials[1])
        out = ptx.load_rows(partials[0].at[:, columns], *where)
        return out, peak, total

    def add(i: Index, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, old_peak, total = state
        splits = [i * together + j for j in range(together)]
        parts, peaks, totals = zip(*map(load, splits), strict=True)
        peaks = tuple(
            jnp.where(split < entry.splits, x, -jnp.inf) for split, x in zip(splits, peaks, strict=True)
        )
        peak = functools.reduce(jnp.maximum, peaks, old_peak)
        shrink, *weights = (base.exp(x - softmax.finite(peak)) for x in (old_peak, *peaks))
        weights = list(map(jnp.multiply, weights, totals))
        out = sum(
            (x * softmax.across(w, x) for x, w in zip(parts, weights, strict=True)),
            out * softmax.across(shrink, out),
        )
        return out, peak, sum(weights, total * shrink)

    empty = ptx.zeros(64, width), ptx.zeros(64) - jnp.inf, ptx.zeros(64)
    out, peak, total = lax.fori_loop(0, ceil_divide(entry.splits, together), add, empty)
    factor, row_sum = base.conclude(peak, total)
    first = (batch * schedule.q_rows + sequence.q.first) * splitting.heads + top
    ptx.store_rows(
        results[0].at[:, columns], first, count, (out * softmax.across(factor, out)).astype(results[0].dtype)
    )
    for target, column in zip(results[1:], base.statistics(row_sum, len(results) > 2), strict=True):
        ptx.store_column(target, first, jnp.where(place == 0, count, 0), column)
