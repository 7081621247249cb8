"""JAX's checks on promotion, which are for the user's arrays."""

import contextlib
from collections.abc import Iterator

import jax


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """For arithmetic whose dtypes and shapes have been checked. It serves as a decorator too.

    JAX runs a transformation's rules and a lowering later than the call, so each needs it again.
    """
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
