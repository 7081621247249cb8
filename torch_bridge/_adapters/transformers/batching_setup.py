"""Makes transformers' continuous batching treat `NAME` as it treats flash attention.

It knows attention functions only by their names, and has no hook for another. So the few functions that
read the name are wrapped, and do as before for any other.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_bridge._adapters.transformers import NAME
from torch_bridge._adapters.transformers.launch import launches_directly

PAGED_NAME = f"paged|{NAME}"  # In 5.17 a model has it while a manager runs, and then makes no masks.


def prepare_batching(attention: Callable[..., Any]) -> None:
    from transformers import AttentionInterface
    from transformers.generation.continuous_batching import ContinuousBatchingManager, cache, initialization

    if _names_paged_attention():
        AttentionInterface.register(PAGED_NAME, functools.partial(_attend_paged, attention))
    _wrap(ContinuousBatchingManager, "__init__", _start_manager)
    _wrap(ContinuousBatchingManager, "switch_to_cb_friendly_attn", _switch_attention)
    _wrap(ContinuousBatchingManager, "_create_batch_processor", _await_reset)
    for name in ("ensure_decode_fast_path_is_available", "ensure_block_table_is_available"):
        _wrap(initialization, name, _keep_block_table)
    for module in (initialization, cache):
        _wrap(module, "is_flash_attention_requested", _needs_no_mask)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls `wrapper(function, ...)` in place of a function, if this release has it."""
    function = getattr(owner, name, None)
    if function is None or hasattr(function, "prepares_batching"):
        return

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(function, *args, **kwargs)

    vars(wrapped)["prepares_batching"] = True
    setattr(owner, name, wrapped)


def _names_paged_attention() -> bool:
    from transformers import AttentionInterface

    return "paged|sdpa" in AttentionInterface().valid_keys()


def _is_ours(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) in (NAME, PAGED_NAME)


def _attend_paged(attention: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("write_index") is None:
        raise ValueError(
            f'{type(module).__name__} got no paged cache, which "{PAGED_NAME}" needs. Either its model '
            "does not hand its keywords down and cannot batch continuously, or this is an ordinary forward: "
            f'then stop the manager first, or use attn_implementation="{NAME}".'
        )
    return attention(module, *args, **kwargs)


def _start_manager(
    start: Callable[..., None],
    manager: Any,
    model: Any,
    generation_config: Any,
    continuous_batching_config: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Refuses here what would only fail each request, and leaves CUDA graphs on where they can work."""
    settings = continuous_batching_config
    if _is_ours(model.config) and not model._can_set_attn_implementation():
        raise ValueError(
            f"{type(model).__name__} has attention of its own, which cannot read the cache of continuous "
            "batching. Use generate."
        )
    if _is_ours(model.config) and not launches_directly(model.device):
        if model.device.type == "cuda" and any(settings.cuda_graph_booleans):
            raise ValueError(
                f'With "{NAME}", use_cuda_graph needs direct launch, which {model.device} does not get. '
                "`python -m jaxflash` says why."
            )
        settings = copy.copy(settings)
        settings.use_cuda_graph = False
    start(manager, model, generation_config, settings, *args, **kwargs)


def _switch_attention(
    switch: Callable[..., None], manager: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    if model.config._attn_implementation != NAME:
        switch(manager, model, *args, **kwargs)
    elif _names_paged_attention():
        model.set_attn_implementation(PAGED_NAME)
        manager._original_attn_impl = NAME  # It switches back when it stops.


def _await_reset(create: Callable[..., Any], manager: Any, *args: Any, **kwargs: Any) -> Any:
    """5.17 clears its inputs on the current stream, and does not wait before it fills them on another."""
    processor = create(manager, *args, **kwargs)
    if _is_ours(manager.model.config) and manager.model.device.type == "cuda":
        torch.cuda.current_stream(manager.model.device).synchronize()
    return processor


def _keep_block_table(ensure: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> None:
    """The cache still turns the table off for layers that cannot have one."""
    if not _is_ours(config):
        ensure(config, *args, **kwargs)


def _needs_no_mask(is_flash: Callable[..., bool], config: Any = None, *args: Any, **kwargs: Any) -> bool:
    """The answer decides the defaults of CUDA graphs and asynchronous batching, and the memory for masks."""
    return _is_ours(config) or is_flash(config, *args, **kwargs)
