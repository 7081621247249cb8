"""Puts these kernels behind PyTorch's own flash attention operators.

The public functions below have the schemas of the `aten` operators that they replace, and run beneath
autograd. `torch.compile` knows those operators by their meta kernels alone, so every result is allocated
here, with the strides that these predict.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import register_flash_attention_impl

from torch_bridge._adapters import no_autograd
from torch_bridge._adapters.flash_attn import arguments, pages, probabilities, results, scheduling
from torch_bridge._adapters.sdpa import dropout_state, dtensors, priority
from torch_bridge._private_torch import destroy_library
from torch_bridge._runtime import serving
from torch_bridge._runtime.arguments import result_dtype
from torch_bridge._runtime.distributed import refuse_context_parallel


def register_sdpa() -> None:
    """Makes "pallas" known to `torch.nn.attention`, without activating it.

    After `torch.nn.attention.activate_flash_attention_impl("pallas")`, these kernels serve every call of
    `scaled_dot_product_attention` and `varlen_attn` that PyTorch's flash backend can take, until
    `restore_flash_attention_impl()`.
    """
    register_flash_attention_impl("pallas", register_fn=override)


@dataclasses.dataclass(frozen=True)
class Override:
    changes: contextlib.ExitStack

    def remove(self) -> None:
        self.changes.close()


def override(dispatch_key: str = "CUDA") -> Override:
    kernels: dict[str, Any] = {
        "_flash_attention_forward": flash_forward,
        "_flash_attention_backward": flash_backward,
        "_scaled_dot_product_flash_attention": sdpa_forward,
        "_scaled_dot_product_flash_attention_backward": sdpa_backward,
    }
    if "quantized" in torch.ops.aten._flash_attention_forward.overloads():  # From torch 2.11 on.
        kernels["_flash_attention_forward.quantized"] = flash_forward
        kernels["_scaled_dot_product_flash_attention.quantized"] = sdpa_quantized
    if hasattr(torch.ops.aten, "_flash_attention_forward_no_dropout_inplace"):  # From torch 2.12 on.
        kernels["_flash_attention_forward_no_dropout_inplace"] = flash_forward_into
    with contextlib.ExitStack() as changes:
        changes.callback(dropout_state.spoil_waiting_states)
        library = torch.library.Library("aten", "IMPL", dispatch_key)
        changes.callback(destroy_library, library)
        for name, kernel in kernels.items():
            # Between two graphs of a compiled function, Dynamo would try to trace the kernel.
            library.impl(name, torch.compiler.disable(kernel))
        _guard_gradients(changes, f"Autograd{dispatch_key}")
        dtensors.take_over(changes)
        priority.put_flash_first(changes)
        return Override(changes.pop_all())


def _guard_gradients(changes: contextlib.ExitStack, dispatch_key: str) -> None:
    """Refuses gradients while tracing too, since a compiled forward cannot tell that a backward follows."""
    stock = torch.library.get_kernel(torch.ops.aten._flash_attention_forward.default, dispatch_key)

    @torch.compiler.disable
    def guarded(keys: torch.DispatchKeySet, *args: Any, **options: Any) -> Any:
        _refuse_gradients(args[:3], [options.get(x) for x in ("seqused_k", "alibi_slopes", "block_table")])
        return stock.call_boxed(keys, *args, **options)

    library = torch.library.Library("aten", "IMPL", dispatch_key)
    changes.callback(destroy_library, library)
    library.impl("_flash_attention_forward", guarded, with_keyset=True)


def flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *descales: Tensor | None,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`(out, lse, rng_state, unused, debug_mask)`, for `[batch, seq, heads, dim]` or packed tensors.

    With `block_table`, key and value are `[pages, page_size, kv_heads, dim]`. The `.quantized` overload adds
    the descales of q, k and v.
    """
    _check(query, cum_seq_q, cum_seq_k if block_table is None else cum_seq_q)
    _refuse_gradients((query, key, value), (seqused_k, alibi_slopes, block_table))
    options: dict[str, Any] = {"scale": scale, "alibi_slopes": alibi_slopes}
    options |= arguments.descale_options(query, *descales or (None, None, None))
    options |= _band(is_causal, window_size_left, window_size_right)
    *batch, rows, heads, _ = query.shape
    out = _new_output(query, value) if out is None else out
    lse = query.new_empty((*batch, heads, rows), dtype=torch.float32)
    rng_state = dropout_state.new_state(query, dropout_p)

    pageable = not (dropout_p or return_debug_mask)
    if block_table is not None and not pageable:
        raise ValueError("A call with block_table has neither dropout nor a debug mask.")
    if block_table is not None or (num_splits == 1 and pageable):
        options |= _as_cache(key, value, cum_seq_q, cum_seq_k, seqused_k, block_table)
        options["plan"] = scheduling.plan_for(query, len(options["kv_lengths"]), None, num_splits or 0)
        # PyTorch promises that with one split a sequence's bits do not depend on the rest of the batch.
        options |= {"q": query, "cu_seqlens_q": cum_seq_q, "batch_invariant": num_splits == 1}
        for buffer, result in zip((out, lse.mT), serving.attend(options), strict=True):
            buffer.copy_(result)
    else:
        options |= _packing_and_dropout(cum_seq_q, cum_seq_k, dropout_p, rng_state) | {
            "kv_lengths": seqused_k
        }
        if seqused_k is not None and cum_seq_q is None:
            options["q_offset"] = seqused_k.clamp(0, key.shape[1]) - query.shape[1]
        no_autograd.forward(query, key, value, into=(out, lse.mT), **options)
    debug_mask = _debug_mask(query, key, max_q, max_k, options) if return_debug_mask else out.new_empty(0)
    return out, lse, rng_state, rng_state.new_empty(()), debug_mask


