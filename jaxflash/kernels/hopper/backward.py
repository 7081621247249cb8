"""The backward, in one pass or in two.

A single pass over tiles of keys takes five matmuls a block, but must sum dQ in fp32 in global memory,
with a kernel before it and one after. A pass for dQ and then one for dK and dV take seven matmuls
and no such sum. That is faster when queries see few keys, and at head dims above 128.
"""

import jax

from jaxflash.kernels.hopper import tuning
from jaxflash.kernels.hopper.key_pass import key_pass
from jaxflash.kernels.hopper.query_pass import query_pass
from jaxflash.kernels.hopper.rowwise import Saved, finish, prepare, rounded
from jaxflash.kernels.hopper.single_pass import single_pass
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
    call = spec, q, k, v, extras, rounded(d_out, q)
    sizes = tuning.look_up(tuning.SINGLE_PASS, spec, k, v, extras)
    if sizes is not None and _sum_stays_in_cache(spec, extras, q.shape[2] // k.shape[2]):
        dq_sum, dk, dv = single_pass(*call, *prepare(q, saved), sizes)
        dq = finish(spec, q, extras, dq_sum)
    else:
        dq, terms = query_pass(*call, saved)
        dk, dv = key_pass(*call, terms)
    return dq, rounded(dk, k), rounded(dv, v)


def _sum_stays_in_cache(spec: Spec, extras: Extras, group: int) -> bool:
    """Whether neighbouring tiles add to a block of dQ soon enough after each other to meet in the L2 cache.

    Each head of a group puts more steps between them. So does a window, where no two start together.
    """
    windowed = spec.window_left is not None or extras.window_left is not None
    return group <= (1 if windowed else tuning.SINGLE_PASS_GROUP)
