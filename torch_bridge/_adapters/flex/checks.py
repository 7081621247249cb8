"""`flex_attention` as an `Op`: from its functions to a checked call, with their graphs and their tensors."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import and_masks

from jaxflash._api.checks.lengths import debugging
from jaxflash._core.spec import Extras
from jaxflash._transforms.jit import Call
from torch_bridge._adapters.flex import blocks, jitted
from torch_bridge._adapters.flex.closures import key_of, layout_of
from torch_bridge._adapters.flex.recall import Watch, recalled
from torch_bridge._adapters.flex.sharded import shifted
from torch_bridge._adapters.flex.tape import Traced
from torch_bridge._adapters.flex.tracing import trace_mask, trace_score
from torch_bridge._private_torch import without_dispatch_modes
from torch_bridge._runtime.arguments import narrowed
from torch_bridge._runtime.checked_calls import CheckedCall, check_attention
from torch_bridge._runtime.distributed import unwrapped
from torch_bridge._runtime.op import Op
from torch_bridge._runtime.shards import Shards

_INT64 = torch.iinfo(torch.int64)
_LONGEST_INLINED = 64  # A longer reduction takes minutes to compile, which a finished block mask can spare.


def check(arguments: dict[str, Any]) -> tuple[CheckedCall, list[torch.Tensor]]:
    """The arguments are those of `flash_attn`, and `score_mod`, `mask_mod` and `listed`, a `Blocks`.

    On the shards of DTensors they also have a `place`, and unless they are compiled the `shards`.
    """
    options = {**arguments}
    shards, place = options.pop("shards", None), options.pop("place", None)
    score_mod, mask_mod, listed = options.pop("score_mod"), options.pop("mask_mod"), options.pop("listed")
    plain, (q, k, v, *_) = check_attention(options)
    kinds = listed and blocks.kinds_of(listed, k.shape[1])

    def traced(watch: Watch) -> tuple[CheckedCall, list[torch.Tensor]]:
        batch, queries, heads, _ = q.shape
        where = plain.device, (batch, heads, queries, k.shape[1])
        own = listed and listed._replace(mask_mod=shifted(listed.mask_mod, place))
        with without_dispatch_modes():
            mask = _trace_masks(own, kinds, shifted(mask_mod, place), *where, watch)
            score = (
                None if score_mod is None else trace_score(shifted(score_mod, place), *where, around=watch)
            )
        spec = jitted.FlexSpec(
            **vars(plain.spec), mask_graph=mask and mask.graph, score_graph=score and score.graph
        )
        mask_arrays = mask and _readable(mask, shards, is_learned=False)
        extras = Extras(mask_arrays=mask_arrays, score_arrays=score and _readable(score, shards))
        checked, (_, _, _, *tensors) = CheckedCall.of(Call(spec, q, k, v, extras))
        checked = dataclasses.replace(checked, shortcuts={})
        # Functions that are traced in each call still share their launch plans.
        key = spec, *map(layout_of, tensors)
        return checked if known is None else known.setdefault(key, checked), tensors

    known = plain.shortcuts  # So it is remembered for as long as the call without functions is.
    sources: Any = score_mod, mask_mod, kinds, *(listed or ())[1:]
    if place is not None:  # `_readable` has to see a tensor again that has come to require a gradient.
        _, reached = key_of(score_mod) or (None, [])
        sources = *sources, place, [x.requires_grad for x in reached]
    checked, tensors = recalled(known, sources, traced)
    for number, x in enumerate(tensors):
        _check_fits(x)
        if x.requires_grad and 3 + number not in checked.learnable.values():
            tensors[number] = x.detach()
    return checked, [q, k, v, *tensors]


FLEX = Op(check, jitted.forward, jitted.backward, direct=blocks.DIRECT)


def _trace_masks(
    listed: blocks.Blocks | None,
    kinds: Any,
    mask_mod: Callable[..., Any] | None,
    device: torch.device,
    sizes: blocks.Shape,
    watch: Watch,
) -> Traced | None:
    if listed is None:
        return None if mask_mod is None else trace_mask(mask_mod, device, sizes, around=watch)

    def both(listed: blocks.Blocks) -> Callable[..., Any]:
        function = blocks.as_function(listed, kinds)
        return function if mask_mod is None else and_masks(function, mask_mod)

    try:
        return trace_mask(both(listed), device, sizes, _LONGEST_INLINED, around=watch)
    except NotImplementedError:
        watch.saw_values = True
    return trace_mask(both(listed._replace(mask_mod=blocks.tabulated(listed, kinds, sizes))), device, sizes)


def _check_fits(x: torch.Tensor) -> None:
    """Ids that saturate would all be equal. The extremes of int64 stand for no bound, and still do after."""
    if x.dtype == torch.int64 and (x.is_cpu or debugging.value):
        lost = (x != narrowed(x)) & (x != _INT64.min) & (x != _INT64.max)
        if lost.any():
            raise ValueError(
                f"Mask and score functions compute with integers of 32 bits, but one reads {x[lost][0]}."
            )


def _readable(traced: Traced, shards: Shards | None, is_learned: bool = True) -> tuple[torch.Tensor, ...]:
    """A function's tensors, as the kernels take them. Any rank may read any of their entries."""
    name, given = "A tensor that a function closes over", traced.tensors
    if shards is not None:
        given = [shards.part(name, x if is_learned else x.detach()) for x in given]
    tensors = (unwrapped(name, x) for x in given)
    return tuple(x.float() if x.dtype == torch.float64 else x for x in tensors)
