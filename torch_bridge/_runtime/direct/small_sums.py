"""The arithmetic around the kernels that XLA does for JAX, in `autodiff.py`, `call.py` and `dispatch.py`."""

from typing import Any

import torch

from jaxflash._core.dbias_cells import gradient
from jaxflash._core.spec import Extras, Saved, Spec
from jaxflash._kernels.hopper.bwd import delta_from


def of_options(
    spec: Spec,
    q: torch.Tensor,
    k: torch.Tensor,
    extras: Extras,
    saved: Saved,
    *parts: Any,
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """dQ, and the gradients of `spec.learned`, from what `launch_backward` gave. Without keys it is None."""
    (dq, terms, d_slopes, bias_sums), (_, lse, _, d_lse, lse_error) = parts, saved

    def of_live_rows(x: torch.Tensor) -> torch.Tensor:
        return torch.where(lse == -torch.inf, 0, x)

    sums = {}
    if "scale" in spec.learned:
        sums["scale"] = of_live_rows((q * dq).sum(-1)).sum()
        dq = (dq * extras.scale).to(q.dtype)
    if "alibi_slopes" in spec.learned:
        rows = of_live_rows(d_slopes.view(lse.shape))
        sums["alibi_slopes"] = _by_sequence(rows, extras.cu_seqlens_q) if extras.packed else rows.sum(-2)
    if "sinks" in spec.learned:
        delta = delta_from(terms, lse.shape) if terms is not None else 0 if d_lse is None else -d_lse
        shares = (extras.sinks - lse - (0 if lse_error is None else lse_error)).exp()
        sums["sinks"] = of_live_rows(-shares * delta)
    if "bias" in spec.learned:
        shape = (1, 1, 1, 1, *extras.bias.shape)[-4:]
        summed = (
            torch.zeros_like(extras.bias) if bias_sums is None else gradient(bias_sums, shape, k.shape[-3])
        )
        sums["bias"] = summed.reshape(extras.bias.shape).contiguous()
    learned = ((x, getattr(extras, name)) for name, x in sums.items())
    return dq, [x.sum_to_size(like.shape).to(like.dtype) for x, like in learned]


def _by_sequence(parts: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """Sums the rows of each, without atomics."""
    running = torch.nn.functional.pad(parts.double().T, (1, 0)).cumsum(-1).T
    return running[offsets.long().clamp(0, len(parts))].diff(dim=0)


def without_sinks_in_padding(lse: torch.Tensor, extras: Extras) -> torch.Tensor:
    if extras.sinks is None or extras.q_segment_ids is None:
        return lse
    return lse.masked_fill_(extras.q_segment_ids[..., None] < 0, -torch.inf)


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
