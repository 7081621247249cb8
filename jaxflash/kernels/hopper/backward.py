"""The backward, in one pass or in two.

One pass over tiles of keys takes five matmuls a block, but must sum dQ in fp32 in global memory,
with a kernel before it and one after. A pass for dQ and then one for dK and dV take seven matmuls
and nothing else. That is faster when queries see few keys, and at head dims above 128.
"""

import jax

from jaxflash.kernels.hopper import tuning
from jaxflash.kernels.hopper.backward_passes import Saved, finish, narrow, prepare
from jaxflash.kernels.hopper.key_gradients import key_gradients
from jaxflash.kernels.hopper.query_gradient import query_gradient
from jaxflash.spec import Extras, Spec


def backward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    out: jax.Array,
    lse: jax.Array,
    d_out: jax.Array,
    d_lse: jax.Array | None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    saved = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), Saved(out, lse, d_out, d_lse))
    if d_out.dtype != q.dtype:
        d_out = narrow(d_out, q.dtype)
    dq_sizes, sizes = tuning.backward_tiles(q.shape[-1], v.shape[-1], tuning.is_short(spec, k, extras))
    if dq_sizes is None:
        stats, dq_sum = prepare(q, saved)
        dk, dv, dq_sum = key_gradients(spec, q, k, v, extras, d_out, stats, dq_sum, sizes)
        return finish(spec, q, extras, dq_sum), dk, dv
    dq, stats = query_gradient(spec, q, k, v, extras, d_out, saved, dq_sizes)
    dk, dv, _ = key_gradients(spec, q, k, v, extras, d_out, stats, None, sizes)
    return dq, dk, dv
