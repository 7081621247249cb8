"""Joins the results of attention over separate sets of keys."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxflash._api.checks.arguments import as_array, dtype_of
from jaxflash._base.promotion import standard_promotion
from jaxflash._core.softmax import merge


def merge_attention(
    *parts: tuple[ArrayLike, ArrayLike], out_dtype: DTypeLike | None = None
) -> tuple[jax.Array, jax.Array]:
    """Gives the `(output, lse)` of attention over all the keys of the parts, which must not overlap.

    A row whose lse is `-inf`, or flash-attn's `+inf`, has no weight and gets no gradient, whatever its output
    holds. If it is so in every part, the result is 0 with lse `-inf`. Only one part may include the sinks.

    Args:
        parts: pairs `(output, lse)` of the same queries, as `return_lse=True` gives them. The outputs are
            `[..., v_dim]`, and each lse is `[...]`.
        out_dtype: that of the output, by default the common type of the parts' outputs.

    Returns:
        The output and the lse, both computed in float32 and differentiable in every part.
    """
    return merge(*check_parts(parts, out_dtype))


@standard_promotion()
def check_parts(parts: Sequence[Any], out_dtype: Any) -> tuple[list[tuple[Any, Any]], np.dtype]:
    """Checks the arguments of `merge_attention`."""
    if not parts:
        raise TypeError("merge_attention needs at least one part, a pair (output, lse).")
    pairs = [_check_pair(f"parts[{i}]", part) for i, part in enumerate(parts)]
    if len(shapes := list(dict.fromkeys(out.shape for out, _ in pairs))) > 1:
        raise ValueError(f"The parts' outputs must have one shape, but have {shapes[0]} and {shapes[1]}.")
    if out_dtype is None:
        return pairs, jnp.result_type(*(dtype_of(out) for out, _ in pairs))
    if not jnp.issubdtype(out_dtype, jnp.floating):
        raise TypeError(f"out_dtype must be a type of float, but got {out_dtype!r}.")
    return pairs, jnp.dtype(out_dtype)


def _check_pair(name: str, part: Any) -> tuple[Any, Any]:
    if not isinstance(part, tuple | list) or len(part) != 2 or isinstance(part[0], tuple):
        raise TypeError(
            f"{name} must be a pair (output, lse), as return_lse=True gives. Pass a list of pairs as "
            "merge_attention(*parts)."
        )
    out, lse = as_array(f"{name}[0]", part[0]), as_array(f"{name}[1]", part[1])
    if not all(jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize > 1 for x in (out, lse)):
        raise TypeError(f"{name} must hold floats of 16 bits or more, but has {out.dtype} and {lse.dtype}.")
    if not out.ndim or lse.shape != out.shape[:-1]:
        raise ValueError(
            f"{name} has an output of shape {out.shape} and an lse of shape {lse.shape}, but the lse must be "
            "shaped as the output without its last axis."
        )
    return out, lse
