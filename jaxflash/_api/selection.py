"""Attention over the blocks of keys that each query has chosen."""

import dataclasses
import functools
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import Integers
from jaxflash._api.checks.lengths import check_choices
from jaxflash._api.checks.options import check_options
from jaxflash._base.indices import to_int32
from jaxflash._base.varying_axes import vary_together
from jaxflash._core import selection_lists
from jaxflash._core.keywords import KernelOptions, with_keywords
from jaxflash._core.softmax import finite
from jaxflash._core.spec import Array, Extras, Spec
from jaxflash._transforms.autodiff import attend
from jaxflash._transforms.jit import Inputs, arrange
from jaxflash._transforms.sharding import replicated, shard_together

BLOCK_SIZES = (16, 32, 64)


class Choices(NamedTuple):
    """The integer arguments of `selection_attention`, in the shapes that the caller gave them."""

    block_indices: Array
    block_counts: Array
    cu_seqlens: Array


@with_keywords
def selection_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    block_indices: Integers,
    block_counts: Integers | None,
    cu_seqlens: Integers | None = None,
    *,
    block_size: int = 64,
    scale: ArrayLike | None = None,
    return_lse: bool = False,
    return_stats: bool = False,
    **options: Unpack[KernelOptions[DTypeLike]],
) -> Any:
    """Attends to chosen blocks of keys: the selection branch of Native Sparse Attention.

    The heads of token `t` that share KV head `h` see the blocks `block_indices[t, h, :block_counts[t, h]]`.
    Block `b` holds the keys from `b * block_size` on, counted from the start of the token's sequence.
    Indices may come in any order. One that is repeated counts once, and one that is negative or out of
    range is skipped. A query without keys has output 0, lse `-inf` and gradient 0. Other sequences never
    reach a result, even if they hold NaN. Gradients have the same bits on every run.

    Args:
        q: `[*batch, queries, heads, dim]`, or with `cu_seqlens` `[tokens, heads, dim]`. In bfloat16,
            float16 or float32, with `dim <= 512`.
        k: `[*batch, keys, kv_heads, dim]` or `[tokens, kv_heads, dim]`, where `kv_heads` divides `heads`.
            The last query stands at the position of the last key.
        v: shaped like k, with a last axis `v_dim <= 512` of its own.
        block_indices: `[*batch, queries, kv_heads, choices]` or `[tokens, kv_heads, choices]`.
        block_counts: how many of the choices hold. It broadcasts to `block_indices` without its last
            axis. None takes them all.
        cu_seqlens: `[sequences + 1]`. Sequence `s` has the tokens from `cu_seqlens[s]` up to
            `cu_seqlens[s + 1]`.
        block_size: 16, 32 or 64.
        causal: whether to hide the keys after a query's position, also within a chosen block.
        return_stats: whether to return each row's maximum and sum too, in place of the lse.
        scale, return_lse, **options: as in `attention`.

    Returns:
        The output, shaped like q with `v_dim` for its last axis. With `return_lse`, a pair of that and the
        natural log-sum-exp, `[..., heads]` in float32. With `return_stats`, `(out, m, l)`, where `m` is the
        largest scaled score and `l = sum(exp(score - m))`, each `[..., heads, 1]` in float32. `m` counts as
        a constant, and everything else is differentiable in q, k, v and `scale`.
    """
    own = dict(block_size=block_size, scale=scale, return_lse=return_lse, return_stats=return_stats)
    call = selection_call(q, k, v, block_indices, block_counts, cu_seqlens, **own, **options)
    out, lse, *stats = attend_selected(*call)
    return (out, *stats) if return_stats else (out, lse) if return_lse else out


def selection_call(
    q: Any, k: Any, v: Any, block_indices: Any, block_counts: Any, cu_seqlens: Any = None, **options: Any
) -> tuple[Spec, Any, Any, Any, Extras, Choices]:
    """Checks the arguments of `selection_attention`."""
    block_size = options.pop("block_size", 64)
    with_max, with_lse = (arguments.flag(x, options.pop(x, False)) for x in ("return_stats", "return_lse"))
    q, k, v = arguments.check_tensors(q, k, v, packed=cu_seqlens is not None)
    if cu_seqlens is not None:
        cu_seqlens = arguments.offsets("cu_seqlens", cu_seqlens)
        if q.shape[0] != k.shape[0]:
            raise ValueError(
                f"With cu_seqlens, q and k must have the same tokens, but have {q.shape[0]} and {k.shape[0]}."
            )
    if arguments.count("block_size", block_size, -selection_lists.NONE) not in BLOCK_SIZES:
        raise ValueError(f"block_size must be 16, 32 or 64, but is {block_size}.")
    if with_lse and with_max:
        raise ValueError("return_lse and return_stats are both set. Choose one: the lse is m + log(l).")

    rows = (*q.shape[:-2], k.shape[-2])
    axes = "*batch, queries, kv_heads" if cu_seqlens is None else "tokens, kv_heads"
    block_indices = arguments.integers("block_indices", block_indices)
    if block_indices.shape[:-1] != rows:
        raise ValueError(
            f"block_indices has shape {block_indices.shape}, but must be [{axes}, choices] = "
            f"({', '.join(map(str, rows))}, choices)."
        )
    if block_counts is not None:
        block_counts = arguments.integers("block_counts", block_counts)
        arguments.check_broadcasts("block_counts", block_counts, rows, f"[{axes}]")
    spec, extras = check_options(q, (), "", deterministic=True, **options)
    spec = dataclasses.replace(spec, block_size=int(block_size), with_max=with_max)
    check_choices(q.shape[-3], block_indices.shape[-1], block_counts=block_counts, cu_seqlens=cu_seqlens)
    choices = Choices(block_indices, block_counts, cu_seqlens)
    # On its way to the device, NumPy's int64 would wrap.
    narrowed = jax.tree.map(lambda x: to_int32(x) if isinstance(x, np.ndarray) else x, choices)
    return spec, q, k, v, extras, narrowed


@functools.partial(jax.jit, static_argnums=0)
def attend_selected(spec: Spec, q: Array, k: Array, v: Array, extras: Extras, choices: Choices) -> Any:
    """`(out, lse)`, and with `Spec.with_max` also `m` and `l`."""
    out, lse, *row_max = attend(spec, *arrange_selected(spec, q, k, v, extras, choices))
    out = out[..., : v.shape[-1]]
    if not row_max:
        return out, lse
    m = jax.lax.stop_gradient(*row_max)
    row_sum = jnp.where(m == -jnp.inf, 0.0, jnp.exp(lse - finite(m)))
    return out, lse, m[..., None], row_sum[..., None]


def arrange_selected(spec: Spec, q: Array, k: Array, v: Array, extras: Extras, choices: Choices) -> Inputs:
    """The operands of a step, with each query's blocks in `Extras.selected`."""
    indices, counts, offsets = jax.tree.map(to_int32, choices)
    if offsets is not None:
        offsets = selection_lists.tidy(replicated(offsets), len(q))
    blocks = selection_lists.selected(spec, indices, counts, offsets, k.shape[-3])
    extras = extras._replace(cu_seqlens_q=offsets, cu_seqlens_k=offsets, selected=blocks)
    return vary_together(shard_together(arrange(spec, q, k, v, extras)))
