"""Who competes, how each one is called, and what each one cannot run.

Frameworks and peers are imported where they are used: any peer may be absent, and neither the compiling
processes nor the report should wait for PyTorch to load.
"""

import dataclasses
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

from benchmarks import fla_peer, flex, vllm_peers
from benchmarks.row import Direction, Kind, Row

NO_PEERS = "jaxflash is compared with itself"
OTHER_KIND = "runs another kind of row"
_SPLIT_COUNTS = (1, 2, 4, 8, 16, 32, 64)  # flash-attn3-jax cannot choose its own.


@dataclasses.dataclass(frozen=True)
class Contender:
    name: str
    framework: Literal["jax", "torch"]
    module: str  # Must import for the contender to run.
    # (row, q, k, v, extras) -> output, on the framework's arrays.
    attend: Callable[..., Any]
    limits: Callable[[Row, Direction], str | None] | None = None
    takes: tuple[str, ...] = ()  # Those of `Row.options` that a peer's `attend` passes on.
    folds_mask: bool = False  # Whether `causal` is put into the bias as -inf, before the timing.
    kind: Kind = "plain"  # The only rows that a peer runs.
    # (row, q, extras) -> what `attend` finds as `extras["block_mask"]`, where that is built beforehand.
    block_mask: Callable[..., Any] | None = None
    caches_on_disk: bool = False  # Whether a peer's first call in one process shortens that in another.
    # (row, q, k, extras) -> more extras, which a PyTorch peer makes before the timing.
    prepare: Callable[..., dict[str, Any]] | None = None
    inexact: str | None = None  # Why a peer cannot be held to the allowed error.

    @property
    def ours(self) -> bool:
        return self.module == "jaxflash"

    def refusal(self, row: Row, direction: Direction) -> str | None:
        """Why this contender does not run the row, or None if it does."""
        if self.ours:
            return "leaves float32 to ampere" if row.float32 and self.name == "hopper" else None
        if not row.has_peers:
            return NO_PEERS
        if self.kind != row.kind:
            return OTHER_KIND
        if missing := [option for option in row.options if option not in self.takes]:
            return f"takes no {missing[0]}"
        try:
            importlib.import_module(self.module)
        except Exception as error:  # A build for another version of its framework can raise anything.
            return f"cannot be imported: {error}"
        return self.limits(row, direction) if self.limits else None


