"""The workloads of `scoreboard.json`: their shapes, their FLOP counts and how to choose among them."""

import dataclasses
import fnmatch
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

Direction = Literal["forward", "backward"]
DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")


@dataclasses.dataclass(frozen=True)
class Row:
    """Self-attention over sequences of the given lengths, in bf16."""

    name: str
    group: str
    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    d: int
    dv: int
    causal: bool
    window_left: int | None = None

    @property
    def packed(self) -> bool:
        return self.group == "varlen"

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of Q, K, V and the output."""
        tokens = (sum(self.lengths),) if self.packed else (len(self.lengths), self.lengths[0])
        return (
            (*tokens, self.heads, self.d),
            (*tokens, self.kv_heads, self.d),
            (*tokens, self.kv_heads, self.dv),
            (*tokens, self.heads, self.dv),
        )

    def flops(self, direction: Direction) -> int:
        """Counts visible query-key pairs only. The backward has five matrix products to the forward's two."""
        forward = 2 * (self.d + self.dv) * self.heads * sum(map(self._visible_pairs, self.lengths))
        return forward if direction == "forward" else forward * 5 // 2

    def _visible_pairs(self, length: int) -> int:
        after = length * (length - 1) // 2 if self.causal else 0
        distant = 0 if self.window_left is None else max(length - 1 - self.window_left, 0)
        return length * length - after - distant * (distant + 1) // 2


def _dense(batch: int, seq: int, **fields: Any) -> Row:
    return Row(group="dense", lengths=(seq,) * batch, **fields)


def _varlen(lengths: list[int], **fields: Any) -> Row:
    return Row(group="varlen", lengths=tuple(lengths), **fields)


# A group is offered once it has a reader here, less its rows that ask for an option jaxflash lacks.
_READERS: dict[str, Callable[..., Row]] = {"dense": _dense, "varlen": _varlen}
_MISSING_OPTIONS = {"softcap"}


def offered() -> list[Row]:
    """Every row that jaxflash can run, in the scoreboard's order."""
    scoreboard = json.loads(Path(__file__).with_name("scoreboard.json").read_text())
    return [
        read(**entry)
        for group, read in _READERS.items()
        for entry in scoreboard[group]
        if _MISSING_OPTIONS.isdisjoint(entry)
    ]


def select(patterns: Sequence[str]) -> list[Row]:
    """The rows whose name or group matches any of the shell-style patterns. No pattern means every row."""
    rows = offered()
    chosen: set[Row] = set()
    for pattern in patterns or ["*"]:
        matches = {row for row in rows if fnmatch.filter((row.name, row.group), pattern)}
        if not matches:
            names = ", ".join([*_READERS, *(row.name for row in rows)])
            raise ValueError(f"No row matches {pattern!r}. The groups and rows are: {names}.")
        chosen |= matches
    return [row for row in rows if row in chosen]
