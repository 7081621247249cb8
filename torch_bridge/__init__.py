"""jaxflash's attention for PyTorch tensors, with autograd."""

from jaxflash import PagedPlan
from torch_bridge.append import append_kv
from torch_bridge.dropout import draw_dropout_key, dropout_mask
from torch_bridge.functions import flash_attn, varlen_attention
from torch_bridge.merge import merge_attention
from torch_bridge.paged import paged_attention, plan_paged

__all__ = [
    "PagedPlan",
    "append_kv",
    "draw_dropout_key",
    "dropout_mask",
    "flash_attn",
    "merge_attention",
    "paged_attention",
    "plan_paged",
    "varlen_attention",
]
