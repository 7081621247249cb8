"""The workloads of `scoreboard.json` and their variants, and how to choose among them."""

import dataclasses
import fnmatch
import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.row import Row


def _dense(batch: int, seq: int, group: str = "dense", **fields: Any) -> Row:
    return Row(group=group, lengths=(seq,) * batch, **fields)


def _varlen(lengths: list[int], **fields: Any) -> Row:
    return Row(group="varlen", lengths=tuple(lengths), **fields)


def _decode(lengths: list[int], **fields: Any) -> Row:
    return Row(group="decode", lengths=tuple(lengths), causal=True, **fields)


def _fp8(batch: int, seq: int, **fields: Any) -> Row:
    return Row(group="fp8", lengths=(seq,) * batch, fp8=True, **fields)


def _selection(seq: int, **fields: Any) -> Row:
    return Row(group="selection", lengths=(seq,), **fields)


def _latent(group: str, lengths: Sequence[int] = (), batch: int = 1, seq: int = 0, **fields: Any) -> Row:
    fields = {"forward_only": True, "lengths": tuple(lengths) or (seq,) * batch, **fields}
    return Row(group=group, kv_heads=1, causal=True, latent=True, block_size=1, **fields)


# The scoreboard's formulas, which `flex.py` writes as functions.
_MASKS: dict[str, dict[str, Any]] = {
    "kv <= q": {},
    "kv <= q or kv < 2048": {"prefix": 2048},
    "kv <= q and document[q] == document[kv]": {},
}
_SCORES: dict[str | None, dict[str, Any]] = {
    None: {},
    "score - (q - kv) * slope[head], with slope[h] = 2 ** (-(h + 1) / 2)": {"score": "slopes"},
}


def _flex(
    batch: int, seq: int, mask: str, score: str | None = None, documents: Sequence[int] = (), **fields: Any
) -> Row:
    fields |= {"documents": tuple(documents), **_MASKS[mask], **_SCORES[score]}
    return Row(group="flex", lengths=(seq,) * batch, causal=True, function="beforehand", **fields)


# A group is offered once it has a reader here.
_READERS: dict[str, Callable[..., Row]] = {
    "dense": _dense,
    "varlen": _varlen,
    "decode": _decode,
    "flex": _flex,
    "fp8": _fp8,
    "selection": _selection,
    **{group: partial(_latent, group) for group in ("latent", "latent-fp8", "tokens", "sparse-decode")},
    "wide": partial(_dense, group="wide"),
    "float32": partial(_dense, group="float32", float32=True),
    "models": partial(_dense, group="models"),
}
_DEFAULT = ("dense", "varlen", "decode")
# The variants of a row of the scoreboard. The first is the baseline of the others.
_VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "d128-s4k-causal": {
        "plain": {},
        "softcap": {"softcap": 50.0},
        "alibi": {"alibi": True},
        "sinks": {"sinks": True},
        "deterministic": {"deterministic": True},
        "dropout": {"dropout": 0.1},
        "bias": {"bias": "fixed"},
        "learned-bias": {"bias": "learned"},
        "mask": {"mask": True},
    },
    "packed-long": {"plain-varlen": {}, "segment-ids": {"segment_ids": True}},
    "flex-causal": {"built-in-causal": {"function": None}, "causal-function": {}},
    "flex-documents": {"built-beforehand": {}, "built-in-the-call": {"function": "plain"}},
    # Shorter, since FlexAttention sums these gradients with an atomic for each score, on a few addresses.
    "flex-relative-score": {
        "fixed-slopes-4k": {"lengths": (4096,)},
        "learned-slopes-4k": {"lengths": (4096,), "learns_score": True},
        "learned-table-4k": {"lengths": (4096,), "score": "table", "learns_score": True},
    },
}
_SERVING: dict[str, dict[str, dict[str, Any]]] = {
    "b64-4k-page16": {"plain-decode": {}, "fp8-cache": {"fp8": True}},
    "d128-s4k-causal": {"plain-prefill": {}, "paged-prefill": {"page_size": 16, "q_len": 4096}},
}


def offered() -> list[Row]:
    """Every row of the scoreboard that jaxflash can run, in its order."""
    scoreboard = json.loads(Path(__file__).with_name("scoreboard.json").read_text())
    return [read(**entry) for group, read in _READERS.items() for entry in scoreboard[group]]


def variants() -> list[Row]:
    """The rows that show what each option costs. They are no part of the scoreboard."""
    rows = {row.name: row for row in offered()}
    groups: list[tuple[Any, dict[str, Any]]] = [(_VARIANTS, {}), (_SERVING, {"group": "serving"})]
    return [
        dataclasses.replace(rows[origin], name=name, baseline=next(iter(family)), **shared, **changes)
        for families, shared in groups
        for origin, family in families.items()
        for name, changes in family.items()
    ]


def select(patterns: Sequence[str]) -> list[Row]:
    """The rows whose name or group matches any of the shell-style patterns. By default, those of `_DEFAULT`.

    The variants are the groups "options" and "serving" and a part of "flex". Each brings its baseline along.
    """
    rows = offered() + variants()
    chosen: set[str | None] = set()
    for pattern in patterns or _DEFAULT:
        matches = [row for row in rows if fnmatch.filter((row.name, _listed_under(row)), pattern)]
        if not matches:
            names = ", ".join([*_READERS, "options", "serving", *(row.name for row in rows)])
            raise ValueError(f"No row matches {pattern!r}. The groups and rows are: {names}.")
        chosen.update(name for row in matches for name in (row.name, row.baseline))
    return [row for row in rows if row.name in chosen]


def _listed_under(row: Row) -> str:
    return "options" if row.baseline and row.group not in ("serving", "flex") else row.group
