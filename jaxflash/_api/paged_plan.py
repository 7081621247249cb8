"""Works out, once for all layers, into how many parts each sequence's keys are cut."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflash._api.checks import arguments
from jaxflash._api.checks.arguments import Integers, Window, count
from jaxflash._api.checks.lengths import check_values
from jaxflash._api.checks.options import check_options
from jaxflash._base.indices import to_int32
from jaxflash._core.paging import Paging
from jaxflash._core.seqlens import FAR, read_sequence
from jaxflash._core.spec import AXES, Extras, Spec
from jaxflash._core.split_kv import MOST_SPLITS, Splitting
from jaxflash._kernels import devices


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedPlan:
    """What `plan_paged` gives. It changes the speed of a call, and its result by no more than rounding.

    Attributes:
        splits: `[sequences]`. Into how many parts each sequence's keys are cut.
        num_splits: the number that was asked for, if any. It is static.
        sm_margin: how many multiprocessors to leave free. It is static.
    """

    splits: jax.Array
    num_splits: int | None = dataclasses.field(default=None, metadata={"static": True})
    sm_margin: int = dataclasses.field(default=0, metadata={"static": True})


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
        sm_margin: how many multiprocessors the Hopper kernels leave free for other work.
    """
    spec, heads, kv_heads, extras = plan_call(
        kv_lengths,
        heads=heads,
        kv_heads=kv_heads,
        q_len=q_len,
        cu_seqlens_q=cu_seqlens_q,
        kv_starts=kv_starts,
        causal=causal,
        window=window,
        num_splits=num_splits,
        sm_margin=sm_margin,
    )
    return PagedPlan(choose_splits(spec, heads, kv_heads, extras), spec.num_splits, spec.sm_margin)


def plan_call(
    kv_lengths: Any,
    *,
    heads: Any,
    kv_heads: Any,
    q_len: Any,
    num_splits: Any = None,
    sm_margin: Any,
    cu_seqlens_q: Any = None,
    kv_starts: Any = None,
    **options: Any,
) -> tuple[Spec, int, int, Extras]:
    """Checks the arguments of `plan_paged`. The two numbers are those of heads."""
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
    return _splits(spec, heads, kv_heads, spec.usable(devices.num_sms()), extras)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _splits(spec: Spec, heads: int, kv_heads: int, num_sms: int, extras: Extras) -> jax.Array:
    """As a call would choose them if its page table and its q had no end."""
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
