"""The kernel sets, `hopper` and `portable`, each a package with the same two functions.

    forward(spec, q, k, v, extras) -> out, lse
    backward(spec, q, k, v, extras, out, lse, d_out, d_lse) -> Gradients

Tensors are `[batch, rows, heads, dim]` with no empty axis and with dims in multiples of 8. `lse` and
`d_lse` are fp32 `[batch, rows, heads]`, and `d_lse` may be None. `d_out` has the dtype of `out`.
The extras have one batch axis too, and those in `TABLES` are `Broadcast`s. A kernel set writes every
row of every result, padding included.

`portable` serves every call that passes the argument checks. `hopper.unsupported(spec, q, k, v, extras)`
gives the reason that `hopper` does not serve one, or None.
"""
