"""The `vmap` rule of every step."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._base.dynamic_size import refuse_symbolic
from jaxflash._base.varying_axes import vary_together
from jaxflash._core.spec import Spec
from jaxflash._transforms.primitive import Operands, Step
from jaxflash._transforms.sharding import run_sharded, shard_together


def run_step(step: Step, spec: Spec, operands: Operands) -> tuple[jax.Array, ...]:
    """Runs a step. Each `vmap` around it adds a batch axis, so the kernels still launch once.

    The new axis stays apart from the others until the lowering, because merging two sharded axes
    would gather them.
    """

    for x in jax.tree.leaves(operands):
        refuse_symbolic("An operand of attention", x.shape)

    @jax.custom_batching.custom_vmap
    def call(operands: Operands) -> tuple[jax.Array, ...]:
        return run_sharded(step, spec, operands)

    @call.def_vmap
    def add_batch_axis(size: int, mapped: Any, operands: Operands) -> tuple[Any, Any]:
        q, k, v, extras, *saved = jax.tree.map(lambda x, m: x if m else x[None], operands, mapped[0])

        def spread[T](tensors: T) -> T:
            return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape[1:])), tensors)

        # Extras and a paged cache may be shared by a batch, but the other tensors may not.
        q, *saved = spread((q, *saved))
        if spec.paging is None or any(mapped[0][1:3]):
            k, v = spread((k, v))
        extras = extras._replace(selected=spread(extras.selected))
        if "bias" in spec.learned:  # Each entry of the batch wants a gradient of its own.
            extras = extras._replace(bias=spread(extras.bias))
        if learned := spec.learned_arrays:
            arrays = (spread(x) if i in learned else x for i, x in enumerate(extras.score_arrays))
            extras = extras._replace(score_arrays=tuple(arrays))
        results = run_step(step, spec, vary_together(shard_together((q, k, v, extras, *saved))))
        return results, jax.tree.map(lambda _: True, results)

    return call(operands)
