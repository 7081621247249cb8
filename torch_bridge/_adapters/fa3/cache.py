"""FlashAttention-3's call on a KV cache: flash-attn 2's, with packed tokens, chunks and `qv`."""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jaxflash import PagedPlan
from torch_bridge._adapters.fa3 import arguments, pieces
from torch_bridge._adapters.fa3.arguments import Sequences, Tuning
from torch_bridge._adapters.flash_attn import kvcache, new_tokens, pages, scheduling
from torch_bridge._adapters.flash_attn.arguments import Length, Names, check_axes, count_sequences
from torch_bridge._api.paged import paged_attention
from torch_bridge._runtime.arguments import number
from torch_bridge._runtime.distributed import is_wrapper

_PAGED_NAMES = kvcache.NAMES | {"q_lengths": "seqused_q", "plan.sm_margin": "sm_margin"}
_CONTIGUOUS_NAMES = _PAGED_NAMES | kvcache.CONTIGUOUS_NAMES


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    page_table: Tensor | None
    batch_idx: Tensor | None


class NewTokens(NamedTuple):
    """What a step writes, and its rotary embedding. `max_seqlen_q` bears on where the queries turn."""

    k: Any
    v: Any
    cu_seqlens: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    rotary_seqlens: Length | None
    max_seqlen_q: Length | None


def step(
    q: Tensor,
    qv: Tensor | None,
    cache: Cache,
    new: NewTokens,
    sequences: Sequences,
    metadata: PagedPlan | None,
    tuning: Tuning,
    options: dict[str, Any],
) -> Any:
    """Writes the new tokens and attends. `sequences.seqused_k` is where the keys end before that."""
    cu_q, _, used_q, held, starts, chunk = sequences
    arguments.check_side("cu_seqlens_q", cu_q, q=q)
    check_axes(pages.CACHE, k_cache=cache.k, v_cache=cache.v)
    if cache.page_table is not None and cache.batch_idx is not None:  # It chooses rows of the table.
        check_axes(pages.TABLE, page_table=cache.page_table)
        check_axes(("batch",), cache_batch_idx=cache.batch_idx)
        table, rows = cache.page_table, cache.batch_idx.long()
        rows = rows if rows.is_cpu else rows.clamp(0, len(table) - 1)  # An assert would end the process.
        cache = cache._replace(page_table=table[rows], batch_idx=None)
    with Names({"block_table": "page_table"}):
        table, room = kvcache.table_and_room(cache.page_table, cache.batch_idx, cache.k.shape[1])
    rotating = new.cos is not None or new.sin is not None
    kvcache.check_new_tokens(q, new.k, new.v, held, rotating, cu_q, new.cu_seqlens)
    if new.k is None and new.cu_seqlens is not None:
        raise ValueError("cu_seqlens_k_new describes k and v, but the call has none.")
    like, batch = q, count_sequences(q, cu_q)
    held = room if held is None else held
    used_q, lengths, starts, first = arguments.optional_lengths(
        batch, seqused_q=used_q, cache_seqlens=held, cache_leftpad=starts, rotary_seqlens=new.rotary_seqlens
    )
    plan, k, v, v_dim = scheduling.plan_for(q, batch, metadata, tuning.num_splits), new.k, new.v, None
    if qv is None:
        keys, values = pages.usable("k_cache", cache.k), pages.usable("v_cache", cache.v)
    else:
        with Names({"k": "k_cache", "v": "v_cache"}):
            arguments.check_halves(cache.k, cache.v)
            q, v_dim = arguments.latent_queries(q, qv, cache.k, cache.v), cache.v.shape[-1]
        keys, values = _latents(cache.k, cache.v), None
        if k is not None:
            arguments.check_halves(k, v)
            k, v = torch.cat([v, k], -1), None

    with Names(_CONTIGUOUS_NAMES if cache.page_table is None else _PAGED_NAMES):
        call = options | {"k_pages": keys, "v_pages": values, "v_dim": v_dim, "page_table": table}
        call |= {"cu_seqlens_q": cu_q, "kv_starts": starts, "kv_lengths": lengths}
        in_pieces, result = chunk or used_q is not None, None
        if k is not None:
            advancing = rotating and (chunk > 0 or _advances(q, new.max_seqlen_q, room, options))
            turning = new_tokens.Turning(new.cos, new.sin, new.interleaved, advancing, first, v_dim or 0)
            write = new_tokens.Write(k, v, new.cu_seqlens, turning)
            if not (in_pieces or tuning.sm_margin):
                result = new_tokens.in_one_step(q, write, call | {"plan": plan})
            if result is None:
                with Names({} if new.cu_seqlens is None else {"cu_seqlens_q": "cu_seqlens_k_new"}):
                    q, call = new_tokens.append(q, write, call)
            _write_back(cache, keys, values)
        if in_pieces:
            q, plan, call = _in_pieces(q, used_q, chunk, room, plan, call)
        if result is None:
            result = paged_attention(q, plan=arguments.with_margin(plan, tuning.sm_margin, q, call), **call)
    return arguments.results(result, like)


