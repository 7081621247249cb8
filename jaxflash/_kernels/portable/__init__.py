"""The kernels in plain Pallas: interpreted on a CPU, and through Triton on NVIDIA GPUs from Ampere on."""

import jax

from jaxflash._base.indices import Shaped
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.devices import Target
from jaxflash._kernels.portable import backward_kernels, forward_kernel, selection_kernels
from jaxflash._kernels.portable.memory import missing_lowering
from jaxflash._kernels.portable.tangent_kernel import push_forward as tangent
from jaxflash._kernels.portable.tile_ops import Operands

__all__ = ["backward", "forward", "tangent", "unsupported"]


def unsupported(spec: Spec, q: Shaped, k: Shaped, v: Shaped, extras: Extras, target: Target) -> str | None:
    """They serve every call, but on a GPU only with JAX's Triton lowering."""
    return missing_lowering() if target.platform == "cuda" else None


def forward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, *, interpret: bool
) -> tuple[jax.Array, ...]:
    kernels = forward_kernel if spec.block_size is None else selection_kernels
    return kernels.forward(spec, q, k, v, extras, interpret)


def backward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    *rest: jax.Array | None,
    interpret: bool,
) -> Gradients:
    """`rest` is the members of `Saved`."""
    kernels, saved = backward_kernels if spec.block_size is None else selection_kernels, Saved(*rest)
    operands = Operands(q, k, v, saved.d_out.astype(q.dtype))
    return kernels.backward(spec, operands, extras, saved._replace(d_out=None), interpret)
