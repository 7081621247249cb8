"""Checks the arguments that FlashAttention-3 adds, and puts them into jaxflash's terms."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from jaxflash import PagedPlan
from jaxflash._core.seqlens import FAR
from jaxflash._core.split_kv import MOST_SPLITS
from torch_bridge._adapters.flash_attn import arguments
from torch_bridge._adapters.flash_attn.arguments import DENSE, OFFSETS, PACKED, WindowSize
from torch_bridge._api.paged import plan_paged
from torch_bridge._runtime.arguments import FP8, common_device, number


class Sequences(NamedTuple):
    """Which tokens each sequence has. A side without offsets is a dense batch."""

    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    seqused_q: Any = None
    seqused_k: Any = None
    leftpad_k: Any = None
    attention_chunk: int = 0


class Tuning(NamedTuple):
    """What changes only the speed of a call. `num_splits` is 0 for any."""

    num_splits: int
    sm_margin: int


def tuning(num_splits: Any, pack_gqa: Any, sm_margin: Any) -> Tuning:
    """The kernels decide by themselves when the heads of a GQA group share a tile."""
    if pack_gqa not in (None, False, True):
        raise TypeError(f"pack_gqa must be None or a bool, but got {pack_gqa!r}.")
    if (sm_margin := _integer("sm_margin", sm_margin)) < 0:
        raise ValueError(f"sm_margin is {sm_margin}, but a number of SMs cannot be negative.")
    return Tuning(max(0, min(_integer("num_splits", num_splits), MOST_SPLITS)), sm_margin)


def chunk_size(attention_chunk: Any) -> int:
    return max(0, min(_integer("attention_chunk", attention_chunk), FAR))


def _integer(name: str, x: Any) -> Any:
    if not arguments.is_int(x := number(name, x)) and not isinstance(x, torch.SymInt):
        raise TypeError(f"{name} must be an int, but got {type(x).__name__}.")
    return x if isinstance(x, (int, torch.SymInt)) else int(x)


def options(
    q: Any, k: Any, scale: float | None, causal: bool, window_size: WindowSize, softcap: float, *descales: Any
) -> dict[str, Any]:
    """As in FlashAttention-3, the three descales count only in fp8. Engines pass them in any case."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor)):
        common_device(q=q, k=k)
    descales = descales if FP8 in (q.dtype, k.dtype) else (None, None, None)
    scores = arguments.score_options(scale, causal, window_size, softcap, None)
    return scores | arguments.descale_options(q, *descales)


def check_side(offsets_name: str, offsets: Any, **tensors: Any) -> None:
    """Checks the queries, or the keys and values, which are packed if they have offsets."""
    arguments.check_axes(DENSE if offsets is None else PACKED, **tensors)
    if offsets is not None:
        arguments.check_axes(OFFSETS, **{offsets_name: offsets})


def packed(name: str, x: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """A dense batch as packed sequences, with their offsets."""
    if offsets is not None:
        return x, arguments.summable(name, offsets)
    return x.flatten(0, 1), torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def optional_lengths(sequences: int, **given: Any) -> list[Any]:
    return [None if x is None else arguments.lengths(name, x, sequences) for name, x in given.items()]


def latent_queries(q: Tensor, qv: Any, k: Tensor, v: Tensor) -> Tensor:
    """`q·k + qv·v` is one product, of `[qv, q]` with latents `[v, k]` whose first columns are the values."""
    common_device(q=q, qv=qv)
    if FP8 in (q.dtype, k.dtype):
        raise TypeError("As in FlashAttention-3, qv does not work in fp8, where k and v have a descale each.")
    if qv.dtype != q.dtype:
        raise TypeError(f"qv must have the dtype of q, {q.dtype}, but has {qv.dtype}.")
    if qv.shape != (*q.shape[:-1], v.shape[-1]) or q.shape[-1] != k.shape[-1]:
        raise ValueError(
            f"qv must be as q but with the head dim of v, and q must have that of k. They are qv "
            f"{tuple(qv.shape)}, q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}."
        )
    return torch.cat([qv, q], -1)


def check_halves(k: Tensor, v: Tensor) -> None:
    """Checks keys and values that are to be joined into latents."""
    common_device(k=k, v=v)
    if k.dtype != v.dtype:
        raise TypeError(f"k and v must have one dtype, but have {k.dtype} and {v.dtype}.")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            f"k and v may differ only in head dim, but are {tuple(k.shape)} and {tuple(v.shape)}."
        )


def with_margin(plan: PagedPlan | None, sm_margin: int, q: Tensor, call: dict[str, Any]) -> PagedPlan | None:
    """The plan for a `call` of `paged_attention`. Only a plan can leave SMs free, so this may make one."""
    if not sm_margin:
        return plan
    if plan is not None:
        return PagedPlan(plan.splits, plan.num_splits, sm_margin)
    rows: Any = {name: call.get(name) for name in ("cu_seqlens_q", "kv_starts", "causal", "window")}
    sequences = arguments.count_sequences(q, rows["cu_seqlens_q"])
    return plan_paged(
        arguments.per_sequence(call["kv_lengths"], sequences, q.device),
        heads=q.shape[-2],
        kv_heads=call["k_pages"].shape[-2],
        q_len=q.shape[1] if q.ndim == 4 else 1,
        sm_margin=sm_margin,
        **rows,
    )


def results(result: Any, like: Tensor) -> Any:
    """The output with the token axes of `like`, or a pair of that and the lse as flash-attn lays it out."""
    out, lse = (result, None) if isinstance(result, Tensor) else result
    if out.ndim < like.ndim:
        out, lse = (None if x is None else x.unflatten(0, like.shape[:2]) for x in (out, lse))
    return out if lse is None else (out, arguments.heads_first(lse))
