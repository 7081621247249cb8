"""flash-attn 2's Python functions, as thin wrappers over `torch_bridge`'s own."""
