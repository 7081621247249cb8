"""A drop-in for `jax.nn.dot_product_attention`."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxflash._api.attention import attention
from jaxflash._api.checks.arguments import as_array, flag, integers
from jaxflash._core.seqlens import FAR


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention` on flash attention. A query that sees no key gives 0.

    Args:
        query: `[batch, queries, heads, dim]`. Leading axes of size 1 may be left out, of every array.
        key, value: `[batch, keys, kv_heads, dim]`, where `kv_heads` divides `heads`.
        bias, mask: broadcast to `[batch, heads, queries, keys]`. False in the mask hides a key.
        scale: by default `dim ** -0.5`.
        is_causal: query `i` sees the keys up to `i`, also where their numbers differ.
        query_seq_lengths, key_value_seq_lengths: `[batch]`. Rows from this index on are padding.
        local_window_size: `(left, right)`, or one number for both. Query `i` sees the keys from
            `i - left` to `i + right`.
        implementation: has no effect, since jaxflash's kernels run either way.
        return_residual: whether to return the log-sum-exp too.

    Returns:
        The output, shaped like `query`. With `return_residual`, a pair of that and the log-sum-exp,
        `[batch, queries, heads]` in the same dtype, which has no gradient.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation must be None, 'xla' or 'cudnn', but got {implementation!r}.")
    named = {"query": query, "key": key, "value": value}
    q, k, v = (_with_batch(as_array(name, x)) for name, x in named.items())
    options: dict[str, Any] = {"mask": mask, "scale": scale, "causal": flag("is_causal", is_causal)}
    if bias is not None:
        added = as_array("bias", bias)
        options["bias"] = added.astype(q.dtype) if added.dtype == bool else added
    options["q_lengths"] = _at_most("query_seq_lengths", query_seq_lengths, q.shape[-3])
    options["kv_lengths"] = _at_most("key_value_seq_lengths", key_value_seq_lengths, k.shape[-3])
    options["q_offset"] = None if q.shape[-3] == k.shape[-3] else 0
    if local_window_size is not None:
        options |= _band(local_window_size, options["causal"], options["kv_lengths"], k.shape[-3])

    lost = (0,) * (q.ndim - np.ndim(query))
    if not flag("return_residual", return_residual):
        return attention(q, k, v, **options)[lost]
    out, lse = attention(q, k, v, return_lse=True, **options)
    return out[lost], jax.lax.stop_gradient(lse[lost]).astype(out.dtype)


def _with_batch(x: Any) -> Any:
    return x if x.ndim >= 4 else x[(None,) * (4 - x.ndim)]


def _at_most(name: str, lengths: Any, rows: int) -> Any:
    """`attention` clamps lengths on the device, and would refuse those on the host."""
    if lengths is None:
        return None
    lengths = integers(name, lengths)
    return lengths.astype(np.int64).clip(0, rows) if isinstance(lengths, np.ndarray) else lengths


def _band(window: Any, causal: bool, kv_lengths: Any, keys: int) -> dict[str, Any]:
    """The options for a window. A bound may be negative, so that a query stands outside of its own.

    Then `q_offset` moves each query to the last key that it sees, and a window of no width hides all keys.
    """
    bounds = window if isinstance(window, tuple | list) or np.ndim(window) else (window, window)
    if len(bounds) != 2:
        raise TypeError(f"local_window_size must be an int or a pair (left, right), but got {window!r}.")
    left, right = (integers("local_window_size", x) for x in bounds)
    xp: Any = np if isinstance(left, np.ndarray) and isinstance(right, np.ndarray) else jnp
    if xp is np and left >= 0 and right >= 0:
        return {"window": (left, right)}
    left, right = (xp.clip(x, -FAR, FAR).astype(np.int32) for x in (left, right))
    right = xp.minimum(right, 0) if causal else right
    lengths = (keys if kv_lengths is None else kv_lengths) * (left + right >= 0).astype(np.int32)
    return {"q_offset": right, "window": (xp.maximum(left + right, 0), 0), "kv_lengths": lengths}
