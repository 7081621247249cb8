"""`flex_attention` on DTensors. Its functions still get the `batch` and `head` of the whole call."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_bridge._adapters.flex.blocks import Blocks
from torch_bridge._adapters.flex.tape import Symbol
from torch_bridge._runtime.shards import Shards

type Place = tuple[tuple[int, int], ...]  # For the batch and the heads: a shard's start, and the whole size.

_LISTS = ("*batch", "heads", "rows"), ("*batch", "heads", "rows", "columns")  # Counts, and indices.


def attend(run: Callable[[dict[str, Any]], Sequence[Tensor]], arguments: dict[str, Any]) -> list[Tensor]:
    """The results of `run`, which takes this rank's arguments, with its `place` and the `shards`."""
    shards, listed = Shards(arguments["q"], arguments["k"]), arguments["listed"]
    place = tuple([(shards.start(axis), shards.sizes[axis]) for axis in (*shards.batch, "heads")])
    own = shards.local(arguments) | {"shards": shards, "place": place}
    if listed is not None:
        lists = [shards.part("block_mask", x, _LISTS[n % 2]) for n, x in enumerate(listed.lists)]
        own["listed"] = Blocks(tuple(lists), listed.size, listed.mask_mod)
    return [shards.whole(x) for x in run(own)]


def shifted(function: Any, place: Place | None) -> Any:
    """A mask or score function of the whole call, as one of the shard at `place`."""
    if place is None or not callable(function):
        return function

    def of_shard(*arguments: Any) -> Any:
        *score, batch, head, q, kv = arguments
        return function(*score, _in_whole(batch, *place[0]), _in_whole(head, *place[1]), q, kv)

    return of_shard


def _in_whole(index: Any, start: int, size: int) -> Any:
    """The tape learns its range, and so refuses a table that has only a shard's entries."""
    moved = index + start
    if isinstance(index, Symbol):
        index.tape.ranges[moved.ref] = index.tape.ranges[index.ref][0], size
    return moved
