"""Flash attention in Flax: a module for NNX, and an `attention_fn` for NNX and Linen."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

from jaxflash import BlockMask, attention, masks
from jaxflash._api.checks.arguments import Integers, Window, check_broadcasts, flag
from jaxflash._api.checks.options import check_rate
from jaxflash._base.promotion import standard_promotion
from jaxflash._core.keywords import ScoreOptions, with_keywords
from jaxflash._core.options import NUMBERS, OPTIONS
from jaxflash._core.spec import Backend

__all__ = ["MultiHeadAttention", "dot_product_attention"]


# Linen passes only the keywords that this signature names, so it names those that it refuses too.
@with_keywords
def dot_product_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: ArrayLike | None = None,
    mask: ArrayLike | masks.Mask | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: jax.Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: object | None = None,
    *,
    is_causal: bool = False,
    rope: nnx.RoPE | None = None,
    input_positions: ArrayLike | None = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    q_offset: Integers | None = None,
    segment_ids: Integers | tuple[Integers, Integers] | None = None,
    window: Window | None = None,
    score_mod: Callable[..., Any] | None = None,
    deterministic_gradients: bool = False,
    return_max: bool = False,
    backend: Backend | None = None,
    **options: Unpack[ScoreOptions[ArrayLike]],
) -> Any:
    """An `attention_fn` for `nnx.MultiHeadAttention` and `linen.MultiHeadDotProductAttention`.

    A query whose keys are all masked gives 0, where Flax's own function gives the mean of the values.

    Args:
        query: `[*batch, q_length, heads, dim]`.
        key: `[*batch, kv_length, kv_heads, dim]`. Fewer KV heads than heads make GQA.
        value: `[*batch, kv_length, kv_heads, v_dim]`.
        bias: added to the scores. It broadcasts to `[*batch, heads, q_length, kv_length]`.
        mask: broadcasts likewise. Of any dtype: zero hides a key. Or a mask function, or its `block_mask`.
        broadcast_dropout: whether all sequences and heads drop the same weights.
        dropout_rng: the key for dropout. It drops other weights than in Flax's own function.
        dropout_rate: the share of the weights to drop.
        deterministic: turns dropout off.
        dtype: the dtype of the computation and of the result. By default the inputs' common dtype.
        precision: below the highest, float32 may be multiplied in TF32. None follows
            `jax.default_matmul_precision` where that is set, and is otherwise the highest.
        module: must be None, since there are no attention weights to sow.
        is_causal: hides the keys after a query's position.
        rope: rotates the queries and the keys, as in `nnx.dot_product_attention_with_rope`.
        input_positions: for `rope`, `[*batch, length]` or `[length]`, of queries and keys alike. By default
            the keys count from 0, and the queries from `q_offset`.
        qk_attn_weights_einsum, attn_weights_value_einsum: must be None.
        force_fp32_for_softmax: the softmax is in fp32 either way.
        q_offset: the first query's position among the keys. By default it is a `BlockMask`'s own. A single
            query with a mask array, as in decoding, stands at the last key that the mask shows. Otherwise it
            is 0 with equal lengths, or with `is_causal` and several queries, as in Flax.
        segment_ids, window, score_mod, return_max, backend, **options: as in `jaxflash.attention`.
        deterministic_gradients: what `jaxflash.attention` calls `deterministic`.

    Returns:
        `[*batch, q_length, heads, v_dim]`. With `return_max`, a pair of that and each row's largest score.

    Raises:
        NotImplementedError: an argument asks for something that the kernels do not do.
    """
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
    if input_positions is not None and rope is None:
        raise TypeError("input_positions are for RoPE, but there is no rope. Pass one, such as nnx.RoPE().")
    if deterministic:
        dropout_rate = 0.0
    if check_rate(dropout_rate) and dropout_rng is None:
        raise ValueError(f"dropout_rate is {dropout_rate}, which needs a dropout_rng or deterministic=True.")

    shown = None if mask is None or callable(mask) else jnp.asarray(mask, bool)
    if q_offset is None and isinstance(mask, BlockMask):
        q_offset = mask.q_offset
    by_position = [x for name, x in options.items() if OPTIONS[name].uses_positions]
    if q_offset is None and is_causal and query.shape[-3:-2] != (1,):
        q_offset = 0
    elif q_offset is None and (
        is_causal or callable(mask) or any(x is not None for x in (window, score_mod, rope, *by_position))
    ):
        q_offset = _position_of_queries(query, key, shown)
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    if rope is not None:
        query, key = _rotated(rope, query, key, input_positions, q_offset)
    return attention(
        query.astype(dtype),
        key.astype(dtype),
        value.astype(dtype),
        q_offset=q_offset,
        segment_ids=segment_ids,
        bias=bias,
        causal=is_causal,
        window=window,
        mask=mask if shown is None else shown,
        score_mod=score_mod,
        dropout_rate=dropout_rate,
        dropout_key=dropout_rng,
        batch_ids=0 if broadcast_dropout else None,
        head_ids=0 if broadcast_dropout else None,
        deterministic=flag("deterministic_gradients", deterministic_gradients),
        return_max=return_max,
        precision=_precision(precision),
        backend=backend,
        **options,
    )


def _position_of_queries(query: jax.Array, key: jax.Array, mask: jax.Array | None) -> Integers:
    """The `q_offset`. While Flax decodes it passes the whole cache, and only its mask tells how full."""
    *batch, queries, heads, _ = query.shape
    keys = key.shape[-3]
    if queries == keys or keys == 0:
        return 0
    if queries != 1 or mask is None:
        raise ValueError(
            f"With {queries} queries and {keys} keys, {'is_causal, ' * (queries == 1)}window, alibi_slopes, "
            "rope and functions need a q_offset: the position of the first query among the keys. "
            "A decoding step may pass on the mask that Flax builds instead."
        )
    check_broadcasts("mask", mask, (*batch, heads, 1, keys), "[*batch, heads, q, kv]")
    return jnp.where(mask, jnp.arange(keys)[None, None], 0).max((-3, -2, -1), initial=0)


@standard_promotion()
def _rotated(
    rope: nnx.RoPE, query: jax.Array, key: jax.Array, positions: Any, q_offset: Any
) -> list[jax.Array]:
    """While Flax decodes it passes the whole cache, as it was before any rotation."""
    queries, keys = query.shape[-3], key.shape[-3]
    if positions is None:
        from_zero = isinstance(q_offset, int) and q_offset == 0
        of_queries = None if from_zero else jnp.asarray(q_offset)[..., None] + jnp.arange(queries)
        return [_rotate(functools.partial(_by_tables, rope), query, of_queries), _rotate(rope, key, None)]
    if not (positions := jnp.asarray(positions)).shape[-1:] == (queries,) == (keys,):
        raise ValueError(
            f"input_positions has shape {positions.shape}, but must serve the {queries} queries and the "
            f"{keys} keys alike. Leave it out while decoding, where the cache tells the positions."
        )
    check_broadcasts("input_positions", positions, query.shape[:-2], "[*batch, length]")
    return [_rotate(rope, x, positions) for x in (query, key)]


def _rotate(rope: Callable[..., jax.Array], x: jax.Array, positions: jax.Array | None) -> jax.Array:
    """`rope` takes `[..., length, dim]`, and the positions of one sequence."""
    if positions is None or positions.ndim == 1:
        return rope(x.swapaxes(-2, -3), positions).swapaxes(-2, -3)
    positions = positions + jnp.zeros_like(x[..., 0, 0], positions.dtype)  # So they are sharded alike.
    return jax.vmap(functools.partial(_rotate, rope))(x, positions)


def _by_tables(rope: nnx.RoPE, x: jax.Array, positions: jax.Array | None) -> jax.Array:
    """Given positions, `rope` would pass over its tables, by which it has rotated the keys."""
    if positions is None or rope.cached_sin is None:
        return rope(x, positions)
    rows = copy.copy(rope)
    for name in ("cached_sin", "cached_cos"):
        vars(rows)[name] = nnx.Variable(jnp.take(getattr(rope, name)[...], positions, axis=0))
    return rows(x)


def _precision(precision: Any) -> Any:
    """Follows JAX's default where one is set, and serves a dot algorithm by a level at least as exact."""
    if precision is None:
        precision = jax.config.jax_default_matmul_precision
    name = precision.name if isinstance(precision, jax.lax.DotAlgorithmPreset) else precision
    if not (isinstance(name, str) and name in jax.lax.DotAlgorithmPreset.__members__) or "F64" in name:
        return precision
    return "highest" if name.startswith("F32") or "_X" in name else "default"


