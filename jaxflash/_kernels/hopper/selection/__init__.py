"""Selection attention, in which each token has chosen its own blocks of keys.

The kernels here let tokens share a tile. Those of `wide/` serve the calls that are `is_gathered`.
"""

import jax

from jaxflash._core.options import traits
from jaxflash._core.selection_lists import Choosers, is_gathered
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.hopper.selection.dkv import run_dkv
from jaxflash._kernels.hopper.selection.dq import run_dq
from jaxflash._kernels.hopper.selection.fwd import run_forward
from jaxflash._kernels.hopper.wide import token_backward, tokens
from jaxflash._kernels.mosaic.pre_post import rounded


def forward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> tuple[jax.Array, ...]:
    """The output, its lse, and with `Spec.with_max` each row's largest score."""
    run = tokens.forward if is_gathered(spec, k.shape[-1], v.shape[-1]) else run_forward
    return run(spec, q, k, v, extras)


def launch_backward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, saved: Saved, lists: Choosers | None
) -> Gradients:
    """Launches the kernels, and runs nothing between them. `lists` is None if the call `is_gathered`.

    `delta` comes unfinished. dV is None if dK holds the sum of both.
    """
    if lists is None:
        return token_backward.backward(spec, q, k, v, extras, saved)
    call = spec, q, k, v, extras, rounded(saved.d_out, q)
    dq, terms = run_dq(*call, saved)
    dk, dv = run_dkv(*call, terms, lists)
    return Gradients(dq, dk, dv, terms if traits(spec, extras).wants_delta else None)
