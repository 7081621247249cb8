"""The workloads of `scoreboard.json` and their variants: shapes, FLOP counts and how to choose among them."""

import dataclasses
import fnmatch
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal

Direction = Literal["forward", "backward"]
Kind = Literal["plain", "paged", "flex", "selection"]
DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")
_OPTIONS = ("softcap", "alibi", "sinks", "deterministic", "dropout", "bias", "mask", "segment_ids", "fp8")
TABLE_REACH = 128  # Longer distances share the last entry of a table of relative positions.


@dataclasses.dataclass(frozen=True)
class Row:
    """Self-attention over sequences of the given lengths, in bf16 unless `fp8`.

    Attributes:
        bias: one of `[1, heads, q, kv]`. The backward gives its gradient if it is "learned".
        mask: whether the hidden keys come as a `[1, 1, q, kv]` array, in place of `causal` and the window.
        segment_ids: whether the sequences lie in one dense row, and ids tell them apart.
        baseline: for a variant, the name of the plain one that it is compared with. None on the scoreboard.
        page_size: if given, K and V lie in shuffled pages of this size, and the row is causal.
        q_len: in a paged row, how many of each sequence's last tokens are queries.
        fp8: whether K and V hold e4m3, with a descale for each KV head. Without pages, so does Q.
        function: if given, the mask comes as a function in place of `causal`: with its block mask built
            "beforehand", or "plain", which leaves that to the call.
        prefix: with a function, how many of the first keys every query sees.
        documents: with a function, the lengths of the documents in the sequence, which do not see each other.
        score: the array that a score function reads, by head and by distance.
        learns_score: whether the backward gives that array's gradient.
        blocks: if not 0, each token and KV head sees at most so many blocks of `block_size` keys.
    """

    name: str
    group: str
    lengths: tuple[int, ...]
    heads: int
    kv_heads: int
    d: int
    dv: int
    causal: bool
    window_left: int | None = None
    softcap: float | None = None
    alibi: bool = False
    sinks: bool = False
    deterministic: bool = False
    dropout: float = 0.0
    bias: Literal["fixed", "learned"] | None = None
    mask: bool = False
    segment_ids: bool = False
    baseline: str | None = None
    page_size: int | None = None
    q_len: int = 1
    fp8: bool = False
    function: Literal["beforehand", "plain"] | None = None
    prefix: int = 0
    documents: tuple[int, ...] = ()
    score: Literal["slopes", "table"] | None = None
    learns_score: bool = False
    blocks: int = 0
    block_size: int = 64

    @property
    def kind(self) -> Kind:
        """Each kind of row has peers of its own."""
        if self.blocks:
            return "selection"
        return "paged" if self.page_size else "flex" if self.function else "plain"

    @property
    def directions(self) -> tuple[Direction, ...]:
        return ("forward",) if self.group in ("decode", "serving", "fp8") else DIRECTIONS

    @property
    def page_counts(self) -> list[int]:
        """How many pages each sequence has."""
        return [-(-length // self.page_size) for length in self.lengths] if self.page_size else []

    @property
    def all_fp8(self) -> bool:
        """Whether Q is in e4m3 too, so that both products are."""
        return self.fp8 and not self.page_size

    @property
    def q_dtype(self) -> str:
        return self.kv_dtype if self.all_fp8 else "bfloat16"

    @property
    def kv_dtype(self) -> str:
        return "float8_e4m3fn" if self.fp8 else "bfloat16"

    @property
    def packed(self) -> bool:
        return self.group == "varlen" and not self.segment_ids

    @property
    def options(self) -> list[str]:
        """What a contender must take, besides `causal` and the window."""
        return [name for name in _OPTIONS if getattr(self, name)]

    @property
    def learned(self) -> list[str]:
        """The extras whose gradients the backward gives, after those of Q, K and V."""
        if self.score and self.learns_score:
            return [self.score]
        return ["sinks"] * self.sinks + ["bias"] * (self.bias == "learned")

    @property
    def has_peers(self) -> bool:
        """Other variants are compared with their baseline alone."""
        return not self.baseline or bool(self.dropout or self.bias or self.learns_score)

    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of Q, K, V and the output."""
        batch = 1 if self.segment_ids else len(self.lengths)
        tokens = (sum(self.lengths),) if self.packed else (batch, sum(self.lengths) // batch)
        queries = (batch, self.q_len) if self.page_size else tokens
        keys = (sum(self.page_counts), self.page_size) if self.page_size else tokens
        return (
            (*queries, self.heads, self.d),
            (*keys, self.kv_heads, self.d),
            (*keys, self.kv_heads, self.dv),
            (*queries, self.heads, self.dv),
        )

    def extras(self) -> dict[str, tuple[tuple[int, ...], str]]:
        """The shape and dtype of each other array of a call, named as jaxflash's argument if it is one."""
        scores = (self.lengths[0], self.lengths[0])
        descales = (len(self.lengths), self.kv_heads) if self.all_fp8 else (self.kv_heads,)
        choosers = (len(self.lengths), self.lengths[0], self.kv_heads)
        arrays = {
            "cu_seqlens_q": (self.packed, (len(self.lengths) + 1,), "int32"),
            "alibi_slopes": (self.alibi, (self.heads,), "float32"),
            "sinks": (self.sinks, (self.heads,), "float32"),
            "dropout_key": (self.dropout, (2,), "int32"),
            "bias": (self.bias, (1, self.heads, *scores), "bfloat16"),
            "mask": (self.mask, (1, 1, *scores), "bool"),
            "segment_ids": (self.segment_ids, (1, sum(self.lengths)), "int32"),
            "page_table": (self.page_size, (len(self.lengths), max(self.page_counts, default=0)), "int32"),
            "kv_lengths": (self.page_size, (len(self.lengths),), "int32"),
            "q_descale": (self.all_fp8, descales, "float32"),
            "k_descale": (self.fp8, descales, "float32"),
            "v_descale": (self.fp8, descales, "float32"),
            "block_indices": (self.blocks, (*choosers, self.blocks), "int32"),
            "block_counts": (self.blocks, choosers, "int32"),
            "document": (self.documents, (self.lengths[0],), "int32"),
            "slopes": (self.score == "slopes", (self.heads,), "float32"),
            "table": (self.score == "table", (self.heads, TABLE_REACH + 1), "float32"),
        }
        return {name: (shape, dtype) for name, (given, shape, dtype) in arrays.items() if given}

    def flops(self, direction: Direction) -> int:
        """Counts visible query-key pairs only. The backward has five matrix products to the forward's two."""
        pairs = sum(map(self._visible_pairs, self.documents * len(self.lengths) or self.lengths))
        pairs += len(self.lengths) * self.prefix * (self.prefix - 1) // 2
        if self.page_size:
            pairs -= sum(self._visible_pairs(length - self.q_len) for length in self.lengths)
        forward = 2 * (self.d + self.dv) * self.heads * pairs
        return forward if direction == "forward" else forward * 5 // 2

    def kv_bytes(self) -> int:
        """The size of the live keys and values. Decode is scored by it."""
        return sum(self.lengths) * self.kv_heads * (self.d + self.dv) * (1 if self.fp8 else 2)

    def _visible_pairs(self, length: int) -> int:
        if self.blocks:  # A chosen block counts whole.
            size = self.block_size
            return size * sum(min(token // size + 1, self.blocks) for token in range(length))
        after = length * (length - 1) // 2 if self.causal else 0
        distant = 0 if self.window_left is None else max(length - 1 - self.window_left, 0)
        return length * length - after - distant * (distant + 1) // 2


def _dense(batch: int, seq: int, **fields: Any) -> Row:
    return Row(group="dense", lengths=(seq,) * batch, **fields)


def _varlen(lengths: list[int], **fields: Any) -> Row:
    return Row(group="varlen", lengths=tuple(lengths), **fields)


def _decode(lengths: list[int], **fields: Any) -> Row:
    return Row(group="decode", lengths=tuple(lengths), causal=True, **fields)


def _fp8(batch: int, seq: int, **fields: Any) -> Row:
    return Row(group="fp8", lengths=(seq,) * batch, fp8=True, **fields)


def _selection(seq: int, **fields: Any) -> Row:
    return Row(group="selection", lengths=(seq,), **fields)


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
