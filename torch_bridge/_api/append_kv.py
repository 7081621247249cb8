"""`append_kv` on tensors."""

from typing import Any

import torch

from torch_bridge._private_torch import is_differentiated
from torch_bridge._runtime import custom_ops, serving
from torch_bridge._runtime.arguments import Integers, Reals, common_device
from torch_bridge._runtime.autograd import without_derivative


def append_kv(
    k: torch.Tensor,
    v: torch.Tensor | None,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor | None,
    page_table: Integers | None = None,
    kv_lengths: Integers | None = None,
    *,
    cu_seqlens_q: Integers | None = None,
    kv_starts: Integers | None = None,
    slots: Integers | None = None,
    q: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    rotary_interleaved: bool = False,
    rotary_first_column: int = 0,
    positions: Integers | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
) -> Any:
    """`jaxflash.append_kv` on tensors, which describes the options. It updates the cache in place.

    The call is ordered on the current stream, and has no derivative.

    Args:
        k: `[sequences, new, kv_heads, dim]`, or packed as `[tokens, kv_heads, dim]`.
        v: the same with `v_dim`. None for a latent cache.
        k_pages: `[pages, page_size, kv_heads, dim]`.
        v_pages: the same with `v_dim`. None if `k_pages` is the fused `[2, pages, ...]`, or latent.
        page_table: `[sequences, pages]`, or for a contiguous cache `[sequences]` or None.
        kv_lengths: `[sequences]`. How many keys each has, the new ones included.
        slots: in place of those two, each token's `page * page_size + row`. A negative one skips it.

    Returns:
        `(k_pages, v_pages)`, the very tensors that were given. With `q`, the rotated queries follow as a
        third, in a new tensor.
    """
    arguments = dict(
        k=k,
        v=v,
        k_pages=k_pages,
        v_pages=v_pages,
        page_table=page_table,
        kv_lengths=kv_lengths,
        cu_seqlens_q=cu_seqlens_q,
        kv_starts=kv_starts,
        slots=slots,
        q=q,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved,
        rotary_first_column=rotary_first_column,
        positions=positions,
        k_descale=k_descale,
        v_descale=v_descale,
    )
    common_device(k=k, k_pages=k_pages)
    if custom_ops.is_watched(k) and not is_differentiated(q):
        rotated = custom_ops.append(arguments)
    else:
        rotated = without_derivative("append_kv", serving.append, arguments)
    return (k_pages, v_pages) if q is None else (k_pages, v_pages, rotated)
