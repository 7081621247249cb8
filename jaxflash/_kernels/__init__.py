"""The kernel sets. `backends.py` lists them, best first, and each is a package with the same three functions:

    forward(spec, q, k, v, extras) -> out, and the `Spec.row_results`
    backward(spec, q, k, v, extras, *Saved) -> Gradients
    unsupported(spec, q, k, v, extras, target) -> the reason that it does not serve a call, or None

The Mosaic sets also have `launch_backward`, the backward's kernels without the JAX around them, and
`needs_choosers`, which says whether that takes the inverted lists of a selection.

Tensors are `[batch, rows, heads, dim]` with no empty axis and with dims in multiples of 8. `lse` and
`d_lse` are fp32 `[batch, rows, heads]`, and `d_lse` may be None. `d_out` has the dtype of `out`.
The extras have one batch axis too, and those in `TABLES` are `Broadcast` operands. A kernel set writes every
row of every result, padding included.
"""
