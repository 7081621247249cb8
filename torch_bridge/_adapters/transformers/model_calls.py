"""Wraps the `forward` of transformers' models, to see the `position_ids` and offsets that callers pass.

Many models hand them neither to their mask function nor to their attention function. A forward hook would
not do, since PEFT and others call `forward` directly.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_bridge._adapters.transformers import NAME
from torch_bridge._adapters.transformers.keywords import namespaces
from torch_bridge._adapters.transformers.latents import defer_expansion
from torch_bridge._adapters.transformers.packing import Packing, refuse, running
from torch_bridge._adapters.transformers.visibility import Visibility

_PACKED = "_holds_packed_documents"  # An attribute of a cache, so that a copy of the cache has it too.


def watch_packing(model: torch.nn.Module, base: type) -> None:
    """Wraps `forward` once in each class of `model` and its parts that derives from `base`."""
    for part in model.modules():
        if not isinstance(part, base):
            continue
        _watch_class(type(part), base)
        forward = vars(part).get("forward")  # accelerate binds one for a `device_map`.
        if forward is not None and _is_unwatched(forward):
            bound = functools.partial(_call_bound, part, forward, _parameters(forward))
            vars(part)["forward"] = _mark(bound, forward)


def watch_models_of(config: Any, base: type) -> None:
    """Wraps `forward` in each class that takes such a config, which does not know its model."""
    kinds: list[Any] = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
        if kind.config_class in type(config).__mro__:
            _watch_class(kind, base)


def _watch_class(model_class: type, base: type) -> None:
    for namespace in namespaces(model_class):
        defer_expansion(namespace)
    for kind in model_class.__mro__:
        forward = vars(kind).get("forward")
        if issubclass(kind, base) and inspect.isfunction(forward) and _is_unwatched(forward):
            setattr(kind, "forward", _watched(forward))  # noqa: B010


def _is_unwatched(forward: Any) -> bool:
    return not hasattr(forward, "watches_packing")


def _mark(wrapper: Any, forward: Callable[..., Any]) -> Any:
    functools.update_wrapper(wrapper, forward)
    wrapper.watches_packing = True
    return wrapper


def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    """The names of the arguments that may be passed by place."""
    parameters = inspect.signature(forward).parameters.values()
    return tuple(x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD))


def _watched(forward: Callable[..., Any]) -> Any:
    names = _parameters(forward)[1:]

    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _call_bound(self, functools.partial(forward, self), names, *args, **kwargs)

    return _mark(watched, forward)


def _call_bound(
    model: Any, forward: Callable[..., Any], names: tuple[str, ...], /, *args: Any, **kwargs: Any
) -> Any:
    """Runs `forward` with its `Packing` as the running one."""
    if model.config._attn_implementation != NAME:
        return forward(*args, **kwargs)
    given = dict(zip(names, args, strict=False)) | kwargs
    mask = given.get("attention_mask")
    cache = given.get("past_key_values") if given.get("cache") is None else given["cache"]
    # A vision or audio tower may be handed the text's offsets among its keywords.
    of_tokens = not names or any(x in names for x in ("input_ids", "inputs_embeds", "position_ids"))
    positions, offsets, key_offsets = (
        given[name] if of_tokens and isinstance(given.get(name), torch.Tensor) else None
        for name in ("position_ids", "cu_seq_lens_q", "cu_seq_lens_k")
    )
    packing = Packing(
        model.config,
        positions,
        offsets,
        key_offsets,
        mask,
        may_repeat=mask is not None or cache is not None,
        crosses=given.get("encoder_hidden_states") is not None,
        own_positions=positions is None and "position_ids" in names,
        heeded=mask is not None and not _is_tensor(mask, 2),
    )
    if getattr(cache, _PACKED, False) is not False and offsets is None and not _is_tensor(mask, 4):
        _check_emptied(cache)
    if "decoder_input_ids" in names:  # The positions are the encoder's.
        packing.refuse_restarts(
            f"The position_ids of {type(model).__name__} restart, but its cross attention cannot keep packed "
            "documents apart."
        )

    outer, running.packing = running.packing, packing
    try:
        if isinstance(mask, dict) or type(mask) is Visibility:  # It was made before this call.
            if "attention_mask" in kwargs:
                kwargs["attention_mask"] = _packed(mask, packing)
            else:
                place = names.index("attention_mask")
                args = *args[:place], _packed(mask, packing), *args[place + 1 :]
        results = forward(*args, **kwargs)
    finally:
        running.packing = outer
    if packing.found is not False:
        _mark_caches(cache, results, packing.found)
    return results


def _is_tensor(x: Any, ndim: int) -> bool:
    return isinstance(x, torch.Tensor) and x.ndim == ndim


def _packed(mask: Any, packing: Packing) -> Any:
    if isinstance(mask, dict):
        return {name: _packed(x, packing) for name, x in mask.items()}
    return mask.packed_as(packing) if isinstance(mask, Visibility) else mask


def _mark_caches(passed: Any, results: Any, found: Any) -> None:
    """A static cache takes no tensor, since it outlives the results of a CUDA graph."""
    from transformers.cache_utils import Cache

    results = tuple(results.values()) if isinstance(results, Mapping) else results
    for x in (passed, *(results if isinstance(results, tuple) else ())):
        if isinstance(x, Cache) and (found is True or not x.is_compileable):
            setattr(x, _PACKED, found)


def _check_emptied(cache: Any) -> None:
    """A cache does not record where its documents start, so a new token would see them all."""
    refuse(
        getattr(cache, _PACKED) & (cache.get_seq_length() > 0),
        f'The cache holds packed documents, and "{NAME}" cannot tell which of them the new tokens go on '
        "from. Give each document a row of its own, or pass a 4-D attention_mask.",
    )
    setattr(cache, _PACKED, False)
