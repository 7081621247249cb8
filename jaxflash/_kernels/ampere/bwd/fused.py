"""The fused backward, with five matmuls a block, after FlashAttention-2 (Dao 2023, arXiv:2307.08691).

    for i in the tile's blocks of queries, of each head of the GQA group:
        each warpgroup, for all keys and its share of the queries:
            S^T = K Q_i^T;  dP^T = V dO_i^T;  P = exp2(S - lse);  dS = P * (dP - delta);  store P and dS
        each warpgroup, for its share of the columns:
            dV += P^T dO_i;  dK += dS^T Q_i;  dQ_i += dS K, atomically in global memory

Shared memory sets the pace. So a warp takes 16 rows from each of two parts of a left factor, which halves its
loads of the right one.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Flag, Index
from jaxflash._core import softmax
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.ampere import ptx, tuning
from jaxflash._kernels.ampere.kernel import Buffers, DirectScoring, Heads
from jaxflash._kernels.ampere.kv_stationary import Gradients, KeyKernel
from jaxflash._kernels.ampere.tuning import FusedTiles, Tiles
from jaxflash._kernels.mosaic import centres
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile
from jaxflash._kernels.mosaic.tile_scores import Scoring

_RUN = 64  # The most columns of dQ that a warp holds at once.


def _share_of_dq(dim: int, sizes: FusedTiles) -> int:
    """How many columns each warpgroup takes. Their sums are atomic, so the shares must not overlap."""
    return pl.cdiv(dim, 16 * sizes.warpgroups) * 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Fused(KeyKernel):
    """With a centre c, `dS (K - c) = dS K - rowsum(dS) c`."""

    dq_gmem: ptx.Ref  # dQ's fp32 sum, `[heads * tokens, dim]` in the planar layout of `ptx.chunked`.
    centres_gmem: Any = None
    ds: ptx.Ref  # `[consumers, 64 keys, queries]`
    centre: ptx.Ref

    @classmethod
    def buffers(cls, sizes: Any, heads: Heads) -> Buffers:
        return super().buffers(sizes, heads) | {
            "ds": heads.buffer(sizes.consumers, 64, sizes.block),
            "centre": jax.ShapeDtypeStruct((pl.cdiv(heads.dim, 64) * 64,), jnp.float32),
        }

    def copy_keys(self, tile: WorkTile) -> None:
        super().copy_keys(tile)
        if self.centres_gmem is not None:
            row = centres.row_of(tile, self.extras, self.kv_head(tile), self.k_gmem.shape[2])
            for first in range(0, self.centre.shape[0], 64):
                column = first + self.cta.own_entry(64)
                name = ptx.Name(row, column < self.dims[0], column)
                self.cta.copy_entries(self.centre.at[pl.ds(first, 64)], self.centres_gmem, name, 0.0)

    def add_to_dq(
        self, tile: WorkTile, left: Index, top: Index, column: Index, dq: jax.Array, row_sum: jax.Array | None
    ) -> None:
        """Adds `dS K`, from row `top` of a step's queries on."""
        if row_sum is not None:
            dq -= softmax.across(row_sum, dq) * ptx.read_across(self.centre.at[pl.ds(column, dq.shape[1])])
        head, query = self.head_and_block(tile, left)
        first = head * self.terms_gmem.shape[2] + self.scheduler.token(tile, "q", query + top)
        ptx.add_chunks(self.dq_gmem, first, tile.sequence.q.stop - query - top, column, dq, planar=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedBackward(_Fused):
    name = "jaxflash_mma_backward"
    sizes: FusedTiles
    p: ptx.Ref

    @classmethod
    def fit(cls, spec: Spec, extras: Extras, heads: Heads) -> Tiles | None:
        return cls.first_fit(tuning.FUSED_BACKWARD, spec, extras, heads)

    @classmethod
    def buffers(cls, sizes: Any, heads: Heads) -> Buffers:
        width = sizes.warpgroups * _share_of_dq(heads.dim, sizes)
        buffers = super().buffers(sizes, heads._replace(dim=width))
        return buffers | {"p": buffers["ds"]}

    @classmethod
    def registers(cls, sizes: Any, heads: Heads) -> tuple[float, float]:
        return sizes.rows * (heads.dim + heads.v_dim) / 128 / sizes.warpgroups, sizes.consumers * sizes.patch

    @classmethod
    def scoring_for(cls, scheduler: Any, sizes: Any) -> Scoring:
        return DirectScoring(dataclasses.replace(scheduler, block_rows=sizes.patch))

    def share_for(self, height: int) -> tuple[Index, int]:
        """The `column_share`, if a left factor comes in parts of that height."""
        _, number, count = self.cta.repeats(height)
        return self.cta.warpgroup * count + number, self.sizes.warpgroups * count

    @property
    def column_share(self) -> tuple[Index, int]:
        return self.share_for(self.sizes.rows // 2)

    def tops(self, rows: int, height: int) -> list[Index]:
        """Where each part's row 0 would lie, seen from this warp."""
        return [top - self.cta.repeats(height)[0] for top in range(0, rows, height)]

    @property
    def summed_rows(self) -> list[Index]:
        return self.tops(self.sizes.rows, self.sizes.rows // 2)

    def halves(self, square: ptx.Ref) -> list[ptx.Padded]:
        """P or dS, cut along the keys."""
        whole = self.held(square)
        return whole if len(whole) == 2 else [whole[0].rows(top, 32) for top in (0, 32)]

    def work(self, tile: WorkTile) -> None:
        share = self.sizes.block // self.sizes.warpgroups

        def step(masked: Flag, left: Index, release: Callable[[], None], sums: Gradients) -> Gradients:
            for offset in range(0, share, self.sizes.patch):
                first = self.cta.warpgroup * share + offset
                for consumer, both in enumerate(self.weights_and_ds(tile, masked, left, first)):
                    for buffer, x in zip((self.p, self.ds), both, strict=True):
                        ptx.stage_of(buffer, consumer).columns(first, self.sizes.patch).write(x)
            self.cta.sync()
            sums = self.add_step(left, self.halves(self.p), self.halves(self.ds), sums)
            release()
            self.add_dq(tile, left)
            return sums

        self.walk(tile, step)

    def add_dq(self, tile: WorkTile, left: Index) -> None:
        """The matmul gives the row sums of dS too."""
        share, block = _share_of_dq(self.dims[0], self.sizes), self.sizes.block
        height = 32 if block == 64 and share > _RUN and share % 32 == 0 else 64
        (number, count), is_centred = self.share_for(height), self.centres_gmem is not None
        share = share * self.sizes.warpgroups // count
        for offset in range(0, share, _RUN):
            column, width, dq = number * share + offset, min(_RUN, share - offset), None
            for ds, keys in zip(self.held(self.ds), self.held(self.keys), strict=True):
                parts = [ds.columns(top, height).T for top in range(0, block, height)]
                dq = ptx.matmul(parts, keys.columns(column, width), dq, row_sums=is_centred)
            for top, total in zip(self.tops(block, height), dq or (), strict=True):
                row_sum = ptx.thread_sums(total[:, width:]) / 2 if is_centred else None
                self.add_to_dq(tile, left, top, column, total[:, :width], row_sum)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Float32Backward(_Fused):
    """One warpgroup takes dK and dV from its registers. For dQ its warps share out the columns."""

    name = "jaxflash_mma_float32_backward"

    @classmethod
    def fit(cls, spec: Spec, extras: Extras, heads: Heads) -> Tiles | None:
        """Each warp's share of dQ has to be whole runs of 16 columns."""
        table = [x for x in tuning.FLOAT32_BACKWARD if heads.dim % (16 * 64 // x.block) == 0]
        return cls.first_fit(table, spec, extras, heads)

    @classmethod
    def registers(cls, sizes: Any, heads: Heads) -> tuple[float, float]:
        return (heads.dim + heads.v_dim) / 2, 2 * sizes.block

    def work(self, tile: WorkTile) -> None:
        (keys,), (square,) = self.held(self.keys), self.held(self.ds)
        top, number, count = self.cta.repeats(self.sizes.block)
        width = self.dims[0] // count

        def step(masked: Flag, left: Index, release: Callable[[], None], sums: Gradients) -> Gradients:
            ((p, ds),) = self.weights_and_ds(tile, masked, left)
            square.write(ds)
            sums = self.add_step(left, [p], [ds], sums)
            release()
            self.cta.sync()
            (dq,) = self.matmul([ds := square.read_transposed()], keys.columns(number * width, width))
            row_sum = None if self.centres_gmem is None else ds.sum(axis=1)
            self.add_to_dq(tile, left, -top, number * width, dq, row_sum)
            return sums

        self.walk(tile, step)
