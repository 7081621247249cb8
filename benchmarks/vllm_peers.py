"""FlashMLA and FlashAttention-3 as vLLM 0.36 builds and calls them, as peers on the latent rows.

Only their libraries are loaded, from the `vllm` package on the path, which is never imported. A peer's
`prepare` does what an engine does once for all layers: it schedules, and turns indices into the cache's rows.
"""

import functools
import importlib.util
from pathlib import Path
from typing import Any

from benchmarks.row import Direction, Row

_FLASHMLA = "_flashmla_C"
_FLASHMLA_FP8 = "_flashmla_extension_C"
_FA3 = "vllm_flash_attn/_vllm_fa3_C"
_MANY_QUERIES = 1024  # So many fill the GPU without splits.


@functools.cache
def _operators(library: str) -> Any:
    import torch

    package = importlib.util.find_spec("vllm")
    if package is None or not package.submodule_search_locations:
        raise ImportError("No module named 'vllm'")
    torch.ops.load_library(str(Path(package.submodule_search_locations[0], f"{library}.abi3.so")))
    return getattr(torch.ops, Path(library).name)


def _refusal(library: str, direction: Direction) -> str | None:
    if direction == "backward":
        return "has no backward"
    try:
        _operators(library)
    except (ImportError, OSError) as error:
        return f"cannot be imported: {error}"
    return None


def _cache_rows(row: Row, extras: Any) -> Any:
    """`[sequences, q_len, choices]`: where each chosen token lies among all the rows of the keys."""
    indices = extras["block_indices"][:, :, 0]
    if not row.page_size:
        return indices
    pages = extras["page_table"].gather(1, (indices // row.page_size).flatten(1).long())
    return pages.view(indices.shape) * row.page_size + indices % row.page_size


def flashmla_limits(row: Row, direction: Direction) -> str | None:
    return (
        "leaves a dense fp8 cache to flashmla-fp8"
        if row.fp8 and not row.blocks
        else _refusal(_FLASHMLA, direction)
    )


def flashmla_prepare(row: Row, q: Any, k: Any, extras: Any) -> dict[str, Any]:
    """A decode kernel that is given no schedule makes one, and returns it."""
    made: dict[str, Any] = {"schedule": (None, None)}
    if row.blocks:
        made["rows"] = _cache_rows(row, extras)
        if not row.fp8:
            return made
        made["cache"] = _in_flashmla_format(row, k, extras["k_descale"])
    return made | {"schedule": _flashmla(row, q, k, extras | made)[2:]}


def _in_flashmla_format(row: Row, k: Any, descale: Any) -> Any:
    """The same values in 656 bytes a token: 512 in e4m3, a descale for each 128 of them, and 64 in bf16."""
    import torch

    descales, rotary = descale.repeat(*k.shape[:-1], 4), (k[..., row.dv :].float() * descale).bfloat16()
    return torch.cat([x.view(torch.uint8) for x in (k[..., : row.dv], descales, rotary)], -1)


def flashmla(row: Row, q: Any, k: Any, v: None, extras: Any) -> Any:
    return _flashmla(row, q, k, extras)[0].view(*q.shape[:-1], row.dv)


def _flashmla(row: Row, q: Any, k: Any, extras: Any) -> Any:
    """Its sparse decode reads fp8 only. On a cache in bf16, vLLM calls the sparse prefill instead."""
    operators, scale, schedule = _operators(_FLASHMLA), row.d**-0.5, extras["schedule"]
    if not row.blocks:
        cache = extras["kv_lengths"], extras["page_table"]
        return operators.dense_decode_fwd(q, k, row.dv, *cache, scale, row.causal, *schedule, None)
    if row.fp8:
        cache = extras["cache"], extras["rows"]
        return operators.sparse_decode_fwd(q, *cache, None, None, *schedule, None, None, None, row.dv, scale)
    flat = q.flatten(0, 1), k.flatten(0, 1), extras["rows"].view(-1, 1, row.blocks)
    return operators.sparse_prefill_fwd(*flat, scale, row.dv, None, None, None)


def flashmla_fp8_limits(row: Row, direction: Direction) -> str | None:
    return (
        _refusal(_FLASHMLA_FP8, direction) if row.fp8 and not row.blocks else "reads a dense fp8 cache only"
    )


def flashmla_fp8_prepare(row: Row, q: Any, k: Any, extras: Any) -> dict[str, Any]:
    """This kernel takes the queries in e4m3 too. Quantising them is not timed."""
    descale = q.abs().max().float().view(1) / 448
    schedule = _operators(_FLASHMLA_FP8).get_mla_decoding_metadata_dense_fp8
    return {
        "q": (q / descale).to(k.dtype),
        "q_descale": descale,
        "schedule": schedule(extras["kv_lengths"], row.q_len * row.heads, 1),
    }


def flashmla_fp8(row: Row, q: Any, k: Any, v: None, extras: Any) -> Any:
    return _operators(_FLASHMLA_FP8).fwd_kvcache_mla_fp8(
        *(extras["q"], k, row.dv, extras["kv_lengths"], extras["page_table"], row.d**-0.5, row.causal),
        *(*extras["schedule"], extras["q_descale"], extras["k_descale"]),
    )[0]


def fa3_limits(splits: int, row: Row, direction: Direction) -> str | None:
    if row.d - row.dv != 64:
        return "needs 64 columns of the keys that are no values"
    return "splits decode only" if splits and not row.page_size else _refusal(_FA3, direction)


def fa3_prepare(splits: int, row: Row, q: Any, k: Any, extras: Any) -> dict[str, Any]:
    """In a sparse row each query is a sequence of its own, whose pages are the tokens that it chose."""
    import torch

    if row.blocks:
        table = _cache_rows(row, extras).flatten(0, 1)
        lengths, q_len, page_size, longest = table.new_full((len(table),), row.blocks), 1, 1, row.blocks
    else:
        table, lengths = extras["page_table"], extras["kv_lengths"]
        q_len, page_size, longest = row.q_len, k.shape[1], max(row.lengths)
    starts, schedule = q_len * torch.arange(len(table) + 1, dtype=torch.int32, device=q.device), None
    if len(table) >= _MANY_QUERIES:
        splits = 1
    else:
        schedule = _operators(_FA3).get_scheduler_metadata(
            *(len(table), q_len, longest, row.heads, 1, row.d - row.dv, row.dv, q.dtype, lengths, starts),
            *(None, None, None, None, page_size, 0, True, -1, -1, False, splits, None, 0),
        )
    keywords = dict(cu_seqlens_q=starts, seqused_k=lengths, max_seqlen_q=q_len, max_seqlen_k=longest)
    keywords.update(page_table=table, scheduler_metadata=schedule, num_splits=splits)
    keywords.update(softmax_scale=row.d**-0.5, is_causal=True, window_size_left=-1, window_size_right=-1)
    keywords.update(softcap=0.0, is_rotary_interleaved=True, sm_margin=0, cp_world_size=1, cp_rank=0)
    queries, pages = q.flatten(0, 1), k.view(-1, page_size, 1, row.d)
    keywords.update(q=queries[..., row.dv :], q_v=queries[..., : row.dv])
    keywords.update(k=pages[..., row.dv :], v=pages[..., : row.dv])
    return {"arguments": [keywords.get(x.name) for x in _operators(_FA3).fwd.default._schema.arguments]}


def fa3(row: Row, q: Any, k: Any, v: None, extras: Any) -> Any:
    return _operators(_FA3).fwd(*extras["arguments"])[0].view(*q.shape[:-1], row.dv)
