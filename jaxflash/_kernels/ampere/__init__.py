"""The `ampere` kernel set, for every GPU from sm_80 on: mma.sync, ldmatrix and cp.async, in Mosaic GPU."""

import functools

import jax

from jaxflash._base.indices import Typed
from jaxflash._core.spec import Extras, Spec
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.ampere import fwd
from jaxflash._kernels.ampere.bwd import launch_backward
from jaxflash._kernels.ampere.tangent_kernel import push_forward as tangent
from jaxflash._kernels.devices import Target
from jaxflash._kernels.mosaic.bwd import gradients
from jaxflash._kernels.mosaic.launch import tunes, usable_sms

__all__ = ["backward", "forward", "launch_backward", "needs_choosers", "tangent", "unsupported"]


def forward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> tuple[jax.Array, ...]:
    if spec.block_size is not None:
        out, *rows = fwd.token_forward(spec, q, k, v, extras)
    elif (splitting := Splitting.of(spec, q, k, extras, usable_sms(spec))).applies and (
        tunes() or spec.paging
    ):
        out, *rows = fwd.split_forward(splitting, q, k, v)
    else:
        out, *rows = fwd.dense_forward(spec, q, k, v, extras)
    return out[..., : spec.v_dim(v)] if spec.v_dim(v) % 8 else out, *rows  # Only a cache may have such a dim.


def needs_choosers(spec: Spec, dim: int, v_dim: int) -> bool:
    return spec.block_size is not None


backward = functools.partial(gradients.backward, launch_backward, needs_choosers)


def unsupported(
    spec: Spec, q: Typed, k: Typed, v: Typed, extras: Extras, target: Target | None = None
) -> None:
    """They serve every call."""
