"""jaxflash's attention for PyTorch tensors, with autograd."""

from jaxflash import PagedPlan
from torch_bridge import fa3, ops
from torch_bridge._adapters.flash_attn.bert_padding import pad_input, unpad_input
from torch_bridge._adapters.flash_attn.dense import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
)
from torch_bridge._adapters.flash_attn.kvcache import flash_attn_with_kvcache
from torch_bridge._adapters.flash_attn.scheduling import get_scheduler_metadata
from torch_bridge._adapters.flash_attn.varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from torch_bridge._adapters.flex.attention import flex_attention
from torch_bridge._adapters.sdpa.provider import register_sdpa
from torch_bridge._adapters.transformers.attention import register_transformers
from torch_bridge._api.attention import flash_attn, varlen_attention
from torch_bridge._api.dropout import draw_dropout_key, dropout_mask
from torch_bridge._api.merge import merge_attention
from torch_bridge._api.paged import append_kv, paged_attention, plan_paged
from torch_bridge._api.quantize import quantize_fp8
from torch_bridge._api.selection import selection_attention
from torch_bridge._by_name.registration import register_flash_attn

__all__ = [
    "PagedPlan",
    "append_kv",
    "draw_dropout_key",
    "dropout_mask",
    "fa3",
    "flash_attn",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "get_scheduler_metadata",
    "merge_attention",
    "ops",
    "pad_input",
    "paged_attention",
    "plan_paged",
    "quantize_fp8",
    "register_flash_attn",
    "register_sdpa",
    "register_transformers",
    "selection_attention",
    "unpad_input",
    "varlen_attention",
]
