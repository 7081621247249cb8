"""Attention over a paged KV cache, and the split-KV plan that the layers of one step share."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxflash._api.checks import arguments, choices, pages
from jaxflash._api.checks.arguments import Integers, Window, check_descales, count, take, take_descales
from jaxflash._api.checks.functions import check_extents
from jaxflash._api.checks.lengths import check_choices, check_values
from jaxflash._api.checks.options import check_options
from jaxflash._base.indices import to_int32
from jaxflash._core.keywords import PagedOptions, with_keywords
from jaxflash._core.kv_append import capacity
from jaxflash._core.paging import Paging
from jaxflash._core.seqlens import FAR, read_sequence
from jaxflash._core.spec import AXES, Extras, Spec
from jaxflash._core.split_kv import MOST_SPLITS, Splitting
from jaxflash._kernels import devices
from jaxflash._transforms.jit import Call, flash_attention


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedPlan:
    """What `plan_paged` gives. It changes the speed of a call, and its result by no more than rounding.

    Attributes:
        splits: `[sequences]`. Each one's split-KV count: into how many parts its keys are cut.
        num_splits: the number that was asked for, if any. It is static.
        sm_margin: how many SMs to leave free. It is static.
    """

    splits: jax.Array
    num_splits: int | None = dataclasses.field(default=None, metadata={"static": True})
    sm_margin: int = dataclasses.field(default=0, metadata={"static": True})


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
    block_indices: Integers | None = None,
    block_counts: Integers | None = None,
    block_size: int = 64,
    assume_unique: bool = False,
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
        block_indices: `[sequences, q_len, kv_heads, choices]` or `[tokens, kv_heads, choices]`. Each query
            then sees only these blocks of its sequence's keys, as in `selection_attention`. It cannot be
            combined with ALiBi, `mask` or `score_mod`.
        block_counts, block_size, assume_unique: as in `selection_attention`. A block need not be a page.
        mask, score_mod, return_lse: as in `varlen_attention`.
        **options: as in `attention`, with `[sequences]` for `[*batch]`. Whatever is in fp8 needs its
            descale, the cache too under any q. In MLA `v_descale` is `k_descale` by default.

    Returns:
        The output, shaped as q with `v_dim` for its last axis. With `return_lse`, a pair of that and
        the natural log-sum-exp, in float32 and without that axis.
    """
    own = dict(cu_seqlens_q=cu_seqlens_q, plan=plan, batch_invariant=batch_invariant, v_dim=v_dim, mask=mask)
    blocks = dict(block_indices=block_indices, block_counts=block_counts, block_size=block_size)
    rest = dict(assume_unique=assume_unique, score_mod=score_mod, **own, **blocks, **options)
    call = paged_call(q, k_pages, v_pages, page_table, kv_lengths, **rest)
    return flash_attention(*call, arguments.flag("return_lse", return_lse))


def paged_call(q: Any, k_pages: Any, v_pages: Any, page_table: Any, kv_lengths: Any, **options: Any) -> Call:
    """Checks the arguments of `paged_attention`."""
    cu_seqlens_q, kv_starts = take(options, "cu_seqlens_q", "kv_starts").values()
    plan, v_dim = take(options, "plan", "v_dim").values()
    invariant = arguments.flag("batch_invariant", options.pop("batch_invariant", False))
    indices, counts = take(options, "block_indices", "block_counts").values()
    block_size = choices.check_block_size(options.pop("block_size", 64))
    unique = arguments.flag("assume_unique", options.pop("assume_unique", False))
    q = pages.check_queries(q, packed=cu_seqlens_q is not None)
    k, v, paging = pages.check_cache(q, k_pages, v_pages, v_dim)
    if cu_seqlens_q is not None:
        cu_seqlens_q = arguments.offsets("cu_seqlens_q", cu_seqlens_q)
    sequences = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    table = pages.check_table(page_table, sequences, paging)
    kv_lengths = arguments.integers("kv_lengths", kv_lengths)
    members = arguments.per_sequence((sequences,), "[sequences]", kv_lengths=kv_lengths, kv_starts=kv_starts)
    latent = v is None and not paging.fused
    descales = take_descales(options, latent)
    members |= check_descales(q, descales, (sequences, k.shape[-2]), "[sequences, kv_heads]", cache=k)

    spec, extras = check_options(q, (sequences,), "sequences", **options)
    spec = dataclasses.replace(spec, paging=paging, latent=latent, batch_invariant=invariant)
    if plan is not None:
        _check_plan(plan, sequences)
        spec = dataclasses.replace(spec, num_splits=plan.num_splits, sm_margin=plan.sm_margin)
        if plan.num_splits is None and not invariant:
            members["splits"] = plan.splits
    extras = extras._replace(cu_seqlens_q=cu_seqlens_q, page_table=table, **members)
    extras = check_values(extras, math.prod(q.shape[:-2]), capacity(table, paging), spec)
    check_extents(spec.functions, sequences, extras)
    if indices is not None:
        choices.refuse_positions(spec, extras)
        spec = dataclasses.replace(spec, block_size=block_size, assume_unique=unique)
        extras = extras._replace(selected=_check_blocks(q, k, indices, counts))
    elif counts is not None:
        raise ValueError("block_counts counts the choices in block_indices, but the call has none.")
    return Call(spec, q, k, v, extras)


