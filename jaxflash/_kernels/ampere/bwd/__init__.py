"""The backward: a preprocess, and then one fused kernel, or a dQ kernel and a dKV kernel.

The fused one takes five matmuls a block, but sums dQ atomically, and needs room for a square of dS.
The two take seven matmuls, serve every call, and give the same bits on every run.
"""

import jax

from jaxflash._core.options import traits
from jaxflash._core.selection_lists import Choosers
from jaxflash._core.spec import Extras, Gradients, Saved, Spec
from jaxflash._kernels.ampere.bwd.dbias import run_dbias
from jaxflash._kernels.ampere.bwd.dkv import run_dkv
from jaxflash._kernels.ampere.bwd.dq import run_dq
from jaxflash._kernels.ampere.bwd.fused import Float32Backward, FusedBackward
from jaxflash._kernels.ampere.kernel import Heads
from jaxflash._kernels.mosaic import centres
from jaxflash._kernels.mosaic.pre_post import postprocess, preprocess, rounded


def launch_backward(
    spec: Spec,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    extras: Extras,
    saved: Saved,
    lists: Choosers | None = None,
) -> Gradients:
    """Launches the kernels. `mosaic/bwd/gradients.py` finishes their results."""
    call, options = (spec, q, k, v, extras, rounded(saved.d_out, q)), traits(spec, extras)
    is_centred = lists is None and centres.apply_to(spec, extras, saved.d_lse)
    reads = {"centres_gmem": centres.find(k, extras)} if is_centred else {}
    sums_rows = options.wants_row_gradient or bool(spec.learned_arrays)
    needs_dq_kernel = spec.deterministic or sums_rows or extras.hides_by_tables or lists is not None
    fused = FusedBackward if q.dtype.itemsize == 2 else Float32Backward
    sizes = None if needs_dq_kernel else fused.fit(spec, extras, Heads.of(spec, q, v))
    terms, dq_sum = preprocess(q, saved, fused=sizes is not None, planar=True)
    if sizes is not None:
        dq_sum, dk, dv = fused.differentiate(*call, terms, sizes, reads=reads, updates={"dq_gmem": dq_sum})
        dq, d_slopes, sums = postprocess(spec, q, extras, dq_sum, planar=True), None, None
    else:
        dq, d_slopes, sums = run_dq(*call, terms, reads)
        dk, dv = run_dkv(*call, terms, lists)
    d_bias = run_dbias(*call, terms) if options.wants_d_bias else None
    delta = terms if options.wants_delta else None
    return Gradients(dq, rounded(dk, k), rounded(dv, v), delta, d_slopes, d_bias, sums)
