"""`paged_attention` and its plan, on tensors."""

import functools
from typing import Any

import jax
import torch
from jax.lax import PrecisionLike

from jaxflash.ops import arguments
from jaxflash.ops.arguments import flag
from jaxflash.ops.options import check_options
from jaxflash.ops.paged import paged_call
from jaxflash.ops.plan import PagedPlan
from jaxflash.ops.values import check_values
from jaxflash.sequences import FAR
from jaxflash.spec import Backend
from torch_bridge import dlpack, steps
from torch_bridge.arguments import Integers, Reals, StandIns, Window, check_number, common_device
from torch_bridge.autograd import untraced, without_derivative


@untraced
def paged_attention(
    q: torch.Tensor,
    k_pages: torch.Tensor,
    v_pages: torch.Tensor | None,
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
    scale: torch.Tensor | float | None = None,
    softcap: float | None = None,
    alibi_slopes: Reals | None = None,
    sinks: Reals | None = None,
    k_descale: Reals | None = None,
    v_descale: Reals | None = None,
    precision: PrecisionLike = None,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    backend: Backend | None = None,
) -> Any:
    """`jaxflash.paged_attention` on tensors, which describes the options.

    The call is ordered on the current stream. It has no derivative, and never copies the cache.

    Args:
        q: `[sequences, q_len, heads, dim]`, or `[tokens, heads, dim]` with `cu_seqlens_q`.
        k_pages: `[pages, page_size, kv_heads, dim]`, contiguous, in the dtype of q or float8_e4m3fn.
        v_pages: the same with `v_dim`. None if `k_pages` is the fused `[2, pages, ...]`, or latent.
        page_table: `[sequences, pages]`, or for a contiguous cache `[sequences]` or None.
        kv_lengths: `[sequences]`. How many keys each has, those of its queries included.
        plan: from `torch_bridge.plan_paged`.

    Returns:
        The output, shaped as q with `v_dim` for its last axis. With `return_lse`, a pair of that and
        the log-sum-exp, in float32 and without that axis.
    """
    device = check_cache(k_pages, v_pages, q=q)
    check_number("softcap", softcap)
    return_lse, stand_ins = flag("return_lse", return_lse), StandIns()
    known = stand_ins.replace(
        q=q,
        k_pages=k_pages,
        v_pages=v_pages,
        page_table=page_table,
        kv_lengths=kv_lengths,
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
        k_descale=k_descale,
        v_descale=v_descale,
        precision=precision,
        out_dtype=out_dtype,
        backend=backend,
    )
    call = paged_call(**known)
    operands = q, k_pages, v_pages, stand_ins.restore(call.extras, device)
    run = functools.partial(dlpack.run, steps.forward, call.spec, *operands)
    out, lse = without_derivative("paged_attention", run, operands)
    return (out, lse) if return_lse else out


@untraced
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
    """`jaxflash.plan_paged` on tensors, which describes the arguments.

    The plan's `splits` is a tensor on the device of `kv_lengths`. If that is on the host and JAX has a
    GPU, it is on the current one.
    """
    stand_ins = StandIns()
    given = stand_ins.replace(kv_lengths=kv_lengths, cu_seqlens_q=cu_seqlens_q, kv_starts=kv_starts)
    members = {name: arguments.integers(name, x) for name, x in given.items() if x is not None}
    if kv_lengths is None or members["kv_lengths"].ndim != 1:
        raise ValueError("kv_lengths must be [sequences], one integer for each.")
    sequences = members["kv_lengths"].shape
    arguments.per_sequence(sequences, "[sequences]", kv_starts=members.get("kv_starts"))
    if cu_seqlens_q is not None:
        arguments.offsets("cu_seqlens_q", members["cu_seqlens_q"])
    any_q = jax.ShapeDtypeStruct((1, 1), "float32")
    spec, extras = check_options(any_q, sequences, "sequences", **stand_ins.replace(window=window))
    extras = check_values(extras._replace(**members), FAR, FAR)

    # The window's bounds travel as arrays, and the program's own checks see to all that is static.
    bounds = [(spec.window_left, extras.window_left), (spec.window_right, extras.window_right)]
    arrays = {name: getattr(extras, name) for name in members}
    arrays["window"] = [traced if x is None else arguments.integers("window", x) for x, traced in bounds]
    counts = {"heads": heads, "kv_heads": kv_heads, "q_len": q_len, "sm_margin": sm_margin}
    static = {**counts, "num_splits": num_splits, "causal": flag("causal", causal)}
    for name, x in static.items():
        check_number(name, x)
    arrays = stand_ins.restore(arrays, _plan_device(kv_lengths))
    splits: Any = dlpack.run(steps.plan, tuple(static.items()), arrays)[0]
    return PagedPlan(splits, num_splits and int(num_splits), int(sm_margin))


def check_cache(k_pages: Any, v_pages: Any, **others: Any) -> torch.device:
    """Returns the device, which the cache must share with the other tensors."""
    cache = {"k_pages": k_pages} | ({} if v_pages is None else {"v_pages": v_pages})
    device = common_device(**others, **cache)
    for name, x in cache.items():
        if x.layout == torch.strided and not x.is_nested and (reason := dlpack.reason_to_copy(x)):
            raise ValueError(
                f"{name} {reason}, so every call would have to copy the cache. Allocate it with torch.empty "
                "or torch.zeros, as [pages, page_size, kv_heads, dim] or two of those stacked."
            )
    return device


def _plan_device(kv_lengths: Any) -> torch.device:
    if isinstance(kv_lengths, torch.Tensor) and kv_lengths.is_cuda:
        return kv_lengths.device
    return torch.device("cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else "cpu")


def reason_to_copy(cache: torch.Tensor) -> str | None:
    """Why the kernels cannot use a cache where it lies, if they cannot."""
    return None if torch.compiler.is_compiling() else dlpack.reason_to_copy(cache)
