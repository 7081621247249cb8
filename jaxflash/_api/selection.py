"""Attention over the blocks of keys that each query has chosen."""

import dataclasses
import functools
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import Integers
from jaxflash._api.checks.choices import check_block_size, check_blocks, narrowed_on_host
from jaxflash._api.checks.lengths import check_choices
from jaxflash._api.checks.options import check_options
from jaxflash._base.indices import to_int32
from jaxflash._base.promotion import standard_promotion
from jaxflash._base.varying_axes import vary_together
from jaxflash._core import selection_lists
from jaxflash._core.keywords import SelectionOptions, with_keywords
from jaxflash._core.softmax import finite
from jaxflash._core.spec import Array, Extras, Spec
from jaxflash._transforms.autodiff import Inputs, attend
from jaxflash._transforms.jit import arrange, promise_latent
from jaxflash._transforms.sharding import replicated, shard_together


class Choices(NamedTuple):
    """The integer arguments of `selection_attention`, in the shapes that the caller gave them."""

    block_indices: Array
    block_counts: Array
    cu_seqlens: Array
    cu_seqlens_k: Array = None


@with_keywords
def selection_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None,
    block_indices: Integers,
    block_counts: Integers | None,
    cu_seqlens: Integers | None = None,
    *,
    block_size: int = 64,
    v_dim: int | None = None,
    scale: ArrayLike | None = None,
    return_lse: bool = False,
    return_stats: bool = False,
    **options: Unpack[SelectionOptions[ArrayLike, DTypeLike]],
) -> Any:
    """Attends to chosen blocks of keys, as in Native Sparse Attention and DeepSeek Sparse Attention.

    The heads of token `t` that share KV head `h` see the blocks `block_indices[t, h, :block_counts[t, h]]`.
    Block `b` holds the keys from `b * block_size` on, counted from the start of the token's sequence.
    Indices may come in any order. One that is repeated counts once, and one that is negative or out of
    range is skipped. A query without keys has output 0, gradient 0, and lse `-inf` or its sink. Other
    sequences, and blocks that no query chose, never reach a result, even if they hold NaN.

    Args:
        q: `[*batch, queries, heads, dim]`, or with `cu_seqlens` `[tokens, heads, dim]`. In bfloat16,
            float16 or float32, with `dim <= 512`.
        k: `[*batch, keys, kv_heads, dim]` or `[tokens, kv_heads, dim]`, where `kv_heads` divides `heads`.
            The last query of a sequence stands at the position of its last key.
        v: shaped like k, with a last axis `v_dim <= 512` of its own. None for latent attention.
        block_indices: `[*batch, queries, kv_heads, choices]` or `[tokens, kv_heads, choices]`.
        block_counts: how many of the choices hold. It broadcasts to `block_indices` without its last
            axis. None takes them all.
        cu_seqlens: `[sequences + 1]`. Sequence `s` has the tokens from `cu_seqlens[s]` up to
            `cu_seqlens[s + 1]`.
        cu_seqlens_k: the same for the keys. By default it is `cu_seqlens`.
        block_size: a power of two from 1, which selects single tokens, to 128.
        v_dim: for latent attention (MLA), where `v` is None and the values are the first `v_dim` columns of
            k. `dim` may then be up to 576.
        assume_unique: promises that no query names a block twice, which spares a sort. If one does, that
            block may count twice.
        deterministic: whether the gradients must have the same bits on every run. With blocks of 16 keys or
            more and head dims up to 256 they always do.
        causal: whether to hide the keys after a query's position, also within a chosen block.
        return_stats: whether to return each row's maximum and sum too, in place of the lse.
        scale, sinks, return_lse, **options: as in `attention`.

    Returns:
        The output, shaped like q with `v_dim` for its last axis. With `return_lse`, a pair of that and the
        natural log-sum-exp, `[..., heads]` in float32. With `return_stats`, `(out, m, l)`, where `m` is the
        largest scaled score and `l = sum(exp(score - m))`, each `[..., heads, 1]` in float32. A sink counts
        in both as one more score, so the lse is always `m + log(l)`. `m` counts as a constant, and everything
        else is differentiable in q, k, v, `scale` and `sinks`.
    """
    v, latent = arguments.latent_values(k, v, v_dim)
    own = dict(block_size=block_size, scale=scale, return_lse=return_lse, return_stats=return_stats)
    call = selection_call(q, k, v, block_indices, block_counts, cu_seqlens, latent=latent, **own, **options)
    return _attend(*call, bool(return_lse))


