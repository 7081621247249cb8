"""What the KV-stationary kernels share: they hold a tile of K and V while blocks of Q and dO stream by.

A tile is some keys of one KV head, and its blocks come from every head of that GQA group. Scores are
transposed here, `[64 keys, queries]`, so that P and dS feed the next matmuls from registers.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed
from jaxflash._core import softmax
from jaxflash._core.block_range import SubRange
from jaxflash._core.options import traits
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.seqlens import read_scale
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import extents, ptx
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Pipeline, Stage, Stages
from jaxflash._kernels.hopper.score_operands import StagedScoring, operand_buffers
from jaxflash._kernels.hopper.tuning import KeyTiles
from jaxflash._kernels.hopper.warp_specialized import Kernel
from jaxflash._kernels.mosaic.bwd.last_wave import LastWave
from jaxflash._kernels.mosaic.launch import usable_sms
from jaxflash._kernels.mosaic.pre_post import DELTA, ORIGIN, SHIFT
from jaxflash._kernels.mosaic.tile_kernel import KeyRows
from jaxflash._kernels.mosaic.tile_scheduler import NextWork, TileScheduler, WorkTile
from jaxflash._kernels.mosaic.tile_scores import Patch

type Call = tuple[Spec, jax.Array, jax.Array, jax.Array, Extras, jax.Array]  # The arrays are q, k, v and dO.


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyKernel(KeyRows, Kernel[KeyTiles]):
    gradients: ClassVar[str] = "kv"  # Which of dK and dV it makes. V is held only for dK.
    scoring: StagedScoring
    keys: Pipeline
    values: Any = None
    terms: Pipeline
    dk_parts_gmem: Any = None  # See `LastWave`.
    dv_parts_gmem: Any = None

    @abc.abstractmethod
    def guard(self, step: Index) -> Stage:
        """The stage under whose barriers a step's terms, bias and mask travel."""

    @abc.abstractmethod
    def fetch_queries(
        self,
        step: Index,
        rows: tuple[ptx.Place, ptx.Extent],
        note: Callable[[], None],
        held: Callable[[], None],
    ) -> None:
        """Fetches a step's Q and dO, and calls the two where they hold up least.

        `note` acquires the `guard`, and starts the copies that travel with it. In a tile's first step `held`
        fetches its keys, for which it waits until the tile before has ended.
        """

    @classmethod
    def schedule(cls, call: Call, sizes: KeyTiles) -> TileScheduler:
        spec, q, k, _, extras, _ = call
        whole = cls.scheduler_for(spec, q, k, extras, 64 * sizes.holders, sizes.queries, usable_sms(spec))
        return LastWave.where_it_pays(whole, q.shape[2] // whole.head_groups).planned()

    @classmethod
    def run(cls, call: Call, terms: jax.Array, sizes: KeyTiles) -> tuple[jax.Array, ...]:
        """Its `gradients`. See `gradient_type`."""
        return cls.run_on(cls.schedule(call, sizes), call, sizes, {"terms_gmem": terms})

    @classmethod
    def run_on(
        cls,
        scheduler: TileScheduler,
        call: Call,
        sizes: KeyTiles,
        reads: Mapping[str, Any],
        writes: Mapping[str, jax.ShapeDtypeStruct] = {},
        updates: Mapping[str, jax.Array] = {},
        counter: jax.Array | None = None,
    ) -> tuple[jax.Array, ...]:
        """`launch`, with what a subclass adds to the fields above. The `gradients` come last."""
        _, q, k, v, _, d_out = call
        inputs, own = {x: k if x == "k" else v for x in cls.gradients}, len(updates) + len(writes)
        reads = {"q_gmem": q, "k_gmem": k, "v_gmem": v, "d_out_gmem": d_out, **reads}
        writes = {
            **writes,
            **{f"d{name}_gmem": cls.gradient_type(scheduler, x) for name, x in inputs.items()},
        }
        if not isinstance(scheduler, LastWave) or scheduler.uneven:
            return cls.launch(scheduler, sizes, reads, writes, updates, counter=counter)
        writes |= {f"d{name}_parts_gmem": scheduler.parts_type(x) for name, x in inputs.items()}
        results = cls.launch(scheduler, sizes, reads, writes, updates, counter=counter)
        return *results[:own], *scheduler.summed(results[-len(inputs) :], results[own : -len(inputs)])

    def patch(self, tile: WorkTile, holder: Index, step: Index, left: Index) -> Patch:
        block, member = self.block(left)
        head, query = tile.head_group * self.heads + member, self.scheduler.block_row(tile, block)
        return Patch(tile, head, 64 * holder, query, self.guard(step), holder)

    def before_tile(self, tile: WorkTile) -> None:
        """The producer calls it before it fetches anything of a tile."""

    def produce(self, producer: Index) -> None:
        scheduler = self.scheduler

        def fetch_block(step: Index, tile: WorkTile, left: Index, held: Callable[[], None]) -> None:
            patch = self.patch(tile, 0, step, left)
            head, query = patch.head, patch.block
            place, count = (tile.batch, tile.sequence.q.first + query, head), tile.sequence.q.stop - query
            masked = self.block(left)[0] < tile.range.masked_blocks
            shifts, existing = self.terms_gmem.at[head, SHIFT], count if scheduler.ragged("q") else None
            extent = extents.of_queries(scheduler, tile, shifts, query, existing, masked)

            def note() -> None:
                stage = self.fetch_terms(step, head, scheduler.token(tile, "q", query), count)
                self.scoring.fetch(lambda i: self.patch(tile, i, step, left), masked)
                stage.full.await_copies()

            self.fetch_queries(step, (place, extent), note, held)

        def fetch(number: Index, tile: WorkTile, next_work: NextWork, first: Index) -> tuple[Index, Index]:
            steps = tile.range.blocks * self.heads
            kv_head = self.kv_head(tile)
            place = tile.batch, tile.sequence.kv.first + tile.top, kv_head
            held = [(self.keys, self.k_gmem), (self.values, self.v_gmem)][: 1 + ("k" in self.gradients)]
            for _, source in held:
                ptx.prefetch_rows(source, place, scheduler.tile_rows)
            self.before_tile(tile)

            def fetch_keys() -> None:
                padded = scheduler.ragged("kv") or self.extras.kv_starts is not None
                count = tile.existing if padded else None
                extent = extents.of_keys(scheduler, tile, kv_head, self.group, tile.top, count, True)
                for pipeline, source in held:
                    pipeline[number].acquire().fetch(source, place, extent)

            def step(visit: Index, _: None) -> None:
                fetch_block(first + visit, tile, steps - 1 - visit, lambda: pl.when(visit == 0)(fetch_keys))

            return next_work.during(steps, step, None)[0], first + steps

        self.schedule_tiles(fetch, jnp.int32(0))

    def fetch_terms(self, step: Index, head: Index, token: Index, count: Index) -> Stage:
        """Acquires a step's `guard`, and sends the row terms of `count` queries on their way under it."""
        (_, terms, tokens), target = self.terms_gmem.shape, self.terms[step].ref
        runs = [((terms * head + i) * tokens + token, -math.inf if i == SHIFT else 0.0) for i in range(terms)]
        if not self.sizes.folds_terms:
            stage = self.guard(step).acquire()
            for i, (first, fill) in enumerate(runs):
                ptx.fetch_vector(self.terms_gmem, first, count, target.at[i], fill)
            return stage
        size, factor = self.sizes.queries, read_scale(self.spec, self.extras, 0) * softmax.TWO.unit
        shift, delta = (ptx.load_addend(self.terms_gmem, first, count, size, fill) for first, fill in runs)
        stage = self.guard(step).acquire()  # The wait hides the loads' latency.
        ptx.store_addend(target.at[SHIFT], shift, factor)  # The softmax multiplies it by that, with `K Q^T`.
        ptx.store_addend(target.at[DELTA], delta, 1.0)
        ptx.commit_lanes()
        return stage

    def each_tile(self, differentiate: Callable[[Index, Index, Index], None]) -> None:
        """A consumer's loop: `differentiate(number, first, end)` for each tile and its steps."""

        def one(number: Index, first: Index) -> Index:
            end = first + ptx.uniform(self.tile(number).range.blocks) * self.heads
            differentiate(number, first, end)
            self.tiles[number].release()
            return end

        self.consume_tiles(one, jnp.int32(0))

    def scorer(self, number: Index) -> Scorer:
        """The options as the tile's first query head has them."""
        tile = self.tile(number)
        return self.scoring.scorer(tile, tile.head_group * self.heads)

    def score_steps(
        self, number: Index, holder: Index, sub_range: SubRange, end: Index
    ) -> Callable[..., Any]:
        """A function from a step's `K Q^T` to its scorer and scores, for a tile whose steps stop at `end`."""
        only = self.scorer(number) if self.heads == 1 else None
        options = traits(self.spec, self.extras)
        # Hiding late is faster, if there are registers for it.
        late = not self.sizes.tight and not options.needs_scores_in_backward

        def score(step: Index, qk: jax.Array) -> tuple[Scorer, Scores]:
            def patch() -> Patch:
                return self.patch(self.tile(number), holder, step, end - 1 - step)

            scorer = only or self.scoring.scorer(self.tile(number), patch().head)
            masked = sub_range.masks(self.block(end - 1 - step)[0])
            return self.scoring.score(scorer, qk, patch, masked, late)

        return score

    def start_product(self, step: Index, which: int, held: ptx.Matrix, block: ptx.Matrix) -> ptx.Pending:
        """Starts `K Q^T` or `V dO^T`. If the kernel `folds_terms`, that adds the term `which`."""
        term = self.terms[step].ref.at[which] if self.sizes.folds_terms else None
        return ptx.matmul(held, block.T, plus=term)

    def term(self, step: Index, which: int) -> Callable[[], Any]:
        """What is left to add of a row term. Matmuls keep shared memory busy, so it loads early."""
        if self.sizes.folds_terms and which in (SHIFT, DELTA):
            return lambda: -0.0  # Unlike 0, it changes no value, and so costs no instruction.
        load = functools.partial(ptx.read_across, self.terms[step].ref.at[which])
        if self.sizes.tight:
            return load
        loaded = load()
        return lambda: loaded

    def weights_in(self, step: Index) -> Callable[[Scores], jax.Array]:
        """A function from a block's scores to P. As in `term`, its loads start now."""
        shift = self.term(step, SHIFT)
        if self.terms_gmem.shape[1] <= ORIGIN:
            return lambda scores: scores.weights(shift())
        origins = self.terms[step].ref.at[ORIGIN]
        needed = ptx.any_origin(origins)

        def p(scores: Scores) -> jax.Array:
            values = ptx.from_column_origins(scores.values, origins, needed)
            return scores._replace(values=values).weights(shift())

        return p

    def write_dk(self, number: Index, skip: Index, dk: jax.Array, left: int = 0) -> None:
        dk *= self.scorer(number).scale
        self.write(self.dk_gmem, self.dk_parts_gmem, self.tile(number), skip, dk, left)

    def write_dv(self, number: Index, skip: Index, dv: jax.Array, left: int = 0) -> None:
        dv = self.scorer(number).gain(dv)
        self.write(self.dv_gmem, self.dv_parts_gmem, self.tile(number), skip, dv, left)

    def write(self, target: Any, parts: Any, tile: WorkTile, skip: Index, x: jax.Array, left: int) -> None:
        def store_part() -> None:
            part = ptx.columns_of(parts.at[tile.partial], left, x.shape[1])
            ptx.store_rows(part, skip, tile.owned - skip, x)

        whole = functools.partial(self.store_gradient, target, tile, skip, x, left)
        whole() if parts is None else lax.cond(ptx.uniform(tile.partial) < 0, whole, store_part)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KvStationary(KeyKernel):
    """A stage holds a whole block of Q, or of dO."""

    registers: ClassVar = {2: (24, 240)}
    queries: Pipeline
    d_outs: Pipeline

    @classmethod
    def pipelines(cls, sizes: KeyTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        (q_stages, k_stages, v_stages), dim, v_dim = sizes.stages, k.shape[-1], v.shape[-1]
        keys, holders, both = 64 * sizes.holders, WARPGROUP * sizes.holders, 2 * WARPGROUP
        terms = (2, sizes.queries, ptx.ADDEND_WORDS) if sizes.folds_terms else (3, sizes.queries)
        return {
            "keys": Stages.of_matrices(k_stages, keys, dim, k.dtype, holders),
            "values": Stages.of_matrices(v_stages, keys, v_dim, v.dtype, holders),
            "queries": Stages.of_matrices(q_stages, sizes.queries, dim, k.dtype, both),
            "d_outs": Stages.of_matrices(q_stages, sizes.queries, v_dim, v.dtype, both),
            "terms": Stages(q_stages, terms, jnp.float32, both),
        }

    @classmethod
    def operand_buffers(cls, sizes: KeyTiles, extras: Extras) -> dict[str, jax.ShapeDtypeStruct]:
        return operand_buffers(extras, sizes.stages[0], sizes.holders, (sizes.queries, 64))

    def guard(self, step: Index) -> Stage:
        return self.queries[step]

    def fetch_queries(
        self,
        step: Index,
        rows: tuple[ptx.Place, ptx.Extent],
        note: Callable[[], None],
        held: Callable[[], None],
    ) -> None:
        note()
        self.queries[step].fetch(self.q_gmem, *rows)
        self.d_outs[step].acquire().fetch(self.d_out_gmem, *rows)
        held()
