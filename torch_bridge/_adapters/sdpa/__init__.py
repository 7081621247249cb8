"""The provider behind PyTorch's `scaled_dot_product_attention`."""