def selection_call(
    q: Any, k: Any, v: Any, block_indices: Any, block_counts: Any, cu_seqlens: Any = None, **options: Any
) -> tuple[Spec, Any, Any, Any, Extras, Choices]:
    """Checks the arguments of `selection_attention`, with v and `latent` from `latent_values`."""
    latent, with_max, with_lse, unique = (
        arguments.flag(name, options.pop(name, False))
        for name in ("latent", "return_stats", "return_lse", "assume_unique")
    )
    q, k, v = arguments.check_tensors(q, k, v, packed=cu_seqlens is not None, latent=latent)
    offsets = _check_offsets(q, k, cu_seqlens, options.pop("cu_seqlens_k", None))
    block_size = check_block_size(options.pop("block_size", 64))
    if with_lse and with_max:
        raise ValueError("return_lse and return_stats are both set. Choose one: the lse is m + log(l).")

    axes = "*batch, queries, kv_heads" if cu_seqlens is None else "tokens, kv_heads"
    indices, counts = check_blocks(block_indices, block_counts, (*q.shape[:-2], k.shape[-2]), axes)
    spec, extras = check_options(q, (), "", **options)
    spec = dataclasses.replace(spec, block_size=block_size, assume_unique=unique, with_max=with_max)
    spec = _for_kernels(promise_latent(spec, k, v, latent), q.shape[-1], v.shape[-1])
    check_choices(q.shape[-3], k.shape[-3], indices.shape[-1], block_counts=counts, **offsets)
    return spec, q, k, v, extras, Choices(*map(narrowed_on_host, (indices, counts, *offsets.values())))


def _check_offsets(q: Any, k: Any, cu_seqlens: Any, cu_seqlens_k: Any) -> dict[str, Any]:
    """Both offsets by name, each None if it is not given."""
    if cu_seqlens is not None:
        cu_seqlens = arguments.offsets("cu_seqlens", cu_seqlens)
    if cu_seqlens_k is not None:
        if cu_seqlens is None:
            raise ValueError("cu_seqlens_k is for packed calls, which need cu_seqlens for the queries too.")
        cu_seqlens_k = arguments.offsets("cu_seqlens_k", cu_seqlens_k)
        if cu_seqlens.shape != cu_seqlens_k.shape:
            raise ValueError(
                "cu_seqlens and cu_seqlens_k must describe the same number of sequences, but have shapes "
                f"{cu_seqlens.shape} and {cu_seqlens_k.shape}."
            )
    elif cu_seqlens is not None and q.shape[0] != k.shape[0]:
        raise ValueError(
            f"With cu_seqlens, q and k must have the same tokens, but have {q.shape[0]} and {k.shape[0]}. "
            "Pass cu_seqlens_k for the keys."
        )
    return {"cu_seqlens": cu_seqlens, "cu_seqlens_k": cu_seqlens_k}


def _for_kernels(spec: Spec, dim: int, v_dim: int) -> Spec:
    """Prefers the kernels whose tokens share a tile. They take sorted lists, and never add atomically."""
    shared = dataclasses.replace(spec, block_size=64, block_parts=2) if spec.block_size == 128 else spec
    if selection_lists.is_gathered(shared, dim, v_dim):
        return spec
    return dataclasses.replace(shared, deterministic=True, assume_unique=False)


@functools.partial(jax.jit, static_argnums=(0, 6))
def _attend(
    spec: Spec, q: Array, k: Array, v: Array, extras: Extras, choices: Choices, with_lse: bool
) -> Any:
    out, lse, *stats = attend_selected(spec, q, k, v, extras, choices)
    return (out, *stats) if stats else (out, lse) if with_lse else out


@standard_promotion()
def attend_selected(spec: Spec, q: Array, k: Array, v: Array, extras: Extras, choices: Choices) -> Any:
    """`(out, lse)`, and with `Spec.with_max` also `m` and `l`."""
    out, lse, *row_max = attend(spec, arrange_selected(spec, q, k, v, extras, choices))
    out = out[..., : v.shape[-1]]
    if not row_max:
        return out, lse
    (m,) = row_max
    if extras.sinks is not None:  # A token of no sequence has no sink.
        m = jnp.where(lse == -jnp.inf, m, jnp.maximum(m, extras.sinks.astype(m.dtype)))
    m = jax.lax.stop_gradient(m)
    row_sum = jnp.where(m == -jnp.inf, 0.0, jnp.exp(lse - finite(m)))
    return out, lse, m[..., None], row_sum[..., None]


def arrange_selected(spec: Spec, q: Array, k: Array, v: Array, extras: Extras, choices: Choices) -> Inputs:
    """The operands of a step, with each query's blocks in `Extras.selected`."""
    indices, counts, q_offsets, k_offsets = jax.tree.map(to_int32, choices)
    if q_offsets is not None:
        q_offsets = selection_lists.tidy(replicated(q_offsets), len(q))
        k_offsets = q_offsets if k_offsets is None else selection_lists.tidy(replicated(k_offsets), len(k))
    extras = extras._replace(cu_seqlens_q=q_offsets, cu_seqlens_k=k_offsets)
    extras = extras._replace(selected=selection_lists.selected(spec, indices, counts, extras, k.shape[-3]))
    return vary_together(shard_together(arrange(spec, q, k, v, extras)))
