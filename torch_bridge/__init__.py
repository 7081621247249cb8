"""jaxflash's attention for PyTorch tensors, with autograd."""

from torch_bridge.functions import flash_attn, varlen_attention

__all__ = ["flash_attn", "varlen_attention"]
