"""Asks which kernel set a call would run on."""

from typing import Any

import jax
import numpy as np

from jaxflash._api.attention import dense_call, packed_call
from jaxflash._api.checks.arguments import latent_values
from jaxflash._api.paged import paged_call
from jaxflash._api.selection import arrange_selected, selection_call
from jaxflash._base.promotion import standard_promotion
from jaxflash._core.spec import Backend
from jaxflash._kernels import backends, devices
from jaxflash._transforms.jit import arrange, arrange_paged
from jaxflash._transforms.primitive import flatten_batch


def backend_for(q: Any, k: Any, v: Any, *cu_seqlens: Any, **options: Any) -> Backend:
    """The kernel set that `attention`, or with offsets `varlen_attention`, picks for these arguments.

    With a cache, its `page_table` and `kv_lengths`, it answers for `paged_attention`. Without a cache, but
    with the keyword `block_indices`, it answers for `selection_attention`.

    Nothing is compiled or run, and a `jax.ShapeDtypeStruct` may stand for any array. The answer is
    for the device that holds q, or else for the default device. It raises where the call would.
    """
    return choice_for(q, k, v, *cu_seqlens, **options).backend


def choice_for(q: Any, k: Any, v: Any, *cu_seqlens: Any, **options: Any) -> backends.Choice:
    """`backend_for`, with the reason if a GPU does not get its best kernels."""
    options.pop("return_lse", None)
    if len(cu_seqlens) == 2 and np.ndim(k) > 3:
        options, cu_seqlens = options | dict(zip(("page_table", "kv_lengths"), cu_seqlens, strict=True)), ()
    check: Any = packed_call if cu_seqlens or "cu_seqlens_q" in options else dense_call
    prepare: Any = arrange
    if "page_table" in options:
        check, prepare = paged_call, arrange_paged
    else:
        v, options["latent"] = latent_values(k, v, options.pop("v_dim", None))
        if "block_indices" in options:
            check, prepare = selection_call, arrange_selected
            cu_seqlens = options.pop("block_indices"), options.pop("block_counts", None), *cu_seqlens
    spec, *operands = check(q, k, v, *cu_seqlens, **options)
    with standard_promotion():
        shapes = jax.eval_shape(lambda *operands: flatten_batch(prepare(spec, *operands)), *operands)
    if isinstance(q, jax.Array) and not isinstance(q, jax.core.Tracer):
        target = devices.target_of(next(iter(q.devices())))
    else:
        target = devices.current_target()
    return backends.choose_for_xla(target, spec, *shapes)
