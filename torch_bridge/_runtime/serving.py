"""Checks and runs the calls on a cache, given their arguments by name."""

from collections.abc import Sequence
from typing import Any

import jax
import torch

from jaxflash._api.append_kv import append_call
from jaxflash._api.paged import paged_call, plan_call
from torch_bridge._runtime import transport
from torch_bridge._runtime.arguments import Buffers, common_device
from torch_bridge._runtime.checked_calls import check_call


def attend(arguments: dict[str, Any], into: Buffers = ()) -> Sequence[torch.Tensor]:
    return transport.checked_forward(*check_call(paged_call, device_of_cache, arguments), into)


def append(arguments: dict[str, Any]) -> torch.Tensor | None:
    """Returns the rotated queries, if any."""
    return transport.checked_append(*check_call(append_call, device_of_cache, arguments))


def append_and_attend(arguments: dict[str, Any]) -> Sequence[torch.Tensor] | None:
    """`append` of dense k and v, then `attend`, in one step. Or else None, and nothing is written.

    `kv_lengths` lie on the device, and lack the new tokens. With rotary tables, q turns as the keys do.
    """
    return transport.checked_append_and_forward(*check_call(_appending_call, device_of_cache, arguments))


def _appending_call(k: Any, v: Any, **call: Any) -> tuple[Any, ...]:
    rotary = {name: call.pop(name) for name in [*call] if name.startswith("rotary_")}
    writing = {name: call[name] for name in ("k_pages", "v_pages", "page_table", "kv_lengths", "k_descale")}
    writing["v_descale"] = None if v is None else call["v_descale"]
    writing |= dict.fromkeys(("cu_seqlens_q", "kv_starts", "slots", "positions"))
    written = append_call(k, v, q=None if rotary["rotary_cos"] is None else call["q"], **writing, **rotary)
    return *paged_call(**call), *written


def plan(arguments: dict[str, Any]) -> torch.Tensor:
    checked, tensors = check_call(plan_call, lambda x: plan_device(x["kv_lengths"]), arguments)
    return transport.plan(checked.device, *checked.call(tensors))


def plan_device(kv_lengths: Any) -> torch.device:
    if isinstance(kv_lengths, torch.Tensor) and (kv_lengths.is_cuda or kv_lengths.is_meta):
        return kv_lengths.device
    if torch.cuda.is_available():
        current = torch.device("cuda", torch.cuda.current_device())
        if transport.direct_gpu(current) or jax.default_backend() == "gpu":
            return current
    return torch.device("cpu")


def device_of_cache(arguments: dict[str, Any]) -> torch.device:
    """The one device of the cache and the tokens. Raises if the kernels would have to copy the cache."""
    tensors = {
        name: x for name in ("k", "v", "q", "k_pages", "v_pages") if (x := arguments.get(name)) is not None
    }
    device = common_device(**tensors)
    for name in ("k_pages", "v_pages"):
        x = tensors.get(name)
        if x is None or x.layout != torch.strided or x.is_nested:
            continue
        if reason := transport.reason_to_copy(x, arguments.get("backend")):
            raise ValueError(
                f"{name} {reason}, so every call would have to copy the cache. Allocate it with torch.empty "
                "or torch.zeros, as [pages, page_size, kv_heads, dim] or two of those stacked."
            )
    return device