class MultiHeadAttention(nnx.MultiHeadAttention):
    """`nnx.MultiHeadAttention` on flash attention, with the same parameters and the same call.

    Takes every argument of the stock module except `attention_fn`, and those below.

    Args:
        rope, window, scale, softcap, deterministic_gradients, backend: as in `dot_product_attention`.
        alibi_slopes: `[heads]`. They are learned if they come as an `nnx.Param`.
        use_sinks: whether to add the parameter `sinks`, one logit a head.
        sinks_init: its initializer.
    """

    def __init__(
        self,
        *args: Any,
        rope: nnx.RoPE | None = None,
        window: tuple[int | None, int | None] | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: ArrayLike | nnx.Variable | None = None,
        use_sinks: bool = False,
        sinks_init: nnx.Initializer = nnx.initializers.zeros,
        deterministic_gradients: bool = False,
        backend: Backend | None = None,
        rngs: nnx.Rngs,
        **kwargs: Any,
    ) -> None:
        window = tuple(window) if isinstance(window, list) else window
        options = dict(window=window, scale=scale, softcap=softcap, backend=backend)
        options["deterministic_gradients"] = deterministic_gradients
        options |= {name: kwargs.pop(name) for name in NUMBERS if name in kwargs and name != "dropout_rate"}
        for name, x in options.items():
            if any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(x)):
                raise TypeError(f"{name} is fixed in the module, so it takes Python values, but got {x!r}.")
        super().__init__(*args, attention_fn=_AttentionFn(tuple(options.items())), rngs=rngs, **kwargs)
        if alibi_slopes is not None and not isinstance(alibi_slopes, nnx.Variable):
            alibi_slopes = nnx.Variable(jnp.asarray(alibi_slopes, jnp.float32))
        self.alibi_slopes = alibi_slopes
        self.rope = rope
        self.sinks = (
            nnx.Param(sinks_init(rngs.params(), (self.num_heads,), self.param_dtype))
            if flag("use_sinks", use_sinks)
            else None
        )

    def __call__(
        self,
        *args: Any,
        bias: ArrayLike | None = None,
        segment_ids: Integers | tuple[Integers, Integers] | None = None,
        q_offset: Integers | None = None,
        window: Window | None = None,
        score_mod: Callable[..., Any] | None = None,
        return_max: bool = False,
        **kwargs: Any,
    ) -> Any:
        """The stock call, with more of the arguments of `dot_product_attention`.

        `window` replaces the module's own, and here its bounds may be traced. `mask` may be a function,
        also while decoding. With `return_max`, each row's largest score follows the output, as
        `[*batch, q_length, heads]`.
        """
        decode = self.decode if kwargs.get("decode") is None else kwargs["decode"]
        if decode and q_offset is None and self.cache_index is not None:
            q_offset = self.cache_index[...]
        options: dict[str, Any] = dict(bias=bias, segment_ids=segment_ids, q_offset=q_offset, window=window)
        options |= {"score_mod": score_mod, "rope": getattr(self, "rope", None)}
        options["mask_function"] = kwargs.pop("mask") if callable(kwargs.get("mask")) else None
        for name in ("alibi_slopes", "sinks"):
            if (variable := getattr(self, name, None)) is not None:
                options[name] = variable[...]
        given = {name: x for name, x in options.items() if x is not None}
        attend, maxima = functools.partial(self.attention_fn, **given), []

        def keep_maxima(*args: Any, **kwargs: Any) -> jax.Array:
            out, row_max = attend(*args, **kwargs, return_max=True)
            maxima.append(row_max)
            return out

        if not (flag("return_max", return_max) or given):
            return super().__call__(*args, **kwargs)
        module: Any = _WithAttentionFn(self, keep_maxima if return_max else attend)
        out = nnx.MultiHeadAttention.__call__(module, *args, **kwargs)
        return (out, *maxima) if return_max else out


@dataclasses.dataclass(frozen=True)
class _WithAttentionFn:
    """Stands in for a module during one call, since the stock call hands no further arguments on."""

    module: nnx.Module
    attention_fn: Callable[..., jax.Array]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)


@dataclasses.dataclass(frozen=True)
class _AttentionFn:
    """`dot_product_attention` with a module's static options.

    Two `functools.partial`s are never equal, so with those NNX would compile each module anew.
    """

    options: tuple[tuple[str, Any], ...]

    def __call__(self, *args: Any, mask_function: masks.Mask | None = None, **kwargs: Any) -> jax.Array:
        """A `mask_function` bypasses the stock call, and is joined here to its mask of the filled cache."""
        if mask_function is not None:
            if (filled := kwargs.get("mask")) is not None:
                last = jnp.where(filled, jnp.arange(filled.shape[-1]), 0).max(initial=0)
                mask_function = masks.and_masks(mask_function, lambda b, h, q, kv: kv <= last)
            kwargs["mask"] = mask_function
        return dot_product_attention(*args, **dict(self.options) | kwargs)