def _advances(q: Tensor, max_seqlen_q: Length | None, room: int, options: dict[str, Any]) -> bool:
    """Whether the call is causal or local. FlashAttention-3 opens a side of a window that can hide no key."""
    left, right = options["window"] or (None, None)
    if options["causal"] or (q.ndim == 4 and q.shape[1] == 1) or (left is not None and left < room - 1):
        return True
    if right is None:
        return False
    if q.ndim == 3 and max_seqlen_q is None:
        raise ValueError("With packed queries, rotary embedding and a right window, pass max_seqlen_q.")
    return right < (q.shape[1] if q.ndim == 4 else number("max_seqlen_q", max_seqlen_q)) - 1


def _in_pieces(
    q: Tensor, used_q: Length | None, chunk: int, room: int, plan: PagedPlan | None, call: dict[str, Any]
) -> tuple[Tensor, PagedPlan | None, dict[str, Any]]:
    """The same call on the pieces of its sequences, each of which has all of its sequence's pages."""
    cu_q, starts, ends = call["cu_seqlens_q"], call["kv_starts"], call["kv_lengths"]
    if q.ndim == 4 and q.shape[1] == 1 and used_q is None:
        pieces.check(1, room, None, kv_starts=starts, kv_lengths=ends)
        return q, plan, call | {"kv_starts": pieces.last_chunk(q, starts, ends, chunk)}
    q, cu_q = arguments.packed("cu_seqlens_q", q, cu_q)
    pieces.check(q.shape[0], room, used_q, cu_seqlens_q=cu_q, kv_starts=starts, kv_lengths=ends)
    cut, batch, table = (
        pieces.cut(q, cu_q, used_q, starts, ends, chunk),
        cu_q.shape[0] - 1,
        call["page_table"],
    )
    if plan is not None:
        plan = PagedPlan(pieces.rows("plan", plan.splits, cut, batch), plan.num_splits, plan.sm_margin)
    if table is None and call["k_pages"].shape[0] < batch:
        raise ValueError(f"The call has {batch} sequences, but k_pages has {call['k_pages'].shape[0]} slots.")
    table = cut.sequence if table is None else pieces.rows("page_table", table, cut, batch)
    places = {"cu_seqlens_q": cut.cu_seqlens_q, "kv_starts": cut.kv_starts, "kv_lengths": cut.kv_lengths}
    return q, plan, call | places | {"page_table": table} | pieces.descales(call, cut, batch)


def _latents(k_cache: Tensor, v_cache: Tensor) -> Tensor:
    """The latent cache `[v, k]`. Engines keep just that, and pass its two parts. Any other pair is copied."""
    if torch.compiler.is_compiling() or is_wrapper(k_cache):
        return torch.cat([v_cache, k_cache], -1)
    if _lie_side_by_side(v_cache, k_cache):
        shape = *v_cache.shape[:-1], v_cache.shape[-1] + k_cache.shape[-1]
        return pages.usable("the latent cache", v_cache.as_strided(shape, v_cache.stride()).view(shape))
    warnings.warn(
        "Each call with qv copies a whole cache, unless v_cache and k_cache are the first and the last "
        "columns of one tensor.",
        stacklevel=4,
    )
    return torch.cat([v_cache, k_cache], -1)


def _lie_side_by_side(left: Tensor, right: Tensor) -> bool:
    return (
        left.untyped_storage().data_ptr() == right.untyped_storage().data_ptr()
        and left.storage_offset() + left.shape[-1] == right.storage_offset()
        and left.stride(-1) == right.stride(-1) == 1
        and all([left.stride(axis) == right.stride(axis) or left.shape[axis] == 1 for axis in range(3)])
    )


def _write_back(cache: Cache, keys: Tensor, values: Tensor | None) -> None:
    if values is None:
        if not (torch.compiler.is_compiling() or is_wrapper(keys)) and keys.data_ptr() == cache.v.data_ptr():
            return
        values, keys = keys.tensor_split((cache.v.shape[-1],), -1)
    kvcache.write_back(cache.k, keys)
    kvcache.write_back(cache.v, values)
