"""Index arithmetic, sizes and operands that every layer uses. Nothing here knows of attention."""
