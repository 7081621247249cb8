"""The order of a sequence in which a causal ring gives every device the same work."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxflash._api.checks.arguments import as_array, count
from jaxflash._ring.route import chunks_of


def to_zigzag(x: ArrayLike, devices: int, axis: int = 1) -> Any:
    """Reorders a sequence for `ring_attention(..., zigzag=True)`, before it is sharded.

    It is cut into `2 * devices` chunks, and device `d` gets chunk `d` and the `d`-th from the end. Between
    two attentions a model treats each token by itself, so it is enough to reorder its tokens, their
    positions, their segment ids and their labels once.

    Args:
        x: the whole array. One that is already sharded along `axis` may be gathered on the way.
        devices: the size of the ring's mesh axis.
        axis: that of the sequence, whose length is a multiple of `2 * devices`.

    Returns:
        A JAX array for a JAX array, and else a NumPy array.
    """
    return _reorder(x, devices, axis, back=False)


def from_zigzag(x: ArrayLike, devices: int, axis: int = 1) -> Any:
    """Undoes `to_zigzag`, given the same `devices` and `axis`."""
    return _reorder(x, devices, axis, back=True)


def _reorder(x: Any, devices: int, axis: int, back: bool) -> Any:
    x, devices = as_array("x", x), count("devices", devices, 1)
    if not x.ndim:
        raise ValueError("x must have an axis for the sequence, but is a scalar.")
    axis = count(f"For x of shape {x.shape}, axis", axis, -x.ndim, x.ndim - 1) % x.ndim
    size, spare = divmod(x.shape[axis], 2 * devices)
    if spare:
        raise ValueError(
            f"Axis {axis} of x has {x.shape[axis]} tokens, but zigzag order over {devices} devices needs a "
            f"multiple of {2 * devices}. Pad the sequence, and give the padding a negative segment id."
        )
    chunks = np.ravel([chunks_of(device, devices, zigzag=True) for device in range(devices)])
    chunks = np.argsort(chunks) if back else chunks
    index = (slice(None),) * axis + ((size * chunks[:, None] + np.arange(size)).ravel(),)
    if isinstance(x, np.ndarray):
        return x[index]
    sharding = jax.typeof(x).sharding
    return x.at[index].get(unique_indices=True, out_sharding=sharding if any(sharding.spec) else None)
