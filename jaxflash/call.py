"""A checked call, and the one `jit` that takes it from the caller's shapes to the kernels' and back."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash.autodiff import attend
from jaxflash.spec import Extras, Spec

DIM_MULTIPLE = 8
INT32 = np.iinfo(np.int32)

PER_SEQUENCE = ("q_lengths", "kv_lengths", "kv_starts")
# How many axes follow the batch's in a member of `Extras`, where any do.
OWN_AXES = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", *PER_SEQUENCE), 1) | {"mask": 3}


class Call(NamedTuple):
    """Arguments that have passed the checks. Every array still has the shape that the caller gave it."""

    spec: Spec
    q: Any
    k: Any
    v: Any
    extras: Extras


@functools.partial(jax.jit, static_argnums=(0, 5))
def flash_attention(spec: Spec, q: Any, k: Any, v: Any, extras: Extras, return_lse: bool) -> Any:
    """Runs the members of a `Call`."""
    out, lse = attend(spec, *_vary_together(arrange(q, k, v, extras)))
    out = out[..., : v.shape[-1]]
    return (out, lse) if return_lse else out


def arrange(q: Any, k: Any, v: Any, extras: Extras) -> tuple[Any, Any, Any, Extras]:
    """Pads odd head dims, and gives each extra its dtype, its own axes and as many batch axes as q."""
    batch_axes = q.ndim - 3

    def member(name: str, x: jax.Array) -> jax.Array:
        if name == "scale":
            x = x.astype(jnp.float32)
        elif name != "mask":
            x = to_int32(x)
        if name in PER_SEQUENCE:
            x = (
                jnp.broadcast_to(x, (extras.cu_seqlens_q.size - 1,))
                if extras.packed
                else x.reshape(*x.shape, 1)
            )
        return x.reshape((1,) * (batch_axes + OWN_AXES.get(name, 0) - x.ndim) + x.shape)

    members = {name: member(name, x) for name, x in extras._asdict().items() if x is not None}
    return _pad_dim(q), _pad_dim(k), _pad_dim(v), Extras(**members)


def to_int32(x: Any) -> Any:
    """Narrows a NumPy or JAX array of integers. Values out of range saturate instead of wrapping."""
    if not np.can_cast(x.dtype, np.int32):
        x = x.clip(max(np.iinfo(x.dtype).min, INT32.min), INT32.max)
    return x.astype(np.int32)


def _pad_dim(x: jax.Array) -> jax.Array:
    """Appends zeros to the last axis, which change neither the scores nor the other outputs."""
    missing = -x.shape[-1] % DIM_MULTIPLE if x.shape[-1] else DIM_MULTIPLE
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


def _vary_together[T](operands: T) -> T:
    """Inside `shard_map`, marks each operand as varying over every mesh axis that any of them does.

    The transpose of this cast is what sums the gradient of a replicated operand over the devices.
    """

    def varying(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(operands)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(sorted(axes - varying(x), key=str)), to="varying"), operands
    )
