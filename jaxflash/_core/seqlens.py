"""Where a sequence lies in memory, and which of its keys each query sees.

Every kernel set reads lengths and builds masks through this module alone. It runs inside kernels, on
scalars read from refs, and clamps every one of them: no value can lead outside the arrays.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflash._base.dynamic_size import is_single, least
from jaxflash._base.indices import Index, Readable, Shaped
from jaxflash._core.spec import Extras, Spec

FAR = 1 << 29  # Offsets and windows are clamped to this, so that sums of them fit an int32.


class Rows(NamedTuple):
    """A sequence's queries, or its keys.

    It owns `count` rows from row `first` of the array. Counted from there, those in
    `start <= i < stop` exist. The others are padding: never read, and 0 in every result.

        first + 0        start          stop         count
              |  padding  |  existing  |  padding  |
    """

    first: Index
    count: Index
    start: Index
    stop: Index


class Sequence(NamedTuple):
    """One attention problem. Query `i` sees the existing keys `i + low <= j <= i + high`.

    `low` or `high` is None when that side is open, and then costs nothing. Query `i` stands at key
    position `i + offset`, and the sequence has this `number` in its batch entry.
    """

    q: Rows
    kv: Rows
    low: Index | None
    high: Index | None
    offset: Index = 0
    number: Index = 0

    def keys_seen(self, query: Index) -> tuple[Index, Index]:
        """The keys `begin <= j < end` that a query sees. Neither bound falls as `query` rises."""
        begin = self.kv.start if self.low is None else jnp.maximum(query + self.low, self.kv.start)
        end = self.kv.stop if self.high is None else jnp.minimum(query + self.high + 1, self.kv.stop)
        return begin, end

    def sees_some(self, top: Index, bottom: Index, left: Index, right: Index) -> jax.Array:
        """Whether any of the queries `top <= i < bottom` sees any of the keys `left <= j < right`."""
        bottom = jnp.minimum(bottom, self.q.stop)
        begin, end = self.keys_seen(top)[0], self.keys_seen(bottom - 1)[1]
        return (top < bottom) & (jnp.maximum(begin, left) < jnp.minimum(end, right))

    def queries_seeing(self, key: Index) -> tuple[Index, Index]:
        """The queries `begin <= i < end` that see an existing key: `keys_seen`, transposed."""
        begin = self.q.start if self.high is None else jnp.maximum(key - self.high, self.q.start)
        end = self.q.stop if self.low is None else jnp.minimum(key - self.low + 1, self.q.stop)
        return begin, end


def entry(ref: Any, *index: Index) -> jax.Array:
    """Reads from an array such as a member of `Extras`, where an axis of size 1 serves every index."""
    return ref[broadcast_index(ref, *index)]


def broadcast_index(ref: Shaped, *index: Index) -> tuple[Index, ...]:
    return tuple(0 if is_single(size) else i for i, size in zip(index, ref.shape, strict=False))


def read_scale(spec: Spec, extras: Extras, batch: Index) -> Any:
    """The factor on `q·k`: a float, or a traced scalar."""
    return spec.scale if extras.scale is None else entry(extras.scale, batch)


def read_first_key(extras: Extras, batch: Index) -> Index | None:
    """What a ring adds to the positions of queries and keys alike, for the options that read those."""
    return None if extras.first_key is None else entry(extras.first_key, batch)


def owned_rows(offsets: Readable | None, batch: Index, index: Index, rows: Index) -> tuple[Index, Index]:
    """The first row and the row count of sequence `index`, in an array of `rows` rows.

    In a packed array, -1 stands for the spare rows before the first sequence and `sequences` for
    those behind the last, so that every row has an owner.
    """
    if offsets is None:
        return 0, rows
    last = offsets.shape[1] - 1
    first = jnp.where(index < 0, 0, entry(offsets, batch, jnp.maximum(index, 0)))
    end = jnp.where(index >= last, rows, entry(offsets, batch, jnp.minimum(index + 1, last)))
    first = jnp.clip(first, 0, rows)
    return first, jnp.clip(end, first, rows) - first


def read_sequence(
    spec: Spec, extras: Extras, batch: Index, index: Index, q_rows: Index, kv_rows: Index
) -> Sequence:
    """Sequence `index` of a batch entry whose arrays have `q_rows` and `kv_rows` rows.

    `index` is 0 in a dense call. The two runs of spare rows (see `owned_rows`) are all padding.
    """
    column = jnp.clip(index, 0, extras.sequences - 1) if extras.packed else 0

    def side(offsets: Readable | None, rows: Index, starts: Any, lengths: Any) -> Rows:
        first, count = owned_rows(offsets, batch, index, rows)
        stop = count if lengths is None else jnp.clip(entry(lengths, batch, column), 0, count)
        if extras.packed:
            stop = jnp.where(index == column, stop, 0)
        start = 0 if starts is None else jnp.clip(entry(starts, batch, column), 0, stop)
        return Rows(first, count, start, stop)

    def reach(static: int | None, traced: Any) -> Index | None:
        if traced is not None:
            return jnp.clip(entry(traced, batch), 0, FAR)
        return None if static is None else least(static, FAR)

    q = side(extras.cu_seqlens_q, q_rows, None, extras.q_lengths)
    kv = side(extras.cu_seqlens_k, kv_rows, extras.kv_starts, extras.kv_lengths)
    if extras.q_offset is not None:
        offset = jnp.clip(entry(extras.q_offset, batch), -FAR, FAR)
    else:
        offset = kv.stop - q.stop if extras.packed else kv_rows - q_rows
    left = reach(spec.window_left, extras.window_left)
    right = 0 if spec.causal else reach(spec.window_right, extras.window_right)
    low, high = None if left is None else offset - left, None if right is None else offset + right
    return Sequence(q, kv, low, high, offset, column)
