"""Tells which of the keywords that a transformers layer passes to its attention function change the result.

Models hand their `**kwargs` down to every layer, so most keywords are the Trainer's or the user's. The
layer's eager attention function defines its result: a keyword matters if that or a stock backend reads it.
"""

import inspect
from typing import Any

import torch

# Read by transformers' flash backends and Hub kernels, though by no eager function.
_BACKEND_KEYWORDS = ("block_indices", "block_table", "cache_seqlens", "k_cache", "v_cache")
# Tensors that transformers and its Trainer hand down for the loss, sampling, caches and state-space layers.
_BYSTANDERS = (
    "cache_position",
    "labels",
    "logits_indices",
    "logits_processor_args",
    "max_length_k",
    "max_length_q",
    "num_items_in_batch",
    "seq_idx",
    "shift_labels",
)


def dropped_keywords(layer: type, keywords: dict[str, Any]) -> list[str]:
    """Those of `keywords` that cannot be ignored. Without an eager function, that is any unknown tensor."""
    given = [name for name, value in keywords.items() if value is not None]
    if not given:
        return []
    read = eager_keywords(layer)
    if not read:
        read = tuple(x for x in given if isinstance(keywords[x], torch.Tensor) and x not in _BYSTANDERS)
    return [name for name in given if name in read or name in _BACKEND_KEYWORDS]


def eager_keywords(layer: type) -> tuple[str, ...]:
    """The keywords that the eager attention functions beside `layer`, or beside its base classes, can read.

    These are their parameters and, for `kwargs.get("name")`, their string constants.
    """
    names: list[str] = []
    for namespace in namespaces(layer):
        for name, value in namespace.items():
            if "eager" in name and "att" in name and inspect.isfunction(value):
                code = inspect.unwrap(value).__code__
                names += code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
                names += [x for x in code.co_consts if isinstance(x, str)]
    return tuple(names)


def namespaces(cls: type) -> list[dict[str, Any]]:
    """The globals of the modules that define `cls` and its base classes."""
    return [vars(module) for module in dict.fromkeys(map(inspect.getmodule, cls.__mro__)) if module]
