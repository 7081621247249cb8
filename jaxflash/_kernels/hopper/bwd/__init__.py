"""The backward: one fused kernel, or a dQ kernel and then a dKV kernel.

The fused one takes five matmuls a block, but must sum dQ in fp32 in global memory, between a preprocess and a
postprocess. The two take seven matmuls and no such sum. That is faster when queries see few keys, and at head
dims above 128, and it gives the same bits on every run. Above 256, dK and dV take a kernel each.
"""

import jax

from jaxflash._core.options import traits
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.hopper import tuning
from jaxflash._kernels.hopper.bwd.dbias import run_dbias
from jaxflash._kernels.hopper.bwd.dkv import run_dkv
from jaxflash._kernels.hopper.bwd.dq import run_dq
from jaxflash._kernels.hopper.bwd.fused import CentredFusedBackward, FusedBackward
from jaxflash._kernels.hopper.bwd.fused_dbias import FusedBiasBackward
from jaxflash._kernels.hopper.bwd.rows_in_turn import RowsInTurn
from jaxflash._kernels.hopper.wide import dkv as wide_dkv
from jaxflash._kernels.hopper.wide import dq as wide_dq
from jaxflash._kernels.mosaic import centres
from jaxflash._kernels.mosaic.pre_post import rounded


def launch_backward(
    spec: Spec, q: jax.Array, k: jax.Array, v: jax.Array, extras: Extras, saved: Saved
) -> Gradients:
    """Launches the kernels. `mosaic/bwd/gradients.py` finishes their results."""
    call = spec, q, k, v, extras, rounded(saved.d_out, q)
    options = traits(spec, extras)
    sums_rows = options.wants_row_gradient or bool(spec.learned_arrays)
    needs_dq_kernel = spec.deterministic or sums_rows or extras.hides_by_tables
    key_centres = centres.find(k, extras) if centres.apply_to(spec, extras, saved.d_lse) else None
    reads = {} if key_centres is None else {"centres_gmem": key_centres}
    kernel = FusedBiasBackward if FusedBiasBackward.serves(spec, q, extras) else FusedBackward
    if reads:
        kernel = RowsInTurn if RowsInTurn.serves(spec, q, extras, saved) else CentredFusedBackward
    wide, group = tuning.is_wide(k.shape[-1], v.shape[-1]), q.shape[2] // k.shape[2]
    sizes = None if needs_dq_kernel or wide else kernel.choose(kernel.table, spec, k, v, extras)
    d_slopes = d_bias = sums = None
    if sizes and not (sizes.tight and options.takes_a_tile) and _sum_stays_in_cache(spec, extras, group):
        terms, dq, dk, dv, *more = kernel.gradients_of(call, saved, sizes, reads)
        d_bias = more[0] if more else None
    else:
        dq, terms, d_slopes, sums = (wide_dq.run_dq if wide else run_dq)(*call, saved, key_centres)
        dk, dv = (wide_dkv.run_dkv if wide else run_dkv)(*call, terms)
    delta = terms if options.wants_delta else None
    if options.wants_d_bias and d_bias is None:
        d_bias = run_dbias(*call, terms)
    return Gradients(dq, rounded(dk, k), rounded(dv, v), delta, d_slopes, d_bias, sums)


def _sum_stays_in_cache(spec: Spec, extras: Extras, group: int) -> bool:
    """Whether neighbouring tiles add to a block of dQ soon enough after each other to meet in the L2 cache.

    Each head of a head group puts more steps between them. So does a window, where no two start together.
    """
    windowed = spec.window_left is not None or extras.window_left is not None
    sizes = tuning.FUSED_BACKWARD_HEADS
    return group == 1 if windowed else group <= max(sizes) or any(group % n == 0 for n in sizes)
