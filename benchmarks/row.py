"""One workload: its shapes, its options and its FLOP count."""

import dataclasses
from typing import Literal

Direction = Literal["forward", "backward"]
Kind = Literal["plain", "paged", "flex", "selection", "latent"]
DIRECTIONS: tuple[Direction, ...] = ("forward", "backward")
_OPTIONS = ("softcap", "alibi", "sinks", "deterministic", "dropout", "bias", "mask", "segment_ids")
_OPTIONS += "fp8", "float32"
TABLE_REACH = 128  # Longer distances share the last entry of a table of relative positions.


@dataclasses.dataclass(frozen=True)
class Row:
    """Self-attention over sequences of the given lengths, in bf16 unless `fp8` or `float32`.

    Attributes:
        bias: one of `[1, heads, q, kv]`. The backward gives its gradient if it is "learned".
        mask: whether the hidden keys come as a `[1, 1, q, kv]` array, in place of `causal` and the window.
        segment_ids: whether the sequences lie in one dense row, and ids tell them apart.
        baseline: for a variant, the name of the plain one that it is compared with. None on the scoreboard.
        page_size: if given, K and V lie in shuffled pages of this size, and the row is causal.
        q_len: in a paged or latent row, how many of each sequence's last tokens are queries.
        chunk: the same in a dense row, where 0 means all of them.
        fp8: whether K and V hold e4m3, with a descale for each KV head. Without pages, so does Q.
        function: if given, the mask comes as a function in place of `causal`: with its block mask built
            "beforehand", or "plain", which leaves that to the call.
        prefix: with a function, how many of the first keys every query sees.
        documents: with a function, the lengths of the documents in the sequence, which do not see each other.
        score: the array that a score function reads, by head and by distance.
        learns_score: whether the backward gives that array's gradient.
        blocks: if not 0, each token and KV head sees at most so many blocks of `block_size` keys.
        latent: whether the values are the first `dv` columns of the keys. Its blocks are single tokens.
        forward_only: whether the backward is left out, in a group that has one.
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
    chunk: int = 0
    fp8: bool = False
    float32: bool = False
    function: Literal["beforehand", "plain"] | None = None
    prefix: int = 0
    documents: tuple[int, ...] = ()
    score: Literal["slopes", "table"] | None = None
    learns_score: bool = False
    blocks: int = 0
    block_size: int = 64
    latent: bool = False
    forward_only: bool = False

    @property
    def kind(self) -> Kind:
        """Each kind of row has peers of its own."""
        if self.latent:
            return "latent"
        if self.blocks:
            return "selection"
        return "paged" if self.page_size else "flex" if self.function else "plain"

    @property
    def directions(self) -> tuple[Direction, ...]:
        return ("forward",) if self.forward_only or self.group in ("decode", "serving", "fp8") else DIRECTIONS

    @property
    def apart(self) -> str | None:
        """Its group, if that has tables and means of its own."""
        if self.all_fp8:
            return "fp8"
        if self.latent or self.group in ("wide", "float32", "models"):
            return self.group
        return self.kind if self.kind in ("flex", "selection") else None

    @property
    def last_tokens(self) -> int:
        """How many of a sequence's tokens are queries, or 0 if all are."""
        return self.q_len if self.page_size or self.latent else self.chunk

    @property
    def page_counts(self) -> list[int]:
        """How many pages each sequence has."""
        return [-(-length // self.page_size) for length in self.lengths] if self.page_size else []

    @property
    def all_fp8(self) -> bool:
        """Whether Q is in e4m3 too, so that both products are."""
        return self.fp8 and not self.page_size

    @property
    def dtype(self) -> str:
        """Of the output, and of whatever is not in fp8."""
        return "float32" if self.float32 else "bfloat16"

    @property
    def q_dtype(self) -> str:
        return self.kv_dtype if self.all_fp8 else self.dtype

    @property
    def kv_dtype(self) -> str:
        return "float8_e4m3fn" if self.fp8 else self.dtype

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
        queries = (batch, self.last_tokens) if self.last_tokens else tokens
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
        choosers = (len(self.lengths), self.q_len if self.latent else self.lengths[0], self.kv_heads)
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
            "block_counts": (self.blocks and not self.latent, choosers, "int32"),
            "document": (self.documents, (self.lengths[0],), "int32"),
            "slopes": (self.score == "slopes", (self.heads,), "float32"),
            "table": (self.score == "table", (self.heads, TABLE_REACH + 1), "float32"),
        }
        return {name: (shape, dtype) for name, (given, shape, dtype) in arrays.items() if given}

    def flops(self, direction: Direction) -> int:
        """Counts visible query-key pairs only. The backward has five matrix products to the forward's two."""
        if self.latent and self.blocks:
            pairs = len(self.lengths) * self.q_len * self.blocks
        else:
            pairs = sum(map(self._visible_pairs, self.documents * len(self.lengths) or self.lengths))
            pairs += len(self.lengths) * self.prefix * (self.prefix - 1) // 2
            if self.last_tokens:
                pairs -= sum(self._visible_pairs(length - self.last_tokens) for length in self.lengths)
        forward = 2 * (self.d + self.dv) * self.heads * pairs
        return forward if direction == "forward" else forward * 5 // 2

    def kv_bytes(self) -> int:
        """The size of the live keys and values, or of the chosen ones. Decode is scored by it."""
        tokens = len(self.lengths) * self.q_len * self.blocks or sum(self.lengths)
        return tokens * self.kv_heads * (self.d + self.dv * (not self.latent)) * (1 if self.fp8 else 2)

    def _visible_pairs(self, length: int) -> int:
        if self.blocks:  # A chosen block counts whole.
            size = self.block_size
            return size * sum(min(token // size + 1, self.blocks) for token in range(length))
        after = length * (length - 1) // 2 if self.causal else 0
        distant = 0 if self.window_left is None else max(length - 1 - self.window_left, 0)
        return length * length - after - distant * (distant + 1) // 2
