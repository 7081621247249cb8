"""jaxflash's attention for PyTorch tensors, with autograd."""

from jaxflash import PagedPlan
from torch_bridge import ops
from torch_bridge.append import append_kv
from torch_bridge.dropout import draw_dropout_key, dropout_mask
from torch_bridge.fa2.dense import flash_attn_func, flash_attn_kvpacked_func, flash_attn_qkvpacked_func
from torch_bridge.fa2.kvcache import flash_attn_with_kvcache
from torch_bridge.fa2.padding import pad_input, unpad_input
from torch_bridge.fa2.scheduling import get_scheduler_metadata
from torch_bridge.fa2.varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from torch_bridge.flex.attention import flex_attention
from torch_bridge.functions import flash_attn, varlen_attention
from torch_bridge.huggingface import register_transformers
from torch_bridge.merge import merge_attention
from torch_bridge.paged import paged_attention, plan_paged
from torch_bridge.quantize import quantize_fp8
from torch_bridge.sdpa import register_sdpa
from torch_bridge.selection.attention import selection_attention

__all__ = [
    "PagedPlan",
    "append_kv",
    "draw_dropout_key",
    "dropout_mask",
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
    "register_sdpa",
    "register_transformers",
    "selection_attention",
    "unpad_input",
    "varlen_attention",
]
