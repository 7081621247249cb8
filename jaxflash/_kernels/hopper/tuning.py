"""Tile sizes, pipeline depths and thresholds of the Hopper kernels.

A call takes the first row that serves it and fits 226 KB of shared memory. A row that earlier ones
would hide leaves more room for a bias or a mask. Tiles must leave 26 of a consumer's `registers` free.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

from jaxflash._base.indices import Typed
from jaxflash._core.options import traits
from jaxflash._core.scores import LEAST_FACTOR
from jaxflash._core.spec import Extras, Spec
from jaxflash._kernels.mosaic.launch import tunes


@dataclasses.dataclass(frozen=True, kw_only=True)
class QueryTiles:
    """For a kernel that holds 64 queries in each consumer, and takes `keys` keys a step."""

    consumers: int
    keys: int
    stages: tuple[int, int, int]  # For each consumer's Q, for K and for V.
    raw: int = 0  # Stages for fp8 that has yet to be widened or transposed.
    ping_pong: bool = False  # Whether the consumers take turns in fp8, as they always do in 16 bits.


@dataclasses.dataclass(frozen=True, kw_only=True)
class SplitTiles(QueryTiles):
    converters: int = 0  # Warpgroups that widen or transpose fp8: one for K and V, or one for each.


@dataclasses.dataclass(frozen=True, kw_only=True)
class KeyTiles:
    """For a kernel that holds keys, and takes `queries` queries a step."""

    queries: int
    stages: tuple[int, int, int]  # For Q and dO, for K and for V.
    tight: bool = False  # Registers are short, so nothing is loaded or started before it is needed.
    split: bool = False  # The two consumers hold the same keys, and one gradient each.
    folds_terms: bool = False  # Whether the matmuls add the row terms. See `_folding_if_possible`.
    consumers: ClassVar[int] = 2

    @property
    def holders(self) -> int:
        """How many runs of 64 keys a tile has."""
        return 1 if self.split else 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class Pieces:
    """For the kernels of `wide/`, whose operands stream through `slots` stages of `piece` columns."""

    slots: int
    piece: int = 128
    notes: int = 2  # Stages for what comes with a step: a bias, a mask, row terms, or which keys are absent.
    lags: bool = False  # Whether the follower's `P V` waits for the leader's next softmax, if it can.
    prefetches: bool = False  # It costs bandwidth, and so pays only where the matmuls set the pace.
    registers: tuple[int, int, int] = (240, 208, 56)  # The leader's, the follower's and the producer's.


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideQueryTiles(Pieces, QueryTiles):
    consumers: int = 1  # The leader and the follower share 64 rows.
    rows: int = 64  # Fewer are transposed.
    keys: int = 64
    stages: tuple[int, int, int] = (1, 0, 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class WideKeyTiles(Pieces, KeyTiles):
    queries: int = 64
    stages: tuple[int, int, int] = (0, 1, 1)
    tight: bool = True
    split: bool = True


class Row[T](NamedTuple):
    """Serves head dims up to `dim` and `v_dim`, when a query sees at least `keys` keys."""

    dim: int
    v_dim: int
    keys: int
    tiles: T


FORWARD = [
    Row(64, 64, 512, QueryTiles(consumers=4, keys=64, stages=(2, 4, 4))),
    Row(64, 64, 512, QueryTiles(consumers=3, keys=128, stages=(2, 3, 3))),  # For `FORWARD_TILE_TIMES`.
    Row(64, 64, 0, QueryTiles(consumers=2, keys=128, stages=(2, 4, 4))),
    Row(96, 96, 1536, QueryTiles(consumers=3, keys=96, stages=(1, 3, 3))),
    Row(128, 128, 3072, QueryTiles(consumers=3, keys=64, stages=(2, 3, 3))),
    Row(128, 128, 3072, QueryTiles(consumers=3, keys=64, stages=(1, 3, 3))),
    Row(128, 128, 0, QueryTiles(consumers=2, keys=128, stages=(2, 3, 2))),
    Row(192, 128, 0, QueryTiles(consumers=2, keys=128, stages=(1, 2, 2))),
    Row(128, 128, 0, QueryTiles(consumers=2, keys=64, stages=(2, 3, 3))),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=64, stages=(1, 3, 2))),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=64, stages=(1, 2, 2))),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=32, stages=(1, 2, 2))),
]
# If the consumers share a GQA group, a tile has only 64 queries. So many consumers then pay at any length.
STACKED_FORWARD = [FORWARD[0]._replace(keys=0)]
# By its consumers. A call of equal tiles takes the row whose waves of them end soonest.
FORWARD_TILE_TIMES = {4: 39, 3: 30, 2: 22}
SKIPPING_CONSUMERS = 3  # From so many on, it pays that they sit out the blocks beyond their diagonal.
FP8_FORWARD = [
    Row(128, 128, 1024, QueryTiles(consumers=2, keys=256, stages=(2, 2, 3), raw=1, ping_pong=True)),
    Row(128, 128, 0, QueryTiles(consumers=3, keys=128, stages=(2, 3, 3), raw=3)),
    Row(256, 128, 0, QueryTiles(consumers=3, keys=128, stages=(1, 2, 2), raw=2)),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=128, stages=(1, 2, 3), raw=1)),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=64, stages=(1, 2, 1), raw=2)),
]
# A sequence must get the same bits from decode and from prefill, so both take as many keys a step.
DECODE = [
    Row(64, 64, 0, SplitTiles(consumers=1, keys=128, stages=(2, 4, 4))),
    Row(128, 128, 0, SplitTiles(consumers=1, keys=128, stages=(2, 2, 2))),
    Row(256, 256, 0, SplitTiles(consumers=1, keys=64, stages=(2, 2, 2))),
]
PREFILL = [
    Row(64, 64, 0, SplitTiles(consumers=2, keys=128, stages=(2, 4, 4))),
    Row(128, 128, 0, SplitTiles(consumers=2, keys=128, stages=(2, 2, 3))),
    Row(256, 256, 0, SplitTiles(consumers=2, keys=64, stages=(1, 2, 3))),
]
WIDENED_DECODE = [
    Row(128, 128, 0, SplitTiles(consumers=1, keys=128, stages=(1, 2, 2), raw=2, converters=2)),
    Row(256, 256, 0, SplitTiles(consumers=1, keys=64, stages=(1, 2, 2), raw=2, converters=1)),
]
WIDENED_PREFILL = [
    Row(128, 128, 0, SplitTiles(consumers=2, keys=128, stages=(1, 2, 2), raw=2, converters=1)),
    WIDENED_DECODE[1],  # With four warpgroups, ptxas refuses a matmul that is 256 wide.
]
FP8_DECODE = [
    Row(128, 128, 0, SplitTiles(consumers=1, keys=128, stages=(2, 4, 2), raw=4, converters=1)),
    Row(256, 256, 0, SplitTiles(consumers=1, keys=128, stages=(1, 2, 2), raw=2, converters=1)),
]
FP8_PREFILL = [
    Row(256, 128, 0, SplitTiles(consumers=2, keys=128, stages=(1, 3, 2), raw=3, converters=1)),
    FP8_DECODE[1],
]
FUSED_BACKWARD: list[Row[KeyTiles | None]] = [
    Row(64, 64, 768, KeyTiles(queries=128, stages=(2, 2, 1), tight=True, folds_terms=True)),
    Row(64, 128, 0, None),  # dQ would be too narrow to share out.
    Row(128, 128, 1280, KeyTiles(queries=64, stages=(2, 2, 1), folds_terms=True)),
    Row(128, 128, 1280, KeyTiles(queries=64, stages=(2, 1, 1))),
    Row(256, 256, 0, None),
]
# The centred keys take the room of K's second stage.
CENTRED_FUSED_BACKWARD = [
    row._replace(tiles=row.tiles and dataclasses.replace(row.tiles, stages=(row.tiles.stages[0], 1, 1)))
    for row in FUSED_BACKWARD
]
# With no preprocess and postprocess to speak of, it pays sooner.
FUSED_BACKWARD_IN_TURN: list[Row[KeyTiles | None]] = [
    Row(64, 64, 576, KeyTiles(queries=128, stages=(2, 1, 1), tight=True, folds_terms=True)),
    Row(64, 128, 0, None),
    Row(128, 128, 1024, KeyTiles(queries=64, stages=(2, 1, 1), folds_terms=True)),
    Row(256, 256, 0, None),
]
# Sparing the dBias kernel pays at any length. A block of 128 queries would not fit.
FUSED_BIAS_BACKWARD: list[Row[KeyTiles | None]] = [
    Row(64, 64, 0, KeyTiles(queries=64, stages=(3, 2, 1))),
    Row(128, 128, 0, KeyTiles(queries=64, stages=(2, 1, 1))),
    Row(256, 256, 0, None),
]
DQ = [
    Row(64, 64, 0, QueryTiles(consumers=3, keys=64, stages=(2, 4, 4))),
    Row(128, 128, 768, QueryTiles(consumers=2, keys=128, stages=(1, 3, 2))),
    Row(128, 128, 768, QueryTiles(consumers=2, keys=128, stages=(1, 2, 2))),
    Row(128, 128, 0, QueryTiles(consumers=2, keys=64, stages=(2, 3, 3))),
    Row(192, 128, 0, QueryTiles(consumers=2, keys=64, stages=(1, 3, 3))),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=64, stages=(1, 2, 1))),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=32, stages=(1, 2, 1))),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=32, stages=(1, 1, 1))),
]
DKV = [
    Row(64, 64, 0, KeyTiles(queries=64, stages=(4, 2, 2))),
    Row(128, 128, 0, KeyTiles(queries=64, stages=(3, 2, 1))),
    Row(192, 128, 0, KeyTiles(queries=64, stages=(3, 1, 1), tight=True, folds_terms=True)),
    Row(256, 256, 0, KeyTiles(queries=64, stages=(2, 1, 1), split=True, folds_terms=True)),
    Row(256, 256, 0, KeyTiles(queries=32, stages=(2, 1, 1), split=True)),
]
DBIAS = [
    Row(128, 128, 0, QueryTiles(consumers=2, keys=64, stages=(2, 2, 1))),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=64, stages=(1, 1, 1))),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=32, stages=(1, 1, 1))),
    Row(576, 512, 0, QueryTiles(consumers=1, keys=32, stages=(1, 1, 1))),
]
TANGENT = [  # Each pipeline has a second one beside it, for the tangent.
    Row(64, 64, 0, QueryTiles(consumers=2, keys=64, stages=(2, 3, 3))),
    Row(128, 128, 0, QueryTiles(consumers=2, keys=64, stages=(1, 2, 2))),
    Row(192, 128, 0, QueryTiles(consumers=2, keys=32, stages=(1, 2, 2))),
    Row(256, 128, 0, QueryTiles(consumers=2, keys=32, stages=(1, 2, 1))),
    Row(256, 128, 0, QueryTiles(consumers=2, keys=32, stages=(1, 1, 1))),
]
SELECTION_FORWARD = [
    Row(128, 128, 0, QueryTiles(consumers=3, keys=64, stages=(1, 5, 6))),
    Row(192, 128, 0, QueryTiles(consumers=3, keys=64, stages=(1, 3, 4))),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=64, stages=(1, 2, 3))),
]
SELECTION_DQ = [
    Row(128, 128, 0, QueryTiles(consumers=3, keys=64, stages=(1, 4, 4))),
    Row(192, 128, 0, QueryTiles(consumers=2, keys=64, stages=(1, 4, 3))),
    Row(256, 256, 0, QueryTiles(consumers=2, keys=32, stages=(1, 3, 3))),
]
SELECTION_DKV = [
    Row(128, 128, 0, KeyTiles(queries=64, stages=(5, 1, 1), split=True)),
    Row(256, 256, 0, KeyTiles(queries=64, stages=(2, 1, 1), split=True)),
]
# The slots must hold a whole block of the operand that the last matmul takes.
WIDE_FORWARD = [
    *(Row(576, 576, 0, WideQueryTiles(slots=n, lags=True)) for n in (9, 8, 7)),
    Row(576, 576, 0, WideQueryTiles(slots=6, notes=1, lags=True)),
]
GATHERING_FORWARD = [
    Row(64, 64, 0, WideQueryTiles(slots=8, piece=64, notes=4, stages=(2, 0, 0))),
    Row(256, 256, 0, WideQueryTiles(slots=8, notes=4, stages=(2, 0, 0))),
    Row(
        576,
        512,
        0,
        WideQueryTiles(slots=4, piece=256, notes=3, lags=True, prefetches=True, registers=(232, 200, 72)),
    ),
]
TRANSPOSED_FORWARD = {
    rows: [
        Row(64, 64, 0, WideQueryTiles(rows=rows, slots=12, piece=64, notes=4, stages=(2, 0, 0))),
        Row(256, 256, 0, WideQueryTiles(rows=rows, slots=10, notes=4, stages=(2, 0, 0))),
        Row(576, 512, 0, WideQueryTiles(rows=rows, slots=5, piece=256, notes=4, stages=(32 // rows, 0, 0))),
    ]
    for rows in (16, 32)
}
WIDENING_REGISTERS = 208, 168, 128  # The producer holds a whole block of fp8.
TOKEN_BACKWARD = [
    Row(64, 64, 0, WideQueryTiles(slots=8, piece=64, notes=4)),
    *(Row(576, 512, 0, WideQueryTiles(slots=n, registers=(224, 224, 56))) for n in (8, 5, 4)),
]
WIDE_DQ = [
    *(Row(576, 512, 0, WideQueryTiles(slots=n, notes=1)) for n in (8, 6, 5, 4)),
    Row(576, 512, 0, WideQueryTiles(slots=5, notes=1, keys=32)),
]
WIDE_DKV = [
    *(Row(576, 512, 0, WideKeyTiles(slots=n)) for n in (9, 8, 6, 5)),
    Row(576, 512, 0, WideKeyTiles(slots=4, notes=1)),
    Row(576, 512, 0, WideKeyTiles(slots=5, notes=1, queries=32)),
]

# A GQA group is cut into head groups of so many. With more, the sum of dQ falls out of the L2 cache. With
# fewer, the fp32 parts of dK and dV cost most of what five matmuls gain.
FUSED_BACKWARD_HEADS = 3, 4
# For `RowsInTurn`: how long ago a turn is likely to have finished, if tiles are equal and if not.
LAG_HALF_WAVES = 3, 7
TRANSPOSED_ONCE_QUERIES = 8192  # That see an fp8 value, from which transposing it beforehand pays.
# So many terms of a bias's gradient are summed in 16 bits. That errs about as much as rounding P, dP and dS.
FUSED_BIAS_TERMS = 8
SPARSE_KEYS = 1024  # A guess at how many keys a mask or a document leaves a query.
FUNCTION_KEYS = 2048  # The same for a mask function.


def is_wide(dim: int, v_dim: int) -> bool:
    """Whether a call needs the kernels of `wide/`."""
    return max(dim, v_dim) > 256


def look_up[T](table: Sequence[Row[T]], spec: Spec, k: Typed, v: Typed, extras: Extras) -> list[T]:
    """The tiles of the rows that serve a call, best first."""
    keys = _keys_seen(spec, _likely_length(k.shape[1], extras.sequences)) if tunes() else 0
    dim, keys = k.shape[-1], min(keys, SPARSE_KEYS) if extras.hides_by_tables else keys
    if spec.learned_arrays:  # Their sums need the registers that small tiles leave.
        dim, keys = max(dim, 128), 0
    rows = [r for r in table if dim <= r.dim and v.shape[-1] <= r.v_dim and keys >= r.keys]
    return [_folding_if_possible(r.tiles, spec, extras) for r in rows]


def _folding_if_possible(tiles: Any, spec: Spec, extras: Extras) -> Any:
    """To fold the row terms, a score must be `q·k` times a positive scale that is no array, with no dropout.

    A producer that fetches tables has no time for it, and a `tight` kernel whose mask reads arrays spills.
    """
    if not (isinstance(tiles, KeyTiles) and tiles.folds_terms):
        return tiles
    can_fold = traits(spec, extras).is_plain and spec.scale is not None and spec.scale > LEAST_FACTOR
    is_busy = extras.hides_by_tables or (tiles.tight and extras.mask_arrays)
    return tiles if can_fold and not is_busy else dataclasses.replace(tiles, folds_terms=False)


def split_forward(few_rows: bool, q: Typed, k: Typed) -> list[Row[SplitTiles]]:
    """`few_rows` means that no sequence has more than one consumer takes."""
    if k.dtype != q.dtype:
        return WIDENED_DECODE if few_rows else WIDENED_PREFILL
    return ((PREFILL, DECODE), (FP8_PREFILL, FP8_DECODE))[q.dtype.itemsize == 1][few_rows]


def tangent(spec: Spec, extras: Extras) -> list[Row[QueryTiles]]:
    """A tile of the options' slopes leaves registers for fewer keys."""
    is_tight = traits(spec, extras).needs_scores_in_backward
    return [x for x in TANGENT if not (is_tight and x.v_dim > 64 and x.tiles.keys > 32)]


def _likely_length(tokens: int, sequences: int) -> float:
    """That of a token's sequence, if the cuts fall at random. Long sequences hold most of the tokens."""
    return 2 * tokens / (sequences + 1)


def _keys_seen(spec: Spec, length: float) -> float:
    """A guess at how many keys a query sees, from what is known without reading the lengths."""
    left, right = (math.inf if x is None else x for x in (spec.window_left, spec.window_right))
    if spec.mask_function is not None:
        return min(length / 2, left, FUNCTION_KEYS)
    return min(length / 2, left) if spec.causal else min(length, left + right)
