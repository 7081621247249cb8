"""A fused backward that also makes a bias's gradient, which is the dS that it has anyway.

    for each step:  dBias[block, keys] += dS, atomically, by TMA

The sum is in 16 bits, so it serves a bias with a value for each query and key that only a few heads or batch
entries share. `dbias.py` serves any, but computes dS again.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxflash._base.dynamic_size import is_single
from jaxflash._base.indices import Index, Typed
from jaxflash._core.options import traits
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.hopper import ptx, tuning
from jaxflash._kernels.hopper.bwd.fused import IDLE_WARPS, FusedBackward
from jaxflash._kernels.hopper.kv_stationary import Call
from jaxflash._kernels.hopper.pipeline import Stages
from jaxflash._kernels.hopper.warp_specialized import Role, with_idle_warps
from jaxflash._kernels.mosaic.launch import tunes
from jaxflash._kernels.mosaic.pre_post import zeroed


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedBiasBackward(FusedBackward):
    """`d_bias_gmem` is `[planes, q_rows, columns]`, as `Cells.partial_sums` is."""

    table = tuning.FUSED_BIAS_BACKWARD
    d_bias_gmem: ptx.Ref

    @staticmethod
    def serves(spec: Spec, q: Typed, extras: Extras) -> bool:
        """After `kv_starts`, tiles would not be aligned."""
        options = traits(spec, extras)
        if not (options.wants_d_bias and options.ds_is_d_bias) or extras.kv_starts is not None:
            return False
        entries, heads, *scores = extras.bias.data.shape
        is_few = q.shape[0] * q.shape[2] <= tuning.FUSED_BIAS_TERMS * entries * heads
        return extras.bias.data.dtype == q.dtype and not any(map(is_single, scores)) and tunes() and is_few

    @classmethod
    def pipelines(cls, sizes: tuning.KeyTiles, k: Typed, v: Typed) -> dict[str, Stages]:
        pipelines = super().pipelines(sizes, k, v)
        ds = pipelines["ds"]
        return pipelines | {"ds": dataclasses.replace(ds, readers=ds.readers + IDLE_WARPS)}

    @classmethod
    def roles(cls, sizes: tuning.KeyTiles) -> list[Role]:
        return with_idle_warps(super().roles(sizes), cls.add_to_bias)

    @staticmethod
    def other_sums(call: Call) -> dict[str, jax.Array]:
        _, q, k, _, extras, _ = call
        bias, rows = extras.bias.data, q.shape[1]
        planes, runs = bias.shape[0] * bias.shape[1], pl.cdiv(k.shape[1], 64)
        zeros = zeroed(planes, rows * runs, 1, 64, dtype=q.dtype)
        return {"d_bias_gmem": zeros.reshape(planes, rows, 64 * runs)}

    def add_to_bias(self, _: Index) -> None:
        """A stage has a panel for each consumer's keys, and two of the idle warps take one each."""
        warp, warps = ptx.last_warps(IDLE_WARPS)

        def one(number: Index, first: Index, end: Index) -> None:
            @pl.loop(first, end)
            def _(step: Index) -> None:
                patch, bias = self.patch(self.tile(number), 0, step, end - 1 - step), self.extras.bias
                tile, (entry, head) = patch.tile, bias.plane(patch.tile.batch, patch.head)
                plane, stage = entry * bias.data.shape[1] + head, self.ds[step].wait()
                queries = ptx.uniform(tile.sequence.q.stop - patch.block)
                keys = ptx.uniform(jnp.where(queries > 0, tile.existing, 0))
                count = queries if self.scheduler.ragged("q") else None

                def add(skip: Index) -> Index:
                    corner = plane, patch.block, tile.top + skip
                    ptx.add_panel(stage.matrix().columns(skip, 64), self.d_bias_gmem, corner, count)
                    return skip + 64 * warps

                lax.while_loop(lambda skip: skip < keys, add, jnp.int32(64 * warp))
                stage.release()

        self.each_tile(one)
