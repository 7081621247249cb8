"""The tangent kernel of forward mode, with six matmuls a block. `_core/tangent.py` has the maths.

for each work tile (64 queries a consumer):
    for j in blocks of keys:
        S = Q K_j^T
        S' = Q' K_j^T + Q K'_j^T     ||  P = exp2(S - lse)
        O += P V_j;  O' += P V'_j    ||  W = P * S'
        O' += W V_j
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxflash._base.indices import Index, Typed
from jaxflash._core import tangent
from jaxflash._core.spec import Extras, Spec, Tangents
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.pipeline import Pipeline, Stages, pass_over
from jaxflash._kernels.hopper.q_stationary import QStationary
from jaxflash._kernels.mosaic.lazy_softmax import partial_row_sums
from jaxflash._kernels.mosaic.tangent_sums import Sums, TangentResults

_COLUMNS = 128  # The most of O and of O' that a consumer's registers hold.


def push_forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, given: Tangents
) -> tuple[jax.Array, ...]:
    """Wider values take a launch for each run of their columns."""

    def run(left: int) -> tuple[jax.Array, ...]:
        values, dots = (x[..., left : left + _COLUMNS] for x in (v, given.v_dot))
        reads, writes = {"given_gmem": given._replace(v_dot=dots)}, _Tangent.result_types(spec, q, values)
        return _Tangent.run(spec, q, k, values, extras, tuning.tangent(spec, extras), writes, reads)

    out_dots, lse_dots = zip(*map(run, range(0, v.shape[-1], _COLUMNS)), strict=True)
    return jnp.concatenate(out_dots, axis=-1), lse_dots[0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tangent(TangentResults, QStationary):
    name = "jaxflash_tangent"
    query_dots: Pipeline
    key_dots: Pipeline
    value_dots: Pipeline

    @classmethod
    def pipelines(cls, sizes: tuning.QueryTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        own = super().pipelines(sizes, k, v)
        return own | {"query_dots": own["queries"], "key_dots": own["keys"], "value_dots": own["values"]}

    def produce(self, producer: Index) -> None:
        given = self.given_gmem
        held = (self.queries, self.q_gmem), (self.query_dots, given.q_dot)
        streamed = (self.key_dots, given.k_dot), (self.value_dots, given.v_dot), (self.values, self.v_gmem)
        self.fetch_in_order(held, streamed)

    def consume(self, consumer: Index) -> None:
        self.consume_tiles(lambda number, first: self.differentiate(consumer, number, first), jnp.int32(0))

    def differentiate(self, consumer: Index, number: Index, first: Index) -> Index:
        """Does one tile, whose blocks begin at step `first`. Returns the step after them."""
        (dim, v_dim), dtype = self.dims, self.q_gmem.dtype
        tile = self.tile(number)
        head, skip = self.share(tile, consumer)
        scorer, terms = self.scoring.scorer(tile, head), self.load_terms(tile, consumer)
        sub_range, end = self.scheduler.sub_range(tile, skip), first + ptx.uniform(tile.range.blocks)
        held = [x[number * self.sizes.consumers + consumer].wait() for x in (self.queries, self.query_dots)]
        q, q_dot = (stage.factor(dim) for stage in held)
        streamed = self.keys, self.key_dots, self.values, self.value_dots
        patch = functools.partial(self.patch_in_order, number, consumer, first)

        def step(block: Index, sums: Sums) -> Sums:
            k, k_dot, v, v_dot = (x[first + block] for x in streamed)
            qk = ptx.matmul(q, k.wait().factor(dim).T)
            half = ptx.matmul(q_dot, k.factor(dim).T)
            qk_dot = ptx.matmul(q, k_dot.wait().factor(dim).T, onto=half.running())
            here, scores = self.scoring.score(
                scorer, qk.result(later=2), lambda: patch(block), sub_range.masks(block)
            )
            p = self.as_rounded(terms.weights(scores))
            kept, row_sum = ptx.settle((here.dropped(p).astype(dtype), sums.row_sum + partial_row_sums(p)))
            out = ptx.matmul(kept, v.wait().matrix(v_dim), onto=sums.out)
            half = ptx.matmul(kept, v_dot.wait().matrix(v_dim), onto=sums.out_dot)
            w = self.as_rounded(tangent.weighted(here, scores, p, qk_dot.result(later=2)))
            k.release()
            k_dot.release()
            out_dot = ptx.matmul(here.dropped(w).astype(dtype), v.matrix(v_dim), onto=half.running())
            lse_dot = ptx.settle(sums.lse_dot + partial_row_sums(w))
            sums = Sums(out.result(later=2), out_dot.result(), row_sum, lse_dot)
            v.release()
            v_dot.release()
            return sums

        pass_over(first, first + sub_range.begin, *streamed)
        sums = lax.fori_loop(sub_range.begin, sub_range.end, step, Sums.empty(v_dim))
        for stage in held:
            stage.release()
        pass_over(first + sub_range.end, end, *streamed)
        self.finish(self.tile(number), consumer, terms, sums)
        self.tiles[number].release()
        return end
