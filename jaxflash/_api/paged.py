"""Attention over a cache of keys and values that lies in pages."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from jaxflash._api.checks import arguments, pages
from jaxflash._api.checks.arguments import Integers, Window
from jaxflash._api.checks.descales import check_descales
from jaxflash._api.checks.lengths import check_values
from jaxflash._api.checks.mask_extents import check_extents
from jaxflash._api.checks.options import check_options
from jaxflash._api.paged_plan import PagedPlan
from jaxflash._core.kv_append import capacity
from jaxflash._core.spec import Backend
from jaxflash._core.split_kv import MOST_SPLITS
from jaxflash._transforms.jit import Call, flash_attention


def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike | None,
    page_table: Integers | None,
    kv_lengths: Integers,
    *,
    cu_seqlens_q: Integers | None = None,
    kv_starts: Integers | None = None,
    plan: PagedPlan | None = None,
    batch_invariant: bool = False,
    v_dim: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: ArrayLike | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    mask: Callable[..., Any] | None = None,
    score_mod: Callable[..., Any] | None = None,
    q_descale: ArrayLike | None = None,
    k_descale: ArrayLike | None = None,
    v_descale: ArrayLike | None = None,
    precision: PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Computes `attention` for each sequence over its keys in a cache, which is read where it lies.

    Key `j` of sequence `s` is `k_pages[page_table[s, j // page_size], j % page_size]`. The last query of a
    sequence stands at the position of its last key. Unused slots may hold anything, and unused entries of
    the table -1. New lengths and tables compile nothing. There is no derivative.

    Args:
        q: `[sequences, q_len, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`, in bfloat16,
            float16, float32 or float8_e4m3fn.
        k_pages: `[pages, page_size, kv_heads, dim]`, with `dim <= 512`. It has the dtype of q, or under
            bfloat16 and float16 may be float8_e4m3fn.
        v_pages: `[pages, page_size, kv_heads, v_dim]`. If None, `k_pages` is either keys and values stacked
            as `[2, pages, page_size, kv_heads, dim]`, or a latent cache: see `v_dim`.
        page_table: `[sequences, pages]`, each sequence's pages in order. Where one page holds a whole
            sequence it may be `[sequences]`, or None to give sequence `s` page `s`.
        kv_lengths: `[sequences]`. How many keys each has, those of its queries included.
        cu_seqlens_q: `[sequences + 1]`. Sequence `s` has the queries from `cu_seqlens_q[s]` up to
            `cu_seqlens_q[s + 1]`.
        kv_starts: `[sequences]`. A sequence's keys before this index are padding.
        plan: from `plan_paged`. Without one, the call chooses how to split the keys itself.
        batch_invariant: whether a sequence's result must have the same bits whatever else is in the batch.
        v_dim: for latent attention, where the values are the first `v_dim` columns of `k_pages`, whose
            `dim` may then be up to 576.
        causal: whether to hide the keys after a query's position.
        window: `(left, right)`, how far a query sees from its position, inclusive. None leaves a
            side open. The bounds may be traced.
        scale: a scalar, by default `dim ** -0.5`. It may be traced.
        softcap: bounds the scaled scores, as `softcap * tanh(score / softcap)`.
        alibi_slopes: `[heads]` or `[sequences, heads]`. Adds `-slope * abs(position - key)` to the scores.
        sinks: `[heads]`. A logit that joins each row's softmax and has no value.
        mask: from `(sequence, head, q, kv)` to whether the key is seen. `q` and `kv` are positions within
            the sequence.
        score_mod: from `(score, sequence, head, q, kv)` to the score that the softmax gets, after the
            softcap and ALiBi.
        q_descale: for q in fp8, a factor on it that broadcasts to `[sequences, kv_heads]`. Whatever is in
            fp8 needs its descale. Pass 1.0 for values that are not scaled.
        k_descale: the same for the cache's keys, whatever the dtype of q.
        v_descale: the same for the values. In latent attention it is `k_descale` by default.
        precision: as in `jax.lax.dot`. A level below the highest lets float32 be multiplied in TF32.
        out_dtype: the dtype of q (the default), or float32. In fp8, bfloat16 (the default), float16
            or float32.
        return_lse: whether to return the log-sum-exp of each row's scores too.
        backend: "hopper" or "portable". None picks the fastest that supports the call.

    Returns:
        The output, shaped as q with `v_dim` for its last axis. With `return_lse`, a pair of that and
        the natural log-sum-exp, in float32 and without that axis.
    """
    call = paged_call(
        q,
        k_pages,
        v_pages,
        page_table,
        kv_lengths,
        cu_seqlens_q=cu_seqlens_q,
        kv_starts=kv_starts,
        plan=plan,
        batch_invariant=batch_invariant,
        v_dim=v_dim,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        mask=mask,
        score_mod=score_mod,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        precision=precision,
        out_dtype=out_dtype,
        backend=backend,
    )
    return flash_attention(*call, arguments.flag("return_lse", return_lse))


def paged_call(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    page_table: Any,
    kv_lengths: Any,
    *,
    cu_seqlens_q: Any = None,
    kv_starts: Any = None,
    plan: Any = None,
    batch_invariant: Any = False,
    v_dim: Any = None,
    q_descale: Any = None,
    k_descale: Any = None,
    v_descale: Any = None,
    **options: Any,
) -> Call:
    """Checks the arguments of `paged_attention`."""
    q = pages.check_queries(q, packed=cu_seqlens_q is not None)
    k, v, paging = pages.check_cache(q, k_pages, v_pages, v_dim)
    if cu_seqlens_q is not None:
        cu_seqlens_q = arguments.offsets("cu_seqlens_q", cu_seqlens_q)
    sequences = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    table = pages.check_table(page_table, sequences, paging)
    kv_lengths = arguments.integers("kv_lengths", kv_lengths)
    members = arguments.per_sequence((sequences,), "[sequences]", kv_lengths=kv_lengths, kv_starts=kv_starts)
    if v is None and not paging.fused and v_descale is None:
        v_descale = k_descale
    descales = q_descale, k_descale, v_descale
    members |= check_descales(q, descales, (sequences, k.shape[-2]), "[sequences, kv_heads]", cache=k)

    spec, extras = check_options(q, (sequences,), "sequences", **options)
    invariant = arguments.flag("batch_invariant", batch_invariant)
    spec = dataclasses.replace(spec, paging=paging, batch_invariant=invariant)
    if plan is not None:
        _check_plan(plan, sequences)
        spec = dataclasses.replace(spec, num_splits=plan.num_splits, sm_margin=plan.sm_margin)
        if plan.num_splits is None and not invariant:
            members["splits"] = plan.splits
    extras = extras._replace(cu_seqlens_q=cu_seqlens_q, page_table=table, **members)
    extras = check_values(extras, math.prod(q.shape[:-2]), capacity(table, paging), spec)
    check_extents(spec.functions, sequences, extras)
    return Call(spec, q, k, v, extras)


def _check_plan(plan: Any, sequences: int) -> None:
    if not isinstance(plan, PagedPlan):
        raise TypeError(f"plan must come from jaxflash.plan_paged, but is a {type(plan).__name__}.")
    if plan.num_splits is not None:
        arguments.count("plan.num_splits", plan.num_splits, 1, MOST_SPLITS)
    arguments.count("plan.sm_margin", plan.sm_margin, 0)
    if (shape := getattr(plan.splits, "shape", None)) != (sequences,):
        raise ValueError(
            f"plan has splits of shape {shape}, but the call has {sequences} sequences. Make a "
            "new one with jaxflash.plan_paged."
        )
