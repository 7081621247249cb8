"""The flex rows' mask and score functions, and FlexAttention as a peer.

The functions use only operators that JAX and PyTorch share, so that both contenders get the same ones.
"""

import functools
from collections.abc import Callable
from typing import Any

from benchmarks.row import TABLE_REACH, Row


def mask_function(row: Row, extras: Any) -> Callable[..., Any]:
    prefix, document = row.prefix, extras.get("document")
    if prefix:
        return lambda b, h, q, kv: (kv <= q) | (kv < prefix)
    if row.documents:
        return lambda b, h, q, kv: (kv <= q) & (document[q] == document[kv])
    return lambda b, h, q, kv: kv <= q


def score_function(row: Row, extras: Any) -> Callable[..., Any] | None:
    array = extras.get(row.score)
    if row.score == "slopes":
        return lambda score, b, h, q, kv: score - (q - kv) * array[h]
    if row.score == "table":
        return lambda score, b, h, q, kv: score + array[h, (q - kv).clip(0, TABLE_REACH)]
    return None


def jaxflash_block_mask(row: Row, q: Any, extras: Any) -> Any:
    import jaxflash

    return jaxflash.block_mask(mask_function(row, extras), q.shape[1], q.shape[1])


def torch_block_mask(row: Row, q: Any, extras: Any, compiled: bool = False) -> Any:
    """Where it is not timed, it is not worth compiling."""
    from torch.nn.attention.flex_attention import create_block_mask

    create = _compiled(create_block_mask) if compiled else create_block_mask
    return create(mask_function(row, extras), None, None, q.shape[1], q.shape[1], q.device)


def torch_attention(row: Row, q: Any, k: Any, v: Any, extras: Any) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attend, grouped = _compiled(flex_attention), row.heads != row.kv_heads
    out = attend(q, k, v, score_function(row, extras), extras["block_mask"], enable_gqa=grouped)
    return out.transpose(1, 2)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """With `fullgraph`, what cannot be compiled raises. Otherwise it would run eagerly, and be timed so."""
    import torch
    import torch._dynamo.config

    torch._dynamo.config.recompile_limit = 64  # Each row and direction is a recompilation.
    return torch.compile(function, fullgraph=True, dynamic=False)
