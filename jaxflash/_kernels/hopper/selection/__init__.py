"""Selection attention, in which each token has chosen its own blocks of keys."""

from typing import Any

import jax

from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.hopper.selection.dkv import key_pass
from jaxflash._kernels.hopper.selection.dq import query_pass
from jaxflash._kernels.hopper.selection.fwd import forward
from jaxflash._kernels.mosaic.pre_post import rounded

__all__ = ["backward", "forward"]


def backward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, *rest: Any) -> Gradients:
    saved = Saved(*rest)
    call = spec, q, k, v, extras, rounded(saved.d_out, q)
    dq, terms = query_pass(*call, saved)
    return Gradients(dq, *key_pass(*call, terms))
