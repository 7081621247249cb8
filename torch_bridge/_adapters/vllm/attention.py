"""The implementation behind vLLM's `Attention` layer: decoders, encoders and cross-attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from torch_bridge._adapters.vllm import cache, paged, visibility
from torch_bridge._adapters.vllm.latent import LatentImpl
from torch_bridge._adapters.vllm.metadata import ENCODERS, Metadata
from torch_bridge._api.attention import varlen_attention
from torch_bridge._runtime.xla.buckets import round_up


class Impl(AttentionImpl):
    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        """vLLM's latent layer asks the same backend for a class, and gives that arguments of its own."""
        return LatentImpl(*arguments, **keywords) if "kv_lora_rank" in keywords else super().__new__(cls)

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,  # The layer itself then skips the write.
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        out_transform: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.logits_soft_cap, self.sinks = float(scale), logits_soft_cap or None, sinks
        self.sliding_window, self.kv_cache_dtype, self.attn_type = sliding_window, kv_cache_dtype, attn_type
        slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        self.alibi_slopes = None if use_alibi_sqrt else slopes
        self.sqrt_slopes = slopes if use_alibi_sqrt else None
        self.out_transform = out_transform

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type not in ENCODERS and kv_cache.numel():
            cache.write(cache.fused(kv_cache, self.head_size), key, value, slot_mapping, **_scales(layer))

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        """`query` and `output` are `[tokens, heads, head_size]`, perhaps with padding at the end."""
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("JAXFLASH cannot quantize its output. Turn fuse_attn_quant off.")
        if (step := attn_metadata) is None:  # vLLM is measuring memory.
            return output.zero_()
        tokens = slice(step.num_actual_tokens)
        options = visibility.options(layer, step, self.sqrt_slopes)
        options.update(scale=self.scale, softcap=self.logits_soft_cap, alibi_slopes=self.alibi_slopes)
        options.update(sinks=self.sinks if self.sinks is None else self.sinks.detach())
        if self.attn_type in ENCODERS:
            out, lse = _encode(query[tokens], key[tokens], value[tokens], step, options)
            out = output[tokens].copy_(out)
        else:
            pages = cache.fused(kv_cache, self.head_size)
            options |= cache.descales(pages, **_scales(layer))
            out, lse = paged.attend(query[tokens], pages, step, options, output[tokens])
        if self.out_transform is not None:  # It takes FlexAttention's `[1, heads, tokens, ...]`.
            out.copy_(self.out_transform(out.transpose(0, 1)[None], lse.T[None])[0].transpose(0, 1).clone())
        return output


def _scales(layer: Any) -> dict[str, Tensor]:
    return {"k_descale": layer._k_scale, "v_descale": layer._v_scale}


def _encode(q: Tensor, k: Tensor, v: Tensor, step: Metadata, options: dict[str, Any]) -> Any:
    """`(out, lse)` of requests that attend to their own tokens."""
    offsets = step.query_start_loc
    if not (step.batch_invariant or "score_mod" in options):
        return varlen_attention(q, k, v, offsets, return_lse=True, **options)
    # Only a paged call has those two. So all tokens go into one page, which is of one of a few sizes.
    page = k.new_empty(2, 1, round_up(max(len(k), 128)), *k.shape[1:])
    page[0, 0, : len(k)], page[1, 0, : len(k)] = k, v
    places = {
        "page_table": torch.zeros_like(offsets[1:]),
        "kv_starts": offsets[:-1],
        "kv_lengths": offsets[1:],
    }
    return paged.attend(q, page, step, options | places)
