"""The forward, after FlashAttention-2 (Dao 2023, arXiv:2307.08691), for every kind of call.

    for j in the tile's blocks of keys, masked ones first:
        S = Q K_j^T;  m = max(m, rowmax(S));  P = exp2(S - m);  rescale O if m has moved;  O += P V_j

m is always the true maximum, so that a key which dominates its row weighs exactly 1 when P is rounded.

The three kernels differ in their tiles alone: see `groups.py`.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Flag, Index
from jaxflash._core import softmax
from jaxflash._core.scores import Scores
from jaxflash._core.spec import Extras, Spec
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.ampere import ptx, tuning
from jaxflash._kernels.ampere.groups import SplitTiles, TokenTiles
from jaxflash._kernels.ampere.kernel import Buffers, Heads
from jaxflash._kernels.ampere.q_stationary import QueryKernel
from jaxflash._kernels.mosaic.forward_results import ForwardResults, result_types
from jaxflash._kernels.mosaic.launch import usable_sms
from jaxflash._kernels.mosaic.lazy_softmax import Weights
from jaxflash._kernels.mosaic.split_kv.combine import combine, combine_evenly
from jaxflash._kernels.mosaic.split_kv.packed_gqa import GroupResults, partial_types
from jaxflash._kernels.mosaic.split_kv.scheduler import SplitScheduler
from jaxflash._kernels.mosaic.split_kv.tokens import TokenScheduler
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


class _Sums(NamedTuple):
    """A consumer's unnormalised O, and its rows' statistics. Each thread has its own part of `row_sum`."""

    out: jax.Array
    row_max: jax.Array
    row_sum: jax.Array

    def raised_for(self, scores: Scores) -> "_Sums":
        """The same sums, under a maximum that covers the scores."""
        row_max = jnp.maximum(self.row_max, scores.values.max(axis=1) * scores.factor)
        rescale = jnp.where(row_max == self.row_max, 1.0, scores.base.exp(self.row_max - row_max))
        out = ptx.rescaled(self.out, rescale, ptx.any_but_one(rescale))
        return _Sums(out, row_max, self.row_sum * rescale)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Forward(ForwardResults, QueryKernel):
    name = "jaxflash_mma_forward"

    @classmethod
    def buffers(cls, sizes: Any, heads: Heads) -> Buffers:
        """Latent keys get the values' stages too."""
        buffers = {
            "queries": heads.buffer(sizes.consumers, sizes.height, heads.dim),
            "keys": heads.buffer(sizes.stages * (1 + heads.latent), sizes.block, heads.dim),
        }
        return buffers | (
            {} if heads.latent else {"values": heads.buffer(sizes.stages, sizes.block, heads.v_dim)}
        )

    @classmethod
    def registers(cls, sizes: Any, heads: Heads) -> tuple[float, float]:
        return (
            sizes.rows * heads.v_dim / 128 / sizes.warpgroups,
            sizes.consumers * sizes.block / 2 / sizes.warpgroups,
        )

    def work(self, tile: WorkTile) -> None:
        v_dim = self.out_gmem.shape[-1]
        self.copy_queries(tile, (self.queries, self.q_gmem))
        scorers, streams, (left, width) = self.scorers(tile), self.streams(tile), self.own_columns(v_dim)
        own = self.own_consumers

        def step(
            masked: Flag, visit: Index, take: Callable[[int], ptx.Padded], sums: list[_Sums]
        ) -> list[_Sums]:
            keys = take(0)
            qk = self.matmul([ptx.stage_of(self.queries, i) for i in own], keys.T)
            scored = [self.score(tile, scorers[n], i, visit, qk[n], masked) for n, i in enumerate(own)]
            values = (take(1) if len(streams) > 1 else keys).columns(left, width)
            # Rescaling branches. With all of it first, the exponentials can interleave with `P V`.
            sums = [x.raised_for(scores) for x, (_, scores) in zip(sums, scored, strict=True)]
            p = [
                Weights.exactly_under(scores, x.row_max).dropped(here)
                for x, (here, scores) in zip(sums, scored, strict=True)
            ]
            outs = self.matmul([x.values for x in p], values, [x.out for x in sums])
            return [
                _Sums(out, x.row_max, x.row_sum + ptx.thread_sums(y.sums))
                for out, x, y in zip(outs, sums, p, strict=True)
            ]

        empty = [_Sums(ptx.zeros(64, width), ptx.zeros(64) - jnp.inf, ptx.zeros(64))] * len(own)
        sums = self.walk(tile, streams, step, empty, masked_apart=True)
        for consumer, (out, row_max, row_sum) in zip(own, sums, strict=True):
            row_sum = softmax.across(row_sum / 2, ptx.zeros(64, 8))
            self.normalise_and_store(tile, consumer, out, row_max, row_sum, left)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SplitForward(SplitTiles, GroupResults, _Forward):
    name = "jaxflash_mma_split_forward"


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TokenForward(TokenTiles, GroupResults, _Forward):
    name = "jaxflash_mma_token_forward"


