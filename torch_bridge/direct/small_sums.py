"""The arithmetic around the kernels that XLA does for JAX, in `jaxflash/autodiff.py` and `dispatch.py`."""

from typing import Any

import torch

from jaxflash.kernels.hopper.backward import delta_from
from jaxflash.spec import Extras, Spec


def of_options(
    spec: Spec,
    q: torch.Tensor,
    extras: Extras,
    lse: torch.Tensor,
    d_lse: Any,
    dq: Any,
    terms: Any,
    d_slopes: Any,
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """dQ, and the gradients of `spec.learned`, from the rows' parts. Without keys there are no `terms`."""

    def of_live_rows(parts: torch.Tensor) -> torch.Tensor:
        return torch.where(lse == -torch.inf, 0, parts)

    sums = {}
    if "scale" in spec.learned:
        sums["scale"] = of_live_rows((q * dq).sum(-1)).sum()
        dq = (dq * extras.scale).to(q.dtype)
    if "alibi_slopes" in spec.learned:
        parts = of_live_rows(d_slopes.view(lse.shape))
        sums["alibi_slopes"] = _by_sequence(parts, extras.cu_seqlens_q) if extras.packed else parts.sum(-2)
    if "sinks" in spec.learned:
        delta = delta_from(terms, lse.shape) if terms is not None else 0 if d_lse is None else -d_lse
        sums["sinks"] = of_live_rows(-(extras.sinks - lse).exp() * delta)
    learned = ((x, getattr(extras, name)) for name, x in sums.items())
    return dq, [x.sum_to_size(like.shape).to(like.dtype) for x, like in learned]


def _by_sequence(parts: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Sums the rows of each, without atomics."""
    running = torch.nn.functional.pad(parts.double().T, (1, 0)).cumsum(-1).T
    return running[offsets.long().clamp(0, len(parts))].diff(dim=0)


def lse_without_keys(q: torch.Tensor, extras: Extras) -> torch.Tensor:
    """The sink, in the rows that are no padding."""
    lse = q.new_full(q.shape[:-1], -torch.inf, dtype=torch.float32)
    if extras.sinks is None:
        return lse
    row = torch.arange(q.shape[-3], device=q.device)
    if extras.packed:
        exists = (extras.cu_seqlens_q[0] <= row) & (row < extras.cu_seqlens_q[-1])
    else:
        lengths = len(row) if extras.q_lengths is None else extras.q_lengths
        exists = row < (lengths if isinstance(lengths, int) else lengths[..., None])
    return torch.where(exists[..., None], extras.sinks.float(), lse)
