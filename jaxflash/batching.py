"""The `vmap` rule of the forward and the backward step."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflash.dispatch import Operands, Step
from jaxflash.sharding import run_sharded, shard_together
from jaxflash.spec import Spec


def run_step(step: Step, spec: Spec, operands: Operands) -> tuple[jax.Array, ...]:
    """Runs a step. Each `vmap` around it adds a batch axis, so the kernels still launch once.

    The new axis stays apart from the others until the lowering, because merging two sharded axes
    would gather them.
    """

    @jax.custom_batching.custom_vmap
    def call(operands: Operands) -> tuple[jax.Array, ...]:
        return run_sharded(step, spec, operands)

    @call.def_vmap
    def add_batch_axis(size: int, mapped: Any, operands: Operands) -> tuple[Any, Any]:
        q, k, v, extras, *saved = jax.tree.map(lambda x, m: x if m else x[None], operands, mapped[0])
        # Extras may be shared by a batch, but the tensors may not.
        q, k, v, *saved = jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), (q, k, v, *saved))
        if "bias" in spec.learned:  # Each entry of the batch wants a gradient of its own.
            extras = extras._replace(bias=jnp.broadcast_to(extras.bias, (size, *extras.bias.shape[1:])))
        results = run_step(step, spec, shard_together((q, k, v, extras, *saved)))
        return results, jax.tree.map(lambda _: True, results)

    return call(operands)
