"""What `shard_map` needs of the arrays that meet in one operation."""

from typing import Any

import jax


def vary_together[T](operands: T, *also: Any) -> T:
    """Inside `shard_map`, marks each operand as varying over every mesh axis that any of them does.

    The transpose of this cast is what sums the gradient of a replicated operand over the devices.
    The axes in `also` count too.
    """

    def varying(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset(also).union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(sorted(axes - varying(x), key=str)), to="varying"), operands
    )
