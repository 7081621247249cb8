"""Combines the splits of a split-KV forward, as in Flash-Decoding (Dao et al. 2023).

for each patch of 64 rows and some columns, of a sequence that has several splits:
    m = max_s m_s;   w_s = l_s exp(m_s - m);   O = sum_s w_s O_s / sum_s w_s
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import least
from jaxflash._base.indices import Index, ceil_divide, divide
from jaxflash._core import softmax
from jaxflash._kernels.mosaic import ptx, tuning
from jaxflash._kernels.mosaic.launch import Launch
from jaxflash._kernels.mosaic.split_kv.scheduler import Entry, SplitScheduler

# The output `[rows, v_dim]`, then the lse and its error, each `[rows]`. Splits have `SoftmaxStats` instead.
type Results = tuple[Any, ...]


class _Splits(NamedTuple):
    """So many `rows` of the results from the `first` on. Their splits follow each other from `partial` on."""

    first: Index
    rows: Index
    partial: Index
    splits: Index


def combine(scheduler: SplitScheduler, table: jax.Array, partials: Results, results: Results) -> Results:
    """Fills in the rows of `results` that the forward has left to it."""
    most = pl.cdiv(results[1].size, 64) + scheduler.splitting.count
    grid = least(
        most * (scheduler.v_dim // scheduler.patch_shapes[-1].width), tuning.COMBINE_CTAS * scheduler.grid
    )
    operands = scheduler, table, partials, grid
    return Launch("jaxflash_combine", _combine, operands, updates=results, grid=grid, overlaps=True).run()[0]


def _combine(operands: Any, results: Results, _: Any) -> None:
    scheduler, table, partials, grid = operands

    patches = Entry.read(table, scheduler.splitting.count).patch

    def find(patch: Index) -> tuple[Index, Index, Entry]:
        return patch, *Entry.find(table, "patch", patch)

    def one(carry: tuple[Index, Index, Entry]) -> tuple[Index, Index, Entry]:
        patch, number, entry = carry
        batch, sequence = scheduler.splitting.sequence(number)
        first, rows = batch * scheduler.q_rows + sequence.q.first, sequence.q.count
        where = _Splits(first * scheduler.heads, rows * scheduler.heads, entry.partial, entry.splits)

        def by_first_fit(shape: tuning.PatchShape, *others: tuning.PatchShape) -> None:
            base = softmax.base_for(scheduler.extras)
            run = functools.partial(
                _combine_patch, base, shape, where, patch - entry.patch, partials, results
            )
            lax.cond(entry.splits <= shape.splits, run, lambda: by_first_fit(*others)) if others else run()

        by_first_fit(*scheduler.patch_shapes)
        return lax.cond(patch + grid < patches, lambda: find(patch + grid), lambda: (patches, number, entry))

    lax.while_loop(lambda carry: carry[0] < patches, one, find(jnp.int32(lax.axis_index("cta"))))


def combine_evenly(splits: int, partials: Results, results: Results) -> Results:
    """For a call in which every row has so many `splits`, which lie as `[splits, rows]`, in base 2."""
    rows, v_dim = results[0].shape
    shapes = tuning.patch_shapes(v_dim, splits)
    shape = shapes[len(shapes) // 2]  # One kernel serves any number of splits.
    operands = shape, _Splits(0, rows, 0, splits), partials
    grid = pl.cdiv(rows, 64) * (v_dim // shape.width)
    return Launch("jaxflash_combine", _combine_evenly, operands, updates=results, grid=grid).run()[0]


def _combine_evenly(operands: Any, results: Results, _: Any) -> None:
    shape, where, partials = operands
    _combine_patch(softmax.TWO, shape, where, jnp.int32(lax.axis_index("cta")), partials, results)


def _combine_patch(
    base: softmax.Base,
    shape: tuning.PatchShape,
    entry: _Splits,
    patch: Index,
    partials: Results,
    results: Results,
) -> None:
    width, together = shape
    run, place = divide(patch, results[0].shape[1] // width)
    rows, top, columns = entry.rows, 64 * run, pl.ds(place * width, width)
    count = jnp.where((entry.splits > 1) & (top >= 0), rows - top, 0)

    def load(split: Index) -> tuple[jax.Array, ...]:
        where = entry.partial + split * rows + top, jnp.where(split < entry.splits, count, 0)
        row_max, row_sum = (ptx.load_column(x, *where) for x in partials[1])
        out = ptx.load_rows(partials[0].at[:, columns], *where)
        return out, row_max, row_sum

    def add(i: Index, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        out, old_max, row_sum = state
        splits = [i * together + j for j in range(together)]
        parts, maxima, row_sums = zip(*map(load, splits), strict=True)
        maxima = tuple(
            jnp.where(split < entry.splits, x, -jnp.inf) for split, x in zip(splits, maxima, strict=True)
        )
        row_max = functools.reduce(jnp.maximum, maxima, old_max)
        rescale, *weights = (base.exp(x - softmax.finite(row_max)) for x in (old_max, *maxima))
        weights = list(map(jnp.multiply, weights, row_sums))
        out = sum(
            (x * softmax.across(w, x) for x, w in zip(parts, weights, strict=True)),
            out * softmax.across(rescale, out),
        )
        return out, row_max, sum(weights, row_sum * rescale)

    empty = ptx.zeros(64, width), ptx.zeros(64) - jnp.inf, ptx.zeros(64)
    out, row_max, row_sum = lax.fori_loop(0, ceil_divide(entry.splits, together), add, empty)
    factor, stats = base.conclude(row_max, row_sum)
    first = entry.first + top
    ptx.store_rows(
        results[0].at[:, columns], first, count, (out * softmax.across(factor, out)).astype(results[0].dtype)
    )
    for target, column in zip(results[1:], base.statistics(stats, len(results) > 2), strict=True):
        ptx.store_column(target, first, jnp.where(place == 0, count, 0), column)
