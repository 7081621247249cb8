"""A layer's attention in a step of transformers' continuous batching.

The step's tokens are packed into one row. If all its requests decode, it brings a block table, and the
kernels write and read the cache in place. Otherwise the cache gathers each request's keys, packed likewise.
In 5.27 the layer has called the cache before it gets here, and in 5.17 it hands the cache on.
"""

from typing import Any

import torch

from torch_bridge._adapters.transformers.latents import keys_and_values
from torch_bridge._api.attention import varlen_attention
from torch_bridge._api.paged import append_kv, paged_attention
from torch_bridge._private_torch import disable_dynamo

_STEP_KEYWORDS = "cache", "read_index", "write_index", "block_table", "k_cache", "v_cache"


def take_step(keywords: dict[str, Any]) -> dict[str, Any] | None:
    """Takes out the keywords that describe a step. None in any other forward."""
    if keywords.get("write_index") is None:
        return None
    return {name: keywords.pop(name, None) for name in _STEP_KEYWORDS}


def attend_in_step(
    module: Any,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    step: dict[str, Any],
    cu_q: Any,
    cu_k: Any,
    sliding_window: int | None,
    options: dict[str, Any],
) -> Any:
    """From `[1, tokens, heads, dim]` to packed results. `cu_k` may hold offsets for each type of layer."""
    layer_type = _layer_type(module)
    if sliding_window is None and layer_type == "sliding_attention":  # Some layers leave it to their mask.
        sliding_window = module.config.sliding_window
    window = None if sliding_window is None else (sliding_window - 1, None)
    options = {name: options[name] for name in ("scale", "softcap", "sinks", "return_lse")}
    options |= {"causal": True, "window": window}
    cu_k = cu_k[layer_type] if isinstance(cu_k, dict) else cu_k

    k, v = keys_and_values(module, k, v)
    cache, v_dim = step["cache"], v.shape[-1]
    if cache is not None and v_dim < cache.head_dim:  # Its values are as wide as its keys.
        v = torch.nn.functional.pad(v, (0, cache.head_dim - v_dim))
    if step["block_table"] is not None:
        results = _decode(q, k, v, step, module.layer_idx, cu_k, options)
    elif cache is None:
        results = varlen_attention(q[0], k[0], v[0], cu_q, cu_k, **options)
    else:
        new = k.transpose(1, 2), v.transpose(1, 2)
        k, v = cache.update(*new, module.layer_idx, step["read_index"], step["write_index"])
        results = varlen_attention(q[0], k, v, cu_q, cu_k, **options)
    return (results[0][..., :v_dim], results[1]) if options["return_lse"] else results[..., :v_dim]


def _layer_type(module: Any) -> str:
    """As the cache reads it from the config."""
    if (types := getattr(module.config, "layer_types", None)) is not None:
        return types[module.layer_idx]
    return "full_attention" if getattr(module.config, "sliding_window", None) is None else "sliding_attention"


@disable_dynamo  # All pages may be views of one buffer, which a compiled graph might copy to write it.
def _decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    step: dict[str, Any],
    layer: int,
    cu_k: torch.Tensor,
    options: dict[str, Any],
) -> Any:
    """One token for each request. Those that pad the batch have length 0, and write nothing."""
    q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
    pages, lengths = _pages(step, layer), cu_k.diff()
    append_kv(k, v, *pages, lengths)
    return paged_attention(q, *pages, lengths, **options)


def _pages(step: dict[str, Any], layer: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A layer's pages of keys and of values, and its page table."""
    if (cache := step["cache"]) is None:
        return step["k_cache"], step["v_cache"], step["block_table"]
    group, place = cache.layer_index_to_group_indices[layer]
    k_rows, v_rows, shape = cache.key_cache[place], cache.value_cache[place], (-1, cache.block_size)
    return k_rows.unflatten(0, shape), v_rows.unflatten(0, shape), step["block_table"][group]
