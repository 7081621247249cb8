"""Attention over a cache of keys and values that lies in pages."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Unpack

from jax.typing import ArrayLike, DTypeLike

from jaxflash._api.checks import arguments, pages
from jaxflash._api.checks.arguments import Integers, check_descales, take
from jaxflash._api.checks.lengths import check_values
from jaxflash._api.checks.mask_extents import check_extents
from jaxflash._api.checks.options import check_options
from jaxflash._api.paged_plan import PagedPlan
from jaxflash._core.keywords import PagedOptions, with_keywords
from jaxflash._core.kv_append import capacity
from jaxflash._core.spec import DESCALES
from jaxflash._core.split_kv import MOST_SPLITS
from jaxflash._transforms.jit import Call, flash_attention


@with_keywords
def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike | None,
    page_table: Integers | None,
    kv_lengths: Integers,
    *,
    cu_seqlens_q: Integers | None = None,
    plan: PagedPlan | None = None,
    batch_invariant: bool = False,
    v_dim: int | None = None,
    mask: Callable[..., Any] | None = None,
    score_mod: Callable[..., Any] | None = None,
    return_lse: bool = False,
    **options: Unpack[PagedOptions[ArrayLike, DTypeLike]],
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
        plan: from `plan_paged`. Without one, the call chooses its split-KV counts itself.
        batch_invariant: whether a sequence's result must have the same bits whatever else is in the batch.
        v_dim: for latent attention (MLA), where the values are the first `v_dim` columns of `k_pages`,
            whose `dim` may then be up to 576.
        mask, score_mod, return_lse: as in `varlen_attention`.
        **options: as in `attention`, with `[sequences]` for `[*batch]`. Whatever is in fp8 needs its
            descale, the cache too under any q. In MLA `v_descale` is `k_descale` by default.

    Returns:
        The output, shaped as q with `v_dim` for its last axis. With `return_lse`, a pair of that and
        the natural log-sum-exp, in float32 and without that axis.
    """
    own = dict(cu_seqlens_q=cu_seqlens_q, plan=plan, batch_invariant=batch_invariant, v_dim=v_dim, mask=mask)
    call = paged_call(q, k_pages, v_pages, page_table, kv_lengths, score_mod=score_mod, **own, **options)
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
    descales = take(options, *DESCALES)
    if v is None and not paging.fused and descales["v_descale"] is None:
        descales["v_descale"] = descales["k_descale"]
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
