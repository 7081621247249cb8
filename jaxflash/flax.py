"""Flash attention in Flax: a module for NNX, and an `attention_fn` for NNX and Linen."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxflash import attention
from jaxflash.spec import Backend

__all__ = ["MultiHeadAttention", "dot_product_attention"]


# Linen passes only the keywords that this signature names, so it names those that it refuses too.
def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: object | None = None,
    *,
    is_causal: bool = False,
    input_positions: ArrayLike | None = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """An `attention_fn` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    A query whose keys are all masked gives 0, where Flax's own function gives the mean of the values.

    Args:
        query: `[*batch, q_length, heads, dim]`.
        key: `[*batch, kv_length, kv_heads, dim]`.
        value: `[*batch, kv_length, kv_heads, v_dim]`.
        bias: must be None.
        mask: broadcasts to `[*batch, heads, q_length, kv_length]`. Of any dtype: zero hides a key.
        broadcast_dropout: matters only with dropout.
        dropout_rng: matters only with dropout.
        dropout_rate: must be 0, unless `deterministic` is set.
        deterministic: turns dropout off.
        dtype: the dtype of the computation and of the result. By default the inputs' common dtype.
        precision: a level of `jax.lax.Precision`. The kernels meet the highest, and so all of them.
        module: must be None, since there are no attention weights to sow.
        is_causal: query `i` sees keys 0 to `i`, as in Flax, also when the lengths differ.
        input_positions: must be None.
        force_fp32_for_softmax: the softmax is in fp32 either way.
        qk_attn_weights_einsum: must be None.
        attn_weights_value_einsum: must be None.
        backend: the kernel set, as in `jaxflash.attention`.

    Returns:
        `[*batch, q_length, heads, v_dim]`.

    Raises:
        NotImplementedError: an argument asks for something that the kernels do not do.
    """
    if bias is not None:
        raise NotImplementedError("bias is not supported. To hide keys, pass mask or is_causal.")
    if dropout_rate != 0 and not deterministic:
        raise NotImplementedError(
            f"Attention dropout is not supported, but dropout_rate is {dropout_rate}. "
            "Pass dropout_rate=0 or deterministic=True."
        )
    if module is not None:
        raise NotImplementedError(
            "sow_weights (module) is not supported: flash attention never holds the attention weights. "
            "Use Flax's own attention_fn to look at them."
        )
    if qk_attn_weights_einsum is not None or attn_weights_value_einsum is not None:
        raise NotImplementedError(
            "qk_attn_weights_einsum and attn_weights_value_einsum must be None: "
            "both products happen inside the kernel."
        )
    if input_positions is not None:
        raise NotImplementedError(
            "input_positions is not supported. For RoPE, write an attention_fn that rotates q and k "
            "and then calls this one."
        )
    _check_precision(precision)

    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    return attention(
        query.astype(dtype),
        key.astype(dtype),
        value.astype(dtype),
        mask=None if mask is None else jnp.asarray(mask, bool),
        causal=is_causal,
        q_offset=0 if is_causal else None,
        backend=backend,
    )


def _check_precision(precision: jax.lax.PrecisionLike) -> None:
    try:
        for level in precision if isinstance(precision, tuple) else (precision,):
            jax.lax.Precision(level)
    except ValueError:
        raise NotImplementedError(
            f"precision must be None or a level of jax.lax.Precision, but is {precision!r}. "
            "The kernels cannot follow a dot algorithm."
        ) from None


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention` on flash attention, with the same parameters and the same call.

    Takes every argument of the stock module except `attention_fn`, and `backend` as in `jaxflash.attention`.
    """

    def __init__(self, *args: Any, backend: Backend | None = None, **kwargs: Any) -> None:
        super().__init__(*args, attention_fn=_attention_fn(backend), **kwargs)


@functools.cache
def _attention_fn(backend: Backend | None) -> Callable[..., jax.Array]:
    """One function object a backend: NNX compares it by identity, and would compile each module anew."""
    return functools.partial(dot_product_attention, backend=backend)
