"""The implementation behind vLLM's `MLAAttention` layer (DeepSeek-V2, arXiv:2405.04434).

A request with earlier tokens attends to the cache's latents, with queries into which the layer has absorbed
the keys' projection. A whole prompt needs no cache, and takes a third of the work with heads of its own.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import MLAAttentionImpl

from torch_bridge._adapters.vllm import cache, paged, visibility
from torch_bridge._adapters.vllm.metadata import Metadata, window_of
from torch_bridge._api.attention import varlen_attention


class LatentImpl(MLAAttentionImpl):
    supports_pcp = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: torch.nn.Module,
        indexer: Any = None,
    ) -> None:
        if kv_sharing_target_layer_name is not None:  # Its prompts would need the other layer's latents.
            raise NotImplementedError("JAXFLASH cannot share a latent cache between layers.")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.sliding_window, self.attn_type = float(scale), sliding_window, attn_type
        self.kv_cache_dtype, self.kv_lora_rank, self.kv_b_proj = kv_cache_dtype, kv_lora_rank, kv_b_proj
        self.projected = qk_nope_head_dim, v_head_dim

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,  # Says that `k_scale` is 1.
    ) -> None:
        if kv_cache.numel():
            latents = torch.cat([kv_c_normed, k_pe.flatten(1)], -1)[:, None]
            cache.write(cache.latent(kv_cache), latents, None, slot_mapping, k_descale=k_scale)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Metadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        """From `[tokens, heads, head_size]`, perhaps in two parts, to `[tokens, heads, kv_lora_rank]`."""
        q, pages = torch.cat(q, -1) if isinstance(q, tuple) else q, cache.latent(kv_c_and_k_pe_cache)
        options = visibility.options(layer, attn_metadata) | cache.descales(pages, k_descale=layer._k_scale)
        options.update(scale=self.scale, v_dim=self.kv_lora_rank)
        return paged.attend(q, pages, attn_metadata, options)[0], None

    def forward_mha(
        self,
        q: Tensor,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Metadata,
        k_scale: Tensor,
        output: Tensor,
        output_scale: None = None,
    ) -> None:
        """Gets the tokens of the whole prompts. `output` is `[tokens, heads * v_head_dim]`."""
        k, v = self.kv_b_proj(kv_c_normed)[0].unflatten(-1, (self.num_heads, -1)).split(self.projected, -1)
        k = torch.cat([k, k_pe.flatten(1)[:, None].expand(-1, self.num_heads, -1)], -1)
        offsets: Any = attn_metadata.prompt_start_loc
        window = window_of(self.sliding_window)
        output.copy_(
            varlen_attention(q, k, v, offsets, scale=self.scale, causal=True, window=window).flatten(1)
        )