def flash_forward_into(
    out: Tensor, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **options: Any
) -> Tensor:
    """`flash_forward` that writes into `out`, and returns the lse alone."""
    results.check_like("out", out, (*query.shape[:-1], value.shape[-1]), result_dtype(query), query.device)
    results.check_buffer("out", out, out, value.shape[-1])
    return flash_forward(query, key, value, *rest, **options, out=out)[1]


def flash_backward(
    grad_out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """`(dq, dk, dv)`."""
    if grad_out is None:
        return None, None, None
    _check(query, cum_seq_q, cum_seq_k)
    if dropout_p:
        refuse_context_parallel(
            "dropout would give wrong gradients: each step of the ring draws a key, and only the last "
            "reaches the backward. Pass dropout_p=0."
        )
    options = _packing_and_dropout(cum_seq_q, cum_seq_k, dropout_p, rng_state)
    options |= {"scale": scale, "d_lse": None if grad_logsumexp is None else grad_logsumexp.mT}
    options |= _band(is_causal, window_size_left, window_size_right)
    gradients = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
    no_autograd.backward(query, key, value, out, logsumexp.mT, grad_out, into=gradients, **options)
    return gradients


def sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    descales: Sequence[Tensor | None] = (),
    scale: float | None = None,
) -> tuple[Any, ...]:
    """`flash_forward` for `[batch, heads, seq, dim]`. The offsets and lengths follow the lse."""
    q, k, v = _swap_heads(query, key, value)
    lengths = None, None, q.shape[1], k.shape[1]
    options = dropout_p, is_causal, return_debug_mask
    out, lse, *rest = flash_forward(q, k, v, *lengths, *options, *descales, scale=scale)
    return out.transpose(1, 2), lse, *lengths, *rest


def sdpa_quantized(
    query: Tensor, key: Tensor, value: Tensor, *rest: Any, scale: float | None = None
) -> tuple[Any, ...]:
    """`sdpa_forward` with the descales of q, k and v before its other arguments."""
    return sdpa_forward(query, key, value, *rest[3:], descales=rest[:3], scale=scale)


