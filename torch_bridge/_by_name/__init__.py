"""The bridge under flash-attn's own names, for code that imports those."""
