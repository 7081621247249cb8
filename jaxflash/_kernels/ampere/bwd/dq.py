"""The dQ kernel, with three matmuls a block, after FlashAttention-2 (Dao 2023, arXiv:2307.08691).

    for j in the tile's blocks:
        dP = dO V_j^T;  S = Q K_j^T;  dS = exp2(S - lse) * (dP - delta);  dQ += dS K_j

V comes first, since K must stay for the last matmul.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Flag, Index
from jaxflash._core import softmax
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.ampere import ptx, tuning
from jaxflash._kernels.ampere.groups import TokenTiles
from jaxflash._kernels.ampere.kernel import Buffers, Heads
from jaxflash._kernels.ampere.q_stationary import QueryKernel
from jaxflash._kernels.mosaic import centres
from jaxflash._kernels.mosaic.bwd.dcaptures import empty_sums
from jaxflash._kernels.mosaic.bwd.dq_sums import DqSums, OptionSums
from jaxflash._kernels.mosaic.launch import usable_sms
from jaxflash._kernels.mosaic.lazy_softmax import partial_row_sums
from jaxflash._kernels.mosaic.pre_post import SHIFT
from jaxflash._kernels.mosaic.split_kv.tokens import TokenScheduler
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile


def run_dq(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    d_out: jax.Array,
    terms: jax.Array,
    reads: Mapping[str, Any],
) -> tuple[Any, ...]:
    """dQ, `Gradients.d_slopes`, and the sums of a score function's arrays."""
    heads, writes = Heads.of(spec, q, v), DqSums.result_types(spec, q, extras)
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "d_out_gmem": d_out, "terms_gmem": terms, **reads}
    if spec.block_size is not None:
        sizes = _TokenDq.choose(
            tuning.TOKEN_DQ[16 if q.shape[2] <= 16 * k.shape[2] else 64], spec, extras, heads
        )
        tokens = TokenScheduler.of(spec, q, k, extras, sizes.rows, sizes.block)
        return (
            *_TokenDq.launch(tokens, sizes, heads, reads | {"table_gmem": extras.selected}, writes),
            None,
            None,
        )
    sizes = _Dq.choose(tuning.DQ, spec, extras, heads)
    scheduler = _Dq.scheduler_for(spec, q, k, extras, sizes.rows, sizes.block).planned(
        sizes.ctas * usable_sms(spec)
    )
    updates = {"sums_gmem": empty_sums(spec, extras) or None}
    sums, dq, *d_slopes = _Dq.launch(scheduler, sizes, heads, reads, writes, updates)
    return dq, d_slopes[0] if d_slopes else None, sums


