"""Runs a step on each device's shard of the batch and the heads.

| The mesh's axes | Who cuts the shards | Module |
|---|---|---|
| all manual | the caller's `shard_map` | |
| explicit, but for any manual ones | a `shard_map` of ours | `explicit.py` |
| some automatic, or no mesh in sight | XLA | `automatic.py`, `proposals.py` |

The last two name the operands' axes and give each device its work by `shards.py`.
"""

import jax

from jaxflash._core.spec import Spec
from jaxflash._kernels import backends
from jaxflash._transforms.primitive import Operands, Step, dispatch, is_empty, result_types
from jaxflash._transforms.sharding.automatic import partitioned
from jaxflash._transforms.sharding.explicit import mesh_of, replicated, shard_together, sharded_p

__all__ = ["mesh_of", "replicated", "run_sharded", "shard_together"]


def run_sharded(step: Step, spec: Spec, operands: Operands) -> tuple[jax.Array, ...]:
    """Runs a step on operands that have been through `shard_together`."""
    q, k, _, extras, *_ = operands
    mesh = mesh_of(operands)
    if mesh.are_all_axes_manual or is_empty(q, k, extras) or backends.is_interpreted(spec):
        return dispatch(step, spec, operands)
    leaves, tree = jax.tree.flatten(operands)
    if (mesh.manual_axes or mesh.explicit_axes) and all(mesh.shape[name] == 1 for name in mesh.auto_axes):
        results = sharded_p.bind(*leaves, step=step, spec=spec, tree=tree)
    else:
        results = partitioned(step, spec, tree, *leaves)
    return jax.tree.unflatten(jax.tree.structure(result_types(step, spec, operands)), results)