def dense_forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras
) -> tuple[jax.Array, ...]:
    heads = Heads.of(spec, q, v)
    sizes = _Forward.choose(tuning.FORWARD, spec, extras, heads)
    scheduler = _Forward.scheduler_for(spec, q, k, extras, sizes.rows, sizes.block)
    reads, writes = (
        {"q_gmem": q, "k_gmem": k, "v_gmem": v},
        result_types(spec, extras, q.shape[:3], heads.v_dim),
    )
    return _Forward.launch(scheduler.planned(sizes.ctas * usable_sms(spec)), sizes, heads, reads, writes)


def split_forward(splitting: Splitting, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, ...]:
    """A sequence of a `batch_invariant` call must get the same bits whatever queries the others have."""
    spec, heads = splitting.spec, Heads.of(splitting.spec, q, v)
    tables = (
        []
        if spec.batch_invariant
        else [x for most, x in tuning.DECODE.items() if splitting.most_rows <= most]
    )
    sizes = _SplitForward.choose([*tables, tuning.FORWARD][0], spec, splitting.extras, heads)
    splitting = dataclasses.replace(splitting, num_sms=sizes.ctas * splitting.num_sms).with_room()
    scheduler = SplitScheduler.of(splitting, sizes.rows, sizes.block, heads.v_dim)
    table, counter = scheduler.tabulate(after=(q, k))
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "table_gmem": table}
    results, partials = _launch(
        _SplitForward, scheduler, sizes, heads, reads, {"counter": counter}, scheduler.grid
    )
    if splitting.most_splits > 1:
        results = combine(scheduler, table, partials, results)
    return tuple(x.reshape(*q.shape[:3], *x.shape[1:]) for x in results)


def token_forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras
) -> tuple[jax.Array, ...]:
    heads = Heads.of(spec, q, v)
    sizes = _TokenForward.choose(
        tuning.DECODE[16 if q.shape[2] <= 16 * k.shape[2] else 64], spec, extras, heads
    )
    scheduler = TokenScheduler.of(spec, q, k, extras, sizes.rows, sizes.block)
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "table_gmem": extras.selected}
    results, partials = _launch(_TokenForward, scheduler, sizes, heads, reads)
    if scheduler.splits > 1:
        results = combine_evenly(scheduler.splits, partials, results)
    return tuple(x.reshape(*q.shape[:3], *x.shape[1:]) for x in results)


def _launch(
    kernel: type[_Forward],
    scheduler: SplitScheduler | TokenScheduler,
    sizes: tuning.Tiles,
    heads: Heads,
    reads: dict[str, Any],
    updates: dict[str, Any] = {},  # noqa: B006
    ctas: int | None = None,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The results, `[tokens * heads, ...]`, and the splits'."""
    writes = result_types(
        scheduler.spec, scheduler.extras, (math.prod(reads["q_gmem"].shape[:3]),), heads.v_dim
    )
    partials = partial_types(scheduler.partial_rows, heads.v_dim)
    written = kernel.launch(scheduler, sizes, heads, reads, writes | partials, updates, ctas)[len(updates) :]
    return written[: len(writes)], written[len(writes) :]
