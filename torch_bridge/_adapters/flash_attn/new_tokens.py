"""Writes the new tokens of a call on a KV cache, apart from its attention or in one step with it.

A `call` is the keywords of `paged_attention` without q. Its `kv_lengths` are those before the write.
"""

from typing import Any, NamedTuple

import torch

from torch_bridge._adapters.flash_attn import arguments, rotary, scheduling
from torch_bridge._adapters.flash_attn.arguments import Length
from torch_bridge._api.paged import append_kv
from torch_bridge._private_torch import functorch_is_active, is_differentiated
from torch_bridge._runtime import custom_ops, serving
from torch_bridge._runtime.arguments import FP8, Reals, autocast_dtype
from torch_bridge._runtime.distributed import refuse_context_parallel

_INTEGERS = "kv_lengths", "kv_starts", "page_table", "cu_seqlens_q"


class Turning(NamedTuple):
    """The rotary embedding of a step.

    Attributes:
        advancing: whether each query turns at a position of its own. If not, all turn at the first.
        first: each sequence's first position. None means where its keys end before the step.
        first_column: where in a head the columns that turn begin.
    """

    cos: Any
    sin: Any
    interleaved: bool
    advancing: bool
    first: Length | None = None
    first_column: int = 0


class Write(NamedTuple):
    """k and v are packed if there are `cu_seqlens`. v is None for a latent cache."""

    k: torch.Tensor
    v: torch.Tensor | None
    cu_seqlens: torch.Tensor | None
    turning: Turning

    def turn_as(self, q: torch.Tensor, call: dict[str, Any]) -> bool:
        """Whether each query turns at the position of a new key."""
        same_rows = call.get("cu_seqlens_q") is self.cu_seqlens and q.shape[:-2] == self.k.shape[:-2]
        return self.turning.cos is not None and self.turning.advancing and same_rows

    @property
    def rotary_options(self) -> dict[str, Any]:
        cos, sin, interleaved, *_, first_column = self.turning
        options = {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
        return options | {"rotary_first_column": first_column}


def in_one_step(q: torch.Tensor, new: Write, call: dict[str, Any]) -> Any:
    """`append`, and then what `paged_attention` returns. Or else None, and nothing is written."""
    if not _may_be_one_step(q, new, call):
        return None
    refuse_context_parallel()
    step = call | new.rotary_options | {"q": q, "k": new.k, "v": new.v}
    return_lse = step.pop("return_lse")
    results = serving.append_and_attend(step)
    return results and (tuple(results) if return_lse else results[0])


def _may_be_one_step(q: torch.Tensor, new: Write, call: dict[str, Any]) -> bool:
    """Whether nothing has to see the two calls, or to run between them."""
    if custom_ops.is_watched(q) or custom_ops.is_watched(new.k) or functorch_is_active():
        return False
    if any([x is not None and arguments.is_read_on_host(x) for x in map(call.get, _INTEGERS)]):
        return False
    if autocast_dtype(q) is not None or is_differentiated(q, new.k, new.v, *new.turning, *call.values()):
        return False
    if new.cu_seqlens is not None or FP8 in (new.k.dtype, getattr(new.v, "dtype", None)):
        return False
    return new.turning.cos is None or (new.turning.first is None and new.turn_as(q, call))


def append(q: torch.Tensor, new: Write, call: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
    """Writes the new tokens. Returns the turned queries, and the call with the new lengths."""
    (cos, sin, interleaved, advancing, first, first_column), held = new.turning, call["kv_lengths"]
    k, k_divisor = _to_append(new.k, call["k_descale"])
    v, v_divisor = (None, None) if new.v is None else _to_append(new.v, call["v_descale"])
    if new.cu_seqlens is None:
        lengths = scheduling.with_new_tokens(held, k.shape[1])
    else:
        counts = arguments.summable("cu_seqlens_k_new", new.cu_seqlens).diff()
        lengths = scheduling.with_new_tokens(
            arguments.per_sequence(held, counts.shape[0], counts.device), counts
        )
    with_keys = new.turn_as(q, call)
    appended = append_kv(
        k,
        v,
        call["k_pages"],
        call["v_pages"],
        call["page_table"],
        lengths,
        cu_seqlens_q=new.cu_seqlens,
        q=q if with_keys else None,
        positions=None if cos is None or first is None else rotary.positions(k, first, new.cu_seqlens),
        k_descale=k_divisor,
        v_descale=v_divisor,
        **new.rotary_options,
    )
    if with_keys:
        q = appended[2]
    elif cos is not None:
        first, offsets = held if first is None else first, call.get("cu_seqlens_q")
        q = rotary.rotate(q, cos, sin, interleaved, first, offsets, advancing, first_column)
    return q, call | {"kv_lengths": lengths}


def _to_append(x: torch.Tensor, descale: Reals | None) -> tuple[torch.Tensor, Reals | None]:
    """New tokens as `append_kv` takes them, and what it is to divide them by. fp8 widens exactly."""
    return (x.bfloat16(), None if descale is None else 1.0) if x.dtype == FP8 else (x, descale)
