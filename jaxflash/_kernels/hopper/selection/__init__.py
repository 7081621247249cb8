"""Selection attention, in which each token has chosen its own blocks of keys."""

import jax

from jaxflash._core.selection_lists import Choosers, choosers
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.hopper.selection.dkv import run_dkv
from jaxflash._kernels.hopper.selection.dq import run_dq
from jaxflash._kernels.hopper.selection.fwd import forward
from jaxflash._kernels.mosaic.pre_post import rounded

__all__ = ["backward", "forward", "launch_backward"]


def backward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, saved: Saved) -> Gradients:
    return launch_backward(spec, q, k, v, extras, saved, choosers(spec, extras, k.shape[1]))


def launch_backward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, saved: Saved, lists: Choosers
) -> Gradients:
    """Launches the kernels, and runs nothing between them."""
    call = spec, q, k, v, extras, rounded(saved.d_out, q)
    dq, terms = run_dq(*call, saved)
    return Gradients(dq, *run_dkv(*call, terms, lists))
