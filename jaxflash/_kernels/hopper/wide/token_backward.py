"""The backward of tokens that gather their keys: the wide dQ kernel, whose follower also scatters dK and dV.

    follower:  for j in the tile's blocks:
                   dQ_right += dS K_j
                   for each 64 columns:  dK[keys of j] += scale * dS^T Q;  dV[keys of j] += P^T dO

A key's gradient comes from tokens that have nothing else in common, so no kernel could hold that key and
gather them. The sums are atomic, in fp32, and the L2 cache's rate for those sets the pace. In latent
attention the two gradients are added in registers first, which halves that.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxflash._base.indices import Index, Typed
from jaxflash._core.options import traits
from jaxflash._core.scores import Scorer, Scores
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.pipeline import WARPGROUP, Stage, Stages
from jaxflash._kernels.hopper.wide.dq import WideDq
from jaxflash._kernels.hopper.wide.pieces import piece_pipelines
from jaxflash._kernels.hopper.wide.tokens import TokenGathering
from jaxflash._kernels.mosaic.pre_post import FlatRows, RowTile, rounded, weights_of_rows, zeroed
from jaxflash._kernels.mosaic.split_kv.tokens import TokenScheduler
from jaxflash._kernels.mosaic.tile_scheduler import WorkTile

_CHUNK = 64  # Columns of dK or dV.


def backward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, saved: Saved) -> Gradients:
    """`delta` is the `row_terms`, `[1, 2, rows]`. In latent attention dK is the whole sum, and dV is None."""
    rows, sizes = math.prod(q.shape[:3]), _Backward.choose(tuning.TOKEN_BACKWARD, spec, k, v, extras)
    inputs = {"dk_gmem": k} if spec.latent else {"dk_gmem": k, "dv_gmem": v}
    sums = {name: zeroed(*x.shape[:3], pl.cdiv(x.shape[3], _CHUNK) * _CHUNK) for name, x in inputs.items()}
    reads = {"q_gmem": q, "k_gmem": k, "v_gmem": k if spec.latent else v, "table_gmem": extras.selected}
    reads["d_out_gmem"] = rounded(saved.d_out, q)
    reads["saved_gmem"] = jax.tree.map(lambda x: x.reshape(rows, *x.shape[3:]), saved)
    writes = {
        "dq_gmem": jax.ShapeDtypeStruct((rows, q.shape[-1]), spec.dq_dtype(q)),
        "terms_gmem": jax.ShapeDtypeStruct((1, 2, rows), jnp.float32),
    }
    scheduler, pipelines = TokenScheduler.of(spec, q, k, extras), _Backward.pipelines(sizes, k, v)
    *totals, dq, terms = _Backward.launch(scheduler, sizes, reads, writes, sums, pipelines)
    dk, *dv = (rounded(total, x, x.shape[3]) for total, x in zip(totals, inputs.values(), strict=True))
    delta = terms if traits(spec, extras).wants_delta else None
    return Gradients(dq.reshape(q.shape), dk, dv[0] if dv else None, delta)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Backward(TokenGathering, WideDq):
    """A stage of `weights` has dS, and then P."""

    name = "jaxflash_token_backward"
    dk_gmem: ptx.Ref
    dv_gmem: Any = None

    @classmethod
    def pipelines(cls, sizes: Any, k: Typed, v: Typed) -> dict[str, Stages]:
        pipelines = super().pipelines(sizes, k, v)
        held = {x: dataclasses.replace(pipelines[x], readers=2 * WARPGROUP) for x in ("queries", "d_outs")}
        return pipelines | held | {"weights": piece_pipelines(sizes, sizes.keys, k, weights=2)["weights"]}

    def row_tile(self, tile: WorkTile, consumer: Index) -> RowTile:
        return FlatRows(
            (0, 0, 0), self.first_row(tile) + self.row_in_sequence(tile, ptx.row_index()), tile.existing
        )

    def store_dq(self, number: Index, consumer: Index, dq: jax.Array, scorer: Scorer, left: int = 0) -> None:
        tile = self.tile(number)
        rows = self.row_tile(tile._replace(existing=tile.owned), consumer)
        dq = self.scaled(dq, scorer)
        ptx.store_rows(*rows.of(ptx.columns_of(self.dq_gmem, left, dq.shape[1])), dq)

    def hand_over_p(self, shared: Stage, scores: Scores, terms: Any) -> None:
        shared.matrix().columns(64, 64).write(weights_of_rows(scores, terms).astype(self.dtype))

    def add(self, number: Index, first: Index, step: Index, dq: list[jax.Array]) -> list[jax.Array]:
        block = self.entry_of(self.tile(number), step - first)
        dq, tile = self.add_dq(step, dq), self.tile(number)
        key, is_seen = self.key_of(tile, step - first, block)
        row, scale = jnp.where(is_seen, key, -1), self.scoring.scorer(tile, 0).scale
        ds, p = (self.weights[step].matrix().columns(left, 64).T for left in (0, 64))

        def scatter(target: ptx.Ref, of_keys: bool, of_values: bool, chunk: Index) -> None:
            left = _CHUNK * chunk
            total: Any = None
            if of_keys:
                total = ptx.matmul(ds, self.queries[number].matrix().columns(left, _CHUNK)).result() * scale
            if of_values:
                total = ptx.matmul(p, self.d_outs[number].matrix().columns(left, _CHUNK), onto=total).result()
            rows = target.at[tile.batch, :, tile.head_group, pl.ds(left, _CHUNK)]
            ptx.scatter_add(rows, tile.sequence.kv.first, row, total)

        of_k, of_v = (pl.cdiv(dim, _CHUNK) for dim in self.dims)
        runs = [(0, of_k, self.dk_gmem, True, False), (0, of_v, self.dv_gmem, False, True)]
        if self.spec.latent:
            runs = [(0, of_v, self.dk_gmem, True, True), (of_v, of_k, self.dk_gmem, True, False)]
        for begin, end, target, of_keys, of_values in runs:
            if begin < end:
                pl.loop(begin, end)(functools.partial(scatter, target, of_keys, of_values))
        self.weights[step].release()
        return dq

    def after_steps(self, number: Index) -> None:
        self.queries[number].release()
        self.d_outs[number].release()