def _jaxflash(backend: str, row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
    import jaxflash

    if row.function:
        mask = extras["block_mask"] if row.function == "beforehand" else flex.mask_function(row, extras)
        return jaxflash.attention(
            q, k, v, mask=mask, score_mod=flex.score_function(row, extras), backend=backend
        )
    if row.latent:
        options = {"v_dim": row.dv, "causal": row.causal, "backend": backend, **extras}
        options |= {"block_size": 1, "block_counts": None, "assume_unique": True} if row.blocks else {}
        return (jaxflash.paged_attention if row.page_size else jaxflash.selection_attention)(
            q, k, v, **options
        )
    if row.blocks:
        return jaxflash.selection_attention(
            q, k, v, **extras, block_size=row.block_size, causal=row.causal, backend=backend
        )
    if row.page_size:
        return jaxflash.paged_attention(q, k, v, **extras, **keywords(row), backend=backend)
    attend = jaxflash.varlen_attention if row.packed else jaxflash.attention
    return attend(q, k, v, **extras, **keywords(row), backend=backend)


def keywords(row: Row) -> dict[str, Any]:
    """A plain or paged row's static options, as jaxflash and torch_bridge name them."""
    window = None if row.window_left is None else (row.window_left, None)
    band = {} if row.mask else {"causal": row.causal, "window": window}
    training = {} if row.page_size else {"dropout_rate": row.dropout, "deterministic": row.deterministic}
    return {"softcap": row.softcap, **band, **training}


def _sdpa(backend: str, row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.functional import scaled_dot_product_attention

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # Views: every backend reads strided tensors.
    with sdpa_kernel(getattr(SDPBackend, backend)):
        out = scaled_dot_product_attention(
            q, k, v, extras.get("bias"), row.dropout, row.causal, enable_gqa=row.heads != row.kv_heads
        )
    return out.transpose(1, 2)


_cudnn = partial(_sdpa, "CUDNN_ATTENTION")
_efficient = partial(_sdpa, "EFFICIENT_ATTENTION")


def _efficient_limits(row: Row, direction: Direction) -> str | None:
    return None if row.options or row.d > 256 else "competes with dropout, a bias, wide heads or float32 only"


def _math_limits(row: Row, direction: Direction) -> str | None:
    return None if row.float32 else "competes in float32 only"


def _folded_limits(row: Row, direction: Direction) -> str | None:
    return None if row.bias else "competes with a bias only"


def _cudnn_limits(row: Row, direction: Direction) -> str | None:
    if row.packed:
        return "PyTorch's varlen_attn does not use cuDNN"
    if row.chunk:
        return "SDPA aligns a causal mask with the first key"
    return None if row.window_left is None else "SDPA has no window"


def _cudnn_jax(row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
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


def _fa2(row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
    import torch

    if not (row.packed or row.chunk) and row.window_left is None:
        return _sdpa("FLASH_ATTENTION", row, q, k, v, extras)
    # The operator behind SDPA and `varlen_attn`. The latter would add a fill kernel to each call.
    starts, longest = extras.get("cu_seqlens_q"), max(row.lengths)
    left, right = _flash_window(row)
    return torch.ops.aten._flash_attention_forward(
        *(q, k, v, starts, starts, row.chunk or longest, longest),
        dropout_p=row.dropout,
        is_causal=row.causal,
        return_debug_mask=False,
        window_size_left=left,
        window_size_right=right,
    )[0]


def _fa2_limits(row: Row, direction: Direction) -> str | None:
    return None if row.d == row.dv else "needs one head dim for Q and V"


def _fa3(row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
    fa3 = importlib.import_module("fa3_fwd_interface")
    options = {"causal": row.causal, "softcap": row.softcap or 0.0}
    if row.packed:
        starts, longest = extras["cu_seqlens_q"], max(row.lengths)
        return fa3.flash_attn_varlen_func(q, k, v, starts, starts, longest, longest, **options)
    return fa3.flash_attn_func(q, k, v, **extras, **options)  # The extras are the descales, if any.


def _fa3_limits(row: Row, direction: Direction) -> str | None:
    if direction == "backward":
        return "built without a backward"
    if max(row.d, row.dv) > 256:
        return "takes head dims up to 256"
    return None if row.window_left is None else "built without windows"


def _fa3_jax(row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
    fa3 = importlib.import_module("flash_attn3_jax")
    options = {"is_causal": row.causal and row.window_left is None, "window_size": _flash_window(row)}
    if row.packed:
        longest = max(row.lengths)
        return fa3.flash_mha_varlen(
            q, k, v, extras["cu_seqlens_q"], max_seqlen_q=longest, max_seqlen_k=longest, **options
        )
    return fa3.flash_mha(q, k, v, **options)


def _fa3_paged(splits: int, row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
    cache = {"cache_seqlens": extras["kv_lengths"], "page_table": extras["page_table"]}
    return importlib.import_module("flash_attn3_jax").flash_mha_with_kvcache(
        q, k, v, **cache, is_causal=row.causal, window_size=_flash_window(row), num_splits=splits
    )


def _fa3_jax_limits(row: Row, direction: Direction) -> str | None:
    return None if row.d == row.dv == 128 else "built for head dim 128 only"


def _fa4(row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
    fa4 = importlib.import_module("flash_attn.cute")
    options = {"causal": row.causal, "window_size": (row.window_left, None), "softcap": row.softcap or 0.0}
    if row.packed:
        starts, longest = extras["cu_seqlens_q"], max(row.lengths)
        offsets = {"cu_seqlens_q": starts, "cu_seqlens_k": starts}
        return fa4.flash_attn_varlen_func(
            q, k, v, **offsets, max_seqlen_q=longest, max_seqlen_k=longest, **options
        )[0]
    return fa4.flash_attn_func(q, k, v, **options)[0]


def _fa4_limits(row: Row, direction: Direction) -> str | None:
    return None if max(row.d, row.dv) <= 256 else "takes head dims up to 256"


def _flash_window(row: Row) -> tuple[int, int]:
    """The row's window in FlashAttention's terms, where -1 leaves a side open."""
    return (-1, -1) if row.window_left is None else (row.window_left, 0 if row.causal else -1)


BACKENDS = {
    name: Contender(name, "jax", "jaxflash", partial(_jaxflash, name), block_mask=flex.jaxflash_block_mask)
    for name in ("hopper", "ampere", "portable")
}
PEERS = {
    peer.name: peer
    for peer in (
        Contender("fa3", "torch", "fa3_fwd_interface", _fa3, _fa3_limits, ("softcap", "fp8")),
        Contender("fa3-jax", "jax", "flash_attn3_jax", _fa3_jax, _fa3_jax_limits),
        Contender("fa4", "torch", "flash_attn.cute", _fa4, _fa4_limits, ("softcap",), caches_on_disk=True),
        Contender("cudnn", "torch", "torch", _cudnn, _cudnn_limits, ("dropout", "bias")),
        Contender("cudnn-jax", "jax", "jax", _cudnn_jax, _cudnn_jax_limits),
        Contender("fa2", "torch", "torch", _fa2, _fa2_limits, ("dropout",)),
        Contender(
            "efficient", "torch", "torch", _efficient, _efficient_limits, ("dropout", "bias", "float32")
        ),
        Contender("math", "torch", "torch", partial(_sdpa, "MATH"), _math_limits, ("float32",)),
        Contender("cudnn-folded", "torch", "torch", _cudnn, _folded_limits, ("bias",), folds_mask=True),
        Contender(
            "efficient-folded", "torch", "torch", _efficient, _folded_limits, ("bias",), folds_mask=True
        ),
        Contender(
            "flex",
            "torch",
            "torch",
            flex.torch_attention,
            kind="flex",
            block_mask=flex.torch_block_mask,
            caches_on_disk=True,
        ),
        Contender("fla", "torch", fla_peer.MODULE, fla_peer.attend, fla_peer.limits, kind="selection"),
        *(
            Contender(
                f"fa3-split{n}",
                "jax",
                "flash_attn3_jax",
                partial(_fa3_paged, n),
                _fa3_jax_limits,
                kind="paged",
            )
            for n in _SPLIT_COUNTS
        ),
        Contender(
            "flashmla",
            "torch",
            "torch",
            vllm_peers.flashmla,
            vllm_peers.flashmla_limits,
            ("fp8",),
            kind="latent",
            prepare=vllm_peers.flashmla_prepare,
        ),
        Contender(
            "flashmla-fp8",
            "torch",
            "torch",
            vllm_peers.flashmla_fp8,
            vllm_peers.flashmla_fp8_limits,
            ("fp8",),
            kind="latent",
            prepare=vllm_peers.flashmla_fp8_prepare,
            inexact="rounds the queries and the weights to e4m3",
        ),
        *(
            Contender(
                name,
                "torch",
                "torch",
                vllm_peers.fa3,
                partial(vllm_peers.fa3_limits, splits),
                kind="latent",
                prepare=partial(vllm_peers.fa3_prepare, splits),
            )
            # It chooses its own splits, but under CUDA graphs vLLM sets their most.
            for name, splits in (("vllm-fa3", 0), ("vllm-fa3-split32", 32))
        ),
    )
}


class Job(NamedTuple):
    contender: Contender
    row: Row
    direction: Direction

    @property
    def builds_block_mask(self) -> bool:
        """Whether one is built before the timing."""
        return self.row.function == "beforehand" and self.contender.block_mask is not None
