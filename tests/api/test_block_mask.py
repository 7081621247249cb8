"""Block masks, against the whole matrix of which query sees which key."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxflash
from jaxflash import masks
from jaxflash._api.attention import dense_call
from jaxflash._core.block_lists import list_blocks
from jaxflash._transforms.jit import arrange
from jaxflash._transforms.primitive import flatten_batch
from tests.support.problems import documents, patchy_mask

BATCH, HEADS, ROWS = 2, 3, (300, 450)
IDS = documents([(0, 130), (1, 200), (2, 120)], [(5, 64), (-1, 128), (2, 64), (9, 66), (4, 128)])
PATCHES = jnp.asarray(patchy_mask(HEADS, 450, 450))
# Whether interval arithmetic alone sorts their blocks, with no loop.
MASKS = {
    "causal": (masks.causal, True),
    "window": (lambda b, h, q, kv: abs(q - kv) <= 70 * h, True),
    "prefix": (masks.prefix_lm([200, 0]), True),
    "documents": (masks.and_masks(masks.causal, masks.documents(IDS)), True),
    "chunks": (lambda b, h, q, kv: q // 192 == kv // 192, True),
    "either": (lambda b, h, q, kv: jnp.where(b == 0, q - kv, kv - q) < 10, True),
    "all": (lambda *_: True, True),
    "one-head": (lambda b, h, q, kv: h == 1, True),
    "array": (lambda b, h, q, kv: PATCHES[h, q, kv], False),
    "dilated": (lambda b, h, q, kv: ((q - kv) % 256 < 9) | (jnp.sqrt(q * kv) > 300.5), False),
    "overflow": (lambda b, h, q, kv: (q - kv) * 2**23 > 0, True),
}


def matrix(mask, offset=ROWS[1] - ROWS[0]):
    b, h, q, kv = np.indices((BATCH, HEADS, *ROWS), np.int32, sparse=True)
    return np.asarray(jax.jit(jnp.vectorize(mask))(b, h, q + np.reshape(offset, (-1, 1, 1, 1)), kv))


def kinds_of(seen):
    def pooled(ufunc):
        return ufunc.reduceat(ufunc.reduceat(seen, range(0, ROWS[0], 64), 2), range(0, ROWS[1], 64), 3)

    return pooled(np.logical_or).astype(np.int8) + pooled(np.logical_and)


@pytest.mark.parametrize("name", MASKS)
def test_a_block_mask_is_exact(name):
    mask, expected = MASKS[name][0], kinds_of(matrix(MASKS[name][0]))
    made = jaxflash.block_mask(mask, *ROWS, batch=BATCH, heads=HEADS)
    assert made.kinds.dtype == np.int8
    np.testing.assert_array_equal(np.broadcast_to(made.kinds, expected.shape), expected)


def lists_for(mask, **options):
    q, k = (np.zeros((BATCH, rows, HEADS, 8), np.float32) for rows in ROWS)
    spec, *operands = dense_call(q, k, k, mask=mask, **options)
    extras = jax.tree.map(jnp.asarray, flatten_batch(arrange(spec, *operands))[3])
    return list_blocks(spec, extras, ROWS, (64, 64), "q", HEADS)


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.promotes
def test_a_plain_function_skips_the_same_blocks(name):
    (mask, by_intervals), kinds = MASKS[name], kinds_of(matrix(MASKS[name][0]))
    lowered = jax.jit(lambda: lists_for(mask)).lower()
    counts = np.broadcast_to(lowered.compile()().counts, (*kinds.shape[:3], 2))
    masked = (kinds[..., :-1] == 1).sum(-1) + (kinds[..., -1] > 0)  # The last block has padding.
    assert ("stablehlo.while" not in lowered.as_text()) == by_intervals
    assert (counts[..., 0] >= (kinds > 0).sum(-1)).all()
    assert (counts[..., 1] >= masked).all()
    if name not in (
        "overflow",
        "documents",
    ):  # There, two terms are each true in a block, but never together.
        np.testing.assert_array_equal(counts, np.stack([(kinds > 0).sum(-1), masked], -1))


def test_it_is_built_under_jit_without_an_array_of_all_scores():
    def build(ids):
        return jaxflash.block_mask(masks.and_masks(masks.causal, masks.documents(ids)), len(ids), len(ids))

    program = jax.jit(build).lower(jax.ShapeDtypeStruct((2**17,), np.int32)).compile()
    assert program.out_info.kinds.shape == (2048, 2048)
    assert program.memory_analysis().temp_size_in_bytes < 2**34 // 16


def test_it_can_be_called_and_takes_offsets():
    mask = MASKS["documents"][0]
    made = jaxflash.block_mask(mask, *ROWS, batch=BATCH, q_offset=[0, 77])
    np.testing.assert_array_equal(matrix(made), matrix(mask))
    np.testing.assert_array_equal(made.kinds, kinds_of(matrix(mask, [0, 77]))[:, :1])


def test_it_prints_as_a_picture():
    assert str(jaxflash.block_mask(masks.sliding_window(128), 256, 256)).splitlines() == [
        "BlockMask(256 queries, 256 keys: 44% empty, 38% partial, 19% full)",
        "░░· · ·",
        "██░░· ·",
        "░░██░░·",
        "· ░░██░░",
    ]
    assert len(repr(jaxflash.block_mask(masks.causal, 5000, 5000)).splitlines()) <= 33
    assert repr(jaxflash.block_mask(masks.causal, 0, 9)).startswith("BlockMask(0 queries, 9 keys")


@pytest.mark.parametrize(
    ("name", "made", "options", "message"),
    [
        ("prefix", {}, {}, "needs batch"),
        ("window", {}, {}, "needs heads"),
        ("prefix", {"batch": 1}, {}, r"made for \[\*batch, heads\] = \(1, 1\)"),
        ("window", {"heads": 2}, {}, r"but the call has \(2, 3\)"),
        ("causal", {"keys": 451}, {}, "made for 300 queries and 451 keys"),
        ("causal", {}, {"q_offset": 0}, "made for a q_offset of 150"),
        ("causal", {"queries": -1}, {}, "queries must lie from 0"),
    ],
)
def test_one_that_does_not_fit_is_refused(name, made, options, message):
    with pytest.raises(ValueError, match=message):
        lists_for(jaxflash.block_mask(MASKS[name][0], **{"queries": 300, "keys": 450} | made), **options)
