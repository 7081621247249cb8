"""The calls on a cache that is a DTensor. They split over the heads alone."""

from collections.abc import Callable
from typing import Any

from torch_bridge._runtime.distributed import is_dtensor
from torch_bridge._runtime.shards import Shards


def attend(paged_attention: Callable[..., Any], arguments: dict[str, Any], return_lse: bool) -> Any:
    shards = _by_heads(arguments["q"], arguments["k_pages"])
    results = paged_attention(**shards.local(arguments), return_lse=return_lse)
    return (shards.whole(results[0]), shards.whole(results[1])) if return_lse else shards.whole(results)


def append(append_kv: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Returns the rotated queries, if any."""
    q = arguments["q"]
    shards = _by_heads(q if is_dtensor(q) else arguments["k"], arguments["k_pages"])
    local = shards.local(arguments)
    for name in ("k_pages", "v_pages"):
        if local[name] is not None and local[name].shape != arguments[name].to_local().shape:
            raise ValueError(
                f"{name} is replicated over ranks that would each write other heads, so its replicas would "
                "differ. Shard it over its KV heads, or append replicated k and v without q."
            )
    results = append_kv(**local)
    return None if q is None else shards.whole(results[2])


def _by_heads(tokens: Any, k_pages: Any) -> Shards:
    shards = Shards(tokens, k_pages)
    if any([shards.ranks(axis) > 1 for axis in shards.batch]):
        raise ValueError(
            "A call on a cache splits over the heads alone, but its sequences are sharded. Give each rank a "
            "plain cache of its own, and call on to_local()."
        )
    return shards
