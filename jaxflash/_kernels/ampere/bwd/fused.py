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
from jaxflash._kernels.ampere import ptx
from jaxflash._kernels.ampere.kernel import Buffers, DirectScoring, Heads
from jaxflash._kernels.ampere.kv_stationary import Gradients, KeyKernel
from jaxflash._kernels.ampere.tuning import FusedTiles
from jaxflash._kernels.mosaic import centres
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile
from jaxflash._kernels.mosaic.tile_scores import Scoring

_RUN = 64  # The most columns of dQ that a warp holds at once.


def _share_of_dq(dim: int, sizes: FusedTiles) -> int:
    """How many columns each warpgroup takes. Their sums are atomic, so the shares must not overlap."""
    return pl.cdiv(dim, 16 * sizes.warpgroups) * 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedBackward(KeyKernel):
    name = "jaxflash_mma_backward"
    sizes: FusedTiles
    dq_gmem: ptx.Ref  # dQ's fp32 sum, `[heads * tokens, dim]` in the planar layout of `ptx.chunked`.
    centres_gmem: Any = None
    p: ptx.Ref  # `[consumers, 64 keys, queries]`, like `ds`.
    ds: ptx.Ref
    centre: ptx.Ref

    @classmethod
    def buffers(cls, sizes: Any, heads: Heads) -> Buffers:
        width = sizes.warpgroups * _share_of_dq(heads.dim, sizes)
        square = heads.buffer(sizes.consumers, 64, sizes.block)
        centre = jax.ShapeDtypeStruct((pl.cdiv(width, 64) * 64,), jnp.float32)
        return super().buffers(sizes, heads._replace(dim=width)) | {
            "p": square,
            "ds": square,
            "centre": centre,
        }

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

        if self.centres_gmem is not None:
            self.copy_centre(tile)
        self.walk(tile, step)

    def copy_centre(self, tile: WorkTile) -> None:
        row = centres.row_of(tile, self.extras, self.kv_head(tile), self.k_gmem.shape[2])
        for first in range(0, self.centre.shape[0], 64):
            column = first + self.cta.own_entry(64)
            name = ptx.Name(row, column < self.dims[0], column)
            self.cta.copy_entries(self.centre.at[pl.ds(first, 64)], self.centres_gmem, name, 0.0)

    def add_dq(self, tile: WorkTile, left: Index) -> None:
        """With a centre c, `dS (K - c) = dS K - rowsum(dS) c`, where the matmul gives the row sums too."""
        (head, query), block = self.head_and_block(tile, left), self.sizes.block
        first = head * self.terms_gmem.shape[2] + self.scheduler.token(tile, "q", query)
        share, is_centred = _share_of_dq(self.dims[0], self.sizes), self.centres_gmem is not None
        height = 32 if block == 64 and share > _RUN and share % 32 == 0 else 64
        number, count = self.share_for(height)
        share = share * self.sizes.warpgroups // count
        for offset in range(0, share, _RUN):
            column, width, dq = number * share + offset, min(_RUN, share - offset), None
            for ds, keys in zip(self.held(self.ds), self.held(self.keys), strict=True):
                parts = [ds.columns(top, height).T for top in range(0, block, height)]
                dq = ptx.matmul(parts, keys.columns(column, width), dq, row_sums=is_centred)
            for top, total in zip(self.tops(block, height), dq or (), strict=True):
                if is_centred:
                    residue, total = ptx.thread_sums(total[:, width:]) / 2, total[:, :width]
                    centre = ptx.read_across(self.centre.at[pl.ds(column, width)])
                    total -= softmax.across(residue, total) * centre
                existing = tile.sequence.q.stop - query - top
                ptx.add_chunks(self.dq_gmem, first + top, existing, column, total, planar=True)
