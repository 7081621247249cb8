"""`jaxflash.merge_attention` in plain PyTorch, which autograd differentiates."""

import functools
from typing import Any

import torch

from jaxflash._api.merge import check_parts
from torch_bridge._runtime.arguments import StandIns, common_device


def merge_attention(
    *parts: tuple[torch.Tensor, torch.Tensor], out_dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives the `(output, lse)` of attention over all the keys of the parts, as `jaxflash.merge_attention`.

    Args:
        parts: pairs `(output, lse)` of the same queries, on one device. The outputs are `[..., v_dim]`, and
            each lse is `[...]`. A row whose lse is infinite has no weight, whatever its output holds.
        out_dtype: that of the output, by default the common type of the parts' outputs.
    """
    if torch.compiler.is_compiling():
        out_dtype = out_dtype or functools.reduce(torch.promote_types, (out.dtype for out, _ in parts))
    else:
        out_dtype = _check(parts, out_dtype)
    # flash-attn marks a row without keys by +inf.
    parts = tuple([(out, lse.masked_fill(lse == torch.inf, -torch.inf)) for out, lse in parts])
    highest = functools.reduce(torch.maximum, (lse.detach().float() for _, lse in parts))
    total, weighted = torch.zeros_like(highest), torch.zeros_like(parts[0][0], dtype=torch.float32)
    for out, lse in parts:
        # The inner selections keep NaN out of the gradients.
        empty = lse == -torch.inf
        weight = torch.where(empty, 0, torch.where(empty, 0, lse - highest).exp())
        total = total + weight
        weighted = weighted + weight[..., None] * torch.where(empty[..., None], 0, out)
    total = torch.where(highest == -torch.inf, 1, total)
    return (weighted / total[..., None]).to(out_dtype), highest + total.log()


def _check(parts: tuple[Any, ...], out_dtype: Any) -> torch.dtype:
    """Returns the output's dtype."""
    stand_ins, pairs = StandIns(), list(parts)
    tensors: dict[str, Any] = {}
    for i, part in enumerate(parts):
        if isinstance(part, tuple | list):
            named = {f"parts[{i}][{side}]": x for side, x in enumerate(part)}
            tensors |= named
            pairs[i] = tuple(stand_ins.replace(**named).values())
    _, dtype = check_parts(pairs, **stand_ins.replace(out_dtype=out_dtype))
    common_device(**tensors)
    return getattr(torch, dtype.name)
