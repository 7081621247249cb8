"""Puts flash-attn's arguments into jaxflash's terms, and jaxflash's errors back into flash-attn's."""

import numbers
import re
from typing import Any

import numpy as np
import torch

from jaxflash._api.checks.lengths import debugging
from torch_bridge._private_torch import disable_dynamo, functorch_is_active
from torch_bridge._runtime.arguments import FP8, number
from torch_bridge._runtime.distributed import is_wrapper

type Length = int | torch.Tensor
type WindowSize = tuple[Length, Length] | torch.Tensor


class Names:
    """A context that renames the arguments in an error. An outer one renames what an inner one gives.

    Dynamo enters it only if it is made where it is used.
    """

    def __init__(self, names: dict[str, str]) -> None:
        self._names = names

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if kind is TypeError or kind is ValueError:
            error.args = (re.sub(r"\w+(\.\w+)*", lambda word: self._names.get(word[0], word[0]), str(error)),)


OPTION_NAMES = {"scale": "softmax_scale", "dropout_rate": "dropout_p"}


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
) -> dict[str, Any]:
    """The options that every call has. As in flash-attn, the slopes are not trained."""
    if isinstance(alibi_slopes, torch.Tensor) and alibi_slopes.requires_grad:
        alibi_slopes = alibi_slopes.detach()
    softcap = number("softcap", softcap)
    return {
        "scale": softmax_scale,
        "causal": causal,
        "window": window(window_size),
        "softcap": None if isinstance(softcap, (float, numbers.Real)) and softcap <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def descale_options(q: torch.Tensor, q_descale: Any, k_descale: Any, v_descale: Any) -> dict[str, Any]:
    """As in FlashAttention-3, one that is missing counts as 1 if q is in fp8.

    That library has no fp8 cache under any other q, so such a cache needs its descales as it does elsewhere.
    """
    descales = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    return {name: 1.0 if x is None else x for name, x in descales.items()} if q.dtype == FP8 else descales


def window(window_size: WindowSize) -> tuple[int | None, int | None] | None:
    sides: Any = window_size
    is_pair = isinstance(sides, (tuple, list)) and len(sides) == 2
    are_ints = is_pair and isinstance(sides[0], int) and isinstance(sides[1], int)
    left, right = sides if are_ints else _read_window(sides)
    return None if left < 0 and right < 0 else (None if left < 0 else left, None if right < 0 else right)


@disable_dynamo
def _read_window(window_size: Any) -> list[Any]:
    """As in flash-attn, bounds that come in tensors or arrays are read on the host."""
    sides = window_size.tolist() if isinstance(window_size, (torch.Tensor, np.ndarray)) else window_size
    if isinstance(sides, (tuple, list)) and len(sides) == 2:
        sides = [number("window_size", x) for x in sides]
        if all(is_int(x) or isinstance(x, torch.SymInt) for x in sides):
            return [x if isinstance(x, torch.SymInt) else int(x) for x in sides]
    raise TypeError(f"window_size must be two ints, with -1 for an open side, but got {window_size!r}.")


def summable(name: str, x: torch.Tensor) -> torch.Tensor:
    """Lengths or offsets in a dtype in which their sums and differences do not wrap."""
    if x.dtype is torch.int32 or x.dtype is torch.int64:
        return x
    if x.dtype is torch.bool or x.is_floating_point():
        raise TypeError(f"{name} must hold integers, but has dtype {x.dtype}.")
    return x.long()


def is_read_on_host(x: Length) -> bool:
    """Whether the checks will see the values of these integers. It is for eager calls."""
    return not isinstance(x, torch.Tensor) or x.is_cpu or debugging.value


def may_check(x: Length | None) -> bool:
    """Whether these integers have values, and the checks would read them."""
    if torch.compiler.is_compiling() or functorch_is_active():
        return False
    return not isinstance(x, torch.Tensor) or (is_read_on_host(x) and not is_wrapper(x))


def lengths(name: str, x: Any, sequences: int) -> Length:
    """An int, or a `summable` tensor with one integer for each sequence or for all."""
    if not isinstance(x, torch.Tensor):
        if not is_int(x) or isinstance(x, bool):
            raise TypeError(f"{name} must be an int or a tensor, but got {type(x).__name__}.")
        return x if isinstance(x, int) else int(x)
    if x.ndim > 1 or not (x.numel() == sequences or x.numel() == 1):
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but the call has {sequences} sequences.")
    return summable(name, x)


def per_sequence(x: Length, sequences: int, device: torch.device) -> torch.Tensor:
    """What `lengths` gave, as `[sequences]` on the device."""
    if isinstance(x, torch.Tensor):
        return x.to(device).expand(sequences)
    return torch.full((sequences,), x, device=device)


def count_sequences(x: torch.Tensor, cu_seqlens: torch.Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def is_int(x: Any) -> bool:
    return isinstance(x, (int, numbers.Integral))  # The first is much the faster test.


def check_axes(axes: tuple[str, ...], **tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, but got {type(x).__name__}.")
        if x.ndim != len(axes):
            raise ValueError(f"{name} must be [{', '.join(axes)}], but has shape {tuple(x.shape)}.")


DENSE = "batch", "seq", "heads", "dim"
PACKED = "tokens", "heads", "dim"
OFFSETS = ("batch + 1",)


def unpack(name: str, x: torch.Tensor, axes: tuple[str, ...]) -> tuple[torch.Tensor, ...]:
    """Views of the parts of `qkv` or `kv`, one for each letter. Their gradients are joined by one stack."""
    axes = (*axes[:-2], str(len(name)), *axes[-2:])
    check_axes(axes, **{name: x})
    if x.shape[-3] != len(name):
        raise ValueError(f"{name} must be [{', '.join(axes)}], but has shape {tuple(x.shape)}.")
    return x.unbind(-3)


QKV_NAMES = {"q": "qkv's q", "k": "qkv's k", "v": "qkv's v"}
KV_NAMES = {"k": "kv's k", "v": "kv's v"}


def heads_first(lse: torch.Tensor) -> torch.Tensor:
    """The log-sum-exp as flash-attn lays it out."""
    return lse.transpose(-1, -2).contiguous()
