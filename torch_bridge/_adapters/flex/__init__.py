"""FlexAttention's interface. Its functions are traced into graphs of aten operators, which JAX evaluates."""
