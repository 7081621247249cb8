"""The maths and the bookkeeping of attention, in plain JAX that every kernel set traces."""