class _Sums(NamedTuple):
    """A consumer's. `residue` is its rows' sums of dS, if the keys are centred."""

    dq: jax.Array
    options: OptionSums
    residue: jax.Array | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class GradientKernel(QueryKernel):
    """A Q-stationary kernel of the backward, which holds the queries' dO too."""

    d_out_gmem: ptx.Ref
    d_outs: ptx.Ref

    @classmethod
    def buffers(cls, sizes: Any, heads: Heads) -> Buffers:
        return {
            "queries": heads.buffer(sizes.consumers, sizes.height, heads.dim),
            "d_outs": heads.buffer(sizes.consumers, sizes.height, heads.v_dim),
            "keys": heads.buffer(sizes.stages, sizes.block, heads.dim),
            "values": heads.buffer(sizes.stages, sizes.block, heads.v_dim),
        }

    def copy_held(self, tile: WorkTile) -> None:
        self.copy_queries(tile, (self.queries, self.q_gmem), (self.d_outs, self.d_out_gmem))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Dq(DqSums, GradientKernel):
    name = "jaxflash_mma_dq"

    @classmethod
    def registers(cls, sizes: Any, heads: Heads) -> tuple[float, float]:
        return sizes.rows * heads.dim / 128, sizes.consumers * sizes.block

    def term_rows(self, tile: WorkTile, consumer: int, which: int) -> tuple[ptx.Ref, Index]:
        """Where one of the `row_terms` of a consumer's rows lies."""
        return self.terms_gmem.at[self.share(tile, consumer)[0], which], self.first_token(tile, consumer)

    def dq_rows(self, tile: WorkTile, consumer: int) -> tuple[ptx.Ref, Index]:
        return ptx.from_place(self.dq_gmem, self.results_of(tile, consumer)[0])

    def load_terms(self, tile: WorkTile, consumer: int) -> list[jax.Array]:
        count = tile.existing - self.share(tile, consumer)[1]
        terms = [
            ptx.load_column(*self.term_rows(tile, consumer, i), count)
            for i in range(self.terms_gmem.shape[1])
        ]
        terms[SHIFT] = jnp.where(ptx.row_index() < count, terms[SHIFT], -jnp.inf)
        return terms

    def counted_once(self, ds: jax.Array) -> jax.Array:
        return ds if self.repeats[2] == 1 else jnp.where(self.repeats[1] == 0, ds, 0.0)

    def work(self, tile: WorkTile) -> None:
        dim, consumers = self.dims[0], range(self.sizes.consumers)
        self.copy_held(tile)
        scorers, (left, width) = self.scorers(tile), self.own_columns(dim)
        terms = [self.load_terms(tile, i) for i in consumers]

        def step(
            masked: Flag, visit: Index, take: Callable[[int], ptx.Padded], sums: list[_Sums]
        ) -> list[_Sums]:
            dp = self.matmul(self.held(self.d_outs), take(0).T)
            qk = self.matmul(self.held(self.queries), (keys := take(1)).T)

            def d_scores(i: int) -> tuple[jax.Array, OptionSums]:
                here, scores = self.score(tile, scorers[i], i, visit, qk[i], masked)
                return self.d_scores(tile, i, here, scores, terms[i], lambda: dp[i], sums[i].options)

            found = [*map(d_scores, consumers)]
            dq = self.matmul([ds for ds, _ in found], keys.columns(left, width), [x.dq for x in sums])
            return [
                _Sums(new, options, x.residue if x.residue is None else x.residue + partial_row_sums(ds))
                for new, (ds, options), x in zip(dq, found, sums, strict=True)
            ]

        residue = None if self.centres_gmem is None else ptx.zeros(64, 8)
        empty = [_Sums(ptx.zeros(64, width), self.no_option_sums(tile, i), residue) for i in consumers]
        sums = self.walk(tile, self.streams(tile)[::-1], step, empty, masked_apart=False)
        for i, (dq, options, residue) in enumerate(sums):
            self.store_option_sums(tile, i, options)
            if residue is not None:  # dS's own rounding stays in dQ, as in plain attention.
                row = centres.row_of(tile, self.extras, self.scoring.kv_head(tile), self.k_gmem.shape[2])
                centre = self.centres_gmem.at[:, pl.ds(left, width)]
                dq -= softmax.across(residue.sum(axis=1), dq) * ptx.load_rows(
                    centre, ptx.zeros(64, dtype=jnp.int32) + row, 64
                )
            target, first = self.dq_rows(tile, i)
            dq = self.scaled(self.without_padding(dq, terms[i]), scorers[i])
            ptx.store_rows(
                ptx.columns_of(target, left, width), first, tile.owned - self.share(tile, i)[1], dq
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class _TokenDq(TokenTiles, _Dq):
    """Its rows are adjacent heads of one token."""

    name = "jaxflash_mma_token_dq"

    def _first_head(self, tile: WorkTile, consumer: int) -> Index:
        return tile.head_group * self.group + tile.top + self.skip(consumer)

    def term_rows(self, tile: WorkTile, consumer: int, which: int) -> tuple[ptx.Ref, Index]:
        return self.terms_gmem.at[:, which, self.scheduler.token(tile, "q", 0)], self._first_head(
            tile, consumer
        )

    def dq_rows(self, tile: WorkTile, consumer: int) -> tuple[ptx.Ref, Index]:
        return self.dq_gmem.at[tile.batch, tile.sequence.q.first], self._first_head(tile, consumer)
