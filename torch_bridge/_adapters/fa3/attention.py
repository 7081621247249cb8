"""FlashAttention-3's dense and packed calls, forward and backward."""

import warnings
from typing import Any

import torch
from torch import Tensor

from torch_bridge._adapters import no_autograd
from torch_bridge._adapters.fa3 import arguments, pieces
from torch_bridge._adapters.fa3.arguments import Sequences, Tuning
from torch_bridge._adapters.flash_attn import pages, results, scheduling
from torch_bridge._adapters.flash_attn.arguments import count_sequences, per_sequence
from torch_bridge._api.attention import flash_attn, varlen_attention
from torch_bridge._api.paged import paged_attention
from torch_bridge._private_torch import is_differentiated, is_transformed
from torch_bridge._runtime.arguments import Buffers, autocast_dtype, cast
from torch_bridge._runtime.distributed import is_wrapper


def forward(
    q: Tensor, k: Tensor, v: Any, qv: Any, sequences: Sequences, tuning: Tuning, options: dict[str, Any]
) -> Any:
    """The output, or under `options["return_lse"]` that and the lse. `options` are those of `flash_attn`."""
    _check(q, k, v, sequences)
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v, qv = (cast(x, dtype) for x in (q, k, v, qv))
    like = q
    if qv is not None:
        arguments.check_halves(k, v)
        q, options = arguments.latent_queries(q, qv, k, v), options | {"v_dim": v.shape[-1]}
        k, v = torch.cat([v, k], -1), None
    is_tuned = (tuning.num_splits != 1 or tuning.sm_margin > 0) and k.numel() > 0
    tensors = [x for x in (q, k, v, options["scale"]) if isinstance(x, Tensor)]
    splits = is_tuned and not (is_differentiated(*tensors) or is_transformed() or is_wrapper(k))
    q, k, v, options = _in_jaxflash_terms(q, k, v, sequences, options, splits)
    if splits:
        return arguments.results(_split_kv(q, k, v, tuning, options), like)
    warn_of_margin(tuning.sm_margin)
    return arguments.results((flash_attn if q.ndim == 4 else varlen_attention)(q, k, v, **options), like)


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    into: Buffers,
    sequences: Sequences,
    options: dict[str, Any],
) -> None:
    """Writes the gradients of q, k and v into those of the three buffers that are given."""
    _check(q, k, v, sequences)
    results.check_backward(dout, q, k, v, out, lse, into)
    *qkv, options = _in_jaxflash_terms(q, k, v, sequences, options)
    saved = [x.flatten(0, 1) if qkv[0].ndim < q.ndim else x for x in (out, lse.mT, dout)]
    fitting = [None if x is None or x.ndim > y.ndim else x for x, y in zip(into, qkv, strict=True)]
    gradients = no_autograd.backward(*qkv, *saved, into=fitting, **options)
    for buffer, gradient in zip(into, gradients, strict=True):
        if buffer is not None and buffer.ndim > gradient.ndim:
            buffer.copy_(gradient.unflatten(0, buffer.shape[:2]))


def warn_of_margin(sm_margin: int) -> None:
    if sm_margin and not torch.compiler.is_compiling():
        warnings.warn(
            "sm_margin leaves SMs free only in inference. A call with gradients follows PyTorch's own "
            "carve-out of SMs instead.",
            stacklevel=4,
        )


def _check(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences) -> None:
    arguments.check_side("cu_seqlens_q", sequences.cu_seqlens_q, q=q)
    arguments.check_side("cu_seqlens_k", sequences.cu_seqlens_k, k=k, v=v)


def _in_jaxflash_terms(
    q: Tensor, k: Tensor, v: Any, sequences: Sequences, options: dict[str, Any], checked: bool = False
) -> tuple[Any, Any, Any, dict[str, Any]]:
    """The arguments of `flash_attn` for a plain dense call, and those of `varlen_attention` for any other.

    `checked` asks to check the lengths now, for a caller that will derive others from them.
    """
    cu_q, cu_k, used_q, used_k, leftpad, chunk = sequences
    if not chunk and all([x is None for x in (cu_q, cu_k, used_q, used_k, leftpad)]):
        return q, k, v, options
    if v is not None and cu_k is None:
        arguments.check_halves(k, v)
        v = v.flatten(0, 1)
    (q, cu_q), (k, cu_k) = (
        arguments.packed("cu_seqlens_q", q, cu_q),
        arguments.packed("cu_seqlens_k", k, cu_k),
    )
    if (batch := count_sequences(q, cu_q)) != count_sequences(k, cu_k):
        raise ValueError(f"q has {batch} sequences, but k has {count_sequences(k, cu_k)}.")
    used_q, used_k, leftpad = arguments.optional_lengths(
        batch, seqused_q=used_q, seqused_k=used_k, leftpad_k=leftpad
    )
    places = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "kv_lengths": used_k}
    is_cut = chunk > 0 or used_q is not None or leftpad is not None
    if checked or is_cut:
        pieces.check(q.shape[0], k.shape[0], used_q, kv_starts=leftpad, **places)
    if is_cut:
        cu_k = cu_k.to(q.device)
        ends = cu_k.diff() if used_k is None else cu_k.diff().minimum(per_sequence(used_k, batch, q.device))
        cut = pieces.cut(q, cu_q, used_q, leftpad, ends, chunk)
        places = pieces.descales(options, cut, batch) | {
            "cu_seqlens_q": cut.cu_seqlens_q,
            "cu_seqlens_k": torch.cat([cu_k[cut.sequence] + cut.kv_starts, cu_k[-1:]]),
            "kv_lengths": cut.kv_lengths - cut.kv_starts,
        }
    return q, k, v, options | places


def _split_kv(q: Tensor, k: Tensor, v: Tensor | None, tuning: Tuning, options: dict[str, Any]) -> Any:
    """Only the kernels of `paged_attention` split a sequence's keys, so they get k and v as a cache."""
    call = {name: x for name, x in options.items() if name != "deterministic"}
    offsets, used = call.pop("cu_seqlens_k", None), call.pop("kv_lengths", None)
    sequences = count_sequences(q, call.get("cu_seqlens_q"))
    if offsets is None and k.shape[0] != sequences:
        raise ValueError(f"q has {sequences} sequences, but k has {k.shape[0]}.")
    call |= pages.as_slots(
        k, v, offsets, None if used is None else per_sequence(used, sequences, offsets.device)
    )
    plan = scheduling.plan_for(q, sequences, None, tuning.num_splits)
    return paged_attention(q, plan=arguments.with_margin(plan, tuning.sm_margin, q, call), **call)
