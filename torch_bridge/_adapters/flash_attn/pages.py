"""Keys and values that lie in a cache, as the varlen and the kvcache calls take them."""

import warnings
from typing import Any

import torch

from jaxflash._api.paged import paged_call
from torch_bridge._adapters.flash_attn import arguments
from torch_bridge._adapters.flash_attn.arguments import Names
from torch_bridge._api.paged import paged_attention
from torch_bridge._runtime.arguments import StandIns
from torch_bridge._runtime.distributed import is_wrapper
from torch_bridge._runtime.transport import direct_gpu, reason_to_copy

CACHE = "blocks", "block_size", "kv_heads", "dim"
TABLE = "batch", "blocks"
_NAMES = {"k_pages": "k", "v_pages": "v", "page_table": "block_table"}


def usable(name: str, cache: torch.Tensor) -> torch.Tensor:
    """The cache itself if the kernels can use it where it lies, or else a copy."""
    if torch.compiler.is_compiling() or is_wrapper(cache) or (reason := reason_to_copy(cache)) is None:
        return cache
    warnings.warn(f"Each call copies a whole cache, because {name} {reason}.", stacklevel=2)
    return cache.clone(memory_format=torch.contiguous_format)


def key_counts(
    k: torch.Tensor,
    v: torch.Tensor,
    block_table: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    seqused_k: torch.Tensor | None = None,
) -> torch.Tensor:
    """Checks the paged arguments of a varlen call, and returns how many keys each sequence has."""
    arguments.check_axes(CACHE, k=k, v=v)
    arguments.check_axes(TABLE, block_table=block_table)
    offsets = {"cu_seqlens_q": cu_seqlens_q} | ({"cu_seqlens_k": cu_seqlens_k} if seqused_k is None else {})
    arguments.check_axes(arguments.OFFSETS, **offsets)
    for name, x in offsets.items():
        if x.shape[0] != block_table.shape[0] + 1:
            raise ValueError(
                f"{name} describes {x.shape[0] - 1} sequences, but block_table has {block_table.shape[0]}."
            )
    return arguments.summable("cu_seqlens_k", cu_seqlens_k).diff() if seqused_k is None else seqused_k


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, block_table: torch.Tensor, **options: Any
) -> Any:
    with Names(_NAMES):
        return paged_attention(q, usable("k", k), usable("v", v), block_table, **options)


def as_slots(k: torch.Tensor, v: torch.Tensor | None, cu_seqlens_k: Any, seqused_k: Any) -> dict[str, Any]:
    """Dense or packed keys as a contiguous cache, in the arguments of `paged_attention`.

    Packed sequences all lie in one slot, each from its own start. v is None for latents.
    """
    if cu_seqlens_k is None:
        lengths = k.new_full(k.shape[:1], k.shape[1], dtype=torch.int32) if seqused_k is None else seqused_k
        places = {"page_table": None, "kv_lengths": lengths}
    else:
        starts, ends = cu_seqlens_k[:-1], cu_seqlens_k[1:]
        ends = (
            ends if seqused_k is None else ends.minimum(starts + arguments.summable("seqused_k", seqused_k))
        )
        places = {"page_table": torch.zeros_like(starts), "kv_starts": starts, "kv_lengths": ends}
    return places | {"k_pages": _as_cache(k), "v_pages": None if v is None else _as_cache(v)}


def _as_cache(x: torch.Tensor) -> torch.Tensor:
    x = x[None] if x.ndim == 3 else x
    if torch.compiler.is_compiling():  # The transport is not known yet.
        return x.contiguous()
    if direct_gpu(x.device) is None:  # Over DLPack, each size of a cache compiles.
        x = torch.nn.functional.pad(x, (0, 0, 0, 0, 0, (1 << (x.shape[1] - 1).bit_length()) - x.shape[1]))
    return x.clone(memory_format=torch.contiguous_format) if reason_to_copy(x) else x


def gather(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, block_table: torch.Tensor, options: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Copies each sequence's pages into packed k and v, with their offsets. Paged calls have no dropout."""
    if block_table.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"block_table must hold int32 or int64, but has dtype {block_table.dtype}.")
    if k.shape[:2] != v.shape[:2]:
        raise ValueError(f"k and v must have the same blocks, but are {tuple(k.shape)} and {tuple(v.shape)}.")
    if not torch.compiler.is_compiling() and arguments.is_read_on_host(block_table):
        given = {name: x for name, x in options.items() if name != "return_lse"}
        with Names(_NAMES):
            paged_call(**StandIns().replace(q=q, k_pages=k, v_pages=v, page_table=block_table, **given))
    ids = block_table.clamp(0, k.shape[0] - 1).to(k.device)  # An unused entry may hold anything.
    offsets = torch.arange(ids.shape[0] + 1, dtype=torch.int32, device=k.device) * (ids.shape[1] * k.shape[1])
    return k[ids].flatten(0, 2), v[ids].flatten(0, 2), offsets
