"""Selection attention, in which each token has chosen its own blocks of keys."""

import jax

from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.hopper.selection.dkv import run_dkv
from jaxflash._kernels.hopper.selection.dq import run_dq
from jaxflash._kernels.hopper.selection.fwd import forward
from jaxflash._kernels.mosaic.pre_post import rounded

__all__ = ["backward", "forward"]


def backward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, saved: Saved) -> Gradients:
    call = spec, q, k, v, extras, rounded(saved.d_out, q)
    dq, terms = run_dq(*call, saved)
    return Gradients(dq, *run_dkv(*call, terms))
