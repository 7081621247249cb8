"""jaxflash's attention for PyTorch tensors, with autograd."""

from torch_bridge.dropout import draw_dropout_key, dropout_mask
from torch_bridge.functions import flash_attn, varlen_attention

__all__ = ["draw_dropout_key", "dropout_mask", "flash_attn", "varlen_attention"]
