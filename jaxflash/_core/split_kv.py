"""Into how many parts each sequence's keys are cut, when few queries would leave the GPU idle.

A tile holds rows of one KV head: its whole group of heads for one token, then for the next. Each part of
its keys gives a partial result, normalised and in fp32, and a last kernel merges those. Partial results
lie sequence after sequence, and within one as `[splits, tokens, heads]`. The first part carries the sink.

Every method works on each element alone, so a kernel set may take many sequences at once. The running
sums between them are left to it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxflash._base.dynamic_size import greatest, is_single, least
from jaxflash._base.indices import Index, ceil_divide, divide
from jaxflash._core.seqlens import FAR, Sequence, entry, read_sequence
from jaxflash._core.spec import Extras, Spec

MOST_SPLITS = 128
_ROWS = 128  # Of a tile, for the estimate of work.
_MOST_WAVES = 8  # All the work is cut into no more parts than this for each processor.
_FEWEST_KEYS = 256, 1024  # A part's least size, if processors are idle and if they are not.
# With `batch_invariant`, the least size of a part, and the room for each sequence's partial results.
_INVARIANT_KEYS, _INVARIANT_ROWS = 1024, 1024


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Splitting:
    """The sizes of a call, and how many `num_sms` share it.

    Attributes:
        kv_rows: the room for a row's keys.
        partial_rows: the room for partial results. It is enough for any lengths, unless a plan asks for more.
    """

    spec: Spec
    extras: Extras
    batch: int
    q_rows: int
    heads: int
    kv_rows: int
    kv_heads: int
    num_sms: int
    most_splits: int = 1
    partial_rows: int = 0

    @staticmethod
    def of(spec: Spec, q: Any, k: Any, extras: Extras, num_sms: int) -> "Splitting":
        kv_rows = k.shape[1] if spec.paging is None else extras.page_table.shape[-1] * spec.paging.page_size
        batch, q_rows, heads, _ = q.shape
        return Splitting(
            spec, extras, batch, q_rows, heads, least(kv_rows, FAR), k.shape[2], num_sms
        ).with_room()

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def applies(self) -> bool:
        """Whether a forward goes this way. A dense or packed one must have few queries and many keys."""
        if self.spec.paging is not None:
            return True
        if self.extras.hides_by_tables or self.extras.bias is not None or self.spec.dropout_rate:
            return False
        rows, keys = self.q_rows * self.group / self.extras.sequences, self.kv_rows / self.extras.sequences
        idle = self.batch * self.q_rows * self.heads < _ROWS * self.num_sms
        return keys >= max(4 * _FEWEST_KEYS[0], 16 * rows / self.group) and (rows <= _ROWS or idle)

    @property
    def most_rows(self) -> int:
        """That a sequence may have for one KV head."""
        return self.group * ((self.spec.paging and self.spec.paging.q_len) or self.q_rows)

    def with_room(self) -> "Splitting":
        """Fills in the last two fields."""
        spec, rows = self.spec, self.batch * self.q_rows * self.heads
        if spec.num_splits is not None:
            splits, most = spec.num_splits, FAR
        elif spec.batch_invariant:
            splits = least(self.kv_rows // _INVARIANT_KEYS, _INVARIANT_ROWS // self.heads, MOST_SPLITS)
            most = _INVARIANT_ROWS * self.batch * self.extras.sequences
        else:
            splits = least(self.kv_rows // _FEWEST_KEYS[0], MOST_SPLITS)
            most = _MOST_WAVES * self.num_sms * least(self.most_rows, _ROWS)
        splits = greatest(splits, 1)
        rows = 0 if is_single(splits) else least(splits * rows, most, FAR)
        return dataclasses.replace(self, most_splits=splits, partial_rows=rows)

    @property
    def count(self) -> int:
        """How many sequences there are, with the runs of spare rows around packed ones."""
        return self.batch * self._per_entry

    @property
    def _per_entry(self) -> int:
        return self.extras.sequences + 2 * self.extras.packed

    def sequence(self, number: Index) -> tuple[Index, Sequence]:
        """Its batch entry, and the sequence."""
        batch, index = divide(number, self._per_entry)
        index = index - 1 if self.extras.packed else 0
        return batch, read_sequence(self.spec, self.extras, batch, index, self.q_rows, self.kv_rows)

    def work(self, sequence: Sequence) -> jax.Array:
        """Its tiles times their keys, as a float."""
        tiles = ceil_divide(sequence.q.stop * self.group, _ROWS) * self.kv_heads
        return tiles.astype(jnp.float32) * _keys(sequence).astype(jnp.float32)

    @property
    def weighs_work(self) -> bool:
        """Whether `splits` looks at its last two arguments."""
        settled = self.spec.num_splits is not None or self.spec.batch_invariant or is_single(self.most_splits)
        return not settled and self.extras.splits is None

    def splits(self, batch: Index, sequence: Sequence, remaining: Any, total: Any) -> jax.Array:
        """Given the `work` of the sequences from this one on, and of all.

        A part is a processor's share of what remains. So parts shrink, and all processors finish together.
        """
        keys, rows = _keys(sequence), jnp.maximum(sequence.q.count * self.heads, 1)
        if self.weighs_work:
            share = jnp.maximum(remaining, total / _MOST_WAVES) / self.num_sms
            share = jnp.maximum(share, jnp.clip(total / self.num_sms, *_FEWEST_KEYS))
            splits = (keys.astype(jnp.float32) / share).astype(jnp.int32)
        elif self.spec.num_splits is not None or is_single(self.most_splits):
            splits = keys
        elif self.spec.batch_invariant:
            splits = jnp.minimum(divide(keys, _INVARIANT_KEYS)[0], divide(_INVARIANT_ROWS, rows)[0])
        else:
            splits = jnp.minimum(entry(self.extras.splits, batch, sequence.number), keys)
        room = divide(self.partial_rows, rows)[0]
        return jnp.maximum(jnp.minimum(splits, jnp.minimum(room, self.most_splits)), 1)

    def partials(self, sequence: Sequence, splits: Index) -> jax.Array:
        """How many rows of partial results it takes."""
        return jnp.where(splits > 1, splits * sequence.q.count * self.heads, 0)

    def granted(self, sequence: Sequence, splits: Index, first_partial: Index) -> jax.Array:
        """`splits`, or 1 if the sequences before have left no room."""
        fits = (first_partial >= 0) & (first_partial <= self.partial_rows - self.partials(sequence, splits))
        return jnp.where(fits, splits, 1)


def _keys(sequence: Sequence) -> jax.Array:
    """How many lie between the first and the last that its queries see."""
    begin, end = sequence.keys_seen(0)[0], sequence.keys_seen(sequence.q.stop - 1)[1]
    return jnp.where(sequence.q.stop > 0, jnp.maximum(end - begin, 0), 0)


def narrowed(
    sequence: Sequence, first: Index, last: Index, part: Index, splits: Index, block: int
) -> Sequence:
    """With only one part of the keys that the queries `first <= i <= last` see, in whole blocks if it can."""
    begin, end = sequence.keys_seen(first)[0], sequence.keys_seen(last)[1]
    start, stop = (
        begin + block * n for n in share(ceil_divide(jnp.maximum(end - begin, 0), block), part, splits)
    )
    return sequence._replace(kv=sequence.kv._replace(start=start, stop=jnp.minimum(stop, end)))


def share(blocks: Index, part: Index, splits: Index) -> tuple[Index, Index]:
    """Which of so many blocks a part takes: `begin <= i < end`."""
    each, spare = divide(blocks, splits)
    return part * each + jnp.minimum(part, spare), (part + 1) * each + jnp.minimum(part + 1, spare)
