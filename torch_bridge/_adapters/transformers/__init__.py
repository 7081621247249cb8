"""`attn_implementation="pallas"` for Hugging Face transformers."""

NAME = "pallas"  # transformers gives any name with "flash", "sdpa" or "flex_attention" in it their meaning.
