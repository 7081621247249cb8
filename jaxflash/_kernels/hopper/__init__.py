"""The `hopper` kernel set, for sm_90a (H100, H200): wgmma and TMA, in Pallas Mosaic GPU."""

import functools

import jax
import jax.numpy as jnp

from jaxflash._base.indices import Typed
from jaxflash._core.selection_lists import Choosers, is_gathered
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._core.split_kv import Splitting
from jaxflash._kernels.devices import Target
from jaxflash._kernels.hopper import bwd, selection, tuning
from jaxflash._kernels.hopper.fwd.kernel import dense_forward
from jaxflash._kernels.hopper.split_kv.kernel import split_forward
from jaxflash._kernels.hopper.tangent_kernel import push_forward as tangent
from jaxflash._kernels.hopper.wide import decode as wide_decode
from jaxflash._kernels.hopper.wide import forward as wide_forward
from jaxflash._kernels.mosaic.bwd import gradients
from jaxflash._kernels.mosaic.launch import tunes, usable_sms

__all__ = ["backward", "forward", "launch_backward", "needs_choosers", "tangent", "unsupported"]


def forward(spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras) -> tuple[jax.Array, ...]:
    if spec.block_size is not None:
        return selection.forward(spec, q, k, v, extras)
    splitting = Splitting.of(spec, q, k, extras, usable_sms(spec))
    wide = tuning.is_wide(k.shape[-1], spec.v_dim(v))
    if splitting.applies and (tunes() or spec.paging is not None):
        return (wide_decode.split_forward if wide else split_forward)(splitting, q, k, v)
    return (wide_forward.dense_forward if wide else dense_forward)(spec, q, k, v, extras)


def launch_backward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    saved: Saved,
    lists: Choosers | None = None,
) -> Gradients:
    if spec.block_size is None:
        return bwd.launch_backward(spec, q, k, v, extras, saved)
    return selection.launch_backward(spec, q, k, v, extras, saved, lists)


def needs_choosers(spec: Spec, dim: int, v_dim: int) -> bool:
    return spec.block_size is not None and not is_gathered(spec, dim, v_dim)


backward = functools.partial(gradients.backward, launch_backward, needs_choosers)


def unsupported(
    spec: Spec, q: Typed, k: Typed, v: Typed, extras: Extras, target: Target | None = None
) -> str | None:
    """Why these kernels cannot serve a call, or None if they can."""
    if q.dtype not in (jnp.bfloat16, jnp.float16, jnp.float8_e4m3fn):
        return f"the inputs are {q.dtype}, and the Hopper kernels take bfloat16, float16 or float8_e4m3fn"
    dims = q.shape[-1], v.shape[-1]
    if q.dtype.itemsize == 1 and spec.paging is None and tuning.is_wide(*dims):
        return f"the head dim is {max(dims)}, and in fp8 the Hopper kernels go beyond 256 only when paged"
    if q.dtype.itemsize == 1 and spec.with_max:
        return "return_max is set, and in fp8 the Hopper kernels keep no maximum of a whole row"
    if spec.deterministic and spec.paging is None and spec.block_size and is_gathered(spec, *dims):
        return (
            "the call is deterministic, and for such a selection the Hopper kernels sum dK and dV atomically"
        )
    if spec.paging is not None and any(x.shape[-1] * x.dtype.itemsize % 16 for x in (k, v)):
        return "the Hopper kernels need a multiple of 16 bytes in each head of the cache"
    if spec.paging is not None and spec.paging.v_dim % 8:
        return "the Hopper kernels need a v_dim that is a multiple of 8"
    return None
