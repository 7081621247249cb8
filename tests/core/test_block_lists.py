"""The lists of blocks to visit, against the whole matrix of which query sees which key."""

import functools

import jax
import numpy as np
import pytest

from jaxflash._api.attention import dense_call
from jaxflash._core.block_lists import list_blocks
from jaxflash._core.seqlens import entry
from jaxflash._transforms.jit import arrange
from jaxflash._transforms.primitive import flatten_batch

BATCH, HEADS, ROWS, SIZES = (2, 2), 4, (22, 37), (4, 8)
SCORES = *BATCH, HEADS, *ROWS


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 0})
def lists_for(static, layout, options):
    q, k = (np.zeros((*BATCH, rows, HEADS, 8), np.float32) for rows in ROWS)
    spec, *operands = dense_call(q, k, k, **dict(static), **options)
    return list_blocks(spec, flatten_batch(arrange(spec, *operands))[3], ROWS, SIZES, *layout)


def visible(causal=False, window=(99, 99), mask=True, segment_ids=None, **lengths):
    """`[batch, heads, q, kv]`, with one batch axis."""
    given = {
        "q_lengths": ROWS[0],
        "kv_lengths": ROWS[1],
        "kv_starts": 0,
        "q_offset": ROWS[1] - ROWS[0],
    } | lengths
    q_length, kv_length, kv_start, offset = (np.expand_dims(x, (-1, -2, -3)) for x in given.values())
    i, j = np.ogrid[: ROWS[0], : ROWS[1]]
    seen = mask & (i < q_length) & (kv_start <= j) & (j < kv_length)
    seen = seen & (i + offset - window[0] <= j) & (j <= i + offset + (0 if causal else window[1]))
    if segment_ids is not None:
        q_ids, kv_ids = segment_ids[0][..., None, :, None], segment_ids[1][..., None, None, :]
        seen = seen & (q_ids == kv_ids) & (q_ids >= 0)
    return np.broadcast_to(seen, SCORES).reshape(-1, HEADS, *ROWS)


def compare(options, side, lanes, from_kv_start=False, *, causal=False, exact=False):
    """No block with a visible score is left out, and none with a hidden one goes unmasked.

    With `exact`, no block is visited or masked in vain either.
    """
    lists = jax.device_get(lists_for((("causal", causal),), (side, lanes, from_kv_start), options))
    seen = visible(causal, **options)
    seen = seen.reshape(len(seen), lanes, -1, *ROWS)
    starts = np.broadcast_to(options.get("kv_starts", 0) if from_kv_start else 0, BATCH).ravel()
    stop_name, stop = ("kv_lengths", ROWS[1]) if side == "q" else ("q_lengths", ROWS[0])
    stops = np.broadcast_to(options.get(stop_name, stop), BATCH).ravel()

    for batch, lane in np.ndindex(seen.shape[:2]):
        tops, lefts = range(0, ROWS[0], SIZES[0]), range(-(-starts[batch] % SIZES[1]), ROWS[1], SIZES[1])
        for tile, first in enumerate(tops if side == "q" else lefts):
            some, every = set(), set()
            for row in lefts if side == "q" else tops:
                top, left = (first, row) if side == "q" else (row, first)
                block = seen[batch, lane, :, top : top + SIZES[0], max(left, 0) : left + SIZES[1]]
                if block.any():
                    some.add(max(row, 0))
                if block.all() and block.shape[1:] == SIZES:
                    every.add(row)
            count, masked = entry(lists.counts, batch, lane, tile)
            rows = entry(lists.rows, batch, lane, tile)
            visited, clear = set(rows[:count]), set(rows[masked:count])
            assert len(visited) == count and set(rows[count:]) <= {stops[batch]}
            assert visited >= some and clear <= every
            assert not exact or (visited, clear) == (some, every)


def patches(random, *shape):
    """A mask of patches that are empty, full or random, and do not line up with the blocks."""
    kinds = (
        random.integers(0, 3, (*shape[:-2], 3, 3)).repeat(9, -2).repeat(17, -1)[..., : shape[-2], : shape[-1]]
    )
    return np.where(kinds == 2, random.random(shape) < 0.5, kinds == 1)


def runs(random, ids):
    """Query ids and key ids, in runs of random lengths."""
    ids = np.int32(ids)
    return tuple(ids[np.sort(random.integers(0, len(ids), (*BATCH, rows)))] for rows in ROWS)


def seeds():
    return map(np.random.default_rng, range(10))


@pytest.mark.parametrize(
    ("shape", "side", "lanes"),
    [
        (SCORES, "q", HEADS),
        ((2, 1, HEADS, *ROWS), "kv", 2),
        ((2, 1, 1, ROWS[1]), "q", 1),
        ((ROWS[0], 1), "kv", 1),
    ],
    ids=str,
)
@pytest.mark.promotes
def test_a_mask_alone_is_listed_exactly(shape, side, lanes):
    for random in seeds():
        compare({"mask": patches(random, *shape)}, side, lanes, exact=True)


@pytest.mark.promotes
def test_rising_ids_are_listed_exactly():
    for random in seeds():
        compare({"segment_ids": runs(random, [0, 1, 5])}, "q", 1, exact=True)


@pytest.mark.promotes
def test_ids_that_recur_collide_or_pad():
    for random in seeds():
        ids = random.choice([-5, -1, 0, 31, 32, 63, 2**31 - 1], 4)
        compare({"segment_ids": runs(random, ids)}, "kv", 1)


@pytest.mark.parametrize(("side", "from_kv_start"), [("q", False), ("q", True), ("kv", False), ("kv", True)])
@pytest.mark.promotes
def test_with_lengths_and_a_band(side, from_kv_start):
    for random in seeds():
        options = {
            "mask": patches(random, 2, 1, *ROWS) | (random.random() < 0.5),
            "segment_ids": runs(random, [3, random.choice([3, 4])]),
            "q_lengths": random.integers(0, ROWS[0] + 1, BATCH),
            "kv_starts": random.integers(0, 12, BATCH),
            "kv_lengths": random.integers(12, ROWS[1] + 1, BATCH),
            "q_offset": random.integers(-5, 30, BATCH),
            "window": tuple(random.integers(0, 40, 2)),
        }
        compare(options, side, 1, from_kv_start, causal=side == "kv")
