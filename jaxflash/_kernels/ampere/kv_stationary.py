"""What the KV-stationary kernels share: they hold a tile of K and V while blocks of Q and dO stream by.

Scores are transposed here, `[64 keys, queries]`, so that P and dS are left factors of dV and dK.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Flag, Index
from jaxflash._core.padding import tables_pad_keys
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.ampere import ptx
from jaxflash._kernels.ampere.kernel import Buffers, Heads, Kernel
from jaxflash._kernels.ampere.tuning import Tiles
from jaxflash._kernels.mosaic import padding
from jaxflash._kernels.mosaic.launch import usable_sms
from jaxflash._kernels.mosaic.pre_post import DELTA, ORIGIN, SHIFT
from jaxflash._kernels.mosaic.tile_kernel import KeyRows
from jaxflash._kernels.mosaic.tile_scheduler import TileScheduler, WorkTile
from jaxflash._kernels.mosaic.tile_scores import Patch

type Gradients = tuple[list[jax.Array], list[jax.Array]]  # dK and dV, each in parts by rows.


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyKernel(KeyRows, Kernel):
    """A step is known by how many steps are `left` after it. See `KeyRows.block`."""

    keys: ptx.Ref
    values: ptx.Ref
    queries: ptx.Ref
    d_outs: ptx.Ref
    terms: ptx.Ref  # `[stages, terms, block]`

    @classmethod
    def buffers(cls, sizes: Any, heads: Heads) -> Buffers:
        return {
            "keys": heads.buffer(sizes.consumers, sizes.height, heads.dim),
            "values": heads.buffer(sizes.consumers, sizes.height, heads.v_dim),
            "queries": heads.buffer(sizes.stages, sizes.block, heads.dim),
            "d_outs": heads.buffer(sizes.stages, sizes.block, heads.v_dim),
            "terms": jax.ShapeDtypeStruct((sizes.stages, 3, sizes.block), jnp.float32),
        }

    @classmethod
    def differentiate(
        cls,
        spec: Spec,
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        extras: Extras,
        d_out: jax.Array,
        terms: jax.Array,
        sizes: Tiles,
        scheduler: TileScheduler | None = None,
        reads: Mapping[str, Any] = {},
        updates: Mapping[str, Any] = {},
    ) -> tuple[Any, ...]:
        """Launches the kernel. Returns what it has updated, and then dK and dV as their `gradient_type`."""
        at_once = sizes.ctas * usable_sms(spec)
        scheduler = scheduler or cls.scheduler_for(spec, q, k, extras, sizes.rows, sizes.block, at_once)
        reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "d_out_gmem": d_out, "terms_gmem": terms, **reads}
        writes = {"dk_gmem": cls.gradient_type(scheduler, k), "dv_gmem": cls.gradient_type(scheduler, v)}
        return cls.launch(scheduler.planned(at_once), sizes, Heads.of(spec, q, v), reads, writes, updates)

    def head_and_block(self, tile: WorkTile, left: Index) -> tuple[Index, Index]:
        """A step's head, and its first query."""
        block, member = self.block(left)
        return tile.head_group * self.heads + member, self.scheduler.block_row(tile, block)

    def name_query(self, tile: WorkTile, left: Index, row: Index) -> ptx.Name:
        """One of a step's rows, counted in its sequence."""
        head, first = self.head_and_block(tile, left)
        exists = first + row < tile.sequence.q.stop
        if self.extras.hides_by_tables:
            exists &= padding.query_exists(self.scheduler, tile, self.terms_gmem.at[head, SHIFT], first + row)
        return ptx.Name(first + row, exists, head)

    def keys_to_read(self, tile: WorkTile) -> Index:
        return tile.existing

    def copy_keys(self, tile: WorkTile) -> None:
        kv_head, count = self.kv_head(tile), self.keys_to_read(tile)

        def name(row: Index) -> ptx.Name:
            exists = row < count
            if tables_pad_keys(self.extras):
                exists &= padding.key_exists(self.scheduler, tile, kv_head, self.group, tile.top + row)
            return ptx.Name(tile.sequence.kv.first + tile.top + row, exists)

        for consumer in range(self.sizes.consumers):
            names = [name(64 * consumer + row) for row in self.cta.own_rows(self.sizes.height)]
            for buffer, source in ((self.keys, self.k_gmem), (self.values, self.v_gmem)):
                self.cta.copy_rows(ptx.stage_of(buffer, consumer), source.at[tile.batch, :, kv_head], names)

    def copy_step(self, tile: WorkTile, left: Index) -> None:
        """Starts to load a step's Q, dO and row terms. Past the last step they are all absent."""
        stage, first = self.stage(left), tile.sequence.q.first

        def name(row: Index) -> ptx.Name:
            query, exists, head = self.name_query(tile, jnp.maximum(left, 0), row)
            return ptx.Name(first + query, exists & (left >= 0), head)

        names = [*map(name, self.cta.own_rows(self.sizes.block))]
        for buffer, source in ((self.queries, self.q_gmem), (self.d_outs, self.d_out_gmem)):
            self.cta.copy_rows(ptx.stage_of(buffer, stage), source.at[tile.batch], names)
        row, exists, head = name(self.cta.own_entry(self.sizes.block))
        entry = ptx.Name(head, exists, tile.batch * self.scheduler.q_rows + row)
        for i in range(self.terms_gmem.shape[1]):
            fill = -math.inf if i == SHIFT else 0.0
            self.cta.copy_entries(self.terms.at[stage, i], self.terms_gmem.at[:, i], entry, fill)
        self.note(tile, self.terms.at[stage], row - first)
        self.cta.commit()

    def note(self, tile: WorkTile, terms: ptx.Ref, query: Index) -> None:
        """Adds to a step's terms, given the query of each thread's own entry."""

    def stage(self, left: Index) -> Index:
        return left & (self.sizes.stages - 1)

    def walk(
        self, tile: WorkTile, step: Callable[[Flag, Index, Callable[[], None], Gradients], Gradients]
    ) -> None:
        """Sums `step(masked, left, release, sums)` over the tile's steps, and stores dK and dV.

        A step calls `release` when it is done with Q and dO.
        """
        steps, sub_range = tile.range.blocks * self.heads, self.scheduler.sub_range(tile, 0, self.sizes.rows)

        def one(number: Index, sums: Gradients) -> Gradients:
            left = steps - 1 - number
            self.cta.wait()
            self.cta.sync()
            if self.sizes.stages > 1:
                self.copy_step(tile, left - 1)

            def release() -> None:
                if self.sizes.stages == 1:
                    self.cta.sync()
                    self.copy_step(tile, left - 1)

            return step(sub_range.masks(self.block(left)[0]), left, release, sums)

        self.copy_keys(tile)
        self.copy_step(tile, steps - 1)
        zeros = tuple([ptx.zeros(64, self.own_columns(dim)[1])] * len(self.summed_rows) for dim in self.dims)
        dk, dv = lax.fori_loop(0, steps, one, zeros)
        self.cta.wait()
        scorer = self.scoring.scorer(tile, tile.head_group * self.heads)
        for skip, part_of_dk, part_of_dv in zip(self.summed_rows, dk, dv, strict=True):
            self.store(self.dv_gmem, tile, skip, scorer.gain(part_of_dv))
            self.store(self.dk_gmem, tile, skip, part_of_dk * scorer.scale)

    @property
    def summed_rows(self) -> list[Index]:
        """How far into the tile each part of the `Gradients` begins."""
        return [self.skip(consumer) for consumer in range(self.sizes.consumers)]

    def store(self, target: ptx.Ref, tile: WorkTile, skip: Index, gradient: jax.Array) -> None:
        """Where the columns of two warpgroups overlap, the second stores them."""
        left, width = self.own_columns(total := target.shape[-1])
        store = functools.partial(self.store_gradient, target, tile, skip, left=left)
        if self.sizes.warpgroups == 1 or 2 * width <= total:
            return store(gradient)
        if total > width:
            pl.when(self.cta.warpgroup == 0)(lambda: store(gradient[:, : total - width]))
        pl.when(self.cta.warpgroup == 1)(lambda: store(gradient))

    def score(
        self, tile: WorkTile, consumer: int, masked: Flag, left: Index, first: Index, qk: jax.Array
    ) -> tuple[Scorer, Scores]:
        """From a consumer's `K Q^T`, for a step's queries from the `first` on."""
        head, block = self.head_and_block(tile, left)
        patch = Patch(tile, head, self.skip(consumer), block + first, None, consumer)
        return self.scoring.score(self.scoring.scorer(tile, head), qk, lambda: patch, masked)

    def weights_and_ds(
        self, tile: WorkTile, masked: Flag, left: Index, first: Index = 0
    ) -> list[tuple[jax.Array, jax.Array]]:
        """Each consumer's P after dropout and its dS, both rounded, for a patch of a step's queries."""
        stage, width = self.stage(left), self.scoring.scheduler.block_rows

        def term(which: int) -> jax.Array:
            return ptx.read_across(self.terms.at[stage, which, pl.ds(first, width)])

        queries, d_outs = (ptx.stage_of(x, stage).rows(first, width).T for x in (self.queries, self.d_outs))
        qk = self.matmul(self.held(self.keys), queries)
        scored = [self.score(tile, i, masked, left, first, x) for i, x in enumerate(qk)]
        origin = term(ORIGIN) if self.terms_gmem.shape[1] > ORIGIN else None
        shift, dp, delta = term(SHIFT), self.matmul(self.held(self.values), d_outs), term(DELTA)
        results = []
        for (here, scores), product in zip(scored, dp, strict=True):
            p = scores.from_origin(origin).weights(shift)
            ds = here.d_scores(scores.to_qk(p), product, delta)
            results.append((here.dropped(p).astype(self.keys.dtype), ds.astype(self.keys.dtype)))
        return results

    def add_step(self, left: Index, p: Sequence[Any], ds: Sequence[Any], sums: Gradients) -> Gradients:
        """`dK += dS^T Q` and `dV += P^T dO`, in this warp's columns."""
        queries, d_outs = (
            ptx.stage_of(x, self.stage(left)).columns(*self.own_columns(dim))
            for x, dim in zip((self.queries, self.d_outs), self.dims, strict=True)
        )
        dv = self.matmul(p, d_outs, sums[1])
        return self.matmul(ds, queries, sums[0]), dv
