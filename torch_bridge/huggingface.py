"""`attn_implementation="pallas"` for Hugging Face transformers."""

import warnings
from typing import Any

import torch

from torch_bridge.functions import flash_attn, varlen_attention
from torch_bridge.visibility import Visibility, describe_mask

NAME = "pallas"  # transformers gives any name with "flash", "sdpa" or "flex_attention" in it their meaning.


def register_transformers() -> None:
    """Lets transformers' models take `attn_implementation="pallas"`. No model's default changes."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(
            "register_transformers needs transformers 5: pip install -U transformers"
        ) from error
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, describe_mask)


def attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Visibility | torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    cu_seq_lens_q: torch.Tensor | None = None,
    cu_seq_lens_k: torch.Tensor | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """The function for `AttentionInterface`, from `[batch, heads, seq, dim]` to `[batch, seq, heads, v_dim]`.

    As in eager attention, a mask has the last word: `is_causal` and `sliding_window` count only without one.
    """
    _check_unused(module, others)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)

    bias = position_bias
    if isinstance(attention_mask, Visibility):
        seen = attention_mask
        _check_fits(seen, q.shape[1], k.shape[1])
        if position_ids is not None and cu_seq_lens_q is None:
            seen = seen.packed_by(position_ids)
    else:
        seen = Visibility((q.shape[0], 1, q.shape[1], k.shape[1]), q.dtype, q.device)
        if attention_mask is None:
            seen.causal = bool(getattr(module, "is_causal", False) if is_causal is None else is_causal)
            if sliding_window is not None:  # It counts the query itself.
                seen.window = sliding_window - 1, None if seen.causal else sliding_window - 1
        elif attention_mask.dtype == torch.bool:
            seen.mask = attention_mask
        elif attention_mask.is_floating_point():
            bias = attention_mask if bias is None else bias + attention_mask
        else:
            raise TypeError(
                f"A 4-D attention_mask must hold booleans or floats, but has dtype {attention_mask.dtype}."
            )

    options: dict[str, Any] = {
        "causal": seen.causal,
        "window": seen.window,
        "scale": scaling,
        "softcap": softcap or None,
        "sinks": s_aux,
        "dropout_rate": dropout,
        "deterministic": bool(deterministic),
    }
    cu_q, cu_k = (seen.cu_seqlens, None) if cu_seq_lens_q is None else (cu_seq_lens_q, cu_seq_lens_k)
    if cu_q is not None and bias is None and not seen.is_ragged:
        out = varlen_attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), cu_q, cu_k, **options)
        return out.unflatten(0, q.shape[:2]), None
    if cu_seq_lens_q is not None:
        seen = _within_sequences(
            seen, _sequence_ids(cu_q, q), _sequence_ids(cu_q if cu_k is None else cu_k, k)
        )
    out = flash_attn(
        q,
        k,
        v,
        q_offset=seen.q_offset,
        kv_starts=seen.kv_starts,
        kv_lengths=seen.kv_lengths,
        segment_ids=seen.segment_ids,
        mask=seen.mask,
        bias=bias,
        **options,
    )
    return out.contiguous(), None


def _sequence_ids(cu_seqlens: Any, x: torch.Tensor) -> torch.Tensor:
    tokens = torch.arange(x.shape[0] * x.shape[1], dtype=cu_seqlens.dtype, device=x.device)
    return torch.searchsorted(cu_seqlens.to(x.device), tokens, right=True, out_int32=True).view(x.shape[:2])


def _within_sequences(seen: Visibility, q_ids: torch.Tensor, kv_ids: torch.Tensor) -> Visibility:
    if seen.segment_ids is not None:  # Both ids rise along a row, so their sum changes where either does.
        q_ids, kv_ids = q_ids + seen.segment_ids[0], kv_ids + seen.segment_ids[1]
    return seen.with_segments(q_ids, kv_ids)


def _check_fits(seen: Visibility, queries: int, keys: int) -> None:
    _, _, mask_queries, mask_keys = seen.shape
    if (seen.has_positions and mask_queries != queries) or (
        (seen.has_positions or seen.is_ragged) and mask_keys != keys
    ):
        raise ValueError(
            f"The attention mask was made for {mask_queries} queries and {mask_keys} keys, "
            f"but the layer has {queries} and {keys}."
        )


def _check_unused(module: torch.nn.Module, others: dict[str, Any]) -> None:
    for name in ("indices", "block_indices"):
        if others.get(name) is not None:
            raise NotImplementedError(
                f'{type(module).__name__} selects its keys by {name}, which "{NAME}" does not take. '
                'Use attn_implementation="sdpa" or "eager".'
            )
    if others.get("output_attentions"):
        warnings.warn(
            f'"{NAME}" never holds the weights. For output_attentions, use attn_implementation="eager".',
            stacklevel=3,
        )
