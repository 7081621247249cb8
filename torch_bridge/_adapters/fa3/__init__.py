"""What FlashAttention-3 adds to flash-attn 2, in terms of the bridge's own functions."""
