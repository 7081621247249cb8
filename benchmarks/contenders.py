"""Who competes, how each one is called, and what each one cannot run.

Frameworks and peers are imported where they are used: any peer may be absent, and neither the compiling
processes nor the report should wait for PyTorch to load.
"""

import dataclasses
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from benchmarks.rows import Direction, Row


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    framework: Literal["jax", "torch"]
    module: str  # Must import for the contender to run.
    # (row, q, k, v, cu_seqlens) -> output, on the framework's arrays. Dense rows ignore `cu_seqlens`.
    attend: Callable[..., Any]
    limits: Callable[[Row, Direction], str | None] | None = None

    @property
    def ours(self) -> bool:
        return self.module == "jaxflash"

    def refusal(self, row: Row, direction: Direction) -> str | None:
        """Why this contender does not run the row, or None if it does."""
        if self.ours:
            return None
        try:
            importlib.import_module(self.module)
        except Exception as error:  # A build for another version of its framework can raise anything.
            return f"cannot be imported: {error}"
        return self.limits(row, direction) if self.limits else None


def _jaxflash(backend: str, row: Row, q: Any, k: Any, v: Any, cu_seqlens: Any) -> Any:
    import jaxflash

    window = None if row.window_left is None else (row.window_left, None)
    options: dict[str, Any] = {"causal": row.causal, "window": window, "backend": backend}
    if row.packed:
        return jaxflash.varlen_attention(q, k, v, cu_seqlens, **options)
    return jaxflash.attention(q, k, v, **options)


def _sdpa(backend: str, row: Row, q: Any, k: Any, v: Any) -> Any:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # Views: both backends read strided tensors.
    with sdpa_kernel(getattr(SDPBackend, backend)):
        out = scaled_dot_product_attention(
            q, k, v, is_causal=row.causal, enable_gqa=row.heads != row.kv_heads
        )
    return out.transpose(1, 2)


def _cudnn(row: Row, q: Any, k: Any, v: Any, cu_seqlens: Any) -> Any:
    return _sdpa("CUDNN_ATTENTION", row, q, k, v)


def _cudnn_limits(row: Row, direction: Direction) -> str | None:
    if row.packed:
        return "PyTorch's varlen_attn does not use cuDNN"
    return None if row.window_left is None else "SDPA has no window"


def _cudnn_jax(row: Row, q: Any, k: Any, v: Any, cu_seqlens: Any) -> Any:
    import jax

    assert row.window_left is not None
    return jax.nn.dot_product_attention(
        q, k, v, is_causal=True, local_window_size=(row.window_left, 0), implementation="cudnn"
    )


def _cudnn_jax_limits(row: Row, direction: Direction) -> str | None:
    if row.packed:
        return "jax.nn has no packed form"
    return (
        None if row.causal and row.window_left is not None else "stands in for cudnn on causal windows only"
    )


def _fa2(row: Row, q: Any, k: Any, v: Any, cu_seqlens: Any) -> Any:
    import torch

    if not row.packed and row.window_left is None:
        return _sdpa("FLASH_ATTENTION", row, q, k, v)
    # The operator behind SDPA and `varlen_attn`. The latter would add a fill kernel to each call.
    starts, longest = cu_seqlens if row.packed else None, max(row.lengths)
    left, right = _flash_window(row)
    return torch.ops.aten._flash_attention_forward(
        *(q, k, v, starts, starts, longest, longest),
        dropout_p=0.0,
        is_causal=row.causal,
        return_debug_mask=False,
        window_size_left=left,
        window_size_right=right,
    )[0]


def _fa2_limits(row: Row, direction: Direction) -> str | None:
    return None if row.d == row.dv else "needs one head dim for Q and V"


def _fa3(row: Row, q: Any, k: Any, v: Any, cu_seqlens: Any) -> Any:
    fa3 = importlib.import_module("fa3_fwd_interface")
    if row.packed:
        longest = max(row.lengths)
        return fa3.flash_attn_varlen_func(
            q, k, v, cu_seqlens, cu_seqlens, longest, longest, causal=row.causal
        )
    return fa3.flash_attn_func(q, k, v, causal=row.causal)


def _fa3_limits(row: Row, direction: Direction) -> str | None:
    if direction == "backward":
        return "built without a backward"
    return None if row.window_left is None else "built without windows"


def _fa3_jax(row: Row, q: Any, k: Any, v: Any, cu_seqlens: Any) -> Any:
    fa3 = importlib.import_module("flash_attn3_jax")
    options = {"is_causal": row.causal and row.window_left is None, "window_size": _flash_window(row)}
    if row.packed:
        longest = max(row.lengths)
        return fa3.flash_mha_varlen(
            q, k, v, cu_seqlens, max_seqlen_q=longest, max_seqlen_k=longest, **options
        )
    return fa3.flash_mha(q, k, v, **options)


def _fa3_jax_limits(row: Row, direction: Direction) -> str | None:
    return None if row.d == row.dv == 128 else "built for head dim 128 only"


def _flash_window(row: Row) -> tuple[int, int]:
    """The row's window in FlashAttention's terms, where -1 leaves a side open."""
    return (-1, -1) if row.window_left is None else (row.window_left, 0 if row.causal else -1)


BACKENDS = {
    name: Contender(name, "jax", "jaxflash", partial(_jaxflash, name)) for name in ("hopper", "portable")
}
PEERS = {
    peer.name: peer
    for peer in (
        Contender("fa3", "torch", "fa3_fwd_interface", _fa3, _fa3_limits),
        Contender("fa3-jax", "jax", "flash_attn3_jax", _fa3_jax, _fa3_jax_limits),
        Contender("cudnn", "torch", "torch", _cudnn, _cudnn_limits),
        Contender("cudnn-jax", "jax", "jax", _cudnn_jax, _cudnn_jax_limits),
        Contender("fa2", "torch", "torch", _fa2, _fa2_limits),
    )
}
