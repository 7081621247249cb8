"""`attn_implementation="pallas"` for Hugging Face transformers."""