def sdpa_backward(
    grad_out: Tensor | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> tuple[Tensor | None, ...]:
    """`flash_backward` for `[batch, heads, seq, dim]`, whose other arguments are the same."""
    d_out, q, k, v, out = _swap_heads(grad_out, query, key, value, out)
    return _swap_heads(*flash_backward(d_out, q, k, v, out, logsumexp, *rest, scale=scale))


def _swap_heads(*tensors: Tensor | None) -> tuple[Any, ...]:
    return tuple(None if x is None else x.transpose(1, 2) for x in tensors)


def _check(query: Tensor, cum_seq_q: Tensor | None, cum_seq_k: Tensor | None) -> None:
    """What these operators rule out, and jaxflash's own checks allow."""
    if (cum_seq_q is None) != (cum_seq_k is None):
        raise ValueError("cum_seq_q and cum_seq_k must be given together, or not at all.")
    if query.ndim != (4 if cum_seq_q is None else 3):
        raise ValueError(f"query must have 4 axes, or 3 with cum_seq_q, but has shape {tuple(query.shape)}.")


def _new_output(query: Tensor, value: Tensor) -> Tensor:
    if value.shape[-1:] == query.shape[-1:]:
        return torch.empty_like(query, dtype=result_dtype(query))
    q, v = (torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in (query, value))
    offsets = None if q.ndim == 4 else q.new_empty(2, dtype=torch.int32)
    predicted = torch.ops.aten._flash_attention_forward(q, q, v, offsets, offsets, 0, 0, 0.0, False, False)[0]
    if predicted.shape[-1] != value.shape[-1]:
        raise ValueError(
            f"In this release of PyTorch, query and value must have the same head dim, but are "
            f"{tuple(query.shape)} and {tuple(value.shape)}. torch_bridge.flash_attn takes different ones."
        )
    return query.new_empty_strided(predicted.shape, predicted.stride(), dtype=result_dtype(query))


def _as_cache(
    key: Tensor, value: Tensor, cum_seq_q: Any, cum_seq_k: Any, seqused_k: Any, block_table: Any
) -> dict[str, Any]:
    """The arguments of `paged_attention` that say where the keys lie."""
    if block_table is None:
        return pages.as_slots(key, value, cum_seq_k, seqused_k)
    if seqused_k is None:
        if cum_seq_k is None:
            raise ValueError("block_table needs seqused_k, which says how many keys each sequence has.")
        seqused_k = pages.key_counts(key, value, block_table, cum_seq_q, cum_seq_k)
    cache = {"k_pages": pages.usable("key", key), "v_pages": pages.usable("value", value)}
    return cache | {"page_table": block_table, "kv_lengths": seqused_k}


def _refuse_gradients(tensors: Sequence[Tensor], forward_only: Sequence[Tensor | None]) -> None:
    if all(x is None for x in forward_only):
        return
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise NotImplementedError(
            "PyTorch does not pass seqused_k, alibi_slopes or block_table on to the backward, so the "
            "gradients would be wrong. Call this under torch.no_grad(), or use torch_bridge.flash_attn or "
            "varlen_attention."
        )


def _packing_and_dropout(
    cum_seq_q: Tensor | None, cum_seq_k: Tensor | None, rate: float, rng_state: Tensor
) -> dict[str, Any]:
    options: dict[str, Any] = {"dropout_rate": rate}
    if rate:
        options["dropout_key"] = dropout_state.key_of(rng_state)
    if cum_seq_q is not None:
        options |= {"cu_seqlens_q": cum_seq_q, "cu_seqlens_k": cum_seq_k}
    return options


def _band(is_causal: bool, left: int | None, right: int | None) -> dict[str, Any]:
    """A negative side is open. Like ours, these operators align the last query with the last key."""
    causal = is_causal or right == 0
    left, right = (None if x is None or x < 0 else x for x in (left, None if causal else right))
    return {"causal": causal, "window": None if left is None and right is None else (left, right)}


def _debug_mask(query: Tensor, key: Tensor, max_q: int, max_k: int, options: dict[str, Any]) -> Tensor:
    """The weights, negative where they were dropped, and padded as PyTorch's kernel pads them."""
    options = options | {"softcap": None}
    if query.ndim == 4:
        max_q, max_k, starts = query.shape[1], key.shape[1], torch.arange(len(query) + 1, device="cpu")
        options |= {"cu_seqlens_q": starts * max_q, "cu_seqlens_k": starts * max_k}
    return probabilities.packed(query.flatten(0, -3), key.flatten(0, -3), max_q, max_k, options)
