"""Selection attention, in which each token has chosen its own blocks of keys."""

from typing import Any

import jax

from jaxflash.kernels.hopper.rowwise import rounded
from jaxflash.kernels.hopper.selection.forward import forward
from jaxflash.kernels.hopper.selection.key_pass import key_pass
from jaxflash.kernels.hopper.selection.query_pass import query_pass
from jaxflash.spec import Extras, Gradients, Saved, Spec

__all__ = ["backward", "forward"]


def backward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, *rest: Any) -> Gradients:
    saved = Saved(*rest)
    call = spec, q, k, v, extras, rounded(saved.d_out, q)
    dq, terms = query_pass(*call, saved)
    return Gradients(dq, *key_pass(*call, terms))