def _check_blocks(q: Any, k: Any, indices: Any, counts: Any) -> tuple[Any, Any]:
    axes = "tokens, kv_heads" if q.ndim == 3 else "sequences, q_len, kv_heads"
    indices, counts = choices.check_blocks(indices, counts, (*q.shape[:-2], k.shape[-2]), axes)
    check_choices(FAR, FAR, indices.shape[-1], block_counts=counts)
    return choices.narrowed_on_host(indices), choices.narrowed_on_host(counts)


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


def plan_paged(
    kv_lengths: Integers,
    *,
    heads: int,
    kv_heads: int,
    q_len: int = 1,
    cu_seqlens_q: Integers | None = None,
    kv_starts: Integers | None = None,
    causal: bool = False,
    window: Window | None = None,
    num_splits: int | None = None,
    sm_margin: int = 0,
) -> PagedPlan:
    """Plans the calls of `paged_attention` in one step. New lengths compile nothing.

    A plan that was made for other lengths or options gives right results too, if more slowly.

    Args:
        kv_lengths: `[sequences]`, as in the calls. So are `cu_seqlens_q`, `kv_starts`, `causal` and `window`.
        heads: the query heads on one device.
        kv_heads: the key heads on one device.
        q_len: how many queries each sequence has, unless `cu_seqlens_q` is given.
        num_splits: cuts every sequence's keys into so many parts, from 1 to 128. None chooses by length.
        sm_margin: how many SMs the Hopper kernels leave free for other work.
    """
    rows = dict(q_len=q_len, cu_seqlens_q=cu_seqlens_q, kv_starts=kv_starts, causal=causal, window=window)
    spec, heads, kv_heads, extras = plan_call(
        kv_lengths, heads=heads, kv_heads=kv_heads, num_splits=num_splits, sm_margin=sm_margin, **rows
    )
    return PagedPlan(choose_splits(spec, heads, kv_heads, extras), spec.num_splits, spec.sm_margin)


def plan_call(
    kv_lengths: Any, *, heads: Any, kv_heads: Any, q_len: Any, sm_margin: Any, **options: Any
) -> tuple[Spec, int, int, Extras]:
    """Checks the arguments of `plan_paged`, and returns `(spec, heads, kv_heads, extras)`."""
    num_splits, cu_seqlens_q, kv_starts = take(options, "num_splits", "cu_seqlens_q", "kv_starts").values()
    heads, kv_heads = count("heads", heads, 1), count("kv_heads", kv_heads, 1)
    if heads % kv_heads:
        raise ValueError(f"The {heads} heads must be a multiple of the {kv_heads} kv_heads.")
    kv_lengths = arguments.integers("kv_lengths", kv_lengths)
    if kv_lengths.ndim != 1:
        raise ValueError(f"kv_lengths must be [sequences], but has shape {kv_lengths.shape}.")
    sequences = kv_lengths.shape
    members = arguments.per_sequence(sequences, "[sequences]", kv_lengths=kv_lengths, kv_starts=kv_starts)
    if cu_seqlens_q is not None:
        members["cu_seqlens_q"] = offsets = arguments.offsets("cu_seqlens_q", cu_seqlens_q)
        if offsets.shape[0] != sequences[0] + 1:
            raise ValueError(
                f"cu_seqlens_q must be [sequences + 1], but has shape {offsets.shape} where kv_lengths has "
                f"{sequences}."
            )
    any_q = jax.ShapeDtypeStruct((heads, 1), jnp.float32)
    spec, extras = check_options(any_q, sequences, "sequences", **options)
    spec = dataclasses.replace(
        spec,
        paging=Paging(1, FAR, False, 1, count("q_len", q_len, 0) if cu_seqlens_q is None else None),
        num_splits=None if num_splits is None else count("num_splits", num_splits, 1, MOST_SPLITS),
        sm_margin=count("sm_margin", sm_margin, 0),
    )
    return spec, heads, kv_heads, check_values(extras._replace(**members), FAR, FAR)


def choose_splits(spec: Spec, heads: int, kv_heads: int, extras: Extras) -> jax.Array:
    ctas = devices.current_target().ctas_per_sm * spec.usable(devices.num_sms())
    return _splits(spec, heads, kv_heads, ctas, extras)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _splits(spec: Spec, heads: int, kv_heads: int, num_sms: int, extras: Extras) -> jax.Array:
    """The split-KV counts, `[sequences]`, that a call would choose if its page table and q had no end."""
    assert spec.paging is not None
    if not (sequences := len(extras.kv_lengths)):
        return jnp.zeros(0, jnp.int32)
    if (q_len := spec.paging.q_len) is not None:
        extras = extras._replace(cu_seqlens_q=np.arange(sequences + 1) * q_len)
    members = {name: x for name, x in extras._asdict().items() if x is not None}
    extras = Extras(
        **{name: jnp.array(to_int32(x), ndmin=1 + len(AXES[name])) for name, x in members.items()}
    )
    splitting = Splitting(spec, extras, 1, FAR, heads, FAR, kv_heads, num_sms).with_room()
    sequence = read_sequence(spec, extras, 0, jnp.arange(sequences, dtype=jnp.int32), FAR, FAR)
    remaining = jax.lax.cumsum(splitting.work(sequence), reverse=True)
    return splitting.splits(0, sequence, remaining, remaining[0])
