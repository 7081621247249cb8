"""Split-KV (Flash-Decoding): into how many splits a sequence's keys are cut, when few queries leave SMs idle.

A tile's rows are a packed GQA group: all the heads of one KV head for one token, then for the next. Each
split gives a partial result, normalised and in fp32, and the combine kernel merges those. Partial results
lie sequence after sequence, and within one as `[splits, tokens, heads]`. The first split carries the sink.

Every method is elementwise, so a kernel set may take many sequences at once. Prefix sums are left to it.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxflash._base.dynamic_size import greatest, is_single, least
from jaxflash._base.indices import Index, Shaped, ceil_divide, divide
from jaxflash._core.seqlens import FAR, Sequence, entry, read_sequence
from jaxflash._core.spec import Extras, Spec

MOST_SPLITS = 128
_ROWS = 128  # Of a tile, for the estimate of work.
_MOST_WAVES = 8  # All the work is cut into no more splits than this for each SM.
_FEWEST_KEYS = 256, 1024  # A split's least size, if SMs are idle and if they are not.
# With `batch_invariant`, the least size of a split, and the room for each sequence's partial results.
_INVARIANT_KEYS, _INVARIANT_ROWS = 1024, 1024


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Splitting:
    """The sizes of a call, the SMs that share it, and from those the policy for splitting its keys.

    Attributes:
        kv_rows: the most keys that a sequence can have.
        most_splits: the most splits that a sequence can get.
        partial_rows: the rows of the buffer for partial results. Only a plan can ask for more.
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
    def of(spec: Spec, q: Shaped, k: Shaped, extras: Extras, num_sms: int) -> "Splitting":
        kv_rows = k.shape[1] if spec.paging is None else extras.page_table.shape[-1] * spec.paging.page_size
        batch, q_rows, heads, _ = q.shape
        sizes = batch, q_rows, heads, least(kv_rows, FAR), k.shape[2]
        return Splitting(spec, extras, *sizes, num_sms).with_room()

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def applies(self) -> bool:
        """Whether the forward is the split-KV kernel: if paged, or with few queries and many keys."""
        if self.spec.paging is not None:
            return True
        if self.extras.hides_by_tables or self.extras.bias is not None or self.spec.dropout_rate:
            return False
        if self.spec.with_max:  # The combine kernel gives none.
            return False
        rows, keys = self.q_rows * self.group / self.extras.sequences, self.kv_rows / self.extras.sequences
        idle = self.batch * self.q_rows * self.heads < _ROWS * self.num_sms
        return keys >= max(4 * _FEWEST_KEYS[0], 16 * rows / self.group) and (rows <= _ROWS or idle)

    @property
    def most_rows(self) -> int:
        """The most rows (queries times the GQA group) that a sequence has for one KV head."""
        q_len = None if self.spec.paging is None else self.spec.paging.q_len
        return self.group * (self.q_rows if q_len is None else q_len)

    def with_room(self) -> "Splitting":
        """A copy with `most_splits` and `partial_rows` worked out."""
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
        """The batch entry and the `Sequence` of a number below `count`."""
        batch, index = divide(number, self._per_entry)
        index = index - 1 if self.extras.packed else 0
        return batch, read_sequence(self.spec, self.extras, batch, index, self.q_rows, self.kv_rows)

    def work(self, sequence: Sequence) -> jax.Array:
        """A sequence's tiles times their keys, as a float."""
        tiles = ceil_divide(sequence.q.stop * self.group, _ROWS) * self.kv_heads
        return tiles.astype(jnp.float32) * keys_reached(sequence).astype(jnp.float32)

    @property
    def weighs_work(self) -> bool:
        """Whether `splits` reads `remaining` and `total`."""
        settled = self.spec.num_splits is not None or self.spec.batch_invariant or is_single(self.most_splits)
        return not settled and self.extras.splits is None

    def splits(self, batch: Index, sequence: Sequence, remaining: jax.Array, total: jax.Array) -> jax.Array:
        """How many splits a sequence gets. `remaining` is the `work` from it on, and `total` that of all.

        A split is one SM's share of what remains. So splits shrink, and all SMs finish together.
        """
        keys, rows = keys_reached(sequence), jnp.maximum(sequence.q.count * self.heads, 1)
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
        """How many rows of partial results a sequence takes."""
        return jnp.where(splits > 1, splits * sequence.q.count * self.heads, 0)

    def granted(self, sequence: Sequence, splits: Index, first_partial: Index) -> jax.Array:
        """`splits`, or 1 if the sequences before have left no room."""
        fits = (first_partial >= 0) & (first_partial <= self.partial_rows - self.partials(sequence, splits))
        return jnp.where(fits, splits, 1)


def keys_reached(sequence: Sequence) -> jax.Array:
    """How many keys lie from the first to the last that a sequence's queries see."""
    begin, end = sequence.keys_seen(0)[0], sequence.keys_seen(sequence.q.stop - 1)[1]
    return jnp.where(sequence.q.stop > 0, jnp.maximum(end - begin, 0), 0)


def narrowed(
    sequence: Sequence, first: Index, last: Index, split: Index, splits: Index, block: int
) -> Sequence:
    """The sequence with only one split of the keys that its queries `first <= i <= last` see."""
    begin, end = sequence.keys_seen(first)[0], sequence.keys_seen(last)[1]
    start, stop = (
        begin + block * n for n in share(ceil_divide(jnp.maximum(end - begin, 0), block), split, splits)
    )
    return sequence._replace(kv=sequence.kv._replace(start=start, stop=jnp.minimum(stop, end)))


def share(blocks: Index, split: Index, splits: Index) -> tuple[Index, Index]:
    """The blocks `begin <= i < end` of a split. Seven blocks in three splits are 0 1 2 | 3 4 | 5 6."""
    each, spare = divide(blocks, splits)
    return split * each + jnp.minimum(split, spare), (split + 1) * each + jnp.minimum(split + 1, spare)
