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
from torch_bridge._adapters.flex.graphs import Graph
from torch_bridge._adapters.flex.recall import recalled
from torch_bridge._adapters.flex.tracing import Traced, trace_mask, trace_score
from torch_bridge._private_torch import without_dispatch_modes
from torch_bridge._runtime.arguments import narrowed
from torch_bridge._runtime.checked_calls import CheckedCall, check_attention
from torch_bridge._runtime.distributed import unwrapped
from torch_bridge._runtime.op import Op

ALIGNMENT = (
    256  # Mosaic tells LLVM that an array begins at a multiple, and a function's reads may rely on it.
)
_INT64 = torch.iinfo(torch.int64)
_LONGEST_INLINED = 64  # A longer reduction takes minutes to compile, which a finished block mask can spare.


def check(arguments: dict[str, Any]) -> tuple[CheckedCall, list[torch.Tensor]]:
    """The arguments are those of `flash_attn`, and `score_mod`, `mask_mod` and `listed`, a `Blocks`."""
    options = {**arguments}
    score_mod, mask_mod, listed = options.pop("score_mod"), options.pop("mask_mod"), options.pop("listed")
    (plain, _), q, k, v = check_attention(options), options["q"], options["k"], options["v"]
    (batch, queries, heads, _), device = q.shape, plain.device
    sizes = batch, heads, queries, k.shape[1]
    mask, of_mask = _for_kernels(_trace_masks(listed, mask_mod, device, sizes))
    score, of_score = _for_kernels(
        None if score_mod is None else recalled(trace_score, score_mod, device, sizes)
    )
    of_mask = [x.detach() if x.requires_grad else x for x in of_mask]

    # It is remembered for as long as the call without functions is.
    known = {} if plain.shortcuts is None else plain.shortcuts
    key = (
        mask,
        score,
        *[
            (x.shape, x.stride(), x.dtype, x.device, x.is_neg(), not x.data_ptr() % ALIGNMENT)
            for x in of_mask + of_score
        ],
    )
    if (checked := known.get(key)) is None:
        spec = jitted.FlexSpec(**vars(plain.spec), mask_graph=mask, score_graph=score)
        extras = Extras(mask_arrays=mask and tuple(of_mask), score_arrays=score and tuple(of_score))
        checked = known[key] = dataclasses.replace(
            CheckedCall.of(Call(spec, q, k, v, extras))[0], shortcuts={}
        )
    return checked, [q, k, v, *of_mask, *of_score]


FLEX = Op(check, jitted.forward, jitted.backward, direct=blocks.DIRECT)


def _trace_masks(
    listed: blocks.Blocks | None,
    mask_mod: Callable[..., Any] | None,
    device: torch.device,
    sizes: blocks.Shape,
) -> Traced | None:
    if listed is None:
        return None if mask_mod is None else recalled(trace_mask, mask_mod, device, sizes)
    kinds = blocks.kinds_of(listed, sizes[3])

    def both(listed: blocks.Blocks) -> Callable[..., Any]:
        function = blocks.as_function(listed, kinds)
        return function if mask_mod is None else and_masks(function, mask_mod)

    try:
        return recalled(trace_mask, both(listed), device, sizes, _LONGEST_INLINED)
    except NotImplementedError:
        pass
    with without_dispatch_modes():
        in_table = listed._replace(mask_mod=blocks.tabulated(listed, kinds, sizes))
    return recalled(trace_mask, both(in_table), device, sizes)


def _check_fits(x: torch.Tensor) -> None:
    """Ids that saturate would all be equal. The extremes of int64 stand for no bound, and still do after."""
    if x.dtype == torch.int64 and (x.is_cpu or debugging.value):
        lost = (x != narrowed(x)) & (x != _INT64.min) & (x != _INT64.max)
        if lost.any():
            raise ValueError(
                f"Mask and score functions compute with integers of 32 bits, but one reads {x[lost][0]}."
            )


def _for_kernels(traced: Traced | None) -> tuple[Graph | None, list[torch.Tensor]]:
    """A function's graph, and its tensors in dtypes that the kernels take."""
    if traced is None:
        return None, []
    tensors = [unwrapped("A tensor that a function closes over", x) for x in traced.tensors]
    for x in tensors:
        _check_fits(x)
    return traced.graph, [x.float() if x.dtype == torch.float64 else x for x in tensors]
